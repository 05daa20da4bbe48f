"""Groups routing slots by expert, for peers that leave this to the engine.

A slot is token * top_k + choice.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

ONE_LAUNCH_SLOTS = 2048
CHUNK = 1024
MAX_TILE = tl.constexpr(256)


@dataclass(frozen=True)
class Sorted:
    """Each expert's slots take consecutive rows, padded to whole tiles."""

    rows: torch.Tensor  # of each slot
    slots: torch.Tensor  # of each row; padding holds the number of slots
    tile_experts: torch.Tensor
    offsets: torch.Tensor  # each expert's first row, then the number of rows


@triton.jit
def _lay_out(
    expert: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    tile_experts: tl.tensor,
    offsets: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """Writes an expert's offset, padding and tiles, and returns its first row."""
    experts = tl.arange(0, EXPERTS)
    first = tl.sum(tl.where(experts < expert, tl.cdiv(counts, tile), 0))
    count = tl.sum(tl.where(experts == expert, counts, 0))
    tiles = tl.cdiv(count, tile)
    tl.store(offsets, 0, mask=expert == 0)
    tl.store(offsets + expert + 1, (first + tiles) * tile)
    lanes = tl.arange(0, MAX_TILE)
    tl.store(slots + first * tile + count + lanes, total, mask=count + lanes < tiles * tile)
    for done in range(0, tiles, MAX_TILE):
        tl.store(tile_experts + first + done + lanes, expert, mask=done + lanes < tiles)
    return first * tile


@triton.jit(do_not_specialize=["total", "tile"])
def _sort_few(
    ids: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    tile_experts: tl.tensor,
    offsets: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A program for each expert. All count every slot, which is cheaper than a second launch."""
    expert = tl.program_id(0)
    slot = tl.arange(0, SLOTS)
    chosen = tl.load(ids + slot, mask=slot < total, other=0)
    counts = tl.histogram(chosen, EXPERTS) - tl.where(tl.arange(0, EXPERTS) == 0, SLOTS - total, 0)
    first = _lay_out(expert, counts, slots, tile_experts, offsets, total, tile, EXPERTS)
    mine = (chosen == expert) & (slot < total)
    row = first + tl.cumsum(mine.to(tl.int32)) - 1
    tl.store(rows + slot, row, mask=mine)
    tl.store(slots + row, slot, mask=mine)


@triton.jit(do_not_specialize=["total"])
def _count_chunks(
    ids: tl.tensor,
    ranks: tl.tensor,
    table: tl.tensor,
    total: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A program for each chunk of slots, with counters of its own so that a hot expert is no bottleneck."""
    counters = table + tl.program_id(0) * EXPERTS
    tl.store(counters + tl.arange(0, EXPERTS), 0)
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    chosen = tl.load(ids + slot, mask=slot < total, other=0)
    tl.debug_barrier()
    rank = tl.atomic_add(counters + chosen, 1, mask=slot < total, sem="relaxed")
    tl.store(ranks + slot, rank, mask=slot < total)


@triton.jit(do_not_specialize=["total", "tile"])
def _place_chunks(
    ids: tl.tensor,
    ranks: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    tile_experts: tl.tensor,
    offsets: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Program n lays out expert n and places chunk n, where those exist."""
    index = tl.program_id(0)
    chunks = tl.cdiv(total, SLOTS)
    experts = tl.arange(0, EXPERTS)
    counts = tl.zeros([EXPERTS], tl.int32)
    earlier = tl.zeros([EXPERTS], tl.int32)
    for done in range(0, chunks, 16):
        chunk = done + tl.arange(0, 16)[:, None]
        part = tl.load(table + chunk * EXPERTS + experts[None, :], mask=chunk < chunks, other=0)
        counts += tl.sum(part, 0)
        earlier += tl.sum(tl.where(chunk < index, part, 0), 0)
    if index < EXPERTS:
        _lay_out(index, counts, slots, tile_experts, offsets, total, tile, EXPERTS)
    if index < chunks:
        padded = tl.cdiv(counts, tile) * tile
        slot = index * SLOTS + tl.arange(0, SLOTS)
        chosen = tl.load(ids + slot, mask=slot < total, other=0)
        rank = tl.load(ranks + slot, mask=slot < total, other=0)
        row = tl.gather(tl.cumsum(padded) - padded + earlier, chosen, 0) + rank
        tl.store(rows + slot, row, mask=slot < total)
        tl.store(slots + row, slot, mask=slot < total)


def sort_slots(ids: torch.Tensor, experts: int, tile: int = 1) -> Sorted:
    total, bins = ids.numel(), triton.next_power_of_2(experts)  # Triton's tensors have no other sizes
    tiles = total // tile + min(total, experts)
    result = Sorted(*(ids.new_empty(size) for size in (total, tiles * tile, tiles, bins + 1)))
    outputs = result.rows, result.slots, result.tile_experts, result.offsets
    if total <= ONE_LAUNCH_SLOTS:
        _sort_few[(experts,)](ids, *outputs, total, tile, bins, max(128, triton.next_power_of_2(total)))
    else:
        chunks = triton.cdiv(total, CHUNK)
        ranks, table = ids.new_empty(total), ids.new_empty((chunks, bins))
        _count_chunks[(chunks,)](ids, ranks, table, total, bins, CHUNK, num_warps=8)
        _place_chunks[(max(chunks, experts),)](
            ids, ranks, table, *outputs, total, tile, bins, CHUNK, num_warps=8
        )
    return replace(result, offsets=result.offsets[: experts + 1])
