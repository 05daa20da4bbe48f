"""The billfish program against each producer's own dequantisation, and transformers' MoE layers.

BILLFISH_PROGRAM is the program's path.
"""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

import billfish
import by_auto_round
import by_compressed_tensors
import by_modelopt
import by_transformers
import models
import torch
from safetensors.torch import load_file, save_file

# The program and some producers each round a weight to BF16, which moves it by at most 2^-8.
WEIGHT_TOLERANCE = 2**-7
LAYER_TOLERANCE = 1e-2  # of each row's norm
MOE = f"model.layers.{models.MOE_LAYER}.mlp"
ROUTED = [r"re:.*\.experts\..*"]


class ProducerTest(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.folder = self.scratch / "quantised"

    def original(self, model_type: str) -> Path:
        models.write_original(model_type, self.scratch / "original")
        return self.scratch / "original"

    def billfish(self, command: str, *flags: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        call = [os.environ["BILLFISH_PROGRAM"], command, str(self.folder), *flags]
        result = subprocess.run(call, capture_output=True, text=True)
        self.assertEqual(result.returncode, code, result.stderr + result.stdout)
        return result

    def run_layer(self, tokens: torch.Tensor, *flags: str) -> models.Weights:
        source, target = self.scratch / "in", self.scratch / "out"
        save_file({"hidden_states": tokens}, source)
        self.billfish("run", *flags, "--input", str(source), "--output", str(target))
        return {name: tensor.clone() for name, tensor in load_file(target).items()}

    def expect_weights(self, weights: models.Weights) -> None:
        """A linear layer turns the identity into its weights, so every element is compared."""
        for name in models.linear_names(weights):
            expected = weights[f"{name}.weight"].float()
            identity = torch.eye(expected.shape[1], dtype=torch.bfloat16)
            actual = self.run_layer(identity, "--linear", name)["output"].T.float()
            torch.testing.assert_close(
                actual, expected, rtol=WEIGHT_TOLERANCE, atol=0, msg=lambda text, name=name: f"{name}: {text}"
            )

    def expect_moe(self, weights: models.Weights) -> None:
        models.write_weights(weights, self.scratch / "original", self.scratch / "dequantised")
        tokens = torch.randn(64, models.HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()
        expected, chosen = models.run_moe(self.scratch / "dequantised", tokens)
        actual = self.run_layer(tokens, "--layer", str(models.MOE_LAYER))
        self.assertEqual(actual["topk_ids"].sort().values.tolist(), chosen.sort().values.tolist())
        error = (actual["output"] - expected).norm(dim=1) / expected.norm(dim=1)
        self.assertLessEqual(error.max().item(), LAYER_TOLERANCE)
        shares = [{"tensor_parallel": (t, 4), "expert_parallel": (e, 2)} for t in range(4) for e in range(2)]
        ranks = [billfish.load_moe(self.folder, models.MOE_LAYER, device="cpu", **share) for share in shares]
        error = (sum(rank(tokens).float() for rank in ranks) - expected).norm(dim=1) / expected.norm(dim=1)
        self.assertLessEqual(error.max().item(), LAYER_TOLERANCE)

    def expect(self, weights: models.Weights, formats: dict[str, str]) -> None:
        """`formats` is what the producer must have written, lest a case pass on unquantised weights."""
        report = json.loads(self.billfish("inspect", "--json").stdout)
        self.assertEqual(report["complete_layers"], [models.MOE_LAYER])
        self.assertEqual(report["expert_format"], formats["routed experts"].lower())
        for group, expected in formats.items():
            self.assertIn((group, expected), [(row["group"], row["format"]) for row in report["groups"]])
        self.expect_weights(weights)
        self.expect_moe(weights)
        self.billfish("check")

    def expect_refusal(self, *words: str) -> None:
        for command in ("inspect", "check"):
            message = self.billfish(command, code=1).stderr
            for word in words:
                self.assertIn(word, message)

    def edit_config(self, **changes: Any) -> None:
        path = self.folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class CompressedTensors(ProducerTest):
    def write(self, model_type: str, **schemes: list[str]) -> models.Weights:
        return by_compressed_tensors.write(self.original(model_type), self.folder, schemes)

    def test_nvfp4(self) -> None:
        weights = self.write("deepseek_v3", NVFP4=["Linear"])
        self.expect(weights, {"routed experts": "nvfp4", "shared experts": "nvfp4", "attention": "nvfp4"})

    def test_mxfp4_beside_plain_weights(self) -> None:
        weights = self.write("glm4_moe", MXFP4A16=ROUTED)
        self.expect(weights, {"routed experts": "mxfp4", "shared experts": "BF16", "dense layers": "BF16"})

    def test_fp8_block(self) -> None:
        weights = self.write("deepseek_v3", FP8_BLOCK=["Linear"])
        self.expect(weights, {"routed experts": "fp8_block", "attention": "fp8_block"})

    def test_mixed_precision(self) -> None:
        weights = self.write("qwen3_moe", NVFP4A16=ROUTED, FP8_BLOCK=[r"re:.*self_attn.*_proj"])
        self.expect(weights, {"routed experts": "nvfp4", "attention": "fp8_block", "dense layers": "BF16"})

    def test_mixed_precision_with_mxfp4(self) -> None:
        weights = self.write("deepseek_v3", MXFP4A16=ROUTED, FP8_BLOCK=[r"re:.*(self_attn|shared).*_proj$"])
        self.expect(weights, {"routed experts": "mxfp4", "shared experts": "fp8_block"})

    def test_int4_in_groups(self) -> None:
        weights = self.write("deepseek_v3", W4A16=[r"re:.*mlp.*_proj"])
        self.expect(weights, {"routed experts": "int4", "shared experts": "int4", "dense layers": "int4"})

    def test_fp8_by_rows(self) -> None:
        weights = self.write("qwen3_moe", FP8_DYNAMIC=["Linear"])
        self.expect(weights, {"routed experts": "fp8_row", "attention": "fp8_row"})

    def test_mxfp8(self) -> None:
        weights = self.write("qwen3_moe", MXFP8=["Linear"])
        self.expect(weights, {"routed experts": "mxfp8", "attention": "mxfp8"})

    def test_down_projections_in_a_format_of_their_own(self) -> None:
        weights = self.write("glm4_moe", W4A16=[r"re:.*(gate|up)_proj"], FP8_DYNAMIC=[r"re:.*down_proj"])
        self.expect_moe(weights)
        self.billfish("check")

    def expect_refusal_with_or_without_the_config(self, scheme: str, setting: str, tensor: str) -> None:
        self.write("qwen3_moe", **{scheme: ["Linear"]})
        self.expect_refusal(setting)
        self.edit_config(quantization_config=None)
        self.expect_refusal(f"{MOE}.experts.0.gate_proj.{tensor}")
        attention = "model.layers.0.self_attn.o_proj"
        refusal = self.billfish("run", "--linear", attention, "--input", "in", "--output", "out", code=1)
        self.assertIn(attention, refusal.stderr)

    def test_zero_points_are_refused(self) -> None:
        self.expect_refusal_with_or_without_the_config(
            "W4A16_ASYM", "symmetric is false", "weight_zero_point"
        )

    def test_8_bit_integers_are_refused(self) -> None:
        self.expect_refusal_with_or_without_the_config("W8A16", "num_bits is 8", "weight_packed")


class AutoRound(ProducerTest):
    def test_gptq(self) -> None:
        weights = by_auto_round.write(self.original("qwen2_moe"), self.folder, group_size=64)
        settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
        self.edit_config(quantization_config=settings)
        self.expect(weights, {"routed experts": "int4", "shared experts": "int4", "attention": "int4"})


class ModelOpt(ProducerTest):
    def test_nvfp4_with_either_config_or_neither(self) -> None:
        weights = by_modelopt.write(self.original("qwen3_moe"), self.folder, by_modelopt.NVFP4)
        self.expect(weights, {"routed experts": "nvfp4", "attention": "nvfp4"})
        tokens = torch.randn(8, models.HIDDEN).bfloat16()
        layer = ("--layer", str(models.MOE_LAYER))
        expected = self.run_layer(tokens, *layer)["output"]
        self.edit_config(quantization_config=None)
        self.assertTrue(self.run_layer(tokens, *layer)["output"].equal(expected))
        (self.folder / "hf_quant_config.json").unlink()
        self.assertTrue(self.run_layer(tokens, *layer)["output"].equal(expected))

    def test_mixed_precision(self) -> None:
        weights = by_modelopt.write(self.original("deepseek_v3"), self.folder, by_modelopt.MIXED)
        self.expect(weights, {"routed experts": "nvfp4", "shared experts": "fp8_block", "attention": "BF16"})

    def test_fp8_block(self) -> None:
        weights = by_modelopt.write(self.original("qwen3_moe"), self.folder, by_modelopt.FP8_BLOCK)
        self.expect(weights, {"attention": "fp8_block", "routed experts": "fp8_block"})

    def test_fp8_by_rows(self) -> None:
        weights = by_modelopt.write(self.original("qwen3_moe"), self.folder, by_modelopt.FP8_ROWS)
        self.expect(weights, {"attention": "fp8_row", "routed experts": "fp8_row"})

    def test_mxfp8(self) -> None:
        weights = by_modelopt.write(self.original("qwen3_moe"), self.folder, by_modelopt.MXFP8)
        self.expect(weights, {"attention": "mxfp8", "routed experts": "mxfp8"})

    def test_gpt_oss_in_stacks_with_the_inputs_first(self) -> None:
        weights = by_modelopt.write(self.original("gpt_oss"), self.folder, by_modelopt.NVFP4)
        self.assertEqual(json.loads(self.billfish("inspect", "--json").stdout)["expert_format"], "nvfp4")
        self.expect_moe(weights)


class Transformers(ProducerTest):
    def test_fp8_block(self) -> None:
        weights = by_transformers.write(self.original("qwen3_moe"), self.folder, 128, "float")
        self.expect(weights, {"routed experts": "fp8_block", "attention": "fp8_block"})

    def test_fine_blocks_with_power_of_two_scales(self) -> None:
        weights = by_transformers.write(self.original("deepseek_v3"), self.folder, 32, "ue8m0")
        self.expect(weights, {"routed experts": "fp8_block", "shared experts": "fp8_block"})

    def test_a_gated_shared_expert(self) -> None:
        weights = by_transformers.write(self.original("qwen2_moe"), self.folder, 128, "float")
        self.expect(weights, {"routed experts": "fp8_block", "shared experts": "fp8_block"})
