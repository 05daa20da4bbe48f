"""A whole MoE layer."""

from typing import NoReturn

import torch

from .errors import UnsupportedError
from .experts import Experts
from .router import Router


class NoRouter(torch.nn.Module):
    """Stands where a layer's router is not one that Billfish can run, and says why when it is called."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def forward(self, input: torch.Tensor, token_ids: torch.Tensor | None = None) -> NoReturn:
        raise UnsupportedError(self.reason)


class Moe(torch.nn.Module):
    def __init__(self, router: Router | NoRouter, experts: Experts) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, input: torch.Tensor, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Only a layer that is routed by a hash table needs `token_ids`."""
        return self.experts(input, *self.router(input, token_ids))
