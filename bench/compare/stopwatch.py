"""Times calls by replaying them as a CUDA graph."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

Run = Callable[..., torch.Tensor]
Call = tuple[Any, ...]


class Stopwatch:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def time(self, run: Run, calls: Sequence[Call], rounds: int) -> tuple[float, torch.Tensor]:
        """The median microseconds of a call, and what the last call wrote over a poisoned output."""
        run(*calls[0])  # loads kernels, which a capture may not
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would empty the allocator's cache for each of hundreds of captures.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool)
            try:
                for call in calls[:-1]:
                    run(*call)
                output = run(*calls[-1])
            except Exception:
                self._pool = torch.cuda.graph_pool_handle()  # a broken capture may leave it unusable
                raise
            finally:
                graph.capture_end()
        self._last_graph = graph  # the pool lasts only while a graph uses it

        output.fill_(math.nan)
        graph.replay()
        # Replays are queued back to back, so that the host's latency falls outside them.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
        marks[0].record()
        for mark in marks[1:]:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:]))
        return 1e3 * milliseconds / len(calls), output.clone()
