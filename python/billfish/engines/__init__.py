"""Adapters for serving engines. Each imports its engine, so none is imported here."""

import functools
import logging
import os

from ..errors import InvalidArgumentError

_LAYERS = ("experts", "linear")


def announce(message: str) -> None:
    """The line that proves that Billfish is on. It shows unless the `billfish` logger is told otherwise."""
    logger = logging.getLogger("billfish")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.info("Billfish: %s", message)


# Engines build their layers one by one, and hundreds would say the same.
announce_once = functools.cache(announce)


def takes(layers: str) -> bool:
    """Whether Billfish is to run an engine's "experts" or its "linear" layers."""
    asked = os.environ.get("BILLFISH_LAYERS") or ",".join(_LAYERS)
    names = [name.strip() for name in asked.split(",")]
    if not set(names) <= set(_LAYERS):
        raise InvalidArgumentError(
            f"BILLFISH_LAYERS is {asked!r}, but must be experts, linear or experts,linear"
        )
    return layers in names
