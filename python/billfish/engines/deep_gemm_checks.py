"""Lifts LMDeploy's and SGLang's own conditions on DeepGEMM. Each function gets the module that has them."""

import os
import sys
from typing import Any

from torch import Tensor

from .._patching import around
from . import announce_once, policy


def in_lmdeploy(linear: Any) -> None:
    """It asks nothing of CUDA yet, since a worker has still to choose its device."""

    @around(linear, "quant_fp8_tma")
    def quantize(stock: Any, rows: Tensor, group: int, **options: Any) -> Any:
        if policy.capability() >= 89:
            return stock(rows, group, **options)
        from ..deep_gemm.utils import per_token_cast_to_fp8  # Triton has no e4m3 on these cards

        return per_token_cast_to_fp8(rows, options.get("scale_fmt") == "ue8m0", group)

    def has_deep_gemm() -> bool:
        if policy.capability() == 89:  # its own Triton kernel runs there
            return bool(linear.blocked_fp8_gemm_backend == "deepgemm")
        return policy.capability() >= 80

    linear._has_deep_gemm = has_deep_gemm


def in_sglang(configurer: Any) -> None:
    if configurer.ENABLE_JIT_DEEPGEMM:
        return
    configurer._DEEPGEMM_MIN_SM["cuda"] = 80
    if not configurer._compute_enable_deep_gemm():
        return
    if hasattr(sys.modules.get(configurer.__package__), "ENABLE_JIT_DEEPGEMM"):  # others have copied it
        announce_once("SGLang has already turned DeepGEMM off; set BILLFISH_DEEP_GEMM=1 before it starts")
        return
    configurer.ENABLE_JIT_DEEPGEMM = True
    # On these cards its deterministic mode keeps the Triton GEMM that it would use alone.
    os.environ.setdefault("SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM", "0")
    announce_once("SGLang uses deep_gemm on this card too")


def in_sglangs_warm_up(compile_utils: Any) -> None:
    """It runs each shape at 16,384 batch sizes for DeepGEMM to compile, which Billfish does not need."""

    @around(compile_utils, "_maybe_compile_deep_gemm_one_type_all")
    def warm_up(stock: Any, *arguments: Any) -> None:
        from ..deep_gemm import native

        if native.any_works():
            stock(*arguments)


def in_sglangs_linear(fp8_utils: Any) -> None:
    """It prefers any DeepGEMM to its Triton kernel, which runs on SM89. Below that it takes Marlin."""

    @around(fp8_utils, "_dispatch_auto_backend")
    def choose(stock: Any, *arguments: Any, **options: Any) -> Any:
        if policy.capability() == 89:
            return fp8_utils.triton_w8a8_block_fp8_linear
        return stock(*arguments, **options)
