"""A tiny model of each MoE class in transformers is quantised, run, saved and loaded again.

The table in docs/moe-models.md is its result. It checks that, or with WRITE_TABLE=1 writes it.
"""

import os
import re
import zlib
from pathlib import Path

import billfish
import every_moe
import tiny_models
import torch

PAGE = Path(__file__).parents[2] / "docs" / "moe-models.md"
HEADING = "| `model_type` | Class | Its experts run as |\n|---|---|---|\n"
FORMATS = ("mxfp4", "nvfp4", "fp8_block")
ROUNDING = 0.13  # of a matrix's norm, in the coarsest of those
TOLERANCE = 0.03  # of the median token's logits
# Why a model's experts are not packed. Its linear layers still are.
NOT_PACKED = {"doge": "Not packed: an expert is one neuron, with no matrix. Its linear layers are packed."}


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def packed_experts(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, billfish.Experts)
        or (isinstance(module, billfish.Linear) and re.search(r"\.experts\.|put_linear\.", name))
    }


def described(module: torch.nn.Module) -> str:
    if isinstance(module, billfish.Linear):
        return "Linear layers"
    spec = module._asked
    options = {
        "clamped": spec.limit and spec.gating != "situ",
        "with biases": spec.down_bias,
        "weights on the input": spec.weights_on_input,
        "then transformers' norm": hasattr(module, "post_expert_norm"),
    }
    return ", ".join([f"`{spec.gating}`", *(words for words, applies in options.items() if applies)])


class EveryMoe(tiny_models.ModelCase):
    def check(self, model_type: str, original: torch.nn.Module) -> str:
        """Gives what the table says of its experts."""
        original.save_pretrained(folder := self.folder())
        format = FORMATS[zlib.crc32(model_type.encode()) % len(FORMATS)]
        try:
            model = billfish.from_pretrained(folder, quantize=format, device="cpu")
        except billfish.UnsupportedError as error:
            return f"Refused: {error}"
        self.assertIs(type(model), type(original))
        experts = packed_experts(model)
        self.assertEqual(
            {each.format for each in experts.values()}, set() if model_type in NOT_PACKED else {format}
        )
        stacks = [name for name, each in model.named_parameters() if each.dim() == 3 and ".experts." in name]
        self.assertEqual(stacks, [], "some experts are not packed")

        rounded = tiny_models.with_values_of(model, original)
        for (name, now), before in zip(rounded.named_parameters(), original.parameters(), strict=True):
            self.assertLessEqual((now - before).norm(), ROUNDING * before.norm(), name)
        logits, expected = every_moe.logits(model), every_moe.logits(rounded)
        self.assertLess(error_of(logits, expected), TOLERANCE)
        if experts:
            for name, parameter in rounded.named_parameters():
                parameter *= 0.5 if re.search(r"\.experts\.|put_linear\.", name) else 1
            self.assertGreater(
                error_of(every_moe.logits(rounded), expected), 2 * TOLERANCE, "its experts hardly matter"
            )

        model.save_pretrained(saved := self.folder())
        again = billfish.from_pretrained(saved, device="cpu")
        self.assertTrue(torch.equal(every_moe.logits(again), logits))
        before, after = self.tensors(folder), self.tensors(saved)
        for key, tensor in before.items():
            now = after.get(key, after.get(f"{key}_packed"))
            self.assertIsNotNone(now, key)
            if now.element_size() > 1 and now.numel() > 0:  # neither quantised, nor a stack that now is
                self.assert_same_bytes({key: now}, {key: tensor})
        return NOT_PACKED.get(model_type) or "; ".join(sorted({*map(described, experts.values())}))

    def test_logits_and_the_table(self) -> None:
        rows, built = [], set()
        for model_type, name in sorted(every_moe.model_classes().items()):
            with self.subTest(model_type):
                original = every_moe.tiny_model(model_type)
                built |= {type(module).__name__ for module in original.modules()}
                rows.append(f"| `{model_type}` | `{name}` | {self.check(model_type, original)} |\n")
        wanted = {name for names in every_moe.expert_classes().values() for name in names}
        self.assertEqual(wanted - built, set(), "no model above has these classes")
        self.assertEqual(len(rows), len(every_moe.model_classes()))
        page = PAGE.read_text().partition(HEADING)[0] + HEADING + "".join(rows)
        if os.environ.get("WRITE_TABLE"):
            PAGE.write_text(page)
        self.assertEqual(PAGE.read_text(), page)
