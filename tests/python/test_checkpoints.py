"""Layers from files, whole and in parts, and transformers' models."""

import gc
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest.mock
from pathlib import Path

import billfish
import plain
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
folders = {}


def setUpModule():
    global scratch
    scratch = tempfile.TemporaryDirectory()
    folders.update(
        {name: tiny_models.write(name, Path(scratch.name, name)) for name in tiny_models.MODEL_TYPES}
    )


def tearDownModule():
    scratch.cleanup()


def dequantised(model_type):
    kind = transformers.Mxfp4Config if model_type == "gpt_oss" else transformers.FineGrainedFP8Config
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folders[model_type],
        dtype=torch.float32,
        quantization_config=kind(dequantize=True),
        experts_implementation="eager",
    )
    return model.float().cpu().requires_grad_(False)


class LayersOnCpu(plain.Case):
    device = "cpu"

    def inputs(self):
        rows = torch.randn(2, 12, tiny_models.HIDDEN).to(self.device, torch.bfloat16)
        return rows, torch.randint(128, (2, 12)).to(self.device)

    def test_a_layer_matches_transformers_and_outlives_its_files(self):
        rows, token_ids = self.inputs()
        for model_type, index in (("deepseek_v4", 0), ("deepseek_v4", 1), ("deepseek_v3", 1), ("gpt_oss", 2)):
            with self.subTest(model_type, layer=index):
                layer = billfish.load_moe(folders[model_type], index, device=self.device)
                gc.collect()
                more = {"input_ids": token_ids.cpu()} if model_type == "deepseek_v4" else {}
                expected = dequantised(model_type).model.layers[index].mlp(rows.float().cpu(), **more)
                self.assert_rows_close(
                    layer(rows, token_ids), expected[0] if model_type == "gpt_oss" else expected
                )

    def test_a_linear_layer(self):
        name = "model.layers.0.self_attn.q_proj"
        tensors = load_file(folders["qwen3"] / "model.safetensors")
        weight = billfish.Weight(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"])
        rows, _ = self.inputs()
        layer = billfish.load_linear(folders["qwen3"], name, device=self.device)
        self.assert_rows_close(layer(rows), plain.linear(weight, rows), 4e-3)

    # Widths of 384 and 768 are cut inside blocks of scales, and gpt-oss's 352 into unequal parts.
    def test_the_ranks_add_up_to_the_whole(self):
        rows, token_ids = self.inputs()
        splits = (1, 8), (2, 1), (4, 1), (6, 1), (2, 3)
        cases = [*itertools.product(("deepseek_v4", "deepseek_v3", "gpt_oss"), splits)]
        cases += [("deepseek_v4", (8, 1)), ("qwen3_moe", (8, 1))]
        for model_type, (tensor_ranks, expert_ranks) in cases:
            with self.subTest(model_type, tensor_ranks=tensor_ranks, expert_ranks=expert_ranks):
                parts = [
                    billfish.load_moe(
                        folders[model_type],
                        1,
                        device=self.device,
                        tensor_parallel=(i, tensor_ranks),
                        expert_parallel=(j, expert_ranks),
                    )
                    for i, j in itertools.product(range(tensor_ranks), range(expert_ranks))
                ]
                whole = billfish.load_moe(folders[model_type], 1, device=self.device)
                self.assert_rows_close(
                    sum(part(rows, token_ids).float() for part in parts), whole(rows, token_ids)
                )
                self.assertLess(
                    max(len(part.experts.storage) for part in parts), 0.62 * len(whole.experts.storage)
                )

    def test_mistakes_are_named(self):
        v4 = folders["deepseek_v4"]
        for mistake, kind, words in (
            (lambda: billfish.load_moe(v4 / "absent", 0), (OSError, billfish.BadDataError), "absent"),
            (lambda: billfish.load_moe(v4, 3), ValueError, "no layer 3"),
            (lambda: billfish.load_moe(folders["qwen3"], 0), billfish.UnsupportedError, "router keys"),
            (lambda: billfish.load_moe(v4, 1, tensor_parallel=(2, 2)), ValueError, "tensor_rank is 2"),
            (
                lambda: billfish.load_moe(folders["gpt_oss"], 1, tensor_parallel=(0, 8)),
                ValueError,
                "leaves the last rank nothing",
            ),
            (lambda: billfish.load_moe(v4, 1, expert_parallel=(0, 9)), ValueError, "has 8 experts"),
            (lambda: billfish.load_moe(v4, 0, device=self.device)(self.inputs()[0]), ValueError, "token_ids"),
        ):
            with self.subTest(words), self.assertRaisesRegex(kind, words):
                mistake()


@plain.needs_gpu
class LayersOnGpu(LayersOnCpu):
    device = "cuda"


class TwoProcesses(plain.Case):
    def test_the_example_sums_over_gloo(self):
        # A file in place of torchrun's store, so that nothing depends on this host's name or on a free port.
        for parallelism in ("tensor", "expert"):
            with tempfile.TemporaryDirectory() as folder:
                command = [
                    sys.executable,
                    EXAMPLES / "parallel_layer.py",
                    folders["deepseek_v4"],
                    "--layer",
                    "1",
                ]
                command += ["--parallelism", parallelism, "--cpu", "--rendezvous", f"file://{folder}/store"]
                ranks = [
                    subprocess.Popen(
                        command,
                        stdout=subprocess.PIPE,
                        text=True,
                        env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"},
                    )
                    for rank in range(2)
                ]
                outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
            self.assertEqual([rank.returncode for rank in ranks], [0, 0])
            self.assertLess(float(outputs[0].split()[-1]), 1e-2)


class ModelsThatAreRefused(plain.Case):
    def changed(self, model_type, change):
        folder = tiny_models.write(model_type, Path(tempfile.mkdtemp(dir=scratch.name)))
        tensors = load_file(folder / "model.safetensors")
        save_file(
            dict(change(name, each.clone()) for name, each in tensors.items()),
            folder / "model.safetensors",
            {"format": "pt"},
        )
        return folder

    def test_quantised_tensors_never_reach_a_parameter_of_transformers(self):
        def packed(name, tensor):
            return re.sub(r"(\.w\d\.weight)$", r"\1_packed", name), tensor

        def e5m2(name, tensor):
            return name, tensor.to(torch.float8_e5m2) if name.endswith("1.mlp.up_proj.weight") else tensor

        for model_type, change, words in (
            ("mixtral", lambda *same: same, r"block_sparse_moe\.experts\.0\.w1\.weight is quantised"),
            ("mixtral", packed, r"w1\.weight_packed is quantised"),
            ("qwen3", e5m2, r"layers\.1\.mlp\.up_proj\.weight is quantised"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.UnsupportedError, words):
                billfish.from_pretrained(self.changed(model_type, change), device="cpu")

    def configured(self, **settings):
        folder = Path(
            shutil.copytree(folders["qwen3_moe"], Path(tempfile.mkdtemp(dir=scratch.name), "model"))
        )
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    def test_other_files_than_the_ones_that_billfish_reads(self):
        folder = self.configured(transformers_weights="other.safetensors")
        shutil.copy(folder / "model.safetensors", folder / "other.safetensors")
        with self.assertRaisesRegex(billfish.UnsupportedError, "transformers_weights is 'other.safetensors'"):
            billfish.from_pretrained(folder, device="cpu")
        with self.assertRaisesRegex(billfish.InvalidArgumentError, "loading has 'variant'"):
            billfish.from_pretrained(folders["qwen3"], device="cpu", loading={"variant": "tuned"})

    def test_before_any_weight_is_loaded(self):
        with (
            unittest.mock.patch.object(
                transformers.PreTrainedModel, "_load_pretrained_model", side_effect=AssertionError
            ),
            self.assertRaisesRegex(billfish.BadDataError, "gate_proj"),
        ):
            billfish.from_pretrained(self.configured(moe_intermediate_size=640), device="cpu")

    def test_a_quantised_draft_layer_is_no_reason(self):
        folder = self.configured(num_hidden_layers=2)
        self.assertEqual(len(billfish.from_pretrained(folder, device="cpu").model.layers), 2)

    def test_experts_that_the_model_calls_one_by_one(self):
        class Separate(torch.nn.ModuleList):
            def __init__(self, config):
                super().__init__()

        with (
            unittest.mock.patch.object(
                transformers.models.qwen3_moe.modeling_qwen3_moe, "Qwen3MoeExperts", Separate
            ),
            self.assertRaisesRegex(billfish.UnsupportedError, "trust_remote_code"),
        ):
            billfish.from_pretrained(folders["qwen3_moe"], device="cpu")


class ModelsOnCpu(plain.Case):
    device = "cpu"
    experts_device = None

    def load(self, folder):
        with self.assertLogs("billfish") as logs, self.assertNoLogs("transformers", "WARNING"):
            model = billfish.from_pretrained(folder, device=self.device, experts_device=self.experts_device)
        self.assertRegex(logs.output[0], r"Billfish: .*\((cpu|sm)\S* on ")
        return model

    def test_logits_match_the_dequantised_model(self):
        tokens = torch.randint(128, (4, 12))
        for model_type in tiny_models.MODEL_TYPES:
            with self.subTest(model_type), torch.no_grad():
                model = self.load(folders[model_type])
                prompts = tokens.to(self.device)
                generated = model.generate(
                    prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=5, eos_token_id=None,
                    do_sample=False, output_logits=True, return_dict_in_generate=True,
                )  # fmt: skip
                expected = dequantised(model_type)(generated.sequences.cpu()).logits
                for ours, theirs in (
                    (model(prompts).logits, expected[:, :12]),
                    (torch.stack(generated.logits, dim=1), expected[:, 11:16]),
                ):
                    errors = (ours.float().cpu() - theirs).norm(dim=-1) / theirs.norm(dim=-1)
                    # A median, since rounding to bf16 sends a few tokens to other experts.
                    self.assertLess(errors.median().item(), 3e-2)

    def test_weights_in_place_give_the_same_logits_in_less_memory(self):
        places = {"device": self.device, "experts_device": "cpu"}
        copied = billfish.from_pretrained(folders["deepseek_v4"], **places)
        mapped = billfish.from_pretrained(folders["deepseek_v4"], weights_in_place=True, **places)
        gc.collect()
        tokens = torch.randint(128, (1, 9), device=self.device)
        self.assertTrue(torch.equal(mapped(tokens).logits, copied(tokens).logits))
        self.assertLess(mapped.get_memory_footprint(), 0.6 * copied.get_memory_footprint())

    def test_weights_stay_packed_and_are_saved_as_published(self):
        for model_type in tiny_models.MODEL_TYPES:
            with self.subTest(model_type), tempfile.TemporaryDirectory() as saved:
                folder = folders[model_type]
                model = self.load(folder)
                self.assertLess(
                    model.get_memory_footprint(), 1.12 * (folder / "model.safetensors").stat().st_size
                )
                model.save_pretrained(saved)
                self.assert_same_bytes(
                    load_file(f"{saved}/model.safetensors"), load_file(folder / "model.safetensors")
                )
                configs = [json.loads(Path(each, "config.json").read_text()) for each in (saved, folder)]
                # transformers moves V4's expert_dtype in here.
                self.assertEqual(
                    configs[0]["quantization_config"] | configs[1]["quantization_config"],
                    configs[0]["quantization_config"],
                )


@plain.needs_gpu
class ModelsOnGpu(ModelsOnCpu):
    device = "cuda"


class ModelsOnGpuWithExpertsOnCpu(ModelsOnGpu):
    experts_device = "cpu"
