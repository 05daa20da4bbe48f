"""LMDeploy's Triton MXFP4 experts, called as its DeepSeek-V4 model calls them."""

import functools
import importlib.metadata

import torch
from lmdeploy.pytorch.kernels.cuda.blocked_gemm_fp8 import quant_fp8
from lmdeploy.pytorch.kernels.cuda.moe.v4_fp4 import fused_moe_v4_fp4

from ..job import Job
from ..weights import Weights
from . import rowwise
from .interface import Run


class Subject:
    def __init__(self, job: Job, weights: Weights) -> None:
        self.version = importlib.metadata.version("lmdeploy")
        self._shape = job.shape
        self._weights = weights

    def variants(self, tokens: int) -> dict[str, Run]:
        return {"default": self._run}

    def _run(self, inputs: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        shape, gate_up, down = self._shape, self._weights.gate_up, self._weights.down
        return fused_moe_v4_fp4(
            *quant_fp8(inputs, shape.scale_group, scale_fmt="ue8m0"),
            w1=gate_up.values,
            w1_scale=gate_up.scales.view(torch.float8_e8m0fnu),
            w1_bias=gate_up.bias,
            w2=down.values,
            w2_scale=down.scales.view(torch.float8_e8m0fnu),
            w2_bias=down.bias,
            topk_weights=shares,
            topk_ids=ids,
            topk=shape.top_k,
            out_dtype=inputs.dtype,
            swiglu_limit=shape.limit,
            # Its fused activation has only DeepSeek's gating.
            act_func=functools.partial(rowwise.gate, shape) if shape.gpt_oss else None,
        )
