"""vLLM's attention layer, with its own parameters, caches and window, on Billfish's operations."""

from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.distributed.parallel_state import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4Indexer

from .... import ops, v4
from ....errors import UnsupportedError
from ....v4 import selection
from ....v4.architecture import HEAD, INDEX_HEAD, INDEXED_RATIO
from ... import announce_once
from .backends import Entries, EntriesBackend, IndexKeysBackend, State, StateBackend, WindowBackend


class _Indexer(DeepseekV4Indexer):
    """It only holds parameters and caches."""

    def _get_attn_cls(self) -> Any:
        return lambda *_arguments, **_keywords: None  # vLLM's demands DeepGEMM


def _refuse_unsupported(config: Any) -> None:
    parallel, dtype = config.parallel_config, config.model_config.dtype
    for is_present, words in (
        (dtype != torch.bfloat16, f"{dtype} activations (pass --dtype bfloat16)"),
        (parallel.decode_context_parallel_size > 1, "--decode-context-parallel-size"),
        (parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size"),
        (config.attention_config.hisparse_config, "HiSparse"),
        (config.lora_config, "LoRA"),
    ):
        if is_present:
            raise UnsupportedError(f"Billfish's DeepSeek-V4 attention does not support {words}")


class Attention(DeepseekV4Attention):
    backend_cls, swa_backend_cls = EntriesBackend, WindowBackend

    def __init__(self, vllm_config: Any, *arguments: Any, **keywords: Any) -> None:
        _refuse_unsupported(vllm_config)
        self._architecture = v4.Architecture.from_config(vllm_config.model_config.hf_config.to_dict())
        self._most_sequences = vllm_config.scheduler_config.max_num_seqs
        # vLLM's constructors list their kernels to be compiled at start-up, and some do not compile here.
        kernels = vllm_config.kernel_config
        warms_up, kernels.enable_jit_warmup = kernels.enable_jit_warmup, False
        try:
            super().__init__(vllm_config, *arguments, **keywords)
        finally:
            kernels.enable_jit_warmup = warms_up
        # DeepSeek's own code also has wo_a in bf16, which holds its FP8 values exactly.
        DequantLinearMethod.wrap(self.wo_a)
        self.kv_norm.forward = lambda key: key  # store_keys applies it. DSpark calls the two in turn.
        for compressor in self._compressors():
            compressor.state_cache.get_attn_backend = lambda: StateBackend
        if self.indexer is not None:
            self.indexer.k_cache.get_attn_backend = lambda: IndexKeysBackend
        announce_once("vLLM's DeepSeek-V4 has Billfish's attention, indexer and compressors")

    def _get_indexer_cls(self, vllm_config: Any) -> Any:
        return _Indexer

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _compressors(self) -> list[Any]:
        return [
            each for each in (self.compressor, self.indexer and self.indexer.compressor) if each is not None
        ]

    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: None = None) -> Tensor:
        heads = self._alloc_attn_out(len(hidden_states), hidden_states)
        self._attend(positions, heads, *self._run_parallel_input_projections(hidden_states))
        return self._o_proj(heads, positions)

    def _o_proj(self, o: Tensor, positions: Tensor) -> Tensor:
        """Attention has already undone RoPE."""
        groups, weight = self.n_local_groups, self.wo_a.weight
        by_group = o.view(len(o), groups, weight.shape[1]).transpose(0, 1)
        products = torch.bmm(by_group, weight.view(groups, self.o_lora_rank, -1).mT)
        return self.wo_b(products.transpose(0, 1).flatten(1))

    def store_keys(self, key: Tensor, positions: Tensor, slots: Tensor, **latent: Tensor) -> Tensor | None:
        rotations, cache = self.rotary_emb.cos_sin_cache[positions], self.swa_cache_layer.kv_cache
        return ops.store_keys(key, self.kv_norm.weight, rotations, cache, slots.int(), eps=self.eps, **latent)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _attend(self, positions: Tensor, heads: Tensor, *projections: Any) -> None:
        """All that depends on the batch. A piecewise graph runs it eagerly, so it writes `heads` in place."""
        metadata = get_forward_context().attn_metadata
        if not isinstance(metadata, dict):
            self._take_peak_memory(heads.zero_())
            return
        window = metadata[self.swa_cache_layer.prefix]
        tokens = window.num_decode_tokens + window.num_prefill_tokens
        heads[tokens:].zero_()
        listed: list[Any] = [None if each is None else each[:tokens] for each in (positions, *projections)]
        positions, joined, *scores, index_weights = listed
        latent, key = joined.split([self.q_lora_rank, HEAD], dim=1)
        latent = self.store_keys(
            key, positions, window.slot_mapping[:tokens], latent=latent, latent_norm=self.q_norm.weight
        )
        for compressor, own in zip(self._compressors(), scores, strict=False):
            self._compress(
                compressor, own, metadata[compressor.k_cache_prefix], metadata[compressor.state_cache.prefix]
            )

        rotations = self.rotary_emb.cos_sin_cache[positions]
        q, chosen = self._queries(latent, rotations, index_weights, window, metadata)
        for rows, indices, lengths in (
            (slice(window.num_decode_tokens), window.decode_swa_indices, window.decode_swa_lens),
            (slice(window.num_decode_tokens, tokens), window.prefill_swa_indices, window.prefill_swa_lens),
        ):
            if indices is None or len(indices) == 0:
                continue
            keys = [ops.Keys(self.swa_cache_layer.kv_cache, indices[:, 0], lengths)]
            if self.compressor is not None:
                entries = metadata[self.prefix]
                own = None if chosen is None else chosen[rows]
                keys.append(ops.Keys(self.kv_cache, own, entries.counts[rows], entries.table))
            sequences = window.token_to_req_indices[rows]
            ops.sparse_attention_with_statistics(
                q[rows], keys, self.scale, self.attn_sink, sequences, rotations[rows], out=heads[rows]
            )

    def _queries(
        self, latent: Tensor, rotations: Tensor, index_weights: Tensor, window: Any, metadata: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """Also each row's entries, unless it attends to them all."""
        q = self.wq_b(latent).view(len(latent), self.n_local_heads, HEAD)
        keys = self.indexer and metadata[self.indexer.k_cache.prefix]
        # vLLM captures a graph with the greatest length.
        if keys is None or keys.max_length // INDEXED_RATIO <= self._architecture.top_k:
            return ops.rotate_queries(q, rotations, eps=self.eps)[0], None
        index_q = self.indexer.wq_b(latent)[0].view(len(latent), self.indexer.n_head, INDEX_HEAD)
        q, index_q, index_weights = ops.rotate_queries(
            q, rotations, eps=self.eps, index_q=index_q, index_weights=index_weights
        )
        ranks = get_tp_group()
        step = SimpleNamespace(
            architecture=self._architecture,
            max_length=keys.max_length,
            entry_counts={INDEXED_RATIO: keys.counts},
            sequences=window.token_to_req_indices[: len(q)],
            table=keys.table,
            group=ranks.device_group if ranks.world_size > 1 and window.num_prefills > 0 else None,
        )
        cache = self.indexer.k_cache.kv_cache
        return q, selection.choose_entries(cast(v4.Step, step), index_q, index_weights, cache)

    def _compress(self, compressor: Any, scores: Tensor, entries: Entries, state: State) -> None:
        """The pages hold what vLLM's own compressor keeps there, so prefix caching and speculation follow."""
        pages, (values, gates) = compressor.state_cache.kv_cache, scores.chunk(2, dim=1)
        rings = pages.unflatten(2, (2, -1))[state.sources].flatten(1, 2)
        cache = self.kv_cache if compressor is self.compressor else self.indexer.k_cache.kv_cache
        ops.compress(
            [ops.Compressor(values, gates, compressor.ape, compressor.norm.weight, rings, cache)],
            self.rotary_emb.cos_sin_cache[entries.positions],
            state.positions,
            state.query_starts,
            state.slots,
            entries.table,
            eps=self.eps,
        )
        gates += compressor.ape[state.positions % self.compress_ratio]
        pages[state.targets] = scores

    def _take_peak_memory(self, heads: Tensor) -> None:
        """vLLM sizes its caches by what is left after a run that has no batch."""
        size = 2 * heads.nbytes  # the queries, before and after RoPE
        for each in self._compressors():
            size += 4 * self._most_sequences * each.state_cache.sliding_window * each.state_cache.state_dim
        if self.indexer is not None:
            rows = 3 * self.indexer.n_head * INDEX_HEAD + 8 * self._architecture.top_k
            size += selection.LOGITS_BYTES + len(heads) * rows
        heads.new_empty(size, dtype=torch.uint8)

    def forward_mqa(self, *_arguments: object) -> None:
        raise UnsupportedError("Billfish's attention has no separate step for this; call forward")
