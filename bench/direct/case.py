"""What a row of the table is made of."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEVICE = "cuda"
COLD_BYTES = 256 << 20  # of distinct operands in a graph, so that none comes from L2
E2M1 = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


class Trial(NamedTuple):
    # From a module with DeepGEMM's functions to what makes one call and returns its output.
    bind: Callable[[Any], Callable[..., Tensor]]
    calls: Sequence[tuple[Any, ...]]
    error: Callable[[Tensor], float]  # of the last call's output
    bytes: float
    operations: float
    fp8: bool = True  # which peak bounds it
    tolerance: float = 1e-2


class Case(NamedTuple):
    name: str
    make: Callable[[], Trial]
    # Cases with the same one are compiled in the same process. None if no DeepGEMM takes the operands.
    family: str | None
    summary: str = ""  # the geometric mean that it belongs to
    prepared: "Case | None" = None  # the same work by a prepared layer


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def integers(values: Any) -> Tensor:
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def cold(make: Callable[[], tuple[Any, ...]], size: float) -> list[tuple[Any, ...]]:
    """Enough calls of `size` bytes to outlast L2, and at least eight so that a replay's own cost is small."""
    calls = [make() for _ in range(min(max(math.ceil(COLD_BYTES / size), 2), 256))]
    return calls * math.ceil(8 / len(calls))


def decoded(values: Tensor, scales: Tensor) -> Tensor:
    """One matrix in float32. Its blocks are whole."""
    if values.dtype != torch.float8_e4m3fn:
        codes = values.view(torch.uint8).int()
        values = torch.tensor(E2M1, device=DEVICE)[torch.stack([codes % 16, codes // 16], -1).flatten(1)]
    if scales.dtype != torch.float32:
        scales = (scales.view(torch.uint8).float() - 127).exp2()
    blocks = values.float().view(len(scales), -1, scales.shape[1], values.shape[1] // scales.shape[1])
    return (blocks * scales[:, None, :, None]).view(values.shape)


def worst_row(actual: Tensor, expected: Tensor) -> float:
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nan_to_num(math.inf, math.inf).max())
