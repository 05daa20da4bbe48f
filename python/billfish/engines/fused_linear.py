"""A linear layer that joins several of a checkpoint's matrices, such as the queries', keys' and values'."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .packing import Packing
from .schemes import Scheme

# It takes NVFP4's largest weight, 6 * 448, below 1, so that a float16 output does not overflow.
_COMMON_SCALE = 2.0**-12


class PartsWithGlobalScales(Packing):
    """A prepared NVFP4 matrix has one global scale. Here each part has its own, which scales its outputs."""

    def __init__(
        self,
        engine: str,
        layer: Any,
        scheme: Scheme,
        widths: Sequence[int],
        dtype: torch.dtype,
        **settings: Any,
    ) -> None:
        own = scheme.parameters()
        matrix = own._replace(global_scale=_COMMON_SCALE, global_scale_divides=False)
        super().__init__(engine, layer, [matrix], scheme.block, dtype, **settings)
        self._name, self._divides, self._widths = str(own.global_scale), own.global_scale_divides, widths
        self._factors = torch.ones(sum(widths), dtype=torch.float32, device=self.device)
        layer.register_load_state_dict_post_hook(lambda layer, _report: self._spread_scales(layer))

    def pack(self, layer: torch.nn.Module) -> None:
        super().pack(layer)
        self._spread_scales(layer)

    def run_linear(self, layer: torch.nn.Module, input: Tensor, bias: Tensor | None = None) -> Tensor:
        output = super().run_linear(layer, input).mul_(self._factors)
        return output if bias is None else output.add_(bias)

    def _spread_scales(self, layer: torch.nn.Module) -> None:
        """In place, for captured graphs."""
        with torch.inference_mode():
            scales = getattr(layer, self._name).data
            for factors, scale in zip(self._factors.split(list(self._widths)), scales, strict=True):
                factors.copy_((1 / scale if self._divides else scale) / _COMMON_SCALE)


def linear_packing(
    engine: str, layer: Any, scheme: Scheme, widths: Sequence[int], dtype: torch.dtype, **settings: Any
) -> Packing:
    if scheme.global_scale is not None and len(widths) > 1:
        return PartsWithGlobalScales(engine, layer, scheme, widths, dtype, **settings)
    return Packing(engine, layer, [scheme.parameters()], scheme.block, dtype, **settings)
