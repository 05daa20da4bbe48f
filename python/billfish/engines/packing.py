"""Keeps prepared weights in an engine's own parameters, which it may then move, offload and reload.

A layer's parameters share one allocation, and are in one of two states. Unpacked, they have the engine's
shapes and hold published bytes, so its loaders can write them. Packed, the first is the whole allocation, as
a vector of prepared bytes, and the others are empty: code that takes them for matrices fails, and does not
compute nonsense. The address never changes, so captured graphs survive an update. A state
dict holds published bytes in either state.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._spec import SHARED_EXPERT, Handle, Spec
from .._tensors import ALIGNMENT, aligned_bytes, require_shape, resolved
from ..errors import InvalidArgumentError, UnsupportedError
from ..selection import Candidate
from ..weight import Weight, encoding_of, spec_of, transfer, unstacked
from . import announce_once, policy


class Parameters(NamedTuple):
    """Where a layer has one matrix, or one stack of them. Names may have dots."""

    values: str
    scales: str
    bias: str | None = None
    global_scale: str | float | None = None  # beside gates and ups it has a column for each
    global_scale_divides: bool = False


def _mode_of(parameter: Tensor) -> Any:
    """A parameter that was made in inference mode breaks if it is given data that was not."""
    return torch.inference_mode(parameter.is_inference())


def _first_that_runs(
    spec: Spec, activations: Sequence[str], device: torch.device, dtype: torch.dtype
) -> Handle:
    for each in activations[:-1]:
        with contextlib.suppress(UnsupportedError):
            return Handle(spec._replace(activations=each), device, dtype)
    return Handle(spec._replace(activations=activations[-1]), device, dtype)


class Packing:
    """Of a linear layer's one matrix, or of two stacks of experts: the gates with the ups, and the downs.

    Two more stacks, each of one matrix, are the shared expert's.
    """

    def __init__(
        self,
        engine: str | None,
        layer: torch.nn.Module,
        matrices: Sequence[Parameters],
        block: Sequence[int],
        dtype: torch.dtype,
        offloading: bool = False,
        interleaved: bool = False,
        engine_uses_fp8: bool = False,
        **settings: Any,
    ) -> None:
        """Chooses the backend, so a layer that cannot run is refused before any weight is read.

        With `offloading`, unpacked parameters share no memory, so that moving one frees its bytes.
        With `interleaved`, the rows of gate and up alternate. Without an `engine`, nothing is logged.
        `engine_uses_fp8` says that the engine's own kernel would round the activations to e4m3.
        """
        self._offloading, self._interleaved = offloading, interleaved
        self._matrices, self._block = matrices, (block[0], block[1])
        self._names = [name for matrix in matrices for name in matrix if isinstance(name, str)]
        self._gated = settings.get("gating") != "relu2"
        tensors = self.tensors(layer)
        self._layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self._offsets = [0, *itertools.accumulate(-(tensor.nbytes // -16) * 16 for tensor in tensors)]
        self.device = resolved(None if tensors[0].is_meta else tensors[0].device)

        weights, *shared = self._weights(tensors)
        spec = spec_of(weights, experts=len(tensors[0]) if len(matrices) > 1 else 0)._replace(
            power_of_two_scales=tensors[1].element_size() == 1, **settings
        )
        for gate, _up, _down in shared:
            spec = spec._replace(shared_width=gate.features, shared_encoding=encoding_of(gate))
        self._handle = _first_that_runs(spec, policy.activations(engine_uses_fp8), self.device, dtype)
        self._bytes = max(self._handle.storage_bytes, self._offsets[-1])
        report = (Candidate(*each) for each in self._handle.info()["report"])
        chosen = next(each for each in report if each.verdict == "chosen")
        self._spec = self._handle.spec._replace(backend=chosen.backend).text()
        self.description = (
            f"{spec.encoding.format} {'experts' if spec.experts else 'linear layers'} run on "
            f"{chosen.backend} with {chosen.activations} activations"
        )
        if engine is not None:
            announce_once(f"{engine}'s {self.description}")
        # Now, while what this frees can serve the next layer. Memory pools may never give it back later.
        if not (tensors[0].is_meta or offloading):
            with _mode_of(tensors[0]):
                self._lay_out(tensors, aligned_bytes(self._bytes, self.device), tensors)
        # torch sets an attribute on the hook, which a bound method does not allow.
        layer.register_state_dict_post_hook(functools.partial(self._save))
        layer.register_load_state_dict_pre_hook(self._load)

    def tensors(self, layer: torch.nn.Module) -> list[Tensor]:
        return list(attrgetter(*self._names)(layer))

    def is_packed(self, layer: torch.nn.Module) -> bool:
        return bool(self._storage(layer).dim() == 1)

    def run_linear(self, layer: torch.nn.Module, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """The bias stays the engine's, which may add it on one rank or in a later kernel."""
        output = ops.linear(input, self._packed_storage(layer), self._spec)
        return output if bias is None else output.add_(bias)

    def run_experts(
        self, layer: Any, input: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None = None
    ) -> Tensor:
        return ops.experts(input, ids, weights, self._packed_storage(layer), self._spec, expert_map, 0)

    def run_rows(self, layer: Any, input: Tensor, ids: Tensor, expected_rows: int) -> Tensor:
        """Each row through one expert, and not weighted. Those of expert -1 are padding, and not written."""
        weights, storage = torch.ones_like(ids, dtype=torch.float32), self._packed_storage(layer)
        return ops.experts(
            input, ids, weights, storage, self._spec, None, 0, None, None, True, expected_rows, False
        )

    def pack(self, layer: torch.nn.Module) -> None:
        """It needs spare memory for one layer. If the weights are refused, they stay as they were."""
        if self.is_packed(layer):
            return
        tensors = self.tensors(layer)
        with _mode_of(tensors[0]):
            storage = self._allocation(tensors[0])
            shared = storage is not None
            if storage is None:  # the engine has made new parameters, or moved them one by one
                storage, sources = aligned_bytes(self._bytes, self.device), tensors
            else:
                sources = [tensor.data.clone() for tensor in tensors]
            self._convert("prepare", sources, storage)
            for tensor, offset in zip(tensors[1:], self._offsets[1:], strict=False):
                # vLLM reloads through such a view. It would keep the memory if the first were offloaded.
                tensor.data = (
                    storage[offset:offset].view(tensor.dtype) if shared else tensor.data.new_empty(0)
                )
            tensors[0].data = storage.view(tensors[0].dtype)

    def unpack(self, layer: torch.nn.Module) -> None:
        """Gives back every published byte, since an update may replace only some."""
        if not self.is_packed(layer):
            return
        tensors = self.tensors(layer)
        with _mode_of(tensors[0]):
            storage = self._allocation(tensors[0])
            if storage is None:
                raise InvalidArgumentError(f"{self._names[0]} is packed, but has been cut or misaligned")
            self._lay_out(tensors, storage, self._published(storage))

    def _published(self, prepared: Tensor) -> list[Tensor]:
        """On the layer's device. The library refuses bytes that it did not prepare for such a layer."""
        published = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self._layouts]
        storage = prepared.data.view(torch.uint8)
        if storage.device != self.device or storage.data_ptr() % ALIGNMENT != 0:
            storage = aligned_bytes(len(storage), self.device).copy_(storage)
        self._convert("export", published, storage)
        return published

    def _save(self, layer: torch.nn.Module, state: dict[str, Tensor], prefix: str, _metadata: object) -> None:
        """To host memory, since a GPU lacks the memory for a second copy of its model."""
        first = self._storage(layer)
        # With keep_vars the entries are the parameters themselves, which SGLang's offloader runs on.
        if self.is_packed(layer) and not first.is_meta and state[prefix + self._names[0]] is not first:
            for name, tensor in zip(self._names, self._published(first), strict=True):
                state[prefix + name] = tensor.cpu()

    def _load(self, layer: torch.nn.Module, state: dict[str, Tensor], prefix: str, *_report: object) -> None:
        """Takes any of the layer's tensors, all at once or not at all, and leaves torch nothing to copy."""
        keys, tensors = [prefix + name for name in self._names], self.tensors(layer)
        if keys[0] in state and state[keys[0]].dim() == 1:  # the packed parameters themselves were saved
            state.update(zip(keys, self._published(state[keys[0]]), strict=True))
        for key, (shape, dtype) in zip(keys, self._layouts, strict=True):
            if key in state:
                require_shape(key, state[key], *shape)
                if state[key].dtype != dtype and 1 in (dtype.itemsize, state[key].element_size()):
                    raise InvalidArgumentError(f"{key} is {state[key].dtype}, but must be {dtype}")
        if not self.is_packed(layer) or not any(key in state for key in keys):
            return
        with _mode_of(tensors[0]), torch.no_grad():
            published = self._published(tensors[0])
            for key, tensor in zip(keys, published, strict=True):
                if key in state:
                    tensor.copy_(state[key])
            storage = aligned_bytes(self._bytes, self.device)
            self._convert("prepare", published, storage)
            tensors[0].data.view(torch.uint8).copy_(storage)
        state.update({key: tensor for key, tensor in zip(keys, tensors, strict=True) if key in state})

    def _convert(self, verb: Literal["prepare", "export"], published: list[Tensor], storage: Tensor) -> None:
        for first, weights in zip((0, SHARED_EXPERT), self._weights(published), strict=False):
            transfer(verb, self._handle, storage, first, weights)

    def _storage(self, layer: Any) -> Tensor:
        # torch.compile cannot trace attrgetter on a module.
        for name in self._names[0].split("."):
            layer = getattr(layer, name)
        return layer

    def _packed_storage(self, layer: torch.nn.Module) -> Tensor:
        if not self.is_packed(layer):
            raise InvalidArgumentError("the layer's weights are still being loaded or updated")
        return self._storage(layer)

    def _weights(self, tensors: Sequence[Tensor]) -> list[list[Weight]]:
        """Those of the linear layer or of the routed experts, and then those of any shared expert."""
        named: dict[object, Tensor] = {
            name: tensor.data for name, tensor in zip(self._names, tensors, strict=True)
        }
        stacks = []
        for values, scales, bias, global_scale, divides in self._matrices:
            if isinstance(global_scale, float):
                named[global_scale] = torch.tensor(
                    global_scale, dtype=torch.float32, device=named[values].device
                )
            parts = named[values], named[scales], named.get(global_scale), named.get(bias)
            stacks.append(Weight(*parts, self._block, divides, name=values))
        if len(stacks) == 1:
            return [stacks]
        return [self._experts(*pair) for pair in zip(stacks[::2], stacks[1::2], strict=True)]

    def _experts(self, first: Weight, down: Weight) -> list[Weight]:
        """Each expert's matrices in turn. `first` has the gates and the ups, or the ups alone."""
        scales, plain = first.global_scale, replace(first, global_scale=None)
        if self._gated:
            weights = unstacked(plain, down, self._interleaved)
        else:
            weights = [each for pair in zip(plain.unbind(), down.unbind(), strict=True) for each in pair]
        if scales is not None:
            size = 3 if self._gated else 2
            for expert, own in enumerate(scales.view(-1, size - 1)):
                for place, scale in enumerate(own, size * expert):
                    weights[place] = replace(weights[place], global_scale=scale)
        return weights

    def _allocation(self, first: Tensor) -> Tensor | None:
        """The bytes from the first parameter on, if they can hold the layer."""
        if first.device != self.device:
            raise InvalidArgumentError(
                f"{self._names[0]} is on {first.device}; bring it back to {self.device} before updating it"
            )
        memory, start = first.untyped_storage(), first.storage_offset() * first.element_size()
        if memory.nbytes() - start < self._bytes or first.data_ptr() % ALIGNMENT != 0:
            return None
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(memory, start, (self._bytes,))

    def _lay_out(self, tensors: Sequence[Tensor], storage: Tensor, contents: Sequence[Tensor]) -> None:
        for tensor, content, offset in zip(tensors, contents, self._offsets, strict=False):
            if self._offloading:
                tensor.data = content
                continue
            place = storage[offset : offset + content.nbytes].view(content.dtype).view(content.shape)
            tensor.data = place.copy_(content.data)
