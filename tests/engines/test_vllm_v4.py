"""DeepSeek-V4's attention in vLLM, against the uncached float64 oracle.

vLLM is told that it has an A100. It builds and loads its own model class, plans and allocates the
caches, and builds each step's metadata. Without a GPU, Triton's interpreter runs its kernels.
"""

import contextlib
import itertools
import os
import unittest
from types import SimpleNamespace
from unittest import mock

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import billfish
import contract
import plain
import test_v4
import test_vllm
import v4_models
from billfish._patching import around
from contract import DEVICE
from test_v4 import LAYERS, LENGTH, cut
from torch.nn import functional
from triton.runtime import interpreter
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    LoadConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.gpu import attn_utils

MOST_TOKENS, REJECTED = 512, 2  # the second is a sequence whose rows are drafts


class Runner:
    """What vLLM's model runner does around the layers. Its caches start as NaNs."""

    def __init__(self, config):
        self.config, device = config, torch.device(DEVICE)
        self.layers = get_model(vllm_config=config).model.layers
        if DEVICE == "cpu":
            for layer in self.layers:
                layer.attn.aux_stream_list = None
        layer_configs = [attn_utils.get_kv_cache_layer_configs(config)]
        backends = {each.get_attn_backend() for each in map(self.context.get, layer_configs[0])}
        layouts = [each.name for each in get_supported_kv_cache_layouts(backends)]
        resolve_kv_cache_layout(config, [layouts], layer_configs[0].values())
        groups = get_global_kv_cache_groups(config, layer_configs)
        _, (self.caches,) = plan_kv_cache(config, layer_configs, [96 << 20], groups)
        self.groups, _, self.block_sizes = attn_utils.init_attn_backend(self.caches, config, device)
        attn_utils.init_kv_cache(
            self.context, self.caches, device, self.block_sizes, config, allocate=self._allocate
        )
        # vLLM's own have the same address in every step too.
        self.tables = torch.zeros(len(self.groups), 8, LENGTH, dtype=torch.int32, device=DEVICE)
        self.slots = torch.zeros(len(self.groups), MOST_TOKENS, dtype=torch.int64, device=DEVICE)
        self.starts, self.ends = torch.zeros(2, 9, dtype=torch.int32, device=DEVICE)

    @property
    def context(self):
        return self.config.compilation_config.static_forward_context

    def group_of(self, layer):
        return next(
            i for i, each in enumerate(self.caches.kv_cache_groups) if layer.prefix in each.layer_names
        )

    def _allocate(self, size):
        self.pool = torch.empty(size, dtype=torch.int8, device=DEVICE)
        return self.pool

    def reset(self):
        self.pool.fill_(-1)
        self.captured = None
        self.free, self.blocks = (torch.randperm(self.caches.num_blocks - 1) + 1).tolist(), {}

    def _blocks_of(self, group, slot, first, end):
        size, layer = self.block_sizes[group], self.context[self.groups[group][0].layer_names[0]]
        blocks = self.blocks.setdefault((group, slot), [])
        blocks += [self.free.pop() for _ in range(-(end // -size) - len(blocks))]
        # A sliding window's old blocks become the null block.
        window = getattr(layer, "sliding_window", None) or getattr(layer, "window_size", None)
        if window and not hasattr(layer, "compressor"):
            old = max(first - window + 1, 0) // size
            blocks[:old] = [0] * old
        return blocks

    def metadata(self, chunks, padding=0, dummy=False):
        """A chunk is (sequence, slot, first, end). `padding` adds rows and sequences, as in a graph."""
        lengths = [end - first for *_, first, end in chunks]
        starts = torch.tensor([0, *itertools.accumulate(lengths + [0] * padding)], dtype=torch.int32)
        ends = torch.tensor([end for *_, end in chunks] + [0] * padding, dtype=torch.int32)
        slots = []
        for group, size in enumerate(self.block_sizes):
            slots.append([])
            for row, (_, slot, first, end) in enumerate(chunks):
                blocks = self._blocks_of(group, slot, first, end)
                self.tables[group, row, : len(blocks)] = torch.tensor(blocks)
                slots[-1] += [-1 if dummy else blocks[t // size] * size + t % size for t in range(first, end)]
            slots[-1] += [-1] * padding
        return attn_utils.build_attn_metadata(
            self.groups, len(ends), len(slots[0]), self.starts[: len(starts)].copy_(starts), starts,
            max(lengths), self.ends[: len(ends)].copy_(ends), MOST_TOKENS if padding else int(ends.max()),
            self.tables[:, : len(ends)], self.slots[:, : len(slots[0])].copy_(torch.tensor(slots)),
            self.caches, seq_lens_cpu_upper_bound=ends,
        )  # fmt: skip

    def run(self, chunks, padding=0, unlisted=0, dummy=False):
        """Each layer's output. `unlisted` adds rows that the metadata lacks, as a piecewise graph has."""
        rows = torch.cat([test_v4.inputs(sequence)[first:end] for sequence, _, first, end in chunks])
        positions = torch.cat([torch.arange(first, end) for *_, first, end in chunks])
        more = padding + unlisted
        rows, positions = functional.pad(rows, (0, 0, 0, more), value=1), functional.pad(positions, (0, more))
        metadata = self.metadata(chunks, padding, dummy)
        if padding:  # a graph goes on reading the tensors that it was captured with
            metadata = self.captured = self.captured or metadata
        inputs = positions.to(DEVICE), rows.to(DEVICE, torch.bfloat16)
        with set_forward_context(metadata, self.config):
            outputs = torch.stack([layer.attn(*inputs) for layer in self.layers])
        assert outputs.isfinite().all()
        return outputs[:, : len(rows) - more]


def index_scalars(stock, tensor, scope):
    """Triton 3.6's interpreter takes int() of an array of one element, which NumPy 2.4 refuses."""
    stock(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def on_an_a100(stack):
    stack.enter_context(test_vllm.as_card(80))
    stack.enter_context(contract.on_card(80))
    stack.enter_context(mock.patch.object(type(current_platform), "device_type", DEVICE))
    # The shared expert looks up this compiled kernel, but only attention is run.
    stack.enter_context(mock.patch.object(torch.ops._C, "silu_and_mul_with_clamp", None, create=True))
    if DEVICE == "cpu":  # torch has neither of these without a GPU
        stack.enter_context(mock.patch.object(torch.cuda, "Stream", object))
        around(interpreter, "_patch_lang_tensor")(index_scalars)
        mm = torch.mm
        stack.enter_context(mock.patch.object(torch, "mm", lambda a, b, out_dtype: mm(a.float(), b.float())))


def config_with(**more):
    model = ModelConfig(
        str(v4_models.published()),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=MOST_TOKENS,
        **more,
    )
    scheduler = SchedulerConfig.default_factory(max_num_batched_tokens=MOST_TOKENS, max_num_seqs=8)
    config = VllmConfig(
        model_config=model, scheduler_config=scheduler, load_config=LoadConfig(device=DEVICE),
        cache_config=CacheConfig(block_size=256), device_config=DeviceConfig("cpu"),
    )  # fmt: skip
    # Only now, since vLLM's CPU platform, which needs no compiled kernels, checks no other device's config.
    config.device_config = DeviceConfig(DEVICE)
    return config


def setUpModule():
    global runner
    test_vllm.setUpModule()
    config = config_with()
    stack = unittest.enterModuleContext(contextlib.ExitStack())
    on_an_a100(stack)
    stack.enter_context(set_current_vllm_config(config))
    stack.enter_context(torch.inference_mode())
    runner = Runner(config)


class Attention(plain.Case):
    def setUp(self):
        super().setUp()
        runner.reset()

    def follow(self, steps):
        """A step is its chunks, or those and options for `Runner.run`."""
        recorders = [test_v4.Recorder(self, ratio) for ratio in LAYERS]
        for step in steps:
            chunks, options = step if isinstance(step, tuple) else (step, {})
            counts = chunks[0][0] != REJECTED and not options.get("dummy")
            for recorder, output in zip(recorders, runner.run(chunks, **options), strict=True):
                recorder.add(chunks if counts else [], output if counts else output[:0])
        for recorder in recorders:
            recorder.check()

    def test_chunks_that_end_anywhere_and_decoding_across_each_boundary(self):
        ends = (1, 2, 3, 4, 5, 66, 67, 68, 69, 126, 127, 128, 129, 254, 255, 256, 257, 262)
        self.follow([[chunk] for chunk in cut(0, 0, *ends)])

    def test_decoding_beside_prefills_in_a_piecewise_graph(self):
        sequences = cut(0, 0, 126, 127, 128, 129), cut(1, 1, 3, 70, 71, 135)
        self.follow([(list(chunks), {"unlisted": 3}) for chunks in zip(*sequences, strict=True)])

    def test_replays_of_a_padded_batch_as_in_a_whole_graph(self):
        sequences = cut(0, 0, 126, 127, 128, 129), cut(1, 1, 2, 3, 4, 5)
        first, *others = map(list, zip(*sequences, strict=True))
        self.follow([first, *((chunks, {"padding": 2}) for chunks in others)])

    def test_rejected_drafts_leave_no_trace(self):
        """They complete an entry of each ratio, which is written again."""
        first, *others = cut(0, 0, 125, 126, 130, 131)
        self.follow([[first], [(REJECTED, 0, 125, 130)], *([each] for each in others)])

    def test_a_dummy_run_writes_through_no_table(self):
        first, last = cut(0, 0, 130, 131)
        self.follow([[first], ([(1, 0, 127, 128)], {"dummy": True}), [last]])

    def test_a_cached_prefix_is_all_in_its_blocks(self):
        runner.run(cut(0, 0, 256))
        runner.blocks |= {(group, 1): list(blocks) for (group, _), blocks in runner.blocks.items()}
        own = runner.run([(0, 0, 256, 270)])
        runner.run(cut(1, 2, 9))
        self.assertTrue(torch.equal(runner.run([(0, 1, 256, 270)]), own))

    def test_dspark_stores_its_context_as_the_layer_does(self):
        from vllm.models.deepseek_v4.nvidia import dspark

        attention, chunks = runner.layers[0].attn, cut(0, 0, 70)
        runner.run(chunks)
        cache = attention.swa_cache_layer.kv_cache
        pages = runner.blocks[runner.group_of(attention.swa_cache_layer), 0]
        expected = cache[pages]
        runner.pool.fill_(-1)
        draft = SimpleNamespace(
            context_wkv_proj=lambda rows: attention.fused_wqa_wkv(rows)[0][:, -512:],
            num_dspark_layers=1, config=SimpleNamespace(head_dim=512), layers=runner.layers[:1],
        )  # fmt: skip
        slots = runner.metadata(chunks)[attention.swa_cache_layer.prefix].slot_mapping
        rows = test_v4.inputs(0)[:70].to(DEVICE, torch.bfloat16)
        dspark.DSparkDeepseekV4Model.precompute_and_store_context_kv(
            draft, rows, torch.arange(70, device=DEVICE), [slots]
        )
        self.assertTrue(torch.equal(cache[pages], expected))

    def test_a_run_without_a_batch_gives_zeros(self):
        rows = torch.ones(4, 256, dtype=torch.bfloat16, device=DEVICE)
        with set_forward_context(None, runner.config):
            for layer in runner.layers:
                self.assertFalse(layer.attn(torch.arange(4, device=DEVICE), rows).any())

    def test_a_draft_layer_has_it_too(self):
        from vllm.models.deepseek_v4.nvidia import mtp

        with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
            draft = mtp.DeepseekV4DecoderLayer(runner.config, "model.layers.3").attn
        self.assertEqual((type(draft), draft.compressor), (type(runner.layers[0].attn), None))

    def test_other_cards_keep_vllms_attention(self):
        from vllm.models.deepseek_v4.nvidia import model

        for card, package in ((86, "billfish"), (89, "billfish"), (90, "vllm"), (120, "vllm")):
            with test_vllm.as_card(card), contract.on_card(card):
                self.assertEqual(model._select_dsv4_attn_cls(runner.config).__module__.split(".")[0], package)

    def test_context_parallelism_is_refused_by_name(self):
        with (
            mock.patch.object(runner.config.parallel_config, "decode_context_parallel_size", 2),
            self.assertRaisesRegex(billfish.UnsupportedError, "--decode-context-parallel-size"),
        ):
            type(runner.layers[0].attn)(runner.config, "model.layers.4.attn")


@plain.needs_gpu
class OnGpu(Attention):
    """pinned.sh hides the GPU from the others."""


if __name__ == "__main__":
    unittest.main()
