"""Chooses between Billfish's method and SGLang's own, for each layer that SGLang builds."""

import contextvars
import functools
from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED, LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel
from sglang.srt.utils.device import is_cpu

from ..._patching import around
from .. import Obstacle
from ..policy import Kind, odd_sizes
from ..schemes import Scheme
from . import formats
from .methods import ENGINE, BillfishExpertsMethod, BillfishLinearMethod, load_state

# These finish a model's layers before they have weights, and then copy into the tensors of its state dict.
_STATE_LOADERS = (
    (loader.ShardedStateLoader, "load_model"),
    (loader.ShardedStateLoader, "reload_weights"),
    (loader.PreshardedModelLoader, "_load_from_presharded"),
    (loader.RemoteModelLoader, "_load_model_from_remote_kv"),
)
# A config may pass a layer on to another config.
_choosing = contextvars.ContextVar("choosing", default=False)


def _gating(config: Any) -> dict[str, Any] | None:
    activation, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    is_plain = alpha is None and limit is None
    if not config.is_gated:
        return {"gating": "relu2"} if activation == "relu2" and is_plain else None
    if activation == "silu" and is_plain:
        return {"limit": max(config.swiglu_limit or 0.0, 0.0)}
    if activation == "silu" and alpha is None:
        return {"gating": "step", "limit": limit}
    if activation == "silu" and config.gemm1_beta in (None, 1) and limit:
        return {
            "gating": "gpt_oss",
            "limit": limit,
            "slope": alpha,
            "interleaved": config.gate_up_interleaved,
        }
    if activation == "situ" and limit:
        return {"gating": "situ", "limit": alpha or 4.0, "up_limit": limit}
    if activation in ("gelu", "gelu_tanh") and is_plain and not config.swiglu_limit:
        return {"gating": activation.replace("gelu", "geglu")}
    return None


def _weight_cache() -> Obstacle:
    """It lends a state dict to other processes, to run on."""
    return get_model().weight_cache_mode != "off", "the weight cache"


def _experts_obstacles(layer: Any, scheme: Scheme, settings: dict[str, Any]) -> list[Obstacle]:
    config, offload = layer.moe_runner_config, get_exec().offload
    return [
        (_gating(config) is None, f"this {config.activation} activation"),
        *scheme.obstacles(
            settings, layer.hidden_size_unpadded, layer.intermediate_size_per_partition, layer.with_bias
        ),
        # There, models apply the routed scaling factor themselves.
        (is_cpu(), "the CPU engine"),
        (not get_moe_a2a_backend().is_none(), "all-to-all dispatch"),
        (get_exec().moe.enable_eplb, "load balancing"),
        (get_exec().moe.enable_paged_experts, "paging"),
        _weight_cache(),
        # In its other modes, most ranks never hold the weights.
        (
            offload.offload_group_size > 0 and offload.offload_mode != "cpu",
            f"{offload.offload_mode} offloading",
        ),
        (get_exec().moe.kt_weight_path is not None, "offloading to KTransformers"),
        (get_parallel().dwdp_size > 1, "weights that ranks lend each other"),
        (get_lora().enable_lora or get_lora().lora_paths, "LoRA"),
        # It would be applied to the input too.
        (
            config.apply_router_weight_on_input and config.routed_scaling_factor not in (None, 1),
            "routing weights on their input and a scaling factor",
        ),
        (config.no_combine or config.no_combine_rows, "outputs that are not summed"),
    ]


def _linear_obstacles(layer: Any, scheme: Scheme, prefix: str) -> list[Obstacle]:
    return [
        (prefix.endswith((".wo_a", ".kv_b_proj")), "weights that attention reads"),
        odd_sizes(layer.input_size, *scheme.chosen_sides),
        _weight_cache(),
    ]


def _choose(config: Any, layer: Any, prefix: str, build: Any) -> Any:
    is_experts = isinstance(layer, FusedMoE)
    scheme, own_config = formats.read(config, layer, prefix, build)
    kind = Kind(ENGINE, "experts" if is_experts else "linear", scheme and scheme.format)
    if scheme is None:
        method = build()
        kind.leave_unread(layer.scheme or method)
        return method
    settings: dict[str, Any] = {}
    if is_experts:
        runner = layer.moe_runner_config
        settings = (_gating(runner) or {}) | {"weights_on_input": runner.apply_router_weight_on_input}
        obstacles = _experts_obstacles(layer, scheme, settings)
    else:
        obstacles = _linear_obstacles(layer, scheme, prefix)
    if not kind.can_run(obstacles):
        return build()
    kernel = formats.own_kernel(layer, scheme, build)
    if not kind.is_preferred_to(kernel, settings):
        return build()
    taken = BillfishExpertsMethod if is_experts else BillfishLinearMethod
    return taken(own_config, scheme, engine_uses_fp8=(kernel or scheme).fp8_activations, **settings)


def _method(stock: Any, config: Any, layer: Any, prefix: str = "") -> Any:
    build = functools.partial(stock, config, layer, prefix)
    if _choosing.get() or not isinstance(layer, FusedMoE | LinearBase):
        return build()
    token = _choosing.set(True)
    try:
        return _choose(config, layer, prefix, build)
    finally:
        _choosing.reset(token)


def _subclasses(base: Any) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield from (each, *_subclasses(each))


@functools.cache
def enable() -> None:
    """For the layers that this process builds from now on."""
    # Importing any of SGLang's configs has imported them all.
    for config in set(_subclasses(QuantizationConfig)):
        if "get_quant_method" in vars(config):
            around(config, "get_quant_method")(_method)
    around(ModelOptNvFp4FusedMoEMethod, "__init__")(formats.start_nvfp4_experts)
    for owner, name in _STATE_LOADERS:
        around(owner, name)(load_state)
    WEIGHT_LOADER_V2_SUPPORTED.append(BillfishLinearMethod.__name__)
