"""An installed DeepGEMM. It compiles each kernel with nvcc on first use, and keeps it on disk."""

import contextlib
import functools
import multiprocessing
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from types import ModuleType

import torch
from billfish.deep_gemm import native

from .case import Case


@functools.cache
def module() -> ModuleType | None:
    place = native.installed()
    return None if place is None else native.load(place)


def first_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {str(failure).strip()}".splitlines()[0]


def _try_each(cases: Sequence[Case]) -> dict[str, str]:
    failures = {}
    for case in cases:
        try:
            trial = case.make()
            trial.bind(module())(*trial.calls[-1])
            torch.cuda.synchronize()
        except torch.OutOfMemoryError:
            break  # the other processes' doing, and no verdict on the case
        except Exception as failure:
            failures[case.name] = first_line(failure)
    return failures


def compile_all(cases: Sequence[Case], jobs: int) -> dict[str, str]:
    """Runs each case once, in parallel processes. Returns why some failed, so that no fault is repeated."""
    families = defaultdict(list)
    for case in cases:
        if case.family is not None:
            families[case.family].append(case)
    failures: dict[str, str] = {}
    with (
        ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as processes,
        contextlib.suppress(BrokenExecutor),
    ):
        for found in processes.map(_try_each, sorted(families.values(), key=len, reverse=True)):
            failures |= found
    return failures
