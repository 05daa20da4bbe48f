"""Each family's layer, as load_moe reads it, against transformers' own block."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import billfish
import torch
from blocks import EXPERTS, HIDDEN, LAYERS, TOP_K, Blocks

TOLERANCE = 1e-2  # of each row's norm
# transformers lacks these, or has them under the name of another row.
NOT_IN_TRANSFORMERS = {"deepseek_v41", "deepseek_v41_text", "kimi_k3", "minimax_m3", "step3p5"}

# What a config class needs beyond the sizes, or what keeps its blocks small.
REQUIRED = {
    "deepseek_v4": {"swiglu_limit": 10.0, "routed_scaling_factor": 1.5, "num_hash_layers": 0},
    "dots1": {"n_shared_experts": 1},
    "gemma4": {"enable_moe_block": True},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["conv"] * LAYERS},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS},
    "nemotron_h": {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 96},
}

# Settings that each differ from the default, so that one which is not read gives another layer.
_V3 = {"routed_scaling_factor": 1.7, "norm_topk_prob": False, "n_group": 4, "topk_group": 2}
CHANGED = [
    ("afmoe", {"route_scale": 1.7, "num_shared_experts": 3, "num_dense_layers": 2}),
    (
        "bailing_hybrid",
        {"expert_swiglu_limit_list": [0, 0, 2, 0], "share_expert_swiglu_limit_list": [0, 0, 0, 3]},
    ),
    ("beam", _V3),
    ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
    ("dots3_note", {"shared_experts_intermediate_size": 96, "n_shared_experts": 2, "moe_layer_freq": 2}),
    (
        "ernie4_5_moe",
        {
            "moe_num_shared_experts": 0,
            "moe_layer_start_index": 0,
            "moe_layer_end_index": 2,
            "moe_layer_interval": 2,
        },
    ),
    ("exaone_moe", {**_V3, "num_shared_experts": 2}),
    ("glm5_next", {"swiglu_limit": 2.0}),
    ("gpt_oss", {"swiglu_limit": 2.0, "swiglu_alpha": 0.5}),
    ("granitemoeshared", {"shared_intermediate_size": 96}),
    ("hunyuan_v1_moe", {"moe_topk": [2] * LAYERS}),
    ("hy_v3", {"router_scaling_factor": 1.7, "num_shared_experts": 2}),
    ("hy_v4_vl", {"swiglu_limit": 2.0}),
    ("jamba", {"expert_layer_period": 3, "expert_layer_offset": 0}),
    (
        "kimi_linear",
        {"moe_renormalize": False, "num_expert_group": 4, "topk_group": 2, "num_shared_experts": 2},
    ),
    ("laguna", {"moe_routed_scaling_factor": 1.7}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.7}),
    ("llama4", {"interleave_moe_layer_step": 2}),
    ("llama4", {"moe_layers": [0, 3]}),
    ("minimax_m3_vl", {"swiglu_limit": 2.0, "swiglu_alpha": 0.5, "moe_layer_freq": [0, 1, 0, 1]}),
    ("mistral4", {"routed_scaling_factor": 1.7, "norm_topk_prob": False}),
    ("mixtral", {"hidden_act": "gelu"}),
    ("nemotron_h", {**_V3, "moe_latent_size": 96}),
    ("qwen2_moe", {"shared_expert_intermediate_size": 96, "decoder_sparse_step": 2, "norm_topk_prob": True}),
    ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}),
    (
        "step3p7",
        {
            "swiglu_limits": [0, 0, 2, 0],
            "swiglu_limits_shared": [0, 0, 3, 1],
            "moe_layers_enum": "1,2,3",
            "moe_router_scaling_factor": 3.0,
        },
    ),
]


def program(*arguments):
    call = [os.environ["BILLFISH_PROGRAM"], *map(str, arguments)]
    return subprocess.run(call, capture_output=True, text=True)


class Families(unittest.TestCase):
    def expect_layers(self, blocks, folder, tensor_ranks=1, expert_ranks=1):
        result = program("inspect", folder, "--json")
        self.assertEqual(result.returncode, 0, result.stderr)
        report = json.loads(result.stdout)
        self.assertEqual(report["moe_layers"], list(blocks.layers))
        self.assertEqual(report["complete_layers"], list(blocks.layers))
        x = torch.randn(24, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16() * 4
        for layer in list(blocks.layers)[-2:]:
            ranks = [
                billfish.load_moe(
                    folder,
                    layer,
                    device="cpu",
                    tensor_parallel=(t, tensor_ranks),
                    expert_parallel=(e, expert_ranks),
                )
                for t in range(tensor_ranks)
                for e in range(expert_ranks)
            ]
            if report["routed_only"]:
                routing = torch.rand(len(x), EXPERTS).argsort()[:, :TOP_K], torch.rand(len(x), TOP_K)
                expected = blocks.output(layer, x.float(), *routing)
                actual = sum(rank.experts(x, *routing).float() for rank in ranks)
                self.assertRaisesRegex(billfish.UnsupportedError, "only the routed experts", ranks[0], x)
            else:
                expected = blocks.output(layer, x.float()[None])[0]
                actual = sum(rank(x).float() for rank in ranks)
            error = (actual - expected).norm(dim=1) / expected.norm(dim=1)
            self.assertLessEqual(error.max().item(), TOLERANCE)

    def expect_family(self, model_type, settings):
        with self.subTest(model_type, **settings), tempfile.TemporaryDirectory() as scratch:
            blocks = Blocks(model_type, **REQUIRED.get(model_type, {}) | settings)
            self.assertTrue(blocks.layers)
            self.expect_layers(
                blocks, blocks.write(Path(scratch, "bare"), blocks.config, published_names=True)
            )
            nested = {"model_type": "seeing", "text_config": blocks.full_config}
            full = blocks.write(Path(scratch, "full"), nested, published_names=False)
            # Some of these ranks get none of a narrow shared expert.
            self.expect_layers(blocks, full, tensor_ranks=2, expert_ranks=3)

    def test_every_family_with_its_own_defaults(self):
        known = re.search("must be one of (.*)", program("inspect", ".", "--family", "?").stderr)[1].split(
            ", "
        )
        self.assertGreater(len(known), len(NOT_IN_TRANSFORMERS))
        for model_type in sorted(set(known) - NOT_IN_TRANSFORMERS):
            self.expect_family(model_type, {})

    def test_settings_mean_what_they_do_to_the_model(self):
        for model_type, settings in CHANGED:
            self.expect_family(model_type, settings)

    def test_check_and_bench_take_every_kind_of_layer(self):
        latent = {"moe_latent_size": 96}
        for model_type, settings in (("qwen3_5_moe", {}), ("nemotron_h", latent), ("gemma4", {})):
            with self.subTest(model_type), tempfile.TemporaryDirectory() as scratch:
                blocks = Blocks(model_type, **REQUIRED.get(model_type, {}) | settings)
                folder = blocks.write(Path(scratch, "model"), blocks.config, published_names=True)
                for result in (program("check", folder), program("bench", folder, "--tokens", 2)):
                    self.assertEqual(result.returncode, 0, result.stderr)
