"""Rows as DeepEP delivers them: in e4m3, and in its contiguous and masked layouts."""

import billfish
import plain
import torch

HIDDEN, EXPERTS = 256, 3


class OnCpu(plain.Case):
    device = "cpu"

    def setUp(self):
        super().setUp()
        self.build("mxfp4")

    def build(self, format, **options):
        self.routed = [plain.random_expert(format, HIDDEN, 128) for _ in range(EXPERTS)]
        self.shared = plain.random_expert("fp8_block", HIDDEN, 128)
        self.layer = billfish.Experts(
            self.routed, shared=self.shared, first_expert=EXPERTS, device=self.device, **options
        )

    def e4m3(self, *shape):
        """Values, scales that are column-major as DeepEP's, and what they stand for."""
        values = (64 * torch.randn(*shape, HIDDEN)).to(self.device, torch.float8_e4m3fn)
        scales = (2.0 ** torch.randint(-8, -4, (*shape[:-1], HIDDEN // 128, shape[-1]))).to(self.device).mT
        return values, scales, values.float() * scales.repeat_interleave(128, -1)

    def expected(self, rows, experts):
        return plain.experts(self.routed, None, rows, experts[:, None], torch.ones(len(rows), 1))

    def test_routed_rows_in_e4m3(self):
        self.build("mxfp4", dtype=torch.float16)
        values, scales, rows = self.e4m3(7)
        ids, weights = torch.randint(2 * EXPERTS, (7, 2)).to(self.device), torch.rand(7, 2).to(self.device)
        expected = plain.experts(self.routed, self.shared, rows, ids - EXPERTS, weights)
        for layout in (scales, scales.contiguous()):
            output = self.layer(values, ids, weights, input_scales=layout)
            self.assertEqual(output.dtype, torch.float16)
            self.assert_rows_close(output, expected)

    def test_contiguous_rows_with_padding(self):
        experts = torch.tensor([0, 0, 0, -1, 2, 2, -1, -1], dtype=torch.int32, device=self.device)
        real = experts >= 0
        second = ("fp8", 6e-2) if plain.takes_fp8(self.device) else ("exact", 1e-2)
        for format, activations, tolerance in (("mxfp4", "exact", 1e-2), ("fp8_block", *second)):
            self.build(format, activations=activations)
            values, scales, rows = self.e4m3(8)
            scales[~real] = rows[~real] = torch.nan
            expected = self.expected(rows[real], experts[real])
            for output in (
                self.layer.run_contiguous(values, experts, input_scales=scales, expected_rows=5),
                self.layer.run_contiguous(rows.bfloat16(), experts),
            ):
                self.assert_rows_close(output[real], expected, tolerance)
                self.assertFalse(output[~real].any())

    def test_padding_is_zero_unless_that_is_turned_off(self):
        rows = torch.randn(EXPERTS, 4, HIDDEN).to(self.device, torch.bfloat16)
        counts = torch.tensor([4, 0, 1], device=self.device)
        # With this, torch fills new tensors with NaN.
        torch.use_deterministic_algorithms(True)
        self.addCleanup(torch.use_deterministic_algorithms, False)
        zeroed, left = (self.layer.run_masked(rows, counts, zero_padding=each) for each in (True, False))
        self.assert_masked(zeroed, rows, counts)
        self.assertEqual(left.isnan().sum().item(), 7 * HIDDEN)
        self.assertTrue(torch.equal(zeroed, left.nan_to_num()))

    def assert_masked(self, output, rows, counts):
        real = (torch.arange(rows.shape[1]) < counts.cpu()[:, None]).to(self.device)
        self.assert_rows_close(output[real], self.expected(rows[real], real.nonzero()[:, 0]))

    def test_masked_rows_eagerly_and_compiled(self):
        values, scales, rows = self.e4m3(EXPERTS, 8)
        counts = torch.tensor([8, 0, 3], dtype=torch.int32, device=self.device)
        for run in (
            self.layer.run_masked,
            torch.compile(self.layer.run_masked, fullgraph=True, backend="aot_eager"),
        ):
            self.assert_masked(run(values, counts, input_scales=scales, expected_count=4), rows, counts)

    def test_mistakes_are_named(self):
        values, scales, rows = self.e4m3(EXPERTS, 4)
        counts = torch.ones(EXPERTS, dtype=torch.int32, device=self.device)
        for mistake, words in (
            (lambda: self.layer.run_masked(values, counts), "needs input_scales"),
            (
                lambda: self.layer.run_masked(rows.half(), counts, input_scales=scales),
                "must be float8_e4m3fn",
            ),
            (lambda: self.layer.run_masked(values, counts, input_scales=scales.int()), "torch.int32 scales"),
            (
                lambda: self.layer.run_masked(values, counts, input_scales=scales[:, :2]),
                "input_scales has shape",
            ),
            (lambda: self.layer.run_masked(values[:2], counts, input_scales=scales), r"\[3, capacity"),
            (lambda: self.layer.run_masked(values, counts[:2], input_scales=scales), "counts has shape"),
            (lambda: self.layer.run_contiguous(rows[0].half(), counts), "row_experts has shape"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                mistake()


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_a_graph_sees_new_counts(self):
        values, scales, rows = self.e4m3(EXPERTS, 128)
        counts = torch.zeros(EXPERTS, dtype=torch.int32, device=self.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = self.layer.run_masked(values, counts, input_scales=scales, expected_count=2)
        counts.copy_(torch.tensor([1, 128, 70]))
        graph.replay()
        self.assert_masked(output, rows, counts)
