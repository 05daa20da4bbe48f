"""DeepSeek-V4's sparse attention: each row of queries attends to its own list of keys."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._binding import bind
from ..errors import InvalidArgumentError, UnsupportedError
from ._dispatch import define

_run = bind("sparse_attention", probe="sparse_attention")


class Keys(NamedTuple):
    """A cache, and the entries of it that each row attends to. All but `cache` are int32.

    A row has its `indices` before its length or, without indices, `lengths` consecutive entries from its
    start. Entry n is in page n // P, or with a table in page table[sequence][n // P]. Any that is negative or
    out of range is skipped.
    """

    cache: Tensor  # uint8 or float8_e4m3fn [pages, P, 584], or bfloat16 [pages, P, 512] or [entries, 512]
    indices: Tensor | None = None  # [rows, width]
    lengths: Tensor | None = None  # [rows]
    table: Tensor | None = None  # [sequences, blocks]
    starts: Tensor | None = None  # [rows]


_NO_KEYS = (None,) * len(Keys._fields)


# In each operator `numbers` has the integer tensors: those of both Keys, and then `sequences`.
def _sparse_attention(
    q: Tensor,
    cache: Tensor,
    second_cache: Tensor | None,
    sink: Tensor | None,
    rotations: Tensor | None,
    numbers: Sequence[Tensor | None],
    scale: float,
) -> Tensor:
    return _run((q, cache, second_cache, sink, rotations, *numbers, None), (scale, False))[0]


def _sparse_attention_with_statistics(
    q: Tensor,
    cache: Tensor,
    second_cache: Tensor | None,
    sink: Tensor | None,
    rotations: Tensor | None,
    numbers: Sequence[Tensor | None],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _run((q, cache, second_cache, sink, rotations, *numbers, None), (scale, True))
    return outputs[0], outputs[1], outputs[2]


def _sparse_attention_out(
    q: Tensor,
    cache: Tensor,
    second_cache: Tensor | None,
    sink: Tensor | None,
    rotations: Tensor | None,
    numbers: Sequence[Tensor | None],
    scale: float,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    outputs = _run((q, cache, second_cache, sink, rotations, *numbers, out), (scale, True))
    return outputs[0], outputs[1]


def _fake_output(q: Tensor, *_rest: object) -> Tensor:
    return q.new_empty(q.shape)


def _fake_statistics(q: Tensor, *_rest: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[:-1], dtype=torch.float32), q.new_empty(q.shape[:-1], dtype=torch.float32)


_plain = define(_sparse_attention, _fake_output)
_with_statistics = define(
    _sparse_attention_with_statistics, lambda q, *_rest: (_fake_output(q), *_fake_statistics(q))
)
_into = define(_sparse_attention_out, _fake_statistics, writes=("out",))


def _operands(
    keys: Sequence[Keys], sink: Tensor | None, sequences: Tensor | None, rotations: Tensor | None
) -> tuple[object, ...]:
    if not (isinstance(keys, list | tuple) and 1 <= len(keys) <= 2):
        raise InvalidArgumentError("keys must be a list of one or two Keys")
    first, second = keys[0], keys[1] if len(keys) == 2 else _NO_KEYS
    if not (isinstance(first, Keys) and isinstance(keys[-1], Keys)):
        raise InvalidArgumentError("keys must be a list of one or two Keys")
    return first[0], second[0], sink, rotations, (*first[1:], *second[1:], sequences)


def sparse_attention(
    q: Tensor,
    keys: Sequence[Keys],
    scale: float,
    sink: Tensor | None = None,
    sequences: Tensor | None = None,
    rotations: Tensor | None = None,
) -> Tensor:
    """Attention of bfloat16 q [rows, heads, 512] to one or two Keys, which share a softmax. It is like q.

    `sink` is float32 [heads]. `sequences` gives each row's row of the tables, which is otherwise its own
    number. With `rotations`, float32 [rows, 64] of 32 cosines and 32 sines, it undoes RoPE on the result.
    """
    return _plain(q, *_operands(keys, sink, sequences, rotations), scale)


def sparse_attention_with_statistics(
    q: Tensor,
    keys: Sequence[Keys],
    scale: float,
    sink: Tensor | None = None,
    sequences: Tensor | None = None,
    rotations: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """sparse_attention's result, in `out` if that is given, then float32 lse and max_logits [rows, heads].

    Both leave out the sink. A row with no keys has +inf and -inf.
    """
    operands = _operands(keys, sink, sequences, rotations)
    if out is None:
        out, lse, max_logits = _with_statistics(q, *operands, scale)
        return out, lse, max_logits
    if torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in (q, *operands)
    ):
        raise UnsupportedError("sparse attention is for inference only, and `out` would get no gradient")
    lse, max_logits = _into(q, *operands, scale, out)
    return out, lse, max_logits
