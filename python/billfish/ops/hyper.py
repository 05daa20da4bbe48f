"""DeepSeek-V4's hyper-connections: all that lies between one sublayer's output and the next one's input."""

import torch
from torch import Tensor

from .._binding import bind
from ..errors import InvalidArgumentError
from ._dispatch import define

_STREAMS = 4
_run_connect = bind("hyper_connect", probe="hyper")
_run_merge = bind("hyper_merge", probe="hyper")


def _hyper_connect(
    streams: Tensor,
    y: Tensor | None,
    post: Tensor | None,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm: Tensor | None,
    eps: float,
    norm_eps: float,
    iterations: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An operator's outputs are fixed and cannot alias an input, so those that it lacks have no columns."""
    outputs = _run_connect((streams, y, post, comb, fn, scale, base, norm), (eps, norm_eps, iterations))
    return outputs[0], outputs[1], outputs[2], outputs[3]


def _fake_connect(
    streams: Tensor, y: Tensor | None, _post: object, _comb: object, fn: Tensor, *_rest: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *tokens, count, width = streams.shape
    mixed = 0 if fn.shape[0] == _STREAMS else _STREAMS
    return (
        streams.new_empty(*tokens, count, 0 if y is None else width),
        streams.new_empty(*tokens, width),
        streams.new_empty(*tokens, mixed, dtype=torch.float32),
        streams.new_empty(*tokens, count, mixed, dtype=torch.float32),
    )


def _hyper_merge(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return _run_merge((streams, y, post, comb), ())[0]


_connect = define(_hyper_connect, _fake_connect)
_merge = define(_hyper_merge, lambda streams, *_update: streams.new_empty(streams.shape))


def hyper_connect(
    streams: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm: Tensor | None = None,
    *,
    update: tuple[Tensor, Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    iterations: int = 20,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Collapses bfloat16 `streams` [..., 4, width] to a sublayer's input x, normed if `norm` is given.

    `update` is the sublayer before's (y, post, comb), which is merged into the streams first. Returns the
    streams after that, x, and this sublayer's post and comb. The head's `fn` has 4 rows, and gives neither.
    """
    y, post, comb = (None, None, None) if update is None else update
    if y is None and update is not None:
        raise InvalidArgumentError("update[0] is None, but must be a tensor")
    updated, x, post, comb = _connect(
        streams, y, post, comb, fn, scale, base, norm, eps, norm_eps, iterations
    )
    if fn.shape[0] == _STREAMS:
        post = comb = None
    return streams if update is None else updated, x, post, comb


def hyper_merge(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The streams after a sublayer whose output is y: stream j is post[j] y + sum_i comb[i, j] streams[i]."""
    return _merge(streams, y, post, comb)
