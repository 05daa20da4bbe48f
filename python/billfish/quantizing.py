"""Quantising, dequantising, requantising and scale layouts."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from . import ops
from ._formats import FORMATS, QUANTIZED
from ._tensors import ACTIVATION_DTYPES, require_among
from .errors import InvalidArgumentError
from .weight import Weight, encoding_of

Layout = Literal["grid", "sm90", "sm100"]


def quantize(
    weight: Tensor,
    format: str,
    *,
    block: tuple[int, int] = (128, 128),
    power_of_two_scales: bool = False,
    least_error: bool = False,
) -> Weight:
    """A bfloat16, float16 or float32 matrix, or a stack of them. The result does not keep `weight` alive.

    Block FP8's scales are float32, or e8m0 with `power_of_two_scales`. With `least_error`, each FP4
    block takes the nearby scale with the least squared error, even one that clips.
    """
    require_among("format", format, QUANTIZED)
    dtypes = FORMATS[format].scales_dtypes
    dtype = torch.float32 if torch.float32 in dtypes and not power_of_two_scales else dtypes[0]
    values, scales, global_scale = ops.quantize(
        weight.detach(), format, block, dtype, "grid", False, least_error
    )
    return Weight(values, scales, global_scale if FORMATS[format].global_scale else None, block=block)


def dequantize(weight: Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The matrix or stack that a weight stands for, on its device and without its bias.

    Each value times its scales is computed in float32, and then rounded to bfloat16, float16 or float32.
    """
    if dtype not in (*ACTIVATION_DTYPES, torch.float32):
        raise InvalidArgumentError(f"dtype is {dtype}, but must be bfloat16, float16 or float32")
    encoding, values = encoding_of(weight), weight.values.detach()
    if weight.scales is None:
        return values.to(dtype, copy=True)
    scale = None if weight.global_scale is None else weight.global_scale.detach()
    return ops.dequantize(
        values, weight.scales.detach(), scale, *encoding, bool(weight.global_scale_divides), dtype
    )


def quantize_activations(
    input: Tensor, *, group: int = 128, layout: Layout = "grid", power_of_two_scales: bool = False
) -> tuple[Tensor, Tensor]:
    """e4m3 values, and a scale for each `group` of a row. The sm100 layout holds only powers of two."""
    values, scales, _ = ops.quantize(
        input, "fp8_block", (1, group), torch.float32, layout, power_of_two_scales
    )
    return values, scales


def requantize(weight: Weight, *, in_place: bool = False) -> tuple[Weight, Tensor]:
    """Block FP8 with e8m0 scales, and the relative error of that second rounding, on the weight's device.

    `in_place` overwrites the weight's own tensors, and its scales keep their dtype.
    """
    if weight.scales is None:
        raise InvalidArgumentError(f"{weight.name} has no scales")
    if in_place:
        return weight, ops.requantize_in_place(weight.values.detach(), weight.scales.detach(), weight.block)
    values, scales, error = ops.requantize(weight.values.detach(), weight.scales.detach(), weight.block)
    return replace(weight, values=values, scales=scales), error


def convert_scales(
    scales: Tensor,
    rows: int,
    k: int,
    *,
    block: tuple[int, int],
    source: Layout = "grid",
    layout: Layout,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The scales of [rows, k] matrices in another layout. `dtype` is that of a grid.

    It never rounds: a scale that does not fit raises BadDataError, or in a graph capture becomes NaN.
    """
    return ops.convert_scales(scales, rows, k, block, source, layout, dtype)
