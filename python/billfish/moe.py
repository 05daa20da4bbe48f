"""A whole MoE layer."""

import torch

from .experts import Experts
from .router import Router


class Moe(torch.nn.Module):
    def __init__(self, router: Router, experts: Experts) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, input: torch.Tensor, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Only a layer that is routed by a hash table needs `token_ids`."""
        return self.experts(input, *self.router(input, token_ids))
