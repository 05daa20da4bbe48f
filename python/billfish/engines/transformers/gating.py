"""Finds an experts module's activation by evaluating it, since a family may override its config."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from ...errors import UnsupportedError
from .layouts import GATE, Activation, Layout

_TINY, _HUGE = 2.0**-10, 2.0**60
_USUAL_SLOPE = 1.702  # which Experts takes 0 for
_CONFIG_KEYS = ("hidden_act", "hidden_activation", "mlp_hidden_act", "swiglu_alpha", "swiglu_limit")


def _formula(
    gate: torch.Tensor, up: torch.Tensor, gating: str, limit: float = 0, slope: float = 0, up_limit: float = 0
) -> torch.Tensor:
    if gating == "relu2":
        return up.relu().square()
    if gating == "situ":
        return limit * (gate / limit).tanh() * gate.sigmoid() * up_limit * (up / up_limit).tanh()
    most = limit or math.inf
    clamped, up = gate.clamp(max=most), up.clamp(-most, most)
    if gating == "gpt_oss":
        return clamped * ((slope or _USUAL_SLOPE) * clamped).sigmoid() * (up + 1)
    if gating == "step":
        return silu(gate).clamp(max=most) * up
    if gating == "swiglu":
        return silu(clamped) * up
    return gelu(clamped, approximate="tanh" if gating == "geglu_tanh" else "none") * up


def _setting(measured: torch.Tensor) -> float:
    """Without the noise of a module that computes in float32. 0 stands for no bound."""
    return float(f"{measured.item():.6g}") if 0 < measured < _HUGE / 4 else 0.0


def _candidates(activation: Activation) -> Iterator[dict[str, Any]]:
    """Each gating with a gate, and the only settings with which it could be `activation`."""

    def at(gate: float, up: float) -> torch.Tensor:
        return activation(*torch.tensor([[gate], [up]], dtype=torch.float64))[0].double()

    # All but situ are linear in `up` as far as the limit.
    origin, near, far = (at(1, up) for up in (0, _TINY, _HUGE))
    limit = _setting(_TINY * (far - origin) / (near - origin))
    for gating in ("swiglu", "step", "geglu", "geglu_tanh"):
        yield {"gating": gating, "limit": limit}
    slope = _setting(-8 * (-8 * at(-1 / 8, 0)).logit())
    yield {"gating": "gpt_oss", "limit": limit, "slope": 0.0 if slope == _USUAL_SLOPE else slope}
    cap = at(_HUGE, _TINY**2) / _TINY**2
    yield {"gating": "situ", "limit": _setting(cap), "up_limit": _setting(at(_HUGE, _HUGE) / cap)}


def gating_of(name: str, layout: Layout, config: Any) -> dict[str, Any]:
    """The keywords with which Experts computes what the module does."""
    assert layout.activation is not None
    sizes = torch.logspace(-3, 4, 29, dtype=torch.float64)
    gate, up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).unbind(1)
    theirs = layout.activation(gate.clone(), up.clone()).double()
    is_gated = GATE in layout.shapes
    for settings in _candidates(layout.activation) if is_gated else [{"gating": "relu2"}]:
        ours = _formula(gate, up, **settings)
        if ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-4, atol=1e-6):
            return settings | {"weights_on_input": layout.weights_on_input}
    said = [f"{key} is {getattr(config, key)!r}" for key in _CONFIG_KEYS if hasattr(config, key)]
    known = "a kind of SwiGLU or GeGLU that Billfish has" if is_gated else "squared ReLU, and it has no gate"
    raise UnsupportedError(
        f"the activation of {name} is not {known}" + (f" ({', '.join(said)})" if said else "")
    )
