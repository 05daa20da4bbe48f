"""The operator that runs routed experts with LoRA on their projections."""

from typing import Any

import torch
from torch import Tensor

from .._spec import parse
from .._tensors import require_shape
from ..errors import InvalidArgumentError, UnsupportedError
from ._chunks import sort_slots
from ._dispatch import define
from ._widened_experts import Lora, WidenedExperts
from .gradients import experts_backward, without_autocast
from .widening import Widener


def _check_routing(hidden: int, input: Tensor, ids: Tensor, weights: Tensor) -> None:
    require_shape("input", input, *input.shape[:-1], hidden)
    if ids.dtype not in (torch.int32, torch.int64):
        raise InvalidArgumentError(f"topk_ids is {ids.dtype}, but must be torch.int32 or torch.int64")
    tokens, top_k = input.shape[:-1], max(ids.shape[-1] if ids.dim() else 0, 1)
    for name, each in (("topk_ids", ids), ("topk_weights", weights)):
        is_flat = (each.dim() == 2 or input.dim() == 2) and each.shape[:-1].numel() == tokens.numel()
        require_shape(name, each, *(each.shape[:-1] if is_flat else tokens), top_k)


def _check_factors(widener: Widener, lora: Lora) -> None:
    for projection, (a, b) in enumerate((lora[:2], lora[2:])):
        first, second = (f"lora.{name}" for name in Lora._fields[2 * projection :][:2])
        if a is None and b is None:
            continue
        if a is None or b is None:
            raise InvalidArgumentError(f"{first} and {second} must be given together")
        features, k, _ = widener.shape(0, projection)
        rank = max(a.shape[1] if a.dim() == 3 else 0, 1)
        require_shape(first, a, widener.spec.experts, rank, k)
        require_shape(second, b, widener.spec.experts, features, rank)


def _lora_experts(
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    storage: Tensor,
    spec: str,
    expert_map: Tensor | None,
    expert_offset: int,
    up_a: Tensor | None,
    up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
) -> Tensor:
    layer, lora = parse(spec), Lora(up_a, up_b, down_a, down_b)
    if layer.shared_width or layer.latent:
        raise UnsupportedError("experts that have a shared expert or a latent width take no LoRA")
    for each in (input, topk_ids, topk_weights, expert_map, *lora):
        if each is not None and each.device != storage.device:
            raise InvalidArgumentError(
                f"an argument is on {each.device}, but the experts are on {storage.device}"
            )
    widener = Widener(storage, spec, input.dtype)
    _check_routing(layer.hidden, input, topk_ids, topk_weights)
    _check_factors(widener, lora)
    rows = input.reshape(-1, layer.hidden)
    weights = topk_weights.reshape(len(rows), topk_ids.shape[-1]).float()
    slots = sort_slots(topk_ids, layer.experts, expert_map, expert_offset)
    with without_autocast(input):
        output = WidenedExperts(widener, 0, slots, rows, weights, lora).output()
    return output.to(input.dtype).view(input.shape)


def _fake_lora_experts(input: Tensor, *_others: object) -> Tensor:
    return input.new_empty(input.shape)


def _backward(gradient: Tensor, *arguments: Any) -> dict[int, Tensor]:
    factors = [place for place in range(7, 11) if arguments[place] is not None]
    return dict(zip((0, 2, *factors), experts_backward(gradient, *arguments), strict=True))


lora_experts = define(_lora_experts, _fake_lora_experts, backward=_backward, synchronizes=True)
