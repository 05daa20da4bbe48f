"""billfish.flash_mla, called as LMDeploy and vLLM call FlashMLA."""

import math

import billfish
import plain
import plain_attention
import torch
from billfish import flash_mla
from plain_attention import SCALE, attend


def named_keys(keys, indices, length):
    listed = indices[:length].cpu()
    return keys[listed[(listed >= 0) & (listed < len(keys))]]


class OnCpu(plain_attention.Case):
    def decode(self, q, cache, indices, **options):
        metadata, splits = flash_mla.get_mla_metadata()
        given = {
            "head_dim_v": 512,
            "num_splits": splits,
            "is_fp8_kvcache": True,
            "indices": indices,
        } | options
        return flash_mla.flash_mla_with_kvcache(
            q, cache, None, None, tile_scheduler_metadata=metadata, **given
        )

    def test_decoding_from_two_caches(self):
        (window, window_keys), (entries, entry_keys) = self.pages(2, 64, 64), self.pages(30, 2, 560)
        lengths, extra_lengths = [40, 0, 9], [70, 0, 0]
        for queries in (1, 2):
            q, sink = self.rows(3, queries, 8, 512), self.rows(8, dtype=torch.float32)
            sink[:2] = torch.tensor([math.inf, -math.inf])
            indices = self.integers(torch.randint(-1, 128, (3, queries, 40)))
            extra_indices = self.integers(torch.randint(-1, 60, (3, queries, 70)))
            named = [
                torch.cat(
                    (
                        named_keys(window_keys, indices[b, s], lengths[b]),
                        named_keys(entry_keys, extra_indices[b, s], extra_lengths[b]),
                    )
                )
                for b in range(3)
                for s in range(queries)
            ]
            expected, expected_lse, _ = attend(q.flatten(0, 1), named, 512**-0.5, sink)
            for out in (None, self.rows(3, queries, 10, 512)[:, :, :8]):
                actual, lse = self.decode(
                    q,
                    window[:, :, None],
                    indices,
                    attn_sink=sink,
                    extra_k_cache=entries[:, :, None].view(torch.float8_e4m3fn),
                    extra_indices_in_kvcache=extra_indices,
                    topk_length=self.integers(lengths),
                    extra_topk_length=self.integers(extra_lengths),
                    out=out,
                )
                self.assertTrue(out is None or actual is out)
                self.assert_heads_close(actual, expected.view(q.shape))
                self.assert_logits_close(lse, expected_lse.view(3, queries, 8).transpose(1, 2))

    def test_uninitialised_padding_heads_change_no_other(self):
        q, (cache, _), indices = self.rows(1, 1, 64, 512), self.pages(2, 64), self.integers([[range(100)]])
        sink = self.rows(64, dtype=torch.float32)
        clean, _ = self.decode(q, cache[:, :, None], indices, attn_sink=sink)
        q[:, :, 8::2], q[:, :, 9::2], sink[8:] = math.nan, 1e30, math.nan
        padded, _ = self.decode(q, cache[:, :, None], indices, attn_sink=sink)
        self.assertTrue(torch.equal(padded[:, :, :8], clean[:, :, :8]))

    def test_prefill_with_holes_and_entries_of_the_future(self):
        q, kv, sink = self.rows(4, 16, 512), self.rows(200, 1, 512), self.rows(16, dtype=torch.float32)
        kv[150:] = math.nan
        indices, lengths = torch.arange(200).repeat(4, 1, 1), [150, 129, 60, 0]
        indices[:, :, 20:128], indices[:, :, 3] = -1, 200
        named = [named_keys(kv[:, 0].cpu().double(), indices[t, 0], lengths[t]) for t in range(4)]
        expected, expected_lse, expected_max = attend(q, named, SCALE, sink)
        for out in (None, torch.empty_like(q)):
            actual, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
                q,
                kv,
                self.integers(indices),
                SCALE,
                attn_sink=sink,
                topk_length=self.integers(lengths),
                out=out,
            )
            self.assertTrue(out is None or actual is out)
            self.assert_heads_close(actual, expected)
            self.assert_logits_close(lse, expected_lse)
            self.assert_logits_close(max_logits, expected_max)

    def test_other_modes_and_mistakes_are_named(self):
        q, indices = self.rows(2, 1, 8, 512), self.integers([[[0]], [[1]]])
        cache, kv = self.pages(2, 2)[0][:, :, None], self.rows(4, 1, 512)
        invalid, unsupported = billfish.InvalidArgumentError, billfish.UnsupportedError
        prefill = flash_mla.flash_mla_sparse_fwd
        for mistake, error, words in (
            (lambda: self.decode(q, cache, None), unsupported, "dense attention"),
            (lambda: self.decode(self.rows(2, 1, 8, 576), cache, indices), unsupported, "576 values"),
            (lambda: self.decode(q, cache, indices, head_dim_v=448), unsupported, "head_dim_v is 448"),
            (lambda: self.decode(q, cache, indices, causal=True), invalid, "causal"),
            (lambda: self.decode(q, cache, indices, is_fp8_kvcache=False), invalid, "is_fp8_kvcache"),
            (lambda: self.decode(q, cache, indices, num_splits=indices), invalid, "num_splits"),
            (lambda: self.decode(q, cache, indices, extra_k_cache=cache), invalid, "together"),
            (lambda: self.decode(q, cache, indices, extra_topk_length=indices), invalid, "extra_topk_length"),
            (lambda: self.decode(q, cache[..., :500], indices), invalid, r"must have \[pages, P, 1, 584\]"),
            (lambda: self.decode(q, cache, indices[:1]), invalid, r"indices has shape \[1, 1, 1\]"),
            (lambda: self.decode(q, cache, indices, out=q), invalid, "overlaps"),
            (lambda: self.decode(q, cache, indices, out=q.float()), invalid, "out is torch.float32"),
            (lambda: prefill(q[:, 0], kv, indices, 1.0, d_v=448), unsupported, "d_v is 448"),
            (lambda: prefill(q[:, 0], kv.expand(4, 2, 512), indices, 1.0), invalid, r"\[N, 1, 512\]"),
            (
                lambda: prefill(q[:, 0], kv, indices, 1.0, out=self.rows(2, 512, 8).mT),
                invalid,
                "out has strides",
            ),
        ):
            with self.subTest(words), self.assertRaisesRegex(error, words):
                mistake()


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
