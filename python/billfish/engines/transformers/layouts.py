"""How transformers' modules hold their experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Shape = tuple[int, int]  # features and k
Activation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of the gate and up products

# The roles of an expert's matrices, as files name them. ONLY is for an expert that is one linear layer.
GATE, UP, DOWN, ONLY = "gate_proj", "up_proj", "down_proj", "proj"
GATE_UP = "gate_up_proj"
NORM = "post_expert_norm"  # a child of some experts modules, which stays transformers' own
# The parameters that may hold a role.
STACKS = {
    GATE: (GATE_UP, "mlp.w1"),
    UP: (GATE_UP, UP, "mlp.v1"),
    GATE_UP: (GATE_UP,),
    DOWN: (DOWN, "mlp.w2"),
    ONLY: ("weight",),
}


class Stack(NamedTuple):
    """A parameter that holds one or two matrices of every expert."""

    parameter: str
    roles: tuple[str, ...]
    inputs_first: bool = False


@dataclass(frozen=True)
class Layout:
    count: int
    shapes: dict[str, Shape]  # by role, in the order that Expert has them
    stacks: tuple[Stack, ...]
    activation: Activation | None = None
    interleaved: bool = False  # the rows of gate and up alternate
    has_bias: bool = False
    weights_on_input: bool = False
    has_norm: bool = False
    batched: bool = False  # its input has a batch dimension, and its routing has none

    @property
    def parameters(self) -> list[str]:
        endings = ("", "_bias") if self.has_bias else ("",)
        return [stack.parameter + ending for stack in self.stacks for ending in endings]

    def rows_of(self, role: str, roles: tuple[str, ...]) -> slice:
        """In a matrix that joins `roles`."""
        place, features = roles.index(role), self.shapes[role][0]
        if self.interleaved:
            return slice(place, None, len(roles))
        return slice(place * features, (place + 1) * features)


def _shapes(hidden: int, width: int, gated: bool = True) -> dict[str, Shape]:
    return dict.fromkeys((GATE, UP) if gated else (UP,), (width, hidden)) | {DOWN: (hidden, width)}


def _with_the_interface(module: Any) -> Layout:
    def activation(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if not module.has_gate:
            return module.act_fn(up)
        joined = torch.stack([gate, up], dim=0 if module.is_concatenated else 1)
        return module._apply_gate(joined.view(1, -1))[0]

    flipped = module.is_transposed
    count, hidden, width = (module.down_proj.mT if flipped else module.down_proj).shape
    first = Stack(GATE_UP, (GATE, UP), flipped) if module.has_gate else Stack(UP, (UP,), flipped)
    return Layout(
        count,
        _shapes(hidden, width, module.has_gate),
        (first, Stack(DOWN, (DOWN,), flipped)),
        activation,
        interleaved=not module.is_concatenated,
        has_bias=module.has_bias,
        has_norm=getattr(module, "has_post_expert_norm", False),
    )


def _llama4(module: Any) -> Layout:
    count, width, hidden = module.down_proj.shape
    stacks = Stack(GATE_UP, (GATE, UP), True), Stack(DOWN, (DOWN,), True)
    return Layout(
        count,
        _shapes(hidden, width),
        stacks,
        lambda gate, up: module.act_fn(gate) * up,
        weights_on_input=True,
    )


def _dbrx(module: Any) -> Layout:
    """Its stacks are flat: the rows of one expert follow those of the last."""
    count, (rows, hidden) = module.num_experts, module.mlp.w1.shape
    stacks = Stack("mlp.w1", (GATE,)), Stack("mlp.v1", (UP,)), Stack("mlp.w2", (DOWN,), True)
    return Layout(
        count,
        _shapes(hidden, rows // count),
        stacks,
        lambda gate, up: module.mlp.activation_fn(gate) * up,
        batched=True,
    )


def _jetmoe(module: Any) -> Layout:
    count, features, k = module.weight.shape
    return Layout(count, {ONLY: (features, k)}, (Stack("weight", (ONLY,)),))


_WITHOUT_THE_INTERFACE = {
    "Llama4TextExperts": _llama4,
    "DbrxExperts": _dbrx,
    "JetMoeParallelExperts": _jetmoe,
}


def is_transformers_own(module: Any) -> bool:
    """A checkpoint's own code may give a class of the same name another meaning."""
    return type(module).__module__.startswith("transformers.models.")


def layout_of(module: Any) -> Layout | None:
    """None unless the module holds its experts in stacks."""
    if hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated"):
        return _with_the_interface(module)
    describe = _WITHOUT_THE_INTERFACE.get(type(module).__name__)
    return describe(module) if describe and is_transformers_own(module) else None
