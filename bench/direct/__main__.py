"""Times DeepGEMM's functions as Billfish provides them, at DeepSeek-V4-Flash's shapes. It needs a GPU.

Beside each is an installed DeepGEMM, with programmatic dependent launch or without, whichever is faster.
A row of experts is both grouped GEMMs for that many tokens. Beside it is the whole prepared call with fp8
activations, which also groups, quantises, gates and sums.
"""

import argparse
import math
import os
import re
import statistics
import sys
import time
import unittest.mock
from collections import defaultdict
from typing import Any

import billfish
import torch
from billfish.deep_gemm import own

from ..compare.stopwatch import Stopwatch
from . import attention, ceilings, experts, peer
from .case import Case, Trial

ROUNDS = 7
PEER, PREPARED = "DeepGEMM", "Prepared"


class Run:
    """Measures and prints rows, and remembers what the summary needs."""

    def __init__(self, options: argparse.Namespace, refused: dict[str, str]) -> None:
        self._stopwatch, self._refused = Stopwatch(), refused
        self._backends: list[str] = options.backends
        self._peer = None if options.alone else peer.module()
        self._prepared: dict[str, float | None] = {}
        self._speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._notes: dict[str, list[str]] = defaultdict(list)
        self.failed = False
        self.ceilings = ceilings.measure(self._stopwatch, options.bandwidth, options.peak)
        self.columns = ["Billfish", *self._backends, "Floor", *[PEER] * bool(self._peer), PREPARED]

    def _time(self, case: Case, trial: Trial, column: str, module: Any) -> tuple[float | None, float]:
        """Microseconds, or None if there is no right output, and the error."""
        try:
            microseconds, output = self._stopwatch.time(trial.bind(module), trial.calls, ROUNDS)
        except (billfish.BillfishError, RuntimeError, TypeError) as failure:
            torch.cuda.synchronize()  # raises if the fault has ended the context
            declined = column == PEER or (
                column in self._backends and isinstance(failure, billfish.UnsupportedError)
            )
            self.failed |= not declined
            self._notes[f"{column}: {peer.first_line(failure)}"].append(case.name)
            return None, math.nan
        if (error := trial.error(output)) <= trial.tolerance:
            return microseconds, error
        self.failed |= column != PEER
        self._notes[f"{column}: WRONG"].append(f"{case.name} ({error:.1e}, {microseconds:.1f} µs)")
        return None, error

    def _time_peer(self, case: Case, trial: Trial) -> float | None:
        if case.name in self._refused:
            self._notes[f"{PEER}: {self._refused[case.name]}"].append(case.name)
        if self._peer is None or case.family is None or case.name in self._refused:
            return None
        times = []
        for pdl in (False, True):
            self._peer.set_pdl(pdl)
            times.append(self._time(case, trial, PEER, self._peer)[0])
        return min(filter(None, times), default=None)

    def _time_prepared(self, case: Case) -> float | None:
        if case.name not in self._prepared:
            try:
                self._prepared[case.name] = self._time(case, case.make(), PREPARED, None)[0]
            except billfish.UnsupportedError as failure:
                self._prepared[case.name] = None
                self._notes[f"{PREPARED}: {peer.first_line(failure)}"].append(case.name)
        return self._prepared[case.name]

    def row(self, case: Case) -> None:
        times = {PREPARED: case.prepared and self._time_prepared(case.prepared)}
        trial = case.make()
        ours, error = self._time(case, trial, "Billfish", own)
        times |= {"Billfish": ours, "Floor": self.ceilings.floor(trial), PEER: self._time_peer(case, trial)}
        for backend in self._backends:
            with unittest.mock.patch.dict(os.environ, BILLFISH_BACKEND=backend):
                times[backend] = self._time(case, trial, backend, own)[0]
        for column in ("Floor", PEER, PREPARED):
            if ours and (theirs := times[column]):
                self._speeds[case.summary, column].append(theirs / ours)
        cells = [f"{times[column]:.1f}" if times[column] else "" for column in self.columns]
        print(f"| {case.name} | {' | '.join(cells)} | {error:.0e} |", flush=True)

    def summarise(self) -> None:
        columns = [each for each in ("Floor", PEER, PREPARED) if each in self.columns]
        print("\nBillfish's speed as a share of each, as a geometric mean and (at its lowest)\n")
        print(f"| Rows | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for summary in dict.fromkeys(summary for summary, _ in self._speeds):
            speeds = [self._speeds.get((summary, column)) for column in columns]
            cells = [f"{statistics.geometric_mean(x):.2f} ({min(x):.2f})" if x else "" for x in speeds]
            print(f"| {summary} | {' | '.join(cells)} |")
        for note, names in self._notes.items():
            print(f"\n{note}: {'; '.join(names[:6])}{f' and {len(names) - 6} more' * (len(names) > 6)}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m bench.direct", description=__doc__)
    add = parser.add_argument
    add("--only", type=re.compile, default="", help="the start of the rows' names, as a regular expression")
    add("--backends", nargs="+", default=[], help="more columns, each with one backend or tile forced")
    add("--bandwidth", type=float, help="GB/s; by default, what torch reaches")
    add("--peak", type=float, help="TFLOP/s; by default, what cuBLAS reaches in each row's type")
    add("--alone", action="store_true", help="leave out an installed DeepGEMM")
    add(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile it first, or 0"
    )
    add("--compile-only", action="store_true", help="fill DeepGEMM's cache and time nothing")
    return parser


def main() -> int:
    start, parser = time.monotonic(), make_parser()
    options = parser.parse_args()
    cases = [case for case in (*attention.cases(), *experts.cases()) if options.only.match(case.name)]
    if not cases:
        parser.error(f"no row's name starts with '{options.only.pattern}'")
    if not torch.cuda.is_available():
        parser.error("torch has no GPU")
    installed = None if options.alone else peer.module()
    refused = peer.compile_all(cases, options.jobs) if installed and options.jobs > 0 else {}
    if installed:
        print(f"DeepGEMM {installed.__version__} is ready after {time.monotonic() - start:.0f} s")
    if options.compile_only:
        return 0

    run = Run(options, refused)
    limits = "{:.0f} GB/s, {:.0f} TFLOP/s in bf16 and {:.0f} in e4m3".format(*run.ceilings)
    print(f"On {torch.cuda.get_device_name()}, in µs. The floors are from {limits}.\n")
    print(f"| Operation | {' | '.join(run.columns)} | Error |\n|---|{'--:|' * (len(run.columns) + 1)}")
    for case in cases:
        run.row(case)
    run.summarise()
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
