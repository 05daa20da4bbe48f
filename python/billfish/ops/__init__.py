"""The library's operations on torch tensors, a file for each. The library checks their arguments."""

from ._widened_experts import Lora as Lora
from .attention import Keys as Keys
from .attention import sparse_attention as sparse_attention
from .attention import sparse_attention_with_statistics as sparse_attention_with_statistics
from .gemm import gemm as gemm
from .gemm import set_pdl as set_pdl
from .hyper import hyper_connect as hyper_connect
from .hyper import hyper_merge as hyper_merge
from .indexer import indexer_logits as indexer_logits
from .indexer import paged_indexer_logits as paged_indexer_logits
from .kv_cache import Compressor as Compressor
from .kv_cache import compress as compress
from .kv_cache import rotate_queries as rotate_queries
from .kv_cache import store_keys as store_keys
from .layers import experts as experts
from .layers import linear as linear
from .lora import lora_experts as lora_experts
from .prenorm import prenorm_gemm as prenorm_gemm
from .quantize import convert_scales as convert_scales
from .quantize import quantize as quantize
from .quantize import requantize as requantize
from .quantize import requantize_in_place as requantize_in_place
from .router import route as route
from .topk import topk as topk
from .widening import dequantize as dequantize
