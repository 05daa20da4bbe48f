"""A random model at a published model's true widths, saved in its published layout."""

import json
import re
from pathlib import Path
from typing import Any

import billfish
import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

# transformers' defaults are those of DeepSeek-V4-Flash and of gpt-oss-120b.
MODELS = {"deepseek-v4-flash": "deepseek_v4", "gpt-oss-120b": "gpt_oss"}
_V4_ATTENTION = ["compressed_sparse_attention", "heavily_compressed_attention"]
_V4_FP8 = re.compile(r".*(\.attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts\.w\d)\.weight")
_QUANTIZATION: dict[str, dict[str, Any]] = {
    "deepseek_v4": {
        "expert_dtype": "fp4",
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "scale_fmt": "ue8m0",
        },
    },
    "gpt_oss": {"quantization_config": {"quant_method": "mxfp4"}},
}


def _published(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    if re.search(r"\.experts\.(gate_up|down)_proj$", name):
        weight = billfish.quantize(tensor.mT, "mxfp4")
        blocks, scales = weight.values.unflatten(-1, (-1, 16)), weight.tensors()["scales"].view(torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}
    if re.search(r"\.experts\.\d+\.", name):
        weight = billfish.quantize(tensor, "mxfp4")
        return {name: weight.values.view(torch.int8), name.replace(".weight", ".scale"): weight.scales}
    if _V4_FP8.fullmatch(name):
        weight = billfish.quantize(tensor, "fp8_block", power_of_two_scales=True)
        return {name: weight.values, name.replace(".weight", ".scale"): weight.scales}
    return {name: tensor}


def write(model: str, folder: Path, layers: int, device: str, changes: dict[str, Any]) -> None:
    """`device` must hold the model in bf16, twice over."""
    model_type = MODELS[model]
    if model_type == "deepseek_v4":
        kinds = [_V4_ATTENTION[layer % 2] for layer in range(layers)]
        changes = {"layer_types": kinds, "mlp_layer_types": ["moe"] * layers} | changes
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=layers, **changes)
    torch.manual_seed(0)
    with torch.device(device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {
        key: part.contiguous().cpu()
        for name, tensor in revert_weight_conversion(plain, plain.state_dict()).items()
        for key, part in _published(name, tensor).items()
    }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | _QUANTIZATION[model_type]
    (folder / "config.json").write_text(json.dumps(settings))
