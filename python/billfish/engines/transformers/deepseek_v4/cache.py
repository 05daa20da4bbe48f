"""The cache that a DeepSeek-V4 model keeps between calls."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from ...._tensors import integer
from ....errors import InvalidArgumentError, UnsupportedError
from ....v4 import BLOCK, Architecture, LayerCaches, cache_shapes

RESERVE = 2048


class Storage:
    """Room for `capacity` tokens of each sequence.

    Sequence b has state slot b, and its block j is page j * batch + b. So growing only appends pages.
    """

    def __init__(
        self, architecture: Architecture, devices: Sequence[torch.device], batch: int, capacity: int
    ) -> None:
        self.architecture, self.devices, self.batch = architecture, tuple(devices), batch
        blocks = -(-capacity // BLOCK)
        self.capacity = blocks * BLOCK
        # Inference tensors could not be written by a later call that is outside inference mode.
        with torch.inference_mode(False):
            self.layers = [
                LayerCaches(
                    **{
                        name: torch.empty(
                            batch * (blocks if paged else 1), *shape, dtype=dtype, device=device
                        )
                        for name, (shape, dtype, paged) in cache_shapes(architecture, ratio).items()
                    }
                )
                for ratio, device in zip(architecture.ratios, devices, strict=True)
            ]
            pages = torch.arange(blocks * batch, dtype=torch.int32, device=devices[0])
            self.slots, self.table = pages[:batch], pages.view(blocks, batch).T.contiguous()
            self.lengths = torch.zeros_like(self.slots)

    def fill(self, source: "Storage", tokens: int, sequences: Tensor | None = None) -> None:
        """Copies the first `tokens` of the source's sequences, or of those named. It may be this storage."""
        blocks = -(-tokens // BLOCK)
        for new, old in zip(self._tensors(), source._tensors(), strict=True):
            used = old.unflatten(0, (-1, source.batch))[:blocks]  # a state is like a single block
            if sequences is not None:
                sequences = sequences.to(used.device)
                used = used.index_select(1, sequences)
            new.unflatten(0, (-1, self.batch))[:blocks] = used

    def _tensors(self) -> list[Tensor]:
        return [self.lengths, *(each for layer in self.layers for each in layer if each is not None)]


class Cache(transformers.Cache):
    """FP8 keys and entries, and the compressors' states, with no padding. It grows as needed.

    It starts with room for `reserve` tokens of each sequence. On a GPU, decode steps are recorded in a CUDA
    graph and replayed, unless `graph` is false.
    """

    is_compileable = False
    is_croppable = False

    def __init__(self, reserve: int = RESERVE, *, graph: bool = True) -> None:
        super().__init__(layers=[])
        self.reserve, self.graph = integer("reserve", reserve), bool(graph)
        if self.reserve < 1:
            raise InvalidArgumentError(f"reserve is {reserve}, but must be at least 1")
        self.storage: Storage | None = None
        self.replay: Any = None  # a graphs.Replay on this storage
        self._lengths: list[int] = []  # each sequence's real tokens
        self._columns = 0  # transformers' length, which counts padding
        self._captured = False  # by the user, whose replays advance only the lengths on the device
        self._interrupted = False

    def __repr__(self) -> str:
        return f"<Billfish's DeepSeek-V4 cache, with lengths {self._lengths}>"

    def __len__(self) -> int:
        """Programs test a cache's truth to learn whether it has been filled."""
        return len(self.storage.layers) if self.storage is not None and self._lengths else 0

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return vars(self) | {"replay": None, "_captured": False}

    # What transformers and users call

    @property
    def batch_size(self) -> int:
        return len(self._lengths) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._catch_up()
        return self._columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reset(self) -> None:
        """Empties it, and keeps its memory for a batch of the same size."""
        self._lengths, self._columns, self._interrupted = [], 0, False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._lengths), device="cpu").repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        lengths, old = self.lengths(), self.storage
        if old is None or not lengths:
            return
        chosen = torch.arange(len(lengths), device="cpu")[torch.as_tensor(indices, device="cpu")]
        if chosen.dim() != 1 or len(chosen) == 0:
            raise InvalidArgumentError("indices must be a list of at least one of the cache's sequences")
        new = old
        if len(chosen) != old.batch:
            new = self._allocate(old.architecture, old.devices, len(chosen), old.capacity)
        with self._changing():
            new.fill(old, max(*lengths, 1), chosen)
            self.storage, self._lengths = new, [lengths[each] for each in chosen.tolist()]

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove != 0:
            self.activate_past_recording()

    def activate_past_recording(self, **_: object) -> NoReturn:
        raise UnsupportedError(
            "Billfish's DeepSeek-V4 cache cannot be cropped, since later tokens overwrite its window. "
            "Keep a copy.deepcopy of it to go back to, or use transformers' DynamicCache"
        )

    def update(self, *_arguments: object, **_: object) -> NoReturn:
        raise UnsupportedError(
            "this cache is only for a DeepSeek-V4 model that runs on Billfish's operations"
        )

    get_mask_sizes = update

    # What the forward pass calls

    def lengths(self) -> list[int]:
        """Each sequence's real tokens. An empty cache has no sequences."""
        if self._interrupted:
            raise InvalidArgumentError("a call failed while it was changing this cache, so reset() it")
        self._catch_up()
        return self._lengths

    @contextlib.contextmanager
    def extended(
        self, architecture: Architecture, devices: Sequence[torch.device], counts: list[int], columns: int
    ) -> Iterator[Storage]:
        """Gives room for counts[b] more tokens of sequence b, which the block must write."""
        before = self._lengths or [0] * len(counts)
        after = [length + count for length, count in zip(before, counts, strict=True)]
        storage = self._with_room(architecture, tuple(devices), len(after), max(after))
        with self._changing():
            if not self._lengths:
                storage.lengths.zero_()
            yield storage
            self._lengths, self._columns = after, self._columns + columns

    def lend_to_capture(self, architecture: Architecture, batch: int) -> Storage:
        """For a step in the user's own graph. From now on the storage stays where it is."""
        storage = self.storage
        if storage is None or len(self._lengths) != batch or storage.architecture != architecture:
            raise InvalidArgumentError(
                f"a captured step needs a cache that holds this model's {batch} prompts"
            )
        self._captured = True
        return storage

    def _with_room(
        self, architecture: Architecture, devices: tuple[torch.device, ...], batch: int, tokens: int
    ) -> Storage:
        old = self.storage
        if old is not None and self._lengths and old.architecture != architecture:
            raise InvalidArgumentError("the cache was filled by a model with another config")
        wanted = architecture, devices, batch
        if (
            old is not None
            and (old.architecture, old.devices, old.batch) == wanted
            and tokens <= old.capacity
        ):
            return old
        # Each growth copies the cache and records a new graph, so it adds a quarter.
        capacity = self.reserve if tokens <= self.reserve else tokens + tokens // 4
        new = self._allocate(architecture, devices, batch, capacity)
        if old is not None and self._lengths:
            new.fill(old, max(*self._lengths, 1))
        self.storage = new
        return new

    def _allocate(
        self, architecture: Architecture, devices: Sequence[torch.device], batch: int, capacity: int
    ) -> Storage:
        if self._captured and self.storage is not None:
            raise UnsupportedError(
                f"a CUDA graph has captured this cache, so it must stay at {self.storage.batch} sequences "
                f"of {self.storage.capacity} tokens: give it a larger reserve, or go on with a deep copy"
            )
        self.replay = None
        return Storage(architecture, devices, batch, capacity)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """An exception leaves some layers ahead of others, and the flag set."""
        self._interrupted = True
        yield
        self._interrupted = False

    def _catch_up(self) -> None:
        if self._captured and self.storage is not None and self._lengths:
            lengths = self.storage.lengths.tolist()
            self._lengths, self._columns = lengths, self._columns + lengths[0] - self._lengths[0]
