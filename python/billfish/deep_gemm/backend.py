"""The variables that steer a layer's backend, as they apply to calls that have no layer."""

import os

import torch

# Layers have these variants of mma.sync, and direct calls only sm80's.
_LIKE_SM80 = ("sm89", "sm120")


def demanded(device: torch.device) -> str | None:
    name = os.environ.get("BILLFISH_BACKEND")
    if not name or device.type != "cuda" or name.startswith("cpu"):
        return None
    return "sm80" if name in _LIKE_SM80 else name


def backend_on(device: torch.device) -> bytes | None:
    """None leaves the choice to the library."""
    if (name := demanded(device)) is not None:
        return name.encode()
    disabled = map(str.strip, os.environ.get("BILLFISH_DISABLE", "").split(","))
    return b"sm80" if device.type == "cuda" and "sm90" in disabled else None
