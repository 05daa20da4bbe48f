"""LMDeploy's own layers, loaders and engine."""

import copy
import multiprocessing
import sys
import unittest
import unittest.mock
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import billfish
import contract
import deep_gemm_calls
import lmdeploy
import plain
import tiny_models
import tokenizers
import torch
import transformers
from billfish.engines.lmdeploy import enable, module_map
from contract import DEVICE, EXPERTS, HIDDEN, TOP_K, WIDTH
from lmdeploy.pytorch.config import DistConfig, MiscConfig, ModelConfig
from lmdeploy.pytorch.distributed import DistContext, DistGroup, get_dist_manager
from lmdeploy.pytorch.kernels.cuda.moe import v4_fp4_grouped_gemm as behind_deepep
from lmdeploy.pytorch.models.patch import BuildModelContext, build_patched_model, update_custom_module_map
from lmdeploy.pytorch.nn.linear.blocked_fp8 import MergedBlockedF8Linear
from lmdeploy.pytorch.nn.moe.blocked_fp8 import FusedMoEBlockedF8
from lmdeploy.pytorch.nn.moe.v4_fp4 import FusedMoEV4FP4
from lmdeploy.pytorch.weight_loader.model_weight_loader import (
    load_model_weights,
    load_weight,
    process_weights_after_loading,
)


def setUpModule():
    contract.require_release("lmdeploy")
    enable()


class InLmdeploy:
    def update(self, layer, weights):
        self.write(layer, weights)
        process_weights_after_loading(layer)

    load = update

    @plain.needs_gpu
    def test_it_matches_lmdeploys_kernel(self):
        weights, inputs = self.random(), self.inputs(64)
        with contract.settings(LAYERS=self.other_layers):
            stock = self.loaded(weights)
        self.assertTrue(type(stock.impl).__module__.startswith("lmdeploy."))
        theirs, expected = self.run_layer(stock, *inputs), self.expected(weights, *inputs)
        for activations in ("exact", "fp8") if plain.takes_fp8(DEVICE) else ("exact",):
            with contract.settings(ACTIVATIONS=activations):
                ours = self.run_layer(self.loaded(weights), *inputs)
            errors = [((each.cpu() - expected).norm() / expected.norm()).item() for each in (ours, theirs)]
            print(f"{activations}: off float64 by {errors[0]:.4f}, and LMDeploy by {errors[1]:.4f}")
            # LMDeploy rounds activations to e4m3, which is nearly all of the difference.
            self.assert_rows_close(ours, theirs, 0.15)
            self.assertLess(errors[0], errors[1] * (0.2 if activations == "exact" else 1.15))

    @plain.needs_gpu
    def test_it_sleeps_on_the_cpu_and_wakes(self):
        a, b, inputs = self.random(), self.random(), self.inputs(9)
        layer = self.loaded(a)
        before = self.run_layer(layer, *inputs)
        layer.to("cpu")
        with self.assertRaisesRegex(ValueError, "bring it back"):
            self.update(layer, b)
        layer.to(DEVICE)
        self.assertTrue(torch.equal(self.run_layer(layer, *inputs), before))
        self.update(layer, b)
        self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(b, *inputs))

    def test_activations_default_to_lmdeploys_own(self):
        for card, asked, expected in ((90, "", "fp8"), (86, "", "exact"), (90, "exact", "exact")):
            with contract.on_card(card), contract.settings(ACTIVATIONS=asked):
                self.assertIn(f"with {expected} activations", self.logged(lambda: self.loaded(self.random())))

    def test_finishing_twice_changes_nothing(self):
        layer, inputs = self.loaded(self.random()), self.inputs(9)
        before = self.run_layer(layer, *inputs)
        process_weights_after_loading(layer)
        self.assertTrue(torch.equal(self.run_layer(layer, *inputs), before))

    def test_an_update_may_cover_only_a_part(self):
        a, b, inputs = self.random(), self.random(), self.inputs(40)
        layer = self.loaded(a)
        self.write(layer, b[:1])
        for _ in ("before it is finished", "after"):
            self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(b[:1] + a[1:], *inputs))
            process_weights_after_loading(layer)

    def test_running_before_loading_is_refused(self):
        with self.assertRaisesRegex(ValueError, "no weights yet"):
            self.run_layer(self.build(), *self.inputs(1))


class ExpertsInLmdeploy(InLmdeploy):
    other_layers = "linear"

    def write(self, layer, experts):
        for number, expert in enumerate(experts):
            for role, weight in expert._asdict().items():
                stack = layer.down if role == "down" else layer.gate_up
                for name, tensor in (("weight", weight.values), (self.scales, weight.scales)):
                    load_weight(getattr(stack, name), tensor, expert_id=number, shard_id=role)

    def run_layer(self, layer, rows, ids, weights):
        return layer(rows, weights, ids)


class Fp4Experts(ExpertsInLmdeploy, contract.Experts):
    scales = "scale"

    def build(self):
        return FusedMoEV4FP4(HIDDEN, WIDTH, EXPERTS, TOP_K, swiglu_limit=10.0, device=torch.device(DEVICE))

    def test_tensor_ranks_add_up(self):
        experts, (rows, ids, weights) = self.random(), self.inputs(9)
        total = 0
        for rank in range(2):
            context = DistContext(rank, moe_tp_group=DistGroup(rank), dist_config=DistConfig(tp=2))
            with get_dist_manager().context(context):
                # The layer itself would go on to reduce.
                total += self.loaded(experts).impl.forward(rows, weights, ids).float()
        self.assert_rows_close(total, self.expected(experts, rows, ids, weights))

    def test_a_bad_update_is_named_and_can_be_mended(self):
        a, inputs = self.random(), self.inputs(9)
        layer = self.loaded(a)
        nan = torch.full_like(a[0].down.scales.view(torch.uint8), 255).view(torch.float8_e8m0fnu)
        with self.assertRaisesRegex(billfish.BadDataError, r"down.weight\[0\].*NaN"):
            self.update(layer, [a[0]._replace(down=replace(a[0].down, scales=nan))])
        self.update(layer, a[:1])
        self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(a, *inputs))


class Fp8Experts(ExpertsInLmdeploy, contract.Experts):
    format, gating, scales, renormalize = "fp8_block", {}, "weight_scale_inv", False

    def build(self, **more):
        more |= {"renormalize": self.renormalize, "dtype": torch.bfloat16}
        return FusedMoEBlockedF8(HIDDEN, WIDTH, EXPERTS, TOP_K, device=torch.device(DEVICE), **more)

    def test_biases_are_refused(self):
        with self.assertRaisesRegex(billfish.UnsupportedError, "biases"):
            self.load(self.build(bias=True), self.random())

    def test_another_activation_stays_with_lmdeploy(self):
        contract.announce_once.cache_clear()
        with self.assertLogs("billfish") as logs:
            layer = self.build(act_func=torch.relu)
        self.assertIn("stay on LMDeploy's kernels", logs.output[0])
        self.load(layer, self.random())
        self.assertEqual(layer.down.weight.shape, (EXPERTS, HIDDEN, WIDTH))


class Fp8ExpertsThatRenormalise(Fp8Experts):
    renormalize = True

    def expected(self, experts, rows, ids, weights):
        return super().expected(experts, rows, ids, weights / weights.sum(-1, keepdim=True))


class Fp8Linear(InLmdeploy, contract.Linear):
    other_layers = "experts"

    def build(self):
        return MergedBlockedF8Linear(
            HIDDEN, [WIDTH] * 2, True, dtype=torch.bfloat16, device=torch.device(DEVICE)
        )

    def write(self, layer, parts):
        for number, part in enumerate(parts):
            load_weight(layer.weight, part.values, shard_id=number)
            load_weight(layer.weight_scale_inv, part.scales, shard_id=number)
            load_weight(layer.bias, part.bias, shard_id=number)

    def run_layer(self, layer, rows):
        return layer(rows)

    def test_latent_attention_can_read_the_weight(self):
        parts, inputs = self.random(), self.inputs(3)
        layer = self.loaded(parts)
        self.assert_rows_close(
            layer.get_unquantized_weight(torch.float32), torch.cat([*map(plain.decoded, parts)]), 1e-6
        )
        self.assert_rows_close(self.run_layer(layer, *inputs), self.expected(parts, *inputs))


@plain.needs_gpu
class DispatchedRows(plain.Case):
    """Billfish's two layouts beside the kernels that LMDeploy puts behind DeepEP."""

    def setUp(self):
        super().setUp()
        routed = [plain.random_expert("mxfp4", HIDDEN, WIDTH) for _ in range(4)]
        self.layer = billfish.Experts(routed, limit=10, device=DEVICE)
        self.stacks = [
            torch.stack(
                [torch.cat([getattr(each[i], part).view(torch.int8) for i in roles]) for each in routed]
            )
            .view(dtype)
            .to(DEVICE)
            for roles in ((0, 1), (2,))
            for part, dtype in (("values", torch.int8), ("scales", torch.float8_e8m0fnu))
        ]
        self.counts = torch.tensor([128, 0, 1, 37], dtype=torch.int32, device=DEVICE)

    def test_contiguous(self):
        rows = torch.randn(166, HIDDEN).to(DEVICE, torch.bfloat16)
        theirs = behind_deepep.fused_moe_v4_fp4_ep_normal(
            rows, None, None, self.counts, *self.stacks, 4, 0, 10.0
        )
        self.assert_rows_close(
            self.layer.run_contiguous(rows, torch.repeat_interleave(self.counts)), theirs, 0.1
        )

    def test_masked(self):
        rows = torch.randn(4, 128, HIDDEN).to(DEVICE, torch.bfloat16)
        values, scales = billfish.quantize_activations(rows, layout="sm90")
        ours = self.layer.run_masked(values, self.counts, input_scales=scales, expected_count=40)
        theirs = behind_deepep.fused_moe_v4_fp4_ep_low_latency(
            (values, scales), self.counts, 40, *self.stacks, 10.0
        )
        real = torch.arange(128, device=DEVICE) < self.counts[:, None]
        self.assert_rows_close(ours[real], theirs[real], 0.1)


class OnDeepGemm(plain.Case):
    """LMDeploy's own wrappers, unchanged."""

    def setUp(self):
        super().setUp()
        billfish.deep_gemm.install()
        self.rows = torch.randn(2, 128, HIDDEN).to(DEVICE, torch.bfloat16)
        self.plain = torch.randn(2, WIDTH, HIDDEN).to(DEVICE, torch.bfloat16)
        self.weight = billfish.quantize(self.plain, "fp8_block")
        self.tokens = billfish.quantize(self.rows, "fp8_block", block=(1, 128))
        self.expected = plain.decoded(self.tokens) @ plain.decoded(self.weight).mT

    def test_a_linear_layer(self):
        from lmdeploy.pytorch.kernels.cuda.blocked_gemm_fp8 import deep_gemm_fp8
        from lmdeploy.pytorch.third_party.deep_gemm import get_mn_major_tma_aligned_tensor

        scales = get_mn_major_tma_aligned_tensor(self.tokens.scales[0])
        output = deep_gemm_fp8(self.tokens.values[0], scales, self.weight.values[0], self.weight.scales[0])
        self.assert_rows_close(output, self.expected[0], 4e-3)

    def test_its_check_is_lifted_where_triton_has_no_e4m3(self):
        from lmdeploy.pytorch.backends.cuda import blockedf8_modules

        self.enterContext(contract.on_card(80))
        stock = Fp8Linear()
        weights, (rows,) = stock.random(), stock.inputs(7)
        with contract.settings(LAYERS="experts"):
            layer = stock.loaded(weights)
        self.assertIsInstance(layer.impl, blockedf8_modules.DeepGemmLinearBlockedF8Impl)
        self.assert_rows_close(layer(rows), stock.expected(weights, rows), 0.05)

    def test_its_own_kernel_comes_first_on_sm89(self):
        from lmdeploy.pytorch.backends.cuda import blockedf8_modules

        self.enterContext(contract.on_card(89))
        for asked in ("auto", "deepgemm"):
            with unittest.mock.patch.object(blockedf8_modules, "blocked_fp8_gemm_backend", asked):
                self.assertEqual(blockedf8_modules._has_deep_gemm(), asked == "deepgemm")

    def test_contiguous_experts(self):
        from lmdeploy.pytorch.kernels.cuda.moe import ep, ep_fp8

        ids = torch.arange(256, dtype=torch.int32, device=DEVICE) // 128
        output = self.rows.new_empty(256, WIDTH)
        tokens = self.tokens.values.flatten(0, 1), self.tokens.scales.flatten(0, 1)
        ep_fp8._deepgemm_grouped_fp8_nt_contiguous(
            tokens, (self.weight.values, self.weight.scales), output, ids
        )
        self.assert_rows_close(output, self.expected.flatten(0, 1), 4e-3)
        ep._deepgemm_grouped_bf16_nt_contiguous(self.rows.flatten(0, 1), self.plain, output, ids)
        self.assert_rows_close(output, (self.rows.double() @ self.plain.double().mT).flatten(0, 1), 4e-3)

    def test_masked_experts(self):
        from lmdeploy.pytorch.backends.cuda.moe.blocked_fp8 import FusedMoELowLatency

        output, counts = (
            self.rows.new_empty(2, 128, WIDTH),
            torch.tensor([9, 9], dtype=torch.int32, device=DEVICE),
        )
        operands = [(each.values, each.scales) for each in (self.tokens, self.weight)]
        FusedMoELowLatency._deepgemm_grouped_fp8_nt_masked(None, *operands, output, counts, 9)
        self.assert_rows_close(output[:, :9], self.expected[:, :9], 4e-3)

    def test_the_indexer_finds_what_it_needs(self):
        from lmdeploy.pytorch.backends.cuda import nsa

        self.assertIs(nsa._get_deep_gemm(), billfish.deep_gemm)


@plain.needs_gpu
class OnDeepGemmWithItsKernels(plain.Case):
    """All that LMDeploy has around these calls, with its own Triton kernels between them."""

    KEYS, CHOSEN = 256, 64  # its Triton top-k overruns its buffers if rows of logits are padded

    def setUp(self):
        super().setUp()
        billfish.deep_gemm.install()

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    def test_the_linear_layer(self):
        from lmdeploy.pytorch.backends.cuda import blockedf8_modules

        stock = Fp8Linear()
        weights = stock.random()
        with contract.settings(LAYERS="experts"):
            layer = stock.loaded(weights)
        self.assertIsInstance(layer.impl, blockedf8_modules.DeepGemmLinearBlockedF8Impl)
        for tokens in (7, 300):
            (rows,) = stock.inputs(tokens)
            self.assert_rows_close(layer(rows), stock.expected(weights, rows), 0.05)

    def experts(self, format, *leading):
        """Four, their stacks, and an input for them with its values in float64."""
        routed = [plain.random_expert(format, 1024, WIDTH) for _ in range(4)]

        def stack(part, *roles):
            parts = [[getattr(each[role], part) for role in roles] for each in routed]
            whole = torch.stack([torch.cat([tensor.view(torch.uint8) for tensor in each]) for each in parts])
            return whole.view(parts[0][0].dtype).to(DEVICE)

        rows = torch.randn(*leading, 1024).to(DEVICE, torch.bfloat16)
        if format == "bf16":
            return routed, [stack("values", 0, 1), stack("values", 2)], rows, rows.cpu().double()
        stacks = [(stack("values", *roles), stack("scales", *roles)) for roles in ((0, 1), (2,))]
        tokens = billfish.quantize(rows, "fp8_block", block=(1, 128))
        return routed, stacks, (tokens.values, tokens.scales), plain.decoded(tokens)

    def test_experts_for_a_prefill(self):
        from lmdeploy.pytorch.kernels.cuda.moe import ep, ep_fp8

        ids = torch.rand(50, 4).argsort()[:, :2].contiguous().to(DEVICE)
        weights = (torch.rand(50, 2) + 0.5).to(DEVICE)
        # With block FP8, LMDeploy rounds the gated rows to e4m3.
        for format, run, tolerance in (
            ("fp8_block", ep_fp8.fused_moe_v3_fp8, 0.06),
            ("bf16", ep.fused_moe_v3, 1e-2),
        ):
            with self.subTest(format):
                routed, stacks, given, rows = self.experts(format, 50)
                output = run(given, ids, weights, *stacks, [128] * 4)
                self.assert_rows_close(output, plain.experts(routed, None, rows, ids, weights), tolerance)

    def test_experts_for_decoding(self):
        from lmdeploy.pytorch.backends.cuda.moe import blocked_fp8, default

        counts = [128, 0, 1, 37]
        for format, module, tolerance in (("fp8_block", blocked_fp8, 0.06), ("bf16", default, 1e-2)):
            with self.subTest(format):
                routed, stacks, given, rows = self.experts(format, 4, 128)
                layer = object.__new__(module.FusedMoELowLatency)  # its constructor starts DeepEP
                layer.block_size, layer.out_dtype = 128, torch.bfloat16
                stacks = deep_gemm_calls.tensors_in(tuple(stacks))
                output = layer.experts(given, *stacks, self.integers(counts), 40)
                for number in (0, 2, 3):
                    expected = plain.swiglu(routed[number], rows[number, : counts[number]])
                    self.assert_rows_close(output[number, : counts[number]], expected, tolerance)

    def index(self, sequences, ends):
        """Queries of those sequences, their weights, a cache, its table, and a check of the chosen keys."""
        calls = deep_gemm_calls.Calls(DEVICE, None)
        q = calls.normal(len(ends), 64, 128, dtype=torch.float8_e4m3fn)
        weights = calls.normal(len(ends), 64, dtype=torch.float32)
        keys, scales = calls.normal(8, 64, 128, dtype=torch.float8_e4m3fn), calls.positive(8, 64)
        cache = torch.cat([each.view(torch.uint8).flatten(1) for each in (keys, scales)], 1)
        table = calls.integers(torch.randperm(8).view(2, 4))

        def check(chosen):
            for row, (sequence, end) in enumerate(zip(sequences, ends, strict=True)):
                own = [each.float()[table[sequence]].flatten(0, 1)[:end] for each in (keys, scales)]
                logits = deep_gemm_calls.index_logits(q[row, None], *own, weights[row, None])[0]
                # By their logits, since a near tie may go either way.
                theirs = logits[chosen[row]].sort(descending=True).values
                self.assert_rows_close(theirs, logits.topk(self.CHOSEN).values, 1e-3)

        return q, weights, cache.view(8, 64, 1, 132), table, check

    def test_the_indexer_of_v3_2(self):
        from lmdeploy.pytorch.backends.cuda import nsa

        nsa._get_deep_gemm.cache_clear()
        indexer = nsa.TritonNSAIndexFP8Impl(self.CHOSEN, 1.0, 64, -1)
        for sequences, ends in (([0, 1], [256, 100]), ([0, 0, 0, 1, 1], [254, 255, 256, 99, 100])):
            with self.subTest(queries=len(ends)):
                q, weights, cache, table, check = self.index(sequences, ends)
                meta = nsa.NSAIndexMeta(
                    cu_seqlen_q=self.integers([0, sequences.count(0), len(ends)]),
                    q_seqlens=self.integers([sequences.count(0), sequences.count(1)]),
                    k_seqlens=self.integers([256, 100]), cu_seqlen_k=self.integers([0, 256, 356]),
                    block_offset=table, indexer_kv_seqlens=self.integers(ends), max_kv_seqlen=self.KEYS,
                    kv_flatten_size=356, block_size=64, is_decoding=len(ends) == 2,
                )  # fmt: skip
                meta.score_meta = nsa._build_deep_gemm_score_meta(meta)
                self.assertIsNotNone(meta.score_meta)
                check(indexer._score_and_select(q, weights, cache, meta))

    def test_the_indexer_of_v4(self):
        # That module imports TileLang, and has no kernel for this k anyway.
        top_k = unittest.mock.Mock(is_sparse_index_topk_supported=lambda k: False)
        sys.modules.setdefault("lmdeploy.pytorch.kernels.cuda.sparse_index_topk", top_k)
        from lmdeploy.pytorch.backends.cuda import v4_indexer
        from lmdeploy.pytorch.backends.cuda.attention.v4 import CudaV4AttentionMetadata

        v4_indexer._V4PagedMQALogitsWarmup(4, 64, 128)._warm_logits(billfish.deep_gemm, 64, 64, 128, 1000)
        ends = self.integers([256, 100])
        q, weights, cache, table, check = self.index([0, 1], ends.tolist())
        meta = v4_indexer.V4IndexerMetadata(
            table, True, kv_seqlens=4 * ends, q_seqlens=self.integers([1, 1]), block_size=4 * 64
        )
        meta.index_score_meta = CudaV4AttentionMetadata._build_index_score_meta(meta, 4, ends, table)
        indexer = v4_indexer.TritonV4IndexerImpl(self.CHOSEN, 4, 64, 128)
        caches = {v4_indexer.V4_INDEX_KV_R4_CACHE_NAME: cache}
        check(indexer.forward(q.bfloat16()[None], weights[None], caches, meta).indices_in_kvcache)


def kernel_of_a_new_layer(_config=None):
    return type(FusedMoEV4FP4(HIDDEN, WIDTH, EXPERTS, TOP_K).impl).__module__.partition(".")[0]


class Models(plain.Case):
    @classmethod
    def setUpClass(cls):
        cls.folder = str(contract.tiny_model("qwen3_moe"))
        vocabulary = {"<end>": 0} | {str(i): i for i in range(1, 128)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
        tokenizer.save_pretrained(cls.folder)

    def test_the_option_reaches_a_new_process(self):
        option = copy.deepcopy(lmdeploy.PytorchEngineConfig(custom_module_map=module_map()))
        update_custom_module_map(option.custom_module_map)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            self.assertEqual(worker.submit(kernel_of_a_new_layer).result(), "lmdeploy")
            sent = MiscConfig.from_engine_config(option)
            self.assertEqual(worker.submit(kernel_of_a_new_layer, sent).result(), "billfish")

    def test_its_loader_packs_every_quantised_layer(self):
        config = ModelConfig.from_pretrained(self.folder, dtype="float16", device_type=DEVICE)
        model = build_patched_model(
            config, torch.device(DEVICE), BuildModelContext(quant_config=config.quant_config)
        )
        load_model_weights(model, self.folder, device=torch.device(DEVICE))
        packed = [each.dim() == 1 for each in model.parameters() if each.dtype == torch.float8_e4m3fn]
        self.assertEqual(packed, [True] * 3 * 4)
        rows = torch.randn(5, tiny_models.HIDDEN).to(DEVICE, torch.float16)
        ours = billfish.load_moe(self.folder, 1, device=DEVICE)
        ids, weights = ours.router(rows)
        self.assert_rows_close(model.model.layers[1].mlp.experts(rows, weights, ids), ours(rows))

    @plain.needs_gpu
    def test_the_engine_agrees_with_transformers(self):
        """With attention, its cache and captured graphs."""
        prompts = torch.randint(2, 128, (8, 12))
        config = lmdeploy.PytorchEngineConfig(
            custom_module_map=module_map(), max_batch_size=8, session_len=64, cache_max_entry_count=0.01,
            max_prefill_token_num=128,
        )  # fmt: skip
        generation = lmdeploy.GenerationConfig(max_new_tokens=8, ignore_eos=True)
        contract.announce_once.cache_clear()
        with self.assertLogs("billfish") as logs:
            pipeline = lmdeploy.pipeline(self.folder, backend_config=config)
        self.addCleanup(pipeline.close)
        self.assertEqual(len(logs.output), 2)
        texts = [" ".join(map(str, prompt)) for prompt in prompts.tolist()]
        self.assertEqual(pipeline.async_engine.tokenizer.encode(texts[0]), prompts[0].tolist())
        new = torch.tensor([each.token_ids for each in pipeline(texts, generation, do_preprocess=False)])

        reference = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder,
            dtype=torch.float32,
            quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
        )
        logits = reference.float().cpu()(torch.cat([prompts, new], dim=1)).logits[:, 11:-1]
        agreement = (logits.argmax(-1) == new).float().mean().item()
        print(f"{agreement:.1%} of {new.numel()} tokens are transformers' first choice")
        # A random model has near ties, which rounding to bf16 may break either way.
        self.assertGreater(agreement, 0.85)


if __name__ == "__main__":
    unittest.main()
