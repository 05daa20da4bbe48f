"""What a layer is, as text that an operator can take. Its only state is the tensor of its weights."""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ._binding import query
from ._formats import Encoding
from ._native import Owned

SHARED_EXPERT, SHARED_GATE, LATENT_IN, LATENT_OUT = -1, -2, -3, -4
PLAIN = Encoding("bf16")


class Spec(NamedTuple):
    """A linear layer has no experts, and its features are `width`.

    Its text is in saved modules and exported programs, so new fields go last, with a default.
    """

    hidden: int
    width: int
    encoding: Encoding
    experts: int = 0
    shared_width: int = 0
    shared_encoding: Encoding = PLAIN
    gating: str = "swiglu"
    limit: float = 0.0
    gate_up_bias: bool = False  # or the linear layer's
    down_bias: bool = False
    activations: str = "exact"
    backend: str | None = None
    batch_invariant: bool = False
    allow_requantizing: bool = False
    power_of_two_scales: bool = False
    widen_weights: bool = False
    weights_in_place: bool = False
    slope: float = 0.0
    up_limit: float = 0.0
    shared_limit: float = 0.0  # as in C: 0 means `limit`, and infinity no clamps
    weights_on_input: bool = False
    shared_gate: bool = False
    down_encoding: Encoding | None = None  # None means that of its gate and up
    shared_down_encoding: Encoding | None = None
    latent: int = 0
    latent_in_encoding: Encoding = PLAIN
    latent_out_encoding: Encoding = PLAIN

    def text(self) -> str:
        return json.dumps(self)

    def units(self) -> dict[int, list[str]]:
        """What is prepared as a whole, by number, with the prefixes of its weights in a state dict."""
        if not self.experts:
            return {0: [""]}
        roles = ("up", "down") if self.gating == "relu2" else ("gate", "up", "down")
        names = {number: str(number) for number in range(self.experts)}
        names |= {SHARED_EXPERT: "shared"} if self.shared_width else {}
        units = {number: [f"{name}.{role}." for role in roles] for number, name in names.items()}
        units |= {SHARED_GATE: ["shared_gate."]} if self.shared_gate else {}
        return units | ({LATENT_IN: ["latent_in."], LATENT_OUT: ["latent_out."]} if self.latent else {})

    def matrices(self, unit: int) -> list[tuple[Encoding, int, int, bool]]:
        """The encoding, features and k of each of a unit's weights, and whether it has a bias."""
        if unit == SHARED_GATE:
            return [(PLAIN, 1, self.hidden, False)]
        if unit == LATENT_IN:
            return [(self.latent_in_encoding, self.latent, self.hidden, False)]
        if unit == LATENT_OUT:
            return [(self.latent_out_encoding, self.hidden, self.latent, False)]
        if unit == SHARED_EXPERT:
            up = self.shared_encoding, self.shared_width, self.hidden, False
            down = self.shared_down_encoding or self.shared_encoding, self.hidden, self.shared_width, False
        else:
            up = self.encoding, self.width, self.latent or self.hidden, self.gate_up_bias
            down = self.down_encoding or self.encoding, self.latent or self.hidden, self.width, self.down_bias
        if not self.experts:
            return [up]
        return [up, down] if self.gating == "relu2" else [up, up, down]

    def first_record(self, unit: int) -> int:
        """How many matrices come before the unit's."""
        routed = (unit if unit >= 0 else self.experts) * len(self.matrices(0))
        return routed + (
            sum(len(self.matrices(each)) for each in self.units() if unit < each < 0) if unit < 0 else 0
        )

    def routed(self) -> "Spec":
        """The routed experts alone. They come first in the storage, so this layer can run on it too."""
        return self._replace(hidden=self.latent or self.hidden, shared_width=0, shared_gate=False, latent=0)

    def widened(self) -> "Spec":
        """Widened weights are stored just as a plain layer's are."""
        return self._replace(**{name: PLAIN for name in self._fields if name.endswith("encoding")})  # type: ignore[arg-type]

    def arguments(self, device: torch.device, dtype: torch.dtype, top_k: int = 1) -> Iterator[object]:
        """As a binding reads it."""
        for field in self._replace(
            down_encoding=self.down_encoding or self.encoding,
            shared_down_encoding=self.shared_down_encoding or self.shared_encoding,
        ):
            yield from field.arguments() if isinstance(field, Encoding) else [field]
        yield from (device, dtype, top_k)


@functools.cache
def parse(text: str) -> Spec:
    return Spec(*(Encoding(*each) if isinstance(each, list) else each for each in json.loads(text)))  # type: ignore[arg-type]


class Handle:
    """A billfish_layer. It owns no weights."""

    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype, top_k: int = 1) -> None:
        self._layer = Owned(query("create", *spec.arguments(device, dtype, top_k)), "billfish_layer_destroy")
        self.spec, self.address = spec, self._layer.address
        self.storage_bytes: int = self.info()["storage_bytes"]

    def info(self) -> Any:
        return query("describe", self.address)

    def arguments(self) -> tuple[int, ...]:
        """As the bindings that run it read it."""
        spec = self.spec
        return self.address, spec.hidden, spec.hidden if spec.experts else spec.width, self.storage_bytes


_running: dict[tuple[object, ...], Handle] = {}


def running_handle(text: str, device: torch.device, dtype: torch.dtype, top_k: int) -> Handle:
    """Shared by all layers of a shape, and by all threads. Nothing is ever prepared through it.

    Cached calls hold only its address. functools.cache would free it if two threads raced to create it.
    """
    key = text, device, dtype, top_k
    return _running.get(key) or _running.setdefault(key, Handle(parse(text), device, dtype, top_k))
