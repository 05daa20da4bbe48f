"""Decode steps as CUDA graphs. Without one, the host takes longer to launch a step than the GPU to run it."""

import contextlib
import functools
import gc
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_BRANCHES = 8  # as many as V4-Flash's wo_a has groups

# Held to record or replay, since the graphs share their scratch memory.
_lock = threading.RLock()
_last_calls: dict[int, float] = {}  # when each thread last left a model, or infinity while it is in one
_QUIET_SECONDS = 1


class Schedule:
    """Runs each piece of work at once, on the current stream."""

    forks = False

    def together(self, *works: Callable[[], Any]) -> Sequence[Any]:
        """The results of works that do not depend on each other."""
        return [work() for work in works]

    def outside(self, experts: Any, x: Tensor, *routing: Tensor) -> Tensor:
        """Calls experts that no graph can hold, such as those on the CPU."""
        return experts(x, *routing)

    def move(self, device: torch.device, *tensors: Tensor | None) -> list[Any]:
        """The work that follows is on `device`."""
        return [None if each is None else each.to(device) for each in tensors]


class Forking(Schedule):
    """For a capture. One token's products are too small to fill the GPU, so they become parallel branches."""

    forks = True

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def together(self, *works: Callable[[], Any]) -> Sequence[Any]:
        # Every branch starts after all earlier work and ends before all later work. So the allocator may
        # reuse a tensor that crossed streams as soon as it is freed.
        main = torch.cuda.current_stream(self._device)
        streams = [main, *_streams(self._device)[1 : len(works)]]
        for stream in streams[1:]:
            stream.wait_stream(main)
        results = []
        try:
            for number, work in enumerate(works):
                torch.cuda.set_stream(streams[number % len(streams)])
                results.append(work())
        finally:
            torch.cuda.set_stream(main)
            for stream in streams[1:]:
                main.wait_stream(stream)
        return results


class _Recording(Forking):
    """A step as graphs. Between each two is a call of experts, or a move to another GPU."""

    def __init__(self, device: torch.device, work: Callable[[Schedule], object]) -> None:
        super().__init__(device)
        self.pieces: list[Callable[[], object]] = []
        with _without_collection(), contextlib.ExitStack() as self._capture:
            self._begin()
            work(self)

    def outside(self, experts: Any, x: Tensor, *routing: Tensor) -> Tensor:
        self._capture.close()
        output = torch.empty_like(x)
        self.pieces.append(lambda: output.copy_(experts(x, *routing)))
        self._begin()
        return output

    def move(self, device: torch.device, *tensors: Tensor | None) -> list[Any]:
        self._capture.close()
        copies = [None if each is None else torch.empty_like(each, device=device) for each in tensors]
        pairs = zip(copies, tensors, strict=True)
        self.pieces += [functools.partial(copy.copy_, tensor) for copy, tensor in pairs if copy is not None]
        self._device = device
        self._begin()
        return copies

    def _begin(self) -> None:
        self._capture.enter_context(self._graph())

    @contextlib.contextmanager
    def _graph(self) -> Iterator[None]:
        # Graphs that replay on one stream take turns, so they can share a pool.
        graph, latest = torch.cuda.CUDAGraph(), _latest_graph(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(_streams(self._device)[0]):
            graph.capture_begin(pool=latest[0].pool() if latest else None, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
        latest[:] = [graph]
        self.pieces.append(graph.replay)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old graph, as the garbage collector might, would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _streams(device: torch.device) -> list[Any]:
    """The one that records, and those of the other branches. Few programs use streams of high priority."""
    return [torch.cuda.Stream(device, priority=-1) for _ in range(_BRANCHES)]


@functools.cache
def _latest_graph(_stream: Any) -> list[Any]:
    """It keeps the pool alive. A new pool for each prompt would pile up in the allocator."""
    return []


@contextlib.contextmanager
def calling() -> Iterator[None]:
    """Around each call of a model. While one thread records, torch fails any other that samples a token."""
    thread = threading.get_ident()
    with _lock:
        _last_calls[thread] = math.inf
    try:
        yield
    finally:
        _last_calls[thread] = time.monotonic()


def _is_alone() -> bool:
    others = (each.ident for each in threading.enumerate() if each is not threading.current_thread())
    return all(_last_calls.get(each or 0, -math.inf) < time.monotonic() - _QUIET_SECONDS for each in others)


class Replay:
    """Runs a cache's first decode step directly, which probes and allocates, and records the second."""

    _ids: Tensor  # what the graphs read and write, outside their pool
    _output: Tensor

    def __init__(self, key: object) -> None:
        self.key = key  # all that the recording depends on, beside the cache's storage
        self._pieces: list[Callable[[], object]] = []
        self._thread: int | None = None  # that ran the last direct step, since cuBLAS has a handle for each

    def __call__(self, step: Callable[[Schedule, Tensor], Tensor], ids: Tensor) -> Tensor:
        with _lock:
            if not self._pieces and self._thread == threading.get_ident() and _is_alone():
                self._record(step)
            if self._pieces:
                self._ids.copy_(ids)
                for piece in self._pieces:
                    piece()
                return self._output.clone()
        output = step(Schedule(), ids)
        with torch.inference_mode(False):
            self._ids, self._output = torch.empty_like(ids), torch.empty_like(output)
        self._thread = threading.get_ident()
        return output

    def _record(self, step: Callable[[Schedule, Tensor], Tensor]) -> None:
        with torch.inference_mode(False), torch.no_grad():
            recording = _Recording(self._ids.device, lambda each: self._output.copy_(step(each, self._ids)))
        self._pieces = recording.pieces
