"""The entry points of vLLM and SGLang. Both load every installed plugin, so these wait to be asked."""

import importlib
import os

from .. import _deep_gemm_hook
from ..errors import UnsupportedError
from . import is_enabled
from .releases import require_fit


def _enable(module: str) -> None:
    importlib.import_module(module, __package__).enable()


def for_vllm() -> None:
    on_deep_gemm = os.environ.get(_deep_gemm_hook.VARIABLE) == "1"
    if on_deep_gemm or is_enabled():
        require_fit("vllm")
    # First, since vLLM remembers its answers about DeepGEMM, and the adapter's imports may ask.
    if on_deep_gemm:
        _deep_gemm_hook.add()
        _enable(".vllm.deep_gemm")
    if is_enabled():
        _enable(".vllm.hooks")


def for_sglang() -> None:
    if is_enabled():
        try:
            require_fit("sglang")
        except UnsupportedError as error:  # SGLang would only log it, and serve without Billfish
            raise SystemExit(str(error)) from None
        _enable(".sglang.hooks")
