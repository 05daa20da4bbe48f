"""The library's operations on torch tensors, a file for each. The library checks their arguments."""

from .gemm import gemm as gemm
from .gemm import set_pdl as set_pdl
from .indexer import indexer_logits as indexer_logits
from .indexer import paged_indexer_logits as paged_indexer_logits
from .layers import experts as experts
from .layers import linear as linear
from .prenorm import prenorm_gemm as prenorm_gemm
from .quantize import convert_scales as convert_scales
from .quantize import quantize as quantize
from .quantize import requantize as requantize
from .router import route as route
from .topk import topk as topk
from .hyper import *  # noqa: F403
from .kv_cache import *  # noqa: F403
from .attention import *  # noqa: F403
