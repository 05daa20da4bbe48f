"""torch's grouped GEMM, on weights widened to bf16 beforehand."""

import torch

from ..job import Job
from ..weights import Projection, Weights
from . import rowwise
from .interface import Run
from .sorting import sort_slots


def _widen(projection: Projection) -> torch.Tensor:
    experts = len(projection.values)
    wide = projection.values.new_empty((experts, projection.features, projection.k), dtype=torch.bfloat16)
    for expert in range(experts):
        wide[expert] = projection.decode(expert)
    return wide.transpose(1, 2)


class Subject:
    def __init__(self, job: Job, weights: Weights) -> None:
        self.version = str(torch.__version__)
        self._shape = job.shape
        self._gate_up, self._gate_up_bias = _widen(weights.gate_up), weights.gate_up.bias
        self._down, self._down_bias = _widen(weights.down), weights.down.bias

    def variants(self, tokens: int) -> dict[str, Run]:
        return {"default": self._run}

    def _run(self, inputs: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        order = sort_slots(ids, self._shape.experts)
        ends = order.offsets[1:]
        gate_up = torch.nn.functional.grouped_mm(
            rowwise.scatter(inputs, order.rows), self._gate_up, offs=ends
        )
        hidden = rowwise.gate(self._shape, gate_up, order.rows, ids, self._gate_up_bias)
        down = torch.nn.functional.grouped_mm(hidden, self._down, offs=ends)
        return rowwise.weighted_sum(down, shares, order.rows, ids, self._down_bias)
