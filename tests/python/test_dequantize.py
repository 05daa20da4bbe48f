"""billfish.dequantize."""

from dataclasses import replace

import billfish
import plain
import test_formats
import torch


class OnCpu(plain.ModuleCase):
    def assert_gives(self, weight, values):
        """A value times one scale is rounded once. A global scale's reciprocal and its product round too."""
        weight = weight.to(self.device)
        floats = billfish.dequantize(weight, torch.float32)
        torch.testing.assert_close(
            floats.cpu(), values.float(), rtol=2**-22 * (weight.global_scale is not None), atol=0
        )
        self.assertTrue(torch.equal(billfish.dequantize(weight), floats.bfloat16()))
        self.assertTrue(torch.equal(billfish.dequantize(weight, torch.float16), floats.half()))

    def test_what_quantize_gives(self):
        for shape in ((70, 1056), (2, 3, 5, 64), (0, 32)):
            for format, options in (
                ("mxfp4", {}),
                ("nvfp4", {}),
                ("fp8_block", {}),
                ("fp8_block", {"block": (3, 48), "power_of_two_scales": True}),
            ):
                weight = billfish.quantize(torch.randn(shape), format, **options)
                with self.subTest(shape=shape, format=format):
                    self.assert_gives(weight, plain.decoded(weight))

    def test_the_formats_without_a_quantiser(self):
        weight, values = test_formats.int4(9, 1152, 96, torch.float16)
        self.assert_gives(weight, values)
        self.assert_gives(replace(weight, values=weight.values.view(torch.int32)), values)
        self.assert_gives(*test_formats.fp8_row(9, 544))
        self.assert_gives(*test_formats.mxfp8(9, 544))
        self.assert_gives(billfish.Weight(values.bfloat16()), values.bfloat16())

    def test_weights_as_engines_keep_them(self):
        weight = plain.random_weight("mxfp4", 8, 64, bias=True)
        values = plain.decoded(weight)
        self.assert_gives(
            replace(weight, scales=weight.scales.view(torch.uint8)).rows(1, None, 2), values[1::2]
        )
        weight = replace(plain.random_weight("nvfp4", 8, 64), global_scale_divides=True)
        self.assert_gives(weight, plain.decoded(weight))

    def test_it_compiles(self):
        weight = plain.random_weight("nvfp4", 8, 64).to(self.device)
        compiled = torch.compile(lambda: billfish.dequantize(weight) * 2, fullgraph=True, backend="aot_eager")
        self.assertTrue(torch.equal(compiled(), billfish.dequantize(weight) * 2))

    def test_refusals(self):
        mx, nv = (plain.random_weight(format, 8, 64).to(self.device) for format in ("mxfp4", "nvfp4"))
        for words, weight, dtype in (
            ("dtype is torch.float64", mx, torch.float64),
            (r"scales has shape \[7, 2\]", replace(mx, scales=mx.scales[1:]), torch.float32),
            ("global_scale has 0 entries", replace(nv, global_scale=None), torch.float32),
            ("global_scale has 1 entries", replace(mx, global_scale=nv.global_scale), torch.float32),
            ("does not take", replace(mx, scales=mx.scales.view(torch.uint8).int()), torch.float32),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                billfish.dequantize(weight, dtype)


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
