"""Creates a layer's parameters in the checkpoint's layout, where SGLang's methods would pad or transpose."""

import math
from typing import Any

import torch
from sglang.srt.layers import parameter
from sglang.srt.layers.quantization.fp8 import _refined_block_scale_loader
from sglang.srt.layers.utils.common import set_weight_attrs
from torch import Tensor

from ..._formats import VALUES_PER_ENTRY, WHOLE_ROW
from ...errors import UnsupportedError
from ..schemes import Scheme

Dtypes = tuple[torch.dtype, torch.dtype]


def _zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.zeros(*shape[:-1], shape[-1] * dtype.itemsize, dtype=torch.uint8).view(dtype)


def _matrices(scheme: Scheme, dtypes: Dtypes, *shape: int) -> tuple[Tensor, Tensor]:
    *leading, features, k = shape
    return (
        _zeros(dtypes[0], *leading, features, k // VALUES_PER_ENTRY[dtypes[0]]),
        _zeros(dtypes[1], *leading, *scheme.encoding.scales_shape(features, k)),
    )


def add_experts(
    layer: Any,
    scheme: Scheme,
    dtypes: Dtypes,
    shape: tuple[int, int, int],
    with_bias: bool,
    **attributes: Any,
) -> Scheme:
    """`shape` is the experts, the hidden size and the rank's width. Returns the scheme of the rank's part."""
    (experts, hidden, width), parts = shape, 2 if layer.moe_runner_config.is_gated else 1
    of_scales: dict[str, Any] = {"quant_method": "channel" if scheme.block[1] == WHOLE_ROW else "block"}
    if scheme.format == "fp8_block" and (side := math.gcd(width, *scheme.block)) < min(scheme.block):
        # A rank's part starts inside a block, so it gets smaller ones, with repeated scales.
        repeats = scheme.block[0] // side, scheme.block[1] // side
        of_scales["weight_loader"] = _refined_block_scale_loader(attributes["weight_loader"], repeats=repeats)
        scheme = scheme._replace(block=(side, side))

    def add(name: str, data: Tensor, **more: Any) -> None:
        layer.register_parameter(name, torch.nn.Parameter(data, requires_grad=False))
        set_weight_attrs(getattr(layer, name), attributes | more)

    for prefix, features, k, each in (("w13_", parts * width, hidden, (parts,)), ("w2_", hidden, width, ())):
        values, scales = _matrices(scheme, dtypes, experts, features, k)
        add(prefix + scheme.values, values)
        add(prefix + scheme.scales, scales, **of_scales)
        if with_bias:
            add(f"{prefix}weight_bias", _zeros(torch.bfloat16, experts, features))
        for name in filter(None, (scheme.global_scale, *scheme.unused)):
            sizes = (2,) if name == "weight_shape" else each
            add(prefix + name, torch.ones(experts, *sizes, dtype=torch.float32), quant_method="tensor")
    return scheme


def add_linear(layer: Any, scheme: Scheme, dtypes: Dtypes, widths: list[int], k: int, loader: Any) -> None:
    rows = scheme.block[0]
    is_cut = sum(widths) != layer.output_size
    if any(width % rows for width in widths[: None if is_cut else -1]) or (
        k != layer.input_size and k % scheme.group
    ):
        raise UnsupportedError(
            f"a part of {widths} x {k} of a linear layer cuts its blocks of {rows} x {scheme.group}"
        )
    values, scales = _matrices(scheme, dtypes, sum(widths), k)
    by_rows = {"output_dim": 0, "weight_loader": loader}
    weight = parameter.ModelWeightParameter(data=values, input_dim=1, **by_rows)
    layer.register_parameter(scheme.values, weight)
    if scheme.block[1] == WHOLE_ROW:
        layer.register_parameter(scheme.scales, parameter.ChannelQuantScaleParameter(data=scales, **by_rows))
    else:
        kind = parameter.BlockQuantScaleParameter if rows > 1 else parameter.GroupQuantScaleParameter
        layer.register_parameter(scheme.scales, kind(data=scales, input_dim=1, **by_rows))
    for name in filter(None, (scheme.global_scale, *scheme.unused)):
        if name == "weight_shape":
            own = parameter.BasevLLMParameter(data=torch.zeros(2, dtype=torch.int64), weight_loader=loader)
        else:
            ones = torch.ones(len(widths), dtype=torch.float32)
            own = parameter.PerTensorScaleParameter(data=ones, weight_loader=loader)
        layer.register_parameter(name, own)
