"""The operators that run layers, as torch.ops.billfish. Those that quantise are in quantizing.py."""

from collections.abc import Callable
from ctypes import c_int64

import torch
from torch import Tensor

from . import _abi
from ._library import call, size_from
from ._spec import Handle, parse, running_handle
from ._tensors import (
    address,
    aligned_bytes,
    device_struct,
    dtype_code,
    number_of,
    pointer,
    readable_rows,
    require_device,
    require_shape,
    row_stride,
    stream_of,
)
from .errors import InvalidArgumentError

_operators = torch.library.Library("billfish", "DEF")


def define(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> None:
    """torch.library.custom_op would add several times the overhead to each call."""
    name = schema.partition("(")[0]
    _operators.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _operators.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"billfish::{name}", fake, lib=_operators)


def _call_struct(
    rows: Tensor, workspace: Tensor, output: Tensor | None = None, storage: Tensor | None = None
) -> _abi.Call:
    return _abi.Call(
        tokens=rows.shape[0],
        input=address(rows),
        input_stride=row_stride(rows),
        output=address(output),
        storage=address(storage),
        workspace=address(workspace),
        workspace_bytes=workspace.numel(),
        stream=stream_of(rows.device),
    )


def _run(
    name: str,
    handle: Handle,
    rows: Tensor,
    scales: Tensor | None,
    storage: Tensor,
    output: Tensor,
    *more: object,
) -> Tensor:
    require_device(storage.device, input=rows)
    if not storage.is_contiguous() or storage.nbytes < handle.storage_bytes:
        raise InvalidArgumentError(f"storage must be {handle.storage_bytes} contiguous bytes")
    rows = readable_rows(rows)
    workspace = aligned_bytes(handle.workspace_bytes(rows.shape[0]), rows.device)
    struct = _call_struct(rows, workspace, output, storage)
    if scales is not None:
        # To the library, a stride of 0 means dense.
        scales = scales.contiguous() if 0 in scales.stride() else scales
        struct.input_scales = address(scales)
        struct.input_scales_stride, struct.input_scales_group_stride = (4 * each for each in scales.stride())
    call(name, handle.pointer, struct, *more)
    return output


def _linear(rows: Tensor, storage: Tensor, spec: str) -> Tensor:
    require_shape("input", rows, rows.shape[0], parse(spec).hidden)
    handle = running_handle(spec, storage.device, rows.dtype, 1)
    return _run("linear_run", handle, rows, None, storage, rows.new_empty(rows.shape[0], parse(spec).width))


def _no_output(
    rows: Tensor,
    ids: Tensor,
    weights: Tensor,
    storage: Tensor,
    spec: str,
    expert_map: Tensor | None,
    expert_offset: int,
    scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    *_padding: object,
) -> Tensor:
    return rows.new_empty(rows.shape, dtype=rows.dtype if scales is None else dtype or torch.bfloat16)


def _check_scales(rows: Tensor, scales: Tensor | None) -> None:
    if scales is None:
        if rows.dtype == torch.float8_e4m3fn:
            raise InvalidArgumentError("an e4m3 input needs input_scales")
        return
    if (rows.dtype, scales.dtype) != (torch.float8_e4m3fn, torch.float32):
        raise InvalidArgumentError(
            f"the input is {rows.dtype} with {scales.dtype} scales, but must be float8_e4m3fn with float32"
        )
    require_shape("input_scales", scales, rows.shape[0], -(rows.shape[1] // -128))


def _experts(
    rows: Tensor,
    ids: Tensor,
    weights: Tensor,
    storage: Tensor,
    spec: str,
    expert_map: Tensor | None,
    expert_offset: int,
    scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    skip_padding: bool = False,
    expected_slots: int = 0,
) -> Tensor:
    hidden, top_k = parse(spec).hidden, ids.shape[-1]
    require_shape("input", rows, rows.shape[0], hidden)
    require_shape("topk_ids", ids, rows.shape[0], top_k)
    require_shape("topk_weights", weights, rows.shape[0], top_k)
    require_device(
        storage.device, topk_ids=ids, topk_weights=weights, expert_map=expert_map, input_scales=scales
    )
    _check_scales(rows, scales)
    ids, weights = ids.contiguous(), weights.contiguous()
    if expert_map is not None:
        expert_map = expert_map.to(torch.int32).contiguous()
    routing = _abi.Routing(
        ids=address(ids),
        weights=address(weights),
        ids_dtype=dtype_code("topk_ids", ids.dtype),
        weights_dtype=dtype_code("topk_weights", weights.dtype),
        expert_map=address(expert_map),
        expert_map_size=0 if expert_map is None else expert_map.numel(),
        expert_offset=expert_offset,
        expected_slots=min(expected_slots, ids.numel()),
        skip_padding=skip_padding,
    )
    output = _no_output(rows, ids, weights, storage, spec, expert_map, expert_offset, scales, dtype)
    handle = running_handle(spec, storage.device, output.dtype, top_k)
    return _run("experts_run", handle, rows, scales, storage, output, routing)


def _typed(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor | None:
    if tensor is None:
        return None
    require_shape(name, tensor, *shape)
    if tensor.dtype != dtype:
        raise InvalidArgumentError(f"{name} is {tensor.dtype}, but must be {dtype}")
    return tensor.contiguous()


def _no_choice(rows: Tensor, weight: Tensor, top_k: int, *_settings: object) -> tuple[Tensor, Tensor]:
    shape = rows.shape[0], top_k
    return rows.new_empty(shape, dtype=torch.int32), rows.new_empty(shape, dtype=torch.float32)


def _route(
    rows: Tensor,
    weight: Tensor,
    top_k: int,
    score: str,
    groups: int,
    groups_kept: int,
    normalize: bool,
    scale: float,
    logit_bias: Tensor | None,
    selection_bias: Tensor | None,
    hash_table: Tensor | None,
    token_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    experts, hidden = weight.shape
    vocabulary = 0 if hash_table is None else len(hash_table)
    require_shape("input", rows, rows.shape[0], hidden)
    tensors = {
        "weight": _typed("weight", weight, torch.bfloat16, experts, hidden),
        "logit_bias": _typed("logit_bias", logit_bias, torch.float32, experts),
        "selection_bias": _typed("selection_bias", selection_bias, torch.float32, experts),
        "hash_table": _typed("hash_table", hash_table, torch.int32, vocabulary, top_k),
    }
    token_ids = _typed("token_ids", token_ids, torch.int64, rows.shape[0])
    require_device(weight.device, input=rows, token_ids=token_ids, **tensors)
    router = _abi.Router(
        device=device_struct(weight.device),
        dtype=dtype_code("the input", rows.dtype),
        score=number_of("score", score, _abi.SCORES),
        hidden=hidden,
        experts=experts,
        top_k=top_k,
        groups=groups,
        groups_kept=groups_kept,
        normalize=normalize,
        scale=scale,
        vocabulary=vocabulary,
        **{name: address(tensor) for name, tensor in tensors.items()},
    )
    workspace = aligned_bytes(size_from("route_workspace_bytes", router, c_int64(rows.shape[0])), rows.device)
    rows = readable_rows(rows)
    ids, weights = _no_choice(rows, weight, top_k)
    call("route", router, _call_struct(rows, workspace), pointer(token_ids), pointer(ids), pointer(weights))
    return ids, weights


define(
    "linear(Tensor input, Tensor storage, str spec) -> Tensor",
    _linear,
    lambda rows, storage, spec: rows.new_empty(rows.shape[0], parse(spec).width),
)
define(
    "experts(Tensor input, Tensor topk_ids, Tensor topk_weights, Tensor storage, str spec, "
    "Tensor? expert_map, int expert_offset, Tensor? input_scales=None, ScalarType? dtype=None, "
    "bool skip_padding=False, int expected_slots=0) -> Tensor",
    _experts,
    _no_output,
)
define(
    "route(Tensor input, Tensor weight, int top_k, str score, int groups, int groups_kept, bool normalize, "
    "float scale, Tensor? logit_bias, Tensor? selection_bias, Tensor? hash_table, Tensor? token_ids) "
    "-> (Tensor, Tensor)",
    _route,
    _no_choice,
)
