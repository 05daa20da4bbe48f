"""The operators that run prepared layers. They take any leading dimensions, without reshaping."""

from typing import Any

import torch
from torch import Tensor

from .._binding import bind
from .._spec import Spec, parse, running_handle
from .._tensors import require_integers
from ..errors import UnsupportedError
from ._dispatch import define
from .gradients import experts_backward, linear_backward


def _traced(spec: str) -> Spec:
    layer = parse(spec)
    if layer.weights_in_place and torch.compiler.is_exporting():
        raise UnsupportedError(
            "torch.export cannot take a layer with weights_in_place: its storage points into this process"
        )
    return layer


def _linear_settings(storage: Tensor, input: Tensor, spec: str) -> tuple[object, ...]:
    return running_handle(spec, storage.device, input.dtype, 1).arguments()


_run_linear = bind("linear", None, _linear_settings)


def _linear(input: Tensor, storage: Tensor, spec: str) -> Tensor:
    return _run_linear((storage, input), (spec,))[0]


def _fake_linear(input: Tensor, _storage: Tensor, spec: str) -> Tensor:
    return input.new_empty(*input.shape[:-1], _traced(spec).width)


def _output_dtype(input: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or torch.bfloat16 if input.dtype == torch.float8_e4m3fn else input.dtype


def _experts_settings(storage: Tensor, input: Tensor, ids: Tensor | None, *others: Any) -> tuple[object, ...]:
    spec, given_dtype, *routing = others[4:]
    dtype, top_k = _output_dtype(input, given_dtype), ids.shape[-1] if ids is not None and ids.dim() else 1
    handle = running_handle(spec, storage.device, dtype, top_k)
    return *handle.arguments(), dtype, *routing


_run_experts = bind("experts", None, _experts_settings)


def _experts(
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    storage: Tensor,
    spec: str,
    expert_map: Tensor | None,
    expert_offset: int,
    input_scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    skip_padding: bool = False,
    expected_slots: int = 0,
    zero_padding: bool = True,
) -> Tensor:
    if expert_map is not None and expert_map.dtype != torch.int32:
        require_integers("expert_map", expert_map)
        if expert_map.dtype == torch.int64:
            expert_map = expert_map.clamp(-1, 2**31 - 1)
        expert_map = expert_map.int()
    output = None
    if skip_padding:
        output = (input.new_zeros if zero_padding else input.new_empty)(
            input.shape, dtype=_output_dtype(input, dtype)
        )
    allocated = _run_experts(
        (storage, input, topk_ids, topk_weights, expert_map, input_scales, output),
        (spec, dtype, expert_offset, expected_slots, skip_padding),
    )
    return allocated[0] if output is None else output


def _fake_experts(
    input: Tensor,
    _ids: Tensor,
    _weights: Tensor,
    _storage: Tensor,
    spec: str,
    _expert_map: Tensor | None,
    _expert_offset: int,
    _scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    *_padding: object,
) -> Tensor:
    _traced(spec)
    return input.new_empty(input.shape, dtype=_output_dtype(input, dtype))


def _linear_gradient(gradient: Tensor, _input: Tensor, storage: Tensor, spec: str) -> dict[int, Tensor]:
    return {0: linear_backward(gradient, storage, spec)}


def _experts_gradients(gradient: Tensor, input: Tensor, *others: Any) -> dict[int, Tensor]:
    if input.dtype == torch.float8_e4m3fn:
        return {}
    of_input, of_weights = experts_backward(gradient, input, *others[:6])
    return {0: of_input, 2: of_weights}


linear = define(_linear, _fake_linear, backward=_linear_gradient)
experts = define(_experts, _fake_experts, backward=_experts_gradients)
