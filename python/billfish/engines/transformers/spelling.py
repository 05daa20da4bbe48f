"""The way from packed modules back to the tensors of the files."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...errors import UnsupportedError
from ...experts import Experts
from ...linear import Linear
from ...weight import Weight
from .modules import GroupedLinear, LinearParts
from .stored import Named, Piece, Stored, kind_of

Spelling = Sequence[Piece]  # one for each of a module's matrices


def _require(name: str, found: str, stored: str) -> None:
    if found != stored:
        raise UnsupportedError(
            f"{name} cannot be saved: it is {found} now, and {stored} in the model's files"
        )


def _weights_of(name: str, module: Any, count: int) -> Iterator[Weight]:
    """They are exported as they are needed."""

    def described(matrices: int) -> str:
        return "a packed linear layer" if matrices == 1 else f"{matrices} packed matrices"

    if isinstance(module, Linear | GroupedLinear):
        _require(name, described(1), described(count))
        yield module.export()
    elif isinstance(module, LinearParts):
        _require(name, described(len(module.parts)), described(count))
        for number, part in enumerate(module.parts):
            yield from _weights_of(f"{name}.parts.{number}", part, 1)
    elif isinstance(module, Experts):
        shared = "" if module.export_shared() is None else " and a shared expert"
        for number in range(module.num_experts):
            weights = [each for each in module.export(number) if each is not None]
            _require(name, described(module.num_experts * len(weights)) + shared, described(count))
            yield from weights
    else:
        _require(name, f"a {type(module).__module__}.{type(module).__name__}", described(count))


def spell(modules: Iterable[tuple[str, Any, Spelling]]) -> Named:
    """A tensor is given as soon as all its pieces have been seen, which may be in several modules."""
    waiting: dict[str, list[tuple[Piece, Weight]]] = defaultdict(list)
    rows: Counter[str] = Counter()
    for name, module, spelling in modules:
        for weight, piece in zip(_weights_of(name, module, len(spelling)), spelling, strict=True):
            stored: Stored = piece.stored
            _require(stored.name, kind_of(weight), piece.kind)
            waiting[stored.name].append((piece, weight))
            rows[stored.name] += piece.features
            if rows[stored.name] == stored.features * (stored.count or 1):
                yield from stored.spell(waiting.pop(stored.name))
    for key in waiting:
        raise UnsupportedError(f"{key} cannot be saved: the model has lost a module that held a part of it")
