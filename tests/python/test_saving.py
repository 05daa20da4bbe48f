"""save_pretrained writes the model as it now is, loses nothing, and writes all of it or none."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import unittest.mock
from dataclasses import replace

import billfish
import plain
import tiny_models
import torch
import transformers
from tiny_models import HIDDEN, ModelCase, logits, published


def load(folder, **keywords):
    return billfish.from_pretrained(folder, device="cpu", **keywords)


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


class NothingIsLost(ModelCase):
    def test_deepseeks_own_names(self):
        def bare(tensors):
            return {
                key.removeprefix("model.").replace("embed_tokens", "embed"): tensors[key] for key in tensors
            }

        folder = self.changed("deepseek_v4", bare)
        model, saved = load(folder), self.folder()
        model.save_pretrained(saved)
        self.assert_same_bytes(self.tensors(saved), self.tensors(folder))
        self.assertTrue(torch.equal(logits(load(saved)), logits(model)))

    def test_draft_layers_and_side_files_even_over_the_original(self):
        scale = {"model.layers.0.self_attn.q_proj.input_scale": torch.tensor(0.5)}
        folder = self.changed("qwen3_moe", lambda tensors: tensors | scale, num_hidden_layers=2)
        (folder / "LICENSE").write_text("terms")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tools.jinja").write_text("tools")
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
        (folder / "pytorch_model.bin").write_text("weights in another form")
        tensors, sides = self.tensors(folder), contents(folder)
        model, saved = load(folder), self.folder()
        for target in (folder, folder, saved):
            model.save_pretrained(target, max_shard_size="1MB")
            self.assert_same_bytes(self.tensors(target), tensors)
        self.assertFalse((saved / "pytorch_model.bin").exists())

        shutil.rmtree(folder)
        model.save_pretrained(folder)
        self.assert_same_bytes(self.tensors(folder), tensors)
        for name in (
            "LICENSE",
            "hf_quant_config.json",
            "config.json",
            "additional_chat_templates/tools.jinja",
        ):
            self.assertEqual([(each / name).read_bytes() for each in (saved, folder)], [sides[name]] * 2)

    def test_a_draft_layer_whose_file_was_overwritten_is_refused(self):
        file = self.changed("qwen3_moe", num_hidden_layers=2) / "model.safetensors"
        model = load(file.parent)
        with file.open("r+b") as opened:
            opened.write(b"other")
        with self.assertRaisesRegex(billfish.BadDataError, "model.safetensors has been overwritten"):
            model.save_pretrained(self.folder())

    def test_tensors_that_loading_rounded_keep_their_bytes_until_they_change(self):
        fine = {f"model.layers.{layer}.input_layernorm.weight": torch.rand(HIDDEN) for layer in range(2)}
        folder = self.changed("qwen3", lambda tensors: tensors | fine)
        model, saved = load(folder, dtype=torch.float16), self.folder()
        changed = torch.nn.init.uniform_(model.model.layers[1].input_layernorm.weight).detach()
        norm = torch.nn.init.uniform_(model.model.norm.weight).detach()  # which bf16 cannot hold
        model.save_pretrained(saved)
        new = {"model.layers.1.input_layernorm.weight": changed.float(), "model.norm.weight": norm}
        self.assert_same_bytes(self.tensors(saved), self.tensors(folder) | new)

    def test_experts_that_transformers_stacked_are_split_again(self):
        folder, saved = self.unquantised("mixtral"), self.folder()
        model = load(folder)
        model.model.layers[2].mlp.experts.down_proj.data[1] = 3
        model.save_pretrained(saved)
        expected = self.tensors(folder)
        expected["model.layers.2.block_sparse_moe.experts.1.w2.weight"].fill_(3)
        self.assert_same_bytes(self.tensors(saved), expected)

    def test_a_fused_tensor_that_transformers_split_is_joined_again(self):
        from transformers.core_model_loading import Chunk, WeightConverter

        def fused(tensors):
            pair = [tensors.pop(f"model.layers.0.mlp.{role}_proj.weight") for role in ("gate", "up")]
            return tensors | {"model.layers.0.mlp.both.weight": torch.cat(pair)}

        folder, saved = self.unquantised("qwen3"), self.folder()
        self.rewrite(folder, fused(self.tensors(folder)))

        def rules(model_type):
            parts = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
            return {"qwen3": [WeightConverter("mlp.both.weight", parts, [Chunk(0)])], "legacy": []}.get(
                model_type
            )

        with unittest.mock.patch("transformers.conversion_mapping.get_checkpoint_conversion_mapping", rules):
            model = load(folder, quantize="fp8_block")
            model.save_pretrained(saved)
        key = "model.layers.0.mlp.both.weight"
        self.assertTrue(torch.equal(self.tensors(saved)[key], self.tensors(folder)[key]))

    def test_copies_can_be_saved(self):
        model = load(published("gpt_oss"))
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin.save_pretrained(saved := self.folder())
            self.assert_same_bytes(self.tensors(saved), self.tensors(published("gpt_oss")))


class ChangesAreSaved(ModelCase):
    def assert_survives(self, model, expected=None, **keywords):
        model.save_pretrained(saved := self.folder(), **keywords)
        self.assertTrue(torch.equal(logits(load(saved)), logits(expected or model)))
        return saved

    def test_a_replaced_module_and_updated_experts(self):
        model = load(published("gpt_oss"))
        experts = model.model.layers[1].mlp.experts
        new = plain.random_expert("mxfp4", HIDDEN, 352)
        experts.update(
            [billfish.Expert(*(replace(each, bias=torch.randn(each.features).half()) for each in new))], 3
        )
        self.assert_survives(model)
        model = load(published("qwen3"))
        model.model.layers[0].mlp.up_proj = billfish.Linear(plain.random_weight("fp8_block", 384, HIDDEN))
        self.assert_survives(model)

    def test_settings_and_removed_layers(self):
        model = load(published("qwen3_moe"), loading={"rms_norm_eps": 0.25})
        self.assert_survives(model)
        del model.model.layers[2]
        model.config.num_hidden_layers = 2
        saved = self.assert_survives(model)
        self.assertFalse([key for key in self.tensors(saved) if ".layers.2." in key])
        self.assertEqual(
            json.loads((saved / "config.json").read_text())["quantization_config"]["quant_method"], "fp8"
        )

    def test_a_given_state_dict(self):
        model, other = load(published("qwen3")), load(published("qwen3"))
        before = logits(model)
        other.model.layers[0].mlp.up_proj.update(plain.random_weight("fp8_block", 384, HIDDEN))
        torch.nn.init.normal_(other.lm_head.weight)
        saved = self.assert_survives(model, other, state_dict=copy.deepcopy(other.state_dict()))
        self.assertNotIn("lm_head.weight", self.tensors(saved))
        self.assertTrue(torch.equal(logits(model), before))

    def test_what_the_files_cannot_describe_is_refused(self):
        def put(name, module):
            return lambda model: model.set_submodule(name, module) or model

        def lacking(key):
            return {
                name: each for name, each in load(published("qwen3")).state_dict().items() if key not in name
            }

        up = "model.layers.0.mlp.up_proj"
        for change, keywords, words in (
            (put(up, billfish.Linear(plain.random_weight("mxfp4", 384, HIDDEN))), {}, "up_proj.*mxfp4"),
            (put(up, torch.nn.Linear(HIDDEN, 384)), {}, "up_proj.*torch.nn"),
            (put("lm_head", billfish.Linear(plain.random_weight("mxfp4", 128, HIDDEN))), {}, "lm_head"),
            (lambda model: model.model, {}, "q_proj is packed.*whole model"),
            (lambda model: model, {"state_dict": lacking("2.mlp.up_proj")}, "nothing for .*up_proj"),
            (lambda model: model, {"state_dict": lacking("model.norm")}, "nothing for model.norm"),
            (lambda model: model, {"variant": "tuned"}, "variant"),
        ):
            saved = self.folder() / "new"
            with self.subTest(words), self.assertRaisesRegex(billfish.BillfishError, words):
                change(load(published("qwen3"))).save_pretrained(saved, **keywords)
            self.assertFalse(saved.exists())

    def test_a_model_that_would_not_load_as_it_is_now_is_refused(self):
        def other_limit(model):
            experts = model.model.layers[0].mlp.experts
            model.model.layers[0].mlp.experts = billfish.Experts([*map(experts.export, range(8))], limit=3)

        source = self.changed("qwen3_moe")
        before = contents(source)
        for change, words in (
            (lambda model: model.model.layers.pop(2), r"nothing for model\.layers\.2"),
            (
                lambda model: setattr(model, "lm_head", torch.nn.Linear(HIDDEN, 7, bias=False)),
                "lm_head.*shape",
            ),
            (lambda model: setattr(model, "lm_head", torch.nn.Linear(HIDDEN, 128)), "lm_head.bias"),
            (other_limit, "experts cannot be saved.*'limit': 3"),
        ):
            change(model := load(source))
            with self.subTest(words), self.assertRaisesRegex(billfish.UnsupportedError, words):
                model.save_pretrained(source)
            self.assertEqual(contents(source), before)

    def test_compiled_parts(self):
        model, expected = load(published("qwen3")), load(published("qwen3"))
        model.model = torch.compile(model.model)
        self.assert_survives(model, expected)

    def test_a_model_that_was_packed_by_hand_is_refused(self):
        # In a process that has never used from_pretrained.
        script = f"""
import billfish, torch
packed = billfish.Linear(billfish.quantize(torch.randn(384, {HIDDEN}), "fp8_block"))
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(self.unquantised("qwen3"))!r})
model.model.layers[0].mlp.up_proj = packed
model.save_pretrained({str(self.folder())!r})
"""
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertIn("UnsupportedError: model.layers.0.mlp.up_proj is packed", result.stderr)

    def test_an_adapter_is_saved_alone(self):
        import peft

        model, saved = load(published("qwen3")), self.folder()
        model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.save_pretrained(saved)
        self.assertTrue(all("lora_" in key for key in self.tensors(saved)) and self.tensors(saved))


class AllOrNothing(ModelCase):
    def test_a_failure_at_any_step_leaves_the_earlier_model(self):
        folder, model = self.folder(), load(published("qwen3"))
        load(published("gpt_oss")).save_pretrained(folder, max_shard_size="2MB")
        before, rename = contents(folder), os.rename
        for step in range(100):
            outcomes = iter(
                [*[rename] * step, unittest.mock.Mock(side_effect=OSError("full")), *[rename] * 100]
            )
            try:
                with unittest.mock.patch(
                    "os.rename", lambda *paths, outcomes=outcomes: next(outcomes)(*paths)
                ):
                    model.save_pretrained(folder, max_shard_size="1MB")
                break
            except OSError:
                self.assertEqual(contents(folder), before)
        self.assertGreater(step, 10)
        self.assert_same_bytes(self.tensors(folder), self.tensors(published("qwen3")))

    def test_a_tokenizer_that_is_there_stays_and_another_models_format_goes(self):
        source, folder = self.changed("qwen3"), self.folder()
        (source / "tokenizer.json").write_text("as published")
        (folder / "tokenizer.json").write_text("the user's")
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
        load(source).save_pretrained(folder)
        self.assertEqual((folder / "tokenizer.json").read_text(), "the user's")
        self.assertFalse((folder / "hf_quant_config.json").exists())

    def test_another_models_tokenizer_and_shards_go(self):
        source, folder = self.changed("qwen3"), self.changed("gpt_oss")
        (source / "tokenizer.json").write_text("ours")
        (folder / "tokenizer.json").write_text("theirs")
        (folder / "model.safetensors").rename(folder / "part-1.safetensors")
        index = {"weight_map": {"a": "part-1.safetensors", "b": f"{source}/model.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        load(source).save_pretrained(folder)
        self.assertEqual(contents(folder).keys(), contents(source).keys())
        self.assertEqual((folder / "tokenizer.json").read_text(), "ours")

    def test_the_model_runs_at_every_moment_of_a_save(self):
        model, seen = load(published("qwen3")), []
        expected, write = logits(model), tiny_models.save_file

        def run_and_write(*arguments):
            seen.append(torch.equal(logits(model), expected))
            write(*arguments)

        model.save_pretrained(self.folder())
        with unittest.mock.patch("billfish.engines.transformers.staging.save_file", run_and_write):
            model.save_pretrained(self.folder(), max_shard_size="200KB")
        self.assertTrue(len(seen) > 5 and all(seen))

    def test_other_models_are_saved_by_transformers(self):
        load(published("qwen3"))
        model = transformers.AutoModelForCausalLM.from_pretrained(self.unquantised("qwen3"))
        model.save_pretrained(saved := self.folder(), variant="tuned")
        self.assertTrue((saved / "model.tuned.safetensors").exists())
