"""Sorts slots by expert, and cuts them into chunks whose widened weights and rows fit the scratch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UnsupportedError


class Budget(NamedTuple):
    """In bytes. A chunk has at least one expert."""

    weights: int
    rows: int


# A GPU needs enough tiles in a grouped GEMM to fill it. On a CPU, the weights should stay in the cache.
BUDGETS = {"cuda": Budget(512 << 20, 256 << 20), "cpu": Budget(8 << 20, 64 << 20)}


def has_grouped_gemm(rows: Tensor) -> bool:
    """Elsewhere torch's is a loop that waits for the GPU to learn the groups' sizes."""
    return (
        rows.is_cuda
        and rows.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    )


class Chunk(NamedTuple):
    counts: list[int]  # each expert's rows, none of them 0
    experts: Tensor  # int32, as are the next two
    ends: Tensor  # of each expert's rows
    places: Tensor  # for each row, its expert's place in `experts`
    slots: Tensor  # for each row, token * top_k + choice

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its expert's matrix."""
        if len(self.counts) > 1 and has_grouped_gemm(rows):
            return torch._grouped_mm(rows, matrices, self.ends)
        products = rows.new_empty(len(rows), matrices.shape[2])
        for own, matrix, product in zip(
            rows.split(self.counts), matrices, products.split(self.counts), strict=True
        ):
            torch.mm(own, matrix, out=product)
        return products


class Sorted(NamedTuple):
    slots: Tensor  # by expert. Those that have none come last.
    counts: list[int]

    def chunks(self, most_experts: int, most_rows: int) -> Iterator[Chunk]:
        groups = _grouped(self.counts, most_experts, most_rows)
        table, rows = [], 0
        for group in groups:
            end = 0
            for place, (expert, count) in enumerate(group):
                end += count
                table.append((expert, end, place, count))
            rows += end
        if not table:
            return
        # One copy to the device for all the chunks.
        columns = torch.tensor(table, dtype=torch.int32, device="cpu").T.contiguous()
        experts, ends, places, counts = columns.to(self.slots.device, non_blocking=True)
        places = places.repeat_interleave(counts, output_size=rows)
        entry = row = 0
        for group in groups:
            sizes = [count for _, count in group]
            entries, own = slice(entry, entry + len(group)), slice(row, row + sum(sizes))
            yield Chunk(sizes, experts[entries], ends[entries], places[own], self.slots[own])
            entry, row = entries.stop, own.stop


def _grouped(counts: Sequence[int], most_experts: int, most_rows: int) -> list[list[tuple[int, int]]]:
    """Lists of experts and their rows. Only an expert with more than `most_rows` is in several lists."""
    groups: list[list[tuple[int, int]]] = []
    room = 0
    for expert, count in enumerate(counts):
        for first in range(0, count, most_rows):
            rows = min(most_rows, count - first)
            if rows > room or len(groups[-1]) == most_experts:
                groups.append([])
                room = most_rows
            groups[-1].append((expert, rows))
            room -= rows
    return groups


def sort_slots(ids: Tensor, experts: int, expert_map: Tensor | None, expert_offset: int) -> Sorted:
    """On a GPU this waits once, for the counts."""
    if ids.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("a CUDA graph cannot capture experts' gradients, or experts with an adapter")
    ids = ids.reshape(-1).long()
    if expert_map is None:
        own = ids - expert_offset
    else:
        size = expert_map.numel()
        own = torch.where(ids < size, expert_map.reshape(-1).long()[ids.clamp(0, size - 1)], -1)
    own, slots = torch.where((ids >= 0) & (own >= 0) & (own < experts), own, experts).sort(stable=True)
    starts = torch.searchsorted(own, torch.arange(experts + 1, device=own.device))
    return Sorted(slots, starts.diff().tolist())
