"""Lets vLLM call Billfish's deep_gemm where it has no kernel of its own, or is told to use DeepGEMM."""

import functools
import os
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils import deep_gemm

from ..._patching import around
from ...deep_gemm import native


def enable() -> None:
    if not current_platform.is_cuda():
        return
    alone = _uses_deep_gemm_alone()
    _lift_checks()
    if not (alone and current_platform.has_device_capability(100)):
        _keep_f32_scales()
        _rank_fp4_experts_last()
    if not alone:
        _rank_fp8_kernels_last()
    if not current_platform.has_device_capability(89):
        _avoid_tritons_e4m3()


@functools.cache
def _uses_deep_gemm_alone() -> bool:
    """vLLM's own answer, from before its checks were lifted. Billfish's name would pass for a DeepGEMM."""
    if native.installed() is None or not current_platform.support_deep_gemm():
        return False
    nvcc = deep_gemm._deep_gemm_nvcc_path()
    return nvcc is not None and (deep_gemm._nvcc_version(nvcc) or (12, 9)) >= (12, 9)


def _lift_checks() -> None:
    type(current_platform).support_deep_gemm = classmethod(lambda cls: cls.has_device_capability(80))
    # Billfish compiles nothing at run time, and vLLM accepts a compiler whose version it cannot read.
    deep_gemm._deep_gemm_nvcc_path = lambda: os.devnull

    from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe, deep_gemm_moe

    # Their Triton kernels around the GEMMs need e4m3. The one for MXFP4 asks for Blackwell.
    for experts in (
        deep_gemm_moe.DeepGemmFP4Experts,
        deep_gemm_moe.DeepGemmExperts,
        batched_deep_gemm_moe.BatchedDeepGemmExperts,
    ):
        experts._supports_current_device = staticmethod(
            lambda: deep_gemm.is_deep_gemm_supported() and current_platform.has_device_capability(89)
        )


def _keep_f32_scales() -> None:
    """Else vLLM rounds block-FP8 weights again, to powers of two, which only Blackwell's DeepGEMM needs.

    The variable stays unset, so that vLLM still sets it for a checkpoint whose scales are UE8M0.
    """
    name = "VLLM_USE_DEEP_GEMM_E8M0"
    envs.environment_variables[name] = lambda: bool(int(os.getenv(name, "0")))


def _deep_gemm_last(ranking: Any, *arguments: Any) -> list[Any]:
    return sorted(ranking(*arguments), key=lambda each: "DEEPGEMM" in each.name)


def _rank_fp4_experts_last() -> None:
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    around(mxfp4, "_get_priority_backends")(_deep_gemm_last)
    around(mxfp4, "_get_priority_backends_for_gpt_oss")(_deep_gemm_last)


def _rank_fp8_kernels_last() -> None:
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle import fp8
    from vllm.model_executor.layers.quantization import fp8 as methods

    around(fp8, "_get_priority_backends")(_deep_gemm_last)
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA].sort(key=lambda each: "DeepGemm" in each.__name__)

    @around(methods.Fp8LinearMethod, "create_weights")
    def create_weights(stock: Any, method: Any, layer: Any, *arguments: Any, **settings: Any) -> None:
        stock(method, layer, *arguments, **settings)
        # DeepSeek-V4 gives this weight to fp8_einsum, and only DeepGEMM's kernel lays it out for that.
        if method.block_quant and getattr(layer, "prefix", "").endswith(".wo_a"):
            method.fp8_linear = linear.init_fp8_linear_kernel(
                method.activation_quant_key, method.weight_quant_key, method.input_dtype, method.out_dtype,
                layer.weight.shape, force_kernel=linear.DeepGemmFp8BlockLinearKernel,
            )  # fmt: skip
            method.use_marlin = isinstance(method.fp8_linear, linear.MarlinFp8LinearKernel)


def _avoid_tritons_e4m3() -> None:
    """vLLM quantises contiguous rows in CUDA, and others, such as latent attention's slices, in Triton."""
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    @around(fp8_utils, "per_token_group_quant_fp8")
    def quantize(stock: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
        return stock(x.contiguous(), *arguments, **options)
