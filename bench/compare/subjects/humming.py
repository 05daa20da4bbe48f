"""Humming's GEMMs, with its own fused scatter, activation and quantisation. It has no sort and no sum."""

import functools
import importlib.metadata
import math
from typing import Any

import torch
from humming import ops
from humming.forward import may_process_input
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors

from ..job import Job, Shape
from ..weights import Projection, Weights
from . import rowwise
from .humming_plans import Gemm, Plan, compiled_plans
from .interface import Run
from .sorting import Sorted, sort_slots

# Its uint4 without zero points is a code less 8.
DTYPES = {"e2m1": "float4e2m1", "int4": "uint4", "e4m3": "float8e4m3", "float8_e8m0fnu": "float8e8m0"}


def _gating(shape: Shape) -> str:
    """CUDA source, in which `a` is gate and `b` is up."""
    gate, up = "a", "b"
    if math.isfinite(shape.limit):
        gate, up = f"fminf(a, {shape.limit}f)", f"fminf(fmaxf(b, -{shape.limit}f), {shape.limit}f)"
    slope, factor = (1.702, f"({up} + 1.0f)") if shape.gpt_oss else (1.0, up)
    return f"__fdividef({gate}, 1.0f + __expf(-{slope}f * {gate})) * {factor}"


class _Layer:
    def __init__(self, projection: Projection, input_schema: HummingInputSchema) -> None:
        format = projection.format
        tensors = {
            "weight": projection.values.view(torch.int32),
            "weight_scale": projection.scales.view(getattr(torch, format.scales)),
        }
        if projection.bias is not None:
            tensors["bias"] = projection.bias
        self.config, self._tensors = prepare_and_transform_humming_tensors(
            tensors,
            shape_n=projection.features,
            shape_k=projection.k,
            weight_schema=HummingWeightSchema(
                b_dtype=DTYPES[format.codes],
                bs_dtype=DTYPES.get(format.scales, format.scales),
                weight_scale_group_size=format.block_k,
                weight_scale_group_size_n=format.block_rows if format.block_rows > 1 else 0,
            ),
            input_schema=input_schema,
            num_experts=len(projection.values),
            # Its larger tiles must divide the matrix.
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias=projection.bias is not None,
            torch_dtype=torch.bfloat16,
        )
        self._locks = projection.values.new_zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32)

    def process(self, plan: Plan, inputs: torch.Tensor, **options: Any) -> dict[str, torch.Tensor]:
        values, group_scales, token_scales = may_process_input(
            self.config, inputs, m_major_scale=plan.m_major_scales, use_pdl=plan.pdl, **options
        )
        return {"inputs": values, "input_scale": token_scales if group_scales is None else group_scales}

    def multiply(self, gemm: Gemm, **arguments: Any) -> torch.Tensor:
        return ops.humming_gemm(
            layer_config=gemm.layer,
            compute_config=gemm.compute,
            tuning_config=gemm.tuning,
            locks=self._locks,
            **self._tensors,
            **arguments,
        )


def _indices(order: Sorted) -> dict[str, torch.Tensor]:
    return {
        "sorted_ids": order.slots,
        "expert_ids": order.tile_experts,
        "num_tokens_padded": order.offsets[-1:],
    }


class Subject:
    def __init__(self, job: Job, weights: Weights, scales: str | None) -> None:
        """`scales` is "group" or "token" for fp8 activations."""
        self.version = importlib.metadata.version("humming-kernels")
        self._job = job
        input_schema = HummingInputSchema(
            a_dtype="float8e4m3" if scales else "bfloat16",
            input_scale_group_size=job.shape.scale_group if scales == "group" else 0,
        )
        self._gate_up = _Layer(weights.gate_up, input_schema)
        self._down = _Layer(weights.down, input_schema)
        self._activation = {"activation_type": "binary_split", "activation_impl": _gating(job.shape)}

    @functools.cached_property
    def _plans(self) -> dict[int, dict[str, Plan]]:
        row_counts = [tokens * self._job.shape.top_k for tokens in self._job.tokens]
        return compiled_plans((self._gate_up.config, self._down.config), row_counts, self._job.tune)

    def variants(self, tokens: int) -> dict[str, Run]:
        plans = self._plans[tokens * self._job.shape.top_k]
        if not plans:
            raise RuntimeError("Humming refused every configuration")
        return {
            name: functools.partial(self._run_indexed if plan.indexed else self._run_grouped, plan)
            for name, plan in plans.items()
        }

    def _run_indexed(
        self, plan: Plan, inputs: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        shape = self._job.shape
        indices = {
            tile: _indices(sort_slots(ids, shape.experts, tile))
            for tile in {plan.gate_up.tile, plan.down.tile}
        }
        narrowed = self._gate_up.process(plan, inputs)
        gate_up = self._gate_up.multiply(
            plan.gate_up, top_k=shape.top_k, **narrowed, **indices[plan.gate_up.tile]
        )
        hidden = self._down.process(plan, gate_up, **self._activation)
        down = self._down.multiply(plan.down, **hidden, **indices[plan.down.tile])
        return rowwise.weighted_sum(down, shares, None, pdl=plan.pdl)

    def _run_grouped(
        self, plan: Plan, inputs: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        order = sort_slots(ids, self._job.shape.experts)
        copies = self._gate_up.process(plan, inputs, layout="scatter", scatter_idx=order.rows.view_as(ids))
        gate_up = self._gate_up.multiply(plan.gate_up, expert_layout=order.offsets, **copies)
        hidden = self._down.process(plan, gate_up, **self._activation)
        down = self._down.multiply(plan.down, expert_layout=order.offsets, **hidden)
        return rowwise.weighted_sum(down, shares, order.rows, pdl=plan.pdl)
