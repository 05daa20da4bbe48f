"""Answers `import deep_gemm`, and lifts engines' checks. Python may run this at its start: no torch here."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from ._patching import after_import

VARIABLE = "BILLFISH_DEEP_GEMM"

# Modules that hold a check, each with its function in engines/deep_gemm_checks.py. LMDeploy has no plugins,
# and SGLang loads its own only after it has asked.
_CHECKS = {
    "lmdeploy.pytorch.backends.cuda.blockedf8_modules": "in_lmdeploy",
    "sglang.srt.layers.deep_gemm_wrapper.configurer": "in_sglang",
    "sglang.srt.layers.deep_gemm_wrapper.compile_utils": "in_sglangs_warm_up",
    "sglang.srt.layers.quantization.fp8_utils": "in_sglangs_linear",
}


def _lift(module: ModuleType) -> None:
    importlib.import_module("billfish.engines.releases").require_fit(module.__name__.partition(".")[0])
    getattr(importlib.import_module("billfish.engines.deep_gemm_checks"), _CHECKS[module.__name__])(module)


class _Finder:
    def find_spec(self, name: str, *_where: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "deep_gemm" else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, _placeholder: ModuleType) -> None:
        importlib.import_module("billfish.deep_gemm").install()


def add() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        for name in _CHECKS:
            after_import(name, _lift)
