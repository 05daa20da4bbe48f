"""SGLang's whole engine, with its scheduler in a process of its own, and only BILLFISH_ENABLE=1.

Without a GPU it runs on its torch attention and norms, and has no kernel for any quantised layer.
"""

import os
import unittest

import contract
import tiny_models
import torch
import transformers
from contract import DEVICE

PROMPTS, NEW_TOKENS = [[3, 14, 15, 92, 65, 35, 89, 79], [27, 18, 28]], 8


class Serving(tiny_models.ModelCase):
    def test_a_block_fp8_moe_model_answers_as_in_transformers(self):
        contract.require_release("sglang")
        contract.publish_entry_points()
        self.enterContext(contract.switched_on())
        # A TCP store would listen on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{contract.scratch.name}/store"
        os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = (
            "python"  # the compiled one needs its own torch
        )
        import sglang

        # Every token takes every expert, so that bf16 has no close call of the router to tip.
        folder = self.changed("qwen3_moe", num_experts_per_tok=8)
        engine = sglang.Engine(
            model_path=str(folder), device=DEVICE, skip_tokenizer_init=True,
            attention_backend="torch_native", sampling_backend="pytorch", grammar_backend="none",
            context_length=64, max_total_tokens=256, disable_overlap_schedule=True,
        )  # fmt: skip
        self.addCleanup(engine.shutdown)
        settings = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        answers = engine.generate(
            input_ids=PROMPTS,
            sampling_params=settings,
            return_logprob=True,
            token_ids_logprob=list(range(128)),
        )
        model = (
            transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=torch.float32,
                quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
            )
            .float()
            .cpu()
        )
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            steps = answer["meta_info"]["output_token_ids_logprobs"]
            served = torch.tensor([[each[0] for each in step] for step in steps])
            expected = model(torch.tensor([prompt + answer["output_ids"][:-1]])).logits[0, -NEW_TOKENS:]
            served, expected = (each - each.mean(-1, keepdim=True) for each in (served, expected))
            self.assert_rows_close(served, expected, 0.03 if DEVICE == "cpu" else 0.15)


if __name__ == "__main__":
    unittest.main()
