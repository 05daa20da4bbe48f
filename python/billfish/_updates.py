"""Keeps an update of weights apart from other threads' calls, while calls may overlap each other.

Operators see only tensors, so weights go by their address. A call takes no lock: it lists itself and then
looks for an update, and an update does the reverse, so at least one of them sees the other.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import torch

_calls: list[int] = []
_updates: "dict[int, threading.RLock]" = {}
_locks: "weakref.WeakKeyDictionary[torch.nn.Module, threading.RLock]" = weakref.WeakKeyDictionary()


def between_updates(
    address: int, entry: Callable[[bytes, bytes], bytes | None], first: bytes, second: bytes
) -> bytes | None:
    """Calls the library on the weights there, after any update in progress."""
    _calls.append(address)
    try:
        if (lock := _updates.get(address)) is None:
            return entry(first, second)
    finally:
        _calls.remove(address)
    # Under the lock, or a thread that updates in a loop could keep this one waiting for ever.
    with lock:
        return entry(first, second)


def lock_of(module: torch.nn.Module) -> "threading.RLock":
    """Held to change the module's weights, or to read them other than by a call."""
    return _locks.setdefault(module, threading.RLock())


def _finish_work_on(device: torch.device) -> None:
    """A call or a copy that has returned may still be running, on any stream."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def updating(module: torch.nn.Module, buffer: str) -> Iterator[None]:
    """Waits for the calls that read this buffer, and holds back new ones."""
    with (lock := lock_of(module)):
        weights = getattr(module, buffer)
        address = weights.data_ptr()
        _updates[address] = lock
        try:
            while address in _calls:
                time.sleep(1e-4)
            _finish_work_on(weights.device)
            yield
            # A backward pass that is still to come then refuses, as it does for any weight that has changed.
            torch.autograd.graph.increment_version(weights)
            _finish_work_on(weights.device)
        finally:
            _updates.pop(address, None)


def _forget_other_threads() -> None:
    for each in (_calls, _updates, _locks):
        each.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
