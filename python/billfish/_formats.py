"""The library's table of weight formats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ._binding import query
from ._tensors import dtype_named, integer, require_among
from .errors import InvalidArgumentError


class Format(NamedTuple):
    name: str
    number: int
    bits: int
    values_per_entry: int  # of a tensor of values
    values_dtypes: tuple[torch.dtype, ...]  # in both of these, the usual one is first
    scales_dtypes: tuple[torch.dtype, ...]
    block: tuple[int, int]  # the rows and columns that share a scale
    variable: tuple[bool, bool]  # whether each of those is a matrix's own
    k_multiple: int
    global_scale: bool
    can_quantize: bool


def _format_of(row: dict[str, Any]) -> Format:
    for key in ("values_dtypes", "scales_dtypes"):
        row[key] = tuple(map(dtype_named, row[key]))
    row["block"], row["variable"] = tuple(row["block"]), tuple(row["variable"])
    return Format(**row)


FORMATS = {row["name"]: _format_of(row) for row in query("formats")}
QUANTIZED = [name for name, format in FORMATS.items() if format.can_quantize]
VALUES_PER_ENTRY: dict[torch.dtype, int] = {
    dtype: 8 * dtype.itemsize // each.bits for each in FORMATS.values() for dtype in each.values_dtypes
}
WHOLE_ROW = FORMATS["fp8_row"].block[1]  # so many columns give any row one scale
F32_SCALES = -1  # BILLFISH_F32_SCALES


class Encoding(NamedTuple):
    """A format, and those sides of its block that are variable."""

    format: str
    block_rows: int = 0
    block_k: int = 0

    @property
    def info(self) -> Format:
        return FORMATS[self.format]

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        (rows, k), (own_rows, own_k) = self.info.block, self.info.variable
        return self.block_rows if own_rows else rows, self.block_k if own_k else k

    def scales_shape(self, features: int, k: int) -> tuple[int, int]:
        return -(features // -self.block[0]), -(k // -self.block[1])

    def values_like(self, k: int) -> tuple[int, torch.dtype]:
        """The columns and dtype of the values."""
        return k // self.info.values_per_entry, self.info.values_dtypes[0]

    def arguments(self) -> tuple[int, int, int]:
        """As a binding reads it."""
        return self.info.number, self.block_rows, self.block_k


def block_of(sides: Sequence[Any]) -> tuple[int, int]:
    if len(sides) != 2:
        raise InvalidArgumentError(f"block is {sides}, but must be rows and columns")
    return integer("block[0]", sides[0]), integer("block[1]", sides[1])


def encoding_with(format: str, block: Sequence[Any]) -> Encoding:
    """Only the variable sides of `block` count."""
    require_among("format", format, FORMATS)
    own_rows, own_k = FORMATS[format].variable
    rows, k = block_of(block) if own_rows or own_k else (0, 0)
    return Encoding(format, rows * own_rows, k * own_k)
