"""Sparse attention in plain float64 torch, and caches of random keys."""

import math

import plain
import torch

SCALE = 3 / 512**0.5


def pack_pages(codes, scales, rotary, padding=0):
    """From [pages, P, 448] in e4m3, [pages, P, 7] of exponents and [pages, P, 64] in bfloat16."""
    pages, entries, _ = codes.shape
    values = torch.cat((codes.view(torch.uint8), rotary.view(torch.uint8)), -1)
    scale_bytes = torch.nn.functional.pad(scales + 127, (0, 1), value=255).to(torch.uint8)
    rest = torch.full((pages, padding), 255, dtype=torch.uint8)
    return torch.cat((values.flatten(1), scale_bytes.flatten(1), rest), 1)


def attend(q, keys_of_rows, scale=SCALE, sink=None, rotations=None):
    """Returns the output, lse and max_logits."""
    q = q.cpu().double()
    output = torch.zeros_like(q)
    lse = torch.full(q.shape[:2], math.inf, dtype=torch.float64)
    max_logits = -lse
    for row, keys in enumerate(keys_of_rows):
        if len(keys) > 0:
            logits = q[row] @ keys.T * scale
            lse[row], max_logits[row] = logits.logsumexp(-1), logits.amax(-1)
            output[row] = logits.softmax(-1) @ keys
            if sink is not None:
                output[row] *= (lse[row] - sink.cpu()).sigmoid()[:, None]
    if rotations is not None:
        turns = torch.complex(*rotations.cpu().double().chunk(2, -1)).conj()
        torch.view_as_complex(output[..., 448:].unflatten(-1, (32, 2))).mul_(turns[:, None])
    return output, lse, max_logits


class Case(plain.ModuleCase):
    def integers(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def pages(self, pages, entries, padding=0):
        """A cache [pages, entries, 584] with `padding` bytes after each page, and its keys by slot."""
        codes = (64 * torch.randn(pages, entries, 448)).to(torch.float8_e4m3fn)
        scales, rotary = (
            torch.randint(-7, -4, (pages, entries, 7)),
            torch.randn(pages, entries, 64).bfloat16(),
        )
        keys = torch.cat((codes.double() * 2.0 ** scales.repeat_interleave(64, -1), rotary.double()), -1)
        memory = pack_pages(codes, scales, rotary, padding).to(self.device)
        return memory[:, : entries * 584].unflatten(1, (entries, 584)), keys.flatten(0, 1)

    def assert_heads_close(self, actual, expected):
        """Within two roundings to bfloat16, and exact where a head is zeros."""
        self.assertEqual((actual.dtype, actual.shape), (torch.bfloat16, expected.shape))
        errors = (actual.cpu().double() - expected).norm(dim=-1)
        self.assertTrue((errors <= 2**-7 * expected.norm(dim=-1)).all(), errors)

    def assert_logits_close(self, actual, expected):
        self.assertEqual(actual.dtype, torch.float32)
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=1e-4)
