"""The options that steer the choice of a backend, and the report of that choice."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

import torch
from typing_extensions import Unpack

from ._binding import query
from ._formats import encoding_with
from ._spec import Spec
from ._tensors import integer, require_among, resolved
from .errors import InvalidArgumentError

Activations = Literal["exact", "fp8", "int8", "auto"]


class Options(TypedDict, total=False):
    activations: Activations
    backend: str | None
    batch_invariant: bool
    allow_requantizing: bool
    power_of_two_scales: bool
    widen_weights: bool
    weights_in_place: bool


@dataclass(frozen=True)
class Candidate:
    backend: str
    verdict: str  # chosen, outranked, excluded, declined or failed_probe
    reason: str  # empty for the chosen one
    activations: str | None  # what the chosen one really multiplies by
    needs_power_of_two_scales: bool = False  # of this layer's block FP8


def checked_options(options: Options) -> dict[str, Any]:
    checked: dict[str, Any] = dict(options)
    for name, value in checked.items():
        if name not in Options.__annotations__:
            raise InvalidArgumentError(
                f"'{name}' is no option; they are {', '.join(Options.__annotations__)}"
            )
        if name == "activations":
            require_among(name, value, get_args(Activations))
        elif name == "backend":
            if not isinstance(value, str | None):
                raise InvalidArgumentError(f"backend is {value!r}, but must be a name or None")
        elif value in (True, False, None):
            checked[name] = bool(value)
        else:  # "false" would count as true
            raise InvalidArgumentError(f"{name} is {value!r}, but must be True or False")
    return checked


def plan(
    format: str,
    hidden: int,
    width: int,
    *,
    experts: int = 0,
    block: tuple[int, int] = (128, 128),
    device: torch.device | str | int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    architecture: int | tuple[int, int] = 0,
    **options: Unpack[Options],
) -> list[Candidate]:
    """The report for a layer that has no weights yet: of experts, or else linear with `width` features.

    With an `architecture`, such as 120 or torch's (12, 0), it is for an imagined GPU.
    """
    if isinstance(architecture, tuple | list) and len(architecture) == 2:
        major, minor = (integer("architecture", each) for each in architecture)
        if not 0 <= minor <= 9:
            raise InvalidArgumentError(f"architecture is {architecture}, which is no compute capability")
        architecture = 10 * major + minor
    architecture = integer("architecture", architecture)
    spec = Spec(hidden, width, encoding_with(format, block), experts, **checked_options(options))
    report = query(
        "plan", *spec.arguments(resolved("cuda:0" if architecture else device), dtype), architecture
    )
    return [Candidate(*each) for each in report]
