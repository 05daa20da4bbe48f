"""The caches of one layer. docs/kv-cache.md has the layouts of their pages."""

from typing import NamedTuple

import torch
from torch import Tensor

from .architecture import BLOCK, HEAD, INDEX_HEAD, INDEXED_RATIO, Architecture

ENTRY_BYTES, INDEX_ENTRY_BYTES = 584, 132


class LayerCaches(NamedTuple):
    """None of them needs to be initialised."""

    window: Tensor
    entries: Tensor | None = None
    state: Tensor | None = None
    index_keys: Tensor | None = None
    index_state: Tensor | None = None


class CacheShape(NamedTuple):
    shape: tuple[int, ...]  # without the first dimension, which counts blocks or state slots
    dtype: torch.dtype
    paged: bool  # whether a block has one, and not a state slot


def cache_shapes(architecture: Architecture, ratio: int) -> dict[str, CacheShape]:
    """Each field of LayerCaches that a layer of this ratio has."""
    shapes = {"window": CacheShape((architecture.ring, ENTRY_BYTES), torch.uint8, False)}
    if ratio == 0:
        return shapes
    overlap = 2 if ratio == INDEXED_RATIO else 1  # an entry also pools the group before its own
    rows = 2 * overlap * ratio
    shapes["entries"] = CacheShape((BLOCK // ratio, ENTRY_BYTES), torch.uint8, True)
    shapes["state"] = CacheShape((rows, overlap * HEAD), torch.float32, False)
    if ratio == INDEXED_RATIO:
        shapes["index_keys"] = CacheShape((BLOCK // ratio, INDEX_ENTRY_BYTES), torch.uint8, True)
        shapes["index_state"] = CacheShape((rows, overlap * INDEX_HEAD), torch.float32, False)
    return shapes
