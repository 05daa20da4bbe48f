"""What every layer of one forward pass shares. Nothing here waits for the device, so a graph can hold it."""

import functools
from typing import Any

import torch
from torch import Tensor

from .architecture import BLOCK, DENSE_RATIO, INDEXED_RATIO, Architecture

_RATIOS = (INDEXED_RATIO, DENSE_RATIO)


@functools.cache
def _rotary(architecture: Architecture, device: torch.device) -> tuple[Tensor, Tensor]:
    """For tokens in both kinds of layer, and then for entries, which turn as their first token does."""
    frequencies = [architecture.frequencies, *[architecture.compressed_frequencies] * 3]
    offsets = [0, 0, *(1 - ratio for ratio in _RATIOS)]
    return (
        torch.tensor(offsets, dtype=torch.int32, device=device)[:, None, None],
        torch.tensor(frequencies, dtype=torch.float32, device=device)[:, None],
    )


class Step:
    """Sequence b has the rows from query_starts[b] to query_starts[b + 1], at consecutive `positions`.

    Its window and compressors are in state_slots[b], which is negative for padding, and table[b] lists its
    blocks. Without `query_starts` each sequence has one row. `max_length` bounds every position + 1, also in
    replays of a graph. The ranks of `group` must all make the same step, and share the indexer's rows.
    """

    def __init__(
        self,
        architecture: Architecture,
        positions: Tensor,
        query_starts: Tensor | None,
        state_slots: Tensor,
        table: Tensor,
        *,
        max_length: int | None = None,
        group: Any = None,
    ) -> None:
        self.architecture, self.group = architecture, group
        self.positions, self.state_slots, self.table = positions.int(), state_slots.int(), table.int()
        self.max_length = table.shape[1] * BLOCK
        if max_length is not None:
            self.max_length = min(self.max_length, max_length)
        # Until a sequence has more entries than the indexer keeps, it keeps them all and needs no queries.
        self.selects = self.max_length // INDEXED_RATIO > architecture.top_k

        offsets, frequencies = _rotary(architecture, positions.device)
        angles = (self.positions[:, None] + offsets) * frequencies
        plain, compressed, *of_entries = torch.cat((angles.cos(), angles.sin()), -1)
        self.rotations = {0: plain, **dict.fromkeys(_RATIOS, compressed)}
        self.entry_rotations = dict(zip(_RATIOS, of_entries, strict=True))

        self.sequences: Tensor | None = None
        if query_starts is None:
            self.query_starts, row_slots = self._range(len(positions) + 1), self.state_slots
        else:
            self.query_starts = query_starts.int()
            self.sequences = _bin_of(self._range(len(positions)), self.query_starts[:-1])
            row_slots = self.state_slots[self.sequences]
        seen = (self.positions + 1) * (row_slots >= 0)
        self.entry_counts = {ratio: seen // ratio for ratio in _RATIOS}
        self.window_lengths = seen.clamp(max=architecture.window)

        # A padding row's slots are negative, since its state slot is.
        ring, first = architecture.ring, seen - self.window_lengths
        ring_starts = row_slots * ring
        self.ring_slots = ring_starts + self.positions % ring
        if self.sequences is None:
            self.window_indices = (
                ring_starts[:, None] + (first[:, None] + self._range(architecture.window)) % ring
            )
        else:
            self._lay_out_chunks(self.sequences, first)

    def _range(self, end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=self.positions.device)

    def _lay_out_chunks(self, sequences: Tensor, first: Tensor) -> None:
        """A chunk overwrites ring entries that its first rows need, so they attend to scratch pages.

        A sequence's pages start as copies of its ring. That puts its old keys in order across the first two,
        and the chunk's keys are written after them.
        """
        ring, starts, tokens = self.architecture.ring, self.query_starts, len(self.positions)
        spare = 3  # the page before the chunk, and a part of one at each end
        first_pages = starts[:-1] // ring + spare * self._range(len(self.state_slots))
        pages = self._range(tokens // ring + spare * len(self.state_slots))
        self.scratch_sources = self.state_slots[_bin_of(pages, first_pages)].clamp(min=0)

        rows = self._range(tokens)
        chunk_starts = self.positions - (rows - starts[sequences])
        origins = (first_pages[sequences] + 1 - chunk_starts // ring) * ring  # where position 0 would be
        self.scratch_slots, self.window_starts = origins + self.positions, origins + first
        # Rows that share a ring slot would race for it.
        self.ring_slots = self.ring_slots.masked_fill(rows + ring < starts[sequences + 1], -1)


def _bin_of(numbers: Tensor, starts: Tensor) -> Tensor:
    return torch.searchsorted(starts, numbers, right=True, out_int32=True) - 1
