"""From transformers' padded batches to chunks of real tokens, and back. Padding is never computed."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ....errors import InvalidArgumentError

# This bounds the activations of a prompt of any length. V4-Flash's queries take 64 KiB a token.
CHUNK = 4096


class Chunk(NamedTuple):
    rows: slice  # among the batch's real tokens
    positions: Tensor
    query_starts: Tensor
    sequences: Tensor  # those that have rows in it
    max_length: int


class Batch:
    """Which of a call's [sequences, columns] tokens are real. It waits for the device to read a mask."""

    def __init__(self, shape: tuple[int, int], mask: Tensor | None, lengths: list[int], past: int) -> None:
        """The cache has `lengths` real tokens in `past` columns."""
        self.shape, (sequences, columns) = shape, shape
        if lengths and len(lengths) != sequences:
            raise InvalidArgumentError(
                f"the input has {sequences} sequences, but the cache has {len(lengths)}"
            )
        self._lengths, self.counts = lengths or [0] * sequences, [columns] * sequences
        self._real: Tensor | None = None  # on the host, if there is padding
        if mask is None:
            return
        if mask.shape != (sequences, past + columns):
            raise InvalidArgumentError(
                f"attention_mask has shape {list(mask.shape)}, but must be [{sequences}, {past + columns}], "
                f"for {past} cached tokens and {columns} new ones"
            )
        real = mask != 0
        both = torch.cat([real[:, :past].sum(1, keepdim=True), real[:, past:]], 1).cpu()
        if both[:, 0].tolist() != self._lengths:
            raise InvalidArgumentError(
                f"attention_mask keeps {both[:, 0].tolist()} of the cached tokens, but the cache was filled "
                f"with {self._lengths}, and cannot drop or add any"
            )
        if not both[:, 1:].all():
            self._real, self.counts = both[:, 1:].bool(), both[:, 1:].sum(1).tolist()

    @property
    def is_decode_step(self) -> bool:
        return self.shape[1] == 1 and self._real is None

    def has_positions(self, position_ids: Tensor) -> bool:
        """Whether they count each sequence's real tokens."""
        if position_ids.dim() != 2 or position_ids.shape not in (self.shape, (1, self.shape[1])):
            return False
        return bool(torch.equal(self.packed(position_ids.cpu().expand(self.shape)).long(), self._places()[1]))

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self._real is None else padded[self._real.to(padded.device)]

    def padded(self, rows: Tensor) -> Tensor:
        """Padding repeats the last real token, or is 0. So the last column predicts the next token."""
        if self._real is None:
            return rows.unflatten(0, self.shape)
        numbers = self._real.flatten().cumsum(0).view(self.shape) * (self._real.cumsum(1) > 0)
        return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])[numbers.to(rows.device)]

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        owners, positions = self._places()
        for first in range(0, len(owners), CHUNK):
            rows = slice(first, first + CHUNK)
            sequences, counts = owners[rows].unique_consecutive(return_counts=True)
            parts = positions[rows], torch.nn.functional.pad(counts.cumsum(0), (1, 0)), sequences
            # A copy that blocked would keep the host from queueing this chunk while the last one runs.
            on_device = (each.int().to(device, non_blocking=True) for each in parts)
            yield Chunk(rows, *on_device, int(positions[rows].max()) + 1)  # type: ignore[call-arg]

    def _places(self) -> tuple[Tensor, Tensor]:
        """Each real token's sequence and position."""
        counts, lengths = torch.tensor([self.counts, self._lengths], device="cpu")
        owners = torch.repeat_interleave(counts)
        return owners, torch.arange(len(owners), device="cpu") + (lengths + counts - counts.cumsum(0))[owners]
