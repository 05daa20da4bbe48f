"""One layer's attention, from the projections of its input to the input of wo_a."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from . import selection
from .architecture import HEAD, INDEX_HEAD, INDEXED_RATIO
from .caches import LayerCaches
from .step import Step


class CompressorWeights(NamedTuple):
    ape: Tensor  # float32 [ratio, width]
    norm: Tensor


class LayerWeights(NamedTuple):
    """Those that are not projections."""

    latent_norm: Tensor
    key_norm: Tensor
    sink: Tensor  # float32, for this rank's heads
    compressor: CompressorWeights | None = None
    index_compressor: CompressorWeights | None = None


class Projected(NamedTuple):
    """The layer's input through each projection, a row for each token. Columns of a wider tensor will do."""

    latent: Tensor  # wq_a
    key: Tensor  # wkv
    values: Tensor | None = None  # the compressor's wkv, best in float32
    gates: Tensor | None = None  # and its wgate
    index_values: Tensor | None = None
    index_gates: Tensor | None = None
    index_weights: Tensor | None = None  # weights_proj


# From the normed latent to wq_b's output and the indexer's, which may be None unless the step selects.
ProjectQueries = Callable[[Tensor], tuple[Tensor, Tensor | None]]


def attend(
    step: Step,
    weights: LayerWeights,
    caches: LayerCaches,
    projected: Projected,
    project_queries: ProjectQueries,
) -> Tensor:
    """Adds the step's tokens to the caches. Returns bfloat16 [tokens, heads, 512], after the inverse RoPE."""
    ratio = 0 if weights.compressor is None else len(weights.compressor.ape)
    rotations, eps = step.rotations[ratio], step.architecture.eps
    latent, window = _extend_window(step, weights, caches.window, projected, rotations)
    q, index_q = project_queries(latent)

    selects = ratio == INDEXED_RATIO and step.selects
    indexer: dict[str, Any] = {}
    if selects:
        assert index_q is not None
        indexer = {"index_q": _heads(index_q, INDEX_HEAD), "index_weights": projected.index_weights}
    q, index_q, index_weights = ops.rotate_queries(_heads(q, HEAD), rotations, eps=eps, **indexer)

    keys = [window]
    if ratio > 0:
        _compress(step, ratio, weights, caches, projected)
        chosen = (
            selection.choose_entries(step, index_q, index_weights, caches.index_keys) if selects else None
        )
        keys.append(ops.Keys(caches.entries, chosen, step.entry_counts[ratio], table=step.table))
    return ops.sparse_attention(
        q, keys, HEAD**-0.5, sink=weights.sink, sequences=step.sequences, rotations=rotations
    )


def _heads(rows: Tensor, size: int) -> Tensor:
    return rows.view(len(rows), rows.shape[1:].numel() // size, size)


def _extend_window(
    step: Step, weights: LayerWeights, ring: Tensor, projected: Projected, rotations: Tensor
) -> tuple[Tensor, ops.Keys]:
    """Stores the keys. Returns the normed latent, and each row's window, oldest key first."""
    extra: dict[str, Tensor] = {}
    if step.sequences is None:
        window = ops.Keys(ring, step.window_indices, step.window_lengths)
    else:
        scratch = ring.view(torch.uint8).index_select(0, step.scratch_sources)
        extra = {"extra_cache": scratch, "extra_slots": step.scratch_slots}
        window = ops.Keys(scratch, lengths=step.window_lengths, starts=step.window_starts)
    latent = ops.store_keys(
        projected.key,
        weights.key_norm,
        rotations,
        ring,
        step.ring_slots,
        latent=projected.latent,
        latent_norm=weights.latent_norm,
        eps=step.architecture.eps,
        **extra,
    )
    return latent, window


def _compress(
    step: Step, ratio: int, weights: LayerWeights, caches: LayerCaches, projected: Projected
) -> None:
    parts: list[tuple[Any, ...]] = [
        (weights.compressor, projected.values, projected.gates, caches.state, caches.entries),
        (
            weights.index_compressor,
            projected.index_values,
            projected.index_gates,
            caches.index_state,
            caches.index_keys,
        ),
    ]
    ops.compress(
        [ops.Compressor(u, g, own.ape, own.norm, state, cache) for own, u, g, state, cache in parts if own],
        step.entry_rotations[ratio],
        step.positions,
        step.query_starts,
        step.state_slots,
        step.table,
        eps=step.architecture.eps,
    )
