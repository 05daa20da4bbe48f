"""Weights as plain floats: the operator for published ones, and scratch for a layer's prepared ones."""

import torch
from torch import Tensor

from .._binding import bind
from .._formats import FORMATS, Encoding
from .._spec import running_handle
from ._dispatch import define

_run_published = bind("dequantize", probe="dequantize")
_run_prepared = bind("dequantize_layer", None)

COLUMNS_MULTIPLE = 128  # of a range of a prepared projection's columns


def _dequantize(
    values: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    format: str,
    block_rows: int,
    block_k: int,
    global_scale_divides: bool,
    dtype: torch.dtype,
) -> Tensor:
    if scales is not None and scales.dtype == torch.uint8:  # engines keep e8m0 as plain bytes
        scales = scales.view(torch.float8_e8m0fnu)
    settings = *Encoding(format, block_rows, block_k).arguments(), global_scale_divides, dtype
    return _run_published((values, scales, global_scale), settings)[0]


def _fake_dequantize(
    values: Tensor, _scales: object, _global_scale: object, format: str, *settings: torch.dtype
) -> Tensor:
    k = values.shape[-1] * values.element_size() * 8 // FORMATS[format].bits
    return values.new_empty(*values.shape[:-1], k, dtype=settings[-1])


dequantize = define(_dequantize, _fake_dequantize)


def _multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether torch has 16-bit instructions for this CPU. Without them, float32 is many times as fast."""
    return dtype == torch.bfloat16 and bool(torch.cpu._is_avx512_bf16_supported())


class Widener:
    """Widens a layer's projections into one buffer, so each result lasts until the next is asked for."""

    def __init__(self, storage: Tensor, spec: str, activations: torch.dtype) -> None:
        self._storage, self._handle = storage, running_handle(spec, storage.device, activations, 1)
        self.spec, self.device = self._handle.spec, storage.device
        self.dtype = activations if storage.is_cuda or _multiplies_natively(activations) else torch.float32
        self._buffer = storage.new_empty(0, dtype=self.dtype)

    def shape(self, unit: int, projection: int) -> tuple[int, int, bool]:
        """The rows and columns of a unit's projection, and whether it has a bias. 1 is an expert's down."""
        matrices = self.spec.matrices(unit)
        own = matrices[-1:] if projection else matrices[:-1] or matrices
        _, features, k, has_bias = own[0]
        return features * len(own), k, has_bias

    def widen(
        self, unit: int, projection: int = 0, experts: Tensor | None = None, columns: range | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Weights of [count, rows, columns], with a gate's rows before its up's, and any float32 biases.

        `experts` lists routed experts, for which `unit` is 0.
        """
        rows, k, has_bias = self.shape(unit, projection)
        count, columns = 1 if experts is None else len(experts), columns or range(k)
        size = count * rows * len(columns)
        if size > len(self._buffer):
            self._buffer = self._buffer.new_empty(0)  # freed first
            self._buffer = self._buffer.new_empty(size)
        weights = self._buffer[:size].view(count, rows, len(columns))
        bias = weights.new_empty(count, rows, dtype=torch.float32) if has_bias else None
        _run_prepared(
            (self._storage, experts, weights, bias),
            (self._handle.address, self._handle.storage_bytes, unit, projection, columns.start),
        )
        return weights, bias
