"""Runs DeepSeek-V4, and other models' block-FP8 layers, in LMDeploy's PyTorch engine."""

from pathlib import Path
from typing import Any

from .hooks import enable

__all__ = ["enable", "module_map"]


class _ModuleMap(str):
    # LMDeploy 0.18 pickles the option for each worker, but never opens the file that it names.
    def __reduce__(self) -> tuple[Any, ...]:
        return module_map, ()


def module_map() -> str:
    """For PytorchEngineConfig's custom_module_map. It turns Billfish on here, and in every worker."""
    enable()
    return _ModuleMap(Path(__file__).with_name("billfish_module_map.py"))
