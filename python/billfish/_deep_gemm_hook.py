"""Answers `import deep_gemm`. Python may run this at its start, so it imports no torch."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

VARIABLE = "BILLFISH_DEEP_GEMM"


class _Finder:
    def find_spec(self, name: str, *_places: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "deep_gemm" else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, _placeholder: ModuleType) -> None:
        importlib.import_module("billfish.deep_gemm").install()


def add() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
