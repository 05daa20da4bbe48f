"""Experts on widened weights, a chunk at a time: their gradients, and their output with LoRA.

Only the layer's inputs are kept for the backward pass, which computes the gate and up products again. It
needs no down product: with g = gradient @ down, a routing weight's is g . activation + gradient . bias.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._binding import bind
from .._spec import SHARED_EXPERT
from ._chunks import BUDGETS, Chunk, Sorted
from .widening import Widener

_run_gating = bind("gating", probe="gating")

_MOST_EXPERTS = 128  # in a chunk
_MOST_RANKS = 256  # of all of a chunk's experts together, since each row is multiplied by them all


class Lora(NamedTuple):
    """Adds b @ a to each routed expert's weights.

    An `a` is [experts, rank, k], and a `b` [experts, features, rank]. `up_b` has the gate's features first.
    """

    up_a: Tensor | None = None
    up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None


class _LowRank:
    """One projection's LoRA for a chunk. Its experts' factors lie side by side, as one plain GEMM's operand,
    and each row keeps only its own expert's columns."""

    def __init__(self, a: Tensor, b: Tensor, chunk: Chunk, dtype: torch.dtype) -> None:
        self._experts, self._rank = chunk.experts, a.shape[1]
        self.a = a.index_select(0, chunk.experts).to(dtype).flatten(0, 1)
        self.b = b.index_select(0, chunk.experts).to(dtype).mT.flatten(0, 1)
        owners = torch.arange(len(self.a), device=a.device) // self._rank
        self._is_others = chunk.places[:, None] != owners

    def narrow(self, rows: Tensor, factor: Tensor) -> Tensor:
        return (rows @ factor.T).masked_fill_(self._is_others, 0)

    def add_gradient(self, total: Tensor, narrow: Tensor, wide: Tensor) -> None:
        """To [experts, rank, columns]. No expert is twice in a chunk, so the order of additions is fixed."""
        total.index_add_(0, self._experts, (narrow.T @ wide).unflatten(0, (-1, self._rank)).to(total.dtype))


class _Rows(NamedTuple):
    """A chunk as far as its activation."""

    inputs: Tensor  # of the gate and up
    matrices: Tensor
    products: Tensor
    bias: Tensor | None
    low_rank: _LowRank | None
    narrow: Tensor | None


class WidenedExperts:
    """A layer's routed experts or its shared one, on one batch. `weights` is float32, [tokens, top_k]."""

    def __init__(
        self, widener: Widener, unit: int, slots: Sorted, input: Tensor, weights: Tensor, lora: Lora
    ) -> None:
        self._widener, self._unit, self._slots, self._lora = widener, unit, slots, lora
        self._input, self._weights, self._top_k = input, weights.reshape(-1), weights.shape[1]
        spec, is_shared = widener.spec, unit == SHARED_EXPERT
        self._on_input = spec.weights_on_input and not is_shared
        limit = (is_shared and spec.shared_limit) or spec.limit
        self._gating = spec.gating, float(limit), float(spec.slope), float(spec.up_limit)
        self._width = widener.shape(unit, 1)[1]

    def output(self) -> Tensor:
        outputs = self._for_each_slot()
        for chunk in self._chunks():
            weights = self._weights[chunk.slots]
            rows = self._gate_and_up(chunk, self._gather(self._input, chunk), weights)
            gated = self._gate(chunk, rows, weights, True)
            assert gated is not None
            del rows
            down, bias = self._widen(chunk, 1)
            output = chunk.multiply(gated, down.mT)
            if low_rank := self._low_rank(chunk, 1):
                output.addmm_(low_rank.narrow(gated, low_rank.a), low_rank.b)
            if bias is not None:
                shares = torch.ones_like(weights) if self._on_input else weights
                spread = bias.new_zeros(len(output), len(bias))
                spread.scatter_(1, chunk.places[:, None].long(), shares[:, None])
                output.addmm_(spread.to(output.dtype), bias.to(output.dtype))
            outputs.index_copy_(0, chunk.slots, output)
        return self._for_each_token(outputs)

    def gradients(self, gradient: Tensor) -> tuple[Tensor, Tensor, Lora]:
        """Of the input, the weights and the factors, from that of the output."""
        of_inputs, of_weights = self._for_each_slot(), torch.zeros_like(self._weights)
        totals = Lora(*(None if each is None else each.new_zeros(each.shape) for each in self._lora))
        for chunk in self._chunks():
            of_input, of_weight = self._gradients_of(chunk, self._gather(gradient, chunk), totals)
            of_inputs.index_copy_(0, chunk.slots, of_input)
            of_weights.index_copy_(0, chunk.slots, of_weight)
        return self._for_each_token(of_inputs), of_weights.view(-1, self._top_k), totals

    def _gradients_of(self, chunk: Chunk, of_output: Tensor, totals: Lora) -> tuple[Tensor, Tensor]:
        weights, input = self._weights[chunk.slots], self._gather(self._input, chunk)
        down, down_bias = self._widen(chunk, 1)
        of_gated = chunk.multiply(of_output, down)
        del down
        if low_down := self._low_rank(chunk, 1):
            of_narrow = low_down.narrow(of_output, low_down.b)
            of_gated.addmm_(of_narrow, low_down.a)

        rows, of_weights = self._gate_and_up(chunk, input, weights), torch.empty_like(weights)
        gated = self._gate(chunk, rows, weights, low_down is not None, of_gated, of_weights)
        if low_down:
            assert gated is not None and totals.down_a is not None and totals.down_b is not None
            low_down.add_gradient(totals.down_a, of_narrow, gated)
            low_down.add_gradient(totals.down_b.mT, low_down.narrow(gated, low_down.a), of_output)

        of_products = rows.products
        of_input = chunk.multiply(of_products, rows.matrices)
        if low_up := rows.low_rank:
            assert rows.narrow is not None and totals.up_a is not None and totals.up_b is not None
            of_narrow = low_up.narrow(of_products, low_up.b)
            of_input.addmm_(of_narrow, low_up.a)
            low_up.add_gradient(totals.up_a, of_narrow, rows.inputs)
            low_up.add_gradient(totals.up_b.mT, rows.narrow, of_products)

        if self._on_input:
            of_weights = (of_input.float() * input).sum(1)
            of_input.mul_(weights[:, None])
        elif down_bias is not None:
            by_expert = of_output @ down_bias.to(of_output.dtype).T
            of_weights += by_expert.gather(1, chunk.places[:, None].long())[:, 0]
        return of_input, of_weights

    def _gate_and_up(self, chunk: Chunk, inputs: Tensor, weights: Tensor) -> _Rows:
        if self._on_input:
            inputs = (inputs * weights[:, None]).to(inputs.dtype)
        matrices, bias = self._widen(chunk, 0)
        products, narrow = chunk.multiply(inputs, matrices.mT), None
        if low_rank := self._low_rank(chunk, 0):
            narrow = low_rank.narrow(inputs, low_rank.a)
            products.addmm_(narrow, low_rank.b)
        return _Rows(inputs, matrices, products, bias, low_rank, narrow)

    def _gate(
        self,
        chunk: Chunk,
        rows: _Rows,
        weights: Tensor,
        is_wanted: bool,
        of_gated: Tensor | None = None,
        of_weights: Tensor | None = None,
    ) -> Tensor | None:
        """The weighted activation. With `of_gated`, the products are replaced by their gradient."""
        gated = rows.products.new_empty(len(weights), self._width) if is_wanted else None
        applied = None if self._on_input else weights
        _run_gating(
            (rows.products, rows.bias, chunk.places, applied, gated, of_gated, of_weights), self._gating
        )
        return gated

    def _chunks(self) -> Iterator[Chunk]:
        budget, size = BUDGETS[self._widener.device.type], self._widener.dtype.itemsize
        features, hidden, _ = self._widener.shape(self._unit, 0)
        rank = max((each.shape[1] for each in self._lora[::2] if each is not None), default=1)
        experts = min(budget.weights // (features * hidden * size), _MOST_EXPERTS, _MOST_RANKS // rank)
        rows = budget.rows // ((3 * hidden + features + 2 * self._width) * size)
        return self._slots.chunks(max(experts, 1), max(rows, 1))

    def _widen(self, chunk: Chunk, projection: int) -> tuple[Tensor, Tensor | None]:
        return self._widener.widen(self._unit, projection, None if self._unit < 0 else chunk.experts)

    def _low_rank(self, chunk: Chunk, projection: int) -> _LowRank | None:
        a, b = self._lora[2 * projection : 2 * projection + 2]
        return None if a is None or b is None else _LowRank(a, b, chunk, self._widener.dtype)

    def _gather(self, of_tokens: Tensor, chunk: Chunk) -> Tensor:
        return of_tokens.index_select(0, chunk.slots // self._top_k).to(self._widener.dtype)

    def _for_each_slot(self) -> Tensor:
        """Adding to a token's row at once would take atomics on a GPU, whose order varies."""
        return self._input.new_zeros(len(self._weights), self._input.shape[1], dtype=self._widener.dtype)

    def _for_each_token(self, of_slots: Tensor) -> Tensor:
        return of_slots if self._top_k == 1 else of_slots.unflatten(0, (-1, self._top_k)).sum(1)
