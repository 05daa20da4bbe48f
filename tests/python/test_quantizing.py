"""The quantising operators. tests/ops/quantize tests their bytes; this is about shapes and plumbing."""

import weakref

import billfish
import plain
import torch
from billfish import deep_gemm


class OnCpu(plain.Case):
    device = "cpu"

    def test_each_matrix_of_a_stack_is_close_to_its_original(self):
        stack = (torch.randn(3, 130, 160) * torch.tensor([1, 1e-2, 50])[:, None, None]).to(
            self.device, torch.bfloat16
        )
        for format, tolerance in (("fp8_block", 0.04), ("mxfp4", 0.2), ("nvfp4", 0.15)):
            weight = billfish.quantize(stack, format)
            self.assertEqual(weight.format, format)
            self.assert_rows_close(plain.decoded(weight), stack, tolerance)

    def test_least_error_lowers_the_error_of_fp4(self):
        stack = torch.randn(2, 64, 256, device=self.device)
        for format in ("mxfp4", "nvfp4"):
            usual, least = (
                (plain.decoded(billfish.quantize(stack, format, least_error=flag)).cpu() - stack.cpu()).norm()
                for flag in (False, True)
            )
            self.assertLess(least, 0.98 * usual)

    def test_the_result_does_not_hold_a_parameter(self):
        for format in ("fp8_block", "mxfp4", "nvfp4"):
            parameter = torch.nn.Parameter(torch.randn(16, 64, device=self.device))
            weight, reference = billfish.quantize(parameter, format), weakref.ref(parameter)
            del parameter
            self.assertIsNone(reference())
            self.assertFalse(weight.values.requires_grad or weight.scales.requires_grad)

    def test_activations_in_every_layout(self):
        rows = torch.randn(5, 640).to(self.device, torch.bfloat16)
        values, grid = billfish.quantize_activations(rows, power_of_two_scales=True)
        largest = rows.float().view(5, 5, 128).abs().amax(-1)
        self.assertTrue(torch.equal(grid, (largest / 448).log2().ceil().exp2()))
        self.assertTrue(
            torch.equal(
                values.float(), (rows.float() / grid.repeat_interleave(128, 1)).to(values.dtype).float()
            )
        )
        for layout, shape in (("sm90", (5, 5)), ("sm100", (5, 2))):
            _, scales = billfish.quantize_activations(rows, layout=layout, power_of_two_scales=True)
            self.assertEqual((scales.shape, scales.stride()), (shape, (1, 8)))
            self.assertTrue(
                torch.equal(billfish.convert_scales(grid, 5, 640, block=(1, 128), layout=layout), scales)
            )
            for given in (scales, scales.contiguous()):
                back = billfish.convert_scales(given, 5, 640, block=(1, 128), source=layout, layout="grid")
                self.assertTrue(torch.equal(back, grid))

    def test_scales_are_not_rounded_to_e8m0(self):
        scales = torch.ones(2, 3, device=self.device)
        scales[1, 2] = 0.75
        with self.assertRaisesRegex(billfish.BadDataError, r"block \(1, 2\) of matrix 0 has the scale 0.75"):
            billfish.convert_scales(scales, 130, 384, block=(128, 128), layout="sm100")
        with self.assertRaisesRegex(billfish.BadDataError, "requantise"):
            deep_gemm.transform_sf_into_required_layout(scales, 2, 96, (1, 32))

    def test_deep_gemms_casts_round_float32_once(self):
        rows = torch.full((1, 128), 448.0, device=self.device)
        rows[0, 1] = 17.001  # in bfloat16 it would be a tie, and go down to 16
        self.assertEqual(deep_gemm.per_token_cast_to_fp8(rows, False)[0][0, 1].item(), 18)

    def test_requantising_reports_its_error(self):
        weight = plain.random_weight("fp8_block", 200, 288).to(self.device)
        changed, error = billfish.requantize(weight)
        before = plain.decoded(weight)
        self.assertEqual(changed.scales.dtype, torch.float8_e8m0fnu)
        self.assertAlmostEqual(
            error.item(), ((plain.decoded(changed) - before).norm() / before.norm()).item(), 5
        )
        self.assertEqual(billfish.requantize(changed)[1].item(), 0)

    def test_requantising_in_place(self):
        weight = plain.random_weight("fp8_block", 200, 288).to(self.device)
        expected, expected_error = billfish.requantize(weight)
        before = plain.decoded(weight)
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "contiguous"):
            billfish.requantize(billfish.Weight(weight.values[:, :128], weight.scales[:, :1]), in_place=True)
        self.assertTrue(torch.equal(plain.decoded(weight), before))
        same, error = billfish.requantize(weight, in_place=True)
        self.assertIs(same, weight)
        self.assertEqual((weight.scales.dtype, error.item()), (torch.float32, expected_error.item()))
        self.assertTrue(torch.equal(plain.decoded(weight), plain.decoded(expected)))

    def test_compiles_whole(self):
        def everything(rows):
            weight, error = billfish.requantize(billfish.quantize(rows, "fp8_block"))
            _, grid = billfish.quantize_activations(rows, layout="sm90")
            back = billfish.convert_scales(grid, *rows.shape, block=(1, 128), source="sm90", layout="grid")
            return weight.values.float(), error, back

        compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
        for tokens in (5, 130):
            rows = torch.randn(tokens, 256).to(self.device, torch.bfloat16)
            torch.testing.assert_close(compiled(rows), everything(rows), rtol=0, atol=0)


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
