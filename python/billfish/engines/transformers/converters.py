"""Where transformers' converters put each row of a tensor, found by running them on the rows' numbers."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from .targets import Source, Targets

# These move whole rows, if they work along the rows. The last does nothing to a lone tensor.
_MOVING_ROWS = (
    "Chunk",
    "Split",
    "Concatenate",
    "Interleave",
    "PermuteForRope",
    "Inkling2LoopDequantizeExperts",
)


def _all_operations(source: Source) -> list[Any]:
    return [] if source.converter is None else list(source.converter.operations)


def transposes(source: Source) -> list[Any]:
    return [each for each in _all_operations(source) if type(each).__name__ == "Transpose"]


def drops_padding(source: Source) -> bool:
    """Whether the model has only the tensor's first rows. transformers would save zeros for the rest."""
    return any(type(each).__name__ == "Inkling2UnpadVocab" for each in _all_operations(source))


def _operations(source: Source, stacked: bool) -> list[Any]:
    """A stack's own shape tells which way it lies."""
    return [each for each in _all_operations(source) if not (stacked and each in transposes(source))]


def keeps_rows_whole(source: Source, stacked: bool) -> bool:
    """Only then can the tensor stay quantised."""
    axis = int(stacked)
    return all(
        type(each).__name__ in _MOVING_ROWS and getattr(each, "dim", axis) == axis
        for each in _operations(source, stacked)
    )


def rows_of(
    targets: Targets, name: str, sources: Sequence[Source], features: Sequence[int], stacked: bool
) -> torch.Tensor:
    """Each of the parameter's rows, as a number that counts through its sources' `features`."""
    numbers = torch.arange(sum(features), device="cpu")
    if not (operations := _operations(sources[0], stacked)):
        return numbers
    converter, first = copy.deepcopy(sources[0].converter), targets.find(sources[0].key)[0][0]
    converter.operations = operations
    for source, own in zip(sources, numbers.split(list(features)), strict=True):
        converter.add_tensor(
            first, source.key, source.pattern, own.view(1, -1, 1) if stacked else own[:, None]
        )
    # The model itself may have placeholders by now.
    model = SimpleNamespace(get_parameter=targets.state.__getitem__)
    return converter.convert(first, model=model, config=targets.config)[name].flatten()
