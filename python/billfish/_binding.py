"""Calls the library's tensor bindings. src/core/tensor_binding.hpp is the other half.

A call passes two buffers of 64-bit words. The *description* has the binding's name, each tensor's dtype,
device, shape and strides, and the settings. The other has the stream and the tensors' addresses. A decode
step repeats the same few descriptions hundreds of times, so they are cached, with what each has to allocate.
"""

import json
import math
import operator
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._tensors import aligned_bytes, dtype_named
from ._updates import between_updates

Tensors = tuple[Tensor | None, ...]
# A shape, its strides and a dtype.
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

_NONE, _INTEGER, _REAL, _TEXT, _TENSOR, _OTHER = range(6)
_IMMUTABLE = frozenset((type(None), bool, int, float, str, torch.dtype))
_MOST_KEYS = 1024  # of each binding, since every length of prompt makes one
_PLANS_PER_KEY = 8

_probes: set[tuple[str, torch.device]] = set()
_entry = _native.entry()
# Inductor's allocators skip the dispatcher, which costs more than the allocation. They use the current GPU.
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu
_empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda
# Private, and unused by torch itself, so it may go.
_Guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
# A build of torch for the CPU has neither. The public functions cost about as much as launching a kernel.
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def _words(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _text(value: object) -> bytes:
    text = value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
    return _words(len(text)) + text + bytes(8 - len(text) % 8)


def _encoded(value: Any) -> bytes:
    """A kind, a number and a text, and for a tensor more. A binding refuses a kind that it cannot use."""
    if isinstance(value, Tensor):
        names = _text(value.dtype) + _text(value.device)
        return (
            _words(_TENSOR, value.element_size()) + names + _words(value.dim(), *value.shape, *value.stride())
        )
    if isinstance(value, float):
        return struct.pack("qd", _REAL, value) + _text(value)
    if isinstance(value, str | bytes | os.PathLike | torch.dtype | torch.device):
        text = os.fsencode(str(value) if isinstance(value, torch.dtype | torch.device) else value)
        if b"\0" not in text:  # C would stop there, and so find another file or tensor
            return _words(_TEXT, 0) + _text(text)
    try:
        return _words(_INTEGER, operator.index(value)) + _text(value)
    except (TypeError, struct.error):
        return _words(_NONE if value is None else _OTHER, 0) + _text(repr(value))


def _description(encoded: bytes) -> bytes:
    return _words(len(encoded) // 8) + encoded


def _request_in(reply: bytes) -> list[Any]:
    request: list[Any] = json.loads(reply)
    if request[0] == "error":
        raise _native.last_error(request[1])
    return request


def query(name: str, *arguments: object) -> Any:
    """Calls a binding that needs no memory from Python, and returns its result. Nothing is cached."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    stream = _current_stream(tensors[0].device.index) if tensors and tensors[0].is_cuda else 0
    description = _description(b"".join(map(_encoded, (name, *arguments))))
    reply = _entry(description, _words(stream, 0, *(each.data_ptr() for each in tensors)))
    return reply and _request_in(reply)[1]


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    return [(each.shape, each.stride(), each.dtype, each.device) for each in tensors]


def _matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors have the same description."""
    # Dynamo's guard is four times as fast, but matches no call that passes one tensor twice.
    if _Guard is not None and len(set(map(id, tensors))) == len(tensors):
        check: Callable[..., bool] = _Guard(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        return check
    layouts = _layouts(tensors)
    return lambda *others: _layouts(others) == layouts


class _Plan(NamedTuple):
    matches: Callable[..., bool]
    description: bytes
    pack: Callable[..., bytes]
    gpu: int | None
    allocations: tuple[Allocation, ...]
    arguments: bytes  # the description without the allocations


def _plan(given: Sequence[Tensor], arguments: bytes, allocations: tuple[Allocation, ...] = ()) -> _Plan:
    sizes = b"".join(_encoded(math.prod(shape)) for shape, _, _ in allocations)
    pack = struct.Struct(f"{2 + len(given) + len(allocations)}Q").pack
    gpu = given[0].device.index if given[0].is_cuda else None
    return _Plan(_matcher(given), _description(arguments + sizes), pack, gpu, allocations, arguments)


def _copy(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """With zeros between its rows, and up to a multiple of four elements."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    span += -span % 4
    source = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor  # torch cannot fill float4
    memory = source.new_empty(span) if span == tensor.numel() else source.new_zeros(span)
    return memory.as_strided(tensor.shape, strides).copy_(source.detach()).view(tensor.dtype)


def _align(storage: Tensor) -> None:
    """torch.export.load and other copiers keep only torch's alignment. The bytes are moved once."""
    with torch.inference_mode(storage.is_inference()):
        moved = aligned_bytes(storage.nbytes, storage.device).view(storage.dtype).view(storage.shape)
        storage.data = moved.copy_(storage.data)


def _probed(operation: str, device: torch.device) -> bool:
    """Probes an op on its first use. That allocates and synchronises, so it waits out any graph capture."""
    if (operation, device) not in _probes:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        query("probe", operation, device)
        _probes.add((operation, device))
    return True


def bind(
    name: str, probe: str | None, resolve: Callable[..., Sequence[object]] | None = None
) -> Callable[..., list[Tensor]]:
    """Returns `call(tensors, settings)`, which returns the tensors that the binding had Python allocate.

    `probe` names the op whose kernels it runs. It is None for a layer, which was probed when it was created.
    `resolve(*tensors, *settings)` may give the settings that the binding really gets. It is cached, so it
    must not depend on the tensors' addresses or values. A call waits for any update of its first tensor.
    """
    plans: dict[tuple[object, ...], tuple[_Plan, ...]] = {}

    def call(
        tensors: Tensors, settings: tuple[object, ...], copies: int = 0, new: _Plan | None = None
    ) -> Any:
        given: list[Tensor] = []
        addresses, absent = [], 0
        try:
            for tensor in tensors:
                if tensor is None:
                    absent += 1 << 3 * len(given)  # an octal digit counts those before each tensor
                else:
                    given.append(tensor)
                    addresses.append(tensor.data_ptr())
            # A key only narrows the search, since hashing every shape would cost more than the match.
            key = settings, absent, given[-1].numel()
        except (AttributeError, IndexError):
            query(name, *tensors, *settings)  # which names the argument that is no tensor
            raise
        for plan in (new,) if new else plans.get(key, ()):
            if new or plan.matches(*given):
                break
        else:
            passed = settings if resolve is None else resolve(*tensors, *settings)
            # A caller may have computed a count on its device.
            passed = [each.tolist() if isinstance(each, Tensor) else each for each in passed]
            plan = new = _plan(given, b"".join(map(_encoded, (name, *tensors, *passed))))
        _, description, pack, gpu, allocations, arguments = plan
        if gpu is None:
            stream, empty = 0, _empty_on_cpu
        elif gpu == _current_gpu():
            stream, empty = _current_stream(gpu), _empty_on_gpu
        else:
            with torch.cuda.device(gpu):
                return call(tensors, settings, copies, new)
        if new and probe is not None and not _probed(probe, given[0].device):
            new = None  # uncached, so that a later call comes here again
        outputs = []
        for allocation in allocations:
            outputs.append(empty(*allocation))
            addresses.append(outputs[-1].data_ptr())

        reply = between_updates(addresses[0], _entry, description, pack(stream, copies, *addresses))
        if reply is None:
            if new and _IMMUTABLE.issuperset(map(type, settings)):
                if len(plans) >= _MOST_KEYS:
                    plans.clear()
                plans[key] = (new, *plans.get(key, ()))[:_PLANS_PER_KEY]
            return outputs

        outputs.clear()  # before the next attempt allocates
        kind, place, *details = _request_in(reply)
        if kind == "allocate":
            shape, strides, dtype = details
            allocations = (*allocations[:place], (tuple(shape), tuple(strides), dtype_named(dtype)))
            return call(tensors, settings, copies, _plan(given, arguments, allocations))
        if kind == "align":
            _align(tensors[place])
            return call(tensors, settings, copies)
        changed = (*tensors[:place], _copy(tensors[place], *details), *tensors[place + 1 :])
        return call(changed, settings, copies | 1 << place)

    return call
