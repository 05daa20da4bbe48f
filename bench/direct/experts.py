"""DeepSeek-V4-Flash's two grouped GEMMs on weights as they are published, and the prepared call."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import billfish
import numpy as np
import torch
from billfish.deep_gemm import utils
from torch import Tensor

from ..compare.job import MODELS
from ..compare.workload import draw_routings
from .case import DEVICE, Case, Trial, decoded, integers, normal, worst_row

Format = Literal["mxfp4", "fp8_block"]

SHAPE = MODELS["deepseek-v4-flash"]
TOKENS = (1, 16, 64, 256, 1024, 4096, 8192)
LAYOUTS = ("masked", "row ids", "psum")
ALIGNMENT = 128  # of a group's first row, and of a masked group's capacity
PREPARED_TOLERANCE = 0.1  # its activations are rounded to e4m3 twice, which costs about half of this


@functools.lru_cache(1)
def _stacks(format: Format) -> tuple[billfish.Weight, billfish.Weight]:
    """Gate and up, then down."""

    def stack(n: int, k: int) -> billfish.Weight:
        parts = [billfish.quantize(normal(8, n, k).mul_(k**-0.5), format) for _ in range(SHAPE.experts // 8)]
        tensors = zip(*(part.tensors().values() for part in parts), strict=True)
        values, scales = (
            torch.cat([one.view(torch.uint8) for one in all]).view(all[0].dtype) for all in tensors
        )
        return billfish.Weight(values.view(torch.int8) if format == "mxfp4" else values, scales)

    return stack(2 * SHAPE.width, SHAPE.hidden), stack(SHAPE.hidden, SHAPE.width)


def _matrix(stack: billfish.Weight, expert: int) -> Tensor:
    return decoded(*(each[expert] for each in stack.tensors().values()))


@functools.lru_cache(1)
def _routings(tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each call: ids, routing weights and each expert's rows."""
    ids, shares = draw_routings(SHAPE, tokens, min(max(128 // tokens, 2), 32), zipf=False)
    return ids, shares, np.stack([np.bincount(call.flatten(), minlength=SHAPE.experts) for call in ids])


def _work(format: Format, tokens: int) -> tuple[float, float]:
    """The bytes of the experts that a call touches, and its operations."""
    touched = float(np.count_nonzero(_routings(tokens)[2], axis=1).mean())
    size = sum(each.nbytes for stack in _stacks(format) for each in stack.tensors().values())
    return size * touched / SHAPE.experts, 6 * tokens * SHAPE.top_k * SHAPE.hidden * SHAPE.width


def _arranged(layout: str, counts: np.ndarray) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The leading dimensions that suit all calls, and for each its groups' first rows and its layout."""
    padded = -(counts // -ALIGNMENT) * ALIGNMENT
    if layout == "masked":
        capacity = int(padded.max())
        return [SHAPE.experts, capacity], np.indices(counts.shape)[1] * capacity, counts
    rows, starts = int(padded.sum(1).max()), padded.cumsum(1) - padded
    if layout == "psum":
        return [rows], starts, starts + counts
    ids = np.full((len(counts), rows), -1)
    for call, expert in zip(*counts.nonzero(), strict=True):
        ids[call, starts[call, expert] :][: counts[call, expert]] = expert
    return [rows], starts, ids


def _published(format: Format, tokens: int, layout: str, group: int) -> Trial:
    stacks, counts = _stacks(format), _routings(tokens)[2]
    rows, starts, layouts = _arranged(layout, counts)
    inputs = [utils.per_token_cast_to_fp8(normal(*rows, stack.k), True, group) for stack in stacks]
    # As engines pass them: F32 for DeepGEMM's SM90 kernels, and packed words for blocks of 32.
    by_column = (
        utils.get_mn_major_tma_aligned_tensor
        if group == 128
        else utils.get_mn_major_tma_aligned_packed_ue8m0_tensor
    )
    operands = [
        ((values, by_column(scales)), (stack.values, stack.scales))
        for (values, scales), stack in zip(inputs, stacks, strict=True)
    ]
    outputs = normal(2, *rows, SHAPE.hidden)  # gate and up together are as wide as the input
    expected_rows = math.ceil(tokens * SHAPE.top_k / SHAPE.experts)
    keywords: dict[str, Any] = {
        "recipe_a": (1, group),
        "recipe_b": (1, 32) if format == "mxfp4" else (128, 128),
    }
    if layout == "psum":
        keywords |= {"use_psum_layout": True, "expected_m_for_psum_layout": expected_rows}

    def bind(module: Any) -> Callable[[Tensor], Tensor]:
        def run(groups: Tensor) -> Tensor:
            for (a, b), d in zip(operands, outputs, strict=True):
                if layout == "masked":
                    module.m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, groups, expected_rows, **keywords)
                else:
                    module.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, groups, **keywords)
            return outputs

        return run

    def error(output: Tensor) -> float:
        """Every real row must be finite, and those of the first, middle and last experts right."""
        spans = {
            int(expert): slice(int(starts[-1, expert]), int(starts[-1, expert] + counts[-1, expert]))
            for expert in counts[-1].nonzero()[0]
        }
        real = np.concatenate([np.arange(span.start, span.stop) for span in spans.values()])
        output = output.flatten(1, -2)
        errors = [0.0 if output[:, integers(real)].isfinite().all() else math.inf]
        for expert in {list(spans)[place] for place in (0, len(spans) // 2, -1)}:
            for input, stack, products in zip(inputs, stacks, output, strict=True):
                own = decoded(*(each.flatten(0, -2)[spans[expert]] for each in input))
                errors.append(worst_row(products[spans[expert]], own @ _matrix(stack, expert).T))
        return max(errors)

    return Trial(bind, [(integers(each),) for each in layouts], error, *_work(format, tokens))


@functools.lru_cache(1)
def _layer(format: Format) -> billfish.Experts:
    experts = [
        billfish.Expert(gate_up.rows(0, SHAPE.width), gate_up.rows(SHAPE.width), down)
        for gate_up, down in zip(*(stack.unbind() for stack in _stacks(format)), strict=True)
    ]
    return billfish.Experts(experts, activations="fp8")


def _prepared(format: Format, tokens: int) -> Trial:
    layer, rows, (ids, shares, _) = _layer(format), normal(tokens, SHAPE.hidden), _routings(tokens)
    calls = [
        (rows, integers(ids[call]), torch.tensor(shares[call], device=DEVICE)) for call in range(len(ids))
    ]

    def error(output: Tensor) -> float:
        expected = torch.zeros(SHAPE.hidden, device=DEVICE)
        for expert, share in zip(ids[-1, -1].tolist(), shares[-1, -1].tolist(), strict=True):
            gate_up, down = (_matrix(stack, expert) for stack in _stacks(format))
            gate, up = (gate_up @ rows[-1].float()).chunk(2)
            expected += share * (down @ (gate * gate.sigmoid() * up))
        return worst_row(output[-1], expected) if output.isfinite().all() else math.inf

    return Trial(lambda _module: layer, calls, error, *_work(format, tokens), tolerance=PREPARED_TOLERANCE)


def cases() -> Iterator[Case]:
    kinds: list[tuple[Format, str, tuple[int, ...]]] = [
        ("mxfp4", "MXFP4", (128, 32)),
        ("fp8_block", "FP8", (128,)),
    ]
    for format, label, groups in kinds:
        for tokens in TOKENS:
            prepared = Case(f"{label}, {tokens} prepared", functools.partial(_prepared, format, tokens), None)
            for layout in LAYOUTS:
                # Few families, since each process holds its own 6 GB of weights.
                family = f"{layout}, {layout == 'masked' and tokens > 1024}" if label == "FP8" else None
                for group in groups:
                    summary = f"{label} experts, {layout}, per {group}"
                    make = functools.partial(_published, format, tokens, layout, group)
                    yield Case(f"{summary}, {tokens}", make, family, summary, prepared)
