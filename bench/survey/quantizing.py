"""Quantising weights and activations, and rearranging their scales."""

import functools
from collections.abc import Iterator

import billfish
import torch
from billfish.deep_gemm import utils
from torch import Tensor

from ..direct.case import normal
from .problem import EIGHT_BIT_TOLERANCE, Problem, Way, cold_calls, widened

ACTIVATIONS = ((3, 5120), (200, 3328), (9000, 5120))
WEIGHTS = ((640, 1792), (9216, 3328))
FP4_TOLERANCE = 0.2  # from the unquantised matrix


def _plain_fp8(block_rows: int, matrix: Tensor) -> tuple[Tensor, Tensor]:
    blocks = matrix.float().unflatten(1, (-1, 128)).unflatten(0, (-1, block_rows))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).view(matrix.shape), scales[:, 0, :, 0]


def _read(tensors: tuple[Tensor, ...]) -> Tensor:
    return widened(*tensors)


def _quantize(format: str, matrix: Tensor) -> tuple[Tensor, ...]:
    return tuple(billfish.quantize(matrix, format).tensors().values())


def _requantize(values: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
    return tuple(billfish.requantize(billfish.Weight(values, scales))[0].tensors().values())


def quantize() -> Iterator[Problem]:
    """torch has no FP4, so its time beside those formats is block FP8's."""
    rounded = functools.partial(Way, read=_read, tolerance=EIGHT_BIT_TOLERANCE)
    for m, k in ACTIVATIONS:
        calls = cold_calls(normal(m, k))[:16]
        ways = {
            "quantize_activations": rounded(billfish.quantize_activations, calls),
            "deep_gemm": rounded(functools.partial(utils.per_token_cast_to_fp8, use_ue8m0=False), calls),
        }
        plain = Way(functools.partial(_plain_fp8, 1), calls, _read)
        yield Problem(f"quantize, activations, {m} x {k}", 3 * m * k, 0, plain, ways)

        calls = cold_calls(billfish.quantize_activations(*calls[0])[1])[:16]
        ways = {"deep_gemm": Way(utils.get_mn_major_tma_aligned_tensor, calls)}
        plain = Way(lambda scales: scales.T.contiguous().T, calls)
        yield Problem(f"quantize, layout of scales, {m} x {k}", 2 * calls[0][0].nbytes, 0, plain, ways)
    for n, k in WEIGHTS:
        calls = cold_calls(normal(n, k))
        plain = Way(functools.partial(_plain_fp8, 128), calls, _read)
        for format in ("fp8_block", "mxfp4", "nvfp4"):
            way = rounded(functools.partial(_quantize, format), calls)
            if format != "fp8_block":
                way = way._replace(tolerance=FP4_TOLERANCE)
            # NVFP4's scale for the whole matrix takes a pass of its own.
            moved = n * k * {"fp8_block": 3, "mxfp4": 2.5, "nvfp4": 4.5}[format]
            yield Problem(f"quantize, {format}, {n} x {k}", moved, 0, plain, {"quantize": way})

        calls = cold_calls(*_quantize("fp8_block", *calls[0]))
        plain = Way(lambda *weight: _plain_fp8(128, widened(*weight)), calls, _read)
        ways = {"requantize": rounded(_requantize, calls)}
        yield Problem(f"quantize, to powers of two, {n} x {k}", 2 * n * k, 0, plain, ways)
