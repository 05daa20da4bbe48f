"""from_pretrained(quantize=...) and BillfishConfig, and where a device_map puts packed layers."""

import itertools

import billfish
import plain
import torch
import transformers
from tiny_models import ModelCase, logits, with_values_of

FORMATS = ("mxfp4", "nvfp4", "fp8_block")
# Of each matrix's norm. Rounding to the format alone gives about 0.11, 0.085 and 0.026.
ERRORS = {"mxfp4": 0.125, "nvfp4": 0.09, "fp8_block": 0.03}


def through_transformers(folder, format="mxfp4", activations="auto", **keywords):
    config = billfish.BillfishConfig(format, activations=activations)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **keywords)


def experts_of(model):
    return [each for each in model.modules() if isinstance(each, billfish.Experts)]


class OnCpu(ModelCase):
    device = "cpu"

    def check(self, folder, format):
        model = billfish.from_pretrained(folder, quantize=format, device=self.device)
        self.assertEqual({each.format for each in experts_of(model)}, {format})
        original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        rounded = with_values_of(model, original)
        for name, tensor in original.state_dict().items():
            is_packed = name not in model.state_dict() and not name.endswith("bias")
            self.assertEqual(is_packed, "_proj" in name and tensor.dim() > 1 and "bias" not in name, name)
            limit = ERRORS[format if ".experts." in name else "fp8_block"] if is_packed else 2**-8
            self.assertLessEqual((rounded.state_dict()[name] - tensor).norm(), limit * tensor.norm(), name)
        self.assert_logits_close(logits(model), logits(rounded))

        model.save_pretrained(saved := self.folder())
        again = billfish.from_pretrained(saved, device=self.device)
        self.assertTrue(torch.equal(logits(again), logits(model)))
        again.save_pretrained(twice := self.folder())
        self.assert_same_bytes(self.tensors(twice), self.tensors(saved))

    def test_stacked_and_separate_experts_in_each_format(self):
        # Granite's are stacks, gpt-oss's are transposed, interleaved and biased, and Mixtral's are separate.
        for model_type, format in itertools.product(("granitemoe", "gpt_oss", "mixtral"), FORMATS):
            with self.subTest(model_type, format=format):
                self.check(self.unquantised(model_type), format)

    def test_files_in_float32_and_float16(self):
        for dtype in (torch.float32, torch.float16):
            with self.subTest(dtype):
                self.check(self.unquantised("deepseek_v3", dtype=dtype), "mxfp4")

    def test_transformers_own_from_pretrained_gives_the_same(self):
        folder = self.unquantised("granitemoe", dtype=torch.float32)
        model = billfish.from_pretrained(folder, quantize="nvfp4", activations="auto", device=self.device)
        self.assertTrue(
            torch.equal(logits(through_transformers(folder, "nvfp4", device_map=self.device)), logits(model))
        )

    def test_auto_counts_packed_bytes(self):
        folder, place = self.unquantised("granitemoe"), 0 if self.device == "cuda" else "cpu"
        room = (folder / "model.safetensors").stat().st_size // 2
        model = through_transformers(folder, device_map="auto", max_memory={place: room})
        self.assertEqual(
            {each.device.type for each in (*model.parameters(), *model.buffers())}, {self.device}
        )
        with self.assertRaisesRegex(billfish.UnsupportedError, r"leaves model\.layers\..* on the disk"):
            through_transformers(
                folder, device_map="auto", max_memory={place: room // 3}, offload_folder=self.folder()
            )


class Heads(ModelCase):
    def test_a_classifiers_head_keeps_its_values(self):
        kind, folder = transformers.AutoModelForSequenceClassification, self.folder()
        kind.from_pretrained(self.unquantised("qwen3"), num_labels=64).save_pretrained(folder)
        model = kind.from_pretrained(folder, quantization_config=billfish.BillfishConfig("fp8_block"))
        self.assertTrue(torch.equal(model.score.weight, self.tensors(folder)["score.weight"]))
        self.assertIsInstance(model.model.layers[0].mlp.up_proj, billfish.Linear)


class Refusals(ModelCase):
    def test_experts_that_billfish_cannot_run(self):
        for folder, words in (
            (self.unquantised("granitemoe", hidden_act="relu"), "activation of .*experts"),
            (self.unquantised("granitemoe", intermediate_size=48), "rows of 48.*multiple of 32"),
        ):
            with self.subTest(words), self.assertRaisesRegex(billfish.UnsupportedError, words):
                billfish.from_pretrained(folder, quantize="mxfp4", device="cpu")

    def test_a_weight_that_is_not_finite(self):
        key = "model.layers.1.block_sparse_moe.output_linear.weight"
        folder = self.unquantised("granitemoe")
        tensors = self.tensors(folder)
        tensors[key][3, 5, 7] = torch.inf
        self.rewrite(folder, tensors)
        for format in FORMATS:
            with (
                self.subTest(format),
                self.assertRaisesRegex(billfish.BadDataError, r"layers\.1\..*\.3\.down_proj"),
            ):
                billfish.from_pretrained(folder, quantize=format, device="cpu")


@plain.needs_gpu
class OnGpu(OnCpu):
    device = "cuda"

    def test_it_quantises_to_the_cpus_bytes(self):
        folder = self.unquantised("granitemoe")
        for format in FORMATS:
            models = [
                billfish.from_pretrained(folder, quantize=format, device=each) for each in ("cuda", "cpu")
            ]
            self.assert_same_bytes(*(model.state_dict() for model in models))

    def assert_is_split(self, model, folder, places):
        found = [(each.storage.device.type, each.activations) for each in experts_of(model)]
        self.assertEqual(found, [(each, {"cuda": "exact", "cpu": "int8"}[each]) for each in places])
        whole = through_transformers(folder, device_map="cuda")
        self.assert_logits_close(logits(model), logits(whole))
        self.assertEqual(
            model.generate(torch.tensor([[3]]).cuda(), min_new_tokens=3, max_new_tokens=3).shape, (1, 4)
        )
        model.save_pretrained(saved := self.folder())
        whole.save_pretrained(expected := self.folder())
        self.assert_same_bytes(self.tensors(saved), self.tensors(expected))

    def test_a_map_that_names_experts(self):
        folder = self.unquantised("granitemoe")
        places = {"": 0, "model.layers.1.block_sparse_moe.experts": "cpu"}
        model = through_transformers(folder, device_map=places)
        self.assert_is_split(model, folder, ["cuda", "cpu", "cuda"])
        self.assertEqual(model.hf_device_map, places)

    def test_auto_keeps_the_layers_that_do_not_fit_on_the_cpu(self):
        folder = self.unquantised("granitemoe")
        room = through_transformers(folder).get_memory_footprint() * 3 // 4
        model = through_transformers(folder, device_map="auto", max_memory={0: room, "cpu": "1GB"})
        self.assert_is_split(model, folder, ["cuda", "cpu", "cpu"])
