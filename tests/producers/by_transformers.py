"""Checkpoints written by transformers' block FP8 quantiser."""

from pathlib import Path

import torch
import transformers
from models import Weights, linear_names, write_weights
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def write(original: Path, folder: Path, block: int, scale_format: str) -> Weights:
    """Returns the library's own dequantisation. from_pretrained takes these steps only on a GPU."""
    settings = transformers.FineGrainedFP8Config(weight_block_size=(block, block), scale_fmt=scale_format)
    quantiser = FineGrainedFP8HfQuantizer(settings)
    weights: Weights = load_file(original / "model.safetensors")
    names = linear_names(weights)
    stored = weights | Fp8Quantize(quantiser).convert({f"{n}.weight": weights[f"{n}.weight"] for n in names})
    write_weights(stored, original, folder)
    config = transformers.AutoConfig.from_pretrained(original)
    config.quantization_config = settings
    config.save_pretrained(folder)

    for name in names:
        parts = {key: stored.get(f"{name}.{key}") for key in ("weight", "weight_scale_inv")}
        if parts["weight"].dtype == torch.float8_e4m3fn:
            weights[f"{name}.weight"] = Fp8Dequantize(quantiser).convert(parts)["weight"]
    return weights
