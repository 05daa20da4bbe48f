"""What Billfish saves is read by the format's producer."""

import itertools
import json

import billfish
import by_compressed_tensors
import every_moe
import models
import readers
import tiny_models
import torch
import transformers


class Saved(tiny_models.ModelCase):
    def saved(self, model_type, format):
        model, folder = billfish.from_pretrained(self.unquantised(model_type), quantize=format), self.folder()
        model.save_pretrained(folder)
        return model, folder

    def test_each_matrix_of_stacked_experts(self):
        for format in ("mxfp4", "nvfp4", "fp8_block"):
            with self.subTest(format):
                model, folder = self.saved("granitemoe", format)
                readers.assert_layer_is_read(folder, model, 1)

    def test_every_matrix_of_families_with_other_layouts(self):
        families = ("gemma4", "llama4", "step3p7", "nemotron_h", "minimax_m3_vl", "dbrx")
        for model_type, format in zip(families, itertools.cycle(("nvfp4", "mxfp4", "fp8_block"))):
            with self.subTest(model_type, format=format):
                every_moe.tiny_model(model_type).save_pretrained(folder := self.folder())
                model = billfish.from_pretrained(folder, quantize=format, device="cpu")
                model.save_pretrained(saved := self.folder())
                tensors = readers.dequantised(saved, "")
                self.rewrite(folder, {key: each.bfloat16() for key, each in tensors.items()})
                self.assertNotIn("quantization_config", json.loads((folder / "config.json").read_text()))
                theirs = billfish.from_pretrained(folder, device="cpu")
                self.assert_logits_close(every_moe.logits(model), every_moe.logits(theirs))

    def test_a_producers_own_model_after_two_experts_have_changed_places(self):
        models.write_original("qwen3_moe", original := self.folder())
        prefix = f"model.layers.{models.MOE_LAYER}.mlp.experts."
        for scheme, format in (("W4A16", "int4"), ("FP8_DYNAMIC", "fp8_row"), ("MXFP8", "mxfp8")):
            with self.subTest(scheme):
                folder = self.folder() / "quantised"
                weights = by_compressed_tensors.write(original, folder, {scheme: ["Linear"]})
                model = billfish.from_pretrained(folder, device="cpu")
                experts = model.get_submodule(prefix[:-1])
                self.assertEqual(experts.format, format)
                models.write_weights(weights, original, folder / "dequantised")
                theirs = type(model).from_pretrained(folder / "dequantised", dtype=torch.float32)
                self.assert_logits_close(tiny_models.logits(model), tiny_models.logits(theirs))

                experts.update([experts.export(1), experts.export(0)])
                model.save_pretrained(saved := self.folder())
                found = readers.dequantised(saved, (prefix, "model.layers.0."))
                swapped = {f"{prefix}0": f"{prefix}1", f"{prefix}1": f"{prefix}0"}
                self.assertGreater(len(found), 30)
                for name in models.linear_names(found):
                    owner, _, role = name.rpartition(".")
                    expected = weights[f"{swapped.get(owner, owner)}.{role}.weight"]
                    self.assertTrue(torch.equal(found[f"{name}.weight"], expected), name)

    def test_transformers_refuses_experts_that_it_cannot_stack_again(self):
        for model_type, format in itertools.product(("granitemoe", "gpt_oss"), ("mxfp4", "fp8_block")):
            with self.subTest(model_type, format=format), self.assertRaisesRegex(RuntimeError, "mismatch"):
                transformers.AutoModelForCausalLM.from_pretrained(self.saved(model_type, format)[1])

    # Not NVFP4, whose global scale transformers leaves out when it stacks any producer's experts.
    def test_a_whole_model_in_transformers_alone(self):
        for format, config in (
            ("mxfp4", transformers.CompressedTensorsConfig(dequantize=True)),
            ("fp8_block", transformers.FineGrainedFP8Config(dequantize=True)),
        ):
            with self.subTest(format):
                model, folder = self.saved("qwen3_moe", format)
                theirs = transformers.AutoModelForCausalLM.from_pretrained(
                    folder, quantization_config=config, experts_implementation="eager"
                ).to(torch.float32)
                self.assert_logits_close(tiny_models.logits(model), tiny_models.logits(theirs))
