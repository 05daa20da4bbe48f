"""The indexer: which compressed entries each row attends to."""

import torch
from torch import Tensor, distributed

from .. import ops
from ..ops._dispatch import define
from .architecture import INDEXED_RATIO
from .step import Step

LOGITS_BYTES = 256 << 20  # at once, however long the context is

# With fewer logits than this, the all-gather would cost about as much as sharing the rows saves.
_LEAST_SHARED_LOGITS = 1 << 22


def _best_entries(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    counts: Tensor,
    table: Tensor,
    sequences: Tensor | None,
    most: int,
    k: int,
) -> Tensor:
    # Powers of two let the allocator reuse one block as the context grows. Unused columns cost no time.
    columns = 1 << (most - 1).bit_length()
    at_once = max(LOGITS_BYTES // (4 * columns), 1)
    pages = keys.view(*keys.shape[:2], 1, -1)
    table = table[:, : -(-most // keys.shape[1])]

    def of_rows(rows: slice) -> Tensor:
        if len(table) == 1:  # rows that share their pages can share loads
            queries, blocks = q[None, rows], table
        else:
            queries, blocks = q[rows, None], table[rows if sequences is None else sequences[rows]]
        logits = ops.paged_indexer_logits(
            queries, pages, weights[rows], counts[rows], blocks, False, columns, torch.float32
        )
        return ops.topk(logits, k, ends=counts[rows])

    parts = [of_rows(slice(first, first + at_once)) for first in range(0, max(len(q), 1), at_once)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


_operator = define(_best_entries, lambda q, *rest: q.new_empty(len(q), rest[-1], dtype=torch.int32))


def choose_entries(step: Step, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Each row's best entries, in ascending order, and then -1."""
    k, most = step.architecture.top_k, step.max_length // INDEXED_RATIO
    counts, sequences = step.entry_counts[INDEXED_RATIO], step.sequences
    if step.group is None or sequences is None or len(q) * most < _LEAST_SHARED_LOGITS:
        return _operator(q, weights, keys, counts, step.table, sequences, most, k)

    ranks, rank = step.group.size(), step.group.rank()
    share = -(-len(q) // ranks)
    rows = slice(rank * share, (rank + 1) * share)
    own = _operator(q[rows], weights[rows], keys, counts[rows], step.table, sequences[rows], most, k)
    chosen = own.new_empty(ranks * share, k)
    padded = torch.nn.functional.pad(own, (0, 0, 0, share - len(own)))
    distributed.all_gather_into_tensor(chosen, padded, step.group)
    return chosen[: len(q)]
