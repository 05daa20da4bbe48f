"""billfish.ops.hyper_connect and hyper_merge beside plain float64 torch, and on DeepSeek's own values."""

import os
import unittest
from pathlib import Path

import billfish
import plain
import torch
from billfish import ops


def merged(streams, y, post, comb):
    return post.double()[..., None] * y.double()[..., None, :] + comb.double().mT @ streams.double()


def rms(rows):
    return rows / (rows.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def connected(streams, fn, scale, base, norm, eps=1e-6):
    streams = streams.double()
    scales = scale.double().repeat_interleave(torch.tensor([4, 4, 16][: len(scale)], device=scale.device))
    logits = rms(streams.flatten(-2)) @ fn.double().T * scales + base
    x = rms(((logits[..., :4].sigmoid() + eps)[..., None] * streams).sum(-2)) * norm
    if len(fn) == 4:
        return x, None, None
    comb = logits[..., 8:].unflatten(-1, (4, 4)).softmax(-1) + eps
    for dimension in [-2] + [-1, -2] * 19:
        comb = comb / (comb.sum(dimension, keepdim=True) + eps)
    return x, 2 * logits[..., 4:8].sigmoid(), comb


class OnCpu(plain.ModuleCase):
    def floats(self, *shape):
        return self.rows(*shape, dtype=torch.float32)

    def weights(self, width, features=24, dtype=torch.bfloat16):
        fn = self.floats(features, 4 * width) / (4 * width) ** 0.5
        scale = 1 + self.floats(3 if features == 24 else 1) / 4
        return fn, scale, self.floats(features), 1 + self.rows(width, dtype=dtype) / 4

    def update(self, *tokens, width):
        return self.rows(*tokens, width), self.floats(*tokens, 4), self.floats(*tokens, 4, 4)

    def assert_same(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def test_it_agrees_with_float64(self):
        for tokens, dtype in (((5,), torch.bfloat16), ((2, 3), torch.float16), ((), torch.float32)):
            streams, update = self.rows(*tokens, 4, 328), self.update(*tokens, width=328)
            weights = self.weights(328, dtype=dtype)
            updated, x, post, comb = ops.hyper_connect(streams, *weights, update=update)
            self.assertEqual([each.dtype for each in (x, post, comb)], [torch.bfloat16] + [torch.float32] * 2)
            self.assert_rows_close(updated, merged(streams, *update), 2**-8)
            self.assert_same(ops.hyper_merge(streams, *update), updated)
            expected = connected(updated, *weights)
            self.assert_rows_close(x, expected[0], 2**-8)
            torch.testing.assert_close((post.double(), comb.double()), expected[1:], rtol=0, atol=2e-5)

    def test_the_head_has_no_post_or_comb_and_no_update_copies_nothing(self):
        streams, weights = self.rows(3, 4, 64), self.weights(64, features=4)
        same, x, post, comb = ops.hyper_connect(streams, *weights)
        self.assertIs(same, streams)
        self.assertEqual((post, comb), (None, None))
        self.assert_rows_close(x, connected(streams, *weights)[0], 2**-8)

    def test_inputs_of_any_strides_and_no_tokens(self):
        weights, (y, post, comb) = self.weights(64), self.update(3, width=200)
        for streams, update in (
            (self.rows(3, 1, 64).expand(3, 4, 64), (y[:, 8:72], post, comb.mT)),
            (self.rows(1, 4, 64).expand(3, 4, 64), (y[:, 1:65], post[:1].expand(3, 4), comb)),
            (self.rows(3, 6, 64)[:, 1:5], (y[:, :128:2], post, comb)),
            (self.rows(3, 4, 72)[..., :64], (y[:1, :64].expand(3, 64), post, comb)),
        ):
            dense = tuple(each.contiguous() for each in update)
            self.assert_same(
                ops.hyper_connect(streams, *weights, update=update),
                ops.hyper_connect(streams.contiguous(), *weights, update=dense),
            )
        streams, update = self.rows(0, 4, 64), self.update(0, width=64)
        outputs = *ops.hyper_connect(streams, *weights, update=update), ops.hyper_merge(streams, *update)
        self.assertEqual(
            [each.shape for each in outputs], [(0, 4, 64), (0, 64), (0, 4), (0, 4, 4), (0, 4, 64)]
        )

    @unittest.skipUnless(os.environ.get("BILLFISH_TEST_DATA"), "BILLFISH_TEST_DATA is not set")
    def test_the_first_hyper_connection_of_flash(self):
        def read(name, *shape):
            path = Path(os.environ["BILLFISH_TEST_DATA"], "v4_flash_0731/v3_mhc_real", f"{name}.bin")
            dtype = torch.float32 if name.endswith("f32") else torch.bfloat16
            return torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).view(shape).to(self.device)

        fn, scale, base = (read(f"hc_attn_{name}.f32", -1) for name in ("fn", "scale", "base"))
        streams = read("residual.bf16", 1, 4, 4096)
        _, x, post, comb = ops.hyper_connect(streams, fn.view(24, -1), scale, base)
        expected = read("expected-diagnostics.f32", 48)[28:]
        torch.testing.assert_close(torch.cat([post.flatten(), comb.flatten()]), expected, rtol=5e-5, atol=0)
        self.assert_same(x, read("expected-pre.bf16", 1, 4096))
        self.assert_same(
            ops.hyper_merge(streams, read("branch.bf16", 1, 4096), post, comb),
            read("expected-post.bf16", 1, 4, 4096),
        )

    def test_it_compiles_whole(self):
        first, second, head = self.weights(64), self.weights(64), self.weights(64, features=4)

        def model(streams):
            streams, *update = ops.hyper_connect(streams, *first)
            streams, *update = ops.hyper_connect(streams, *second, update=tuple(update))
            return ops.hyper_connect(streams, *head, update=tuple(update)), ops.hyper_merge(streams, *update)

        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        for tokens in (3, 5):
            streams = self.rows(tokens, 4, 64)
            self.assert_same(compiled(streams), model(streams))
        for update, weights in ((self.update(5, width=64), first), ((None,) * 3, head)):
            arguments = streams, *update, *weights, 1e-6, 1e-6, 20
            torch.library.opcheck(torch.ops.billfish.hyper_connect, arguments, test_utils="test_faketensor")

    def test_gradients_are_refused(self):
        streams, (fn, *rest), update = self.rows(2, 4, 64), self.weights(64), self.update(2, width=64)
        outputs = ops.hyper_connect(streams, fn.requires_grad_(), *rest, update=update)
        for output in (*outputs, ops.hyper_merge(streams.requires_grad_(), *update)):
            with self.assertRaisesRegex(billfish.UnsupportedError, "hyper_.* has no gradient"):
                output.sum().backward(retain_graph=True)

    def test_mistakes_are_named(self):
        y, post, comb = self.update(2, width=64)
        good = dict(
            zip(("fn", "scale", "base", "norm"), self.weights(64), strict=True), streams=self.rows(2, 4, 64)
        )
        for changes, words in (
            ({"streams": good["streams"].float()}, "streams is torch.float32"),
            ({"streams": self.rows(2, 3, 64)}, r"streams has shape \[2, 3, 64\], but must have \[2, 4, 64\]"),
            ({"streams": self.rows(64)}, r"streams has shape \[64\]"),
            ({"streams": self.rows(2, 4, 12), "fn": self.floats(24, 48), "norm": None}, "width is 12"),
            ({"fn": good["fn"].bfloat16()}, "fn is torch.bfloat16"),
            ({"fn": good["fn"].T}, r"fn has shape \[256, 24\], but must have \[24, 256\]"),
            ({"scale": self.floats(1)}, r"scale has shape \[1\], but must have \[3\]"),
            ({"base": self.floats(4)}, r"base has shape \[4\]"),
            ({"norm": self.rows(256)}, r"norm has shape \[256\]"),
            ({"update": (y[:1], post, comb)}, r"y has shape \[1, 64\]"),
            ({"update": (y, post.bfloat16(), comb)}, "post is torch.bfloat16"),
            ({"update": (y, post, None)}, "comb is None"),
            ({"update": (None, post, comb)}, r"update\[0\] is None"),
            ({"iterations": 0}, "iterations is 0"),
            ({"eps": -1.0}, "eps is -1"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                ops.hyper_connect(**(good | changes))


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_a_graph_sees_new_streams_and_weights(self):
        streams, weights, update = self.rows(3, 4, 4096), self.weights(4096), self.update(3, width=4096)
        sources, graph = [torch.empty_like(each) for each in weights], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            # The weights are written by the kernels just before, which an early read would overtake.
            for weight, source in zip(weights, sources, strict=True):
                torch.mul(source, 1, out=weight)
            outputs = ops.hyper_connect(streams, *weights, update=update)
        for _ in range(3):
            streams.copy_(self.rows(3, 4, 4096))
            for source, weight in zip(sources, self.weights(4096), strict=True):
                source.copy_(weight)
            graph.replay()
            self.assert_same(outputs, ops.hyper_connect(streams, *sources, update=update))

    def test_a_prefill_chunk_of_flash_and_of_pro(self):
        for tokens, width in ((4099, 4096), (1100, 7168), (300, 7168)):
            streams = torch.randn(tokens, 4, width, device="cuda", dtype=torch.bfloat16)
            weights, update = self.weights(width), self.update(tokens, width=width)
            updated, x, post, comb = ops.hyper_connect(streams, *weights, update=update)
            self.assert_rows_close(updated, merged(streams, *update), 2**-8)
            expected = connected(updated, *weights)
            self.assert_rows_close(x, expected[0], 2**-8)
            torch.testing.assert_close((post.double(), comb.double()), expected[1:], rtol=0, atol=2e-5)
