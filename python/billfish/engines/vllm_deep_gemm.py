"""Lifts vLLM's own conditions on DeepGEMM, which Billfish's version of it does not have."""

import os

from vllm.platforms import current_platform
from vllm.utils import deep_gemm


def enable() -> None:
    if not current_platform.is_cuda():
        return
    type(current_platform).support_deep_gemm = classmethod(lambda cls: cls.has_device_capability(80))
    # Billfish compiles nothing at run time, and vLLM accepts a compiler whose version it cannot read.
    deep_gemm._deep_gemm_nvcc_path = lambda: os.devnull

    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmFP4Experts

    # It asks for Blackwell. Its Triton kernels around the GEMMs still need e4m3.
    DeepGemmFP4Experts._supports_current_device = staticmethod(
        lambda: deep_gemm.is_deep_gemm_supported() and current_platform.has_device_capability(89)
    )
