"""Reads a layer's format and kernel from vLLM's method for it.

Methods are matched by their exact class, since a subclass may hold anything in the same parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Static, kNvfp4Static

from .. import schemes
from ..policy import Kernel
from ..schemes import Scheme


def _is_fp8(key: Any) -> bool:
    return key is not None and key.dtype == torch.float8_e4m3fn


def _mxfp4(scheme: Scheme) -> Callable[[Any], Scheme]:
    return lambda method: scheme._replace(fp8_activations=_is_fp8(method.activation_key))


def _modelopt_nvfp4(method: Any) -> Scheme | None:
    return schemes.MODELOPT_NVFP4 if method.quant_config.group_size == 16 else None


def _compressed(method: Any) -> Scheme | None:
    return schemes.compressed_tensors(method.weight_quant, method.input_quant)


_EXPERTS: dict[str, Callable[[Any], Scheme | None]] = {
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4(schemes.COMPRESSED_MXFP4),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: schemes.COMPRESSED_NVFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _mxfp4(schemes.COMPRESSED_MXFP4),
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed,
    "CompressedTensorsW8A8Mxfp8MoEMethod": lambda _: schemes.MXFP8,
    "CompressedTensorsWNA16MoEMethod": _compressed,
    "Fp8MoEMethod": lambda method: schemes.fp8_block(method.moe_block_shape),
    "GptOssMxfp4MoEMethod": _mxfp4(schemes.MXFP4),
    "INCMxfp4MoEMethod": _mxfp4(schemes.COMPRESSED_MXFP4),
    "MarlinMxfp4MoEMethod": _mxfp4(schemes.MXFP4),
    "ModelOptMxFp8FusedMoE": lambda _: schemes.MXFP8,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "Mxfp4MoEMethod": _mxfp4(schemes.MXFP4),
    "PackedMxfp4MoEMethod": _mxfp4(schemes.COMPRESSED_MXFP4),
}


def _modelopt_linear(method: Any) -> Scheme | None:
    if method.spec.weight == kNvfp4Static and method.ctx.group_size == 16:
        return schemes.MODELOPT_NVFP4
    return schemes.MXFP8 if method.spec.weight == kMxfp8Static else None


def _compressed_fp8(scheme: Any, fp8_activations: bool) -> Scheme | None:
    own = schemes.compressed_tensors(scheme.weight_quant)
    return own and own._replace(fp8_activations=fp8_activations)


# compressed-tensors has one linear method, and a class of scheme for each format.
_LINEAR: dict[str, Callable[[Any], Scheme | None]] = {
    "CompressedTensorsW4A4Fp4": lambda _: schemes.COMPRESSED_NVFP4,
    "CompressedTensorsW4A4Mxfp4": lambda _: schemes.COMPRESSED_MXFP4,
    "CompressedTensorsW4A8Mxfp4": lambda _: schemes.COMPRESSED_MXFP4._replace(fp8_activations=True),
    "CompressedTensorsW8A16Fp8": lambda scheme: _compressed_fp8(scheme, False),
    "CompressedTensorsW8A8Fp8": lambda scheme: _compressed_fp8(scheme, True),
    "CompressedTensorsW8A8Mxfp8": lambda _: schemes.MXFP8,
    "CompressedTensorsWNA16": lambda scheme: schemes.int4(
        scheme.num_bits, scheme.symmetric, scheme.group_size
    ),
    "Fp8LinearMethod": lambda method: schemes.fp8_block(method.weight_block_size),
    "ModelOptLinearMethod": _modelopt_linear,
}


def experts_scheme(method: Any) -> Scheme | None:
    read = _EXPERTS.get(type(method).__name__)
    return read(method) if read else None


def linear_owner(method: Any, layer: Any) -> Any:
    return layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method


def linear_scheme(method: Any, layer: Any) -> Scheme | None:
    owner = linear_owner(method, layer)
    read = _LINEAR.get(type(owner).__name__)
    return read(owner) if read else None


def _kernel(name: str, scheme: Scheme) -> Kernel | None:
    """Emulation widens the weights to bf16, which is no kernel for the format. Marlin has no e4m3 inputs."""
    if "Emulation" in name:
        return None
    return Kernel(name, scheme.fp8_activations and "Marlin" not in name)


def experts_kernel(method: Any, scheme: Scheme) -> Kernel | None:
    if method.experts_cls is None:
        return None
    return _kernel(method.experts_cls.__name__, experts_scheme(method) or scheme)


def linear_kernel(method: Any, layer: Any, scheme: Scheme) -> Kernel | None:
    owner = vars(linear_owner(method, layer))
    kernel = owner.get("fp8_linear") or owner.get("linear_kernel") or owner.get("kernel")
    return kernel and _kernel(type(kernel).__name__.removesuffix("Kernel"), scheme)
