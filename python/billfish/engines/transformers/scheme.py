"""Quantises a model's matrices, under the names and the config that the formats' producers give them.

A model that is all block FP8 is written as DeepSeek's and transformers' are. One with 4-bit experts mixes two
formats, which only compressed-tensors can describe.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._formats import FORMATS
from ...quantizing import quantize
from ...weight import Weight

PROJECTIONS = "fp8_block"  # the format of every matrix that is no expert's
BLOCK = FORMATS[PROJECTIONS].block


def packed_bytes(name: str) -> float:
    """For each weight, scales included."""
    format = FORMATS[name]
    scale_bytes: int = max(dtype.itemsize for dtype in format.scales_dtypes)
    return format.bits / 8 + scale_bytes / math.prod(format.block)


def _group(name: str) -> dict[str, Any]:
    """A format in compressed-tensors' words."""
    format = FORMATS[name]
    floats = {"type": "float", "symmetric": True, "dynamic": False, "num_bits": format.bits}
    if name == PROJECTIONS:
        return {
            "format": "float-quantized",
            "weights": floats | {"strategy": "block", "block_structure": list(BLOCK)},
            "input_activations": floats | {"strategy": "group", "group_size": BLOCK[1], "dynamic": True},
        }
    weights = floats | {
        "strategy": "tensor_group" if format.global_scale else "group",
        "group_size": format.block[1],
        "scale_dtype": str(_stored_dtype(format.scales_dtypes[0])),
    }
    return {"format": f"{name}-pack-quantized", "weights": weights}


def _stored_dtype(scales: torch.dtype) -> torch.dtype:
    return torch.uint8 if scales == torch.float8_e8m0fnu else scales


def _patterns(stems: Iterable[str]) -> list[str]:
    return sorted({re.sub(r"(?<=\\\.)\d+(?=\\\.)", r"\\d+", re.escape(stem)) + "$" for stem in stems})


@dataclass(frozen=True)
class Scheme:
    format: str  # the experts'
    power_of_two_scales: bool

    def matrix(self, plain: Weight, format: str, device: torch.device) -> Weight:
        """`plain` is named "<stem>.weight", as are those below."""
        return self._named(self._packed(plain.values, format, device), plain)

    def expert(self, plain: Sequence[Weight], device: torch.device) -> list[Weight]:
        if len(plain) != 3 or not FORMATS[self.format].global_scale:
            return [self.matrix(each, self.format, device) for each in plain]
        # Engines fuse gate and up, and then keep only one global scale.
        gate, up, down = plain
        joined = self._packed(torch.cat([gate.values, up.values]), self.format, device)
        halves = self._named(joined.rows(0, gate.features), gate), self._named(joined.rows(gate.features), up)
        return [*halves, self.matrix(down, self.format, device)]

    def config(self, experts: list[str], projections: list[str], plain: list[str]) -> dict[str, Any]:
        """The quantization_config, from the stems of each kind of matrix."""
        if self.format == PROJECTIONS:
            scales = {"scale_fmt": "ue8m0"} if self.power_of_two_scales else {}
            settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(BLOCK)}
            return {"quant_method": "fp8", **settings, **scales, "modules_to_not_convert": plain}
        patterns = {self.format: _patterns(experts), PROJECTIONS: _patterns(projections)}
        groups = [
            {"targets": [f"re:{pattern}" for pattern in patterns[format]], **_group(format)}
            for format in patterns
            if patterns[format]
        ]
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": plain,
        }

    def _packed(self, values: torch.Tensor, format: str, device: torch.device) -> Weight:
        rounded = self.power_of_two_scales and format == PROJECTIONS
        return quantize(values.to(device), format, block=BLOCK, power_of_two_scales=rounded, least_error=True)

    def _named(self, packed: Weight, plain: Weight) -> Weight:
        name, scales = plain.name, packed.tensors()["scales"]
        packed = replace(packed, bias=None if plain.bias is None else plain.bias.to(packed.values.device))
        if packed.format == PROJECTIONS:
            ending = "_scale_inv" if self.format == PROJECTIONS else "_scale"
            return replace(packed, scales=scales.float(), name=name, scales_name=name + ending)
        packed = replace(packed, name=f"{name}_packed", scales_name=f"{name}_scale")
        if packed.global_scale is None:
            return replace(packed, scales=scales.view(_stored_dtype(scales.dtype)))
        # The divisor is what runs, as it is what is saved: a reciprocal cannot be undone exactly.
        divisor = 1 / packed.global_scale.view(1)
        return replace(
            packed, global_scale=divisor, global_scale_divides=True, global_scale_name=f"{name}_global_scale"
        )
