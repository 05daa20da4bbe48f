"""Checkpoints written by compressed-tensors."""

from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam, is_module_quantized
from models import Weights, linear_names, write_weights
from safetensors.torch import load_file


def _linear_modules(weights: Weights) -> torch.nn.Module:
    """The library quantises torch.nn.Linear, and transformers keeps its experts in larger tensors."""
    root = torch.nn.Module()
    for name in linear_names(weights):
        *owners, leaf = name.split(".")
        owner = root
        for part in owners:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        weight = weights[f"{name}.weight"]
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=weight.dtype)
        linear.weight.data = weight.clone()
        owner.add_module(leaf, linear)
    return root


def _calibrate(linear: torch.nn.Module) -> None:
    """The library leaves it to its caller to find each block's range."""
    settings = linear.quantization_scheme.weights
    weight = linear.weight.data
    if settings.strategy == "block":
        rows, k = settings.block_structure
    else:
        rows, k = 1, settings.group_size or weight.shape[1]
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, k), ceil_mode=True)[0]
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        linear.weight_global_scale.data = global_scale
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data.fill_(7)
    scale, _ = calculate_qparams(-largest, largest, settings, global_scale)
    linear.weight_scale.data.copy_(scale)


def write(original: Path, folder: Path, schemes: dict[str, list[str]]) -> Weights:
    """Applies each preset scheme to its targets, and returns the library's own dequantisation."""
    weights = load_file(original / "model.safetensors")
    model = _linear_modules(weights)
    others = {name: tensor for name, tensor in weights.items() if name not in model.state_dict()}
    apply_quantization_config(model, QuantizationConfig(config_groups=dict(schemes)))
    for module in filter(is_module_quantized, model.modules()):
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_weights(others | model.state_dict(), original, folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return others | {name: tensor for name, tensor in model.state_dict().items() if name in weights}
