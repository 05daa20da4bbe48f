"""Checkpoints written by NVIDIA's Model Optimizer."""

from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from models import Weights
from safetensors.torch import load_file

NVFP4 = mtq.NVFP4_DEFAULT_CFG
FP8_BLOCK = mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG
FP8_ROWS = mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG
MXFP8 = mtq.MXFP8_DEFAULT_CFG
_FP8 = {"num_bits": (4, 3), "axis": None}
# NVFP4 for the routed experts, FP8 with one scale for the shared expert, and BF16 for the rest.
MIXED = {
    **mtq.NVFP4_EXPERTS_ONLY_CFG,
    "quant_cfg": [
        *mtq.NVFP4_EXPERTS_ONLY_CFG["quant_cfg"],
        {"quantizer_name": "*shared_experts*weight_quantizer", "cfg": _FP8},
        {"quantizer_name": "*shared_experts*input_quantizer", "cfg": _FP8},
    ],
}


def _dequantise(stored: Weights, name: str, shape: torch.Size) -> torch.Tensor:
    if f"{name}_weight_scale" in stored:  # a stack with the inputs first, which the library reads turned
        parts = {key: stored[f"{name}_{key}"] for key in ("weight_scale", "weight_scale_2")}
        parts |= {
            "weight": stored[name].mT.contiguous(),
            "weight_scale": parts["weight_scale"].mT.contiguous(),
        }
        return _dequantise(parts, "weight", torch.Size((shape[0], shape[2], shape[1]))).mT
    values, scale = stored[name], stored.get(f"{name}_scale")
    if scale is None:
        return values
    if values.dtype == torch.uint8:
        return NVFP4QTensor(shape, torch.float32, values).dequantize(
            scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
        )
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, values).dequantize(scale=scale)
    if scale.shape == shape[:1]:
        return FP8QTensor(shape, torch.float32, values).dequantize(scale=scale[:, None])
    if scale.numel() == 1 and scale.dim() < 2:
        return FP8QTensor(shape, torch.float32, values).dequantize(scale=scale)
    grid = scale.reshape(scale.shape[0], -1)
    return FP8QTensor(shape, torch.float32, values).dequantize(scale=grid, block_sizes={-2: 128, -1: 128})


def write(original: Path, folder: Path, recipe: dict[str, Any]) -> Weights:
    """Calibrates and exports the model, and returns the library's own dequantisation."""
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    mtq.quantize(model, recipe, lambda model: model(torch.arange(model.config.vocab_size)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    originals = load_file(original / "model.safetensors")
    return {name: _dequantise(stored, name, tensor.shape) for name, tensor in originals.items()}
