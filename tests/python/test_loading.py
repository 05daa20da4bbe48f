"""from_pretrained on published files: each tensor is used, carried or refused, and nothing is left random."""

import gc
import json
import re
import subprocess
import sys
import unittest.mock
import weakref
from pathlib import Path

import billfish
import plain
import tiny_models
import torch
import transformers
from safetensors.torch import save_file
from tiny_models import ModelCase, dequantised, logits, published

MLP = "model.layers.1.mlp."


class Refusals(ModelCase):
    def test_tensors_that_do_not_fit_the_model(self):
        def without(pattern):
            return lambda tensors: {key: each for key, each in tensors.items() if not re.search(pattern, key)}

        def plus(**added):
            return lambda tensors: tensors | added

        def cast(key, dtype):
            return lambda tensors: tensors | {key: tensors[key].to(dtype)}

        matrix = torch.ones(128, tiny_models.HIDDEN).bfloat16()
        bad, unsupported = billfish.BadDataError, billfish.UnsupportedError
        for change, settings, kind, words in (
            (without(r"1\.input_layernorm"), {}, bad, r"layers\.1\.input_layernorm\.weight.*random"),
            (without(r"1\.self_attn\.k_proj"), {}, bad, r"layers\.1\.self_attn\.k_proj\.weight.*random"),
            (without(r"1\.mlp\.experts\."), {}, bad, r"layers\.1\.mlp\.experts\.gate_up_proj.*random"),
            (without(r"1\.mlp\.experts\.5\.up"), {}, bad, r"layers\.1\.mlp\.experts\.5\.up_proj"),
            (without("lm_head"), {}, bad, r"lm_head\.weight"),
            (dict, {"head_dim": 32}, bad, r"q_proj\.weight has shape \[256, 256\].*\[128, 256\]"),
            (dict, {"moe_intermediate_size": 640}, bad, r"gate_proj\.weight has shape"),
            (dict, {"num_local_experts": 7, "num_experts": 7}, bad, r"experts\.7\.gate_proj.*none of the 7"),
            (dict, {"vocab_size": 100}, bad, r"embed_tokens\.weight has shape"),
            (dict, {"attention_bias": True}, bad, r"no .*q_proj\.bias"),
            (dict, {"hidden_act": "relu"}, unsupported, r"activation of .*experts.*'relu'"),
            (cast(f"{MLP}experts.0.up_proj.weight", torch.float8_e5m2), {}, unsupported, "F8_E5M2"),
            (
                cast("model.embed_tokens.weight", torch.float8_e4m3fn),
                {},
                unsupported,
                "embed_tokens.*quantised",
            ),
            (plus(**{f"{MLP}shared_expert.up_proj.weight": matrix}), {}, unsupported, "shared_expert"),
            (plus(**{"lm_head.pre_quant_scale": matrix[0]}), {}, unsupported, "lm_head.pre_quant_scale"),
            (plus(**{"norm.weight": matrix[0]}), {}, bad, r"both .*norm\.weight and .*norm\.weight"),
        ):
            with (
                self.subTest(words),
                unittest.mock.patch.object(
                    transformers.PreTrainedModel, "_load_pretrained_model", side_effect=AssertionError
                ),
                self.assertRaisesRegex(kind, words),
            ):
                billfish.from_pretrained(self.changed("qwen3_moe", change, **settings), device="cpu")

    def test_arguments(self):
        for keywords, words in (
            ({"activation": "fp8"}, "'activation' is no option"),
            ({"activations": "int4"}, "'int4'"),
            ({"quantize": "int4"}, "quantize is 'int4'"),
            ({"quantize": "mxfp4"}, "quantised already"),
            ({"dtype": torch.float32}, "float32"),
            ({"loading": {"variant": "tuned"}}, "loading has 'variant'"),
            ({"loading": {"ignore_mismatched_sizes": True}}, "ignore_mismatched_sizes"),
            ({"loading": {"device_map": "cpu"}}, "both a device and a device_map"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.InvalidArgumentError, words):
                billfish.from_pretrained(published("qwen3"), device="cpu", **keywords)

    def test_other_files_than_the_ones_that_billfish_reads(self):
        folder = self.changed("qwen3", transformers_weights="other.safetensors")
        (folder / "other.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
        with self.assertRaisesRegex(billfish.UnsupportedError, "would read other.safetensors"):
            billfish.from_pretrained(folder, device="cpu")

    def test_an_unfinished_download_of_a_tensor_that_transformers_loads(self):
        file = self.changed("qwen3") / "model.safetensors"
        whole = bytearray(file.read_bytes())
        start = whole.index(
            plain.as_bytes(self.tensors(file.parent)["model.embed_tokens.weight"]).numpy().tobytes()
        )
        whole[start + 1100 : start + 41000] = bytes(39900)
        file.write_bytes(whole)
        with self.assertRaisesRegex(billfish.BadDataError, "unfinished download.*embed_tokens"):
            billfish.from_pretrained(file.parent, device="cpu")

    def test_experts_that_the_model_calls_one_by_one(self):
        class Separate(torch.nn.ModuleList):
            def __init__(self, config):
                super().__init__()

        folder, family = published("qwen3_moe"), transformers.models.qwen3_moe.modeling_qwen3_moe
        with (
            unittest.mock.patch.object(family, "Qwen3MoeExperts", Separate),
            self.assertRaisesRegex(billfish.UnsupportedError, "trust_remote_code"),
        ):
            billfish.from_pretrained(folder, device="cpu")

    def test_an_old_transformers(self):
        script = (
            "import billfish, transformers; transformers.__version__ = '5.14.1'; billfish.from_pretrained"
        )
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertIn("transformers is 5.14.1, but Billfish needs 5.15", result.stderr)


class Files(ModelCase):
    def assert_loads_as(self, folder, model_type, **keywords):
        model = billfish.from_pretrained(folder, device="cpu", **keywords)
        expected = billfish.from_pretrained(published(model_type), device="cpu")
        self.assertTrue(torch.equal(logits(model), logits(expected)))

    def test_what_the_model_does_not_use_changes_nothing(self):
        bias = {"model.layers.0.self_attn.o_proj.bias": torch.ones(tiny_models.HIDDEN).bfloat16()}
        folder = self.changed("qwen3", lambda tensors: tensors | bias)
        save_file(self.tensors(folder), folder / "backup.safetensors")
        with self.assertLogs("billfish") as logs:
            self.assert_loads_as(folder, "qwen3")
        self.assertIn("o_proj.bias", logs.output[0])

    def test_shards_in_a_subfolder(self):
        folder = self.changed("deepseek_v4")
        tensors = self.tensors(folder)
        (folder / "model.safetensors").unlink()
        (folder / "parts").mkdir()
        homes = {key: f"parts/{number % 2}.safetensors" for number, key in enumerate(tensors)}
        for home in set(homes.values()):
            save_file({key: tensors[key] for key in homes if homes[key] == home}, folder / home)
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": homes})
        )
        self.assert_loads_as(folder, "deepseek_v4")

    def test_a_setting_that_is_given_while_loading(self):
        folder = self.changed("qwen3_moe", rms_norm_eps=0.5)
        self.assert_loads_as(folder, "qwen3_moe", loading={"rms_norm_eps": 1e-6})

    def test_a_limit_that_only_the_model_knows(self):
        folder = self.changed("deepseek_v4")
        config = json.loads((folder / "config.json").read_text())
        limit = config.pop("swiglu_limit")
        (folder / "config.json").write_text(json.dumps(config))
        experts = billfish.from_pretrained(folder, device="cpu").model.layers[1].mlp.experts
        rows = 20 * torch.randn(4, tiny_models.HIDDEN).bfloat16()
        expected = plain.swiglu(experts.export(0), rows, limit)
        self.assert_rows_close(experts(rows, torch.zeros(4, 1).long(), torch.ones(4, 1)), expected)

    def test_a_deleted_model_is_freed_at_once(self):
        model = billfish.from_pretrained(published("qwen3_moe"), device="cpu")
        experts = weakref.ref(model.model.layers[0].mlp.experts)
        gc.collect()
        gc.disable()
        self.addCleanup(gc.enable)
        del model
        self.assertIsNone(experts())

    @unittest.skipUnless(transformers.__version__ == "5.27.1", "the pickle has that release's classes")
    def test_a_model_that_was_pickled_in_format_version_1(self):
        saved = torch.load(Path(__file__).with_name("saved") / "model_v1.pt", weights_only=False)
        self.assert_same_bytes(saved["model"].state_dict(), saved["state"])
        self.assert_rows_close(logits(saved["model"]), saved["logits"], 2e-2)
        self.assertEqual(saved["model"].generate(torch.tensor([[3]]), max_new_tokens=2).shape, (1, 3))


class PlainLayers(ModelCase):
    def test_the_head_runs_on_the_cpu_kernel_and_stays_a_parameter(self):
        model = billfish.from_pretrained(self.unquantised("qwen3", vocab_size=2051), device="cpu")
        head, rows = model.lm_head, torch.randn(2, 3, tiny_models.HIDDEN).bfloat16()
        head.bias = torch.nn.Parameter(torch.randn(2051).bfloat16())
        torch.nn.init.normal_(model.model.embed_tokens.weight)
        expected = rows.double() @ model.model.embed_tokens.weight.double().T + head.bias.double()
        with torch.no_grad(), unittest.mock.patch("torch.nn.functional.linear", side_effect=AssertionError):
            self.assert_rows_close(head(rows), expected, 4e-3)
        head(rows).sum().backward()
        self.assert_rows_close(head.weight.grad[0], rows.double().sum((0, 1)))
        modules = "billfish.engines.transformers.modules"
        with unittest.mock.patch.multiple(modules, _HAS_BF16=False, _WIDENED_WEIGHTS=100_000):
            output = head.requires_grad_(False)(rows.requires_grad_())
            output.backward(output.detach())
        self.assert_rows_close(output, expected, 4e-3)
        self.assert_rows_close(rows.grad, output.double() @ head.weight.double(), 4e-3)


class OnCpu(ModelCase):
    device = "cpu"
    experts_device = None

    def load(self, folder, **keywords):
        with self.assertLogs("billfish") as logs, self.assertNoLogs("transformers", "WARNING"):
            model = billfish.from_pretrained(
                folder, device=self.device, experts_device=self.experts_device, **keywords
            )
        self.assertRegex(logs.output[0], r"Billfish: .*\((cpu|sm)\S* on ")
        return model

    def test_logits_match_the_dequantised_model(self):
        tokens = torch.randint(128, (4, 12))
        cases = [(each, torch.bfloat16) for each in tiny_models.MODEL_TYPES] + [
            ("deepseek_v4", torch.float16)
        ]
        for model_type, dtype in cases:
            with self.subTest(model_type, dtype=dtype), torch.no_grad():
                model = self.load(published(model_type), dtype=dtype)
                prompts = tokens.to(self.device)
                generated = model.generate(
                    prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=5, eos_token_id=None,
                    do_sample=False, output_logits=True, return_dict_in_generate=True,
                )  # fmt: skip
                expected = dequantised(model_type)(generated.sequences.cpu()).logits
                self.assert_logits_close(model(prompts).logits, expected[:, :12])
                self.assert_logits_close(torch.stack(generated.logits, dim=1), expected[:, 11:16])

    def test_weights_in_place_give_the_same_logits_in_less_memory(self):
        places = {"device": self.device, "experts_device": "cpu"}
        copied = billfish.from_pretrained(published("deepseek_v4"), **places)
        mapped = billfish.from_pretrained(published("deepseek_v4"), weights_in_place=True, **places)
        gc.collect()
        self.assertTrue(torch.equal(logits(mapped), logits(copied)))
        self.assertLess(mapped.get_memory_footprint(), 0.6 * copied.get_memory_footprint())

    def test_weights_stay_packed_and_are_saved_as_published(self):
        for model_type in tiny_models.MODEL_TYPES:
            with self.subTest(model_type):
                folder, saved = published(model_type), self.folder()
                model = self.load(folder)
                self.assertLess(
                    model.get_memory_footprint(), 1.12 * (folder / "model.safetensors").stat().st_size
                )
                model.save_pretrained(saved)
                self.assert_same_bytes(self.tensors(saved), self.tensors(folder))
                self.assertEqual((saved / "config.json").read_text(), (folder / "config.json").read_text())

    def test_transformers_own_from_pretrained_takes_published_files(self):
        for model_type in ("gpt_oss", "qwen3_moe"):
            with self.subTest(model_type):
                model = transformers.AutoModelForCausalLM.from_pretrained(
                    published(model_type),
                    quantization_config=billfish.BillfishConfig(experts_device=self.experts_device),
                    device_map=self.device,
                )
                self.assertTrue(torch.equal(logits(model), logits(self.load(published(model_type)))))


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"


class OnGpuWithExpertsOnCpu(OnGpu):
    experts_device = "cpu"
