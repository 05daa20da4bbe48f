"""What DeepSeek-V4's attention does to its queries and keys: norms, RoPE, compressors and cache writes.

`rotations` are float32 [tokens, 64]: a row's 32 cosines and then its 32 sines. docs/kv-cache.md has the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._binding import bind
from ..errors import InvalidArgumentError
from ._dispatch import define

_run_store_keys = bind("store_keys", probe="store_keys")
_run_rotate_queries = bind("rotate_queries", probe="rotate_queries")
_run_compress = bind("compress", probe="compress")


def _store_keys(
    key: Tensor,
    key_norm: Tensor,
    rotations: Tensor,
    latent: Tensor | None,
    latent_norm: Tensor | None,
    cache: Tensor,
    extra_cache: Tensor | None,
    slots: Tensor,
    extra_slots: Tensor | None,
    eps: float,
) -> Tensor:
    tensors = key, key_norm, rotations, latent, latent_norm, cache, extra_cache, slots, extra_slots
    return _run_store_keys(tensors, (eps,))[0]


def _fake_store_keys(
    key: Tensor, _norm: Tensor, _rotations: Tensor, latent: Tensor | None, *_rest: object
) -> Tensor:
    return key.new_empty(key.shape[0], 0 if latent is None else latent.shape[-1])


_store_keys_operator = define(_store_keys, _fake_store_keys, writes=("cache", "extra_cache"))


def store_keys(
    key: Tensor,
    key_norm: Tensor,
    rotations: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    latent: Tensor | None = None,
    latent_norm: Tensor | None = None,
    eps: float = 1e-6,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
) -> Tensor | None:
    """Writes RoPE(norm(key)) to each token's slot of one or two paged caches. A negative slot is skipped.

    Returns norm(latent), which shares the launch, or None without one.
    """
    normed: Tensor = _store_keys_operator(
        key, key_norm, rotations, latent, latent_norm, cache, extra_cache, slots, extra_slots, eps
    )
    return None if latent is None else normed


def _rotate_queries(q: Tensor, rotations: Tensor, eps: float) -> Tensor:
    return _run_rotate_queries((q, rotations, None, None), (eps,))[0]


def _rotate_indexed_queries(
    q: Tensor, rotations: Tensor, index_q: Tensor, index_weights: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    rotated, quantized, scaled = _run_rotate_queries((q, rotations, index_q, index_weights), (eps,))
    return rotated, quantized, scaled


def _fake_indexed_queries(
    q: Tensor, _rotations: Tensor, index_q: Tensor, index_weights: Tensor, _eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        q.new_empty(q.shape),
        q.new_empty(index_q.shape, dtype=torch.float8_e4m3fn),
        q.new_empty(index_weights.shape, dtype=torch.float32),
    )


# An operator's results cannot be optional, so there are two.
_queries_operator = define(_rotate_queries, lambda q, *_rest: q.new_empty(q.shape))
_indexed_queries_operator = define(_rotate_indexed_queries, _fake_indexed_queries)


def rotate_queries(
    q: Tensor,
    rotations: Tensor,
    *,
    eps: float = 1e-6,
    index_q: Tensor | None = None,
    index_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns RoPE(rms(q)), and then the indexer's queries and weights, or None for each.

    Those queries get RoPE and become e4m3. The weights become float32, times their queries' scales and
    (128 * heads) ** -0.5, as `paged_indexer_logits` takes them.
    """
    if index_q is None and index_weights is None:
        return _queries_operator(q, rotations, eps), None, None
    results: tuple[Tensor, Tensor, Tensor] = _indexed_queries_operator(
        q, rotations, index_q, index_weights, eps
    )
    return results


class Compressor(NamedTuple):
    """`size` is 512, or 128 for the indexer's. `overlap` is 2 at a ratio of 4, and 1 at a ratio of 128."""

    values: Tensor  # float32 or bfloat16 [tokens, overlap * size]
    gates: Tensor
    ape: Tensor  # float32 [ratio, overlap * size]
    norm: Tensor  # [size]
    state: (
        Tensor  # float32 [slots, 2 * (overlap * ratio + drafts), overlap * size], which may start as anything
    )
    cache: Tensor


def _compress(
    values: Tensor,
    gates: Tensor,
    ape: Tensor,
    norm: Tensor,
    state: Tensor,
    cache: Tensor,
    second_values: Tensor | None,
    second_gates: Tensor | None,
    second_ape: Tensor | None,
    second_norm: Tensor | None,
    second_state: Tensor | None,
    second_cache: Tensor | None,
    table: Tensor,
    query_starts: Tensor,
    state_slots: Tensor,
    positions: Tensor,
    entry_rotations: Tensor,
    eps: float,
) -> None:
    first = values, gates, ape, norm, state, cache
    second = second_values, second_gates, second_ape, second_norm, second_state, second_cache
    _run_compress((*first, *second, table, query_starts, state_slots, positions, entry_rotations), (eps,))


_compress_operator = define(
    _compress, lambda *_arguments: None, writes=("state", "cache", "second_state", "second_cache")
)
_NO_COMPRESSOR = (None,) * len(Compressor._fields)


def compress(
    compressors: Sequence[Compressor],
    entry_rotations: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    state_slots: Tensor,
    table: Tensor,
    *,
    eps: float = 1e-6,
) -> None:
    """Writes each entry whose last token is among these rows, for a layer's one or two compressors.

    Sequence b has the rows from query_starts[b] to query_starts[b + 1], at consecutive `positions`. Its state
    is in state_slots[b], which is negative for padding, and table[b] lists its pages. A row's rotations are
    those of the entry that it would complete.
    """
    if not 1 <= len(compressors) <= 2:
        raise InvalidArgumentError(f"there are {len(compressors)} compressors, but there must be 1 or 2")
    second = compressors[1] if len(compressors) == 2 else _NO_COMPRESSOR
    _compress_operator(
        *compressors[0], *second, table, query_starts, state_slots, positions, entry_rotations, eps
    )
