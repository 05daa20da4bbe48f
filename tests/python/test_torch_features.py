"""Modules under autocast, tracers, threads and peft, and how long they live."""

import contextlib
import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import billfish
import peft
import plain
import torch
from torch.fx.experimental.proxy_tensor import make_fx


class Projection(torch.nn.Module):
    """It reads the weight's dtype and device, as transformers' models do."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.unused = torch.nn.Parameter(torch.ones(1))  # peft asks a model for its first parameter

    def forward(self, input):
        return self.layer(input.to(self.layer.weight.device, self.layer.weight.dtype))


class OnCpu(plain.ModuleCase):
    def setUp(self):
        super().setUp()
        torch.compiler.reset()  # or the CPU's and the GPU's graphs together pass its limit on recompiling
        self.weight = plain.random_weight("mxfp4", 40, 160, bias=True)
        self.linear = billfish.Linear(self.weight, device=self.device)

    def test_autocast_casts_the_input(self):
        model = torch.nn.Sequential(self.moe(), self.linear)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for dtype in (torch.bfloat16, torch.float16):
            for given in (torch.float32, torch.bfloat16, torch.float16):
                rows = self.rows(4, 160, dtype=given)
                with torch.autocast(self.device, dtype):
                    outputs = model(rows), compiled(rows)
                for output in outputs:
                    self.assertEqual(output.dtype, dtype)
                    self.assertTrue(torch.equal(output, model(rows.to(dtype))))

    def test_tracers_and_the_profiler_see_the_operator(self):
        rows, other = self.rows(4, 160), self.rows(4, 160)
        for traced in (make_fx(self.linear)(rows), torch.jit.trace(lambda x: self.linear(x), rows)):
            self.assertTrue(torch.equal(traced(other), self.linear(other)))
        self.assertTrue(torch.equal(torch.vmap(self.linear)(rows[:, None])[0], self.linear(rows[:1])))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            self.linear(rows)
        self.assertIn("billfish::linear", [each.name for each in profile.events()])

    def test_the_weight_tells_its_shape_dtype_and_device(self):
        model, rows = Projection(self.linear), torch.randn(4, 160)
        self.assertEqual((self.linear.weight.shape, self.linear.bias.shape), ((40, 160), (40,)))
        self.assertIsNone(billfish.Linear(plain.random_weight("mxfp4", 40, 160)).bias)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for dtype in (torch.bfloat16, torch.float16):
            model.to(dtype)
            for run in (model, compiled):
                self.assertEqual(run(rows).dtype, dtype)
                self.assert_rows_close(run(rows), plain.linear(self.weight, rows))

    def test_the_weights_values_are_out_of_reach(self):
        layer, rows, dense = self.linear, self.rows(4, 160), self.rows(40, 160)
        for number, use in enumerate(
            (
                lambda: torch.nn.functional.linear(rows, layer.weight),
                lambda: rows @ layer.weight.T,
                lambda: dense + layer.weight,
                lambda: 2 * layer.bias,
                lambda: layer.weight == 0,
                lambda: layer.weight[0],
                lambda: layer.weight.data.add_(1),
                lambda: layer.weight.data_ptr(),
                lambda: layer.reset_parameters(),
                lambda: setattr(layer.weight, "data", dense),
                lambda: setattr(layer.weight, "requires_grad", True),
                lambda: setattr(layer, "weight", torch.nn.Parameter(dense)),
                lambda: setattr(layer, "bias", None),
            )
        ):
            with self.subTest(number), self.assertRaisesRegex(billfish.UnsupportedError, "billfish.Linear"):
                use()
        self.assert_same_bytes(layer.export().tensors(), self.weight.tensors())

    def test_lora_adds_to_a_layer(self):
        settings = peft.LoraConfig(target_modules=["layer"], r=4, lora_alpha=8, init_lora_weights=False)
        model, rows = peft.get_peft_model(Projection(self.linear), settings), self.rows(4, 160)
        a, b = (each["default"].weight.cpu().double() for each in (model.layer.lora_A, model.layer.lora_B))
        expected = plain.linear(self.weight, rows) + 2 * rows.cpu().double() @ a.T @ b.T
        self.assert_rows_close(model(rows), expected)
        self.assert_rows_close(model.unload()(rows), plain.linear(self.weight, rows))

    def assert_old_or_new(self, run, changes):
        """One thread applies two changes in turn, and every answer in two others is that of one of them."""

        def answer():
            return tuple(plain.as_bytes(run()).tolist())

        def watch():
            stream = torch.cuda.stream(torch.cuda.Stream()) if self.device == "cuda" else None
            with stream or contextlib.nullcontext():
                return {answer() for _ in range(100)}

        whole = {(change(), answer())[1] for change in changes}
        with ThreadPoolExecutor(2) as pool:
            watchers = [pool.submit(watch) for _ in range(2)]
            while not all(each.done() for each in watchers):
                for change in changes:
                    change()
        self.assertEqual(len(whole), 2)
        self.assertEqual(len(set.union(*(each.result() for each in watchers)) - whole), 0)

    def test_calls_and_exports_see_an_update_whole_or_not_at_all(self):
        weights, rows = [plain.random_weight("mxfp4", 512, 1024) for _ in range(2)], self.rows(2, 1024)
        layer = billfish.Linear(weights[0], device=self.device)
        for run in (
            lambda: layer(rows),
            lambda: torch.ops.billfish.linear(rows, layer.storage, layer.spec),
            lambda: layer.export().values[::64, ::64],
        ):
            self.assert_old_or_new(run, [lambda each=each: layer.update(each) for each in weights])

    def test_calls_see_a_state_dict_whole_or_not_at_all(self):
        layer, rows, routing = self.moe(), self.rows(16, 160), self.routing(16)
        others = self.moe(), self.moe()
        for name, run in (
            ("experts", lambda: layer.experts(rows, *routing)),
            ("router", lambda: layer.router(rows)[1]),
        ):
            load, states = (
                getattr(layer, name).load_state_dict,
                [getattr(e, name).state_dict() for e in others],
            )
            self.assert_old_or_new(run, [functools.partial(load, state) for state in states])

    def test_a_deleted_module_is_freed_at_once(self):
        gc.disable()
        self.addCleanup(gc.enable)
        for build in (self.moe, lambda: billfish.Linear(self.weight, device=self.device)):
            module = build()
            module(self.rows(2, 160))
            module.load_state_dict(copy.deepcopy(module).cpu().half().state_dict())
            watched = [weakref.ref(each) for each in (*module.modules(), *module.buffers())]
            del module
            self.assertEqual([each() for each in watched], [None] * len(watched))

    def test_weights_in_place_live_as_long_as_the_storage(self):
        weight, rows = plain.random_weight("mxfp4", 40, 160), self.rows(2, 160).cpu()
        layer, watched = billfish.Linear(weight, weights_in_place=True), weakref.ref(weight.values)
        storage, spec, expected = layer.storage, layer.spec, layer(rows)
        del layer, weight
        self.assertIsNotNone(watched())
        self.assertTrue(torch.equal(torch.ops.billfish.linear(rows, storage, spec), expected))
        del storage
        self.assertIsNone(watched())


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
