"""Llama 4's MoE block on packed experts."""

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class SparseMoe(Llama4TextMoe):
    """transformers' own sends every token through every expert, with a weight of 0 for most."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(rows)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(rows) + self.experts(rows, ids, weights), logits
