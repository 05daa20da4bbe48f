"""Times every operation through each interface, at other shapes than the models'. It needs a GPU.

A time is from the replay of a CUDA graph, and counts only if the result is right. Beside it are its floor,
and torch on weights widened to bf16. The floor is an empty launch, plus the larger of bytes over the
bandwidth and operations over the bf16 peak. "Host" is what an eager call costs the host.
"""

import argparse
import sys
import time
from typing import Any, NamedTuple

import billfish
import torch
from torch import Tensor

from ..compare.stopwatch import Stopwatch
from ..direct import ceilings
from ..direct.case import normal
from . import attention, layers, quantizing
from .problem import Problem, Way

ROUNDS = 3
TIE = 1.02
OPERATIONS = {
    each.__name__: each
    for each in (
        *(layers.linear, layers.einsum, layers.experts, layers.grouped, layers.router, quantizing.quantize),
        *(attention.prenorm, attention.logits, attention.topk, attention.attention),
        *(attention.hyper, attention.kv_cache),
    )
}


class Row(NamedTuple):
    name: str
    interface: str
    microseconds: float
    floor: float
    torch: float
    host: float

    @property
    def flags(self) -> list[str]:
        gaps = {"floor": self.microseconds > 2 * self.floor, "torch": self.microseconds > TIE * self.torch}
        return [name for name, holds in gaps.items() if holds]

    def __str__(self) -> str:
        times = " | ".join(f"{each:.1f}" for each in (self.microseconds, self.floor, self.torch, self.host))
        ratios = f"{self.microseconds / self.floor:.2f} | {self.microseconds / self.torch:.2f}"
        return f"| {self.name} | {self.interface} | {times} | {ratios} | {', '.join(self.flags)} |"


HEADING = (
    "| Operation | Interface | Time | Floor | torch | Host | Over floor | Over torch | Behind |\n"
    f"|---|---|{'--:|' * 6}---|"
)


class Survey:
    def __init__(self, bandwidth: float | None, peak: float | None) -> None:
        self._stopwatch = Stopwatch()
        self.ceilings = ceilings.measure(self._stopwatch, bandwidth, peak)
        self.launch = self._stopwatch.time(normal(1).zero_, [()] * 64, ROUNDS)[0]
        self.rows: list[Row] = []
        self.failures: list[str] = []

    def _time(self, way: Way) -> tuple[float, float, Any]:
        """Microseconds on the GPU and on the host, and the last call's result."""
        result = way.run(*way.calls[0])  # loads kernels, and fills the allocator
        eager = way.calls[-4:] if way.is_captured else way.calls
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in eager:
            result = way.run(*call)
        host = 1e6 * (time.perf_counter() - start) / len(eager)
        if not way.is_captured:
            torch.cuda.synchronize()
            return 1e6 * (time.perf_counter() - start) / len(eager), host, result

        def run(*call: object) -> Tensor:
            """What the stopwatch poisons, which it can only if that has a NaN."""
            nonlocal result
            result = way.run(*call)
            first: Tensor = result[0] if isinstance(result, tuple) else result
            floats = {1: torch.float8_e4m3fn, 2: torch.bfloat16, 4: torch.float32, 8: torch.float64}
            return first.view(floats[first.element_size()])

        return self._stopwatch.time(run, way.calls, ROUNDS)[0], host, result

    def add(self, problem: Problem) -> None:
        by_torch, _, result = self._time(problem.plain)
        expected = problem.plain.read(result)
        expected = expected.clone() if isinstance(expected, Tensor) else expected
        bandwidth, peak, _ = self.ceilings
        floor = self.launch + max(problem.bytes / bandwidth / 1e3, problem.operations / peak / 1e6)
        for interface, way in problem.ways.items():
            microseconds, host, result = self._time(way)
            if (error := problem.error(way, result, expected)) <= way.tolerance:
                self.rows.append(Row(problem.name, interface, microseconds, floor, by_torch, host))
                print(self.rows[-1], flush=True)
            else:
                self.failures.append(f"{problem.name}, through {interface}: WRONG by {error:.1e}")

    def summarise(self, count: int) -> None:
        behind = [row for row in self.rows if row.flags]
        print(f"\n{len(behind)} of {len(self.rows)} are over twice their floor or behind torch. The worst:\n")
        print(HEADING)
        for row in sorted(behind, key=lambda row: min(2 * row.floor, row.torch) / row.microseconds)[:count]:
            print(row)
        for failure in self.failures:
            print(f"\n{failure}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m bench.survey", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    add("--bandwidth", type=float, help="GB/s; by default, what torch reaches")
    add("--peak", type=float, help="TFLOP/s; by default, what cuBLAS reaches in bf16")
    add("--worst", type=int, default=20, help="rows in the summary")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch has no GPU")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    survey = Survey(options.bandwidth, options.peak)
    limits = "{:.0f} GB/s and {:.0f} TFLOP/s".format(*survey.ceilings)
    print(f"On {torch.cuda.get_device_name()} with {layers.chosen_backend()}, in µs.", end=" ")
    print(f"The floors are from {limits}, and {survey.launch:.1f} µs for a launch.\n\n{HEADING}")
    for name in options.only:
        try:
            for problem in OPERATIONS[name]():
                survey.add(problem)
        except (billfish.BillfishError, RuntimeError) as failure:
            torch.cuda.synchronize()  # raises if the fault has ended the context
            survey.failures.append(f"{name}: FAILED, and its other rows were left out: {failure}")
    survey.summarise(options.worst)
    return int(bool(survey.failures))


if __name__ == "__main__":
    sys.exit(main())
