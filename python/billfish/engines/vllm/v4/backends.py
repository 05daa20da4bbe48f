"""What V4's layers share in a step. It is built before the step, in fixed buffers for graphs to read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.models.deepseek_v4.compressor import CompressorBackend
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend
from vllm.v1.attention.backends.mla.sparse_swa import (
    DeepseekSparseSWABackend,
    DeepseekSparseSWAMetadataBuilder,
)


class Entries(NamedTuple):
    """Of a cache of compressed entries."""

    table: Tensor
    counts: Tensor  # how many entries each row can see
    positions: Tensor  # where the entry that a row would complete begins
    max_length: int


class State(NamedTuple):
    """Of a compressor's state. vLLM keeps it in pages, and `ops.compress` reads a ring for each sequence."""

    positions: Tensor
    query_starts: Tensor
    slots: Tensor  # each sequence's number, or -1 for padding
    sources: tuple[Tensor, Tensor, Tensor]  # indices that gather the rings from [pages, rows, 2, width]
    targets: tuple[Tensor, Tensor]  # each row's page, and its place there


class _Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # vLLM's builder for the window expects decoding sequences first, and leaves it to others to ask.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        self._buffers: dict[str, Tensor] = {}

    def _kept(self, name: str, values: Tensor, most: int) -> Tensor:
        """At the same address in every step. `most` bounds the first dimension."""
        if name not in self._buffers:
            with torch.inference_mode(False):
                self._buffers[name] = values.new_zeros(most, *values.shape[1:])
        return self._buffers[name][: len(values)].copy_(values)

    def _by_row(self, name: str, values: Tensor) -> Tensor:
        return self._kept(name, values, self.vllm_config.scheduler_config.max_num_batched_tokens)

    def _positions(self, common: Any) -> Tensor:
        """From the device, since the host's lengths are only bounds under speculation. -1 marks padding."""
        rows = torch.arange(common.num_actual_tokens, dtype=torch.int32, device=self.device)
        ends = common.query_start_loc[1 : common.num_reqs + 1]
        sequences = torch.searchsorted(ends, rows, right=True).clamp_(max=common.num_reqs - 1)
        positions = (common.seq_lens[: common.num_reqs] - ends)[sequences] + rows
        return positions.masked_fill_(common.slot_mapping[: len(rows)] < 0, -1)


class EntriesBuilder(_Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Entries:
        common, ratio = common_attn_metadata, self.kv_cache_spec.tokens_per_state
        seen = self._positions(common) + 1
        counts = self._by_row("counts", seen // ratio)
        starts = self._by_row("starts", (seen - ratio).clamp_(min=0))
        return Entries(common.block_table_tensor, counts, starts, common.max_seq_len)


class StateBuilder(_Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> State:
        common, page = common_attn_metadata, self.kv_cache_spec.block_size
        ring = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]].sliding_window
        positions, starts = self._positions(common), common.query_start_loc[: common.num_reqs + 1]
        first = positions[starts[:-1].clamp(max=len(positions) - 1)]
        numbers = torch.arange(common.num_reqs, dtype=torch.int32, device=self.device)
        # A dummy run has no slots, but may have live sequences' tables, and must not write through them.
        slots = numbers.masked_fill_((first < 0) | (starts[1:] == starts[:-1]), -1)

        last = first[:, None].long() - 1
        earlier = (last - (last - torch.arange(ring, device=self.device)) % ring).clamp_(min=0)
        pages = common.block_table_tensor[: common.num_reqs].gather(1, earlier // page).long().clamp_(min=0)
        # Padding goes to page 0, which vLLM gives to no sequence.
        targets = common.slot_mapping[: len(positions)].clamp(min=0)
        return State(
            self._by_row("positions", positions),
            starts,
            self._by_row("slots", slots),
            (
                self._by_row("source_pages", pages)[:, None],
                self._by_row("source_rows", earlier % page)[:, None],
                self._kept("halves", torch.arange(2, device=self.device), 2)[:, None],
            ),
            (self._by_row("target_pages", targets // page), self._by_row("target_rows", targets % page)),
        )


class WindowBuilder(DeepseekSparseSWAMetadataBuilder):
    def build_tile_scheduler(self, num_decode_tokens: int) -> Any:
        """FlashMLA's schedule is not needed."""
        return super().build_tile_scheduler(0)


class WindowBackend(DeepseekSparseSWABackend):
    get_builder_cls = staticmethod(lambda: WindowBuilder)


class EntriesBackend(DeepseekV4SparseMLABackend):
    get_name = staticmethod(lambda: "BILLFISH_DSV4")
    get_builder_cls = staticmethod(lambda: EntriesBuilder)
    supports_compute_capability = staticmethod(lambda capability: capability.major >= 8)


class IndexKeysBackend(DeepseekV4IndexerBackend):
    get_builder_cls = staticmethod(lambda: EntriesBuilder)


class StateBackend(CompressorBackend):
    get_builder_cls = staticmethod(lambda: StateBuilder)
