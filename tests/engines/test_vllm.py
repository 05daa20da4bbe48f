"""vLLM's own layers, loaders and reloading. Without a GPU, on its CPU platform."""

import contextlib
import copy
import os
import shutil
import tempfile
import unittest
import unittest.mock

import billfish
import checkpoints
import contract
import plain
import tiny_models
import torch
from billfish._tensors import aligned_bytes
from billfish.engines import policy
from checkpoints import CHECKPOINTS, FP8
from contract import DEVICE, EXPERTS, HIDDEN, TOP_K, WIDTH

os.environ["BILLFISH_LAYERS"] = "experts,linear"
if DEVICE == "cpu":
    # Its CPU platform insists on Triton, which it keeps without a driver only if told to expect no GPU.
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}

from vllm import distributed, envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor import offloader
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, all2all_utils
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
)
from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod
from vllm.model_executor.layers.quantization.inc.schemes.inc_mxfp4_moe import INCMxfp4MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils.fp8_utils import deepgemm_post_process_weight_scale_block
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import get_model, reload
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype


def config_of(folder, load_format="auto"):
    model = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64)
    return VllmConfig(model_config=model, load_config=LoadConfig(load_format=load_format, device=DEVICE))


def setUpModule():
    global config
    contract.require_release("vllm")
    contract.publish_entry_points()
    load_general_plugins()
    config = config_of(contract.tiny_model("gpt_oss"))
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{contract.scratch.name}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")


def as_card(capability):
    card = DeviceCapability(*divmod(capability, 10))
    return unittest.mock.patch.multiple(
        type(current_platform),
        _enum=PlatformEnum.CUDA,
        get_device_capability=classmethod(lambda *_, **__: card),
        support_deep_gemm=classmethod(lambda _: capability >= 90),
        supports_fp8=classmethod(lambda _: capability >= 89),
    )


class InVllm:
    reload_mode = "layerwise"

    def setUp(self):
        super().setUp()
        self.enterContext(set_current_vllm_config(config))
        self.enterContext(unittest.mock.patch.dict(os.environ, VLLM_RELOAD_MODE=self.reload_mode))

    def build(self, **more):
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()
        with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
            model = torch.nn.Sequential(self.construct(**more))
            reload.record_metadata_for_reloading(model)
        return model

    def load(self, model, weights):
        self.write(model[0], weights)
        process_weights_after_loading(model, config.model_config, torch.device(DEVICE))

    def write_all(self, model, weights):
        self.write(model[0], weights)

    def update(self, model, weights):
        reload.start_reload(model)
        self.assertEqual(reload.direct.direct_reload_active(model), self.reload_mode == "direct")
        self.write(model[0], weights)
        reload.finish_reload(model, config.model_config, torch.device(DEVICE))

    def test_running_before_loading_is_refused(self):
        with self.assertRaisesRegex(ValueError, "still being loaded"):
            self.run_layer(self.build(), *self.inputs(1))

    def offloader(self, uva=True):
        chosen = offloader.UVAOffloader(2**30)
        chosen.uva_offloading = uva
        self.addCleanup(offloader.set_offloader, offloader.get_offloader())
        offloader.set_offloader(chosen)

    def test_an_offloaded_layer_stays_in_host_memory(self):
        """As vLLM's offloader leaves it, with any one parameter chosen. On a CPU a copy plays the view."""
        self.offloader()
        views = []

        def view(host):
            views.append(stock(host) if DEVICE == "cuda" else aligned_bytes(host.nbytes, host.device))
            views[-1] = views[-1].view(host.dtype).view(host.shape).copy_(host)
            return views[-1]

        stock = current_platform.get_accelerator_view_from_cpu_tensor
        self.enterContext(
            unittest.mock.patch.object(
                type(current_platform), "get_accelerator_view_from_cpu_tensor", staticmethod(view)
            )
        )
        weights, inputs = self.random(), self.inputs(9)
        for chosen in (0, 1):
            model = self.build()
            parameter = [each for each in model.parameters() if each.dim() > 1][chosen]
            parameter.data, parameter._vllm_is_uva_offloaded = view(parameter.data.cpu()), True
            self.load(model, weights)
            elsewhere = [each for each in model.parameters() if each.data_ptr() != views[-1].data_ptr()]
            self.assertLess(
                sum(each.untyped_storage().nbytes() for each in elsewhere), 0.01 * views[-1].nbytes
            )
            self.assert_rows_close(self.run_layer(model, *inputs), self.expected(weights, *inputs))

    def test_offloading_that_runs_on_a_state_dict_stays_with_vllm(self):
        self.offloader(uva=False)
        contract.announce_once.cache_clear()
        with self.assertLogs("billfish") as logs, skip_checkpoint_backend_selection():
            self.build()
        self.assertIn("without UVA stay on vLLM's kernels", logs.output[0])


class ExpertsInVllm(InVllm):
    def construct(self, **more):
        more = {"quant_config": self.quantization()} | self.arguments | more
        return FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, self.width, prefix="experts", **more)

    def run_layer(self, model, rows, ids, weights):
        return model[0].routed_experts.forward_modular(rows, weights, ids)

    def write(self, runner, experts):
        for number, expert in enumerate(experts):
            # vLLM takes an up with no gate for a gate with no up.
            for shard, weight in zip(("w1", "w3" if expert.gate else "w1", "w2"), expert, strict=True):
                for suffix, tensor in self.tensors(weight).items() if weight else ():
                    name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                    parameter = getattr(runner.routed_experts, name)
                    parameter.weight_loader(parameter, tensor, name, shard, number)

    def test_the_whole_layer_routes_and_adds_its_shared_expert(self):
        experts, (rows, _, _) = self.random(), self.inputs(9)
        ids = torch.rand(9, EXPERTS).argsort()[:, :TOP_K].to(DEVICE)
        weights = torch.rand(9, TOP_K).to(DEVICE)
        model = self.build(custom_routing_function=lambda **_: (weights, ids), shared_experts=torch.nn.Tanh())
        self.load(model, experts)
        with set_forward_context(None, config):
            output = model[0](rows.clone(), torch.zeros(9, EXPERTS, device=DEVICE))
        self.assert_rows_close(
            output, self.expected(experts, rows, ids, weights) + rows.cpu().double().tanh()
        )


class Ranks:
    def test_ranks_add_up(self):
        """In turn, in this one process."""
        experts, inputs = self.random(), self.inputs(9)
        for by_experts in (False, True):
            parts = []
            for rank in range(2):
                with (
                    unittest.mock.patch.object(config.parallel_config, "enable_expert_parallel", by_experts),
                    unittest.mock.patch.object(distributed.get_tp_group(), "rank_in_group", rank),
                ):
                    model = self.build(tp_size=2)
                    self.load(model, experts)
                self.assertEqual(model[0].routed_experts.expert_map is not None, by_experts)
                self.assertLess(contract.held_bytes(model), 0.55 * self.stored_bytes(experts))
                parts.append(self.run_layer(model, *inputs).float())
            self.assert_rows_close(sum(parts), self.expected(experts, *inputs))


class V4Experts(Ranks, ExpertsInVllm, contract.Experts):
    arguments, values = {"swiglu_limit": 10.0}, "weight"

    def quantization(self):
        return get_quantization_config("deepseek_v4_fp8").from_config(FP8)

    def tensors(self, weight):
        return {self.values: weight.values, "weight_scale": weight.scales}

    def test_another_activation_stays_with_vllm(self):
        contract.announce_once.cache_clear()
        # Its own kernels may not be there.
        with self.assertLogs("billfish") as logs, skip_checkpoint_backend_selection():
            method = self.build(swiglu_alpha=2.0)[0].routed_experts.quant_method
        self.assertIn("mxfp4 experts with this silu activation stay on vLLM's kernels", logs.output[0])
        self.assertEqual(type(method).__module__.partition(".")[0], "vllm")


class V4ExpertsReloadedDirectly(V4Experts):
    reload_mode = "direct"


class CompressedTensorsExperts(V4Experts):
    values = "weight_packed"

    def method(self, moe):
        return compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod(moe)

    def quantization(self):
        quantization = super().quantization()
        quantization.get_quant_method = lambda layer, prefix: self.method(layer.moe_config)
        return quantization

    def test_an_unknown_subclass_stays_with_vllm(self):
        self.method = type("OtherMethod", (Mxfp4MoEMethod,), {})
        with self.assertLogs("billfish") as logs, skip_checkpoint_backend_selection():
            self.assertIsInstance(self.build()[0].routed_experts.quant_method, self.method)
        self.assertIn("does not read the weights of its OtherMethod", logs.output[0])


class IncExpertsReloadedDirectly(CompressedTensorsExperts):
    reload_mode = "direct"
    test_an_unknown_subclass_stays_with_vllm = None

    def method(self, moe):
        return INCMxfp4MoEMethod(moe, act_bits=16)


class GptOssExperts(ExpertsInVllm, contract.Experts):
    bias, gating, width = True, {"limit": 7.0, "gpt_oss": True}, 352
    arguments = {"activation": "swigluoai", "has_bias": True}

    def quantization(self):
        return get_quantization_config("gpt_oss_mxfp4")()

    def write(self, runner, experts):
        for part, suffix in (("values", "weight"), ("scales", "weight_scale"), ("bias", "bias")):
            for stack, tensor in zip(("w13", "w2"), contract.interleaved(experts, part), strict=True):
                parameter = getattr(runner.routed_experts, f"{stack}_{suffix}")
                parameter.weight_loader(parameter, tensor, f"{stack}_{suffix}", None, None)


class LinearInVllm(InVllm):
    def construct(self):
        return MergedColumnParallelLinear(
            HIDDEN, [WIDTH] * 2, quant_config=self.quantization(), prefix="gate_up"
        )

    def write(self, layer, parts):
        for number, part in enumerate(parts):
            for name, tensor in (self.tensors(part) | {"bias": part.bias}).items():
                getattr(layer, name).weight_loader(getattr(layer, name), tensor, number)

    def run_layer(self, model, rows):
        return model[0](rows)[0]


class Fp8Linear(LinearInVllm, contract.Linear):
    method = "fp8"

    def quantization(self):
        return get_quantization_config(self.method).from_config(FP8)

    def tensors(self, weight):
        return {"weight": weight.values, "weight_scale_inv": weight.scales}

    def test_a_layer_that_vllm_widens_is_its_own(self):
        """As the keys of DeepSeek-V3.2's indexer are."""
        parts, model = self.random(), self.build()
        self.assertTrue(DequantLinearMethod.wrap(model[0]))
        self.load(model, parts)
        self.assert_rows_close(model[0].weight, torch.cat([*map(plain.decoded, parts)]), 4e-3)

    def test_latent_attention_can_read_the_weight(self):
        parts = self.random()
        weight = get_and_maybe_dequant_weights(self.loaded(parts)[0], torch.bfloat16)
        self.assert_rows_close(weight, torch.cat([*map(plain.decoded, parts)]), 4e-3)


class V4LinearReloadedDirectly(Fp8Linear):
    method, e8m0, reload_mode = "deepseek_v4_fp8", True, "direct"


class OfCheckpoint:
    def quantization(self):
        config = copy.deepcopy(self.checkpoint.config)
        return get_quantization_config(config["quant_method"]).from_config(config)

    def tensors(self, weight):
        return self.checkpoint.tensors(weight)


class ExpertsOfCheckpoint(OfCheckpoint, Ranks, ExpertsInVllm):
    arguments = {"swiglu_limit": 10.0}


class LinearOfCheckpoint(OfCheckpoint, LinearInVllm):
    def by_columns(self, rank):
        with (
            unittest.mock.patch.multiple(distributed.get_tp_group(), rank_in_group=rank, world_size=2),
            torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16),
        ):  # fmt: skip
            return RowParallelLinear(HIDDEN, WIDTH, False, quant_config=self.quantization(), prefix="down")


globals().update(
    checkpoints.cases(
        CHECKPOINTS
        | {"Mxfp8": CHECKPOINTS["Mxfp8"]._replace(scales="weight_scale")},  # its models rename them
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
        "gelu_tanh": {"activation": "gelu_pytorch_tanh"},
        "step": {"activation": "swiglustep", "swiglu_limit": 3.0},
        "sloped": {
            "activation": "swigluoai_uninterleave",
            "swiglu_limit": 3.0,
            "swiglu_alpha": 0.5,
            "swiglu_beta": 1,
        },
        "situ": {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 9.0},
        "relu2": {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
        "on_input": {"apply_router_weight_on_input": True},
    }


class Dispatched(InVllm, plain.Case):
    """Between vLLM's own dispatch and combine. The ranks are taken in turn, in this one process."""

    test_running_before_loading_is_refused = test_an_offloaded_layer_stays_in_host_memory = None
    test_offloading_that_runs_on_a_state_dict_stays_with_vllm = None

    def setUp(self):
        super().setUp()
        self.layer = V4Experts()
        self.experts, self.inputs = self.layer.random(), self.layer.inputs(10)

    def rank(self, rank, backend):
        with (
            unittest.mock.patch.multiple(
                config.parallel_config, enable_expert_parallel=True, all2all_backend=backend
            ),
            unittest.mock.patch.object(distributed.get_dp_group(), "rank_in_group", rank),
            # It would ask DeepEP, which is not installed.
            unittest.mock.patch.object(
                all2all_utils, "maybe_roundup_layer_hidden_size", lambda size, *_: size
            ),
        ):
            return self.layer.build(dp_size=2)

    def test_gathered_tokens(self):
        """Each rank has half of the tokens, and the collectives are done by hand."""
        from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep

        (rows, ids, weights), sums = self.inputs, []
        group = unittest.mock.Mock(world_size=2)
        group.dispatch = lambda *_, **__: (rows, weights, ids)
        group.allocate_combine_input = lambda *_, **__: None
        group.combine_into_output = lambda whole, *_, **__: sums.append(whole.float())
        self.enterContext(unittest.mock.patch.object(naive_dp_ep, "get_ep_group", lambda: group))
        self.enterContext(unittest.mock.patch.object(all2all_utils, "get_ep_all2all_manager", lambda: group))
        for rank in range(2):
            model = self.rank(rank, "allgather_reducescatter")
            self.load(model, self.experts)
            self.layer.run_layer(model, *(each.chunk(2)[rank] for each in self.inputs))
        self.assert_rows_close(sum(sums), self.layer.expected(self.experts, *self.inputs))

    def test_rows_by_expert(self):
        """DeepEP's low-latency layout, from vLLM's reference for it."""
        from vllm.model_executor.layers.fused_moe.oracle import base
        from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

        total = 0
        for rank in range(2):
            model, reference = (
                self.rank(rank, "deepep_low_latency"),
                BatchedPrepareAndFinalize(16, EXPERTS // 2, 1, rank),
            )
            with unittest.mock.patch.object(base, "maybe_make_prepare_finalize", return_value=reference):
                self.load(model, self.experts)
            total += self.layer.run_layer(model, *self.inputs).float()
        self.assert_rows_close(total, self.layer.expected(self.experts, *self.inputs))

    def test_another_backend_stays_with_vllm(self):
        with skip_checkpoint_backend_selection():
            logged = self.layer.logged(lambda: self.rank(0, "deepep_v2"))
        self.assertIn("mxfp4 experts with deepep_v2 dispatch stay on vLLM's kernels", logged)

    def write(self, runner, experts):
        self.layer.write(runner, experts)


class OneSwitch(plain.Case):
    """BILLFISH_ENABLE=1 alone. vLLM is told which card it has, and chooses its kernel as it would there."""

    def setUp(self):
        super().setUp()
        self.enterContext(set_current_vllm_config(config))
        self.enterContext(contract.switched_on())

    def logged(self, case, capability, **settings):
        with as_card(capability), contract.on_card(capability), contract.settings(**settings):
            return case.logged(case.build)

    def test_it_leaves_what_was_not_timed(self):
        fp8 = globals()["Fp8BlockPublishedExperts"]()
        for case, card, line in (
            (
                fp8,
                90,
                "fp8_block experts stay on vLLM's TritonExperts kernel, since Billfish has not been timed",
            ),
            (Fp8Linear(), 80, "fp8_block linear layers stay on vLLM's MarlinFp8Linear kernel, since"),
        ):
            self.assertIn(line, self.logged(case, card))

    def test_a_layer_that_is_left_is_vllms_own(self):
        with as_card(80):
            layer = Fp8Linear().build()[0]
        self.assertEqual((type(layer.quant_method).__name__, layer.weight.dim()), ("Fp8LinearMethod", 2))

    def test_it_takes_what_it_runs_faster(self):
        self.assertRegex(self.logged(V4Experts(), 90), "mxfp4 experts run on .* with fp8 activations")
        self.assertRegex(self.logged(V4Experts(), 80), "mxfp4 experts run on .* with exact activations")
        with unittest.mock.patch.dict(policy._MEASURED, clear=True):
            self.assertIn("stay on vLLM's DeferringMarlinExperts", self.logged(V4Experts(), 80))
            self.assertIn("stay on vLLM's Humming", self.logged(V4Experts(), 90))

    def test_it_takes_what_vllm_has_no_kernel_for(self):
        self.assertIn("mxfp4 experts run on", self.logged(V4Experts(), 70))

    def test_named_layers_run_at_vllms_arithmetic(self):
        fp8 = globals()["Fp8BlockPublishedExperts"]()
        for case, card, activations in ((fp8, 90, "fp8"), (fp8, 80, "exact"), (V4Experts(), 89, "exact")):
            self.assertIn(f"with {activations} activations", self.logged(case, card, LAYERS="experts"))
        self.assertIn("since BILLFISH_LAYERS leaves them out", self.logged(Fp8Linear(), 80, LAYERS="experts"))


class Models(plain.Case):
    """Built and loaded by the engine, from files in the published layout. Their attention is not run."""

    def rows(self):
        return torch.randn(9, tiny_models.HIDDEN).to(DEVICE, torch.bfloat16)

    def test_gpt_oss(self):
        folder, rows = contract.tiny_model("gpt_oss"), self.rows()
        experts, ours = (
            self.load(folder).model.layers[1].mlp.experts,
            billfish.load_moe(folder, 1, device=DEVICE),
        )
        ids, weights = ours.router(rows)
        self.assertTrue(torch.equal(experts.routed_experts.forward_modular(rows, weights, ids), ours(rows)))

    def test_a_dense_fp8_model(self):
        folder, rows = contract.tiny_model("qwen3"), self.rows()
        together = self.load(folder).model.layers[1].self_attn.qkv_proj
        names = [f"model.layers.1.self_attn.{each}_proj" for each in "qkv"]
        parts = [billfish.load_linear(folder, name, device=DEVICE)(rows) for name in names]
        self.assertEqual(together.weight.dim(), 1)
        self.assert_rows_close(together(rows)[0], torch.cat(parts, dim=-1), 4e-3)

    def test_a_served_model_saves_and_loads_as_shards(self):
        for kind in ("gpt_oss", "qwen3"):
            folder, saved = contract.tiny_model(kind), self.enterContext(tempfile.TemporaryDirectory())
            served = self.load(folder)
            ShardedStateLoader.save_model(served, saved)
            shutil.copy(folder / "config.json", saved)
            again = self.load(saved, "sharded_state")
            self.assert_same_bytes(again.state_dict(), served.state_dict())

    def load(self, folder, load_format="auto"):
        config = config_of(folder, load_format)
        self.enterContext(set_current_vllm_config(config))
        return get_model(vllm_config=config)

    def test_settings_are_in_the_key_of_the_compile_cache(self):
        before = envs.compile_factors()
        with contract.settings(ACTIVATIONS="fp8"):
            self.assertNotEqual(envs.compile_factors(), before)


class OnDeepGemm(plain.Case):
    def enable_on(self, capability, alone=False):
        """vLLM is told that it has such a card. All that the plugin changes is put back afterwards."""
        from billfish.engines.vllm import deep_gemm as vllm_deep_gemm
        from vllm.model_executor.kernels import linear
        from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4
        from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
        from vllm.model_executor.layers.quantization.utils import fp8_utils
        from vllm.utils import deep_gemm

        patch, kernels = unittest.mock.patch, linear._POSSIBLE_FP8_BLOCK_KERNELS
        undo = self.enterContext(contextlib.ExitStack())
        for each in (
            as_card(capability),
            patch.object(vllm_deep_gemm, "_uses_deep_gemm_alone", lambda: alone),
            patch.dict(kernels, {PlatformEnum.CUDA: list(kernels[PlatformEnum.CUDA])}),
            patch.dict(envs.environment_variables),
            patch.dict(os.environ),
            *(
                patch.object(owner, name, getattr(owner, name))
                for owner, name in (
                    (deep_gemm, "_deep_gemm_nvcc_path"), (fp8, "_get_priority_backends"),
                    (mxfp4, "_get_priority_backends"), (mxfp4, "_get_priority_backends_for_gpt_oss"),
                    (Fp8LinearMethod, "create_weights"), (fp8_utils, "per_token_group_quant_fp8"),
                )
            ),
        ):  # fmt: skip
            undo.enter_context(each)
        for cached in (deep_gemm.is_deep_gemm_supported, deep_gemm.is_deep_gemm_e8m0_used):
            cached.cache_clear()
            undo.callback(cached.cache_clear)
        billfish.deep_gemm.install()
        vllm_deep_gemm.enable()
        return undo

    def linear(self, prefix, backend="auto"):
        arguments = {"quant_config": get_quantization_config("fp8").from_config(FP8), "prefix": prefix}
        with (
            contract.settings(LAYERS="experts"), set_current_vllm_config(config), torch.device(DEVICE),
            set_default_torch_dtype(torch.bfloat16),
            unittest.mock.patch.object(config.kernel_config, "linear_backend", backend),
        ):  # fmt: skip
            return MergedColumnParallelLinear(HIDDEN, [WIDTH], False, **arguments)

    def test_its_own_kernels_come_first(self):
        from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4

        for capability in (80, 89):
            with self.enable_on(capability):
                for arguments, on_deep_gemm in (
                    (["attn.kv_b_proj"], False),
                    (["attn.wo_a"], True),
                    (["attn.kv_b_proj", "deep_gemm"], True),
                ):
                    method = self.linear(*arguments).quant_method
                    self.assertEqual("DeepGemm" in type(method.fp8_linear).__name__, on_deep_gemm, arguments)
                    self.assertFalse(on_deep_gemm and method.use_marlin)
                last = [each.name for each in fp8._get_priority_backends(None, None, None)[-2:]]
                self.assertEqual(last, ["DEEPGEMM", "BATCHED_DEEPGEMM"])
        for capability, alone, place in ((90, True, -1), (120, False, -1), (100, True, 1)):
            with self.enable_on(capability, alone):
                self.assertEqual(mxfp4._get_priority_backends()[place].name, "DEEPGEMM_MXFP4")

    def test_weights_are_not_rounded_again(self):
        weight = billfish.quantize(torch.randn(WIDTH, HIDDEN).to(DEVICE, torch.bfloat16), "fp8_block")
        with self.enable_on(86):
            layer = self.linear("attn.q_proj", "deep_gemm")
            layer.weight.data.copy_(weight.values)
            layer.weight_scale_inv.data.copy_(weight.scales)
            layer.quant_method.process_weights_after_loading(layer)
            self.assert_same_bytes(
                layer.state_dict(), {"weight": weight.values, "weight_scale_inv": weight.scales}
            )
            self.assertFalse(envs.is_set("VLLM_USE_DEEP_GEMM_E8M0"), "vLLM could not set it for UE8M0 files")
        with self.enable_on(100, alone=True):
            self.assertTrue(envs.VLLM_USE_DEEP_GEMM_E8M0)

    def test_a_slice_is_not_quantised_in_triton_on_sm80(self):
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        kernel = unittest.mock.Mock()
        with (
            self.enable_on(80),
            unittest.mock.patch.object(torch.ops._C, "per_token_group_fp8_quant", kernel, create=True),
        ):
            rows = torch.randn(4, 576).to(DEVICE, torch.bfloat16)[:, :512]
            fp8_utils.per_token_group_quant_fp8(rows, 128, column_major_scales=True)
        self.assertTrue(torch.equal(kernel.call_args.args[0], rows))

    def test_its_checks_are_lifted_and_its_wrappers_run(self):
        from billfish.engines.plugins import for_vllm
        from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmFP4Experts
        from vllm.utils import deep_gemm

        self.enable_on(89)
        with contract.settings(DEEP_GEMM="1"):
            for_vllm()
        self.assertTrue(deep_gemm.is_deep_gemm_supported())
        self.assertTrue(DeepGemmFP4Experts._supports_current_device())
        tokens = billfish.quantize(
            torch.randn(3, HIDDEN).to(DEVICE, torch.bfloat16),
            "fp8_block",
            block=(1, 128),
            power_of_two_scales=True,
        )
        weight = billfish.quantize(
            torch.randn(WIDTH, HIDDEN).to(DEVICE, torch.bfloat16), "fp8_block", power_of_two_scales=True
        )
        output = torch.empty(3, WIDTH, dtype=torch.bfloat16, device=DEVICE)
        deep_gemm.fp8_gemm_nt(*[(each.values, each.scales.float()) for each in (tokens, weight)], output)
        self.assert_rows_close(output, plain.decoded(tokens) @ plain.decoded(weight).T, 4e-3)
        self.assertIs(deep_gemm._import_deep_gemm(), billfish.deep_gemm)

        # Its MXFP4 experts, with the cast of scales forbidden, and its einsum as its warm-up calls it.
        self.enterContext(unittest.mock.patch.object(deep_gemm, "is_deep_gemm_e8m0_used", lambda: False))
        fp4 = billfish.quantize(torch.randn(1, WIDTH, HIDDEN).to(DEVICE, torch.bfloat16), "mxfp4")
        scales = deepgemm_post_process_weight_scale_block(fp4.scales, WIDTH, HIDDEN, (1, 32), 1)
        self.assertEqual(scales.dtype, torch.int32)
        rows, ids = (tokens.values, tokens.scales.float()), torch.zeros(3, dtype=torch.int32, device=DEVICE)
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
            rows, (fp4.values.view(torch.int8), scales), output, ids, recipe_a=(1, 128), recipe_b=(1, 32)
        )
        self.assert_rows_close(output, plain.decoded(tokens) @ plain.decoded(fp4)[0].T, 4e-3)
        by_head = [each[:, None] for each in rows], (weight.values[None], weight.scales.float()[None])
        deep_gemm.fp8_einsum("bhr,hdr->bhd", *by_head, output[:, None], use_128x4_sfd_layout=False)
        self.assert_rows_close(output, plain.decoded(tokens) @ plain.decoded(weight).T, 4e-3)

        # Key j is j times the query, and a row of logits starts at its own first key.
        query = torch.zeros(1, 64, 128, device=DEVICE).index_fill(2, torch.tensor(0, device=DEVICE), 1)
        keys = query[0, :16].to(torch.float8_e4m3fn), torch.arange(16.0, device=DEVICE)
        span = torch.tensor([[5], [9]], dtype=torch.int32, device=DEVICE)
        logits = deep_gemm.fp8_fp4_mqa_logits(
            (query.to(torch.float8_e4m3fn), None), keys, query[..., 0] / 64, *span, 4
        )
        self.assertEqual(logits.tolist(), [[5, 6, 7, 8]])


if __name__ == "__main__":
    unittest.main()
