"""The entry points of vLLM and SGLang. Both load every installed plugin, so these wait to be asked."""

import importlib
import os


def _enable(engine: str) -> None:
    if os.environ.get("BILLFISH_LAYERS"):
        importlib.import_module(f".{engine}", __package__).enable()


def for_vllm() -> None:
    _enable("vllm")


def for_sglang() -> None:
    _enable("sglang")
