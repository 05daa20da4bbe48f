"""peft on packed models, against the same on transformers' own model with their values."""

import contextlib
import io
import re
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import billfish
import peft
import plain
import test_formats
import tiny_models
import torch
import transformers
from billfish._module import PreparedModule
from tiny_models import logits, published

from bench.models import random_model, tuning

ROOT = Path(__file__).resolve().parents[2]


def adapted(model, **changes):
    """With an adapter that changes the logits by far more than rounding does."""
    model = peft.get_peft_model(model, tuning.lora_settings(**{"r": 4, "lora_alpha": 4} | changes))
    randomize(model)
    return model


def randomize(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.2)


def gradients(model):
    ids = torch.arange(3, 27, device=model.device).view(2, 12)
    model.train().zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}


def distance(actual, expected):
    return (
        (actual.float().cpu() - expected.float().cpu()).norm(dim=-1) / expected.norm(dim=-1).cpu()
    ).median()


class OnCpu(tiny_models.ModelCase):
    device = "cpu"

    def load(self, model_type, format="mxfp4", **settings):
        if model_type in tiny_models.MODEL_TYPES and not settings:
            return billfish.from_pretrained(published(model_type), device=self.device)
        return billfish.from_pretrained(
            self.unquantised(model_type, **settings), quantize=format, device=self.device
        )

    def assert_is_ordinary(self, model, twin, **changes):
        """The packed model's adapter loads into transformers' own, and has the same effect and gradients."""
        before, model, folder = logits(model), adapted(model, **changes), self.folder()
        with mock.patch.object(PreparedModule, "_export", side_effect=AssertionError):
            model.save_pretrained(folder)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            twin = peft.PeftModel.from_pretrained(twin, folder, is_trainable=True)
        self.assertGreater(distance(before, logits(twin)), 0.1)
        self.assert_logits_close(logits(model), logits(twin))
        with model.disable_adapter():
            self.assertTrue(torch.equal(logits(model), before))
        ours, theirs = gradients(model), gradients(twin)
        self.assertEqual(ours.keys(), theirs.keys())
        self.assertTrue(any("experts" in name for name in ours))
        # A median, since rounding to bf16 sends a few tokens to other experts.
        errors = [(ours[name] - each).norm() / each.norm() for name, each in theirs.items()]
        self.assertLess(torch.stack(errors).nanmedian(), 5e-2)
        return model, folder

    def test_an_adapter_is_an_ordinary_one(self):
        # Gate before up, and interleaved with inputs first. Llama 4 has inputs first, and does not tell peft.
        llama4 = {
            "intermediate_size": 64,
            "intermediate_size_mlp": 64,
            "num_key_value_heads": 2,
            "head_dim": 64,
        }
        self.enterContext(mock.patch.dict(tiny_models._SETTINGS, llama4_text=llama4))
        for model_type, top_k in (("granitemoe", 4), ("gpt_oss", 4), ("llama4_text", 1)):
            with self.subTest(model_type):
                model = self.load(
                    model_type, num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=top_k
                )
                self.assert_is_ordinary(model, tuning.dequantised(model, torch.float32))

    def test_older_names_for_the_experts_find_them(self):
        for targets in ("all-linear", ["gate_proj", "up_proj", "down_proj"]):
            model = self.load("mixtral") if targets == "all-linear" else self.load("qwen3_moe")
            twin = tuning.dequantised(model, torch.float32)
            found = [
                sorted(
                    name
                    for name, _ in adapted(
                        each, target_modules=targets, target_parameters=None
                    ).named_parameters()
                    if "lora_" in name
                )
                for each in (model, twin)
            ]
            self.assertEqual(*found)
            self.assertTrue(any("experts.base_layer.lora_A" in name for name in found[0]))

    def test_deepseek_v4(self):
        # Hash tables choose the same experts for both models.
        folder = self.unquantised("deepseek_v4", mlp_layer_types=["hash_moe"] * 3)
        model = billfish.from_pretrained(folder, quantize="mxfp4", device=self.device)
        twin = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            twin = tiny_models.with_values_of(model, twin)
        self.assert_is_ordinary(model, twin.to(self.device), target_modules=["q_b_proj"])

    def test_adapters_load_add_up_and_unload(self):
        model, folder = adapted(self.load("gpt_oss")), self.folder()
        model.save_pretrained(folder)
        with mock.patch.object(PreparedModule, "_export", side_effect=AssertionError):
            again = peft.PeftModel.from_pretrained(self.load("gpt_oss"), folder)
        self.assertTrue(torch.equal(logits(again), logits(model)))
        by_transformers = self.load("gpt_oss")
        by_transformers.load_adapter(str(folder))
        self.assert_logits_close(logits(by_transformers), logits(model))

        again.load_adapter(folder, "second")
        again.base_model.set_adapter(["default", "second"])
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scale_layer(2)
        self.assert_logits_close(logits(again), logits(model))
        self.assertTrue(torch.equal(logits(again.unload()), logits(self.load("gpt_oss"))))

    def test_checkpointing_and_compiling(self):
        model = adapted(self.load("granitemoe", num_hidden_layers=1))
        expected = gradients(model)
        model.gradient_checkpointing_enable()
        self.assert_same_bytes(gradients(model), expected)
        model.get_base_model().model.layers[0].block_sparse_moe.experts.compile(
            fullgraph=True, backend="aot_eager"
        )
        self.assert_same_bytes(gradients(model), expected)

    def test_trainer_lowers_the_loss_as_on_the_dequantised_model(self):
        model, rows = self.load("granitemoe", num_hidden_layers=2), torch.randint(128, (2, 16))
        models = tuning.dequantised(model, torch.float32), model
        theirs, ours = (
            tuning.tune(each, rows, 20, str(self.folder()), learning_rate=2e-3)[1] for each in models
        )
        fall = sum(theirs[:2]) / 2 - sum(theirs[-2:]) / 2
        self.assertGreater(fall, 0.5)
        self.assertLess((torch.tensor(ours) - torch.tensor(theirs)).abs().max(), fall / 20)

    def test_trainer_resumes_under_autocast(self):
        rows, folder = torch.randint(128, (2, 16)), self.folder()
        options = {"bf16": True, "gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
        _, losses = tuning.tune(self.load("gpt_oss"), rows, 4, str(folder), **options)
        train = transformers.Trainer.train
        with mock.patch.object(
            transformers.Trainer, "train", lambda own: train(own, str(folder / "checkpoint-2"))
        ):
            self.assertEqual(
                tuning.tune(self.load("gpt_oss"), rows, 4, str(self.folder()), **options)[1], losses
            )

    def test_merging_reports_its_error_and_can_be_saved(self):
        for format, most in (("mxfp4", 0.13), ("nvfp4", 0.11), ("fp8_block", 0.03)):
            base = self.load(
                "gpt_oss" if format == "mxfp4" else "granitemoe",
                format,
                **{} if format == "mxfp4" else {"num_hidden_layers": 1},
            )
            twin = tuning.dequantised(base, torch.float32)
            before = {name: each.clone() for name, each in twin.state_dict().items()}
            model, folder = adapted(base, lora_alpha=8), self.folder()
            model.save_pretrained(folder)
            wanted = peft.PeftModel.from_pretrained(twin, folder).merge_and_unload().state_dict()
            with (
                self.subTest(format),
                self.assertWarnsRegex(UserWarning, "quantised the weights again") as caught,
            ):
                merged = model.merge_and_unload()
                got = tuning.dequantised(merged, torch.float32).state_dict()
            packed = tuple(name for name, each in merged.named_modules() if isinstance(each, PreparedModule))
            changed = [
                name
                for name in wanted
                if name.startswith(packed) and not torch.equal(wanted[name], before[name])
            ]
            error, norm = (
                torch.stack([each.norm() for each in tensors]).norm()
                for tensors in (
                    [got[name] - wanted[name] for name in changed],
                    [wanted[name] for name in changed],
                )
            )
            said = float(re.search(r"([\d.]+)% of their norm", str(caught.warning))[1]) / 100
            self.assertAlmostEqual(said, (error / norm).item(), delta=1e-4)
            self.assertLess(said, most)
            merged.save_pretrained(saved := self.folder())
            self.assertTrue(
                torch.equal(logits(billfish.from_pretrained(saved, device=self.device)), logits(merged))
            )

    def test_a_merge_is_refused_whole_and_never_undone(self):
        model = self.load("qwen3")
        attention = model.model.layers[-1].self_attn
        attention.v_proj = billfish.Linear(
            test_formats.int4(*attention.v_proj.weight.shape, 32)[0], device=self.device
        )
        model = adapted(model, target_parameters=None)
        before = logits(model)
        with self.assertRaisesRegex(billfish.UnsupportedError, "merged into int4"):
            model.merge_and_unload()
        self.assertTrue(torch.equal(logits(model), before))

        model = adapted(self.load("qwen3"), target_parameters=None)
        with self.assertWarnsRegex(UserWarning, "quantised the weights again"):
            model.merge_adapter()
        with self.assertRaisesRegex(billfish.UnsupportedError, "cannot be undone"):
            model.unmerge_adapter()

    def test_a_merge_that_would_lose_the_adapter_is_refused(self):
        model = adapted(self.load("gpt_oss", "mxfp4"), lora_alpha=0.1, target_modules=[])
        before = logits(model)
        layer = next(each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer))
        for merge in (model.merge_and_unload, model.merge_adapter, layer.merge):
            with self.assertRaisesRegex(billfish.UnsupportedError, "of the adapter's norm, and the limit"):
                merge()
            self.assertTrue(torch.equal(logits(model), before))

    def test_what_could_not_be_trained_is_refused(self):
        for model_type, words, changes in (
            ("qwen3", "v_proj.weight, which is packed", {"target_parameters": ["v_proj.weight"]}),
            ("qwen3", "modules_to_save has .*mlp", {"modules_to_save": ["mlp"], "target_parameters": None}),
            ("qwen3", "DoRA needs", {"use_dora": True, "target_parameters": None}),
            ("gpt_oss", "bias is 'all'", {"bias": "all"}),
            (
                "gpt_oss",
                "through target_parameters",
                {"target_modules": ["experts"], "target_parameters": None},
            ),
        ):
            model = self.load(model_type)
            with self.subTest(words), self.assertRaisesRegex(billfish.UnsupportedError, words):
                adapted(model, **changes)
            self.assertFalse([name for name, _ in model.named_parameters() if "experts" in name])

    def test_the_example(self):
        folder, output = self.unquantised("granitemoe", vocab_size=320, num_hidden_layers=1), self.folder()
        random_model.write_tokenizer(folder, 320)
        arguments = ["tune.py", "--model", str(folder), "--steps", "2", "--output", str(output)]
        with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(ROOT / "examples" / "tune.py"))
        self.assertIn("What is the capital of Portugal?", printed.getvalue())
        factors = [each for name, each in self.tensors(output).items() if "lora_B" in name]
        self.assertEqual([bool(each.any()) for each in factors], [True] * 4)


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"
