"""What a run measures."""

import math
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Format:
    number: int  # its billfish_format
    codes: str
    scales: str  # torch's name for their type
    block_rows: int = 1
    block_k: int = 32  # 0 for a whole row


FORMATS = {
    "mxfp4": Format(0, "e2m1", "float8_e8m0fnu"),
    "fp8_block": Format(1, "e4m3", "float32", 128, 128),
    "int4": Format(4, "int4", "bfloat16"),
    "fp8_row": Format(5, "e4m3", "bfloat16", block_k=0),
    "mxfp8": Format(6, "e4m3", "float8_e8m0fnu"),
}


@dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    experts: int
    top_k: int
    limit: float = math.inf
    gpt_oss: bool = False  # its gating, and a bias on every projection
    format: str = "mxfp4"

    def shard(self, ranks: int) -> "Shape":
        multiple = FORMATS[self.format].block_k or 32
        if self.width % (multiple * ranks) != 0:
            raise ValueError(f"a width of {self.width} does not divide into {ranks} multiples of {multiple}")
        return replace(self, width=self.width // ranks)

    @property
    def scale_group(self) -> int:
        """Activations that share an fp8 scale in the peers, which take no ragged last group."""
        return math.gcd(128, self.hidden, self.width)


MODELS = {
    "deepseek-v4-flash": Shape(hidden=4096, width=2048, experts=256, top_k=6, limit=10.0),
    "gpt-oss-120b": Shape(hidden=2880, width=2880, experts=128, top_k=4, limit=7.0, gpt_oss=True),
    "kimi-k2.5": Shape(hidden=7168, width=2048, experts=384, top_k=8, format="int4"),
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
