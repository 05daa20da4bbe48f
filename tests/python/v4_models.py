"""The random DeepSeek-V4 models that tests share, and transformers' own way of running them."""

import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from billfish import ops, v4
from billfish.v4 import selection
from test_kv_cache import decoded

from bench.models import random_model

_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def published(**changes):
    """One layer of each ratio, the first with a hashed router. Tests must not change the folder."""
    settings = random_model.V4_TINY | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]} | changes
    return random_model.write_v4(Path(tempfile.mkdtemp(dir=_SCRATCH.name)), **settings)


def tokens(count, seed=0):
    return torch.randint(2, 512, (count,), generator=torch.Generator().manual_seed(seed))


def dequantised(folder, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
        experts_implementation="eager",
    )
    return (model.float() if dtype == torch.float32 else model).cpu().requires_grad_(False)


@contextlib.contextmanager
def own_choices(model):
    """Gathers the entries and experts that transformers' modules choose for one sequence, by layer."""
    entries, experts = {}, {}
    with contextlib.ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            keep = functools.partial(_keep, experts, number, 2)
            hooks.enter_context(layer.mlp.gate.register_forward_hook(keep))
            if indexer := getattr(layer.self_attn.compressor, "indexer", None):
                hooks.enter_context(
                    indexer.register_forward_hook(functools.partial(_keep, entries, number, 0))
                )
        yield {"entries": entries, "experts": experts}


def _keep(choices, layer, place, _module, _inputs, output):
    choices[layer] = output[place]


class Choices:
    """Gathers the entries and experts that Billfish chooses, and the keys that it caches, over any calls.

    A graph's replays escape it.
    """

    def __init__(self, model):
        self._layers, self._top_k = model.config.num_hidden_layers, model.config.index_topk
        self._calls = []  # one for each layer of each pass

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        for owner, name, wrapper in (
            (v4, "attend", self._attend),
            (ops, "store_keys", self._store_keys),
            (selection, "choose_entries", self._choose_entries),
            (ops, "route", self._route),
        ):
            patch = mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name)))
            self._patches.enter_context(patch)
        return self

    def __exit__(self, *_):
        self._patches.close()

    def of(self, sequence):
        """The keywords for Oracle.run."""
        choices = {"entries": {}, "experts": {}, "keys": {}}
        for layer in range(self._layers):
            calls = self._calls[layer :: self._layers]
            for kind in choices.keys() & calls[0].keys():
                choices[kind][layer] = torch.cat([call[kind][call["slots"] == sequence] for call in calls])
            if "compressed" in calls[0]:
                compressed = [call["compressed"][call["completing"] == sequence] for call in calls]
                choices["keys"][layer] = torch.cat([choices["keys"][layer], *compressed])
        return choices

    def _attend(self, attend, step, weights, caches, *rest):
        positions = step.positions.cpu().clone()
        sequences = torch.arange(len(positions)) if step.sequences is None else step.sequences.cpu()
        call = {"slots": step.state_slots.cpu()[sequences]}
        if weights.index_compressor is not None:  # all of them, unless the indexer runs
            every = torch.arange(self._top_k)
            call["entries"] = torch.where(every < (positions[:, None] + 1) // 4, every, -1)
        self._calls.append(call)
        output = attend(step, weights, caches, *rest)
        if weights.compressor is not None:
            ratio = len(weights.compressor.ape)
            last = (positions + 1) % ratio == 0
            pages, inverse = step.table.cpu()[sequences, positions // v4.BLOCK][last].unique(
                return_inverse=True
            )
            places = inverse * (v4.BLOCK // ratio) + positions[last] % v4.BLOCK // ratio
            call["completing"] = call["slots"][last]
            call["compressed"] = decoded(caches.entries[pages])[places] if last.any() else torch.empty(0, 512)
        return output

    def _store_keys(self, store_keys, key, norm, rotations, *rest, **named):
        """The window keeps only the last keys, so they are all stored a second time."""
        pages = key.new_zeros(len(key), 2, 584, dtype=torch.uint8)
        slots = torch.arange(len(key), dtype=torch.int32, device=key.device)
        store_keys(key, norm, rotations, pages, slots, eps=named["eps"])
        self._calls[-1]["keys"] = decoded(pages)[: len(key)]
        return store_keys(key, norm, rotations, *rest, **named)

    def _choose_entries(self, choose_entries, *arguments):
        chosen = choose_entries(*arguments)
        self._calls[-1]["entries"] = chosen.cpu().long()
        return chosen

    def _route(self, route, *arguments):
        chosen, weights = route(*arguments)
        self._calls[-1]["experts"] = chosen.cpu().long()
        return chosen, weights
