"""Parameters that know which part of which checkpoint tensor they hold.

A fused projection holds several tensors, and a rank holds its part of each. Tensors are copied straight into
the parameters, in any order, and quantised ones are then packed in the same memory.
"""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .... import ops
from ...._tensors import require_shape
from ....errors import BadDataError, InvalidArgumentError
from ...packing import Packing, Parameters

SCALE_BLOCK = 128  # the side of a checkpoint's FP8 blocks
_MX_GROUP = 32


class Builder(NamedTuple):
    """What every module of one rank is made with."""

    device: torch.device
    rank: int
    ranks: int
    fp4_experts: bool
    batch_invariant: bool

    @property
    def scales_dtype(self) -> torch.dtype:
        """The checkpoints with FP8 experts may have any scales."""
        return torch.float8_e8m0fnu if self.fp4_experts else torch.float32

    def share(self, size: int) -> slice:
        return slice(size // self.ranks * self.rank, size // self.ranks * (self.rank + 1))

    def parameter(self, *shape: int, dtype: torch.dtype) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=dtype, device=self.device), requires_grad=False)


class Place(NamedTuple):
    """parameter[into] = tensor[part], where the tensor has `shape` in the checkpoint."""

    parameter: str
    shape: tuple[int, ...]
    into: Any = ...
    part: Any = ...
    repeats: int = 1  # of each scale, in both directions, where ranks cut through blocks


class Matrix(NamedTuple):
    """A quantised matrix of a checkpoint, and the rank's rows and columns of it."""

    name: str
    features: int
    k: int
    rows: slice = slice(None)
    columns: slice = slice(None)

    @property
    def own_shape(self) -> tuple[int, int]:
        return len(range(self.features)[self.rows]), len(range(self.k)[self.columns])


class Loaded(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, Place] = {}  # by the tensors' names in the checkpoint

    def add(self, builder: Builder, attribute: str, name: str, *shape: int, dtype: torch.dtype) -> None:
        """A parameter that is one whole tensor."""
        self.register_parameter(attribute, builder.parameter(*shape, dtype=dtype))
        self.places[name] = Place(attribute, shape)

    def load(self, name: str, tensor: Tensor) -> None:
        place = self.places[name]
        require_shape(name, tensor, *place.shape)
        if place.repeats > 1:
            tensor = _as_dtype(name, tensor, torch.float32)
            tensor = tensor.repeat_interleave(place.repeats, 0).repeat_interleave(place.repeats, 1)
        target = getattr(self, place.parameter).data[place.into]
        target.copy_(_as_dtype(name, tensor[place.part], target.dtype))

    def finish(self) -> None:
        """Called after the last of a batch of loads."""


def _as_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Codes are never converted as numbers, and scales never rounded."""
    if name.endswith(".scale") and tensor.dtype == torch.uint8:
        tensor = tensor.view(torch.float8_e8m0fnu)
    if tensor.dtype == dtype:
        return tensor
    if dtype == torch.int8 and tensor.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        return tensor.view(dtype)
    if name.endswith(".scale") and tensor.is_floating_point():
        converted = tensor.float().to(dtype)
        if dtype == torch.float32 or torch.equal(converted.float(), tensor.float()):
            return converted
        raise InvalidArgumentError(f"{name} must hold powers of two, as in every checkpoint with FP4 experts")
    if (
        min(tensor.element_size(), dtype.itemsize) == 1
        or tensor.is_floating_point() != dtype.is_floating_point
    ):
        raise InvalidArgumentError(f"{name} is {tensor.dtype}, but must be {dtype}")
    return tensor.to(dtype)


class Packed(Loaded):
    packing: Packing
    stacked = False  # whether its parameters have a first dimension for experts

    def load(self, name: str, tensor: Tensor) -> None:
        self.packing.unpack(self)
        super().load(name, tensor)

    def finish(self) -> None:
        try:
            self.packing.pack(self)
        except BadDataError as error:  # it has only the parameter's name, which every layer shares
            raise BadDataError(f"{os.path.commonprefix(list(self.places))}*: {error}") from None

    def add_stack(
        self, builder: Builder, attribute: str, stack: list[list[Matrix]], block: int | None
    ) -> Parameters:
        """Each list is one matrix of the stack, joined by rows. Without a `block` the format is MXFP4."""
        rows, columns = sum(each.own_shape[0] for each in stack[0]), stack[0][0].own_shape[1]
        values, scales = f"{attribute}_values", f"{attribute}_scales"
        if block is None:
            tensors = [
                (values, "weight", torch.int8, (1, 2), 1),
                (scales, "scale", torch.float8_e8m0fnu, (1, _MX_GROUP), 1),
            ]
        else:
            tensors = [
                (values, "weight", torch.float8_e4m3fn, (1, 1), 1),
                (scales, "scale", builder.scales_dtype, (block, block), SCALE_BLOCK // block),
            ]
        leading = (len(stack),) if self.stacked else ()
        for parameter, suffix, dtype, (height, width), repeats in tensors:
            self.register_parameter(
                parameter, builder.parameter(*leading, rows // height, columns // width, dtype=dtype)
            )
            for number, matrices in enumerate(stack):
                for matrix, own_rows in _joined(matrices):
                    self.places[f"{matrix.name}.{suffix}"] = Place(
                        parameter,
                        (-(matrix.features // -(height * repeats)), -(matrix.k // -(width * repeats))),
                        (number, _coarser(own_rows, height)) if leading else _coarser(own_rows, height),
                        (_coarser(matrix.rows, height), _coarser(matrix.columns, width)),
                        repeats,
                    )
        return Parameters(values, scales)


def _joined(matrices: list[Matrix]) -> Iterator[tuple[Matrix, slice]]:
    start = 0
    for matrix in matrices:
        yield matrix, slice(start, start := start + matrix.own_shape[0])


def _coarser(span: slice, size: int) -> slice:
    return span if span.stop is None else slice(span.start // size, span.stop // size)


class Fp8Projection(Packed):
    """Block-FP8 matrices that take the same input, in one product."""

    def __init__(self, builder: Builder, *matrices: Matrix) -> None:
        super().__init__()
        self.widths = [each.own_shape[0] for each in matrices]
        weight = self.add_stack(builder, "weight", [list(matrices)], SCALE_BLOCK)
        self.packing = Packing(
            None,
            self,
            [weight],
            [SCALE_BLOCK] * 2,
            torch.bfloat16,
            engine_uses_fp8=True,
            batch_invariant=builder.batch_invariant,
        )

    def forward(self, input: Tensor) -> Tensor:
        return self.packing.run_linear(self, input)


class Bf16Projection(Loaded):
    """bf16 matrices that take the same input, in one product with a float32 result."""

    weight: nn.Parameter

    def __init__(self, builder: Builder, *matrices: Matrix) -> None:
        super().__init__()
        self.widths = [each.features for each in matrices]
        self.weight = builder.parameter(sum(self.widths), matrices[0].k, dtype=torch.bfloat16)
        for matrix, rows in _joined(list(matrices)):
            self.places[f"{matrix.name}.weight"] = Place("weight", (matrix.features, matrix.k), rows)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda:
            return torch.mm(input, self.weight.T, out_dtype=torch.float32)
        output = input.new_empty(len(input), len(self.weight), dtype=torch.float32)
        ops.gemm((input, None, 0, 0), (self.weight, None, 0, 0), output)
        return output


class Experts(Packed):
    """The rank's part of the width of every expert, the shared one too."""

    stacked = True

    def __init__(
        self, builder: Builder, name: str, hidden: int, width: int, experts: int, limit: float
    ) -> None:
        super().__init__()
        own, block = builder.share(width), math.gcd(width // builder.ranks, SCALE_BLOCK)
        stacks = []
        for kind, names, is_fp4 in (
            ("routed", [f"{name}.experts.{number}" for number in range(experts)], builder.fp4_experts),
            ("shared", [f"{name}.shared_experts"], False),
        ):
            gate_up = [
                [Matrix(f"{each}.{w}", width, hidden, rows=own) for w in ("w1", "w3")] for each in names
            ]
            down = [[Matrix(f"{each}.w2", hidden, width, columns=own)] for each in names]
            for role, stack in (("gate_up", gate_up), ("down", down)):
                stacks.append(self.add_stack(builder, f"{kind}_{role}", stack, None if is_fp4 else block))
        self.packing = Packing(
            None,
            self,
            stacks,
            [block] * 2,
            torch.bfloat16,
            limit=limit,
            engine_uses_fp8=True,
            batch_invariant=builder.batch_invariant,
        )

    def forward(self, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.packing.run_experts(self, input, ids, weights)
