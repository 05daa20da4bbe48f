"""Billfish's DeepSeek-V4 in LMDeploy's own model builder, loader, cache pools, graph runner and engine."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import billfish
import contract
import lmdeploy
import plain
import torch
import v4_models
from billfish.engines.lmdeploy import enable, module_map
from billfish.engines.lmdeploy.v4 import settings
from billfish.v4 import selection
from lmdeploy.messages import QuantPolicy
from lmdeploy.pytorch.backends.cuda.graph_runner import full_graph
from lmdeploy.pytorch.config import DistConfig, ModelConfig
from lmdeploy.pytorch.disagg.config import EngineRole
from lmdeploy.pytorch.distributed import DistContext, get_dist_manager
from lmdeploy.pytorch.engine.config_builder import ConfigBuilder
from lmdeploy.pytorch.engine.executor.base import ExecutorBase
from lmdeploy.pytorch.models.patch import build_patched_model
from lmdeploy.pytorch.weight_loader.model_weight_loader import (
    ModelWeightLoader,
    load_model_weights,
    process_weights_after_loading,
)
from safetensors.torch import load_file
from v4_choices import Choices, assert_matches, tokens_of

from bench.models import random_model
from bench.v4_rank.worker import Request, Worker

ROOT = Path(__file__).resolve().parents[2]


def setUpModule():
    contract.require_release("lmdeploy")
    enable()


def tensors_in(folder):
    return {
        name: each for file in sorted(folder.glob("*.safetensors")) for name, each in load_file(file).items()
    }


class Rank(Worker):
    """Its pools start as NaN. On the CPU the graph runner pads its buffers, but captures nothing."""

    def __init__(self, folder, device, load=True, **changes):
        super().__init__(folder, device, **{"max_batch_size": 4, "num_gpu_blocks": 64} | changes)
        for pool in (*self.blocks.pools, *self.states.pools):
            pool.tensor.view(torch.uint8).fill_(255)
        self._free = (1 + torch.randperm(63, generator=torch.Generator().manual_seed(0))).tolist()
        if load:
            load_model_weights(self.model, str(folder), device=self.device)

    def request(self, slot, blocks=2):
        return Request(slot, [self._free.pop() for _ in range(blocks)])

    def logits(self, requests, tokens, is_decoding=False):
        """For each request."""
        if self.stream:
            torch.cuda.synchronize()
        with mock.patch.object(full_graph, "fake_capture", not self.stream), self.stream or torch.no_grad():
            hidden = self.forward(self.inputs(requests, tokens, is_decoding))
            with torch.inference_mode():
                return self.model.get_logits(hidden)[0].cpu().split([len(each) for each in tokens])

    def run(self, request, tokens, splits=(), decoded=0):
        """The logits of the tokens from the request's length on, of which the last come one at a time."""
        end = len(tokens) - decoded
        bounds = [request.length, *splits, *range(end, len(tokens) + 1)]
        steps = zip(bounds, bounds[1:], strict=False)
        return torch.cat([self.logits([request], [tokens[a:b]], a >= end)[0] for a, b in steps if a < b])


class OnCpu(plain.Case):
    device = "cpu"

    def setUp(self):
        super().setUp()
        self.folder = v4_models.published()

    def recording(self, longest=400):
        self.choices = self.enterContext(Choices(self.device, longest))

    def assert_matches(self, tokens, logits):
        assert_matches(self, self.folder, tokens, logits, self.choices.of(tokens), self.device)

    def test_a_batch_in_chunks_and_then_in_padded_steps_matches_the_oracle(self):
        self.recording()
        rank, prompts, steps = Rank(self.folder, self.device), (253, 61, 126), 8
        sequences = [tokens_of(number, length + steps) for number, length in enumerate(prompts)]
        requests = [rank.request(slot) for slot in (3, 1, 4)]
        parts = [
            rank.logits(requests, [each[a:b] for each, (a, b) in zip(sequences, spans, strict=True)])
            for spans in (((0, 130), (0, 1), (0, 7)), ((130, 253), (1, 61), (7, 126)))
        ]
        for _ in range(steps):
            tokens = [each[request.length, None] for each, request in zip(sequences, requests, strict=True)]
            parts.append(rank.logits(requests, tokens, is_decoding=True))
        for tokens, logits in zip(sequences, zip(*parts, strict=True), strict=True):
            self.assert_matches(tokens, torch.cat(logits))

    def test_a_long_prompt_matches_the_oracle(self):
        """Failure kind 24."""
        self.recording(2200)
        rank, tokens = Rank(self.folder, self.device), tokens_of(0, 2200)
        self.assert_matches(tokens, rank.run(rank.request(1, 9), tokens, (1024,), decoded=3))

    def test_pros_layers_and_fp8_experts_match_the_oracle(self):
        self.recording()
        changes = {"compress_ratios": (128, 4), "num_hidden_layers": 2, "o_groups": 4, "q_lora_rank": 384}
        self.folder = v4_models.published(**changes, expert_dtype="fp8", routed_scaling_factor=2.5)
        rank, tokens = Rank(self.folder, self.device), tokens_of(0, 140)
        self.assert_matches(tokens, rank.run(rank.request(1), tokens, decoded=2))

    def test_state_follows_a_sequence_across_splits_and_into_another_slot(self):
        """Failure kind 22. The copy is the one that LMDeploy makes for a prefix-cache hit."""
        self.recording()
        rank, tokens = Rank(self.folder, self.device), tokens_of(0, 300)
        rank.run(rank.request(2), tokens_of(1, 270))
        first = rank.request(1)
        before = rank.run(first, tokens[:256], (1, 3, 127, 129))
        (states,) = (pool.tensor for pool in rank.states.pools)
        for end in range(296, 300):
            states[2] = states[1]
            resumed = Request(2, [first.blocks[0], *rank.request(2, 1).blocks], 256)
            after = rank.run(resumed, tokens, decoded=300 - end)
            self.assert_matches(tokens, torch.cat([before, after]))

    def test_a_graph_serves_other_lengths_after_an_uncaptured_batch(self):
        """Failure kind 20."""
        results, lengths = [], (300, 5000 if self.device == "cuda" else 600)
        for eager in (False, True):
            rank = Rank(self.folder, self.device, eager_mode=eager)
            rank.logits([Request(-1, [0]), Request(-1, [0])], torch.tensor([[5], [6]]), is_decoding=True)
            requests = [rank.request(1 + number, length // 256 + 1) for number, length in enumerate(lengths)]
            rank.logits(requests, [tokens_of(number, length) for number, length in enumerate(lengths)])
            results.append(torch.cat(rank.logits(requests, torch.tensor([[8], [9]]), is_decoding=True)))
        self.assert_rows_close(*results)

    def sample(self, rank):
        return rank.run(Request(1, [1]), tokens_of(0, 80), decoded=2)

    def update(self, rank, tensors):
        """As LMDeploy's update_params does, before it is told that the update is finished."""
        rank.model.load_weights(ModelWeightLoader._rename_weights_iterator(tensors.items(), rank.model))

    def test_updates_reach_a_captured_graph(self):
        other = v4_models.published(seed=1)
        rank, a, b = Rank(self.folder, self.device), tensors_in(self.folder), tensors_in(other)
        first, addresses = self.sample(rank), [each.data_ptr() for each in rank.model.parameters()]
        for tensors, expected in ((b, self.sample(Rank(other, self.device))), (a, first)):
            for part in range(2):  # which parts most weights from their scales
                self.update(rank, {name: tensors[name].to(self.device) for name in sorted(tensors)[part::2]})
            self.assertTrue(torch.equal(self.sample(rank), expected))
            process_weights_after_loading(rank.model)
            self.assertTrue(torch.equal(self.sample(rank), expected))
        self.assertEqual([each.data_ptr() for each in rank.model.parameters()], addresses)

    def test_an_update_of_a_few_tensors_keeps_the_rest(self):
        a, b = tensors_in(self.folder), tensors_in(v4_models.published(seed=1))
        names = (
            "layers.1.attn.wkv.weight",
            "layers.0.ffn.shared_experts.w3.scale",
            "layers.2.ffn.experts.5.w2.weight",
        )
        changed = {name: b[name] for name in names}
        rank, fresh = Rank(self.folder, self.device), Rank(self.folder, self.device, load=False)
        before = self.sample(rank)
        # A trainer has LMDeploy's name for scales, and float32.
        self.update(
            rank, changed | {"layers.1.attn.wo_b.weight_scale_inv": a["layers.1.attn.wo_b.scale"].float()}
        )
        self.update(fresh, dict(reversed((a | changed).items())))
        process_weights_after_loading(fresh.model)
        self.assertTrue(torch.equal(self.sample(rank), self.sample(fresh)))
        self.assertFalse(torch.equal(self.sample(rank), before))

    def test_a_state_dict_fills_another_model(self):
        rank, other = Rank(self.folder, self.device), Rank(v4_models.published(seed=1), self.device)
        with torch.inference_mode():
            other.model.load_state_dict(rank.model.state_dict())
        self.assertTrue(torch.equal(self.sample(other), self.sample(rank)))

    def test_two_ranks_match_one(self):
        """Their experts' widths of 192 cut through blocks of scales, as Pro's do on 16 ranks."""
        self.folder = v4_models.published(moe_intermediate_size=384, o_groups=4)
        scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        command = [sys.executable, __file__, "--rank", str(self.folder), self.device, str(scratch)]
        ranks = [self.enterContext(subprocess.Popen([*command, str(rank)])) for rank in range(2)]
        for rank in ranks:
            self.addCleanup(rank.kill)
        alone, _ = run_as_a_rank(self.folder, self.device)
        self.assertEqual([rank.wait(200) for rank in ranks], [0, 0])
        (logits, choices), (others, _) = (torch.load(scratch / f"{rank}.pt") for rank in range(2))
        self.assertTrue(torch.equal(logits, others))
        assert_matches(self, self.folder, tokens_of(0, len(logits)), logits, choices, self.device)
        # A near tie in a top-k may fall either way.
        differences = (logits - alone).float().norm(dim=1) / alone.float().norm(dim=1)
        self.assertLess(differences.median().item(), 0.03)


def run_as_a_rank(folder, device):
    """gloo cannot be captured."""
    with Choices(device, 200) as choices, mock.patch.object(selection, "_LEAST_SHARED_LOGITS", 0):
        rank, tokens = Rank(folder, device, eager_mode=True), tokens_of(0, 200)
        return rank.run(rank.request(1), tokens, (101,), decoded=4), choices.of(tokens)


def be_a_rank(folder, device, scratch, rank):
    enable()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", world_size=2, rank=int(rank))
    with get_dist_manager().context(DistContext.build(int(rank), DistConfig(tp=2), "gloo")):
        torch.save(run_as_a_rank(Path(folder), device), f"{scratch}/{rank}.pt")
    torch.distributed.destroy_process_group()


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_it_sleeps_on_the_cpu_and_wakes(self):
        rank = Rank(self.folder, self.device, eager_mode=True)
        before = self.sample(rank)
        with torch.inference_mode():
            rank.model.to("cpu")
            self.assertEqual({each.device.type for each in rank.model.parameters()}, {"cpu"})
            rank.model.to(torch.cuda.current_device())
        self.update(rank, tensors_in(self.folder))
        self.assertTrue(torch.equal(self.sample(rank), before))

    def test_the_indexers_memory_is_bounded(self):
        """Failure kind 25. All of a chunk's logits would take 1.4 GiB, and then 4 GiB."""
        rank = Rank(self.folder, self.device, num_gpu_blocks=4100)
        for pool in (*rank.blocks.pools, *rank.states.pools):
            pool.tensor.zero_()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_reserved()
        for history in (372_000, 376_096, 700_000, (1 << 20) - 4096):
            (logits,) = rank.logits([Request(1, list(range(1, 4097)), history)], [tokens_of(0, 4096)])
            self.assertTrue(logits.isfinite().all())
        self.assertLess(torch.cuda.max_memory_reserved() - held, 768 << 20)

    def test_loading_needs_little_more_than_the_weights(self):
        folder = v4_models.published(num_hidden_layers=8, compress_ratios=(0,) * 8, n_routed_experts=64)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        config = ModelConfig.from_pretrained(str(folder))
        model = build_patched_model(config, torch.device("cuda"))
        load_model_weights(model, str(folder))
        published = sum(each.nbytes for each in tensors_in(folder).values())
        self.assertLess(sum(each.nbytes for each in model.parameters()), 1.05 * published)
        self.assertLess(torch.cuda.max_memory_allocated() - before, 1.35 * published)


@plain.needs_gpu
class InTheEngine(plain.Case):
    """With LMDeploy's scheduler, in graphs."""

    def check(self, folder, lengths, chunk, device):
        choices = self.enterContext(Choices("cuda", max(lengths) + 100))
        config = lmdeploy.PytorchEngineConfig(
            custom_module_map=module_map(), max_batch_size=4, session_len=8192, num_gpu_blocks=128,
            max_prefill_token_num=chunk, enable_prefix_caching=True, logprobs_mode="raw_logits",
        )  # fmt: skip
        pipeline = lmdeploy.pipeline(str(folder), backend_config=config)
        self.addCleanup(pipeline.close)
        agent = pipeline.async_engine.engine.executor.model_agent
        steps, forward = [], agent._forward_impl
        agent._forward_impl = lambda inputs, **rest: (steps.append(inputs), forward(inputs, **rest))[1]

        def generate(prompts):
            """Returns the tokens of each prefill. A sequence keeps to its own tokens."""
            steps.clear()
            requests = [{"input_ids": each.tolist()} for each in prompts]
            configs = [
                lmdeploy.GenerationConfig(
                    max_new_tokens=10, ignore_eos=True, logprobs=512, do_sample=False,
                    bad_token_ids=[token for token in range(512) if token % 8 != each[0] % 8],
                )
                for each in prompts
            ]  # fmt: skip
            with mock.patch.object(pipeline.async_engine.prompt_processor, "get_prompt_input", as_given):
                answers = pipeline([json.dumps(each) for each in requests], configs, do_preprocess=False)
            for prompt, answer in zip(prompts, answers, strict=True):
                self.assertEqual(len(answer.token_ids), 10)
                tokens = torch.cat([prompt, torch.tensor(answer.token_ids[:-1])])
                logits = torch.tensor([[row[token] for token in range(512)] for row in answer.logprobs])
                assert_matches(self, folder, tokens, logits, choices.of(tokens), device)
            return [each.input_ids.numel() for each in steps if not each.is_decoding]

        async def as_given(prompt, **_):
            return json.loads(prompt) | {"prompt": prompt}

        prompts = [tokens_of(number, length) for number, length in enumerate(lengths)]
        self.assertLessEqual(max(generate(prompts)), chunk)
        self.assertTrue(agent.patched_model._full_graph_runners)
        self.assertIn(3, [len(each.seq_length) for each in steps if each.is_decoding])
        longer = torch.cat([prompts[0], tokens_of(0, 50)])
        self.assertLess(sum(generate([longer])), 50 + 256 + 1, "the prefix cache was not hit")

    def test_a_tiny_model_matches_the_oracle_across_chunks_and_after_a_prefix_hit(self):
        self.check(v4_models.published(tokenizer=True), (700, 125, 253), 512, "cpu")

    def test_a_rank_of_flash_does_too(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        widths = {"vocab_size": 512, "num_attention_heads": 8, "o_groups": 1, "moe_intermediate_size": 256}
        random_model.write_v4(folder, device="cuda", tokenizer=True, n_routed_experts=32, **widths)
        self.check(folder, (2600, 125, 2046), 1024, "cuda")


class Loading(plain.Case):
    def setUp(self):
        super().setUp()
        self.tensors = tensors_in(v4_models.published())
        self.rank = Rank(v4_models.published(), "cpu", load=False)

    def test_a_missing_tensor_is_named_and_drafts_are_skipped(self):
        absent = "layers.1.attn.indexer.compressor.ape"
        tensors = self.tensors | {"mtp.0.norm.weight": torch.ones(3)}
        self.rank.model.load_weights((name, each) for name, each in tensors.items() if name != absent)
        with self.assertRaisesRegex(ValueError, f"1 tensors have not been loaded, such as {absent}"):
            process_weights_after_loading(self.rank.model)
        with self.assertRaisesRegex(ValueError, absent):
            self.rank.run(Request(1, [1]), tokens_of(0, 3))

    def test_a_scale_of_nan_is_named_and_can_be_mended(self):
        name = "layers.2.ffn.experts.3.w2.scale"
        nan = torch.full_like(self.tensors[name].view(torch.uint8), 255)
        self.rank.model.load_weights((self.tensors | {name: nan}).items())
        with self.assertRaisesRegex(billfish.BadDataError, r"layers.2.ffn.*down.*\[3\].*NaN"):
            process_weights_after_loading(self.rank.model)
        self.rank.model.load_weights([(name, self.tensors[name])])
        process_weights_after_loading(self.rank.model)
        self.assertTrue(self.rank.run(Request(1, [1]), tokens_of(0, 9)).isfinite().all())

    def test_a_wrong_tensor_is_named_and_changes_nothing(self):
        self.rank.model.load_weights(self.tensors.items())
        process_weights_after_loading(self.rank.model)
        before = self.rank.run(Request(1, [1]), tokens_of(0, 9))
        for name, change, words in (
            ("layers.3.attn_norm.weight", None, "no tensor"),
            ("layers.0.ffn.gate.bias", None, "no tensor"),
            ("layers.0.attn.attn_sink", lambda each: each[:1], "has shape"),
            ("head.weight", lambda each: each[1:], "has shape"),
            ("embed.weight", lambda each: each.to(torch.float8_e4m3fn), "must be torch.bfloat16"),
            ("layers.0.attn.wo_a.weight", lambda each: each.bfloat16(), "must be torch.float8_e4m3fn"),
            (
                "layers.1.ffn.experts.2.w1.weight",
                lambda each: each.view(torch.float8_e4m3fn),
                "must be torch.int8",
            ),
            ("layers.1.attn.wq_a.scale", lambda each: each.float() * 1.1, "powers of two"),
            ("layers.0.ffn.gate.tid2eid", lambda each: each + 1, "there are 8 experts"),
        ):
            with self.subTest(name), self.assertRaisesRegex(ValueError, f"{name}.*{words}"):
                self.rank.model.load_weights(
                    [(name, change(self.tensors[name]) if change else torch.ones(8))]
                )
        self.assertTrue(torch.equal(self.rank.run(Request(1, [1]), tokens_of(0, 9)), before))


class Starting(plain.Case):
    def start(self, overrides=None, speculation=None, dtype="bfloat16", **options):
        """As far as an executor gets before it starts its workers."""
        engine = lmdeploy.PytorchEngineConfig(max_batch_size=4, **options)
        dist_config = ConfigBuilder.build_dist_config(engine)
        model = ModelConfig.from_pretrained(
            str(v4_models.published()),
            dtype=dtype,
            dist_config=dist_config,
            hf_overrides=overrides,
            device_type="cpu",
        )
        configs = (
            ConfigBuilder.build_cache_config(engine),
            ConfigBuilder.build_backend_config(engine),
            dist_config,
        )
        misc = ConfigBuilder.build_misc_config(engine)
        ExecutorBase("", model, *configs, misc, adapters=engine.adapters, specdecode_config=speculation)
        return model

    def test_unsupported_settings_are_refused_by_name(self):
        """Speculation among them, which is failure kind 23: LMDeploy's rings have no room for drafts."""
        self.enterContext(mock.patch.dict(sys.modules, flash_mla=None))
        self.start(tp=2, quant_policy=QuantPolicy.FP8).check_env_func("cuda")
        nvfp4 = random_model.V4_FLASH["quantization_config"] | {"moe_quant_algo": "NVFP4"}
        for words, options in {
            "speculative": {"speculation": object()},
            "--ep 2": {"ep": 2},
            "--dp 2": {"dp": 2, "tp": 2},
            "--tp 4, which does not divide": {"tp": 4},
            "--dtype bfloat16": {"dtype": "float16"},
            "--adapters": {"adapters": {"a": "b"}},
            "--quant-policy": {"quant_policy": 4},
            "--role Prefill": {"role": EngineRole.Prefill},
            "--enable-return-routed-experts": {"enable_return_routed_experts": True},
            "n_shared_experts = 2": {"overrides": {"n_shared_experts": 2}},
            "experts in NVFP4": {"overrides": {"quantization_config": nvfp4}},
            "hc_mult is 2": {"overrides": {"hc_mult": 2}},
        }.items():
            with self.subTest(words), self.assertRaisesRegex(billfish.UnsupportedError, words):
                self.start(**options)

    def test_lmdeploys_class_runs_what_ours_does_not_where_it_can(self):
        from lmdeploy.pytorch.models import deepseek_v4

        theirs = self.enterContext(mock.patch.object(deepseek_v4, "DeepseekV4ForCausalLM"))
        with mock.patch.object(settings, "_lmdeploys_model_can_run"), self.assertLogs("billfish") as logs:
            build_patched_model(self.start(ep=2), torch.device("cpu"))
        self.assertRegex(logs.output[0], "--ep 2.*LMDeploy's own model class runs")
        with contract.settings(LAYERS="experts"), mock.patch.dict(sys.modules, flash_mla=None):
            config = self.start()
            build_patched_model(config, torch.device("cpu"))
            self.assertRaisesRegex(ImportError, "flash_mla", config.check_env_func, "cuda")
        self.assertEqual(theirs.call_count, 2)

    def test_one_line_says_what_runs_where(self):
        with self.assertLogs("billfish") as logs:
            Rank(v4_models.published(), "cpu")
        (line,) = logs.output
        self.assertRegex(
            line, "V4 runs on 1 x CPU: .*mxfp4 experts run on cpu.*fp8_block linear layers run on cpu"
        )

    def python(self, code, **variables):
        """As after installing the wheel, whose .pth file Python reads."""
        start = f"import site, sys; site.addsitedir({str(ROOT / 'python')!r})\n"
        command = [sys.executable, "-c", start + code]
        return subprocess.run(
            command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def test_the_variable_waits_for_lmdeploy_and_reaches_rays_workers(self):
        code = """
def loaded(*names): print([name for name in names if name in sys.modules])
loaded("billfish", "billfish.engines", "torch")
import lmdeploy, os
loaded("lmdeploy.pytorch.envs", "billfish._native")
from lmdeploy.pytorch import envs
from lmdeploy.pytorch.models.module_map import CUSTOM_MODULE_MAP
print(envs.get_all_envs()["BILLFISH_ENABLE"], *CUSTOM_MODULE_MAP)
"""
        lines = self.python(code, BILLFISH_ENABLE="1").splitlines()
        self.assertEqual(lines[-3:], ["['billfish']", "[]", "1 DeepseekV4ForCausalLM"])
        self.assertEqual(self.python("print('billfish' in sys.modules)", BILLFISH_ENABLE="0"), "False\n")


if __name__ == "__main__":
    be_a_rank(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else unittest.main()
