"""The entry points of vLLM and SGLang. Both load every installed plugin, so these wait to be asked."""

import importlib
import os

from .. import _deep_gemm_hook


def _enable(engine: str) -> None:
    if os.environ.get("BILLFISH_LAYERS"):
        importlib.import_module(f".{engine}", __package__).enable()


def for_vllm() -> None:
    # First, since vLLM remembers its answers about DeepGEMM, and the adapter's imports may ask.
    if os.environ.get(_deep_gemm_hook.VARIABLE) == "1":
        _deep_gemm_hook.add()
        importlib.import_module(".vllm_deep_gemm", __package__).enable()
    _enable("vllm")


def for_sglang() -> None:
    _enable("sglang")
