"""The cache of calls' descriptions, and the copies, allocations and probes that bindings ask for."""

import json
import threading
import unittest.mock
from concurrent.futures import ThreadPoolExecutor

import billfish
import plain
import torch
from billfish import _binding, _formats, _spec, deep_gemm, flash_mla, ops


class OnCpu(plain.ModuleCase):
    def replies(self, run):
        """The first word of the library's reply to each of the calls that `run` makes."""
        replies, entry = [], _binding._entry

        def spy(*buffers):
            reply = entry(*buffers)
            replies.append(reply and json.loads(reply)[0])
            return reply

        with unittest.mock.patch.object(_binding, "_entry", spy):
            run()
        return replies

    def test_a_repeated_call_enters_the_library_once(self):
        moe, routing = self.moe(), self.routing(5)
        rounded = "fp8" if plain.takes_fp8(self.device) else "int8"
        linear = billfish.Linear(
            plain.random_weight("mxfp4", 40, 160), device=self.device, activations=rounded
        )
        d = self.rows(5, 5)
        for run in (
            linear,
            moe.router,
            lambda x: moe.experts(x, *routing),
            lambda x: deep_gemm.bf16_gemm_nt(x, x, d, d),
            billfish.quantize_activations,
        ):
            run(self.rows(5, 160))
            self.assertEqual(self.replies(lambda run=run: run(self.rows(5, 160))), [None])

    def test_inputs_of_one_size_do_not_share_a_description(self):
        """With Dynamo's guard, and with what stands in for it. There are more of them than a key keeps."""
        weight = plain.random_weight("mxfp4", 48, 64)
        layer, memory = billfish.Linear(weight, device=self.device), self.rows(1024)
        inputs = [memory[:384].view(shape) for shape in ((6, 64), (2, 3, 64), (3, 2, 64), (1, 6, 64))]
        inputs += [memory[:384].view(64, 6).T, memory[:768].view(6, 128)[:, :64], memory[1:385].view(6, 64)]
        inputs += [inputs[1].transpose(0, 1), inputs[0].half(), memory[:64].expand(6, 64)]
        for guard in (_binding._Guard, None):
            with unittest.mock.patch.object(_binding, "_Guard", guard):
                for rows in 2 * inputs:
                    output = layer(rows)
                    self.assertEqual(output.dtype, rows.dtype)
                    self.assert_rows_close(output, plain.linear(weight, rows), 4e-3)
                with self.assertRaisesRegex(billfish.InvalidArgumentError, r"input has shape \[12, 32\]"):
                    layer(memory[:384].view(12, 32))

    def test_it_matters_which_tensor_is_absent(self):
        weight, rows = self.rows(8, 32), self.rows(5, 32)
        bias = 100 * torch.eye(8)[3]
        for _ in range(2):
            ids, weights = billfish.Router(weight, 1, normalize=False, logit_bias=bias)(rows)
            self.assertTrue((ids == 3).all() and (weights > 0.999).all())
            ids, weights = billfish.Router(weight, 1, normalize=False, selection_bias=bias)(rows)
            self.assertTrue((ids == 3).all())
            self.assertLess(weights.min().item(), 0.9)

    def test_only_rows_that_kernels_cannot_read_are_copied(self):
        layer = billfish.Linear(plain.random_weight("mxfp4", 40, 64), device=self.device)
        wide = self.rows(2, 4, 128)
        for rows, copies in (
            (wide[..., 64:], 0),
            (wide[:, :1, :64], 0),
            (wide[:, :3, :64], 1),
            (wide[..., 1:65], 1),
        ):
            self.assertEqual(self.replies(lambda rows=rows: layer(rows)).count("copy"), copies)
            self.assertTrue(torch.equal(layer(rows), layer(rows.clone())))

    def test_outputs_are_ordinary_tensors_of_their_own(self):
        layer, rows = self.moe(), self.rows(2, 3, 160)
        first, second = layer(rows), layer(rows)
        self.assertNotEqual(first.data_ptr(), second.data_ptr())
        self.assertTrue(first.is_contiguous() and not first.is_inference())
        self.assertEqual((first.device, first.untyped_storage().nbytes()), (rows.device, first.nbytes))
        with torch.inference_mode():
            self.assertTrue(layer(rows).is_inference())

    def test_an_op_is_probed_once(self):
        a, b = self.rows(3, 96), self.rows(7, 96, dtype=torch.float32)
        with (
            unittest.mock.patch.object(_binding, "_probes", set()),
            unittest.mock.patch.object(_binding, "query", wraps=_binding.query) as spy,
        ):
            for rows in (a, a[:2]):
                ops.prenorm_gemm(rows, b, b.new_empty(len(rows), 7), b.new_empty(len(rows)))
        self.assertEqual([each.args for each in spy.call_args_list], [("probe", "prenorm", a.device)])

    def test_threads_that_make_a_first_call_together_share_one_handle(self):
        """A cached description has the handle's address, so no handle that was given out may be freed."""
        layer = billfish.Linear(plain.random_weight("mxfp4", 56, 352), device=self.device)
        rows, together, create = self.rows(2, 352), threading.Barrier(2, timeout=60), _spec.Handle

        def create_together(*arguments):
            together.wait()
            return create(*arguments)

        def first_call(_):
            return _spec.running_handle(layer.spec, rows.device, rows.dtype, 1), layer(rows)

        with unittest.mock.patch.object(_spec, "Handle", create_together), ThreadPoolExecutor(2) as threads:
            (first, output), (second, other) = threads.map(first_call, range(2))
        self.assertIs(first, second)
        self.assertTrue(torch.equal(output, other))

    def test_a_setting_may_be_a_tensor_of_one_integer(self):
        a, b, d = self.rows(1, 32, 32), self.rows(1, 32, 32), self.rows(1, 32, 32)
        counts = torch.tensor([32], dtype=torch.int32, device=self.device)
        deep_gemm.own.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, counts.max())
        self.assert_rows_close(d[0], a[0].double() @ b[0].double().T, 4e-3)

    def test_a_negative_count_of_logits_is_refused(self):
        q, kv = (self.rows(*shape).to(torch.float8_e4m3fn) for shape in ((1, 8, 128), (9, 128)))
        scales, weights = (self.rows(*shape, dtype=torch.float32) for shape in ((9,), (1, 8)))
        span = torch.tensor([[0], [9]], dtype=torch.int32, device=self.device)
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "-5 columns"):
            deep_gemm.own.fp8_fp4_mqa_logits((q, None), (kv, scales), weights, *span, False, -5)

    def test_the_matrices_of_one_transfer_lie_on_one_device(self):
        layer = self.moe().experts
        gate, up, down = layer.export(0)
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "values is on meta, but must be on cpu"):
            billfish.weight.transfer("prepare", layer._handle, layer.storage, 0, [gate, up.to("meta"), down])

    def test_arguments_of_the_wrong_kind_are_named(self):
        layer, rows, (ids, weights) = self.moe().experts, self.rows(2, 160), self.routing(2)
        stacks, counts = [self.rows(1, 32, 32) for _ in range(3)], ids[0, :1].int()
        for mistake, words in (
            (lambda: layer(rows.to("meta"), ids, weights), f"input is on meta, but must be on {self.device}"),
            (lambda: layer(rows, None, weights), "topk_ids is None"),
            (lambda: layer(rows, ids.short(), weights), "topk_ids is torch.int16"),
            (lambda: layer(rows.double(), ids, weights), "input is torch.float64"),
            (lambda: layer.update([layer.export(0)[:2]]), "three weights"),
            (lambda: billfish.Experts([layer.export(0)], gating="gelu"), "gating is 'gelu'.*swiglu, gpt_oss"),
            (lambda: billfish.quantize_activations(rows, layout="sm80"), "layout is 'sm80'.*grid, sm90"),
            (lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(*stacks, counts, 0.5), "expected_m is 0.5"),
            (
                lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(*stacks, counts, 2**32),
                "expected_m is 4294967296",
            ),
            (lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(*stacks, None, 1), "masked_m is None"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                mistake()

    def test_what_is_no_tensor_is_refused_by_name(self):
        q, streams = self.rows(1, 8, 512), self.rows(1, 4, 64)
        for bad in (None, 3, "text"):
            for name, call, arguments in (
                ("scores", ops.topk, (bad, 2)),
                ("rotations", ops.rotate_queries, (q, bad)),
                ("y", ops.hyper_merge, (streams, bad, q, q)),
                ("kv", flash_mla.flash_mla_sparse_fwd, (q, bad, q, 1.0)),
            ):
                with self.assertRaisesRegex(billfish.InvalidArgumentError, f"^{name} is .* must be a tensor"):
                    call(*arguments)


class Formats(plain.Case):
    def test_every_format_of_the_table_is_made_recognised_and_run(self):
        self.assertLessEqual(set(plain.FORMATS), set(_formats.FORMATS))
        dense, rows = torch.randn(64, 256).bfloat16(), torch.randn(3, 256).bfloat16()
        for name in _formats.QUANTIZED:
            weight = billfish.quantize(dense, name)
            self.assertEqual((weight.format, weight.features, weight.k), (name, 64, 256))
            self.assert_rows_close(billfish.Linear(weight)(rows), rows.double() @ dense.double().T, 0.25)
            blank = billfish.quantize(dense.to("meta"), name)
            self.assertEqual((blank.format, blank.scales.shape), (name, weight.scales.shape))


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_a_call_runs_on_the_current_stream(self):
        layer, rows = self.moe(), self.rows(5, 160)
        expected, late = layer(rows), torch.zeros_like(rows)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            self.assertTrue(torch.equal(layer(late.copy_(rows)), expected))

    def test_a_captured_first_call_leaves_the_probe_to_the_next(self):
        rows, graph = self.rows(11, 384), torch.cuda.CUDAGraph()
        with unittest.mock.patch.object(_binding, "_probes", set()) as probes:
            with torch.cuda.graph(graph):
                captured = billfish.quantize_activations(rows)[1]
            self.assertEqual(probes, set())
            graph.replay()
            self.assertTrue(torch.equal(billfish.quantize_activations(rows)[1], captured))
            self.assertEqual(probes, {("quantize", rows.device)})
