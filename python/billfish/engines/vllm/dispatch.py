"""Experts between vLLM's dispatch and combine, which data-parallel ranks need. Tokens travel unquantised."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from .. import Obstacle
from ..packing import Packing

_BACKENDS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")


def is_needed(layer: Any) -> bool:
    parallel = layer.moe_config.moe_parallel_config
    return bool(parallel.use_all2all_kernels or parallel.dp_size > 1)


def obstacles(layer: Any) -> list[Obstacle]:
    parallel = layer.moe_config.moe_parallel_config
    is_used = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    return [
        (is_used and parallel.all2all_backend not in _BACKENDS, f"{parallel.all2all_backend} dispatch"),
        (is_needed(layer) and layer.apply_router_weight_on_input, "routing weights on dispatched inputs"),
    ]


def _yes(*_arguments: object) -> bool:
    return True


class RoutedRows(FusedMoEExpertsModular):
    """Takes tokens with their global ids, and gives each one's weighted sum over this rank's experts."""

    layer: Any
    packing: Packing

    # vLLM asks these only of the kernels that it chooses among.
    _supports_activation = _supports_current_device = _supports_no_act_and_mul = staticmethod(_yes)
    _supports_parallel_config = _supports_quant_scheme = staticmethod(_yes)

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, _width: int, hidden: int, *_others: object) -> Any:
        return (0,), (0,), (rows, hidden)

    def apply(self, output: Tensor, hidden_states: Tensor, **call: Any) -> None:
        routing = call["topk_ids"], call["topk_weights"], call["expert_map"]
        output.copy_(self.packing.run_experts(self.layer, hidden_states, *routing))


class BatchedRows(RoutedRows):
    """Takes [experts, rows, hidden], where an expert's first rows are real. vLLM weights the results."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows: int, _width: int, hidden: int, *_others: object) -> Any:
        return (0,), (0,), (self.moe_config.num_local_experts, rows, hidden)

    def apply(self, output: Tensor, hidden_states: Tensor, **call: Any) -> None:
        counts, device = call["expert_tokens_meta"].expert_num_tokens[: len(output)], hidden_states.device
        experts, rows = (torch.arange(size, dtype=torch.int32, device=device) for size in output.shape[:2])
        ids = torch.where(rows < counts[:, None], experts[:, None], -1)[..., None]
        # On average, a rank receives as many rows as it sends.
        output.copy_(self.packing.run_rows(self.layer, hidden_states, ids, call["topk_ids"].numel()))


def kernel_for(layer: Any, packing: Packing) -> Any:
    experts = BatchedRows if layer.moe_config.activation_format.is_batched else RoutedRows
    kernel = make_moe_kernel(
        FUSED_MOE_UNQUANTIZED_CONFIG, layer.moe_config, experts, layer._expert_routing_tables()
    )
    kernel.fused_experts.layer, kernel.fused_experts.packing = layer, packing
    return kernel


def run(kernel: Any, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, **shared_experts: Any) -> Any:
    stack = x.new_empty(layer.local_num_experts, 0, 0)  # vLLM counts the rank's experts by their weights
    return kernel.apply(
        x, stack, stack, weights, ids, layer.activation, layer.global_num_experts, layer.expert_map, False,
        **shared_experts,
    )  # fmt: skip
