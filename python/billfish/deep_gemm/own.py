"""Billfish's own kernels under DeepGEMM's names, which are never handed to an installed DeepGEMM."""

from .gemms import (
    bf16_gemm_nt,
    fp8_einsum,
    fp8_fp4_gemm_nt,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_fp8_fp4_gemm_nt_contiguous,
    m_grouped_fp8_fp4_gemm_nt_masked,
)
from .indexer import fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits, get_paged_mqa_logits_metadata
from .prenorm import tf32_hc_prenorm_gemm
from .settings import get_num_sms

__all__ = [
    "bf16_gemm_nt", "fp8_einsum", "fp8_fp4_gemm_nt", "fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits",
    "get_num_sms", "get_paged_mqa_logits_metadata", "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked", "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked", "tf32_hc_prenorm_gemm",
]  # fmt: skip
