"""One operation at one shape: how torch computes it, and each of Billfish's ways to."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..direct.case import Trial, worst_row

COLD_BYTES = 128 << 20  # of distinct operands in a graph, so that none comes from L2
EIGHT_BIT_TOLERANCE = 0.1  # for activations that Billfish rounds and torch does not

Calls = Sequence[tuple[Any, ...]]


class Way(NamedTuple):
    run: Callable[..., Any]  # returns a tensor, or a tuple that starts with one
    calls: Calls
    read: Callable[[Any], Tensor] = lambda result: result  # to the form in which results are compared
    tolerance: float = 2e-2
    error: Callable[[Tensor], float] | None = None  # of the last call, if torch's result is not the judge
    is_captured: bool = True


class Problem(NamedTuple):
    name: str
    bytes: float
    operations: float
    plain: Way  # torch, on weights and caches that were widened to bf16 beforehand
    ways: dict[str, Way]

    def error(self, way: Way, result: Any, expected: Tensor) -> float:
        if way.error is not None:
            return way.error(result)
        actual = way.read(result)
        return worst_row(actual, expected.float()) if actual.shape == expected.shape else math.inf


def copies(make: Callable[[], Any], size: float) -> list[Any]:
    """Enough operands of `size` bytes to outlast L2, up to 64, and repeated until there are at least four."""
    made = [make() for _ in range(min(math.ceil(COLD_BYTES / size), 64))]
    return made * math.ceil(4 / len(made))


def cold_calls(*tensors: Tensor) -> Calls:
    """Calls that each have their own copy of the tensors."""
    return copies(lambda: tuple(each.clone() for each in tensors), sum(each.nbytes for each in tensors))


def on_each(layers: Sequence[Callable[..., Any]], *arguments: object, **more: Any) -> Way:
    return Way(lambda layer: layer(*arguments), [(layer,) for layer in layers], **more)


def from_direct(name: str, trial: Trial, module: Any, plain: Way) -> Problem:
    """A row of bench.direct, which brings its own check."""
    way = Way(trial.bind(module), trial.calls[-16:], tolerance=trial.tolerance, error=trial.error)
    return Problem(name, trial.bytes, trial.operations, plain, {"deep_gemm": way})


def normed(rows: Tensor, weight: Tensor | None = None) -> Tensor:
    return torch.nn.functional.rms_norm(rows, rows.shape[-1:], weight, 1e-6)


@functools.cache
def _byte_pairs(device: torch.device) -> Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    values, codes = torch.cat([magnitudes, -magnitudes]), torch.arange(256, device=device)
    return torch.stack([values[codes % 16], values[codes // 16]], -1).bfloat16()


def widened(values: Tensor, scales: Tensor | None = None, global_scale: Tensor | None = None) -> Tensor:
    """A matrix or a stack of them, in any format with whole blocks, as bf16."""
    if scales is None:
        return values
    if values.dtype != torch.float8_e4m3fn:
        pairs = _byte_pairs(values.device).view(torch.int32)[:, 0]
        values = pairs[values.view(torch.uint8).int()].view(torch.bfloat16)
    factors = scales.float() * (1 if global_scale is None else global_scale.view(*values.shape[:-2], 1, 1))
    blocks = values.float().unflatten(-1, (scales.shape[-1], -1)).unflatten(-3, (scales.shape[-2], -1))
    return (blocks * factors[..., :, None, :, None]).bfloat16().view(values.shape)
