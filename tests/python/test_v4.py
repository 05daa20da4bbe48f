"""billfish.v4 under a small engine of the tests' own, against the uncached oracle.

The projections are the oracle's, so that only what `attend` does can differ.
"""

import dataclasses
import datetime
import functools
import itertools
import json
import math
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import billfish
import plain
import torch
import transformers
import v4_models
import v4_oracle
from billfish import v4
from billfish.v4 import selection

from bench.models import random_model

LAYERS = {0: 0, 4: 1, 128: 2}  # by ratio
LENGTH, SLOTS, BLOCKS = 300, 3, 8
# With bf16 activations the oracle rounds keys to the same FP8 values, so only the last roundings differ.
TOLERANCE = 0.01


@functools.cache
def oracle():
    return v4_oracle.Oracle(v4_models.published(), dataclasses.replace(v4_oracle.CACHED, activations=True))


@functools.cache
def inputs(sequence):
    source = torch.Generator().manual_seed(sequence)
    return torch.randn(LENGTH, oracle().config["hidden_size"], generator=source).bfloat16().double()


class Engine:
    """One layer. Its caches start as NaNs, and its sequences' blocks are interleaved."""

    def __init__(self, ratio, device, group=None):
        self.ratio, self.device, self.group = ratio, device, group
        self.architecture = v4.Architecture.from_config(oracle().config)
        self.caches = v4.LayerCaches(
            **{name: self._poisoned(each) for name, each in v4.cache_shapes(self.architecture, ratio).items()}
        )
        self.table = torch.tensor([[5, 1], [2, 7], [6, 3]])
        self.weights = v4.LayerWeights(
            self._tensor("q_norm.weight").bfloat16(),
            self._tensor("kv_norm.weight").bfloat16(),
            self._tensor("attn_sink"),
            *(
                v4.CompressorWeights(self._tensor(f"{name}.ape"), self._tensor(f"{name}.norm.weight"))
                for name in self._compressors()
            ),
        )
        names = ["wq_a", "wkv", "wq_b", "wo_a", "wo_b"]
        names += [f"{name}.{each}" for name in self._compressors() for each in ("wkv", "wgate")]
        names += ["indexer.weights_proj", "indexer.wq_b"] * (ratio == 4)
        self._matrices = {name: self._tensor(f"{name}.weight").T for name in names}

    def _poisoned(self, cache):
        fill = 255 if cache.dtype == torch.uint8 else math.nan
        shape = (BLOCKS if cache.paged else SLOTS, *cache.shape)
        return torch.full(shape, fill, dtype=cache.dtype, device=self.device)

    def _tensor(self, name):
        return oracle().tensor(f"layers.{LAYERS[self.ratio]}.attn.{name}").float().to(self.device)

    def _compressors(self):
        return {0: [], 4: ["compressor", "indexer.compressor"], 128: ["compressor"]}[self.ratio]

    def arguments(self, chunks):
        """A chunk is (sequence, slot, first, end). One with a negative slot is padding."""
        slots = torch.tensor([slot for _, slot, _, _ in chunks])
        tensors = (
            torch.cat([inputs(sequence)[first:end] for sequence, _, first, end in chunks]).float(),
            torch.cat([torch.arange(first, end) for _, _, first, end in chunks]),
            torch.tensor([0, *itertools.accumulate(end - first for _, _, first, end in chunks)]),
            slots,
            self.table[slots],
        )
        return [each.to(self.device) for each in tensors]

    def forward(self, x, positions, starts, slots, table, max_length=None):
        starts = None if len(x) == len(slots) else starts
        step = v4.Step(
            self.architecture, positions, starts, slots, table, max_length=max_length, group=self.group
        )
        matrices = self._matrices
        projected = v4.Projected(
            (x @ matrices["wq_a"]).bfloat16(),
            (x @ matrices["wkv"]).bfloat16(),
            *(x @ matrices[f"{name}.{each}"] for name in self._compressors() for each in ("wkv", "wgate")),
            *([x @ matrices["indexer.weights_proj"]] if self.ratio == 4 else []),
        )

        def queries(latent):
            names = ("wq_b", "indexer.wq_b")
            return [(latent.float() @ matrices[n]).bfloat16() if n in matrices else None for n in names]

        heads = v4.attend(step, self.weights, self.caches, projected, queries).float()
        groups = oracle().config["o_groups"]
        wo_a = matrices["wo_a"].unflatten(1, (groups, -1))
        return (
            torch.einsum("tgk,kgn->tgn", heads.view(len(x), groups, -1), wo_a).flatten(1) @ matrices["wo_b"]
        )

    def run(self, chunks):
        return self.forward(*self.arguments(chunks), max_length=max(end for *_, end in chunks))


class Recorder:
    """Gathers each sequence's outputs and chosen entries, and holds them to the oracle."""

    def __init__(self, case, ratio):
        self._case, self._ratio, self._rows, self._chosen = case, ratio, {}, None
        choose = selection.choose_entries

        def spy(*arguments):
            self._chosen = choose(*arguments)
            return self._chosen

        case.enterContext(mock.patch.object(selection, "choose_entries", spy))

    def add(self, chunks, output, replayed=False):
        places = [(sequence, slot, t) for sequence, slot, first, end in chunks for t in range(first, end)]
        # Without a top-k, every complete entry is kept.
        every = torch.arange(oracle().config["index_topk"])
        chosen = None if self._chosen is None else self._chosen.cpu()
        for row, ((sequence, slot, t), values) in enumerate(zip(places, output.cpu(), strict=True)):
            entries = every.masked_fill(every >= (t + 1) // 4, -1) if chosen is None else chosen[row].long()
            if slot >= 0:
                self._rows.setdefault(sequence, []).append((values, entries))
            else:
                self._case.assertTrue(values.isfinite().all())
        self._chosen = self._chosen if replayed else None

    def check(self):
        layer = LAYERS[self._ratio]
        for sequence, rows in self._rows.items():
            actual, entries = map(torch.stack, zip(*rows, strict=True))
            trace = v4_oracle.Trace(entries={layer: entries})
            expected = oracle().attention(layer, inputs(sequence)[: len(rows)], trace)
            self._case.assertLess(v4_oracle.row_errors(actual, expected).max(), TOLERANCE)
            if self._ratio == 4:
                self._case.assertLess(v4_oracle.shortfall(trace.entry_scores[layer], entries).max(), 0.05)


def cut(sequence, slot, *ends):
    return [(sequence, slot, first, end) for first, end in itertools.pairwise((0, *ends))]


class OnCpu(unittest.TestCase):
    device = "cpu"

    def follow(self, steps, ratios=LAYERS):
        for ratio in ratios:
            with self.subTest(ratio=ratio):
                engine, recorder = Engine(ratio, self.device), Recorder(self, ratio)
                for chunks in steps:
                    recorder.add(chunks, engine.run(chunks))
                recorder.check()

    def test_a_whole_prompt(self):
        self.follow([cut(0, 1, LENGTH)])

    def test_chunks_that_end_anywhere_and_decoding_across_each_boundary(self):
        ends = (1, 2, 3, 4, 5, 66, 67, 68, 69, 126, 127, 128, 129, 131, 254, 255, 256, 257, 262, LENGTH)
        self.follow([[chunk] for chunk in cut(0, 2, *ends)])

    def test_a_chunk_that_wraps_the_ring_and_then_decoding(self):
        self.follow([[chunk] for chunk in cut(0, 0, 7, 290, 291, 292)])

    def test_ragged_batches_with_padding(self):
        padding = [(2, -1, 0, 1)] * 4
        sequences = cut(0, 2, 130, 131, 132, 259), padding, cut(1, 0, 3, 127, 128, 129)
        self.follow([list(chunks) for chunks in zip(*sequences, strict=True)])

    def test_a_slot_keeps_nothing_of_its_last_sequence(self):
        self.follow([[chunk] for chunk in (*cut(0, 1, 135), *cut(1, 1, 1, 2, 3, 4, 130))])

    def test_logits_in_several_parts(self):
        with mock.patch.object(selection, "LOGITS_BYTES", 4 * 128 * 7):
            self.follow([cut(0, 0, 150), [(0, 0, 150, 280), *cut(1, 1, 90)]], ratios=[4])


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_a_graph_follows_the_lengths_and_slots_on_the_device(self):
        for ratio in LAYERS:
            with self.subTest(ratio=ratio):
                engine, recorder = Engine(ratio, self.device), Recorder(self, ratio)
                prompt = cut(0, 2, 120)
                recorder.add(prompt, engine.run(prompt))
                held, graph = engine.arguments([(2, -1, 0, 1)] * 3), torch.cuda.CUDAGraph()
                engine.forward(*held)
                with torch.cuda.graph(graph):
                    output = engine.forward(*held)
                for t in range(140):
                    chunks = [(0, 2, 120 + t, 121 + t), (2, -1, 0, 1), (1, 0, t, t + 1)]
                    chunks = chunks[t % 3 :] + chunks[: t % 3]
                    for tensor, values in zip(held, engine.arguments(chunks), strict=True):
                        tensor.copy_(values)
                    graph.replay()
                    recorder.add(chunks, output, replayed=True)
                recorder.check()


class Ranks(unittest.TestCase):
    def test_sharing_the_indexers_rows_changes_no_bit(self):
        store, chunks = torch.distributed.HashStore(), [*cut(0, 0, 200), *cut(1, 1, 77)]

        def rank(number):
            options = torch.distributed.ProcessGroupGloo._Options()
            options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = datetime.timedelta(minutes=1)
            return Engine(4, "cpu", torch.distributed.ProcessGroupGloo(store, number, 3, options)).run(chunks)

        alone = Engine(4, "cpu").run(chunks)
        with (
            mock.patch.object(selection, "_LEAST_SHARED_LOGITS", 0),
            mock.patch.object(selection, "_operator", wraps=selection._operator) as operator,
            ThreadPoolExecutor(3) as threads,
        ):
            for output in threads.map(rank, range(3)):
                self.assertTrue(torch.equal(output, alone))
        self.assertEqual(sorted(len(call.args[0]) for call in operator.call_args_list), [91, 93, 93])


class Configs(unittest.TestCase):
    FLASH = random_model.v4_config(num_hidden_layers=5)

    def test_the_frequencies_are_yarns(self):
        architecture, pairs = v4.Architecture.from_config(self.FLASH), torch.arange(32.0).double()
        slowed = 1 - 15 / 16 * ((pairs - 15) / 10).clamp(0, 1)
        for actual, expected in (
            (architecture.frequencies, 10000 ** (-pairs / 32)),
            (architecture.compressed_frequencies, 160000 ** (-pairs / 32) * slowed),
        ):
            torch.testing.assert_close(torch.tensor(actual).double(), expected, rtol=1e-6, atol=0)

    def test_transformers_spelling_means_the_same(self):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(self.FLASH)))
        ours, theirs = map(v4.Architecture.from_config, (self.FLASH, config.to_dict()))
        self.assertEqual(ours.ratios, (0, 0, 4, 128, 4))
        self.assertEqual(dataclasses.asdict(ours), dataclasses.asdict(theirs))

    def test_what_the_kernels_lack_is_refused_by_name(self):
        for changes, words in (
            ({"head_dim": 256}, "head_dim is 256"),
            ({"hc_mult": 2}, "hc_mult is 2"),
            ({"index_n_heads": 128}, "index_n_heads is 128"),
            ({"compress_ratios": [0, 4]}, "describes 2 of the 5 layers"),
            ({"compress_ratios": [0, 0, 8, 4, 4]}, "layer 2's compression is 8"),
            ({"rope_scaling": {"type": "linear"}}, "RoPE type is 'linear'"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.UnsupportedError, words):
                v4.Architecture.from_config(self.FLASH | changes)
