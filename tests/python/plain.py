"""The layers in plain float64 torch, and random packed weights."""

import math
import os
import unittest
from dataclasses import replace

import billfish
import torch

FORMATS = ("mxfp4", "fp8_block", "nvfp4", "bf16")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)

if os.environ.get("BILLFISH_REQUIRE_GPU", "") not in ("", "0") and not torch.cuda.is_available():
    raise RuntimeError("torch finds no GPU, although BILLFISH_REQUIRE_GPU is set")


def needs_gpu(test):
    """Gives a class or a method the label gpu for runner.py. Any other runner skips it without a GPU."""
    test.needs_gpu = True
    return unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")(test)


def takes_fp8(device):
    """No backend before SM89 has fp8 activations."""
    report = billfish.plan("fp8_block", 128, 128, device=device, activations="fp8")
    return any(each.verdict == "chosen" for each in report)


def decoded(weight):
    weight = weight.to("cpu")
    if weight.scales is None:
        return weight.values.double()
    if weight.values.dtype == torch.float8_e4m3fn:
        values, (rows, columns) = weight.values.double(), weight.block
    else:
        codes = weight.values.view(torch.uint8).long()
        codes = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)
        values = E2M1[codes] if weight.scales.element_size() == 1 else codes.double() - 8
        rows, columns = 1, values.shape[-1] // weight.scales.shape[-1]
    scales = weight.scales.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    values = values * scales[..., : values.shape[-2], : values.shape[-1]]
    if weight.global_scale is None:
        return values
    return values * weight.global_scale.double()[..., None, None] ** (
        -1 if weight.global_scale_divides else 1
    )


def linear(weight, rows):
    return rows.cpu().double() @ decoded(weight).T + (
        0 if weight.bias is None else weight.bias.cpu().double()
    )


def swiglu(expert, rows, limit=math.inf, gpt_oss=False):
    gate, up = linear(expert.gate, rows).clamp(max=limit), linear(expert.up, rows).clamp(-limit, limit)
    gated = gate * (1.702 * gate).sigmoid() * (up + 1) if gpt_oss else gate * gate.sigmoid() * up
    return linear(expert.down, gated)


def experts(routed, shared, rows, ids, weights, **gating):
    output = torch.zeros(rows.shape, dtype=torch.float64) if shared is None else swiglu(shared, rows)
    for number, expert in enumerate(routed):
        share = (weights.cpu().double() * (ids.cpu() == number)).sum(-1, keepdim=True)
        output += share * swiglu(expert, rows, **gating)
    return output


def random_weight(format, features, k, bias=False):
    sizes = (torch.rand(features, k // 32) + 0.2).repeat_interleave(32, -1)
    values = (torch.randn(features, k) * sizes / k**0.5).bfloat16()
    weight = billfish.Weight(values) if format == "bf16" else billfish.quantize(values, format)
    return replace(weight, bias=torch.randn(features).bfloat16()) if bias else weight


def random_expert(format, hidden=160, width=96, bias=False):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return billfish.Expert(*(random_weight(format, *shape, bias) for shape in shapes))


def as_bytes(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


class Case(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def assert_rows_close(self, actual, expected, tolerance=1e-2):
        self.assertEqual(actual.shape, expected.shape)
        actual, expected = actual.to(expected.device).double(), expected.double()
        self.assertLessEqual(
            ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item(), tolerance
        )

    def assert_same_bytes(self, actual, expected):
        """Of two dicts of tensors."""
        self.assertEqual(sorted(actual), sorted(expected))
        for name, tensor in expected.items():
            self.assertEqual((actual[name].dtype, actual[name].shape), (tensor.dtype, tensor.shape), name)
            self.assertTrue(torch.equal(as_bytes(actual[name]), as_bytes(tensor)), name)


class ModuleCase(Case):
    device = "cpu"

    def rows(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(self.device, dtype)

    def routing(self, tokens, experts=4, top_k=2):
        return torch.randint(experts, (tokens, top_k)).to(self.device), torch.rand(tokens, top_k).to(
            self.device
        )

    def moe(self, format="mxfp4"):
        experts = [random_expert(format) for _ in range(4)]
        router = billfish.Router(self.rows(4, 160), 2, score="sigmoid", selection_bias=torch.rand(4))
        return billfish.Moe(
            router, billfish.Experts(experts, shared=random_expert("fp8_block"), device=self.device)
        )
