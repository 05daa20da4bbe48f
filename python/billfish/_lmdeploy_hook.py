"""Waits for `import lmdeploy`. With BILLFISH_ENABLE=1, Python runs this at its start: no torch here."""

import importlib

from ._patching import after_import


def add() -> None:
    after_import("lmdeploy", lambda _module: importlib.import_module("billfish.engines.lmdeploy").enable())
