"""Adapters for serving engines. Each imports its engine, so none is imported here."""

import logging


def announce(message: str) -> None:
    """The line that proves that Billfish is on. It shows unless the `billfish` logger is told otherwise."""
    logger = logging.getLogger("billfish")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.info("Billfish: %s", message)
