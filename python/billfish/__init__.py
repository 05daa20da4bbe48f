"""Runs the published low-precision weights of MoE models, with no conversion step."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import BadDataError, BillfishError, DeviceError, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from . import deep_gemm as deep_gemm
    from . import flash_mla as flash_mla
    from . import ops as ops
    from .checkpoint import load_linear, load_moe
    from .engines.transformers import BillfishConfig, from_pretrained
    from .experts import Expert, Experts
    from .linear import Linear
    from .moe import Moe
    from .quantizing import convert_scales, dequantize, quantize, quantize_activations, requantize
    from .router import Router
    from .selection import Candidate, Options, plan
    from .weight import Weight

# These need torch, which the `billfish` program does not.
_MODULES = {
    "checkpoint": ("load_linear", "load_moe"),
    "engines.transformers": ("BillfishConfig", "from_pretrained"),
    "experts": ("Expert", "Experts"),
    "linear": ("Linear",),
    "moe": ("Moe",),
    "quantizing": ("convert_scales", "dequantize", "quantize", "quantize_activations", "requantize"),
    "router": ("Router",),
    "selection": ("Candidate", "Options", "plan"),
    "weight": ("Weight",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = [
    "BadDataError", "BillfishConfig", "BillfishError", "Candidate", "DeviceError", "Expert", "Experts",
    "InvalidArgumentError", "Linear", "Moe", "Options", "Router", "UnsupportedError", "Weight",
    "convert_scales", "dequantize", "from_pretrained", "load_linear", "load_moe", "plan", "quantize",
    "quantize_activations", "requantize",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("._native", __name__).version()
    if name in ("deep_gemm", "flash_mla", "ops"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'billfish' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]
