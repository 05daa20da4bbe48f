"""billfish.ops.sparse_attention beside plain float64 torch, and beside DeepSeek-V4's real values."""

import os
import unittest
from pathlib import Path

import billfish
import plain
import plain_attention
import torch
from billfish import ops
from billfish.ops import Keys
from plain_attention import SCALE, attend


def rotations_at(angles):
    return torch.cat((angles.cos(), angles.sin()), -1).float()


class OnCpu(plain_attention.Case):
    def test_a_sliding_window_and_entries_through_a_table(self):
        (window, window_keys), (entries, entry_keys) = self.pages(3, 16), self.pages(40, 2, padding=560)
        table, sequences, starts = torch.randperm(40).view(2, 20), [1, 0, 1], [0, 9, 30]
        window_lengths, counts = [1, 18, 18], [0, 40, 13]
        slots = (2 * table[:, :, None] + torch.arange(2)).flatten(1)
        named = [
            torch.cat((window_keys[start : start + length], entry_keys[slots[sequence, :count]]))
            for sequence, start, length, count in zip(sequences, starts, window_lengths, counts, strict=True)
        ]
        keys = [
            Keys(window, lengths=self.integers(window_lengths), starts=self.integers(starts)),
            Keys(entries.view(torch.float8_e4m3fn), None, self.integers(counts), self.integers(table)),
        ]
        for heads in (2, 8, 64):
            q, sink = self.rows(3, heads, 512), 5 + self.rows(heads, dtype=torch.float32)
            rotations = rotations_at(3 * self.rows(3, 32, dtype=torch.float32))
            actual = ops.sparse_attention(q, keys, SCALE, sink, self.integers(sequences), rotations)
            self.assert_heads_close(actual, attend(q, named, SCALE, sink, rotations)[0])

    def test_tensors_of_any_strides(self):
        cache = self.rows(50, 1024)[:, 512:]
        rotations = self.rows(4, 100, dtype=torch.float32)[:, 3:67]
        wide = self.integers(torch.randint(50, (4, 40)))
        queries = self.rows(4, 5000)[:, 8:4104].unflatten(1, (8, 512)), self.rows(8, 4, 512).transpose(0, 1)
        for q, indices in zip(queries, (wide[:, 3:20], wide[0, ::2].expand(4, 20)), strict=True):
            actual = ops.sparse_attention(q, [Keys(cache, indices)], SCALE, rotations=rotations)
            named = cache.cpu().double()[indices.cpu()]
            self.assert_heads_close(actual, attend(q, named, rotations=rotations)[0])

    def test_nothing_to_attend_to(self):
        q, (cache, _), none = self.rows(2, 8, 512), self.pages(2, 2), self.integers([[], []])
        for keys in (Keys(cache, none), Keys(cache, table=none), Keys(cache[:0]), Keys(self.rows(0, 512))):
            self.assertFalse(ops.sparse_attention(q, [keys], SCALE).any())
        self.assertEqual(ops.sparse_attention(q[:0], [Keys(cache, none[:0])], SCALE).shape, (0, 8, 512))

    @unittest.skipUnless(os.environ.get("BILLFISH_TEST_DATA"), "BILLFISH_TEST_DATA is not set")
    def test_the_first_layer_of_v4_flash(self):
        folder = Path(os.environ["BILLFISH_TEST_DATA"], "v4_flash_0731", "v5_attn_ratio0_real")

        def read(name, dtype=torch.bfloat16):
            return torch.frombuffer(bytearray((folder / f"{name}.bin").read_bytes()), dtype=dtype)

        q, keys = read("q-after-rope.bf16").view(2, 2, 512), read("kv-after-qat.bf16").view(2, 512)
        expected = read("attn-after-inverse-rope.bf16").view(2, 2, 512).double()
        sink = read("attn-sink-head0-2.f32", torch.float32).to(self.device)
        rotations = rotations_at(torch.arange(2)[:, None] * 10000 ** (-torch.arange(32) / 32)).to(self.device)
        # These keys have been rounded to FP8, so a page holds them exactly.
        groups = keys[None, :, :448].float().unflatten(-1, (7, 64))
        scales = (groups.abs().amax(-1) / 448).log2().ceil()
        codes = (groups / 2 ** scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
        page = plain_attention.pack_pages(codes, scales, keys[None, :, 448:]).view(1, 2, 584)
        for cache in (keys, page):
            named = [Keys(cache.to(self.device), self.integers([[0, -1], [0, 1]]))]
            actual = ops.sparse_attention(q.to(self.device), named, 512**-0.5, sink, rotations=rotations)
            self.assert_rows_close(actual, expected, 2**-8)

    def test_it_compiles_whole(self):
        cache, _ = self.pages(4, 8)

        def run(q, indices, lengths, out):
            keys = [Keys(cache, indices), Keys(cache, lengths=lengths)]
            written = ops.sparse_attention_with_statistics(q, keys[:1], SCALE, out=out)
            return (
                ops.sparse_attention(q, keys, SCALE),
                *ops.sparse_attention_with_statistics(q, keys, 0.5),
                *written,
            )

        compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
        for rows in (3, 5):
            q, lengths = self.rows(rows, 8, 512), self.integers(torch.arange(rows))
            given = q, self.integers(torch.randint(32, (rows, 9))), lengths
            actual, expected = (each(*given, torch.empty_like(q)) for each in (compiled, run))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def test_it_refuses_gradients(self):
        for name in ("q", "cache", "sink"):
            given = {"q": self.rows(2, 8, 512), "cache": self.rows(5, 512), "sink": self.rows(8).float()}
            given[name].requires_grad_()
            output = ops.sparse_attention(given["q"], [Keys(given["cache"])], SCALE, given["sink"])
            with self.subTest(name), self.assertRaisesRegex(billfish.UnsupportedError, "inference only"):
                output.sum().backward()
            with self.subTest(name), self.assertRaisesRegex(billfish.UnsupportedError, "inference only"):
                ops.sparse_attention_with_statistics(
                    given["q"], [Keys(given["cache"])], SCALE, given["sink"], out=output.detach()
                )

    def test_mistakes_are_named(self):
        q, (cache, _), indices = self.rows(3, 8, 512), self.pages(4, 2), self.integers([[0, 1]] * 3)
        good = {"q": q, "keys": [Keys(cache, indices)], "scale": SCALE}
        for change, words in (
            ({"q": q.half()}, "q is torch.float16"),
            ({"q": q[..., :448]}, r"q has shape \[3, 8, 448\], but must have \[3, 8, 512\]"),
            ({"keys": []}, "one or two Keys"),
            ({"keys": Keys(cache)}, "one or two Keys"),
            ({"keys": [cache]}, "one or two Keys"),
            ({"keys": [Keys(cache.flatten(0, 1))]}, r"keys\[0\].cache has shape \[8, 584\]"),
            ({"keys": [Keys(cache), Keys(cache.float())]}, r"keys\[1\].cache is torch.float32"),
            ({"keys": [Keys(cache.transpose(0, 1))]}, "each page must be contiguous"),
            ({"keys": [Keys(self.pages(4, 2, padding=8)[0])]}, "1176, but must be a multiple of 16"),
            ({"keys": [Keys(cache, indices.long())]}, r"keys\[0\].indices is torch.int64"),
            ({"keys": [Keys(cache, indices[:2])]}, r"indices has shape \[2, 2\], but must have \[3, 2\]"),
            ({"keys": [Keys(cache, indices, starts=indices[:, 0])]}, "both indices and starts"),
            ({"keys": [Keys(cache, table=indices[:2])]}, "table_sequences is 2"),
            ({"scale": float("inf")}, "scale is inf"),
            ({"sink": self.rows(8)}, "sink is torch.bfloat16"),
            ({"sequences": indices[0]}, r"sequences has shape \[2\]"),
            ({"rotations": self.rows(3, 32).float()}, r"rotations has shape \[3, 32\]"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                ops.sparse_attention(**good | change)


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_a_graph_sees_new_lengths_and_indices(self):
        (cache, keys), q, graph = self.pages(8, 64), self.rows(2, 8, 512), torch.cuda.CUDAGraph()
        indices, lengths = self.integers(torch.zeros(2, 80000)), self.integers([1, 1])
        with torch.cuda.graph(graph):
            output = ops.sparse_attention(q, [Keys(cache, indices, lengths)], SCALE)
        ops.sparse_attention(self.rows(5, 8, 512), [Keys(cache)], SCALE)
        indices.random_(512)
        lengths.copy_(self.integers([300, 5000]))
        graph.replay()
        self.assert_heads_close(
            output, attend(q, [keys[indices[0, :300].cpu()], keys[indices[1, :5000].cpu()]])[0]
        )

    def test_batches_of_every_plan(self):
        cache, keys = self.pages(16, 64)
        for rows, heads in ((1, 128), (16, 8), (16, 64), (70, 64), (40, 32), (600, 8)):
            q, indices = self.rows(rows, heads, 512), torch.randint(1024, (rows, 300))
            actual = ops.sparse_attention(q, [Keys(cache, self.integers(indices))], SCALE)
            self.assert_heads_close(actual, attend(q, (keys[row] for row in indices))[0])
