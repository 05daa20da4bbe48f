"""Layers' gradients against float64 autograd on the decoded weights, and the refusals of all others."""

import functools
from dataclasses import replace
from unittest import mock

import billfish
import plain
import test_formats
import torch
from billfish.ops import _chunks, widening
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

HIDDEN, WIDTH, EXPERTS = 160, 96, 5
LIMIT = 2.5
CLAMPED = {"limit": LIMIT}


def clamped(function):
    return lambda g, u: function(g.clamp(max=LIMIT), u.clamp(-LIMIT, LIMIT))


FUNCTIONS = {
    "swiglu": (CLAMPED, clamped(lambda g, u: functional.silu(g) * u)),
    "gpt_oss": (CLAMPED, clamped(lambda g, u: g * (1.702 * g).sigmoid() * (u + 1))),
    "step": (CLAMPED, lambda g, u: functional.silu(g).clamp(max=LIMIT) * u.clamp(-LIMIT, LIMIT)),
    "geglu": (CLAMPED, clamped(lambda g, u: functional.gelu(g) * u)),
    "geglu_tanh": ({}, lambda g, u: functional.gelu(g, approximate="tanh") * u),
    "situ": ({"limit": 0.5, "up_limit": 2}, lambda g, u: (2 * g).tanh() * g.sigmoid() * (u / 2).tanh()),
    "relu2": ({}, lambda _, u: u.relu() ** 2),
}
MAKERS = {
    "int4": functools.partial(test_formats.int4, group=32),
    "fp8_row": test_formats.fp8_row,
    "mxfp8": test_formats.mxfp8,
}
FORMATS = (*plain.FORMATS, *MAKERS)


class Matrix:
    """A weight, and the function that it is in float64."""

    def __init__(self, format, features, k, bias=False):
        if format in MAKERS:
            self.weight, self.values = MAKERS[format](features, k)
        else:
            self.weight = plain.random_weight(format, features, k)
            self.values = plain.decoded(self.weight)
        if bias:
            self.weight = replace(self.weight, bias=torch.randn(features).bfloat16())

    def __call__(self, rows):
        return rows @ self.values.T + (0 if self.weight.bias is None else self.weight.bias.double())


class Model:
    """Experts, and the same in float64."""

    def __init__(self, format="mxfp4", gating="swiglu", bias=False, parts=False, on_input=False):
        def expert(hidden, bias):
            gate = None if gating == "relu2" else Matrix(format, WIDTH, hidden, bias and not on_input)
            return (
                gate,
                Matrix(format, WIDTH, hidden, bias and not on_input),
                Matrix(format, hidden, WIDTH, bias),
            )

        def packed(matrices):
            return billfish.Expert(*(each and each.weight for each in matrices))

        constants, self.function = FUNCTIONS[gating]
        self.routed = [expert(64 if parts else HIDDEN, bias) for _ in range(EXPERTS)]
        self.parts, self.on_input = parts, on_input
        self.keywords = {
            "experts": [*map(packed, self.routed)],
            "gating": gating,
            "weights_on_input": on_input,
            **constants,
        }
        if parts:
            self.shared, self.gate = expert(HIDDEN, False), Matrix("bf16", 1, HIDDEN)
            self.latent = Matrix("bf16", 64, HIDDEN), Matrix("fp8_block", HIDDEN, 64)
            self.keywords |= {
                "shared": packed(self.shared),
                "shared_gate": self.gate.weight,
                "latent": tuple(each.weight for each in self.latent),
            }

    def through(self, expert, rows, used, lora=(None,) * 4):
        gate, up, down = expert
        products = torch.cat([each(rows) for each in (gate, up) if each], -1)
        if lora[0] is not None:
            products = products + rows @ lora[0].T @ lora[1].T
        g, u = products[:, :WIDTH], products[:, -WIDTH:]
        # A gradient jumps at a clamp, and 16-bit products may fall on its other side.
        if self.keywords.get("limit") == LIMIT:
            limited = torch.cat([functional.silu(g) if self.keywords["gating"] == "step" else g, u.abs()], -1)
            self.near_a_clamp |= used & ((limited - LIMIT).abs() < LIMIT / 128).any(-1)
            self.clamps += int((limited[used & ~self.near_a_clamp] > LIMIT).sum())
        gated = self.function(g, u)
        return down(gated) + (0 if lora[2] is None else gated @ lora[2].T @ lora[3].T)

    def __call__(self, rows, ids, weights, *lora):
        self.near_a_clamp, self.clamps = torch.zeros(len(rows), dtype=torch.bool), 0
        inner, total = self.latent[0](rows) if self.parts else rows, 0
        for choice in range(ids.shape[1]):
            weight = weights[:, choice, None]
            before, after = (weight, 1) if self.on_input else (1, weight)
            for number, expert in enumerate(self.routed):
                used = ids[:, choice] == number
                own = [None if each is None else each[number] for each in lora or (None,) * 4]
                total = total + used[:, None] * after * self.through(expert, before * inner, used, own)
        if not self.parts:
            return total
        shared = self.through(self.shared, rows, torch.ones(len(rows), dtype=torch.bool))
        return self.latent[1](total) + self.gate(rows).sigmoid() * shared


def gradients(function, inputs, of_output):
    inputs = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*inputs), inputs, of_output)


def wide(tensor):
    return tensor.detach().cpu().double()


class OnCpu(plain.ModuleCase):
    def backends(self, weight):
        """Each that can run here, with exact activations."""
        report = billfish.Linear(weight, device=self.device).report
        return [each.backend for each in report if each.verdict in ("chosen", "outranked")]

    def assert_close(self, actual, expected, tolerance=1e-2):
        self.assertEqual(actual.shape, expected.shape)
        self.assertLessEqual((wide(actual) - expected).norm(), tolerance * expected.norm())

    def batch(self, tokens=96, dtype=torch.bfloat16):
        """Expert 1 is empty. Some slots have no expert, some an expert twice, and token 0 has none."""
        ids = torch.tensor([-1, 0, 2, 3, 4, 4, 9])[torch.randint(7, (tokens, 3))]
        ids[0], ids[1:, 0] = -1, ids[1:, 0].clamp(0, 4)
        return self.rows(tokens, HIDDEN, dtype=dtype), ids.to(self.device), self.routing(tokens, top_k=3)[1]

    def assert_right(self, model, dtype=torch.bfloat16, lora=(), **options):
        layer = billfish.Experts(**model.keywords, device=self.device, dtype=dtype, **options)
        rows, ids, weights = self.batch(dtype=dtype)
        inputs = [rows, weights, *(each for each in lora if each is not None)]

        def factors(given):
            given = iter(given)
            return [None if each is None else next(given) for each in lora]

        def ours(x, w, *given):
            return layer(x, ids, w, lora=billfish.ops.Lora(*factors(given)) if lora else None)

        def theirs(x, w, *given):
            return model(x, ids.cpu(), w, *factors(given))

        output = theirs(*map(wide, inputs))
        if lora:
            self.assert_rows_close(ours(*inputs)[1:], output[1:])
        kept = ~model.near_a_clamp
        self.assertGreater(kept.sum(), 8)
        self.assertEqual(model.clamps > 0, model.keywords.get("limit") == LIMIT)
        of_output = self.rows(len(rows), HIDDEN, dtype=dtype) * kept[:, None].to(self.device)
        actual, expected = (
            gradients(ours, inputs, of_output),
            gradients(theirs, map(wide, inputs), wide(of_output)),
        )
        moved = expected[0].any(-1)
        self.assert_rows_close(actual[0].cpu()[moved], expected[0][moved])
        self.assertFalse(actual[0].cpu()[~moved].any() or actual[1][(ids < 0) | (ids >= EXPERTS)].any())
        for own, right in zip(actual[1:], expected[1:], strict=True):
            self.assert_close(own, right)
        for again, first in zip(gradients(ours, inputs, of_output), actual, strict=True):
            self.assertTrue(torch.equal(again, first))

    def lora(self, rank=3, up=True, down=True, gated=True):
        shapes = (rank, HIDDEN), (WIDTH * (1 + gated), rank), (rank, WIDTH), (HIDDEN, rank)
        factors = [
            self.rows(EXPERTS, *shape, dtype=torch.float32) / (2 * shape[1]) ** 0.5 for shape in shapes
        ]
        return [each if given else None for each, given in zip(factors, (up, up, down, down), strict=True)]

    def small_scratch(self, weights):
        return mock.patch.dict(_chunks.BUDGETS, {self.device: _chunks.Budget(weights, 40_000)})

    def test_linear_layers_in_every_format_on_every_backend(self):
        for format in FORMATS:
            matrix = Matrix(format, 70, 416, bias=True)
            for number, backend in enumerate(self.backends(matrix.weight)):
                dtype = (torch.bfloat16, torch.float16)[number % 2]
                layer = billfish.Linear(matrix.weight, device=self.device, backend=backend)
                rows, of_output = self.rows(2, 3, 416, dtype=dtype), self.rows(2, 3, 70, dtype=dtype)
                with self.subTest(format=format, backend=backend), self.small_scratch(number * 50_000):
                    (actual,) = gradients(layer, [rows], of_output)
                    self.assert_rows_close(actual, wide(of_output) @ matrix.values, 4e-3)

    def test_experts_in_every_format_on_every_backend(self):
        for format in FORMATS:
            model = Model(format, "gpt_oss", bias=True)
            for backend in self.backends(model.routed[0][0].weight):
                with self.subTest(format=format, backend=backend):
                    self.assert_right(model, backend=backend)

    def test_every_activation_function(self):
        for gating in FUNCTIONS:
            for dtype in (torch.bfloat16, torch.float16):
                with self.subTest(gating=gating, dtype=dtype):
                    self.assert_right(Model("nvfp4", gating, bias=True), dtype)

    def test_a_gated_shared_expert_a_latent_width_and_weights_on_the_input(self):
        for gating in ("relu2", "geglu_tanh"):
            self.assert_right(Model("fp8_block", gating, bias=True, parts=True))
            self.assert_right(Model("fp8_block", gating, bias=True, on_input=True))

    def test_the_shared_experts_own_limit(self):
        shared, (rows, ids, weights) = plain.random_expert("bf16"), self.batch()
        layer = billfish.Experts([shared], shared=shared, limit=0.25, shared_limit=0, device=self.device)
        (actual,) = gradients(lambda x: layer(x, ids - 20, weights), [rows], rows)
        self.assert_rows_close(
            actual, gradients(lambda x: plain.swiglu(shared, x), [wide(rows)], wide(rows))[0]
        )

    def test_options_leave_the_gradient_that_of_the_exact_layer(self):
        options = [{"activations": "int8"}, {"widen_weights": True}]
        options += [{"weights_in_place": True}] if self.device == "cpu" else []
        for each in options:
            with self.subTest(each):
                self.assert_right(Model(), **each)

    def test_lora(self):
        self.assert_right(Model(bias=True, gating="gpt_oss"), lora=self.lora())
        self.assert_right(Model(gating="relu2"), lora=self.lora(down=False, gated=False))
        self.assert_right(
            Model(gating="situ", bias=True, on_input=True), torch.float16, self.lora(16, up=False)
        )

    def test_lora_that_does_not_fit_is_refused(self):
        layer, (rows, ids, weights) = billfish.Experts(**Model().keywords, device=self.device), self.batch()
        a, b, *_ = self.lora()
        for words, inputs, lora in (
            ("given together", (rows, ids, weights), (a,)),
            (r"lora.up_b has shape \[5, 96, 3\]", (rows, ids, weights), (a, b[:, :WIDTH])),
            ("topk_weights has shape", (rows, ids, weights[:, :2]), (a, b)),
            ("topk_ids has shape", (rows, ids[1:], weights), (a, b)),
            ("input has shape", (rows[:, :128], ids, weights), (a, b)),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                layer(*inputs, lora=billfish.ops.Lora(*lora))

    def test_chunks_of_any_size(self):
        for weights in (1, 300_000):
            with self.small_scratch(weights):
                self.assert_right(Model(bias=True), lora=self.lora())
                self.assert_right(Model(gating="situ", parts=True))

    def test_a_gpus_way_of_multiplying(self):
        """Grouped GEMMs in 16 bits. torch has a slow version of them for any device."""
        with (
            mock.patch.object(_chunks, "has_grouped_gemm", return_value=True),
            mock.patch.object(widening, "_multiplies_natively", return_value=True),
        ):
            self.assert_right(Model("fp8_block", "gpt_oss", bias=True), lora=self.lora())
            self.assert_right(Model("mxfp4", "situ", parts=True))

    def test_chunks_keep_to_their_bounds(self):
        counts = [3, 0, 25, 1, 1, 1, 0, 8]
        slots = torch.arange(sum(counts) + 2, device=self.device)
        chunks = list(_chunks.Sorted(slots, counts).chunks(3, 10))
        self.assertTrue(all(len(each.experts) <= 3 and len(each.slots) <= 10 for each in chunks))
        self.assertEqual([each.ends[-1] for each in chunks], [len(each.slots) for each in chunks])
        experts = torch.cat([each.experts[each.places] for each in chunks])
        self.assertEqual(
            experts.tolist(), [expert for expert, count in enumerate(counts) for _ in range(count)]
        )
        self.assertTrue(torch.equal(torch.cat([each.slots for each in chunks]), slots[:-2]))

    def test_ids_of_another_rank_and_dispatched_rows(self):
        keywords, (rows, ids, weights) = Model().keywords, self.batch()
        layer, shifted = (
            billfish.Experts(**keywords, device=self.device, first_expert=first) for first in (0, 7)
        )
        expected = gradients(lambda x, w: layer(x, ids, w), [rows, weights], rows)
        backwards = torch.tensor([4, 3, 2, 1, 0], device=self.device)
        for function in (lambda x, w: shifted(x, ids + 7, w), lambda x, w: layer(x, 4 - ids, w, backwards)):
            for actual, right in zip(gradients(function, [rows, weights], rows), expected, strict=True):
                self.assertTrue(torch.equal(actual, right))
        (actual,) = gradients(lambda x: layer.run_contiguous(x, ids[:, 0]), [rows], rows)
        (right,) = gradients(lambda x: layer(x, ids[:, :1], torch.ones_like(weights[:, :1])), [rows], rows)
        self.assertTrue(torch.equal(actual, right))

    def test_no_tokens(self):
        model = torch.nn.Sequential(
            self.moe(), billfish.Linear(Matrix("mxfp4", 8, HIDDEN).weight, device=self.device)
        )
        self.assertEqual(gradients(model, [self.rows(0, HIDDEN)], self.rows(0, 8))[0].shape, (0, HIDDEN))

    def test_routers(self):
        functions = {
            "softmax": lambda z: z.softmax(-1),
            "sigmoid": torch.sigmoid,
            "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
        }
        weight, bias = self.rows(12, 64, dtype=torch.float32) / 8, torch.randn(12)
        rows, of_weights = self.rows(2, 5, 64), self.rows(2, 5, 3, dtype=torch.float32)
        tokens = torch.randint(2, (2, 5), device=self.device)
        for score, function in functions.items():
            for options in (
                {"normalize": False, "groups": 3, "groups_kept": 2},
                {"scale": 2.5, "selection_bias": bias},
                {"hash_table": torch.tensor([[0, 3, 3], [2, 1, 11]])},
            ):
                router = billfish.Router(weight, 3, score=score, logit_bias=bias, **options)
                ids = router(rows, tokens)[0].cpu().long()
                x = wide(rows).requires_grad_()
                scores = function(x @ wide(weight).T + bias).gather(-1, ids)
                weights = router.scale * scores / (scores.sum(-1, keepdim=True) if router.normalize else 1)
                (actual,) = gradients(lambda x, router=router: router(x, tokens)[1], [rows], of_weights)
                with self.subTest(score=score, options=[*options]):
                    self.assert_rows_close(actual, torch.autograd.grad(weights, x, wide(of_weights))[0], 4e-3)

    def test_a_whole_layer(self):
        model, weight, rows = Model(gating="geglu_tanh"), self.rows(EXPERTS, HIDDEN) / 8, self.rows(9, HIDDEN)
        layer = billfish.Moe(
            billfish.Router(weight, 2), billfish.Experts(**model.keywords, device=self.device)
        )

        def theirs(x):
            logits, ids = (x @ wide(weight).T).topk(2)
            return model(x, ids, logits.softmax(-1))

        of_output = self.rows(9, HIDDEN)
        self.assert_rows_close(
            gradients(layer, [rows], of_output)[0], gradients(theirs, [wide(rows)], wide(of_output))[0]
        )

    def test_compiling_and_checkpointing_change_no_bit(self):
        moe, rows = self.moe(), self.rows(2, 6, HIDDEN)
        experts = billfish.Experts(**Model().keywords, device=self.device)
        linear = billfish.Linear(Matrix("mxfp4", HIDDEN, HIDDEN).weight, device=self.device)

        def block(x, *lora):
            x = linear(moe(x))
            return experts(x, *moe.router(x), lora=billfish.ops.Lora(*lora))

        def checkpointed(*inputs):
            return checkpoint(block, *inputs, use_reentrant=False)

        inputs = [rows, *self.lora()]
        expected = gradients(block, inputs, rows)
        for name, function in (
            ("checkpoint", checkpointed),
            ("autocast", torch.autocast(self.device, torch.bfloat16)(block)),
            ("aot_eager", torch.compile(checkpointed, fullgraph=True, backend="aot_eager")),
            ("inductor", torch.compile(block, fullgraph=True, dynamic=True)),
        ):
            with self.subTest(name):
                for actual, right in zip(gradients(function, inputs, rows), expected, strict=True):
                    self.assertTrue(torch.equal(actual, right))

    def test_only_the_inputs_are_kept_for_the_backward_pass(self):
        layer, (rows, ids, weights), saved = self.moe().experts, self.batch(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.data_ptr()), id):
            layer(rows.requires_grad_(), ids, weights)
        self.assertEqual(saved, [each.data_ptr() for each in (rows, ids, weights, layer.storage)])

    def test_a_layer_from_inference_mode_has_gradients(self):
        matrix, rows = Matrix("mxfp4", HIDDEN, HIDDEN), self.rows(3, HIDDEN)
        with torch.inference_mode():
            layer = billfish.Linear(matrix.weight, device=self.device)
        self.assert_rows_close(gradients(layer, [rows], rows)[0], wide(rows) @ matrix.values)

    def test_weights_that_change_before_the_backward_pass_are_an_error(self):
        layer = billfish.Linear(Matrix("mxfp4", 8, HIDDEN).weight, device=self.device)
        output = layer(self.rows(3, HIDDEN).requires_grad_())
        layer.update(Matrix("mxfp4", 8, HIDDEN).weight)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            output.sum().backward()

    def without_gradients(self):
        """Each operator's name, a function of one of its float inputs, and such an input."""
        moe, rows, (ids, weights) = self.moe(), self.rows(4, HIDDEN), self.routing(4)
        fp8, operators = billfish.quantize(self.rows(128, 128), "fp8_block"), torch.ops.billfish
        e4m3, scales = rows.to(torch.float8_e4m3fn), torch.ones(4, 2, device=self.device)
        settings = 2, "softmax", 1, 1, True, 1.0, None, None, None, None
        return (
            ("experts", lambda x: moe.experts(e4m3, ids, x, input_scales=scales), weights),
            ("route", lambda x: billfish.ops.route(rows, x, *settings)[1], moe.router.weight),
            ("quantize", lambda x: billfish.quantize_activations(x)[1], self.rows(4, 128)),
            ("requantize", lambda x: operators.requantize(fp8.values, x, (128, 128))[2], fp8.scales),
            (
                "convert_scales",
                lambda x: billfish.convert_scales(x, 128, 128, block=(128, 128), layout="sm90"),
                fp8.scales,
            ),
        )

    def assert_no_backward(self, name, function, input, wrap):
        # Beside another path, a missing gradient would look plausible.
        def total(x):
            return function(x).float().sum() + x.float().sum()

        result = wrap(total)(input.clone().requires_grad_())
        torch.testing.assert_close(result.detach(), total(input))
        with self.assertRaisesRegex(billfish.UnsupportedError, f"billfish.{name} .*no gradient"):
            result.backward()

    def test_any_other_backward_pass_is_an_error(self):
        for wrap in (lambda f: f, functools.partial(torch.compile, fullgraph=True, backend="aot_eager")):
            for name, function, input in self.without_gradients():
                with self.subTest(name):
                    torch.compiler.reset()
                    self.assert_no_backward(name, function, input, wrap)

    def test_other_ways_to_differentiate_are_errors(self):
        linear, rows = (
            billfish.Linear(Matrix("mxfp4", 40, HIDDEN).weight, device=self.device),
            self.rows(4, HIDDEN),
        )
        with forward_ad.dual_level():
            self.assertEqual(linear(rows).shape, (4, 40))
            with self.assertRaisesRegex(billfish.UnsupportedError, "no gradient in forward mode"):
                linear(forward_ad.make_dual(rows, rows))
        with self.assertRaisesRegex(billfish.UnsupportedError, "no gradient under torch.func"):
            torch.func.grad(lambda x: linear(x).sum() + x.sum())(rows)
        with self.assertRaisesRegex(billfish.UnsupportedError, "no gradient"):
            torch.func.jvp(linear, (rows,), (rows,))
        (first,) = torch.autograd.grad(linear(rows.requires_grad_()).square().sum(), rows, create_graph=True)
        with self.assertRaisesRegex(billfish.UnsupportedError, "no second derivative"):
            first.sum().backward()


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
