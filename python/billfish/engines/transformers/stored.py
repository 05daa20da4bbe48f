"""A matrix or a stack as the files have it, the pieces that modules take from it, and the way back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..._formats import FORMATS
from ...errors import UnsupportedError
from ...weight import Weight, encoding_of
from .files import Form, same_bytes

Named = Iterator[tuple[str, torch.Tensor]]


def in_dtype_if_exact(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor takes the files' dtype only where that loses nothing."""
    if tensor.dtype == dtype or tensor.is_floating_point() != dtype.is_floating_point:
        return tensor
    cast = tensor.to(dtype)
    return cast if same_bytes(cast.to(tensor.dtype), tensor) else tensor


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    """torch has few operators for its one-byte floats."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def dense(weight: Weight) -> Weight:
    """With a copy of each tensor whose rows are not contiguous, as they are not in a transposed stack."""
    strided = {
        part: each for part, each in weight.tensors().items() if each.dim() == 2 and each.stride(1) != 1
    }
    copies = {
        part: _copyable(each).clone(memory_format=torch.contiguous_format).view(each.dtype)
        for part, each in strided.items()
    }
    return replace(weight, **copies) if copies else weight


def _block_rows(weight: Weight) -> int:
    return 1 if weight.scales is None else encoding_of(weight).block[0]


def format_of(weight: Weight) -> str:
    """With its blocks, where the format leaves them open."""
    encoding = encoding_of(weight)
    block = tuple(map(min, encoding.block, (weight.features, weight.k)))
    return encoding.format + (f" in blocks of {block}" if any(encoding.info.variable) else "")


def kind_of(weight: Weight) -> str:
    """All that the config and the tensors' names say of a weight."""
    return (
        f"{weight.features} x {weight.k} {format_of(weight)} with {'no' if weight.bias is None else 'a'} bias"
    )


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of a matrix's rows, in any order."""

    numbers: torch.Tensor
    side: int  # each run of so many shares its scales
    scales: torch.Tensor  # each run's row of them

    @staticmethod
    def of(weight: Weight, choices: Sequence[torch.Tensor]) -> list["Rows"]:
        """Where a choice starts inside a block of scales, all of them get smaller blocks."""
        block = _block_rows(weight)
        changes = ((each // block).diff().nonzero()[:, 0] + 1 for each in choices)
        side = math.gcd(block, *(place for each in changes for place in each.tolist()))
        if side != block and side % FORMATS[weight.format].k_multiple != 0:
            raise UnsupportedError(
                f"the model reorders or splits the rows of {weight.name} inside its blocks of {block}"
            )
        return [Rows(each, side, each[::side] // block) for each in choices]

    def index(self, part: str) -> torch.Tensor | slice:
        """A slice where one will do, since that copies nothing."""
        numbers = self.scales if part == "scales" else self.numbers
        first, steps = int(numbers[0]), numbers.diff().unique().tolist() or [1]
        return slice(first, int(numbers[-1]) + 1, steps[0]) if len(steps) == 1 and steps[0] > 0 else numbers

    def take(self, weight: Weight) -> Weight:
        """From a matrix, or from each of a stack's."""
        taken = {}
        for part, tensor in weight.tensors().items():
            if part != "global_scale":
                place = (..., self.index(part)) if part == "bias" else (..., self.index(part), slice(None))
                taken[part] = _copyable(tensor)[place].view(tensor.dtype)
        block = weight.block if self.side == _block_rows(weight) else (self.side, weight.block[1])
        return replace(weight, **taken, block=block)


@dataclass(frozen=True, eq=False)
class Array:
    """Where one part of a matrix, such as its scales, lies in a tensor of the files."""

    key: str
    form: Form
    shape: tuple[int, int]
    strides: tuple[int, ...]  # of the experts, rows and columns
    up_offset: int = 0  # where a joined gate and up have one scale each
    fixed: torch.Tensor | None = None  # its value, if that was computed from other tensors

    @staticmethod
    def dense(key: str, form: Form, rows: int, columns: int, inputs_first: bool = False) -> "Array":
        return Array(
            key, form, (rows, columns), (rows * columns, *((1, rows) if inputs_first else (columns, 1)))
        )

    def view(self, tensor: torch.Tensor, count: int, half: int) -> torch.Tensor:
        offset = tensor.storage_offset() + half * self.up_offset
        return tensor.as_strided((count, *self.shape), self.strides, offset)


@dataclass(frozen=True, eq=False)
class Stored:
    parts: dict[str, Array]  # by the name that a Weight gives each
    features: int
    divides: bool
    count: int | None = None  # of a stack
    computed: dict[str, Array] = field(default_factory=dict)  # these parts can be saved only as they were
    beside: tuple[str, ...] = ()  # a stack's other tensors, which have been accounted for

    @staticmethod
    def of(weight: Weight, forms: Mapping[str, Form] | None = None) -> "Stored":
        """A matrix, from the names that `weight` has. Without `forms`, it is stored as it is."""
        keys = {
            "values": weight.name,
            "scales": weight.scales_name,
            "global_scale": weight.global_scale_name,
            "bias": weight.name.rpartition(".")[0] + ".bias",
        }
        parts, is_gptq = {}, weight.name.endswith(".qweight")
        for part, tensor in weight.tensors().items():
            key, rows = str(keys[part]), len(tensor) if tensor.dim() else 1
            form = Form.of(tensor) if forms is None else forms[key]
            parts[part] = Array.dense(key, form, rows, math.prod(form.shape) // rows, is_gptq)
        return Stored(parts, weight.features, weight.global_scale_divides)

    @property
    def name(self) -> str:
        return self.parts["values"].key

    @property
    def keys(self) -> list[str]:
        return [array.key for array in self.parts.values()]

    def spell(self, pieces: Sequence[tuple["Piece", Weight]]) -> Named:
        """Its tensors, from the weights that all of its pieces now have."""
        for part, array in (self.parts | self.computed).items():
            tensors = [self._as_stored(weight, part, array) for _, weight in pieces]
            if len({each.dtype for each in tensors}) > 1:
                tensors = [self._as_stored(weight, part, array, wide=True) for _, weight in pieces]
            whole = tensors[0].new_empty(array.form.shape) if array.fixed is None else array.fixed
            places = []
            for (piece, _), tensor in zip(pieces, tensors, strict=True):
                matrix = array.view(_copyable(whole), self.count or 1, piece.half)[piece.expert or 0]
                rows = slice(None) if piece.rows is None or part == "global_scale" else piece.rows.index(part)
                places.append((matrix, rows, _copyable(tensor)))
            if array.fixed is None:
                for matrix, rows, tensor in places:
                    matrix[rows] = tensor
                yield array.key, whole
            # Pieces may share scales in the files, and have been given different ones since.
            if "scale" in part and not all(matrix[rows].equal(tensor) for matrix, rows, tensor in places):
                raise UnsupportedError(
                    f"{self.name} cannot be saved: the files have no place for the {part} that it now has"
                )

    def _as_stored(self, weight: Weight, part: str, array: Array, wide: bool = False) -> torch.Tensor:
        tensor: torch.Tensor = getattr(weight, part)
        if part == "global_scale" and weight.global_scale_divides != self.divides:
            tensor = 1 / tensor
        if wide:
            return tensor.float().reshape(-1, array.shape[1])
        # Publishers give the same codes several dtypes.
        is_codes = part == "values" and not array.form.is_plain
        if is_codes or tensor.element_size() == array.form.dtype.itemsize == 1:
            return tensor.view(array.form.dtype)
        return in_dtype_if_exact(tensor, array.form.dtype).reshape(-1, array.shape[1])


@dataclass(frozen=True)
class Piece:
    """Where one of a packed module's matrices lies."""

    stored: Stored
    kind: str
    expert: int | None = None
    rows: Rows | None = None  # or all of them
    half: int = 0  # 1 for the up of a joined gate and up

    @property
    def features(self) -> int:
        return self.stored.features if self.rows is None else len(self.rows.numbers)
