"""Tiny models under the names, layouts and formats that their families are published in."""

import copy
import functools
import json
import re
from dataclasses import replace

import billfish
import every_moe
import publishers
import tiny_models
import torch
import transformers
from publishers import (
    bf16,
    fp8_block,
    fp8_rows,
    fp8_tensor,
    gptq,
    int4,
    matrix_in,
    mxfp4,
    mxfp8,
    nvfp4,
    separate,
    stacked,
    with_wider_scales,
)

ROUTED = r"\.experts\.\d+\.\w+\.weight$"
STACKS = r"\.experts\.(gate_up|down)_proj$"
SHARED = r"shared?_experts?\.\w+\.weight$"
ATTENTION = r"self_attn\.[qkvo]_proj\.weight$"

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}


def compressed(format: str, **weights: object) -> dict[str, object]:
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


INT4 = compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32)
FP8_ROWS = compressed("float-quantized", type="float", num_bits=8, strategy="channel")


def load(folder, **keywords):
    return billfish.from_pretrained(folder, device="cpu", **keywords)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


class Case(tiny_models.ModelCase):
    def publish(self, model_type, layouts, quantization, rename=str, **settings):
        model = every_moe.tiny_model(model_type, **settings)
        return publishers.publish(model, self.folder(), layouts, quantization, rename)

    def check(self, folder, reference, formats):
        """It runs packed in `formats`, gives the reference's logits, and saves its files as they were."""
        model = load(folder)
        self.assertIs(type(model), type(reference))
        packed = [each for each in model.modules() if isinstance(each, billfish.Experts | billfish.Linear)]
        self.assertEqual({each.format for each in packed}, set(formats.split()))
        self.assert_logits_close(every_moe.logits(model), every_moe.logits(reference))
        model.save_pretrained(saved := self.folder())
        self.assert_same_bytes(self.tensors(saved), self.tensors(folder))
        self.assertEqual((saved / "config.json").read_text(), (folder / "config.json").read_text())
        return model


class Families(Case):
    def test_qwen3_5(self):
        linear = r"language_model.*(_proj|in_proj_(qkv|z))\.weight$"
        nvidia = {f"{ROUTED}|lm_head": matrix_in(nvfp4), f"{SHARED}|{ATTENTION}": matrix_in(fp8_tensor)}
        for layouts, quantization, formats in (
            ({linear: matrix_in(fp8_block)}, FP8, "fp8_block"),
            ({ROUTED: matrix_in(gptq), ATTENTION: matrix_in(gptq)}, GPTQ, "int4"),
            ({linear: matrix_in(fp8_rows)}, FP8_ROWS, "fp8_row"),
            (nvidia, MIXED, "nvfp4 fp8_block"),
        ):
            with self.subTest(formats):
                self.check(*self.publish("qwen3_5_moe", layouts, quantization), formats)

    def test_kimi_k2_5_has_its_quantisation_in_the_text_config(self):
        def moonshots(key):
            return key.replace("language_model.model.blocks.", "language_model.model.layers.")

        folder, reference = self.publish("kimi_k25", {ROUTED: matrix_in(int4)}, None, moonshots)
        self.assertIn(
            "language_model.model.layers.1.mlp.experts.0.up_proj.weight_packed", self.tensors(folder)
        )
        edit_config(
            folder,
            lambda config: config["text_config"].update(quantization_config=INT4, model_type="kimi_k2"),
        )
        model = self.check(folder, reference, "int4")
        theirs = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, quantization_config=billfish.BillfishConfig()
        )
        self.assertTrue(torch.equal(every_moe.logits(theirs), every_moe.logits(model)))

    def test_kimi_k2_is_known_by_its_architecture(self):
        folder, reference = self.publish("deepseek_v3", {ROUTED: matrix_in(fp8_block)}, FP8)
        edit_config(folder, lambda config: config.update(model_type="kimi_k2"))
        self.check(folder, reference, "fp8_block")

    def test_minimax_m2(self):
        layouts = {f"{ROUTED}|{ATTENTION}": matrix_in(fp8_block)}
        self.check(*self.publish("minimax_m2", layouts, FP8), "fp8_block")

    def test_minimax_m3_joins_the_gate_and_up_of_its_shared_expert(self):
        rest = {f"language_model.*({SHARED}|{ATTENTION})": matrix_in(mxfp8)}
        for layouts, quantization, formats in (
            ({ROUTED: matrix_in(mxfp8), **rest}, MXFP8, "mxfp8"),
            ({ROUTED: matrix_in(nvfp4), **rest}, MIXED, "nvfp4 mxfp8"),
            ({f"{ROUTED}|{SHARED}": matrix_in(nvfp4)}, MODELOPT, "nvfp4"),
        ):
            with self.subTest(formats):
                self.check(*self.publish("minimax_m3_vl", layouts, quantization), formats)

    def test_nemotron_with_a_latent_width(self):
        layouts = {
            ROUTED: matrix_in(nvfp4),
            rf"{SHARED}|(latent|mixer\.(in|out))_proj": matrix_in(fp8_tensor),
        }
        self.check(*self.publish("nemotron_h", layouts, MIXED, moe_latent_size=96), "nvfp4 fp8_block")

    def test_gemma_4(self):
        # The up half of a stack starts inside a block of 128 rows, as it does at the published width.
        width = {"text_config": {"moe_intermediate_size": 192}}
        for layout, quantization, formats in (
            (separate(nvfp4), MODELOPT, "nvfp4"),
            (stacked(fp8_block, endings={"weight_scale_inv": "_scale_inv"}), FP8, "fp8_block"),
        ):
            with self.subTest(formats):
                self.check(*self.publish("gemma4", {STACKS: layout}, quantization, **width), formats)

    def test_llama_4(self):
        every_layer = {"text_config": {"moe_layers": [0, 1], "num_experts_per_tok": 2}}
        maverick = {
            rf"\.0\.feed_forward{STACKS}": separate(bf16, inputs_first=True),
            STACKS: separate(fp8_rows, inputs_first=True),
        }
        for layouts, quantization, formats in (
            (maverick, FP8_ROWS, "bf16 fp8_row"),
            ({STACKS: stacked(nvfp4, inputs_first=True, as_one=True)}, MODELOPT, "nvfp4"),
            ({STACKS: stacked(fp8_tensor, inputs_first=True, as_one=True)}, MIXED, "fp8_block"),
        ):
            with self.subTest(formats):
                self.check(*self.publish("llama4", layouts, quantization, **every_layer), formats)

    def test_glm_4_7_flash(self):
        self.check(
            *self.publish("glm4_moe_lite", {r"mlp\..*_proj\.weight": matrix_in(nvfp4)}, MODELOPT), "nvfp4"
        )

    def test_mixtral(self):
        layouts = {f"{ROUTED}|{ATTENTION}": matrix_in(gptq)}
        self.check(*self.publish("mixtral", layouts, GPTQ, intermediate_size=128), "int4")

    def test_step_has_three_stacks(self):
        for format, quantization, formats in ((fp8_block, FP8, "fp8_block"), (nvfp4, MODELOPT, "nvfp4")):
            with self.subTest(formats):
                layouts = {r"\.moe\.\w+_proj\.weight": stacked(format)}
                self.check(*self.publish("step3p7", layouts, quantization), formats)

    def test_inkling_interleaves_gate_and_up(self):
        def by_amax(key, stack):
            files, dense = stacked(nvfp4, endings={"weight_scale": "_scale"})(key, stack)
            del files[f"{key}_input_scale"]
            amax, denominator = 4 * files.pop(f"{key}_weight_scale_2"), torch.full((len(stack),), 4.0)
            return files | {f"{key}_amax": amax, f"{key}_outer_scale_denominator": denominator}, dense

        in_mxfp8 = stacked(mxfp8, endings={"weight_scale_inv": "_scale"})
        for model_type, layout, formats in (
            ("inkling2", in_mxfp8, "mxfp8"),
            ("inkling2_loop", by_amax, "nvfp4"),
        ):
            with self.subTest(model_type):
                self.check(*self.publish(model_type, {r"\.experts\.w(13|2)_weight": layout}, None), formats)

    def test_gpt_oss_from_modelopt_and_from_quark(self):
        layouts = {STACKS: stacked(nvfp4, inputs_first=True, as_one=True)}
        self.check(*self.publish("gpt_oss", layouts, MODELOPT), "nvfp4")

        def biases(key, stack):
            prefix, _, name = key.removesuffix("_bias").rpartition(".")
            return {f"{prefix}.{number}.{name}.bias": each for number, each in enumerate(stack)}, stack

        layouts = {STACKS: separate(mxfp4, inputs_first=True, roles=["gate_up_proj"]), "_proj_bias": biases}
        self.check(*self.publish("gpt_oss", layouts, {"quant_method": "quark"}), "mxfp4")

    def test_diffusion_gemmas_encoder_and_decoder_share_their_weights(self):
        layouts = {STACKS: separate(nvfp4), r"\.layers\.\d\.mlp\.\w+\.weight": matrix_in(fp8_tensor)}
        model = self.check(*self.publish("diffusion_gemma", layouts, MIXED), "nvfp4 fp8_block")
        self.assertIs(
            model.model.encoder.language_model.layers[0].experts, model.model.decoder.layers[0].experts
        )


class Layouts(Case):
    def test_stacks_of_each_format_in_either_direction(self):
        for format, name in (
            (bf16, "bf16"),
            (int4, "int4"),
            (with_wider_scales(int4), "int4"),
            (fp8_rows, "fp8_row"),
            (fp8_tensor, "fp8_block"),
            (with_wider_scales(mxfp8), "mxfp8"),
            (with_wider_scales(mxfp4), "mxfp4"),
            (with_wider_scales(nvfp4), "nvfp4"),
        ):
            # The first stack is square. transformers itself reads only the usual direction of plain ones.
            for turn in (True,) if format is bf16 else (False, True):
                with self.subTest(name, turn=turn):
                    layout = stacked(format, turn=turn, endings={"weight_packed": "_packed"})
                    self.check(*self.publish("qwen3_vl_moe", {STACKS: layout}, None), name)

    def test_a_stack_whose_gate_and_up_have_a_scale_each(self):
        def by_halves(format, ending):
            def layout(key, stack):
                files, dense = stacked(format)(key, stack.view(2 * len(stack), -1, stack.shape[-1]))
                files = {name: each.unflatten(0, (-1, 2)) for name, each in files.items()}
                joined = {name: each.flatten(1, 2) for name, each in files.items() if each.dim() == 4}
                self.assertEqual(files[f"{key}_{ending}"].shape, (len(stack), 2))
                return files | joined, dense.view(stack.shape)

            return {"gate_up_proj": layout, STACKS: stacked(format)}

        self.check(*self.publish("qwen3_vl_moe", by_halves(nvfp4, "weight_scale_2"), MODELOPT), "nvfp4")
        self.check(*self.publish("qwen3_vl_moe", by_halves(fp8_tensor, "weight_scale"), MIXED), "fp8_block")

    def test_stacks_that_are_named_as_linear_layers(self):
        def layout(key, stack):
            return stacked(gptq)(f"{key}.weight", stack)

        self.check(*self.publish("qwen3_vl_moe", {STACKS: layout}, GPTQ), "int4")

    def test_wider_scales_of_separate_matrices(self):
        for format, name, quantization in (
            (mxfp8, "mxfp8", MXFP8),
            (nvfp4, "nvfp4", MODELOPT),
            (int4, "int4", INT4),
        ):
            with self.subTest(name):
                self.check(
                    *self.publish("qwen3_moe", {ROUTED: matrix_in(with_wider_scales(format))}, quantization),
                    name,
                )

    def test_plain_experts_in_float32_run_if_bf16_holds_them(self):
        def times(factor):
            return lambda matrix: ({"weight": factor * matrix.float()}, matrix)

        for layout in (separate, functools.partial(stacked, turn=True)):
            self.check(*self.publish("gemma4_text", {STACKS: layout(times(1))}, None), "bf16")
            with self.assertRaisesRegex(billfish.UnsupportedError, r"experts\..*gate_"):
                load(self.publish("gemma4_text", {STACKS: layout(times(1.001))}, None)[0])

    def test_down_projections_in_another_format(self):
        for down in (fp8_rows, bf16):
            layouts = {r"experts\.\d\.down_proj": matrix_in(down), ROUTED: matrix_in(int4)}
            self.check(*self.publish("qwen3_moe", layouts, INT4), "int4")

    def test_a_fused_matrix_that_transformers_splits(self):
        for format, name in ((fp8_tensor, "fp8_block"), (fp8_block, "fp8_block"), (int4, "int4")):
            with self.subTest(format.__name__):
                layouts = {"query_key_value": matrix_in(format)}
                self.check(*self.publish("sarvam_moe", layouts, None, num_key_value_heads=1), name)

    def test_a_matrix_whose_rows_transformers_reorders(self):
        folder, reference = self.publish("kimi_k25", {r"wqkv\.weight": matrix_in(fp8_rows)}, FP8_ROWS)
        model = self.check(folder, reference, "fp8_row")
        decoded = tiny_models.with_values_of(model, reference)
        torch.testing.assert_close(decoded.state_dict(), reference.state_dict(), rtol=1e-6, atol=0)

    def test_a_grouped_layer_with_one_scale(self):
        self.check(*self.publish("deepseek_v4", {r"wo_a\.weight": matrix_in(fp8_tensor)}, None), "fp8_block")

    def test_unquantised_experts_that_transformers_deals_out_to_two_modules(self):
        self.check(*self.publish("ernie4_5_vl_moe", {}, None), "")

    def test_the_rows_that_pad_a_head_are_kept(self):
        def padded(key, head):
            return {key: torch.cat([head[:100], torch.ones_like(head[100:])])}, head

        settings = {"text_config": {"unpadded_vocab_size": 100}}
        self.check(*self.publish("inkling2", {r"unembed|lm_head": padded}, None, **settings), "")

    def test_a_copy_of_the_text_part_with_the_whole_models_config(self):
        folder, reference = self.publish("qwen3_5_moe", {ROUTED: matrix_in(fp8_block)}, FP8)
        tensors = self.tensors(folder)
        self.rewrite(folder, {key: each for key, each in tensors.items() if "visual.blocks.1." not in key})
        with self.assertRaisesRegex(billfish.BadDataError, r"visual\.blocks\.1\..*random"):
            load(folder)
        self.rewrite(folder, {key: each for key, each in tensors.items() if "visual." not in key})
        self.assert_logits_close(every_moe.logits(load(folder)), every_moe.logits(reference))


class Refusals(Case):
    def test_zero_points_reordered_groups_and_awq(self):
        def changed(format, **tensors):
            return matrix_in(lambda matrix: (format(matrix)[0] | tensors, matrix))

        def awq(matrix):
            tensors = gptq(matrix)[0]
            words = torch.zeros(matrix.shape[1], len(matrix) // 8, dtype=torch.int32) + 0x12345678
            return {"qweight": words, "qzeros": tensors["qzeros"], "scales": tensors["scales"]}, matrix

        up, alternating = r"1\.mlp\.experts\.2\.up_proj", torch.arange(128, dtype=torch.int32) % 2
        for layout, format, quantization, words in (
            (changed(int4, weight_zero_point=torch.ones(8, 4).int()), int4, INT4, "zero.point"),
            (changed(int4, weight_g_idx=alternating), int4, INT4, "g_idx"),
            (changed(gptq, qzeros=torch.ones(2, 8).int()), gptq, GPTQ, "zero"),
            (changed(gptq, g_idx=alternating), gptq, GPTQ, "g_idx"),
            (matrix_in(awq), awq, {"quant_method": "awq", "version": "gemm", "bits": 4}, "(?i)awq"),
            (matrix_in(fp8_rows), int4, INT4, r"2\.up_proj\.weight is fp8_row.*only the down"),
        ):
            folder, _ = self.publish("qwen3_moe", {up: layout, ROUTED: matrix_in(format)}, quantization)
            with self.subTest(words), self.assertRaisesRegex(billfish.UnsupportedError, words):
                load(folder)

    def test_stacks_with_too_much_or_too_little(self):
        folder, _ = self.publish("step3p7", {r"\.moe\.\w+_proj\.weight": stacked(nvfp4)}, MODELOPT)
        tensors, up = self.tensors(folder), "model.layers.1.moe.up_proj."
        scales = tensors[f"{up}weight_scale"]
        for key, tensor, words in (
            ("weight_zero_point", torch.ones(4), r"up_proj\.weight_zero_point, which means zero points"),
            ("pre_quant_scale", torch.ones(4), r"up_proj\.pre_quant_scale, whose"),
            ("weight_scale_2", None, "weight_scale_2 is missing"),
            ("weight_scale", None, r"up_proj\.weight_scale is missing"),
            ("weight_scale", scales[:, 1:], r"weight_scale has shape \[4, 63, 8\]"),
            (
                "weight_scale",
                scales.float() * torch.tensor([1, 1, 1.01, 1]).view(4, 1, 1),
                "weight_scale.*cannot hold",
            ),
            ("weight", tensors[f"{up}weight"][1:], r"up_proj\.weight has shape \[3, 64, 64\]"),
            ("weight", None, r"gate_proj\.weight has shape"),
        ):
            now = tensors | {up + key: tensor}
            self.rewrite(folder, {name: each.contiguous() for name, each in now.items() if each is not None})
            with self.subTest(words), self.assertRaisesRegex(billfish.BillfishError, words):
                load(folder)


class Changes(Case):
    def test_updates_of_a_stack_are_saved_if_its_scales_can_hold_them(self):
        layouts = {STACKS: stacked(nvfp4, inputs_first=True, as_one=True)}
        model = load(self.publish("llama4_text", layouts, MODELOPT)[0])
        experts = next(each for each in model.modules() if isinstance(each, billfish.Experts))
        gate, up, down = experts.export(0)
        experts.update([billfish.Expert(up, gate, down)], 2)
        model.save_pretrained(saved := self.folder())
        self.assertTrue(torch.equal(every_moe.logits(load(saved)), every_moe.logits(model)))
        experts.update([billfish.Expert(gate, replace(up, global_scale=2 * up.global_scale), down)], 2)
        with self.assertRaisesRegex(billfish.UnsupportedError, "gate_up_proj cannot be saved.*global_scale"):
            model.save_pretrained(saved)

    def test_a_stacks_scales_are_widened_for_an_expert_that_needs_it(self):
        def with_bytes(matrix):
            weight = billfish.quantize(matrix, "fp8_block", power_of_two_scales=True)
            return {"weight": weight.values, "scale_inv": weight.scales.view(torch.uint8)}, matrix

        folder, _ = self.publish(
            "qwen3_vl_moe", {STACKS: stacked(with_bytes)}, FP8, text_config={"moe_intermediate_size": 128}
        )
        model = load(folder, power_of_two_scales=False)
        experts = next(each for each in model.modules() if isinstance(each, billfish.Experts))
        experts.update(
            [
                billfish.Expert(
                    *(replace(each, scales=0.7 * each.scales.float()) for each in experts.export(0))
                )
            ]
        )
        model.save_pretrained(saved := self.folder())
        self.assertTrue(torch.equal(every_moe.logits(load(saved)), every_moe.logits(model)))

    def test_copies_and_state_dicts_of_each_kind_of_module(self):
        for model_type in ("ergo", "llama4_text", "jetmoe", "minimax_m3_vl", "diffusion_gemma"):
            with self.subTest(model_type):
                every_moe.tiny_model(model_type).save_pretrained(folder := self.folder())
                model = load(folder, quantize="nvfp4")
                torch.save(copy.deepcopy(model), folder / "whole.pt")
                twin = torch.load(folder / "whole.pt", weights_only=False)
                twin.save_pretrained(saved := self.folder(), state_dict=model.state_dict())
                for each in (twin, load(saved)):
                    self.assertTrue(torch.equal(every_moe.logits(each), every_moe.logits(model)))
                self.assertFalse(
                    [key for key in self.tensors(saved) if re.search(r"\.(values|scales)$", key)]
                )
