"""A matrix or a stack as the files have it, the pieces that modules take from it, and the way back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..._formats import FORMATS
from ...errors import UnsupportedError
from ...weight import Weight, encoding_of
from .files import Form

Named = Iterator[tuple[str, torch.Tensor]]


def in_dtype_if_exact(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor takes the files' dtype only where that loses nothing."""
    if tensor.dtype == dtype or tensor.is_floating_point() != dtype.is_floating_point:
        return tensor
    cast = tensor.to(dtype)
    return cast if torch.equal(cast.to(tensor.dtype).double(), tensor.double()) else tensor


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
class Stored:
    parts: dict[str, tuple[str, Form]]  # the key and form of each of a Weight's tensors
    features: int
    divides: bool
    count: int | None = None  # of a stack
    transposed: tuple[str, ...] = ()  # the parts that have the inputs first
    # The parts that were computed from other tensors, and so can be saved only as they were.
    derived: dict[str, torch.Tensor] = field(default_factory=dict)
    derived_from: tuple[str, ...] = ()

    @staticmethod
    def of(weight: Weight, forms: Mapping[str, Form] | None = None) -> "Stored":
        """A matrix, from the names that `weight` has. Without `forms`, it is stored as it is."""
        keys = {
            "values": weight.name,
            "scales": weight.scales_name,
            "global_scale": weight.global_scale_name,
            "bias": weight.name.rpartition(".")[0] + ".bias",
        }
        parts = {
            part: (str(keys[part]), Form.of(tensor) if forms is None else forms[str(keys[part])])
            for part, tensor in weight.tensors().items()
        }
        transposed = ("values", "scales") if weight.name.endswith(".qweight") else ()  # GPTQ's
        return Stored(parts, weight.features, weight.global_scale_divides, transposed=transposed)

    @property
    def name(self) -> str:
        return self.parts["values"][0]

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self.parts.values()]

    def spell(self, pieces: Sequence[tuple["Piece", Weight]]) -> Named:
        """Its tensors, from the weights that all of its pieces now have."""
        for part in (*self.parts, *self.derived):
            whole = self._joined(part, [(piece, self._part_of(weight, part)) for piece, weight in pieces])
            if part in self.derived:
                self._require_same(part, whole.flatten(), self.derived[part].flatten())
                continue
            key, form = self.parts[part]
            if whole.dim() > 0 and math.prod(form.shape) == 1:  # one for all the experts
                self._require_same(part, whole, whole[:1].expand_as(whole))
                whole = whole[0]
            # Publishers give the same codes several dtypes.
            if part == "values" or whole.element_size() == form.dtype.itemsize == 1:
                whole = whole.view(form.dtype)
            else:
                whole = in_dtype_if_exact(whole, form.dtype)
            bits = _copyable(whole).mT if part in self.transposed else _copyable(whole)
            yield key, bits.reshape(form.shape).view(whole.dtype)

    def _part_of(self, weight: Weight, part: str) -> torch.Tensor:
        tensor: torch.Tensor = getattr(weight, part)
        if part != "global_scale":
            return tensor
        return (1 / tensor if weight.global_scale_divides != self.divides else tensor).reshape(1)

    def _joined(self, part: str, pieces: list[tuple["Piece", torch.Tensor]]) -> torch.Tensor:
        if self.count is None and pieces[0][0].rows is None:
            return pieces[0][1]
        if len({tensor.dtype for _, tensor in pieces}) > 1:
            pieces = [(piece, tensor.float()) for piece, tensor in pieces]
        placed, length = [], 0
        for piece, tensor in pieces:
            if piece.rows is None or part == "global_scale":
                numbers = torch.arange(len(tensor), device="cpu")
            else:
                numbers = piece.rows.scales if part == "scales" else piece.rows.numbers
            placed.append((piece.expert or 0, numbers, _copyable(tensor)))
            length = max(length, int(numbers.max()) + 1)
        first = placed[0][2]
        whole = first.new_empty(self.count or 1, length, *first.shape[1:])
        for expert, numbers, tensor in placed:
            whole[expert, numbers] = tensor
        for expert, numbers, tensor in placed if part.endswith(("scales", "scale")) else ():
            self._require_same(part, whole[expert, numbers], tensor)
        return (whole if self.count else whole[0]).view(pieces[0][1].dtype)

    def _require_same(self, part: str, left: torch.Tensor, right: torch.Tensor) -> None:
        if not torch.equal(_copyable(left), _copyable(right)):
            raise UnsupportedError(
                f"{self.name} cannot be saved: the files have no place for the {part} that it now has"
            )


@dataclass(frozen=True)
class Piece:
    """Where one of a packed module's matrices lies."""

    stored: Stored
    kind: str
    expert: int | None = None
    rows: Rows | None = None  # or all of them

    @property
    def features(self) -> int:
        return self.stored.features if self.rows is None else len(self.rows.numbers)
