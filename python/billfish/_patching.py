"""Wraps other packages' functions. Python may import this at its start: no torch here."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]

_waiting: dict[str, list[Patch]] = {}


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function or a method with the decorated one, whose first argument is the original."""
    stock = getattr(owner, name)

    def replace(function: Callable[..., Any]) -> None:
        setattr(owner, name, functools.wraps(stock)(lambda *rest, **named: function(stock, *rest, **named)))

    return replace


class _Watcher:
    """Lets the finders after it find a module, and adds the patches to its loading."""

    def find_spec(self, name: str, path: Sequence[str] | None, *target: Any) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, *target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec

        @around(spec.loader, "exec_module")
        def run_and_patch(run: Patch, module: ModuleType) -> None:
            run(module)
            for patch in _waiting.pop(module.__name__, ()):
                patch(module)

        return spec


_watcher = _Watcher()


def after_import(name: str, patch: Patch) -> None:
    """Calls `patch` with the module before its importer sees it, or now if it has been imported."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(patch)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
