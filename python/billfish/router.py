"""Chooses each token's experts."""

from typing import Literal

import torch

from ._module import Convert, destination_of
from .errors import InvalidArgumentError


class Router(torch.nn.Module):
    """With s = score(input @ weight.T + logit_bias), takes the top_k of s + selection_bias, weighted by s.

    With `groups`, only the best `groups_kept` runs of experts compete. A `hash_table` of [vocabulary, top_k]
    replaces the choice.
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
        score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
        groups: int = 1,
        groups_kept: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
        logit_bias: torch.Tensor | None = None,
        selection_bias: torch.Tensor | None = None,
        hash_table: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        narrowed = weight.detach().bfloat16()
        if weight.dtype != torch.bfloat16 and not torch.equal(narrowed.to(weight.dtype), weight):
            raise InvalidArgumentError(f"the router's weight is {weight.dtype}, and bfloat16 would round it")
        self.top_k, self.score, self.groups, self.groups_kept = top_k, score, groups, groups_kept
        self.normalize, self.scale = normalize, float(scale)
        self.register_buffer("weight", narrowed.clone(memory_format=torch.contiguous_format))
        for name, tensor, dtype in (
            ("logit_bias", logit_bias, torch.float32),
            ("selection_bias", selection_bias, torch.float32),
            ("hash_table", hash_table, torch.int32),
        ):
            self.register_buffer(
                name, None if tensor is None else tensor.detach().to(weight.device, dtype, copy=True)
            )

    def forward(
        self, input: torch.Tensor, token_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The int32 ids and float32 weights, best first. Only a hash table needs `token_ids`."""
        if self.hash_table is None:
            token_ids = None
        elif token_ids is None:
            raise InvalidArgumentError("this layer is routed by a hash table, so it needs token_ids")
        ids, weights = torch.ops.billfish.route(
            input.reshape(-1, input.shape[-1]),
            self.weight,
            self.top_k,
            self.score,
            self.groups,
            self.groups_kept,
            self.normalize,
            self.scale,
            self.logit_bias,
            self.selection_bias,
            self.hash_table,
            None if token_ids is None else token_ids.reshape(-1).long(),
        )
        return ids.view(*input.shape[:-1], self.top_k), weights.view(*input.shape[:-1], self.top_k)

    def _apply(self, fn: Convert, recurse: bool = True) -> "Router":
        # model.half() must not round the weight or the biases.
        device = destination_of(fn, self.weight.device)
        super()._apply(lambda tensor: tensor.to(device), recurse)
        return self
