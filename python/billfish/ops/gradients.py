"""The backward pass's operators. Each is one node to torch.compile, and so gives an eager call's bits."""

import torch
from torch import Tensor

from .._spec import LATENT_IN, LATENT_OUT, SHARED_EXPERT, SHARED_GATE, parse
from ._chunks import BUDGETS, Sorted, sort_slots
from ._dispatch import define
from ._widened_experts import Lora, WidenedExperts
from .widening import COLUMNS_MULTIPLE, Widener

_ROUTER_EPSILON = 1e-20  # see billfish_router.normalize


def without_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


def _linear_backward(gradient: Tensor, storage: Tensor, spec: str) -> Tensor:
    widener = Widener(storage, spec, gradient.dtype)
    features, k, _ = widener.shape(0, 0)
    rows = gradient.reshape(-1, features).to(widener.dtype)
    result = gradient.new_empty(len(rows), k)
    # A range of the weight's columns gives whole sums, so nothing is rounded twice.
    fitting = BUDGETS[storage.device.type].weights // (features * widener.dtype.itemsize)
    step = max(fitting // COLUMNS_MULTIPLE, 1) * COLUMNS_MULTIPLE
    with without_autocast(gradient):
        for first in range(0, k, step):
            weight = widener.widen(0, columns=range(first, min(first + step, k)))[0][0]
            if rows.dtype == result.dtype:
                torch.mm(rows, weight, out=result[:, first : first + step])
            else:
                result[:, first : first + step] = rows @ weight
    return result.view(*gradient.shape[:-1], k)


def _fake_linear_backward(gradient: Tensor, _storage: Tensor, spec: str) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], parse(spec).hidden)


def _of_shared_expert(widener: Widener, input: Tensor, gradient: Tensor) -> Tensor:
    slots = Sorted(torch.arange(len(input), device=input.device), [len(input)])
    weights = input.new_ones(len(input), 1, dtype=torch.float32)
    if widener.spec.shared_gate:
        gate = widener.widen(SHARED_GATE)[0][0].to(torch.float32, copy=True)
        weights = (input.float() @ gate.T).sigmoid()
    shared = WidenedExperts(widener, SHARED_EXPERT, slots, input, weights, Lora())
    of_input, of_weights, _ = shared.gradients(gradient)
    return of_input + (of_weights * weights * (1 - weights)) * gate if widener.spec.shared_gate else of_input


def _experts_backward(
    gradient: Tensor,
    input: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    storage: Tensor,
    spec: str,
    expert_map: Tensor | None,
    expert_offset: int,
    up_a: Tensor | None = None,
    up_b: Tensor | None = None,
    down_a: Tensor | None = None,
    down_b: Tensor | None = None,
) -> list[Tensor]:
    """Of the input, the routing weights, and each factor that is given."""
    widener = Widener(storage, spec, input.dtype)
    layer, lora = widener.spec, Lora(up_a, up_b, down_a, down_b)
    rows, of_rows = (each.reshape(-1, layer.hidden) for each in (input, gradient))
    weights = topk_weights.reshape(len(rows), topk_ids.shape[-1]).float()
    slots = sort_slots(topk_ids, layer.experts, expert_map, expert_offset)
    with without_autocast(input):
        inner, of_inner = rows, of_rows
        if layer.latent:
            inner = rows.to(widener.dtype) @ widener.widen(LATENT_IN)[0][0].T
            of_inner = of_rows.to(widener.dtype) @ widener.widen(LATENT_OUT)[0][0]
        routed = WidenedExperts(widener, 0, slots, inner, weights, lora)
        of_input, of_weights, of_lora = routed.gradients(of_inner)
        if layer.latent:
            of_input = of_input @ widener.widen(LATENT_IN)[0][0]
        if layer.shared_width:
            of_input = of_input + _of_shared_expert(widener, rows, of_rows)
    return [
        of_input.to(input.dtype).view(input.shape),
        of_weights.to(topk_weights.dtype).view(topk_weights.shape),
        *(each for each in of_lora if each is not None),
    ]


def _fake_experts_backward(
    _gradient: Tensor, input: Tensor, _ids: Tensor, weights: Tensor, *others: Tensor | None
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (input, weights, *others[4:]) if each is not None]


def _route_backward(
    gradient: Tensor,
    ids: Tensor,
    input: Tensor,
    weight: Tensor,
    score: str,
    normalize: bool,
    scale: float,
    logit_bias: Tensor | None,
    may_repeat: bool,
) -> Tensor:
    """The choice is a constant, so the gradient goes through the chosen experts' scores."""
    chosen = ids.reshape(-1, ids.shape[-1]).long()
    weight, of_chosen = weight.float(), gradient.reshape(chosen.shape) * scale
    with without_autocast(input):
        logits = input.reshape(-1, weight.shape[1]).float() @ weight.T
        if logit_bias is not None:
            logits += logit_bias
        own = logits.gather(1, chosen)
        if score == "softmax":
            all_scores = logits.softmax(1)
            scores = slopes = all_scores.gather(1, chosen)
        elif score == "sigmoid":
            scores = own.sigmoid()
            slopes = scores * (-own).sigmoid()
        else:
            scores = torch.nn.functional.softplus(own).sqrt()
            slopes = torch.where(scores == 0, 0, own.sigmoid() / (2 * scores))
        if normalize:
            total = scores.sum(1, keepdim=True) + _ROUTER_EPSILON
            of_chosen = of_chosen - (of_chosen * (scores / total)).sum(1, keepdim=True)
            slopes = slopes / total
        of_chosen = of_chosen * slopes
        of_logits = (
            -all_scores * of_chosen.sum(1, keepdim=True) if score == "softmax" else torch.zeros_like(logits)
        )
        # On a GPU, additions to one place in one call would have no fixed order.
        step = 1 if may_repeat else chosen.shape[1]
        for places, values in zip(chosen.split(step, 1), of_chosen.split(step, 1), strict=True):
            of_logits.scatter_add_(1, places, values)
        return (of_logits @ weight).to(input.dtype).view(input.shape)


def _fake_route_backward(_gradient: Tensor, _ids: Tensor, input: Tensor, *_settings: object) -> Tensor:
    return input.new_empty(input.shape)


linear_backward = define(_linear_backward, _fake_linear_backward)
experts_backward = define(_experts_backward, _fake_experts_backward, synchronizes=True)
route_backward = define(_route_backward, _fake_route_backward)
