"""The operators that quantise, requantise and lay out scales."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .._binding import bind
from .._formats import FORMATS, QUANTIZED, Encoding
from .._tensors import require_among
from ..errors import InvalidArgumentError
from ._dispatch import define

_run_quantize = bind("quantize", probe="quantize")
_run_requantize = bind("requantize", probe="requantize")
_run_convert = bind("convert_scales", probe="scales")


class _Stack:
    """Matrices of [rows, k] under any leading dimensions. The sizes may stay symbolic, but not the block."""

    def __init__(
        self, like: Tensor, shape: Sequence[int], block: Sequence[int], format: str = "fp8_block"
    ) -> None:
        require_among("format", format, QUANTIZED)
        if len(shape) < 2 or len(block) != 2 or min(block) <= 0:
            raise InvalidArgumentError(f"a shape of {list(shape)} in blocks of {list(block)} is no matrix")
        *self.leading, self.rows, self.k = shape
        own_rows, own_k = FORMATS[format].variable
        self.encoding = Encoding(format, int(block[0]) * own_rows, int(block[1]) * own_k)
        self._empty = like.new_empty

    def empty_values(self) -> Tensor:
        columns, dtype = self.encoding.values_like(self.k)
        return self._empty(*self.leading, self.rows, columns, dtype=dtype)

    def empty_scales(self, layout: str, dtype: torch.dtype) -> Tensor:
        rows, blocks = self.encoding.scales_shape(self.rows, self.k)
        if layout == "grid":
            return self._empty(*self.leading, rows, blocks, dtype=dtype)
        columns, dtype = (blocks, torch.float32) if layout == "sm90" else ((blocks + 3) // 4, torch.int32)
        padded = self._empty(*self.leading, columns, (self.rows + 3) // 4 * 4, dtype=dtype)
        return padded.mT[..., : self.rows, :]


def _has_data(tensor: Tensor) -> bool:
    """Without data an operator only allocates its outputs, so none needs a separate fake."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def _quantize(
    input: Tensor,
    format: str,
    block: list[int],
    scales_dtype: torch.dtype,
    layout: str,
    power_of_two_scales: bool,
    least_error: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    stack = _Stack(input, input.shape, block, format)
    matrices = stack.leading if FORMATS[format].global_scale else [0]
    global_scales = input.new_empty(matrices, dtype=torch.float32)
    outputs = stack.empty_values(), stack.empty_scales(layout, scales_dtype), global_scales
    if _has_data(input):
        _run_quantize(
            (input, *outputs), (*stack.encoding.arguments(), layout, power_of_two_scales, least_error)
        )
    return outputs


def _requantize_into(stack: _Stack, values: Tensor, scales: Tensor, outputs: tuple[Tensor, Tensor]) -> Tensor:
    loss = values.new_zeros(4, dtype=torch.float64)  # a billfish_loss: two doubles, then two counts
    if _has_data(values):
        _run_requantize((values, scales, *outputs, loss), stack.encoding.arguments())
    error = (loss[0] / loss[1].clamp(min=torch.finfo(torch.float64).tiny)).sqrt()
    return error.masked_fill(loss.view(torch.int64)[3] > 0, math.nan)


def _requantize(values: Tensor, scales: Tensor, block: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    stack = _Stack(values, values.shape, block)
    outputs = stack.empty_values(), stack.empty_scales("grid", torch.float8_e8m0fnu)
    return *outputs, _requantize_into(stack, values, scales, outputs)


def _requantize_in_place(values: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    return _requantize_into(_Stack(values, values.shape, block), values, scales, (values, scales))


def _convert_scales(
    scales: Tensor,
    rows: int,
    k: int,
    block: list[int],
    source: str,
    layout: str,
    dtype: torch.dtype,
    checked: bool = True,
) -> Tensor:
    stack = _Stack(scales, [*scales.shape[:-2], rows, k], block)
    converted = stack.empty_scales(layout, dtype)
    if _has_data(scales):
        _run_convert((scales, converted), (rows, k, *stack.encoding.arguments(), source, layout, checked))
    return converted


quantize = define(_quantize)
requantize = define(_requantize)
requantize_in_place = define(_requantize_in_place, writes=("values", "scales"))
convert_scales = define(_convert_scales)
