"""What the benchmark asks of an implementation."""

from collections.abc import Callable
from typing import Protocol

import torch

# From the input, int32 ids and float32 routing weights to the summed output.
Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Subject(Protocol):
    """Made from a Job, the Weights and its Entry's arguments."""

    version: str

    def variants(self, tokens: int) -> dict[str, Run]:
        """The ways to run this many tokens, by name, with the default first. The fastest counts."""
