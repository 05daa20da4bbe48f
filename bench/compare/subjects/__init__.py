"""The implementations that can be timed. Naming one imports neither it nor torch."""

from dataclasses import dataclass, field
from typing import Any

from ..job import FORMATS


@dataclass(frozen=True)
class Entry:
    label: str
    activations: str  # only subjects that agree on this are compared
    module: str  # in this folder, with a class `Subject`
    arguments: dict[str, Any] = field(default_factory=dict)
    package: str | None = None  # the distribution that a peer comes from
    formats: tuple[str, ...] = tuple(FORMATS)


WITH_FP8 = "mxfp4", "fp8_block", "fp8_row"  # the formats that meet e4m3 activations on Hopper

SUBJECTS = {
    "billfish-sm90": Entry("Billfish sm90", "exact", "billfish", {"backend": "sm90", "fp8": False}),
    "billfish-sm80": Entry("Billfish sm80", "exact", "billfish", {"backend": "sm80", "fp8": False}),
    "humming": Entry("Humming", "exact", "humming", {"scales": None}, "humming-kernels"),
    "torch": Entry("torch, weights widened to bf16", "exact", "widened", {}, "torch"),
    "billfish-sm90-fp8": Entry(
        "Billfish sm90", "fp8", "billfish", {"backend": "sm90", "fp8": True}, formats=WITH_FP8
    ),
    "humming-fp8": Entry(
        "Humming, group scales", "fp8", "humming", {"scales": "group"}, "humming-kernels", WITH_FP8
    ),
    "humming-fp8-token": Entry(
        "Humming, token scales", "fp8", "humming", {"scales": "token"}, "humming-kernels", WITH_FP8
    ),
    "lmdeploy": Entry("LMDeploy", "fp8", "lmdeploy", {}, "lmdeploy", ("mxfp4",)),
}
