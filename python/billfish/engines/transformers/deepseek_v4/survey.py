"""What a model's modules allow. A user may wrap, hook, replace or move any of them between two calls.

Billfish calls the embeddings, the projections and the experts, so those may be anything. It computes the
other modules itself, so they must be as transformers made them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from ....experts import Experts
from ....linear import Linear
from ..modules import GroupedLinear, PlainLinear, VisitingExperts, VisitingLinear

_CALLED = ("_proj", "embed_tokens", "experts")
_STOCK = (
    *(torch.nn.ModuleList, torch.nn.Embedding, torch.nn.SiLU),
    *(GroupedLinear, Linear, PlainLinear, VisitingExperts, VisitingLinear),
)


class Place(NamedTuple):
    """Of a layer, or of the last hyper-connection and norm."""

    device: torch.device
    offloaded: tuple[str, ...]  # its modules whose parameters accelerate brings for each call
    joined: bool = False  # whether its compressors' projections are rows of one matrix
    experts_in_graph: bool = False


class Survey(NamedTuple):
    """It holds no module and no tensor, so it keeps no replaced weights alive."""

    fingerprint: list[int]
    obstacle: str | None = None  # why the model must run as transformers has it
    places: tuple[Place, ...] = ()  # each layer's, and then the end's
    capturable: bool = False


def fingerprint_of(base: Any) -> list[int]:
    """It changes with anything that a survey or a recorded graph depends on. Every call pays for this."""
    modules = [base]
    numbers = [len(torch_module._global_forward_hooks), len(torch_module._global_forward_pre_hooks)]
    for module in modules:
        state = module.__dict__
        numbers.append(id(module))
        if state["_modules"]:
            modules += [each for each in state["_modules"].values() if each is not None]
        if state["_parameters"] or state["_buffers"]:
            for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
                if tensor is not None:
                    numbers += tensor.data_ptr(), tensor.storage_offset()
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            numbers += (*state["_forward_hooks"], *state["_forward_pre_hooks"], id(state.get("forward")))
    return numbers


def survey_of(base: Any) -> Survey:
    if obstacle := _obstacle_in(base):
        return Survey(fingerprint_of(base), obstacle)
    layers = tuple(map(_place_of_layer, base.layers))
    end = Place(_device_of(base.hc_head), _offloaded(base, ("hc_head", "norm")))
    parts = [(base.embed_tokens, layers[0]), *zip(base.layers, layers, strict=True)]
    parts += (base.hc_head, end), (base.norm, end)
    has_global_hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    capturable = not has_global_hooks and all(_fits_a_graph(part, place.device) for part, place in parts)
    return Survey(fingerprint_of(base), None, (*layers, end), capturable)


def compressor_projections(attention: Any) -> list[Any]:
    """In the order of billfish.v4.Projected."""
    if (compressor := attention.compressor) is None:
        return []
    projections = [compressor.kv_proj, compressor.gate_proj]
    if (indexer := getattr(compressor, "indexer", None)) is not None:
        projections += indexer.kv_proj, indexer.gate_proj, indexer.scorer.weights_proj
    return projections


def _obstacle_in(base: Any) -> str | None:
    for name, module in _computed(base):
        if not _is_stock(module):
            return f"{name} has been replaced, or has a hook"
    if (dtype := base.layers[0].mlp.gate.weight.dtype) != torch.bfloat16:
        return f"its dtype is {dtype}, and not torch.bfloat16"
    if [layer.layer_idx for layer in base.layers] != list(range(len(base.billfish.architecture.ratios))):
        return "layers have been added, removed or reordered"
    for number, layer in enumerate(base.layers):
        if len({each.device for each in layer.parameters() if not each.is_meta}) > 1:
            return f"layer {number} is split between devices"
    return None


def _computed(parent: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in parent.named_children():
        if not name.endswith(_CALLED):
            yield prefix + name, child
            yield from _computed(child, f"{prefix}{name}.")


def _is_stock(module: Any) -> bool:
    """transformers' hooks gather outputs, ours convert them, and accelerate's move tensors."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    # On a GPU, transformers gives activations and norms an equivalent kernel from the Hub.
    is_kernelized = hasattr(type(module), "kernel_layer_name")
    return (
        (type(module) in _STOCK or type(module).__module__.startswith("transformers."))
        and all(
            str(getattr(each, "__module__", "")).startswith(("transformers.", "billfish.")) for each in hooks
        )
        and ("forward" not in vars(module) or _accelerate_hook(module) is not None or is_kernelized)
    )


def _fits_a_graph(part: Any, device: torch.device) -> bool:
    # Routed experts may run between two graphs.
    modules = [each for name, each in part.named_modules() if ".experts." not in f"{name}."]
    tensors = (tensor for each in modules for tensor in (*each.parameters(False), *each.buffers(False)))
    return (
        device.type == "cuda"
        and all(each.device == device for each in tensors)
        and all(map(_is_stock, modules))
    )


def _accelerate_hook(module: Any) -> Any:
    hook = getattr(module, "_hf_hook", None)
    return hook if type(hook).__name__ == "AlignDevicesHook" else None


def _is_offloaded(module: Any) -> bool:
    return bool(getattr(_accelerate_hook(module), "offload", False))


def _offloaded(parent: Any, among: tuple[str, ...] = ("",)) -> tuple[str, ...]:
    return tuple(name for name, each in _computed(parent) if name.startswith(among) and _is_offloaded(each))


def _device_of(module: Any) -> torch.device:
    if _is_offloaded(module):
        return torch.empty(0, device=module._hf_hook.execution_device).device
    return next(module.parameters()).device


def _place_of_layer(layer: Any) -> Place:
    device, experts = _device_of(layer.attn_hc), layer.mlp.experts
    in_graph = isinstance(experts, Experts) and _is_stock(experts) and experts.storage.device == device
    return Place(device, _offloaded(layer), _join(compressor_projections(layer.self_attn), device), in_graph)


def _join(projections: list[Any], device: torch.device) -> bool:
    """Makes the weights consecutive rows of one matrix, if it can. They remain the same parameters."""
    if not projections or not all(type(each) is PlainLinear and _is_stock(each) for each in projections):
        return False
    weights: list[Tensor] = [each.weight for each in projections]
    if any(each.bias is not None for each in projections) or any(
        (each.device, each.dtype) != (device, torch.bfloat16) for each in weights
    ):
        return False
    first, address = weights[0].untyped_storage().data_ptr(), weights[0].data_ptr()
    for weight in weights:
        if (weight.untyped_storage().data_ptr(), weight.data_ptr()) != (first, address):
            break
        if not weight.is_contiguous():
            break
        address += weight.nbytes
    else:
        return True
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
        for weight, rows in zip(weights, torch.cat(weights).split(list(map(len, weights))), strict=True):
            weight.data = rows
    return True
