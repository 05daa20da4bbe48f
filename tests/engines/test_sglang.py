"""SGLang's own layers, loaders and weight updates."""

import contextlib
import copy
import os
import subprocess
import sys
import tempfile
import unittest
import unittest.mock

import billfish
import checkpoints
import contract
import plain
import torch
from billfish.engines import deep_gemm_checks
from checkpoints import CHECKPOINTS, FP8
from contract import DEVICE, EXPERTS, HIDDEN, TOP_K, WIDTH
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import offloader
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_exec, get_flags, get_model, get_parallel, publish
from sglang.srt.server_args import ServerArgs


def setUpModule():
    contract.require_release("sglang")
    contract.publish_entry_points()
    os.environ["BILLFISH_LAYERS"] = "experts,linear"
    load_plugins()
    publish(ServerArgs(model_path="dummy", device=DEVICE), role="test", ranks=SpawnRanks(world_rank=0))
    parallel_state.init_distributed_environment(
        world_size=1, rank=0, local_rank=0, backend="gloo",
        distributed_init_method=f"file://{contract.scratch.name}/store",
    )  # fmt: skip
    parallel_state.initialize_model_parallel(backend="gloo")


def as_rank(rank, kind):
    place = {}
    for group in ("tp", "attn_tp", kind):
        place |= {f"{group}_size": 2, f"{group}_rank": rank, f"{group}_group": None}
    return get_parallel().override(**place)


class InSglang:
    def build(self, **more):
        with torch.device(DEVICE):
            return self.construct(params_dtype=torch.bfloat16, **more)

    def load(self, layer, weights):
        self.write(layer, weights)
        DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))

    def update(self, layer, weights):
        DefaultModelLoader.restore_weights_before_loading(layer, torch.device(DEVICE))
        self.load(layer, weights)

    def test_running_before_loading_is_refused(self):
        with self.assertRaisesRegex(ValueError, "still being loaded"):
            self.run_layer(self.build(), *self.inputs(1))

    def test_it_saves_and_loads_as_shards(self):
        """SGLang's loader finishes the empty layer first, and then copies into its state dict."""
        a, inputs, folder = self.random(), self.inputs(9), self.enterContext(tempfile.TemporaryDirectory())
        served, sharded = self.loaded(a), loader.ShardedStateLoader(LoadConfig(load_format="sharded_state"))
        expected = self.run_layer(served, *inputs)
        sharded.save_model(served, folder)
        model = unittest.mock.Mock(model_path=folder, dtype=torch.bfloat16)
        with (
            unittest.mock.patch.object(loader, "_initialize_model", lambda *_: self.build()),
            unittest.mock.patch.object(sharded, "model_quant_config"),
        ):
            again = sharded.load_model(model_config=model, device_config=unittest.mock.Mock(device=DEVICE))
        self.assertTrue(torch.equal(self.run_layer(again, *inputs), expected))
        self.update(again, self.random())
        sharded.reload_weights(again, model)
        self.assertTrue(torch.equal(self.run_layer(again, *inputs), expected))

    def test_it_runs_as_the_offloader_calls_it(self):
        """That moves parameters one by one, and gives each forward a copy of them."""
        weights, inputs = self.random(), self.inputs(9)
        with get_exec().offload.override(cpu_offload_gb=1):
            layer = self.loaded(weights)
        memories = [each.untyped_storage().nbytes() for each in layer.parameters()]
        self.assertLess(sum(memories), 1.1 * self.stored_bytes(weights))
        copies = offloader._get_offloaded_device_state(layer.state_dict(keep_vars=True).items(), DEVICE)
        with torch.nn.utils.stateless._reparametrize_module(layer, copies):
            self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(weights, *inputs))

    def test_the_weight_cache_stays_with_sglang(self):
        layer = self.build()
        contract.announce_once.cache_clear()
        with (
            get_model().override(weight_cache_mode="client"), self.assertLogs("billfish") as logs,
            contextlib.suppress(ValueError, RuntimeError),  # it may have no kernel for a CPU
        ):  # fmt: skip
            self.quantization().get_quant_method(layer, "layer")
        self.assertIn("with the weight cache stay on SGLang's kernels", logs.output[0])

    def test_an_update_that_was_not_begun_fails(self):
        layer, inputs = self.loaded(self.random()), self.inputs(9)
        before = self.run_layer(layer, *inputs)
        with self.assertRaises((IndexError, RuntimeError, AssertionError)):
            self.write(layer, self.random())
        self.assertTrue(torch.equal(self.run_layer(layer, *inputs), before))


class ExpertsInSglang(InSglang):
    def construct(self, **more):
        more = self.arguments | more
        return FusedMoE(
            EXPERTS, HIDDEN, self.width, 0, TOP_K, quant_config=self.quantization(), prefix="experts", **more
        )

    def run_layer(self, layer, rows, ids, weights):
        return layer(rows, StandardTopKOutput(weights, ids.int(), None))

    def write(self, layer, experts):
        for number, expert in enumerate(experts):
            for shard, weight in zip(("w1", "w3", "w2"), expert, strict=True):
                for suffix, tensor in self.tensors(weight).items() if weight else ():
                    name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                    parameter = getattr(layer, name)
                    parameter.weight_loader(parameter, tensor, name, shard, number)


class ByExpert:
    def test_an_update_may_cover_only_a_part(self):
        a, b, inputs = self.random(), self.random(), self.inputs(40)
        layer = self.loaded(a)
        self.update(layer, b[:1])
        self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(b[:1] + a[1:], *inputs))

    def test_ranks_add_up(self):
        experts, inputs = self.random(), self.inputs(9)
        # With no accelerator, SGLang cannot say where its map of experts should go.
        self.enterContext(unittest.mock.patch.object(standard, "get_device", lambda: DEVICE))
        for kind in ("moe_tp", "moe_ep"):
            parts = []
            for rank in range(2):
                with as_rank(rank, kind):
                    layer = self.loaded(experts)
                    parts.append(self.run_layer(layer, *inputs).float())
                self.assertLess(contract.held_bytes(layer), 0.55 * self.stored_bytes(experts))
            self.assert_rows_close(sum(parts), self.expected(experts, *inputs))


class V4Experts(ByExpert, ExpertsInSglang, contract.Experts):
    arguments = {"swiglu_limit": 10.0, "routed_scaling_factor": 1.5}

    def quantization(self):
        config = Fp8Config.from_config(FP8)
        config.is_fp4_experts = True
        return config

    def tensors(self, weight):
        return {"weight": weight.values.view(torch.int8), "weight_scale_inv": weight.scales}

    def expected(self, *arguments):
        return 1.5 * super().expected(*arguments)

    def test_another_activation_stays_with_sglang(self):
        contract.announce_once.cache_clear()
        with self.assertLogs("billfish") as logs:
            method = self.build(activation="silu_rounded").quant_method
        self.assertIn("silu_rounded activation stay on SGLang's kernels", logs.output[0])
        self.assertEqual(type(method).__module__.partition(".")[0], "sglang")

    def test_offloaded_experts_stay_with_sglang(self):
        layer = self.build()
        with get_exec().moe.override(kt_weight_path="weights"):
            method = self.quantization().get_quant_method(layer, "experts")
        self.assertEqual(type(method).__module__.partition(".")[0], "sglang")


class GptOssExperts(ExpertsInSglang, contract.Experts):
    bias, gating, width = True, {"limit": 7.0, "gpt_oss": True}, 352
    arguments = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}

    def quantization(self):
        return Mxfp4Config.from_config({"quant_method": "mxfp4"})

    def write(self, layer, experts):
        for part, suffix in (("values", "weight"), ("scales", "weight_scale"), ("bias", "weight_bias")):
            for stack, tensor in zip(("w13", "w2"), contract.interleaved(experts, part), strict=True):
                parameter = getattr(layer, f"{stack}_{suffix}")
                parameter.weight_loader(parameter, tensor, f"{stack}_{suffix}", None, None)

    def test_blackwells_default_runner_pads_nothing(self):
        hidden = 352  # like gpt-oss's 2880, no multiple of 256
        experts = [plain.random_expert("mxfp4", hidden, WIDTH, bias=True) for _ in range(EXPERTS)]
        with get_flags().moe.override(runner_backend=MoeRunnerBackend.FLASHINFER_MXFP4), torch.device(DEVICE):
            layer = FusedMoE(
                EXPERTS, hidden, WIDTH, 0, TOP_K, params_dtype=torch.bfloat16,
                quant_config=self.quantization(), prefix="experts", **self.arguments,
            )  # fmt: skip
        self.assertEqual(layer.hidden_size, 512)
        self.load(layer, experts)
        rows, *routing = self.inputs(9)
        inputs = rows[:, :hidden], *routing
        self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(experts, *inputs))


class LinearInSglang(InSglang):
    def construct(self, prefix="gate_up", **more):
        return MergedColumnParallelLinear(
            HIDDEN, [WIDTH] * 2, quant_config=self.quantization(), prefix=prefix, **more
        )

    def write(self, layer, parts):
        for number, part in enumerate(parts):
            for name, tensor in (self.tensors(part) | {"bias": part.bias}).items():
                getattr(layer, name).weight_loader(getattr(layer, name), tensor, number)

    def run_layer(self, layer, rows):
        return layer(rows)[0]


class Fp8Linear(LinearInSglang, contract.Linear):
    def quantization(self):
        return Fp8Config.from_config(FP8)

    def tensors(self, weight):
        return {"weight": weight.values, "weight_scale_inv": weight.scales}

    def test_what_attention_reads_stays_with_sglang(self):
        method = self.build(prefix="self_attn.kv_b_proj").quant_method
        self.assertEqual(type(method).__module__.partition(".")[0], "sglang")

    def test_a_quantised_input_is_refused(self):
        with self.assertRaisesRegex(billfish.UnsupportedError, "BILLFISH_LAYERS=experts"):
            self.run_layer(self.loaded(self.random()), billfish.quantize_activations(*self.inputs(4)))


class OfCheckpoint:
    def quantization(self):
        config = copy.deepcopy(self.checkpoint.config) | {"packed_modules_mapping": {}}
        return get_quantization_config(config["quant_method"]).from_config(config)

    def tensors(self, weight):
        return self.checkpoint.tensors(weight)


class ExpertsOfCheckpoint(OfCheckpoint, ByExpert, ExpertsInSglang):
    arguments = {"swiglu_limit": 10.0, "serves_fused_mxfp4": False}


class LinearOfCheckpoint(OfCheckpoint, LinearInSglang):
    def by_columns(self, rank):
        with as_rank(rank, "moe_tp"), torch.device(DEVICE):
            return RowParallelLinear(
                HIDDEN,
                WIDTH,
                False,
                params_dtype=torch.bfloat16,
                quant_config=self.quantization(),
                prefix="down",
            )


globals().update(
    checkpoints.cases(
        CHECKPOINTS,
        (ExpertsOfCheckpoint, contract.PublishedExperts),
        (LinearOfCheckpoint, contract.PublishedLinear),
    )
)


class ExpertsCutInsideBlocks(ExpertsOfCheckpoint, contract.PublishedExperts):
    checkpoint, width = CHECKPOINTS["Fp8Block"], 384


class Activations(contract.Activations, ExpertsOfCheckpoint, contract.PublishedExperts):
    checkpoint, arguments, gating = CHECKPOINTS["ModelOptNvfp4"], {}, {}
    activations = {
        "gelu": {"activation": "gelu"},
        "gelu_tanh": {"activation": "gelu_tanh"},
        "step": {"gemm1_clamp_limit": 3.0},
        "sloped": {"gemm1_alpha": 0.5, "gemm1_clamp_limit": 3.0, "gate_up_interleaved": False},
        "situ": {"activation": "situ", "gemm1_clamp_limit": 9.0},
        "relu2": {"activation": "relu2", "is_gated": False},
        "on_input": {"apply_router_weight_on_input": True},
    }


class OneSwitch(plain.Case):
    """BILLFISH_ENABLE=1 alone. Billfish is told which card it has, and SGLang which runner."""

    def logged(self, case, card, runner="auto", **settings):
        with (
            contract.switched_on(), contract.settings(**settings), contract.on_card(card),
            get_flags().moe.override(runner_backend=MoeRunnerBackend(runner)),
        ):  # fmt: skip
            return case.logged(case.build)

    def test_it_takes_what_sglang_has_no_kernel_for(self):
        for case in (V4Experts(), GptOssExperts(), globals()["Fp8BlockPublishedExperts"]()):
            self.assertRegex(self.logged(case, 80), "experts run on .* with exact activations")

    def test_it_takes_what_it_runs_faster(self):
        self.assertRegex(
            self.logged(V4Experts(), 90, "humming"), "mxfp4 experts run on .* with fp8 activations"
        )

    def test_it_leaves_what_was_not_timed(self):
        fp8 = globals()["Fp8BlockPublishedExperts"]()
        self.assertIn("fp8_block experts stay on SGLang's triton kernel, since", self.logged(fp8, 90))
        self.assertIn("linear layers stay on SGLang's default kernel, since", self.logged(Fp8Linear(), 80))
        self.assertIn("with fp8 activations", self.logged(fp8, 90, LAYERS="experts"))

    def test_a_format_that_billfish_lacks_is_logged(self):
        case = Fp8Linear()
        case.quantization = lambda: Fp8Config.from_config(FP8 | {"weight_block_size": None})
        self.assertIn("does not read the weights of its Fp8LinearMethod", self.logged(case, 90))


ON_A_CARD = """
import site; site.addsitedir({package!r})
import unittest.mock, sglang.srt.utils as utils
with unittest.mock.patch.multiple(utils, is_cuda=lambda: True, get_device_sm=lambda: {card}):
    from sglang.srt.layers import deep_gemm_wrapper as wrapper
print(wrapper.ENABLE_JIT_DEEPGEMM)
if wrapper.ENABLE_JIT_DEEPGEMM:
    import torch
    ones = torch.ones(128, 128, dtype=torch.bfloat16, device={device!r})
    a = wrapper.deep_gemm.per_token_cast_to_fp8(ones, True)
    a = a[0], wrapper.get_mn_major_tma_aligned_tensor(a[1])
    wrapper.gemm_nt_f8f8bf16(a, wrapper.deep_gemm.per_block_cast_to_fp8(ones, True), ones)
    print(ones.unique().item())
    from sglang.srt.batch_invariant_ops import batch_invariant_ops as invariant
    print(invariant._ENABLE_MM_DEEPGEMM, len(wrapper.compile_utils._INITIALIZATION_DICT))
    rows = ones[:, :72].contiguous()
    print(invariant._matmul_persistent_deepgemm(rows, (rows / 128).T, torch.float32).unique().item())
"""


class OnDeepGemm(unittest.TestCase):
    def test_its_check_is_lifted_and_its_wrapper_runs(self):
        """In new processes, since it checks while it imports. It is told what the card is."""
        for asked, card, expected in (
            ("0", 86, ["False"]),
            ("1", 86, ["128.0", "False", "0", "9216.0"]),
            ("1", 90, ["128.0", "True", "0", "9216.0"]),
        ):
            code = ON_A_CARD.format(package=os.path.dirname(billfish.__path__[0]), device=DEVICE, card=card)
            with contract.settings(DEEP_GEMM=asked):
                result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
            printed = [line for line in result.stdout.splitlines() if "DeepGEMM" not in line]
            self.assertEqual(" ".join(printed).split()[-len(expected) :], expected, result.stderr)

    def test_its_linear_layers_keep_triton_on_sm89(self):
        from sglang.srt.layers.quantization import fp8_utils

        for each in (
            unittest.mock.patch.object(fp8_utils, "_dispatch_auto_backend", fp8_utils._dispatch_auto_backend),
            unittest.mock.patch.object(fp8_utils.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        ):
            self.enterContext(each)
        deep_gemm_checks.in_sglangs_linear(fp8_utils)
        for capability, kernel in ((89, "triton"), (90, "deepgemm")):
            with contract.on_card(capability):
                self.assertRegex(fp8_utils._dispatch_auto_backend().__name__, f"^{kernel}")


if __name__ == "__main__":
    unittest.main()
