"""One rank's part of a layer. A sublayer's output is a partial sum, which the model reduces."""

from typing import Any

import torch
from lmdeploy.pytorch.engine.cache_engine.schema import BlockCacheRequest
from torch import Tensor, nn

from .... import ops, v4
from ....router import check_table
from ....v4.architecture import DENSE_RATIO, HEAD, INDEX_HEAD, INDEXED_RATIO
from .settings import SCORES
from .weights import Bf16Projection, Builder, Experts, Fp8Projection, Loaded, Matrix, Place

STREAMS = 4

# The state caches that LMDeploy's config declares for V4, by ratio and by field of LayerCaches.
_STATE_NAMES = {
    0: {"window": "v4_window_kv_fp8"},
    INDEXED_RATIO: {
        "window": "v4_window_kv_fp8",
        "state": "v4_compress_state_r4",
        "index_state": "v4_compress_state_r4_idx",
    },
    DENSE_RATIO: {"window": "v4_window_kv_fp8", "state": "v4_compress_state_r128"},
}

# A sublayer's output, and the post and comb weights that merge it into the streams.
Update = tuple[Tensor, Tensor, Tensor]


class HyperConnection(Loaded):
    """With the norm that follows it. The head's only collapses the streams."""

    def __init__(self, builder: Builder, config: Any, name: str, norm: str, is_head: bool = False) -> None:
        super().__init__()
        mixes, hidden = STREAMS if is_head else STREAMS * (2 + STREAMS), config.hidden_size
        self.add(builder, "fn", f"{name}_fn", mixes, STREAMS * hidden, dtype=torch.float32)
        self.add(builder, "scale", f"{name}_scale", 1 if is_head else 3, dtype=torch.float32)
        self.add(builder, "base", f"{name}_base", mixes, dtype=torch.float32)
        self.add(builder, "norm", f"{norm}.weight", hidden, dtype=torch.bfloat16)
        self._settings = {
            "eps": config.hc_eps,
            "norm_eps": config.rms_norm_eps,
            "iterations": config.hc_sinkhorn_iters,
        }

    def forward(self, streams: Tensor, update: Update | None) -> Any:
        return ops.hyper_connect(
            streams, self.fn, self.scale, self.base, self.norm, update=update, **self._settings
        )


class _Compressor(Loaded):
    def __init__(self, builder: Builder, name: str, ratio: int, head: int, hidden: int) -> None:
        super().__init__()
        width = 2 * head if ratio == INDEXED_RATIO else head
        self.add(builder, "ape", f"{name}.ape", ratio, width, dtype=torch.float32)
        self.add(builder, "norm", f"{name}.norm.weight", head, dtype=torch.bfloat16)
        self.matrices = [Matrix(f"{name}.{each}", width, hidden) for each in ("wkv", "wgate")]


class Attention(Loaded):
    """Ranks split the heads and wo_a's groups. Each holds the whole cache, compressors and indexer."""

    def __init__(self, builder: Builder, config: Any, architecture: v4.Architecture, layer: int) -> None:
        super().__init__()
        self._layer, self._ratio = layer, architecture.ratios[layer]
        self._cache_shapes = v4.cache_shapes(architecture, self._ratio)
        self._block_rows: dict[str, int] = {}
        name, hidden, latent = f"layers.{layer}.attn", config.hidden_size, config.q_lora_rank
        heads, groups, group_width = config.num_attention_heads, config.o_groups, config.o_lora_rank

        self.add(builder, "latent_norm", f"{name}.q_norm.weight", latent, dtype=torch.bfloat16)
        self.add(builder, "key_norm", f"{name}.kv_norm.weight", HEAD, dtype=torch.bfloat16)
        self.sink = builder.parameter(heads // builder.ranks, dtype=torch.float32)
        self.places[f"{name}.attn_sink"] = Place("sink", (heads,), part=builder.share(heads))

        queries = [Matrix(f"{name}.wq_b", heads * HEAD, latent, rows=builder.share(heads * HEAD))]
        self.compressors = nn.ModuleList()
        if self._ratio > 0:
            self.compressors.append(_Compressor(builder, f"{name}.compressor", self._ratio, HEAD, hidden))
        index_weights = []
        if self._ratio == INDEXED_RATIO:
            name_of = f"{name}.indexer.{{}}".format
            self.compressors.append(
                _Compressor(builder, name_of("compressor"), self._ratio, INDEX_HEAD, hidden)
            )
            queries.append(Matrix(name_of("wq_b"), config.index_n_heads * INDEX_HEAD, latent))
            index_weights = [Matrix(name_of("weights_proj"), config.index_n_heads, hidden)]

        # Their columns, one after the other, are in the order of v4.Projected's fields.
        self.latent_and_key = Fp8Projection(
            builder, Matrix(f"{name}.wq_a", latent, hidden), Matrix(f"{name}.wkv", HEAD, hidden)
        )
        plain = [matrix for each in self.compressors for matrix in each.matrices] + index_weights
        self.for_compressors = Bf16Projection(builder, *plain) if plain else None
        self.queries = Fp8Projection(builder, *queries)

        joined, own = groups * group_width, builder.share(groups * group_width)
        self.wo_a = nn.ModuleList(
            Fp8Projection(
                builder,
                Matrix(f"{name}.wo_a", joined, heads * HEAD // groups, slice(first, first + group_width)),
            )
            for first in range(own.start, own.stop, group_width)
        )
        self.wo_b = Fp8Projection(builder, Matrix(f"{name}.wo_b", hidden, joined, columns=own))

    def get_block_cache_requests(self, _context: object) -> list[BlockCacheRequest]:
        return [
            BlockCacheRequest(self._block_name(field), each.shape, each.dtype, per_row_contiguous=True)
            for field, each in self._cache_shapes.items()
            if each.paged
        ]

    def bind_block_cache(self, binding: Any) -> None:
        self._block_rows[binding.cache_name] = binding.consumer_row

    def _block_name(self, field: str) -> str:
        return f"v4_{field}_r{self._ratio}"

    def caches(self, context: Any) -> v4.LayerCaches:
        """The layer's views of LMDeploy's pools."""
        views = {}
        for field, each in self._cache_shapes.items():
            if each.paged:
                name = self._block_name(field)
                view = context.block_caches.row(name, self._block_rows[name])
            else:
                view = context.named_state_caches.layer(_STATE_NAMES[self._ratio][field], self._layer)
            views[field] = view.view(each.dtype)
        return v4.LayerCaches(**views)

    def forward(self, input: Tensor, step: v4.Step, caches: v4.LayerCaches) -> Tensor:
        projected = self.latent_and_key(input).split(self.latent_and_key.widths, 1)
        if self.for_compressors is not None:
            projected += self.for_compressors(input).split(self.for_compressors.widths, 1)
        compressors = [v4.CompressorWeights(each.ape, each.norm) for each in self.compressors]
        weights = v4.LayerWeights(self.latent_norm, self.key_norm, self.sink, *compressors)
        heads = v4.attend(step, weights, caches, v4.Projected(*projected), self._project_queries)
        groups = heads.flatten(1).chunk(len(self.wo_a), 1)
        parts = [project(group) for project, group in zip(self.wo_a, groups, strict=True)]
        return self.wo_b(parts[0] if len(parts) == 1 else torch.cat(parts, 1))

    def _project_queries(self, latent: Tensor) -> tuple[Tensor, Tensor | None]:
        q, *index_q = self.queries(latent).split(self.queries.widths, 1)
        return q, index_q[0] if index_q else None


class Moe(Loaded):
    def __init__(self, builder: Builder, config: Any, layer: int) -> None:
        super().__init__()
        name, hidden = f"layers.{layer}.ffn", config.hidden_size
        experts, self._top_k = config.n_routed_experts, config.num_experts_per_tok
        self._scoring = (
            SCORES[config.scoring_func],
            1,
            1,
            config.norm_topk_prob,
            float(config.routed_scaling_factor),
        )
        self.add(builder, "gate", f"{name}.gate.weight", experts, hidden, dtype=torch.bfloat16)
        self.register_parameter("hash_table", None)
        self.register_parameter("bias", None)
        if config.mlp_layer_types[layer] == "hash_moe":
            shape = config.vocab_size, self._top_k
            self.add(builder, "hash_table", f"{name}.gate.tid2eid", *shape, dtype=torch.int32)
        else:
            self.add(builder, "bias", f"{name}.gate.bias", experts, dtype=torch.float32)
        limit = max(float(config.swiglu_limit or 0), 0.0)
        self.experts = Experts(builder, name, hidden, config.moe_intermediate_size, experts, limit)

    def load(self, name: str, tensor: Tensor) -> None:
        if name.endswith("tid2eid"):
            check_table(name, tensor, len(self.gate), self._top_k)
        super().load(name, tensor)

    def forward(self, input: Tensor, token_ids: Tensor) -> Tensor:
        hashed = None if self.hash_table is None else token_ids
        choice = ops.route(
            input, self.gate, self._top_k, *self._scoring, None, self.bias, self.hash_table, hashed
        )
        return self.experts(input, *choice)


class Layer(nn.Module):
    def __init__(self, builder: Builder, config: Any, architecture: v4.Architecture, layer: int) -> None:
        super().__init__()
        name = f"layers.{layer}"
        self.before_attention = HyperConnection(builder, config, f"{name}.hc_attn", f"{name}.attn_norm")
        self.attention = Attention(builder, config, architecture, layer)
        self.before_moe = HyperConnection(builder, config, f"{name}.hc_ffn", f"{name}.ffn_norm")
        self.moe = Moe(builder, config, layer)
