"""Compares the logits of our DeepSeek-V4 in LMDeploy with the oracle's, given the model's own choices."""

from dataclasses import replace
from unittest import mock

import torch
import v4_oracle
from billfish.engines.lmdeploy.v4 import layers
from billfish.v4 import selection

VOCABULARY = 512
_ALL = -2  # in place of a row's entries: the indexer did not run, and all were kept


def tokens_of(sequence, count):
    """Sequences 0 to 7 share no token, so a row's position and token say whose it is."""
    return (
        8 * torch.randint(1, VOCABULARY // 8, (count,), generator=torch.Generator().manual_seed(sequence))
        + sequence
    )


class Choices:
    """While open, it keeps every row's entries and experts on the device, so that a graph can do that too."""

    def __init__(self, device, longest):
        self._device, self._longest, self._tables = device, longest, {}

    def __enter__(self):
        from billfish.engines.lmdeploy.v4.model import DeepseekV4ForCausalLM as Model

        forward, attend, choose, run = (
            Model.forward,
            layers.Attention.forward,
            selection.choose_entries,
            layers.Experts.forward,
        )

        def on_forward(model, input_ids, position_ids, attn_metadata, state_ids, **rest):
            self._rows = position_ids[0] * VOCABULARY + input_ids[0]
            if attn_metadata.is_decoding:
                self._rows = self._rows.masked_fill(state_ids < 0, 0)  # no sequence starts with token 0
            self._layer = -1
            return forward(model, input_ids, position_ids, attn_metadata, state_ids, **rest)

        def on_attention(*arguments):
            self._layer += 1
            return attend(*arguments)

        def on_experts(module, rows, ids, weights):
            return run(module, rows, self._keep("experts", ids), weights)

        self._patches = [
            mock.patch.object(Model, "forward", on_forward),
            mock.patch.object(layers.Attention, "forward", on_attention),
            mock.patch.object(
                selection, "choose_entries", lambda *rest: self._keep("entries", choose(*rest))
            ),
            mock.patch.object(layers.Experts, "forward", on_experts),
        ]
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *_):
        for patch in self._patches:
            patch.stop()

    def _keep(self, kind, chosen):
        if (kind, self._layer) not in self._tables:
            shape = self._longest * VOCABULARY, chosen.shape[1]
            self._tables[kind, self._layer] = torch.full(shape, _ALL, dtype=torch.int16, device=self._device)
        self._tables[kind, self._layer][self._rows] = chosen.short()
        return chosen

    def of(self, tokens):
        """The entries and the experts of a sequence, by layer."""
        positions, found = torch.arange(len(tokens)), {"entries": {}, "experts": {}}
        for (kind, layer), table in self._tables.items():
            chosen = table[positions * VOCABULARY + tokens].cpu().long()
            if kind == "entries":
                every = torch.arange(chosen.shape[1])
                chosen = torch.where(
                    chosen == _ALL, every.where(every < (positions[:, None] + 1) // 4, -1), chosen
                )
            found[kind][layer] = chosen
        return found["entries"], found["experts"]


def assert_matches(case, folder, tokens, logits, choices, device="cpu"):
    """`logits` are those of the last rows. The measure is what bf16 activations do to the oracle."""
    exact, rounded = (
        v4_oracle.Oracle(folder, replace(v4_oracle.CACHED, activations=each), device).run(tokens, *choices)
        for each in (False, True)
    )
    errors = v4_oracle.row_errors(logits, exact.logits[-len(logits) :])
    allowed = v4_oracle.row_errors(rounded.logits, exact.logits)
    print(
        f"{len(logits)} of {len(tokens)} rows are off by {errors.mean():.4f}, and at most {errors.max():.4f}"
    )
    print(f"bf16 alone: {allowed.mean():.4f} and {allowed.max():.4f}")
    case.assertLess(errors.mean().item(), 1.25 * allowed.mean().item())
    case.assertLess(errors.max().item(), 1.5 * allowed.max().item())
    for kind, chosen in zip(("entry_scores", "expert_scores"), choices, strict=True):
        for layer, scores in getattr(exact, kind).items():
            if layer in chosen:
                # No choice can be further from the best than twice the largest error in a score.
                seen = scores.masked_fill(scores.isinf(), torch.nan)
                spread = (seen - seen.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
                noise = (getattr(rounded, kind)[layer] - scores).abs().nan_to_num(0).amax(1) / spread
                noise = noise[scores.isfinite().sum(1) > chosen[layer].shape[1]]
                gap = v4_oracle.shortfall(scores, chosen[layer]).max().item()
                case.assertLessEqual(gap, 2 * max([0, *noise.tolist()]), f"{kind} of layer {layer}")
