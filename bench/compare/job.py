"""What a run measures."""

import math
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    experts: int
    top_k: int
    limit: float
    gpt_oss: bool = False  # its gating, and a bias on every projection

    def shard(self, ranks: int) -> "Shape":
        if self.width % (32 * ranks) != 0:
            raise ValueError(f"a width of {self.width} does not divide into {ranks} multiples of 32")
        return replace(self, width=self.width // ranks)

    @property
    def scale_group(self) -> int:
        """Activations that share an fp8 scale in the peers, which take no ragged last group."""
        return math.gcd(128, self.hidden, self.width)


MODELS = {
    "deepseek-v4-flash": Shape(hidden=4096, width=2048, experts=256, top_k=6, limit=10.0),
    "gpt-oss-120b": Shape(hidden=2880, width=2880, experts=128, top_k=4, limit=7.0, gpt_oss=True),
}


@dataclass(frozen=True)
class Job:
    shape: Shape
    tokens: list[int]
    routings: list[str]
    library: Path
    tune: bool
    device: str = "cuda"

    @property
    def points(self) -> list[tuple[str, int]]:
        return [(routing, tokens) for routing in self.routings for tokens in self.tokens]
