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
