"""What the modules share."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch

from . import _transformers_hook  # noqa: F401 (importing the hook installs it)
from ._binding import query
from ._formats import FORMATS, block_of
from ._pickling import Published
from ._spec import PLAIN, Handle, Spec, parse, running_handle
from ._tensors import ACTIVATION_DTYPES, aligned_bytes, dtype_named, resolved, with_memory_errors
from ._updates import lock_of, updating
from .errors import InvalidArgumentError
from .selection import Candidate
from .weight import Weight, encoding_of, has_encoding, transfer

Convert = Callable[[torch.Tensor], torch.Tensor]
# A unit is what is prepared as a whole: an expert, or a linear layer's one weight.
Units = dict[int, Sequence[Weight]]

# Small enough that mapped files are still in the page cache when they are repacked.
_BATCH_BYTES = 128 << 20
# What a state dict holds beside a weight's tensors, in order to read its scales.
_SETTINGS = ("global_scale_divides", "block")
_is_left_out = ContextVar("is_left_out", default=False)


@contextlib.contextmanager
def left_out_of_state_dicts() -> Iterator[None]:
    """For callers that want only a model's other tensors."""
    token = _is_left_out.set(True)
    try:
        yield
    finally:
        _is_left_out.reset(token)


def destination_of(
    convert: Convert, device: torch.device, dtype: torch.dtype
) -> tuple[torch.device, torch.dtype]:
    """Where Module.to and its kin would put such a tensor, and in what type."""
    converted = convert(torch.empty(0, dtype=dtype, device=device))
    return resolved(converted.device), converted.dtype


class PreparedModule(torch.nn.Module):
    """Holds prepared weights. They suit one backend and one version, so only published bytes leave it."""

    storage: torch.Tensor
    _version = 2  # of its state dict. Version 1 has no _SETTINGS, and leaves them as the layer has them.
    # The attributes that belong to one preparation, beside the storage.
    _PREPARED: tuple[str, ...] = ("_asked", "_handle", "_records", "_lent", "spec", "_routed_spec")

    def __init__(
        self, spec: Spec, device: torch.device, dtype: torch.dtype, read: Callable[[int], Sequence[Weight]]
    ) -> None:
        """`read` gives a unit's weights. It is asked once for each, and few are held at a time."""
        # Not super(): for a Linear that is torch.nn.Linear, which would make parameters.
        torch.nn.Module.__init__(self)
        self._dtype = dtype
        self._build(spec, device, read)

    @property
    def backend(self) -> str:
        return str(self._handle.info()["backend"])

    @property
    def report(self) -> list[Candidate]:
        return [Candidate(*each) for each in self._handle.info()["report"]]

    @property
    def format(self) -> str:
        """Of the weights that it was given. A shared expert may have another."""
        return self._asked.encoding.format

    @property
    def activations(self) -> str:
        """The type that the weights are multiplied by: "exact" where the backend lacks the one asked for."""
        return next(each.activations for each in self.report if each.activations is not None)

    @property
    def exact_matrices(self) -> int:
        """How many stay on exact activations although a narrower type was asked for."""
        return int(self._handle.info()["exact_matrices"])

    @property
    def requantization_error(self) -> float:
        """The largest relative change that preparation was allowed to make to a matrix."""
        return float(self._handle.info()["requantization_error"])

    def extra_repr(self) -> str:
        spec = self._asked
        experts = f"experts={spec.experts}, " if spec.experts else ""
        return f"{experts}{spec.hidden} x {spec.width}, {self.format}, {self.activations}, {self.backend}"

    def _describe(self) -> None:
        """Called when the device or the dtype has been set."""

    # Preparing and exporting

    @with_memory_errors
    def _build(self, spec: Spec, device: torch.device, read: Callable[[int], Sequence[Weight]]) -> None:
        self._asked, self._handle = spec, Handle(spec, device, self._dtype)
        self._records: list[tuple[str, str, bool]] | None = None
        self.spec = spec._replace(backend=self.backend).text()
        self._routed_spec = spec._replace(backend=self.backend).routed().text()
        self.register_buffer("storage", aligned_bytes(self._handle.storage_bytes, device), persistent=False)
        # Weights that run in place live as long as the storage that points at them, which a call may hold.
        self._lent: Units = {}
        if spec.weights_in_place:
            weakref.finalize(self.storage.untyped_storage(), self._lent.clear).atexit = False
        units = list(self._asked.units())
        batch = max(1, _BATCH_BYTES * len(units) // self._handle.storage_bytes)
        for first in range(0, len(units), batch):
            for run in _runs_of(units[first : first + batch]):
                self._prepare({unit: read(unit) for unit in run})
        self._describe()

    @with_memory_errors
    def _update(self, units: Units) -> None:
        """All of them, or if one is refused none."""
        # The library checks a run before it writes any of it, so the longest needs no copy to go back to.
        runs = sorted(_runs_of(list(units)), key=len)
        with updating(self, "storage"):
            old = [{unit: self._export(unit) for unit in run} for run in runs[:-1]]
            for done, run in enumerate(runs):
                try:
                    self._prepare({unit: units[unit] for unit in run})
                except Exception:
                    for each in old[:done]:
                        self._prepare(each)
                    raise

    @with_memory_errors
    def _export(self, unit: int) -> Sequence[Weight]:
        with lock_of(self):
            blanks = self._blanks(unit, "cpu", self._asked.widen_weights)
            transfer("export", self._handle, self.storage, unit, blanks)
        return blanks

    def _prepare(self, units: Units) -> None:
        """Their numbers are consecutive."""
        first, spec = next(iter(units)), self._asked
        size = len(spec.matrices(first))
        if any(len(each) != size for each in units.values()):
            raise InvalidArgumentError(
                "an expert must have three weights: gate, up and down"
                if size == 3
                else f"{spec.gating} has no gate, so an expert must be Expert(None, up, down)"
            )
        handle, weights = self._reachable([weight for each in units.values() for weight in each], first)
        transfer("prepare", handle, self.storage, first, weights)
        if spec.weights_in_place:
            self._lent.update({unit: weights[size * i : size * (i + 1)] for i, unit in enumerate(units)})

    def _reachable(self, weights: Sequence[Weight], unit: int) -> tuple[Handle, list[Weight]]:
        """The handle that takes the weights, and them, all in host memory or all on this module's device."""
        self._records, handle = None, self._handle
        encodings = [encoding for encoding, *_ in self._asked.matrices(unit)]
        given = {encoding_of(weight) for weight in weights[: len(encodings)]}
        if self._asked.widen_weights and given == {PLAIN} != set(encodings):  # as it exports them
            encodings, handle = [PLAIN], Handle(parse(self.spec).widened(), self.storage.device, self._dtype)
        for weight, encoding in zip(weights, itertools.cycle(encodings)):
            if not has_encoding(weight, encoding):
                raise InvalidArgumentError(
                    f"{weight.name} is {encoding_of(weight)}, but the layer takes {encoding}"
                )
        if all(weight.values.is_cpu for weight in weights):
            return handle, list(weights)
        return handle, [weight.to(self.storage.device) for weight in weights]

    def _blanks(self, unit: int, device: str, widened: bool) -> list[Weight]:
        """Memory for the export of a unit."""
        if self._records is None:
            self._records = query("records", self.storage, self._handle.address)
        first = self._asked.first_record(unit)
        empty, blanks = functools.partial(torch.empty, device=device), []
        for number, (given, features, k, has_bias) in enumerate(self._asked.matrices(unit), first):
            scales_dtype, bias_dtype, divides = self._records[number]
            encoding = PLAIN if widened else given
            columns, dtype = encoding.values_like(k)
            tensors = {"values": empty(features, columns, dtype=dtype)}
            if encoding.info.scales_dtypes:
                tensors["scales"] = empty(encoding.scales_shape(features, k), dtype=dtype_named(scales_dtype))
            if encoding.info.global_scale:
                tensors["global_scale"] = empty((), dtype=torch.float32)
            if has_bias:
                tensors["bias"] = empty(features, dtype=dtype_named(bias_dtype))
            blanks.append(Weight(**tensors, block=encoding.block, global_scale_divides=divides))
        return blanks

    # Moving and copying

    def _apply(self, fn: Convert, recurse: bool = True) -> "PreparedModule":
        """Packed weights ignore a change of dtype, but the module expects activations in the new one."""
        with lock_of(self):
            device, dtype = destination_of(fn, self.storage.device, self._dtype)
            dtype = dtype if dtype in ACTIVATION_DTYPES else self._dtype
            if device != self.storage.device:
                # Built aside, so that a move that fails leaves the module as it was.
                moved = object.__new__(type(self))
                spec = _spec_for(self._asked, self.storage.device.type, device)
                PreparedModule.__init__(moved, spec, device, dtype, self._export)
                self.__dict__.update({name: vars(moved)[name] for name in self._PREPARED})
                self.storage = moved.storage
            elif dtype != self._dtype:  # now, since a probe cannot run in a graph capture
                running_handle(self.spec, device, dtype, 1)
            self._dtype = dtype
            self._describe()
            super()._apply(lambda tensor: tensor if tensor is self.storage else fn(tensor), recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {name: each for name, each in super().__getstate__().items() if name not in self._PREPARED}
        state["_buffers"] = {name: each for name, each in self._buffers.items() if name != "storage"}
        published = Published(self.storage.device, list(self._asked.units()), self._export, lock_of(self))
        return state | {"_published": (self._asked.text(), published.device.type, published)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        text, kind, published = state.pop("_published")
        super().__setstate__(state)
        with published.lock:
            self._build(_spec_for(parse(text), kind, published.device), published.device, published.read)

    # State dicts

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if _is_left_out.get():
            return
        with lock_of(self):
            for unit, starts in self._asked.units().items():
                for start, weight in zip(starts, self._export(unit), strict=True):
                    for name, tensor in _entries_of(weight).items():
                        destination[prefix + start + name] = tensor

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        # torch loads any other parameters and buffers, and finds the weights' keys strange.
        strange: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, True, missing, strange, errors)
        rest, version = dict(state), metadata.get("version", 1)
        if self._asked.weights_in_place and not metadata.get("assign_to_params_buffers"):
            # The layer would go on reading the caller's tensors.
            own = [key for key in strange if isinstance(state.get(key), torch.Tensor)]
            rest |= {key: state[key].clone() for key in own}
        updates: Units = {}
        with lock_of(self):
            for unit, starts in self._asked.units().items():
                widened = self._asked.widen_weights and all(
                    f"{prefix}{each}scales" not in rest for each in starts
                )
                new = [
                    _take_weight(rest, prefix + start, like, version, missing, errors)
                    for start, like in zip(starts, self._blanks(unit, "meta", widened), strict=True)
                ]
                if any(new):
                    old: Sequence[Any] = new if all(new) else self._export(unit)
                    updates[unit] = [weight or kept for weight, kept in zip(new, old, strict=True)]
            if updates and not errors:
                self._update(updates)
        unexpected += [key for key in strange if strict and (key in rest or key not in state)]


def _entries_of(weight: Weight) -> dict[str, torch.Tensor]:
    entries, format = weight.tensors(), FORMATS[weight.format]
    if format.global_scale:
        entries["global_scale_divides"] = torch.tensor(weight.global_scale_divides, device="cpu")
    if any(format.variable) and weight.block != Weight.block:
        entries["block"] = torch.tensor(weight.block, device="cpu")
    return entries


def _take_weight(
    state: dict[str, Any], start: str, like: Weight, version: int, missing: list[str], errors: list[str]
) -> Weight | None:
    """Removes from `state` the weight whose keys begin with `start`, if it is there."""
    names = list(like.tensors())
    found = {name: state.pop(start + name) for name in (*names, *_SETTINGS) if start + name in state}
    absent = [start + name for name in names if name not in found]
    missing += absent
    if absent and found:
        errors.append(f"{', '.join(absent)} must come with the rest of that weight")
    others = [name for name, each in found.items() if not isinstance(each, torch.Tensor)]
    errors += [f"{start}{name} is a {type(found[name]).__name__}, but must be a tensor" for name in others]
    if absent or others:
        return None
    if "global_scale_divides" in found:
        found["global_scale_divides"] = bool(found["global_scale_divides"])
    if "block" in found:
        found["block"] = block_of(found["block"].tolist())
    elif version >= 2:
        found["block"] = Weight.block
    return replace(
        like,
        name=f"{start}values",
        scales_name=f"{start}scales",
        global_scale_name=f"{start}global_scale",
        **found,
    )


def _runs_of(units: list[int]) -> list[list[int]]:
    """Runs of consecutive numbers. The units below 0 come last, in falling order, so each is a run."""
    runs = itertools.groupby(enumerate(units), lambda each: each[1] - each[0])
    return [[unit for _, unit in run] for _, run in runs]


def _spec_for(spec: Spec, kind: str, device: torch.device) -> Spec:
    """For a layer that comes to `device` from one of that kind."""
    return spec if kind == device.type else spec._replace(backend=None, weights_in_place=False)


def _rebuild(
    kind: Callable[..., PreparedModule], weights: object, keywords: dict[str, Any], marker: torch.Tensor
) -> PreparedModule:
    """Pickles of format version 1 call this. They do not say what device their backend was for."""
    if keywords["backend"] is not None and keywords["backend"].startswith("cpu") != marker.is_cpu:
        keywords["backend"] = None
    keywords["weights_in_place"] = keywords["weights_in_place"] and marker.is_cpu
    return kind(weights, device=marker.device, **keywords)
