"""One subject's part of a run: loading, compiling and measuring."""

import contextlib
import importlib
import math
import traceback

import torch

from .job import Job
from .results import Measurement
from .stopwatch import Stopwatch
from .subjects import SUBJECTS
from .subjects.interface import Run, Subject
from .weights import random_weights
from .workload import Workload

SCREENING_ROUNDS = 2
FINALISTS = 2
# As many rounds as take this long, within these bounds.
MICROSECONDS = 5e4
MIN_ROUNDS = 5
MAX_ROUNDS = 21


class Trial:
    def __init__(self, name: str, job: Job) -> None:
        self._job = job
        self._entry = SUBJECTS[name]
        self._module = importlib.import_module(f".subjects.{self._entry.module}", __package__)
        self._workloads: dict[tuple[str, int], Workload] = {}
        self._variants: dict[int, dict[str, Run]] = {}

    def describe(self) -> dict[str, str]:
        return {
            "card": torch.cuda.get_device_name(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
        }

    def load(self) -> str:
        """Returns the subject's version."""
        weights = random_weights(self._job.shape, self._job.device)
        self._workloads = {point: Workload(self._job, weights, *point) for point in self._job.points}
        subject: Subject = self._module.Subject(self._job, weights, **self._entry.arguments)
        self._subject = subject
        # All the subjects share the card, so each keeps only its own form of the weights.
        del weights
        torch.cuda.empty_cache()
        return subject.version

    def warm_up(self, tokens: int) -> None:
        """Compiles what this many tokens need."""
        self._variants[tokens] = self._subject.variants(tokens)
        for run in self._variants[tokens].values():
            with contextlib.suppress(Exception):  # it fails again when measured, and is reported then
                run(*self._workloads[self._job.routings[0], tokens].calls[0])
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def measure(self, routing: str, tokens: int) -> Measurement:
        measurement = self._fastest(self._workloads[routing, tokens], self._variants[tokens])
        torch.cuda.empty_cache()
        return measurement

    def _fastest(self, workload: Workload, variants: dict[str, Run]) -> Measurement:
        stopwatch = Stopwatch()
        activations = self._entry.activations
        tolerance = workload.oracle.tolerance(activations)

        def checked_time(variant: str, calls: int, rounds: int) -> tuple[float, float]:
            microseconds, output = stopwatch.time(variants[variant], workload.calls[-calls:], rounds)
            error = workload.error(output, activations)
            if not error <= tolerance:
                raise ArithmeticError(f"error {error:.3g} is over {tolerance:.3g} ({microseconds:.1f} us)")
            return microseconds, error

        calls = len(workload.calls)
        screened: dict[str, float] = {}
        rejected: dict[str, str] = {}
        for variant in variants:
            try:
                screened[variant], _ = checked_time(variant, calls // 2, SCREENING_ROUNDS)
            except Exception as failure:
                traceback.print_exc()
                torch.cuda.synchronize()  # raises if the fault has ended the context
                rejected[variant] = f"{type(failure).__name__}: {failure}"
        if not screened:
            raise RuntimeError(next(iter(rejected.values())))

        # The finalists are timed anew: the least of many short timings would be partly luck.
        finals = []
        for variant in sorted(screened, key=screened.__getitem__)[:FINALISTS]:
            rounds = min(max(math.ceil(MICROSECONDS / (screened[variant] * calls)), MIN_ROUNDS), MAX_ROUNDS)
            finals.append((*checked_time(variant, calls, rounds), variant))
        microseconds, error, variant = min(finals)
        return Measurement(microseconds, error, tolerance, variant, screened, rejected)
