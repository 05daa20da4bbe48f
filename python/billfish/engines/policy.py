"""Which layers Billfish takes from an engine, and at what arithmetic. Every one that it leaves is logged."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from .._tensors import require_among
from . import Obstacle, announce_once, names_layers, takes

Layers = Literal["experts", "linear"]

# Whether Billfish is faster, wherever docs/performance.md and docs/deep-gemm.md have both times. The keys are
# the layers, their format, the engine's kernel and the compute capability.
_MEASURED = {
    ("experts", "mxfp4", "humming", 90): True,
    # Timed on Hopper, where Marlin and Billfish's sm80 run the mma.sync kernels that these cards have.
    **{("experts", "mxfp4", "marlin", card): True for card in (80, 86, 87, 89, 90)},
    ("linear", "fp8_block", "deepgemm", 90): False,
}


class Kernel(NamedTuple):
    """What the engine would run a layer on."""

    name: str
    fp8_activations: bool = False


class Kind(NamedTuple):
    engine: str
    layers: Layers
    format: str | None = None  # None if Billfish cannot read it

    def __str__(self) -> str:
        return " ".join(
            filter(None, (self.format, "linear layers" if self.layers == "linear" else "experts"))
        )

    def leave(self, reason: str, kernel: str = "kernels") -> None:
        announce_once(f"{self} stay on {self.engine}'s {kernel}, since {reason}")

    def leave_unread(self, method: object) -> None:
        """Layers that are not quantised need no line."""
        if method is not None and "Unquantized" not in (name := type(method).__name__):
            self.leave(f"Billfish does not read the weights of its {name}")

    def can_run(self, obstacles: Sequence[Obstacle]) -> bool:
        if not takes(self.layers):
            self.leave("BILLFISH_LAYERS leaves them out")
            return False
        present = [words for is_present, words in obstacles if is_present]
        if present:
            announce_once(f"{self} with {present[0]} stay on {self.engine}'s kernels")
        return not present

    def is_preferred_to(self, kernel: Kernel | None, settings: Mapping[str, Any]) -> bool:
        """`kernel` is None if the engine has none. `settings` are the layer's, as a Packing takes them."""
        if kernel is None or names_layers():
            return True
        name = kernel.name.lower().replace("_", "")
        timed = (
            "batched" not in name
            and settings.get("gating", "swiglu") in ("swiglu", "gpt_oss")
            and not settings.get("weights_on_input")
        )
        figures = [
            is_faster
            for (layers, format, rival, card), is_faster in _MEASURED.items()
            if timed and (layers, format, card) == (self.layers, self.format, capability()) and rival in name
        ]
        if any(figures):
            return True
        reason = "it is faster in large batches" if figures else "Billfish has not been timed beside it here"
        self.leave(f"{reason} (BILLFISH_LAYERS={self.layers} overrides that)", f"{kernel.name} kernel")
        return False


def capability() -> int:
    """As in 86, or 0 without a GPU."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    return int(10 * major + minor)


def odd_sizes(*sizes: int) -> Obstacle:
    return any(size % 32 != 0 for size in sizes), "sizes that are no multiples of 32"


def activations(engine_uses_fp8: bool) -> list[str]:
    """In order of preference. Tensor cores have e4m3 from SM89 on, and a CPU gains nothing by it."""
    if asked := os.environ.get("BILLFISH_ACTIVATIONS"):
        require_among("BILLFISH_ACTIVATIONS", asked, ("exact", "fp8", "int8"))
        return [asked]
    return ["fp8", "exact"] if engine_uses_fp8 and capability() >= 89 else ["exact"]
