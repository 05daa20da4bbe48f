"""What a DeepSeek-V4 config says about attention."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import UnsupportedError

BLOCK = 256  # tokens whose entries share a page
HEAD, ROTARY, INDEX_HEAD = 512, 64, 128
INDEXED_RATIO, DENSE_RATIO = 4, 128

_FIXED = {
    "head_dim": HEAD,
    "qk_rope_head_dim": ROTARY,
    "partial_rotary_factor": ROTARY / HEAD,
    "index_head_dim": INDEX_HEAD,
    "num_key_value_heads": 1,
    "hc_mult": 4,
    "attention_bias": False,
}


@dataclass(frozen=True)
class Architecture:
    ratios: tuple[int, ...]  # tokens in each layer's compressed entries, or 0 for a layer with only a window
    window: int
    top_k: int
    eps: float
    frequencies: tuple[float, ...]  # RoPE's, in layers with only a window
    compressed_frequencies: tuple[float, ...]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """From the publisher's config.json, or from `to_dict()` of transformers' config."""
        given = {key: value for key, value in config.items() if value is not None}
        for key, value in _FIXED.items():
            if given.get(key, value) != value:
                raise UnsupportedError(f"{key} is {given[key]}, but Billfish's V4 attention needs {value}")
        for key, most in (("index_n_heads", 64), ("index_topk", 2048)):
            if not 1 <= given.get(key, most) <= most:
                raise UnsupportedError(f"{key} is {given[key]}, but must be from 1 to {most}")

        rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
        if "main" not in rope:
            rope = {
                "main": {"rope_theta": given.get("rope_theta", rope.get("rope_theta", 10000))},
                "compress": {**rope, "rope_theta": given.get("compress_rope_theta", 160000)},
            }
        return cls(
            ratios=_ratios(given),
            window=given.get("sliding_window", 128),
            top_k=given.get("index_topk", 512),
            eps=given.get("rms_norm_eps", 1e-6),
            frequencies=_frequencies(rope["main"]),
            compressed_frequencies=_frequencies(rope["compress"]),
        )

    @property
    def ring(self) -> int:
        """Entries in a sequence's window ring. An even count keeps pages aligned to 16 bytes."""
        return self.window + self.window % 2


def _ratios(config: Mapping[str, Any]) -> tuple[int, ...]:
    if "layer_types" in config:
        rates = {
            "sliding_attention": 0,
            "compressed_sparse_attention": INDEXED_RATIO,
            "heavily_compressed_attention": DENSE_RATIO,
        }
        if not config.get("compress_rates", {}).items() <= rates.items():
            raise UnsupportedError(f"compress_rates is {config['compress_rates']}, but must be 4 and 128")
        ratios = [rates.get(kind, kind) for kind in config["layer_types"]]
    else:
        ratios = config.get("compress_ratios", [])
    layers = config["num_hidden_layers"]
    if len(ratios) < layers:
        raise UnsupportedError(f"compress_ratios describes {len(ratios)} of the {layers} layers")
    for layer, ratio in enumerate(ratios[:layers]):
        if ratio not in (0, INDEXED_RATIO, DENSE_RATIO):
            raise UnsupportedError(f"layer {layer}'s compression is {ratio!r}, but must be 0, 4 or 128")
    return tuple(ratios[:layers])


def _frequencies(rope: Mapping[str, Any]) -> tuple[float, ...]:
    """In float32, as DeepSeek's code has them: at a million tokens, one ulp turns a pair by 0.06 radians."""
    theta, kind = rope["rope_theta"], rope.get("rope_type", rope.get("type", "default"))
    pairs = torch.arange(ROTARY // 2, dtype=torch.float32, device="cpu")
    plain = 1 / theta ** (2 * pairs / ROTARY)
    if kind == "default":
        return tuple(plain.tolist())
    if kind != "yarn":
        raise UnsupportedError(f"the RoPE type is {kind!r}, but Billfish's V4 attention has default and yarn")
    if rope.get("attention_factor") not in (None, 1):
        raise UnsupportedError(f"YaRN's attention_factor is {rope['attention_factor']}, but must be 1")

    def pair_that_turns(times: float) -> float:
        return ROTARY / 2 * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * times), theta)

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, ROTARY - 1)
    kept = 1 - ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
    return tuple((plain / rope["factor"] * (1 - kept) + plain * kept).tolist())
