"""The k best scores of each row, as sparse attention's indexer needs them."""

import torch
from torch import Tensor

from .._binding import bind
from ._dispatch import define

_run = bind("topk", probe="topk")


def _topk(
    scores: Tensor,
    k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    offsets: Tensor | None,
    from_start: bool,
) -> Tensor:
    return _run((scores, starts, ends, offsets), (k, from_start))[0]


def _fake(scores: Tensor, k: int, *_rest: object) -> Tensor:
    return scores.new_empty(*scores.shape[:-1], k, dtype=torch.int32)


_operator = define(_topk, _fake)


def topk(
    scores: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    offsets: Tensor | None = None,
    from_start: bool = False,
) -> Tensor:
    """The int32 columns of each row's k greatest scores, in ascending order, and then -1 if it has fewer.

    A row has the columns from its start to before its end. Its offset is added to each of them.
    """
    # Indices have no gradient to lose.
    if isinstance(scores, Tensor) and scores.requires_grad:
        scores = scores.detach()
    return _operator(scores, k, starts, ends, offsets, from_start)
