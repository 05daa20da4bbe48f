"""Chooses between Billfish's method and vLLM's own, for each layer that vLLM builds."""

import functools
import os
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.offloader import UVAOffloader, get_offloader

from ..._native import version
from ..._patching import after_import, around
from .. import Obstacle, policy
from ..policy import Kernel, Kind, odd_sizes
from ..schemes import Scheme
from . import dispatch, formats
from .methods import ENGINE, LinearMethod, experts_method

# What vLLM raises when none of its kernels takes a layer. NotImplementedError is a RuntimeError.
_NO_KERNEL = (ValueError, RuntimeError)


def _gating(layer: Any) -> dict[str, Any] | None:
    activation, config = layer.activation.value, layer.moe_config
    alpha, beta, limit = layer.swiglu_alpha, layer.swiglu_beta, max(layer.swiglu_limit or 0.0, 0.0)
    if activation in ("silu", "swigluoai_uninterleave") and alpha in (None, 1) and beta in (None, 0):
        return {"limit": limit}
    if activation == "swigluoai" and alpha in (None, 1.702) and beta in (None, 1):
        return {"gating": "gpt_oss", "limit": limit or 7.0, "interleaved": True}
    if activation == "swigluoai_uninterleave" and beta == 1:
        return {"gating": "gpt_oss", "limit": limit, "slope": alpha or 1.0}
    if activation == "swiglustep":
        return {"gating": "step", "limit": limit or 7.0}
    if activation == "situ" and (up_limit := config.activation_situ_linear_beta or 0.0) > 0:
        return {"gating": "situ", "limit": config.activation_situ_beta, "up_limit": up_limit}
    plain = {"gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}
    return {"gating": plain[activation]} if activation in plain and not limit else None


def _model_obstacles() -> list[Obstacle]:
    """Modes that take a state dict for the live parameters, or offload only some of a layer's."""
    offloader = get_offloader()
    return [
        (isinstance(offloader, UVAOffloader) and not offloader.uva_offloading, "offloading without UVA"),
        (getattr(offloader, "offload_params", None), "prefetching of chosen parameters"),
        (get_current_vllm_config().parallel_config.enable_elastic_ep, "elastic expert parallelism"),
    ]


def _experts_obstacles(layer: Any, scheme: Scheme, settings: dict[str, Any]) -> list[Obstacle]:
    config = layer.moe_config
    return [
        (_gating(layer) is None, f"this {layer.activation.value} activation"),
        *scheme.obstacles(
            settings, config.hidden_dim, config.intermediate_size_per_partition, config.has_bias
        ),
        (config.moe_parallel_config.enable_eplb, "load balancing"),
        (config.is_lora_enabled, "LoRA"),
        *dispatch.obstacles(layer),
        *_model_obstacles(),
    ]


def _own_experts_kernel(layer: Any, build: Callable[[], Any], scheme: Scheme) -> Kernel | None:
    config = dict(vars(layer.moe_config))
    try:
        return formats.experts_kernel(build(), scheme)
    except _NO_KERNEL:
        return None
    finally:
        vars(layer.moe_config).update(config)  # a method may pad the sizes in it for its kernel


def _experts_method(stock: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
    build = functools.partial(stock, layer, *arguments, **keywords)
    with skip_checkpoint_backend_selection():
        method = build()
    scheme = formats.experts_scheme(method)
    settings = (_gating(layer) or {}) | {"weights_on_input": layer.apply_router_weight_on_input}
    kind = Kind(ENGINE, "experts", scheme and scheme.format)
    if scheme is None:
        kind.leave_unread(method)
    elif kind.can_run(_experts_obstacles(layer, scheme, settings)):
        kernel = _own_experts_kernel(layer, build, scheme)
        if kind.is_preferred_to(kernel, settings):
            return experts_method(
                method, scheme, engine_uses_fp8=(kernel or scheme).fp8_activations, **settings
            )
    return build()


def _own_linear_kernel(
    layer: Any, build: Callable[[Any], Any], scheme: Scheme, arguments: dict[str, Any]
) -> Kernel | None:
    """vLLM chooses it while it creates the weights, which therefore go to a copy of the layer."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), _parameters={}, _buffers={})
    try:
        method = build(copy)
        method.create_weights(copy, **arguments)
    except _NO_KERNEL:
        return None
    return formats.linear_kernel(method, copy, scheme)


def _linear_method(stock: Any, config: Any, layer: Any, prefix: str) -> Any:
    def build(layer: Any) -> Any:
        return stock(config, layer, prefix=prefix)

    with skip_checkpoint_backend_selection():
        method = build(layer)
    scheme = formats.linear_scheme(method, layer)
    kind = Kind(ENGINE, "linear", scheme and scheme.format)
    if scheme is None:
        kind.leave_unread(formats.linear_owner(method, layer))
        return build(layer)
    if not kind.can_run([(prefix.endswith(".wo_a"), "weights that attention reads"), *_model_obstacles()]):
        return build(layer)

    def choose(arguments: dict[str, Any]) -> Any:
        """Once the rank's sizes are known: whether activations are FP8, or else vLLM's own method."""
        if kind.can_run([odd_sizes(arguments["input_size_per_partition"], *scheme.chosen_sides)]):
            kernel = _own_linear_kernel(layer, build, scheme, arguments)
            if kind.is_preferred_to(kernel, {}):
                return (kernel or scheme).fp8_activations
        return build(layer)

    return LinearMethod(method, scheme, choose)


def _offer_v4_attention(model: Any) -> None:
    """MTP and DSpark build the same layer."""

    @around(model, "_select_dsv4_attn_cls")
    def select(stock: Any, config: Any) -> Any:
        if policy.capability() // 10 != 8:
            return stock(config)
        from .v4.attention import Attention

        return Attention


def _store_dsparks_context(dspark: Any) -> None:
    @around(dspark, "_insert_context_kv")
    def insert(stock: Any, attention: Any, *arguments: Any) -> None:
        if hasattr(attention, "store_keys"):
            attention.store_keys(*arguments)
        else:
            stock(attention, *arguments)


def _compile_factor() -> str:
    settings = ("LAYERS", "ACTIVATIONS", "BACKEND", "DISABLE")
    return " ".join([version(), *(os.environ.get(f"BILLFISH_{name}", "") for name in settings)])


@functools.cache
def enable() -> None:
    """For the layers that this process builds from now on."""
    # Every config's methods pass through these two.
    around(RoutedExperts, "_get_quant_method")(_experts_method)
    around(linear, "resolve_quant_method")(_linear_method)
    linear.register_weight_loader_v2_supported_method(LinearMethod)
    after_import("vllm.models.deepseek_v4.nvidia.model", _offer_v4_attention)
    after_import("vllm.models.deepseek_v4.nvidia.dspark", _store_dsparks_context)
    # vLLM keeps compiled graphs on disk under a hash of these, and ours name a backend and its options.
    envs.environment_variables["BILLFISH"] = _compile_factor
