"""What each module that Billfish replaces is made from."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._formats import FORMATS
from ...errors import UnsupportedError
from ...weight import Weight
from .files import ModelFiles
from .gating import gating_of
from .layouts import DOWN, ONLY, Layout
from .matrices import Matrices, Matrix
from .scheme import Scheme, packed_bytes
from .spelling import Spelling
from .stored import Piece, dense, format_of, kind_of
from .targets import Targets

Find = Callable[[], list[Matrix]]


@dataclass(frozen=True)
class Replacement:
    read: Callable[[torch.device], Sequence[Weight]]  # a linear layer's matrices, or each expert's in turn
    keys: list[str]  # the tensors that it uses
    packed_bytes: int
    power_of_two_scales: bool
    spelling: Spelling | None = None  # or else it is quantised here, and saved as it is read
    unstacks: bool = False  # whether its keys are stacks, which are saved as separate experts
    layout: Layout | None = None  # of experts
    gating: dict[str, Any] = field(default_factory=dict)  # of those that have an activation
    groups: int | None = None  # of a grouped linear layer


def _keys_of(matrices: list[Matrix]) -> list[str]:
    return list(dict.fromkeys(key for each in matrices for key in each.stored.keys))


def _published(find: Find, matrices: list[Matrix]) -> Replacement:
    """It keeps none of `matrices`, since some formats' are copies."""
    return Replacement(
        lambda _device: [dense(each.weight) for each in find()],
        _keys_of(matrices),
        sum(tensor.nbytes for each in matrices for tensor in each.weight.tensors().values()),
        all(each.power_of_two_scales for each in matrices),
        [Piece(each.stored, kind_of(each.weight), each.expert, each.rows, each.half) for each in matrices],
    )


def _require_alike(name: str, weights: Sequence[Weight]) -> None:
    for weight in weights:
        if format_of(weight) != format_of(weights[0]):
            raise UnsupportedError(
                f"{weight.name} is {format_of(weight)} and {weights[0].name} is {format_of(weights[0])}, "
                f"but in {name} only the down projections may have a format of their own"
            )


class Reader:
    def __init__(self, files: ModelFiles, targets: Targets, scheme: Scheme | None) -> None:
        self._targets, self._scheme = targets, scheme
        self.matrices = Matrices(files, targets, plain=scheme is not None)

    def linear(self, name: str, module: Any, format: str | None) -> Replacement:
        """`format` is the one to quantise it to."""
        shape, groups = (module.out_features, module.in_features), getattr(module, "n_groups", None)
        find = functools.partial(self.matrices.of_linear, name, shape, module.bias is not None)
        if (scheme := self._scheme) is None or format is None:
            return replace(_published(find, find()), groups=groups)

        def read(device: torch.device) -> list[Weight]:
            return [scheme.matrix(each.weight, format, device) for each in find()]

        size = math.ceil(math.prod(shape) * packed_bytes(format))
        return Replacement(read, _keys_of(find()), size, scheme.power_of_two_scales, groups=groups)

    def experts(self, name: str, module: Any, layout: Layout) -> Replacement:
        config = getattr(module, "config", None)
        gating = {} if layout.activation is None else gating_of(name, layout, config)
        find = functools.partial(self.matrices.of_experts, name, layout)
        matrices, roles = find(), list(layout.shapes)
        if (scheme := self._scheme) is None:
            for is_down in (False, True) if gating else ():
                own = (each for i, each in enumerate(matrices) if (roles[i % len(roles)] == DOWN) == is_down)
                _require_alike(name, [each.weight for each in own])
            return replace(_published(find, matrices), layout=layout, gating=gating)

        multiple = FORMATS[scheme.format].k_multiple
        for _, k in layout.shapes.values():
            if k % multiple != 0:
                raise UnsupportedError(
                    f"{name} has rows of {k}, but {scheme.format} needs a multiple of {multiple}"
                )
        unstacks = matrices[0].expert is not None
        prefix = self._prefix_for_separate_experts(name, layout, matrices[-1].stored.name) if unstacks else ""

        def named(matrix: Matrix, role: str) -> Weight:
            if unstacks:
                return replace(matrix.weight, name=f"{prefix}.{matrix.expert}.{role}.weight")
            expert = matrix.weight.name.rsplit(".", 2)[0]
            return (
                matrix.weight
                if matrix.rows is None
                else replace(matrix.weight, name=f"{expert}.{role}.weight")
            )

        def read(device: torch.device) -> list[Weight]:
            plain = [named(each, roles[i % len(roles)]) for i, each in enumerate(find())]
            experts = (plain[first : first + len(roles)] for first in range(0, len(plain), len(roles)))
            return [weight for expert in experts for weight in scheme.expert(expert, device)]

        size = math.ceil(
            layout.count * sum(map(math.prod, layout.shapes.values())) * packed_bytes(scheme.format)
        )
        return Replacement(
            read, _keys_of(matrices), size, scheme.power_of_two_scales, None, unstacks, layout, gating
        )

    def _prefix_for_separate_experts(self, name: str, layout: Layout, last_key: str) -> str:
        """The formats' producers read only matrices, so a stack is saved as its experts, where it was."""
        target, role = f"{name}.{layout.stacks[-1].parameter}", ONLY if ONLY in layout.shapes else DOWN
        block = last_key.removesuffix(".weight").rpartition(".")[0]
        prefix = block.removesuffix(".experts") + ".experts"
        return prefix if self._targets.find(f"{prefix}.0.{role}.weight")[0] == [target] else name
