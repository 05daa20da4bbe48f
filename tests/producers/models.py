"""Tiny models from transformers' own classes, which also say what their MoE layers compute."""

import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

Weights = dict[str, torch.Tensor]

HIDDEN = 256
MOE_LAYER = 1  # layer 0 is dense

_COMMON = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_SETTINGS: dict[str, dict[str, object]] = {
    "deepseek_v3": {
        **_GROUPED,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,  # with the rotary part, kv_a_proj_with_mqa gets a ragged last block
    },
    "glm4_moe": {**_GROUPED, "n_shared_experts": 2, "head_dim": 128},
    "qwen3_moe": {"num_experts": 8, "mlp_only_layers": [0], "norm_topk_prob": True, "head_dim": 128},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 64},
    "qwen2_moe": {
        "num_experts": 8,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": 128,
    },
}


def write_original(model_type: str, folder: Path) -> None:
    """A BF16 checkpoint whose matrices, and the blocks in each, differ in size, so that scales matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON, **_SETTINGS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("_bias"):
            tensor.normal_(std=0.1)
        elif name.endswith(("mlp.gate.weight", "mlp.router.weight")):
            tensor.copy_((torch.randn(tensor.shape) / HIDDEN**0.5).bfloat16())
        elif "_proj" in name and tensor.dim() >= 2:
            *leading, rows, k = tensor.shape
            sizes = torch.rand(*leading, rows // 64, k // 16) * torch.rand(*leading, rows // 64, 1) + 0.05
            sizes = sizes.repeat_interleave(64, -2).repeat_interleave(16, -1)
            tensor.copy_(torch.randn(tensor.shape) * sizes * 3 / k**0.5)
    model.save_pretrained(folder)


def write_weights(weights: Weights, original: Path, folder: Path) -> None:
    """The original's config, with other tensors."""
    folder.mkdir()
    shutil.copy(original / "config.json", folder)
    tensors = {name: tensor.detach().contiguous() for name, tensor in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def linear_names(weights: Weights) -> list[str]:
    return [name.removesuffix(".weight") for name in weights if "_proj" in name and name.endswith(".weight")]


def run_moe(folder: Path, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The MoE layer's output in float32, and the experts that each token chose."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    layer = model.model.layers[MOE_LAYER].mlp
    with torch.no_grad():
        router = layer.gate if hasattr(layer, "gate") else layer.router
        return layer(tokens.float()[None])[0].reshape(tokens.shape), router(tokens.float())[2]
