"""Random models from transformers' classes, saved in their published layouts."""

import copy
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

import billfish
import plain
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN = 256
_COMMON = {"vocab_size": 128, "hidden_size": HIDDEN, "num_hidden_layers": 3, "num_attention_heads": 4}
_SETTINGS = {
    "deepseek_v4": {
        "moe_intermediate_size": 768,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "head_dim": 128,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_n_heads": 2,
        "index_head_dim": 128,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
    },
    "gpt_oss": {
        "intermediate_size": 352,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
    },
    "deepseek_v3": {
        "intermediate_size": 256,
        "moe_intermediate_size": 384,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 128,  # transformers dequantises a ragged last block wrongly
    },
    "qwen3_moe": {
        "moe_intermediate_size": 768,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
    },
    "qwen3": {
        "intermediate_size": 384,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": True,
    },
    "mixtral": {"intermediate_size": 128, "num_local_experts": 2, "num_key_value_heads": 2},
}
MODEL_TYPES = tuple(_SETTINGS)
# These are only used unquantised.
_SETTINGS["granitemoe"] = {
    "intermediate_size": 256,
    "num_local_experts": 8,
    "tie_word_embeddings": True,
    "attention_multiplier": 1 / 64,  # as published; the default of 1 would magnify rounding
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _pack_v4(name, tensor):
    stem = name.removesuffix(".weight")
    if re.search(r"\.experts\.", name):
        weight = billfish.quantize(tensor, "mxfp4")
        return {name: weight.values.view(torch.int8), f"{stem}.scale": weight.scales}
    if re.search(r"(\.attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts\.w\d)\.weight", name):
        weight = billfish.quantize(tensor, "fp8_block", power_of_two_scales=True)
        return {name: weight.values, f"{stem}.scale": weight.scales}
    return {name: tensor}


def _pack_gpt_oss(name, tensor):
    if not re.search(r"\.experts\.(gate_up|down)_proj$", name):
        return {name: tensor}
    weight = billfish.quantize(tensor.mT, "mxfp4")
    return {
        f"{name}_blocks": weight.values.unflatten(-1, (-1, 16)),
        f"{name}_scales": weight.scales.view(torch.uint8),
    }


def _pack_fp8(name, tensor):
    if not re.search(r"(_proj\w*|\.w\d)\.weight$", name):
        return {name: tensor}
    weight = billfish.quantize(tensor, "fp8_block")
    return {name: weight.values, f"{name}_scale_inv": weight.scales}


def write_unquantised(model_type, folder, dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | _SETTINGS[model_type] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, :2])
        elif name.endswith("_bias") and ".experts." in name:
            tensor.normal_(std=0.1)
        elif re.search(r"\.(gate|router)\.weight|_proj", name) and tensor.dim() >= 2:
            sizes = torch.rand(*tensor.shape[:-1], 1) + 0.5
            tensor.copy_((torch.randn(tensor.shape) * sizes / HIDDEN**0.5).to(dtype))
    model.save_pretrained(folder)
    return folder


def write(model_type, folder):
    write_unquantised(model_type, folder)
    pack, quantization = {
        "deepseek_v4": (
            _pack_v4,
            {"expert_dtype": "fp4", "quantization_config": _FP8 | {"scale_fmt": "ue8m0"}},
        ),
        "gpt_oss": (_pack_gpt_oss, {"quantization_config": {"quant_method": "mxfp4"}}),
    }.get(model_type, (_pack_fp8, {"quantization_config": _FP8}))
    packed = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        packed |= pack(name, tensor.clone())
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | quantization))
    return folder


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def published(model_type):
    """Tests share this folder, and must not change it."""
    with torch.random.fork_rng([]):
        return write(model_type, Path(_scratch().name, model_type))


def dequantised(model_type):
    kind = transformers.Mxfp4Config if model_type == "gpt_oss" else transformers.FineGrainedFP8Config
    model = transformers.AutoModelForCausalLM.from_pretrained(
        published(model_type),
        dtype=torch.float32,
        quantization_config=kind(dequantize=True),
        experts_implementation="eager",
    )
    return model.float().cpu().requires_grad_(False)


def _copy_experts(ours, theirs):
    experts = [ours.export(number) for number in range(ours.num_experts)]
    *inward, down = (
        torch.stack([*map(plain.decoded, role)]) for role in zip(*experts, strict=True) if role[0]
    )
    if hasattr(theirs, "mlp"):  # DBRX's
        for parameter, stack in zip(
            (theirs.mlp.w1, theirs.mlp.v1, theirs.mlp.w2), (*inward, down.mT), strict=True
        ):
            parameter.copy_(stack.flatten(0, 1))
        return
    joined = torch.stack(inward, dim=1 if getattr(theirs, "is_concatenated", True) else 2).flatten(1, 2)
    first = theirs.gate_up_proj if len(inward) == 2 else theirs.up_proj
    for parameter, stack in ((first, joined), (theirs.down_proj, down)):
        parameter.copy_(stack.mT if getattr(theirs, "is_transposed", True) else stack)  # as Llama 4's are


@torch.no_grad()
def with_values_of(packed, original):
    """A copy of transformers' own model, whose parameters are what the packed one's stand for."""
    model = copy.deepcopy(original).requires_grad_(False)
    for name, module in packed.named_modules():
        if isinstance(module, billfish.Experts):
            _copy_experts(module, model.get_submodule(name))
        elif hasattr(module, "parts"):
            weight = model.get_submodule(name).weight
            weight.copy_(
                torch.cat([plain.decoded(part.export()) for part in module.parts]).view(weight.shape)
            )
        elif isinstance(module, billfish.Linear) and ".parts." not in name:
            model.get_submodule(name).weight.copy_(plain.decoded(module.export()))
    for name, parameter in packed.named_parameters():
        model.get_parameter(name).copy_(parameter)
    return model


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 27, device=model.device).view(2, 12)).logits


class ModelCase(plain.Case):
    def folder(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        return Path(scratch.name)

    def unquantised(self, model_type, **settings):
        return write_unquantised(model_type, self.folder(), **settings)

    def changed(self, model_type, change=dict, **settings):
        """A published model, with `change` made to its tensors and `settings` added to its config."""
        folder = shutil.copytree(published(model_type), self.folder() / "model")
        self.rewrite(folder, change(self.tensors(folder)))
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    @staticmethod
    def tensors(folder):
        files = folder.glob("*model*.safetensors")
        return {key: each.clone() for file in files for key, each in load_file(file).items()}

    @staticmethod
    def rewrite(folder, tensors):
        save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors")

    def assert_logits_close(self, actual, expected):
        actual, expected = actual.float().cpu(), expected.float().cpu()
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        # A median, since rounding to bf16 sends a few tokens to other experts.
        self.assertLess(errors.median().item(), 3e-2)
