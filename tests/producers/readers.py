"""The formats' producers, reading a model that Billfish has quantised and saved."""

import json
from pathlib import Path

import plain
import torch
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from safetensors import safe_open
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def dequantised(folder: Path, prefix: str | tuple[str, ...]) -> dict[str, torch.Tensor]:
    """The tensors under `prefix`, by the producer that the config names."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    if settings["quant_method"] == "compressed-tensors":
        return CompressedTensorsDequantizer(folder).validate(tensors)
    reader = Fp8Dequantize(FineGrainedFP8HfQuantizer(FineGrainedFP8Config(**settings)))
    for key in [key for key in tensors if f"{key}_scale_inv" in tensors]:
        parts = {"weight": tensors[key], "weight_scale_inv": tensors.pop(f"{key}_scale_inv")}
        tensors[key] = reader.convert(parts)["weight"]
    return tensors


def assert_layer_is_read(folder: Path, model: torch.nn.Module, index: int) -> None:
    """Each packed matrix of a Granite layer, to the rounding of bf16."""
    prefix, layer = f"model.layers.{index}.", model.model.layers[index]
    ours = {f"self_attn.{each}_proj": getattr(layer.self_attn, f"{each}_proj").export() for each in "qkvo"}
    experts = layer.block_sparse_moe.experts
    for number in range(experts.num_experts):
        for role, weight in experts.export(number)._asdict().items():
            ours[f"block_sparse_moe.experts.{number}.{role}_proj"] = weight
    theirs = dequantised(folder, prefix)
    for name, weight in ours.items():
        torch.testing.assert_close(
            theirs[f"{prefix}{name}.weight"].double(), plain.decoded(weight), rtol=2**-7, atol=0
        )
