"""DeepSeek-V4's attention between its projections, for any engine.

The engine owns the weights and the caches. It makes one `Step` for each forward pass, and calls `attend` in
each layer.
"""

from .architecture import BLOCK, Architecture
from .attention import CompressorWeights, LayerWeights, Projected, attend
from .caches import CacheShape, LayerCaches, cache_shapes
from .step import Step

__all__ = [
    "BLOCK",
    "Architecture",
    "CacheShape",
    "CompressorWeights",
    "LayerCaches",
    "LayerWeights",
    "Projected",
    "Step",
    "attend",
    "cache_shapes",
]
