"""Lifts LMDeploy's and SGLang's own conditions on DeepGEMM. Each function gets the module that has them."""

import os
import sys
from typing import Any

import torch
from torch import Tensor

from . import announce_once


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def in_lmdeploy(linear: Any) -> None:
    """It asks nothing of CUDA yet, since a worker has still to choose its device."""
    stock = linear.quant_fp8_tma

    def quantize(rows: Tensor, group: int, **options: Any) -> tuple[Tensor, Tensor]:
        if _capability() >= (8, 9):
            return stock(rows, group, **options)  # type: ignore[no-any-return]
        from ..deep_gemm.utils import per_token_cast_to_fp8  # Triton has no e4m3 on these cards

        return per_token_cast_to_fp8(rows, options.get("scale_fmt") == "ue8m0", group)

    linear.quant_fp8_tma = quantize
    linear._has_deep_gemm = lambda: _capability() >= (8, 0)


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
    # There is nothing to compile for 16,384 batch sizes, and bf16_gemm_nn is not provided.
    for name in ("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM"):
        os.environ.setdefault(name, "0")
    announce_once("SGLang uses deep_gemm on this card too")
