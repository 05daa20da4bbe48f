"""Random models from transformers' classes, saved in their published layouts."""

import json
import re

import billfish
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
}
MODEL_TYPES = tuple(_SETTINGS)
# Billfish does not know its experts.
_SETTINGS["mixtral"] = {"intermediate_size": 128, "num_local_experts": 2, "num_key_value_heads": 2}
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


def write(model_type, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON, **_SETTINGS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, :2])
        elif name.endswith("_bias") and ".experts." in name:
            tensor.normal_(std=0.1)
        elif re.search(r"mlp\.(gate|router)\.weight|_proj", name) and tensor.dim() >= 2:
            sizes = torch.rand(*tensor.shape[:-1], 1) + 0.5
            tensor.copy_((torch.randn(tensor.shape) * sizes / HIDDEN**0.5).bfloat16())
    model.save_pretrained(folder)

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
