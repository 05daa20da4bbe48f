"""Adapters for serving engines. Each imports its engine, so none is imported here."""

import os

from .._log import announce_once as announce_once
from ..errors import InvalidArgumentError

# Whether a layer has something that Billfish cannot run, and its name in the log.
Obstacle = tuple[object, str]

_LAYERS = ("experts", "linear")


def names_layers() -> bool:
    """If so, Billfish runs those layers whatever kernels the engine has."""
    return bool(os.environ.get("BILLFISH_LAYERS"))


def is_enabled() -> bool:
    return os.environ.get("BILLFISH_ENABLE") == "1" or names_layers()


def takes(layers: str) -> bool:
    """Whether Billfish may run an engine's "experts" or its "linear" layers."""
    asked = os.environ.get("BILLFISH_LAYERS") or ",".join(_LAYERS)
    names = [name.strip() for name in asked.split(",")]
    if not set(names) <= set(_LAYERS):
        raise InvalidArgumentError(
            f"BILLFISH_LAYERS is {asked!r}, but must be experts, linear or experts,linear"
        )
    return layers in names
