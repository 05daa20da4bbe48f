"""The experts call in float64, and how far from it an output may be."""

from collections.abc import Callable

import torch

from .job import Shape
from .weights import Projection, Weights

EXACT_TOLERANCE = 1e-2  # of each row's norm
FP8_ALLOWANCE = 1.15  # times the error of DeepSeek-V4's own arithmetic, over all rows
FP8_GROUP = 128
E4M3_MAX = 448


def _round_to_bf16(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().double()


def _round_to_fp8(row: torch.Tensor) -> torch.Tensor:
    groups = torch.nn.functional.pad(row, (0, -len(row) % FP8_GROUP)).view(-1, FP8_GROUP)
    largest = groups.abs().amax(1, keepdim=True).clamp(min=1e-4)
    scales = (largest / E4M3_MAX).log2().ceil().exp2()
    rounded = (groups / scales).float().to(torch.float8_e4m3fn).float().double()
    return (rounded * scales).flatten()[: len(row)]


def _gated(shape: Shape, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2)
    gate = gate.clamp(max=shape.limit)
    up = up.clamp(-shape.limit, shape.limit)
    return gate * (1.702 * gate).sigmoid() * (up + 1) if shape.gpt_oss else gate * gate.sigmoid() * up


def _linear(projection: Projection, expert: int) -> Callable[[torch.Tensor, float], torch.Tensor]:
    matrix = projection.decode(expert).double()
    bias = 0 if projection.bias is None else projection.bias[expert].double()
    return lambda row, bias_weight: matrix @ row + bias_weight * bias


class Oracle:
    def __init__(
        self, shape: Shape, weights: Weights, rows: torch.Tensor, choices: list[list[tuple[int, float]]]
    ) -> None:
        """`choices` has each row's experts and routing weights."""
        rows = rows.double()
        self._exact = torch.zeros_like(rows)
        published = torch.zeros_like(rows)
        for token, row in enumerate(rows):
            for expert, weight in choices[token]:
                gate_up = _linear(weights.gate_up, expert)
                down = _linear(weights.down, expert)
                self._exact[token] += weight * down(_gated(shape, gate_up(row, 1)), 1)
                hidden = weight * _gated(shape, _round_to_bf16(gate_up(_round_to_fp8(row), 1)))
                published[token] += _round_to_bf16(down(_round_to_fp8(_round_to_bf16(hidden)), weight))
        self._published = _round_to_bf16(published)

    def error(self, rows: torch.Tensor, activations: str) -> float:
        difference = rows.double() - self._exact
        if activations == "exact":
            return float((difference.norm(dim=1) / self._exact.norm(dim=1)).max())
        return float(difference.norm() / self._exact.norm())

    def tolerance(self, activations: str) -> float:
        return (
            EXACT_TOLERANCE if activations == "exact" else FP8_ALLOWANCE * self.error(self._published, "fp8")
        )
