"""FlashMLA's sparse attention for DeepSeek-V4, with its names and arguments. See docs/attention.md."""

from torch import Tensor

from .errors import InvalidArgumentError, UnsupportedError
from .ops.attention import Keys, sparse_attention_with_statistics

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_HEAD = 512


class FlashMLASchedMeta:
    """Holds nothing, since the kernels divide their work on the device. One serves any call."""


def get_mla_metadata(*_args: object, **_kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes q [B, S, H, 512] from FP8 pages [pages, P, 1, 584], by indices [B, S, width] and lengths [B].

    Returns the output, which is like q, and lse [B, H, S]. As in FlashMLA, sparse attention does not read
    `block_table` or `cache_seqlens`.
    """
    if indices is None:
        raise UnsupportedError(
            "indices is None, which asks for dense attention, but only sparse is supported"
        )
    if causal:
        raise InvalidArgumentError("causal is True, but must be False with indices")
    if not is_fp8_kvcache:
        raise InvalidArgumentError("is_fp8_kvcache is False, but must be True with indices")
    if num_splits is not None:
        raise InvalidArgumentError("num_splits must be None, as get_mla_metadata gives it")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise InvalidArgumentError("extra_k_cache and extra_indices_in_kvcache must be given together")
    if extra_k_cache is None and extra_topk_length is not None:
        raise InvalidArgumentError("extra_topk_length is given, but extra_k_cache is not")
    _require_shape("q", q, ("B", "S", "H", "D"))
    _require_v4_heads(q, "head_dim_v", head_dim_v)
    batch, queries, heads, _ = q.shape

    def keys_of(names: tuple[str, str, str], cache: Tensor, listed: Tensor, lengths: Tensor | None) -> Keys:
        _require_shape(names[0], cache, ("pages", "P", 1, 584))
        _require_shape(names[1], listed, (batch, queries, "width"))
        if lengths is not None:
            _require_shape(names[2], lengths, (batch,))
            lengths = lengths if queries == 1 else lengths.repeat_interleave(queries)
        return Keys(cache, listed.flatten(0, 1), lengths)

    keys = [keys_of(("k_cache", "indices", "topk_length"), k_cache, indices, topk_length)]
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        names = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
        keys.append(keys_of(names, extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    rows = None
    if out is not None:
        _require_shape("out", out, tuple(q.shape))
        if min(batch, queries) > 1 and out.stride(0) != queries * out.stride(1):
            raise InvalidArgumentError(f"out has strides {out.stride()}, but its rows must be evenly spaced")
        rows = out.flatten(0, 1)
    scale = _HEAD**-0.5 if softmax_scale is None else softmax_scale
    rows, lse, _ = sparse_attention_with_statistics(q.flatten(0, 1), keys, scale, attn_sink, out=rows)
    return rows.view(q.shape) if out is None else out, lse.view(batch, queries, heads).transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = _HEAD,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Prefills q [T, H, 512] from bfloat16 kv [N, 1, 512], by indices [T, 1, width] and lengths [T].

    Returns the output, which is like q, then max_logits and lse [T, H].
    """
    _require_shape("q", q, ("T", "H", "D"))
    _require_v4_heads(q, "d_v", d_v)
    _require_shape("kv", kv, ("N", 1, _HEAD))
    _require_shape("indices", indices, (q.shape[0], 1, "width"))
    keys = [Keys(kv, indices[:, 0], topk_length)]
    out, lse, max_logits = sparse_attention_with_statistics(q, keys, sm_scale, attn_sink, out=out)
    return out, max_logits, lse


def _require_shape(name: str, tensor: Tensor, shape: tuple[int | str, ...]) -> None:
    """A name in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"{name} is of type {type(tensor).__name__}, but must be a tensor")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and size != wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise InvalidArgumentError(f"{name} has shape {list(tensor.shape)}, but must have [{wanted}]")


def _require_v4_heads(q: Tensor, name: str, value_size: int) -> None:
    if q.shape[-1] != _HEAD or value_size != _HEAD:
        raise UnsupportedError(
            f"q's heads have {q.shape[-1]} values and {name} is {value_size}, but only DeepSeek-V4's "
            f"attention is supported, in which both are {_HEAD}"
        )
