"""Adds an adapter to packed weights, which quantises them again, and reports what that loses."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ... import ops
from ..._formats import QUANTIZED
from ..._spec import Spec
from ...errors import BadDataError, UnsupportedError
from ...quantizing import dequantize
from ...weight import Weight, encoding_of

_MOST_ERROR = 0.5  # of the adapter's norm


@dataclass
class Squares:
    """Sums over all the merged matrices."""

    weights: float = 0
    change: float = 0
    error: float = 0


_is_checked = ContextVar("is_checked", default=False)


@contextlib.contextmanager
def checked(trial: Callable[[Squares], object]) -> Iterator[None]:
    """Refuses merges that would lose much of the adapter, or warns of their error. Only the outermost counts.

    `trial` measures them and stores nothing, so a refusal leaves every layer as it was.
    """
    if _is_checked.get():
        yield
        return
    squares = Squares()
    with torch.no_grad():
        trial(squares)
    of_weights, of_change = (
        math.sqrt(squares.error / (each or 1)) for each in (squares.weights, squares.change)
    )
    if of_change > _MOST_ERROR:
        raise UnsupportedError(
            f"merging would quantise the weights again with an error of {of_change:.0%} "
            f"of the adapter's norm, and the limit is {_MOST_ERROR:.0%}; keep the adapter beside the model"
        )
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)
    if squares.change > 0:
        warnings.warn(
            f"merging quantised the weights again, with an error of {of_weights:.2%} of their norm, which is "
            f"{of_change:.0%} of the adapter's. An adapter that is not merged has no such error.",
            stacklevel=1,
        )


def require_quantizer(spec: Spec, unit: int, matrix: int) -> None:
    encoding = (spec.widened() if spec.widen_weights else spec).matrices(unit)[matrix][0]
    if encoding.info.scales_dtypes and encoding.format not in QUANTIZED:
        raise UnsupportedError(
            f"an adapter cannot be merged into {encoding.format} weights, which have no quantiser"
        )


def merged(weights: Sequence[Weight], change: Tensor, squares: Squares | None) -> list[Weight]:
    """`change` is float32, and has the rows of each weight in turn. The results are on the CPU."""
    wanted = torch.cat([dequantize(each.to(change.device), torch.float32) for each in weights]) + change
    if not wanted.isfinite().all():
        raise BadDataError("the adapter has values that are not finite, and cannot be merged")
    parts = wanted.split([each.features for each in weights])
    if weights[0].global_scale is None:
        results = [_quantized_like(each, part) for each, part in zip(weights, parts, strict=True)]
    else:  # engines fuse gate and up, and then keep only one global scale
        whole, size = _quantized_like(weights[0], wanted), weights[0].features
        results = [whole.rows(i * size, (i + 1) * size) for i in range(len(weights))]
    if squares is not None:
        error = torch.cat([dequantize(each, torch.float32) for each in results]) - wanted
        squares.weights += wanted.square().sum().item()
        squares.change += change.square().sum().item()
        squares.error += error.square().sum().item()
    return [replace(new, bias=old.bias).to("cpu") for new, old in zip(results, weights, strict=True)]


def _quantized_like(old: Weight, values: Tensor) -> Weight:
    """With the same block and the same kind of scales, so that the model can be saved as it was."""
    if old.scales is None:
        return Weight(values.to(old.values.dtype))
    format = encoding_of(old).info
    has_free_scales = torch.float32 in format.scales_dtypes
    powers_of_two = has_free_scales and bool((old.scales.float().frexp().mantissa == 0.5).all())
    codes, scales, global_scale = ops.quantize(
        values, format.name, old.block, old.scales.dtype, "grid", powers_of_two, not has_free_scales
    )
    if old.global_scale_divides:
        global_scale = 1 / global_scale
    return replace(
        old,
        values=codes,
        scales=scales,
        global_scale=global_scale if format.global_scale else None,
        bias=None,
    )
