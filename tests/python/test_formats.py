"""INT4, FP8 by rows and MXFP8: how a Weight tells its format, and layers on each."""

import copy
import io
from dataclasses import replace

import billfish
import plain
import torch


def int4(features, k, group, dtype=torch.bfloat16):
    """A weight, and its values in float64."""
    codes = torch.randint(16, (features, k))
    scales = ((torch.rand(features, -(k // -group)) + 0.2) / (4 * k**0.5)).to(dtype)
    values = (codes - 8) * scales.double().repeat_interleave(group, -1)[:, :k]
    return billfish.Weight((codes[:, 0::2] + 16 * codes[:, 1::2]).byte().view(torch.int32), scales), values


def fp8_row(features, k, dtype=torch.float32):
    codes = torch.randn(features, k).to(torch.float8_e4m3fn)
    scales = ((torch.rand(features, 1) + 0.2) / k**0.5).to(dtype)
    return billfish.Weight(codes, scales), codes.double() * scales.double()


def mxfp8(features, k):
    codes = torch.randn(features, k).to(torch.float8_e4m3fn)
    scales = torch.randint(122, 126, (features, k // 32), dtype=torch.uint8)
    return billfish.Weight(codes, scales.view(torch.float8_e8m0fnu)), codes.double() * 2 ** (
        scales.double() - 127
    ).repeat_interleave(32, -1)


class OnCpu(plain.ModuleCase):
    def assert_runs(self, format, weight, values):
        layer, rows = billfish.Linear(weight, device=self.device), self.rows(11, weight.k)
        self.assertEqual((weight.format, layer.format), (format, format))
        self.assert_rows_close(layer(rows), rows.cpu().double() @ values.T, 4e-3)
        return layer

    def test_dtypes_and_shapes_tell_the_format(self):
        cases = [("int4", int4(70, 384, group)) for group in (32, 96, 128, 384)]
        cases += [
            ("int4", int4(70, 384, g, dtype)) for g in (32, 64) for dtype in (torch.float16, torch.float32)
        ]
        cases += [
            ("fp8_row", fp8_row(70, k, dtype)) for k in (96, 384) for dtype in (torch.float32, torch.bfloat16)
        ]
        for format, (weight, values) in [*cases, ("mxfp8", mxfp8(70, 384)), ("mxfp8", mxfp8(70, 32))]:
            layer = self.assert_runs(format, weight, values)
            self.assert_same_bytes(layer.export().tensors(), weight.tensors())
            self.assert_runs(format, layer.export(), values)
            self.assert_runs(format, weight.rows(1, None, 2), values[1::2])

    def test_mxfp4_with_widened_scales_is_not_taken_for_int4(self):
        weight = plain.random_weight("mxfp4", 40, 256)
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "must be E8M0"):
            billfish.Linear(replace(weight, scales=weight.scales.bfloat16()), device=self.device)

    def test_a_last_group_that_is_cut_short_needs_its_block(self):
        weight, values = int4(40, 192, 128)
        self.assert_runs("int4", replace(weight, block=(1, 128)), values)
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "block_k"):
            billfish.Linear(int4(40, 192, 16)[0], device=self.device)

    def test_experts_whose_down_has_one_group(self):
        for make in (lambda *shape: int4(*shape, 32), lambda *shape: int4(*shape, 160), fp8_row, mxfp8):
            triples = [[make(32, 160), make(32, 160), make(160, 32)] for _ in range(4)]
            layer = billfish.Experts(
                [billfish.Expert(*(each[0] for each in e)) for e in triples], device=self.device
            )
            wide = [billfish.Expert(*(billfish.Weight(each[1]) for each in e)) for e in triples]
            rows, (ids, weights) = self.rows(7, 160), self.routing(7, top_k=2)
            self.assert_rows_close(layer(rows, ids, weights), plain.experts(wide, None, rows, ids, weights))

    def test_modules_and_state_dicts_are_saved(self):
        for make in (
            lambda: int4(40, 256, 64),
            lambda: int4(40, 256, 256),
            lambda: fp8_row(40, 256),
            lambda: mxfp8(40, 256),
        ):
            layer, other = (billfish.Linear(make()[0], device=self.device) for _ in range(2))
            file, rows = io.BytesIO(), self.rows(3, 256)
            torch.save(layer.state_dict(), file)
            other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            self.assertTrue(torch.equal(other(rows), layer(rows)))
            self.assertTrue(torch.equal(copy.deepcopy(layer)(rows), layer(rows)))


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
