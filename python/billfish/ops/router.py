"""The operator that chooses each token's experts."""

from typing import Any

import torch
from torch import Tensor

from .._binding import bind
from .._tensors import require_integers
from ._dispatch import define
from .gradients import route_backward

_run = bind("route", probe="router")


def _route(
    input: Tensor,
    weight: Tensor,
    top_k: int,
    score: str,
    groups: int,
    groups_kept: int,
    normalize: bool,
    scale: float,
    logit_bias: Tensor | None,
    selection_bias: Tensor | None,
    hash_table: Tensor | None,
    token_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if token_ids is not None and token_ids.dtype != torch.int64:
        require_integers("token_ids", token_ids)
        token_ids = token_ids.long()
    ids, weights, *_ = _run(
        (weight, input, logit_bias, selection_bias, hash_table, token_ids),
        (score, top_k, groups, groups_kept, normalize, scale),
    )
    if abs(scale) <= 2**-150:  # that is 0 in float32, which to the library means 1
        weights.zero_()
    return ids, weights


def _fake(input: Tensor, _weight: Tensor, top_k: int, *_settings: object) -> tuple[Tensor, Tensor]:
    shape = *input.shape[:-1], top_k
    return input.new_empty(shape, dtype=torch.int32), input.new_empty(shape, dtype=torch.float32)


def _backward(
    gradient: Tensor, ids: Tensor, input: Tensor, weight: Tensor, *settings: Any
) -> dict[int, Tensor]:
    _, score, _, _, normalize, scale, logit_bias, _, hash_table, _ = settings
    is_hashed = hash_table is not None
    return {0: route_backward(gradient, ids, input, weight, score, normalize, scale, logit_bias, is_hashed)}


route = define(_route, _fake, backward=_backward)
