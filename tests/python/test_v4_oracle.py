"""The oracle and the random checkpoint, against transformers."""

import dataclasses
import math
import tempfile
from pathlib import Path

import plain
import torch
import transformers
import v4_models
from v4_oracle import EXACT, Oracle, Rounding, row_errors, shortfall

from bench.models import random_model


class OracleTest(plain.Case):
    def test_without_rounding_it_is_transformers_in_float32(self):
        folder, tokens = v4_models.published(), v4_models.tokens(270)
        model = v4_models.dequantised(folder, torch.float32)
        with v4_models.own_choices(model) as choices:
            logits = model(tokens[None], use_cache=False).logits[0]
        trace = Oracle(folder).run(tokens, **choices)
        self.assertLess(row_errors(logits, trace.logits).max(), 1e-4)
        self.assertLess(shortfall(trace.entry_scores[1], choices["entries"][1]).max(), 1e-3)
        for layer in (1, 2):
            self.assertLess(shortfall(trace.expert_scores[layer], choices["experts"][layer]).max(), 1e-3)

    def test_each_rounding_has_an_effect_of_its_size(self):
        folder, tokens = v4_models.published(num_hidden_layers=2), v4_models.tokens(16)
        exact = Oracle(folder).run(tokens)
        roundings = [Rounding(indexer="fp8"), Rounding(indexer="mxfp4", hadamard=True)]
        others = {field.name for field in dataclasses.fields(EXACT)} - {"indexer", "hadamard"}
        for rounding in roundings + [Rounding(**{name: True}) for name in sorted(others)]:
            trace = Oracle(folder, rounding).run(tokens, exact.entries, exact.experts)
            pairs = (trace.logits, exact.logits), (trace.entry_scores[1][-1:], exact.entry_scores[1][-1:])
            error = max(row_errors(*pair).max() for pair in pairs)
            self.assertTrue(1e-5 < error < 0.5, (rounding, error))

    def test_shortfall_tells_ties_from_faults(self):
        scores = torch.tensor([[1, 1, 3, 3, -math.inf]], dtype=torch.float64).expand(6, -1)
        chosen = torch.tensor([[2, 3, 0], [1, 2, 3], [0, 1, 2], [2, 2, 3], [2, 3, 4], [2, 3, -1]])
        self.assertEqual(shortfall(scores, chosen).tolist(), [0, 0, 2, math.inf, math.inf, math.inf])

    def test_the_tokenizer_takes_any_text_and_decodes_any_id(self):
        with tempfile.TemporaryDirectory() as folder:
            random_model.write_tokenizer(Path(folder), 512)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "2 \u00d7 3?"}], return_dict=False)
        self.assertEqual(tokenizer.decode([*chat, 511]), "<bos><user>2 \u00d7 3? w511")
