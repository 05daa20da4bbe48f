"""Linear, Experts and Router on tensors."""

import copy
import io
import unittest.mock
import weakref
from dataclasses import replace

import billfish
import numpy
import plain
import torch


class OnCpu(plain.ModuleCase):
    def test_linear_in_every_format_and_dtype(self):
        for format in plain.FORMATS:
            weight = plain.random_weight(format, 200, 160, bias=True)
            layer = billfish.Linear(weight.to(self.device))
            self.assert_same_bytes(layer.export().tensors(), weight.tensors())
            for dtype in (torch.bfloat16, torch.float16):
                rows = self.rows(2, 3, 160, dtype=dtype)
                self.assertEqual(layer(rows).dtype, dtype)
                self.assert_rows_close(layer(rows), plain.linear(weight, rows), 4e-3)

    def test_auto_activations_follow_the_device(self):
        weight = plain.random_weight("mxfp4", 64, 256)
        layer = billfish.Linear(weight, activations="auto")
        for device in ("cpu", self.device, "cpu"):
            suited = "int8" if device == "cpu" else "exact"
            rows = self.rows(3, 256).to(device)
            self.assertEqual((layer.to(device).activations, layer.format), (suited, "mxfp4"))
            named = billfish.Linear(weight, device=device, activations=suited)
            self.assertTrue(torch.equal(layer(rows), named(rows)))

    def test_inputs_of_any_strides_and_no_tokens(self):
        layer = billfish.Linear(plain.random_weight("mxfp4", 40, 64), device=self.device)
        for rows in (
            self.rows(64, 5).T,
            self.rows(5, 67)[:, 3:],
            self.rows(5, 128)[:, :64],
            self.rows(64).expand(5, 64),
        ):
            self.assertTrue(
                torch.equal(layer(rows), layer(rows.clone(memory_format=torch.contiguous_format)))
            )
        self.assertEqual(layer(self.rows(0, 64)).shape, (0, 40))
        self.assertEqual(self.moe()(self.rows(0, 160)).shape, (0, 160))

    def test_experts_in_every_format_with_any_top_k(self):
        for format in plain.FORMATS:
            routed, shared = [plain.random_expert(format) for _ in range(4)], plain.random_expert("fp8_block")
            layer = billfish.Experts(routed, shared=shared, device=self.device)
            for top_k in (1, 3):
                rows, (ids, weights) = self.rows(7, 160), self.routing(7, top_k=top_k)
                ids[0, 0] = -1
                self.assert_rows_close(
                    layer(rows, ids, weights), plain.experts(routed, shared, rows, ids, weights)
                )

    def test_ids_through_an_offset_or_a_map(self):
        routed = [plain.random_expert("mxfp4") for _ in range(2)]
        layer = billfish.Experts(routed, first_expert=2, device=self.device)
        rows, (_, weights) = self.rows(3, 160), self.routing(3)
        ids = torch.tensor([[2, 0], [3, 2], [4, 3]], device=self.device)
        self.assert_rows_close(layer(rows, ids, weights), plain.experts(routed, None, rows, ids - 2, weights))
        table = torch.tensor([1, -1, 0, 0, -1], device=self.device)
        self.assert_rows_close(
            layer(rows, ids, weights, table), plain.experts(routed, None, rows, table[ids], weights)
        )

    def test_stacks_as_engines_keep_them(self):
        gate_up = billfish.quantize(self.rows(3, 256, 160) / 12, "fp8_block")
        down = billfish.quantize(self.rows(3, 160, 128) / 12, "fp8_block")
        routed = list(
            map(billfish.Expert, gate_up.rows(0, 128).unbind(), gate_up.rows(128).unbind(), down.unbind())
        )
        self.assertTrue(torch.equal(plain.decoded(routed[1].up), plain.decoded(gate_up)[1, 128:]))
        rows, (ids, weights) = self.rows(5, 160), self.routing(5, experts=3)
        self.assert_rows_close(
            billfish.Experts(routed)(rows, ids, weights), plain.experts(routed, None, rows, ids, weights)
        )
        with self.assertRaisesRegex(ValueError, "cut the blocks"):
            gate_up.rows(64)

    def test_updates_keep_the_address_and_can_be_undone(self):
        layer = self.moe().experts
        arguments = self.rows(9, 160), *self.routing(9)
        before, address, old = layer(*arguments), layer.storage.data_ptr(), layer.export(2)
        layer.update([plain.random_expert("mxfp4")], first=2)
        self.assertFalse(torch.equal(layer(*arguments), before))
        layer.update([old], first=2)
        self.assertTrue(torch.equal(layer(*arguments), before))
        self.assertEqual(layer.storage.data_ptr(), address)

    def test_weights_in_place_are_held_until_they_are_replaced(self):
        routed, shared = [plain.random_expert("mxfp4") for _ in range(4)], plain.random_expert("fp8_block")
        layer = billfish.Experts(routed, shared=shared, weights_in_place=True)
        arguments = self.rows(9, 160), *self.routing(9)
        expected = plain.experts(routed, shared, *arguments)
        watched = [weakref.ref(each.down.values) for each in (routed[0], routed[3], shared)]
        layer.update([layer.export(0)])
        del routed, shared
        self.assertEqual([each() is None for each in watched], [True, False, False])
        self.assert_rows_close(copy.deepcopy(layer).to(self.device)(*arguments), expected)
        self.assert_rows_close(layer(*(each.cpu() for each in arguments)), expected)

    def test_casting_a_model_rounds_nothing(self):
        layer, rows = self.moe(), self.rows(4, 160)
        before = layer(rows)
        self.assertTrue(torch.equal(layer.half().float().bfloat16()(rows), before))

    def test_only_published_bytes_are_stored(self):
        layer, other, rows = self.moe("nvfp4"), self.moe("nvfp4"), self.rows(4, 160)
        state = layer.state_dict()
        self.assertEqual(state["experts.3.down.values"].shape, (160, 48))
        self.assertNotIn("experts.storage", state)
        other.load_state_dict(state)
        file = io.BytesIO()
        torch.save(layer, file)
        self.assertNotIn(bytes(layer.experts.storage[:16].tolist()), file.getvalue())
        file.seek(0)
        for twin in (other, copy.deepcopy(layer), torch.load(file, weights_only=False)):
            self.assertTrue(torch.equal(twin(rows), layer(rows)))
        del state["experts.0.up.scales"]
        with self.assertRaisesRegex(RuntimeError, "0.up.scales must come with"):
            other.load_state_dict(state, strict=False)

    def test_loading_a_part_touches_only_its_experts(self):
        layer, other = self.moe("mxfp4"), self.moe("mxfp4")
        before = layer.state_dict()
        part = {
            key: tensor
            for key, tensor in other.state_dict().items()
            if key.startswith(("experts.1.", "experts.2.up.", "experts.shared."))
        }
        with unittest.mock.patch.object(billfish._module, "transfer", wraps=billfish._module.transfer) as spy:
            missing, unexpected = layer.load_state_dict(part, strict=False)
        self.assertEqual(
            [(verb, first, len(weights) // 3) for (verb, _, _, first, weights), _ in spy.call_args_list],
            [("export", 2, 1), ("export", -1, 1), ("prepare", -1, 1), ("prepare", 1, 2)],
        )
        self.assertEqual((set(missing), unexpected), (before.keys() - part.keys(), []))
        self.assert_same_bytes(layer.state_dict(), before | part)

    def test_numbers_may_come_from_numpy_or_torch(self):
        routed = [plain.random_expert("fp8_block") for _ in range(3)]
        routed = [[replace(each, block=numpy.array([128, 128])) for each in expert] for expert in routed]
        layer = billfish.Experts(
            routed, limit=numpy.float32(0.5), first_expert=numpy.int64(1), batch_invariant=numpy.True_
        ).to(self.device)
        routed = [billfish.Expert(*expert) for expert in routed]
        routed[2] = plain.random_expert("fp8_block")
        layer.update(routed[2:], torch.tensor(2))
        self.assert_same_bytes(layer.export(numpy.uint8(2)).up.tensors(), routed[2].up.tensors())
        rows, (ids, weights) = self.rows(5, 160), self.routing(5, experts=3)
        self.assert_rows_close(
            layer(rows, ids + 1, weights), plain.experts(routed, None, rows, ids, weights, limit=0.5)
        )

    def test_numbers_are_not_cut_to_32_bits(self):
        expert, big = plain.random_expert("fp8_block", 32, 32), 2**32
        layer = billfish.Experts([expert], device=self.device)
        for mistake, words in (
            (lambda: billfish.Experts([expert], first_expert=big), "first_expert"),
            (lambda: billfish.Experts([expert], first_expert=0.5), "first_expert"),
            (lambda: billfish.Linear(replace(expert.up, block=(big + 128, 128))), "block"),
            (lambda: billfish.Linear(expert.up, device=256), "device"),
            (lambda: billfish.quantize(self.rows(32, 32), "fp8_block", block=(big + 128, 128)), "block"),
            (lambda: billfish.Router(self.rows(4, 32), big + 2), "top_k"),
            (lambda: billfish.Router(self.rows(4, 32), 2, groups=big + 1), "groups"),
            (lambda: billfish.plan("mxfp4", big * big + 64, 64), "hidden"),
            (lambda: billfish.plan("mxfp4", 64, 64, experts=big + 1), "experts"),
            (lambda: billfish.plan("mxfp4", 64, 64, architecture=big + 90), "architecture"),
            (lambda: layer.export(big), "number"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                mistake()
        table = torch.tensor([big], device=self.device)
        self.assertFalse(layer(self.rows(2, 32), *self.routing(2, experts=1), table).any())

    def test_a_number_names_a_gpu(self):
        expert = plain.random_expert("mxfp4")
        for build in (
            lambda: billfish.Linear(expert.up, device=0),
            lambda: billfish.Experts([expert], device=0),
        ):
            if torch.cuda.is_available():
                self.assertEqual(build().storage.device, torch.device("cuda", 0))
            else:
                self.assertRaisesRegex(billfish.UnsupportedError, "(?i)cuda|gpu", build)

    def test_a_lazy_sequence_is_asked_once_for_each_expert(self):
        routed = [plain.random_expert("mxfp4") for _ in range(3)]
        lazy = unittest.mock.MagicMock()
        lazy.__len__.return_value, lazy.__getitem__.side_effect = 3, routed.__getitem__
        layer = billfish.Experts(lazy, device=self.device)
        self.assertEqual([each.args for each in lazy.__getitem__.call_args_list], [(0,), (1,), (2,)])
        self.assert_same_bytes(layer.export(2).down.tensors(), routed[2].down.tensors())

    def test_routing_is_laid_out_as_the_input_or_flat(self):
        layer, rows, (ids, weights) = self.moe().experts, self.rows(2, 3, 160), self.routing(6)
        expected = layer(rows.view(6, 160), ids, weights)
        for shape in ((6, 2), (2, 3, 2), (1, 6, 2)):
            self.assertTrue(torch.equal(layer(rows, ids.view(shape), weights), expected.view(2, 3, 160)))
        for arguments, words in (
            ((rows, ids.view(3, 2, 2), weights), "topk_ids"),
            ((rows, ids, weights.view(3, 2, 2)), "topk_weights"),
            ((rows.view(6, 160), ids.view(2, 3, 2), weights.view(3, 2, 2)), "topk_weights"),
            ((rows, ids, weights.view(4, 3)), "topk_weights"),
            ((rows, ids[:5], weights[:5]), "topk_ids"),
            ((rows, ids, weights, weights[0]), "expert_map is torch.float32"),
            ((rows, ids, weights, ids[0, :0]), "expert_map is empty"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                layer(*arguments)

    def test_lack_of_memory_is_pythons_error_and_torchs(self):
        values = torch.zeros(1, 1, dtype=torch.bfloat16).expand(2**17, 2**17)
        expert = billfish.Expert(*[billfish.Weight(values)] * 3)
        layer = billfish.Linear(plain.random_weight("mxfp4", 32, 32), device=self.device)
        for greedy in (
            lambda: billfish.Experts([expert] * 4096, device=self.device),
            lambda: layer(self.rows(32).expand(2**50, 32)),
        ):
            with self.assertRaises(MemoryError) as caught:
                greedy()
            self.assertIsInstance(caught.exception, torch.OutOfMemoryError)

    def test_mistakes_are_named(self):
        weight = plain.random_weight("mxfp4", 40, 64)
        layer = billfish.Linear(weight, device=self.device)
        nan = weight.scales.view(torch.uint8).clone().index_fill(0, torch.tensor([7]), 255)
        for mistake, kind, words in (
            (lambda: layer(self.rows(3, 32)), billfish.InvalidArgumentError, r"\[3, 32\]"),
            (lambda: layer(self.rows(3, 64).float()), billfish.InvalidArgumentError, "F32"),
            (
                lambda: layer.update(replace(weight, scales=weight.scales[:5])),
                ValueError,
                r"scales has shape \[5, 2\]",
            ),
            (
                lambda: layer.update(replace(weight, scales=nan, name="w")),
                billfish.BadDataError,
                "w.scales.*row 7",
            ),
            (lambda: layer.update(plain.random_weight("nvfp4", 40, 64)), ValueError, "nvfp4"),
            (lambda: layer.update(plain.random_weight("mxfp4", 41, 64)), ValueError, "41"),
            (lambda: billfish.Linear(replace(weight, scales=None)), ValueError, "no scales"),
            (lambda: billfish.Linear(weight, activation="fp8"), ValueError, "'activation' is no option"),
            (lambda: billfish.Linear(weight, allow_requantizing="no"), ValueError, "True or False"),
            (lambda: billfish.Linear(weight, backend="sm1"), billfish.UnsupportedError, "sm1"),
            (
                lambda: torch.ops.billfish.linear(self.rows(3, 64), layer.storage[:256], layer.spec),
                ValueError,
                "storage",
            ),
            (lambda: billfish.Router(torch.randn(4, 32, dtype=torch.float64), 2), ValueError, "would round"),
        ):
            with self.subTest(words), self.assertRaisesRegex(kind, words):
                mistake()
        self.assert_same_bytes(layer.export().tensors(), weight.tensors())

    def test_operators_pass_torchs_checks(self):
        moe, rows = self.moe(), self.rows(5, 160)
        linear = billfish.Linear(plain.random_weight("mxfp4", 40, 160), device=self.device)
        operators = torch.ops.billfish
        for operator, arguments in (
            (operators.linear, (rows, linear.storage, linear.spec)),
            (operators.experts, (rows, *self.routing(5), moe.experts.storage, moe.experts.spec, None, 0)),
            (
                operators.route,
                (rows, moe.router.weight, 2, "softmax", 1, 1, True, 1.0, None, None, None, None),
            ),
        ):
            # test_schema's copy of the storage may be misaligned, and it takes the move for a write.
            checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
            torch.library.opcheck(operator, arguments, test_utils=checks)

    def test_compiles_whole_for_any_number_of_tokens(self):
        linear = billfish.Linear(plain.random_weight("fp8_block", 40, 160), device=self.device)
        model = torch.nn.Sequential(self.moe(), linear)
        compiled = torch.compile(model, fullgraph=True, dynamic=True)
        for tokens in (3, 70):
            rows = self.rows(tokens, 160)
            self.assertTrue(torch.equal(compiled(rows), model(rows)))


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_a_graph_sees_new_inputs_and_weights(self):
        layer, rows = self.moe(), self.rows(5, 160)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = layer(rows)
        rows.copy_(self.rows(5, 160))
        layer.experts.update([plain.random_expert("mxfp4") for _ in range(4)])
        graph.replay()
        self.assertTrue(torch.equal(output, layer(rows)))

    def test_moving_prepares_again(self):
        layer, rows = self.moe(), self.rows(5, 160)
        before = layer(rows)
        self.assertTrue(layer.cpu().experts.backend.startswith("cpu"))
        self.assert_rows_close(layer(rows.cpu()), before, 2e-2)
        self.assertTrue(torch.equal(layer.cuda()(rows), before))
