"""The card's bandwidth and peaks, as torch reaches them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..compare.stopwatch import Stopwatch
from .case import DEVICE, Trial, normal

SIDE = 8192
FLOATS = 1 << 29


class Ceilings(NamedTuple):
    bandwidth: float  # GB/s
    bf16: float  # TFLOP/s
    fp8: float

    def floor(self, trial: Trial) -> float:
        """In microseconds."""
        peak = self.fp8 if trial.fp8 else self.bf16
        return max(trial.bytes / self.bandwidth / 1e3, trial.operations / peak / 1e6)


def measure(stopwatch: Stopwatch, bandwidth: float | None, peak: float | None) -> Ceilings:
    """Only those that are not given."""

    def rate(work: float, run: Callable[[], Tensor]) -> float:
        return work / float(stopwatch.time(run, [()] * 2, 5)[0])

    if bandwidth is None:
        source, half = torch.rand(FLOATS, device=DEVICE), FLOATS // 2
        streams = source.sum, lambda: source.view(-1, 8192).sum(1), lambda: source[:half].copy_(source[half:])
        bandwidth = max(rate(4 * FLOATS / 1e3, run) for run in streams)
    if peak is not None:
        return Ceilings(bandwidth, peak, peak)
    a, b, operations = normal(SIDE, SIDE), normal(SIDE, SIDE), 2 * SIDE**3 / 1e6
    bf16 = rate(operations, lambda: a @ b.T)
    if torch.cuda.get_device_capability() < (8, 9):
        return Ceilings(bandwidth, bf16, bf16)
    a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=DEVICE)
    fp8 = rate(
        operations,
        lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
    )
    return Ceilings(bandwidth, bf16, fp8)
