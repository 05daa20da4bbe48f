"""Finds a layer's format, and the kernel that SGLang has for it on this card."""

import contextvars
from collections.abc import Callable
from typing import Any

from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.fp8_utils import resolve_mxfp8_dense_gemm_backend
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.utils.device import is_cpu

from .. import policy, schemes
from ..policy import Kernel
from ..schemes import Scheme

# What SGLang raises when none of its kernels takes a layer. NotImplementedError is a RuntimeError.
_NO_KERNEL = (ValueError, RuntimeError)
_V4_MXFP4 = schemes.MXFP4._replace(scales="weight_scale_inv", fp8_activations=True)
_reading_format = contextvars.ContextVar("reading_format", default=False)


def start_nvfp4_experts(stock: Any, method: Any, quant_config: Any) -> None:
    """Its constructor refuses a card that SGLang has no kernel for, before the format could be read."""
    if _reading_format.get():
        method.quant_config = quant_config
    else:
        stock(method, quant_config)


def _fp8(config: Any) -> Scheme | None:
    if not config.is_checkpoint_fp8_serialized:
        return None
    if getattr(config, "use_mxfp8", False):
        return schemes.MXFP8._replace(scales="weight_scale_inv")
    return schemes.fp8_block(config.weight_block_size)


def _nvfp4(config: Any) -> Scheme | None:
    is_plain = config.is_checkpoint_nvfp4_serialized and config.group_size == 16 and not config.is_awq
    return schemes.MODELOPT_NVFP4 if is_plain else None


# By the exact class of the method, since a subclass may hold anything in the same parameters.
_READERS = {
    "Fp8LinearMethod": _fp8,
    "Fp8MoEMethod": lambda config: None if config.is_fp4_experts else _fp8(config),
    "ModelOptFp4LinearMethod": _nvfp4,
    "ModelOptNvFp4A16LinearMethod": _nvfp4,
    "ModelOptNvFp4FusedMoEMethod": _nvfp4,
}


def _compressed(config: Any, layer: Any, prefix: str) -> Scheme | None:
    is_experts = isinstance(layer, FusedMoE)
    parts = (
        config._get_moe_scheme_dict(layer, prefix) if is_experts else config.get_scheme_dict(layer, prefix)
    )
    if not parts or parts.get("weights") is None or config.sparsity_scheme_map:
        return None
    scheme = schemes.compressed_tensors(parts["weights"], parts.get("input_activations"))
    if scheme is None or (parts.get("format") or config.quant_format) == "dense":
        return None
    if scheme.format == "mxfp4" and is_experts and layer.serves_fused_mxfp4:  # the model renames its tensors
        return scheme._replace(values="weight")
    return scheme


def read(config: Any, layer: Any, prefix: str, build: Callable[[], Any]) -> tuple[Scheme | None, Any]:
    """The layer's scheme, and the config that it is from."""
    is_experts = isinstance(layer, FusedMoE)
    if isinstance(config, CompressedTensorsConfig) and (is_experts or config.linear_fp8_config is None):
        return _compressed(config, layer, prefix), config
    if is_experts and type(config) is Fp8Config and config.is_fp4_experts:
        skipped = is_layer_skipped(prefix, config.ignored_layers, fused_mapping=config.packed_modules_mapping)
        return None if skipped or config.dequant_fp4_to_fp8 else _V4_MXFP4, config
    if is_experts and type(config) is Mxfp4Config and not config.fp8_channelwise_layers:
        return schemes.MXFP4 if config.is_checkpoint_mxfp4_serialized else None, config
    token = _reading_format.set(True)
    try:
        method = build()
    finally:
        _reading_format.reset(token)
    reader = _READERS.get(type(method).__name__)
    return (reader(method.quant_config), method.quant_config) if reader else (None, config)


def _experts_kernel(scheme: Scheme, method: Any) -> Kernel | None:
    runner = get_moe_runner_backend()
    if not (runner.is_auto() or runner.is_triton()):
        return Kernel(runner.value, scheme.fp8_activations and not runner.is_marlin())
    if scheme.format in ("fp8_block", "fp8_row", "mxfp8"):  # Triton has e4m3 from SM89 on
        return Kernel("triton", True) if policy.capability() >= 89 else None
    if type(method).__name__ in (
        "Fp8MoEMethod",
        "Mxfp4MoEMethod",
    ):  # for Triton it widens MXFP4 to bf16, if at all
        return None
    return Kernel("default")


def _linear_kernel(scheme: Scheme, method: Any) -> Kernel | None:
    if scheme.format == "mxfp8" and resolve_mxfp8_dense_gemm_backend().is_unsupported():
        return None
    if scheme.format == "fp8_block":
        # Below SM89 it has Marlin, to which compressed-tensors' scheme gives no blocks.
        if type(method).__name__ != "Fp8LinearMethod" and (
            policy.capability() < 89 or not scheme.fp8_activations
        ):
            return None
        if deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
            return Kernel("deep_gemm", True)
    return Kernel("default", scheme.fp8_activations)


def own_kernel(layer: Any, scheme: Scheme, build: Callable[[], Any]) -> Kernel | None:
    if not policy.capability() and not is_cpu():  # only its CPU engine has kernels that need no GPU
        return None
    try:
        method = build()
    except _NO_KERNEL:
        return None
    finally:
        vars(layer).pop("scheme", None)  # the loaders would follow its layout
    return (_experts_kernel if isinstance(layer, FusedMoE) else _linear_kernel)(scheme, method)
