"""The steps around the GEMMs, each as one kernel, for peers that have none of their own.

`rows` gives the row of each routing slot, or is None if rows are in slot order. `bias` is [experts, columns].
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..job import Shape

COLUMNS = 1024


@triton.jit
def _scatter(
    inputs: tl.tensor,
    rows: tl.tensor,
    output: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(inputs + token * HIDDEN + column, mask=column < HIDDEN)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        tl.store(output + row * HIDDEN + column, values, mask=column < HIDDEN)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    GPT_OSS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    row = slot if rows is None else tl.load(rows + slot).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask=inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, mask=inside).to(tl.float32)
    if bias is not None:
        biases = bias + tl.load(ids + slot) * 2 * WIDTH + column
        gate += tl.load(biases, mask=inside)
        up += tl.load(biases + WIDTH, mask=inside)
    gate = tl.minimum(gate, LIMIT)
    up = tl.clamp(up, -LIMIT, LIMIT)
    gated = gate * tl.sigmoid(1.702 * gate) * (up + 1) if GPT_OSS else gate * tl.sigmoid(gate) * up
    tl.store(output + row * WIDTH + column, gated, mask=inside)


@triton.jit
def _weighted_sum(
    down: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < HIDDEN
    total = tl.zeros([BLOCK], tl.float32)
    if PDL:
        gdc_wait()
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row = slot if rows is None else tl.load(rows + slot).to(tl.int64)
        values = tl.load(down + row * HIDDEN + column, mask=inside).to(tl.float32)
        if bias is not None:
            values += tl.load(bias + tl.load(ids + slot) * HIDDEN + column, mask=inside)
        total += tl.load(shares + slot) * values
    tl.store(output + token * HIDDEN + column, total, mask=inside)


def scatter(inputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Copies each token to the rows of its slots."""
    tokens, hidden = inputs.shape
    output = inputs.new_empty((len(rows), hidden))
    _scatter[tokens, triton.cdiv(hidden, COLUMNS)](inputs, rows, output, hidden, len(rows) // tokens, COLUMNS)
    return output


def gate(
    shape: Shape,
    gate_up: torch.Tensor,
    rows: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    output = gate_up.new_empty((len(gate_up), shape.width))
    block = min(COLUMNS, triton.next_power_of_2(shape.width))
    _gate[len(gate_up), triton.cdiv(shape.width, block)](
        gate_up, rows, ids, bias, output, shape.width, shape.limit, shape.gpt_oss, block
    )
    return output


def weighted_sum(
    down: torch.Tensor,
    shares: torch.Tensor,
    rows: torch.Tensor | None,
    ids: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    pdl: bool = False,
) -> torch.Tensor:
    tokens, top_k = shares.shape
    hidden = down.shape[1]
    output = down.new_empty((tokens, hidden))
    _weighted_sum[tokens, triton.cdiv(hidden, COLUMNS)](
        down, shares, rows, ids, bias, output, hidden, top_k, COLUMNS, pdl, launch_pdl=pdl
    )
    return output
