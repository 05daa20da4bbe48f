"""Chooses each token's experts."""

from typing import Any, Literal, get_args

import torch
from typing_extensions import Unpack

from . import ops
from ._module import Convert, destination_of
from ._tensors import autocast, integer, require_among, require_integers, require_shape, with_memory_errors
from ._updates import lock_of, updating
from .errors import InvalidArgumentError
from .selection import Options, checked_options

Score = Literal["softmax", "sigmoid", "sqrt_softplus"]
_BUFFERS = ("weight", "logit_bias", "selection_bias", "hash_table")


class Router(torch.nn.Module):
    """With s = score(input @ weight.T + logit_bias), takes the top_k of s + selection_bias, weighted by s.

    With `groups`, only the best `groups_kept` runs of experts compete. A `hash_table` of [vocabulary, top_k]
    replaces the choice. It takes the other modules' options, and under all of them is exact and batch
    invariant. The weight is kept in bfloat16 if that holds it exactly, and otherwise in float32.
    """

    weight: torch.Tensor
    logit_bias: torch.Tensor | None
    selection_bias: torch.Tensor | None
    hash_table: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        top_k: int,
        *,
        score: Score = "softmax",
        groups: int = 1,
        groups_kept: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
        logit_bias: torch.Tensor | None = None,
        selection_bias: torch.Tensor | None = None,
        hash_table: torch.Tensor | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        checked_options(options)
        require_among("score", score, get_args(Score))
        if weight.dim() != 2 or weight.numel() == 0:
            raise InvalidArgumentError(
                f"weight has shape {list(weight.shape)}, but must be [experts, hidden]"
            )
        self.top_k, self.score = integer("top_k", top_k), score
        self.groups, self.groups_kept = integer("groups", groups), integer("groups_kept", groups_kept)
        self.normalize, self.scale = bool(normalize), float(scale)
        for name, tensor in zip(_BUFFERS, (weight, logit_bias, selection_bias, hash_table), strict=True):
            self.register_buffer(name, None if tensor is None else self._converted(name, tensor, weight))

    def forward(
        self, input: torch.Tensor, token_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The int32 ids and float32 weights, best first. Only a hash table needs `token_ids`."""
        # self.weight would go through Module.__getattr__, which is slow.
        buffers = self._buffers
        if buffers["hash_table"] is None:
            token_ids = None
        elif token_ids is None:
            raise InvalidArgumentError("this layer is routed by a hash table, so it needs token_ids")
        choice: tuple[torch.Tensor, torch.Tensor] = ops.route(
            autocast(input), buffers["weight"], self.top_k, self.score, self.groups, self.groups_kept,
            self.normalize, self.scale, buffers["logit_bias"], buffers["selection_bias"],
            buffers["hash_table"], token_ids,
        )  # fmt: skip
        return choice

    @with_memory_errors
    def _converted(self, name: str, tensor: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """A checked copy in the type that the kernels read, for a router with a weight like `weight`."""
        experts, tensor = len(weight), tensor.detach()
        if name == "weight":
            require_shape(name, tensor, *weight.shape)
            dtype = torch.bfloat16 if _holds(torch.bfloat16, tensor) else torch.float32
            if not _holds(dtype, tensor):
                raise InvalidArgumentError(
                    f"the router's weight is {tensor.dtype}, and float32 would round it"
                )
        elif name == "hash_table":
            dtype = torch.int32
            check_table(name, tensor, experts, self.top_k)
        else:
            dtype = torch.float32
            require_shape(name, tensor, experts)
        return tensor.to(weight.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: object) -> None:
        state = dict(state)
        for name in _BUFFERS:
            if getattr(self, name) is not None and isinstance(state.get(prefix + name), torch.Tensor):
                state[prefix + name] = self._converted(name, state[prefix + name], self.weight)
        new = state.get(prefix + "weight")
        # A wider weight would need other memory, and a captured graph would go on routing by the old one.
        if isinstance(new, torch.Tensor) and new.element_size() > self.weight.element_size():
            raise InvalidArgumentError(
                f"{prefix}weight needs float32, but this router holds bfloat16; make a new Router from it"
            )
        with updating(self, "weight"):
            super()._load_from_state_dict(state, prefix, *rest)

    @with_memory_errors
    def _apply(self, fn: Convert, recurse: bool = True) -> "Router":
        # model.half() must not round the weight or the biases.
        with lock_of(self):
            device, _ = destination_of(fn, self.weight.device, self.weight.dtype)
            own = {id(getattr(self, name)) for name in _BUFFERS}
            super()._apply(lambda tensor: tensor.to(device) if id(tensor) in own else fn(tensor), recurse)
        return self


def _holds(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    return tensor.dtype == dtype or bool(torch.equal(tensor.to(dtype).to(tensor.dtype), tensor))


def check_table(name: str, table: torch.Tensor, experts: int, top_k: int) -> None:
    require_integers(name, table)
    if table.dim() != 2 or len(table) == 0 or table.shape[1] != top_k:
        raise InvalidArgumentError(f"{name} has shape {list(table.shape)}, but must be [vocabulary, {top_k}]")
    wide = table.long()
    for token, slot in ((wide < 0) | (wide >= experts)).nonzero()[:1].tolist():
        raise InvalidArgumentError(
            f"{name} gives token {token} expert {int(wide[token, slot])}, but there are {experts} experts"
        )
