"""store_keys, rotate_queries and compress on tensors. tests/ops/kv_cache holds their bytes to float64."""

import math
import os
import unittest
from pathlib import Path

import billfish
import plain
import torch
from billfish import ops
from billfish.v4.architecture import Architecture
from billfish.v4.step import Step

DATA = os.environ.get("BILLFISH_TEST_DATA")
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
FLASH = Architecture.from_config(
    {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "rope_scaling": YARN}
)


def angles(positions, ratio):
    pairs = torch.arange(32, dtype=torch.float64)
    frequencies = 10000 ** (-pairs / 32)
    if ratio > 0:
        frequencies = 160000 ** (-pairs / 32) * (1 - 15 / 16 * ((pairs - 15) / 10).clamp(0, 1))
    return torch.as_tensor(positions).cpu()[:, None] * frequencies


def rope(rows, turns):
    """The first dimension counts tokens."""
    pairs = torch.view_as_complex(rows[..., -64:].unflatten(-1, (32, 2)).contiguous())
    turned = pairs * (1j * turns).exp().view(len(rows), *[1] * (rows.dim() - 2), 32)
    return torch.cat((rows[..., :-64], torch.view_as_real(turned).flatten(-2)), -1)


def wide(tensor):
    return tensor.cpu().double()


def norm(rows, weights=None):
    normed = wide(rows) * (wide(rows).square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return normed if weights is None else normed * wide(weights)


def pooled(compressor):
    ratio, size = len(compressor.ape), len(compressor.norm)
    whole = len(compressor.values) // ratio * ratio
    values, gates = (wide(each)[:whole].unflatten(0, (-1, ratio)) for each in compressor[:2])
    gates = gates + wide(compressor.ape)

    def with_the_group_before(rows, missing):
        before = torch.cat((torch.full_like(rows[:1], missing), rows[:-1]))
        return torch.cat((before[..., :size], rows[..., size:]), 1)

    if ratio == 4:
        values, gates = with_the_group_before(values, 0), with_the_group_before(gates, -math.inf)
    return (gates.softmax(1) * values).sum(1)


def decoded(cache):
    """A float64 row for each slot."""
    pages, entries, entry_bytes = len(cache), cache.shape[1], cache.shape[-1]
    size = 576 if entry_bytes == 584 else 128
    flat = cache.cpu().view(torch.uint8).reshape(pages, -1)
    values, scales = (each.reshape(pages * entries, -1) for each in flat.split(entries * size, 1))
    if size == 128:
        return values.view(torch.float8_e4m3fn).double() * scales.contiguous().view(torch.float32)
    factors = (scales[:, :7].double() - 127).exp2().repeat_interleave(64, 1)
    quantized = values[:, :448].view(torch.float8_e4m3fn).double() * factors
    return torch.cat((quantized, values[:, 448:].contiguous().view(torch.bfloat16).double()), 1)


class CacheCase(plain.ModuleCase):
    def integers(self, values):
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)

    def blank(self, *shape):
        return torch.full(shape, 0xFF, dtype=torch.uint8, device=self.device)

    def rotations(self, positions, ratio=0):
        turns = angles(positions, ratio)
        return torch.cat((turns.cos(), turns.sin()), 1).to(self.device, torch.float32)

    def compressor(self, tokens, ratio, size=512, pages=1):
        overlap = 2 if ratio == 4 else 1
        values, gates = self.rows(tokens, 2 * overlap * size, dtype=torch.float32).chunk(2, 1)
        return ops.Compressor(
            values,
            gates,
            self.rows(ratio, overlap * size, dtype=torch.float32),
            self.rows(size),
            torch.full((2, 2 * overlap * ratio, overlap * size), torch.nan, device=self.device),
            self.blank(pages, 256 // ratio, 584 if size == 512 else 132),
        )

    def whole_sequence(self, tokens, ratio):
        """The rest of compress's arguments, for one sequence on page 0."""
        positions = torch.arange(tokens)
        indices = positions, [0, tokens], [1], [[0]]
        return self.rotations(positions + 1 - ratio, ratio), *map(self.integers, indices)

    def assert_fp8_close(self, actual, expected):
        """e4m3 is within 2^-4, and bf16's roundings before it add up to a few of 2^-8."""
        slack = expected.abs() * 2**-4 + expected.abs().amax(-1, keepdim=True) * 2**-7
        self.assertTrue(((actual - expected).abs() <= slack).all())


class OnCpu(CacheCase):
    def test_keys_go_to_both_caches_from_columns_of_one_tensor(self):
        latent, key, _ = self.rows(5, 1600).split((1024, 512, 64), 1)
        key_norm, latent_norm = self.rows(512, dtype=torch.float16), self.rows(1024, dtype=torch.float32)
        pool = self.blank(3, 1728)
        ring, extra = pool[:, :1168].view(3, 2, 584), self.blank(1, 8, 1, 584).view(torch.float8_e4m3fn)
        positions = [0, 7, 2199, 5, 1]
        normed = ops.store_keys(
            key,
            key_norm,
            self.rotations(positions),
            ring,
            self.integers([5, -1, 0, 2, 6]),
            latent=latent,
            latent_norm=latent_norm,
            extra_cache=extra,
            extra_slots=self.integers([3, 4, 5, 6, 7]),
        )
        self.assert_rows_close(normed, norm(latent, latent_norm), 2**-8)
        self.assert_fp8_close(decoded(extra)[3:], rope(norm(key, key_norm), angles(positions, 0)))
        self.assertTrue(torch.equal(decoded(ring)[[5, 0, 2]], decoded(extra)[[3, 5, 6]]))
        self.assertTrue(decoded(ring)[[1, 3, 4]].isnan().all() and (pool[:, 1168:] == 0xFF).all())

    def test_inputs_of_any_strides_give_the_same_bits(self):
        rotations = self.rotations([3, 4, 5])
        for q in (
            self.rows(3, 2048)[:, 512:1536].view(3, 2, 512),
            self.rows(3, 1027)[:, 1:1025].view(3, 2, 512),
            self.rows(2, 3, 512).transpose(0, 1),
            self.rows(2, 512).expand(3, 2, 512),
            self.rows(2048).as_strided((3, 2, 512), (512, 512, 1)),
        ):
            rotated, *of_indexer = ops.rotate_queries(q, rotations.T.contiguous().T)
            self.assertEqual(of_indexer, [None, None])
            self.assertTrue(torch.equal(rotated, ops.rotate_queries(q.contiguous(), rotations)[0]))
            self.assert_rows_close(rotated, rope(norm(q), angles([3, 4, 5], 0)), 2**-8)

    def test_the_indexer_takes_the_queries_and_keys_as_they_are(self):
        compressor, heads = self.compressor(200, 4, size=128), 32
        ops.compress([compressor], *self.whole_sequence(200, 4))
        index_q, weights = self.rows(2, heads, 128), self.rows(2, 100, dtype=torch.float32)[:, 3 : 3 + heads]
        _, quantized, scaled = ops.rotate_queries(
            self.rows(2, 1, 512), self.rotations([198, 199], 4), index_q=index_q, index_weights=weights
        )
        pages, ends, table = compressor.cache[:, :, None], self.integers([50, 50]), self.integers([[0]])
        logits = ops.paged_indexer_logits(
            quantized[None], pages, scaled, ends, table, False, 50, torch.float32
        )

        keys = rope(norm(pooled(compressor), compressor.norm), angles(range(0, 200, 4), 4))
        scores = (rope(wide(index_q), angles([198, 199], 4)) @ keys.T).relu()
        expected = (wide(weights)[..., None] * scores).sum(1) / math.sqrt(128 * heads)
        self.assert_rows_close(logits, expected, 0.08)  # e4m3 on both sides

    def test_a_long_prompt_turns_at_the_frequencies_and_positions_of_its_layer(self):
        """A wrong base, or an entry turned at j and not j * ratio, hides in short prompts."""
        tokens, table = 2200, self.integers([range(9)])
        step = Step(
            FLASH, self.integers(range(tokens)), self.integers([0, tokens]), self.integers([1]), table
        )
        key, key_norm, ring = self.rows(tokens, 512), self.rows(512), self.blank(2, 128, 584)
        for ratio in (0, 4, 128):
            ops.store_keys(key, key_norm, step.rotations[ratio], ring, step.ring_slots)
            expected = rope(norm(key[2176:], key_norm), angles(range(2176, tokens), ratio))
            self.assert_fp8_close(decoded(ring)[128:152], expected)
        for ratio, sizes in ((4, (128, 512)), (128, (512,))):
            compressors = [self.compressor(tokens, ratio, size, pages=9) for size in sizes]
            rotations = step.entry_rotations[ratio]
            ops.compress(compressors, rotations, step.positions, step.query_starts, step.state_slots, table)
            for each in compressors:
                expected = rope(
                    norm(pooled(each), each.norm), angles(torch.arange(tokens // ratio) * ratio, ratio)
                )
                self.assert_fp8_close(decoded(each.cache)[: len(expected)], expected)
                self.assertTrue(decoded(each.cache)[len(expected) :].isnan().all())

    def layer(self, tokens):
        """Arguments for `run_layer`."""
        compressors = self.compressor(tokens, 4), self.compressor(tokens, 4, size=128)
        rows = (
            self.rows(tokens, 512),
            self.rows(tokens, 2, 512),
            self.rows(tokens, 4, 128),
            self.rows(tokens, 4),
        )
        return (
            *rows,
            self.blank(1, 16, 584),
            self.blank(2, 8, 584),
            compressors,
            *self.whole_sequence(tokens, 4),
        )

    @staticmethod
    def run_layer(key, q, index_q, weights, ring, extra, compressors, rotations, positions, *rest):
        norms = {"latent": key[:, :128], "latent_norm": compressors[1].norm}
        extras = {"extra_cache": extra, "extra_slots": positions + 1}
        latent = ops.store_keys(key, compressors[0].norm, rotations, ring, positions, **norms, **extras)
        queries = ops.rotate_queries(q, rotations, index_q=index_q, index_weights=weights)
        ops.compress(compressors, rotations, positions, *rest)
        written = ring, extra, *(tensor for each in compressors for tensor in (each.state, each.cache))
        return [latent, *queries, ops.rotate_queries(q, rotations)[0], *(each.clone() for each in written)]

    def test_no_tokens(self):
        results = self.run_layer(*self.layer(0))
        shapes = [(0, 128), (0, 2, 512), (0, 4, 128), (0, 4), (0, 2, 512)]
        self.assertEqual([each.shape for each in results[:5]], shapes)
        self.assertTrue((results[5] == 0xFF).all() and results[7].isnan().all())

    def test_they_compile_whole_and_their_writes_are_seen(self):
        compiled = torch.compile(self.run_layer, fullgraph=True, dynamic=True, backend="aot_eager")
        for tokens in (9, 14):
            results = []
            for run in (self.run_layer, compiled):
                torch.manual_seed(tokens)
                arguments = self.layer(tokens)
                results.append(dict(enumerate([*run(*arguments), arguments[4], arguments[6][1].cache])))
            self.assert_same_bytes(*results)

    def test_mistakes_are_named(self):
        key, q, index_q, weights, ring, _, (keys, index), rotations, slots, starts, states, table = (
            self.layer(6)
        )

        def store(**changes):
            given = {"key": key, "key_norm": keys.norm, "rotations": rotations, "cache": ring, "slots": slots}
            return lambda: ops.store_keys(**given | changes)

        def rotate(q=q, **options):
            return lambda: ops.rotate_queries(q, rotations, **options)

        def compress(*compressors, starts=starts, table=table):
            return lambda: ops.compress(compressors, rotations, slots, starts, states, table)

        for mistake, words in (
            (store(key=key.float()), "key is torch.float32"),
            (store(key_norm=index.norm), r"key_norm has shape \[128\], but must have \[512\]"),
            (store(rotations=rotations[:5]), r"rotations has shape \[5, 64\]"),
            (store(slots=slots.long()), "slots has 6 of torch.int64"),
            (store(cache=index.cache), r"cache has shape \[1, 64, 132\]"),
            (store(cache=ring[:, ::2]), "cache has strides"),
            (store(cache=ring.expand(2, 16, 584)), "cache has strides"),
            (store(latent=key), "latent is given, but latent_norm is None"),
            (store(latent=key[:, :12], latent_norm=keys.norm[:12]), "the width of latent is 12"),
            (store(extra_slots=slots), "extra_slots is given, but extra_cache is None"),
            (store(eps=0.0), "eps is 0, but must be positive"),
            (rotate(q[:, 0]), "q has shape .* must have 3 dimensions"),
            (rotate(self.rows(6, 129, 512)), "q's heads is 129"),
            (rotate(index_q=index_q), "index_q is given, but index_weights is None"),
            (rotate(index_q=index_q, index_weights=weights[:, :3]), r"index_weights has shape \[6, 3\]"),
            (compress(), "there are 0 compressors"),
            (compress(keys, keys), "both compressors have the size 512"),
            (compress(keys._replace(ape=keys.ape[:3])), "ape has 3 rows, but must have 4 or 128"),
            (compress(keys._replace(state=keys.state[:, :14])), "state has 14 rows in a slot"),
            (compress(keys._replace(gates=keys.gates.bfloat16())), "gates is torch.bfloat16"),
            (compress(keys, index._replace(cache=keys.cache)), r"compressors\[1\].cache has shape"),
            (compress(keys, starts=starts[:1]), "query_starts has 1 of"),
            (compress(keys, table=table[0]), r"table has shape \[1\]"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                mistake()
        self.assertTrue((ring == 0xFF).all() and (keys.cache == 0xFF).all())


@unittest.skipUnless(DATA, "BILLFISH_TEST_DATA is not set")
class RealValuesOnCpu(CacheCase):
    """From Flash-0731's weights, by a third party's model of DeepSeek's code."""

    def read(self, name, *shape):
        dtypes = {
            "bf16": torch.bfloat16,
            "f32": torch.float32,
            "fp8": torch.float8_e4m3fn,
            "e8m0": torch.uint8,
        }
        contents = bytearray(Path(DATA, "v4_flash_0731", f"{name}.bin").read_bytes())
        return torch.frombuffer(contents, dtype=dtypes[name.rpartition(".")[2]]).view(shape)

    def fp8_rounded(self, rows):
        scales = (wide(rows).abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
        return (wide(rows) / scales).to(torch.float8_e4m3fn).double() * scales

    def test_layer_0_caches_the_same_keys(self):
        folder = "v5_attn_ratio0_real"
        scales = (self.read(f"{folder}/wkv-scale.e8m0", 4, 1, 32, 1).double() - 127).exp2()
        wkv = (self.read(f"{folder}/wkv.fp8", 4, 128, 32, 128).double() * scales).view(512, 4096)
        key = self.fp8_rounded(self.read(f"{folder}/input.bf16", 2, 32, 128)).flatten(1) @ wkv.T
        key_norm, cache = self.read(f"{folder}/kv-norm.bf16", 512).to(self.device), self.blank(1, 2, 584)
        key = key.to(self.device, torch.bfloat16)
        ops.store_keys(key, key_norm, self.rotations([0, 1]), cache, self.integers([0, 1]))
        self.assertTrue(
            torch.equal(decoded(cache), self.read(f"{folder}/kv-after-qat.bf16", 2, 512).double())
        )

    def test_layer_2_compresses_to_the_same_index_keys(self):
        """They are compared before the Hadamard transform and MXFP4, which Billfish does not apply."""
        prefix = "v5_csa_indexer_real/index-comp"
        rows = torch.zeros(8, 4096)
        rows[3, 2080], rows[7, 2100] = 0.0625, -3.25
        values, gates = (
            rows @ self.read(f"{prefix}-{each}.bf16", 256, 4096).float().T for each in ("wkv", "wgate")
        )
        given = values, gates, self.read(f"{prefix}-ape.f32", 4, 256), self.read(f"{prefix}-norm.bf16", 128)
        compressor = ops.Compressor(
            *(each.to(self.device) for each in given), *self.compressor(8, 4, 128)[4:]
        )
        ops.compress([compressor], *self.whole_sequence(8, 4))
        expected = self.fp8_rounded(self.read(f"{prefix}-post-rope.bf16", 2, 128))
        self.assertTrue(torch.equal(decoded(compressor.cache)[:2], expected))


@plain.needs_gpu
class RealValuesOnGpu(RealValuesOnCpu):
    device = "cuda"


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_a_graph_sees_new_rows_positions_and_slots(self):
        results = []
        for captures in (False, True):
            torch.manual_seed(1)
            arguments, graph = self.layer(6), torch.cuda.CUDAGraph()
            self.run_layer(*arguments)
            if captures:
                with torch.cuda.graph(graph):
                    outputs = self.run_layer(*arguments)
            for rows in (*arguments[:4], arguments[6][0].values, arguments[6][1].gates):
                rows.neg_()
            arguments[8].add_(6)
            if captures:
                graph.replay()
            else:
                outputs = self.run_layer(*arguments)
            results.append(dict(enumerate(outputs)))
        self.assert_same_bytes(*results)
