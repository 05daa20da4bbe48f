"""Compares the logits of our DeepSeek-V4 in LMDeploy with the oracle's, given the model's choices and keys.

Unlike v4_models.Choices, this records on the device, so it also sees the replays of a graph.
"""

import contextlib
import functools

import torch
from billfish import ops, v4
from billfish._patching import around
from billfish.engines.lmdeploy.v4.model import DeepseekV4ForCausalLM
from billfish.v4 import selection
from v4_models import decoded
from v4_oracle import Oracle, Rounding, row_errors, shortfall

SEQUENCES = 8
_ALL = -2  # in place of a row's entries: the indexer did not run, and all were kept


def tokens_of(sequence, count):
    """Sequences share no token, so a row's token says whose it is."""
    draws = torch.randint(1, 512 // SEQUENCES, (count,), generator=torch.Generator().manual_seed(sequence))
    return SEQUENCES * draws + sequence


def _entries_in(pages, places):
    """The 584 bytes of one entry of each page."""
    columns = torch.arange(584, device=pages.device)
    scales = 576 * (pages.shape[1] - 1) + 8 * places[:, None]
    return pages.flatten(1).gather(1, columns + torch.where(columns < 576, 576 * places[:, None], scales))


class Choices(contextlib.ExitStack):
    def __init__(self, device, longest):
        super().__init__()
        self._device, self._padding, self._tables, self._ratios = device, longest * SEQUENCES, {}, {}
        for owner, name, wrapper in (
            (DeepseekV4ForCausalLM, "forward", self._forward),
            (v4, "attend", self._attend),
            (selection, "choose_entries", self._choose_entries),
            (ops, "route", self._route),
        ):
            self.callback(setattr, owner, name, getattr(owner, name))
            around(owner, name)(wrapper)

    def _forward(self, forward, model, **inputs):
        self._rows = inputs["position_ids"][0] * SEQUENCES + inputs["input_ids"][0] % SEQUENCES
        if inputs["attn_metadata"].is_decoding:
            self._rows = self._rows.masked_fill(inputs["state_ids"] < 0, self._padding)
        self._layer, self._ratios = -1, model.architecture.ratios
        return forward(model, **inputs)

    def _attend(self, attend, step, weights, caches, projected, project_queries):
        self._layer += 1
        output = attend(step, weights, caches, projected, project_queries)
        ratio, positions = self._ratios[self._layer], step.positions.long()
        rows = torch.arange(len(positions), dtype=torch.int32, device=self._device)
        # The window keeps only the last keys, so they are all stored a second time.
        pages = rows.new_zeros(len(rows), 2, 584, dtype=torch.uint8)
        ops.store_keys(
            projected.key, weights.key_norm, step.rotations[ratio], pages, 2 * rows, eps=step.architecture.eps
        )
        self._keep("keys", _entries_in(pages, 0 * positions))
        if ratio:
            blocks = step.table[rows if step.sequences is None else step.sequences, positions // v4.BLOCK]
            self._keep("compressed", _entries_in(caches.entries[blocks], positions % v4.BLOCK // ratio))
        return output

    def _choose_entries(self, choose_entries, *arguments):
        return self._keep("entries", choose_entries(*arguments))

    def _route(self, route, *arguments):
        ids, weights = route(*arguments)
        return self._keep("experts", ids), weights

    def _keep(self, kind, rows):
        if (kind, self._layer) not in self._tables:
            shape = self._padding + 1, rows.shape[1]
            self._tables[kind, self._layer] = torch.full(shape, _ALL, dtype=torch.int16, device=self._device)
        self._tables[kind, self._layer][self._rows] = rows.short()
        return rows

    def of(self, tokens):
        """The keywords for Oracle.run."""
        positions, found = torch.arange(len(tokens)), {"entries": {}, "experts": {}, "keys": {}}
        kept = {
            key: table[positions * SEQUENCES + tokens % SEQUENCES].cpu()
            for key, table in self._tables.items()
        }
        for layer, ratio in enumerate(self._ratios):
            found["experts"][layer] = kept["experts", layer].long()
            completed = [kept["compressed", layer][ratio - 1 :: ratio]] if ratio else []
            found["keys"][layer] = decoded(torch.cat([kept["keys", layer], *completed]).byte()[:, None])
            if (chosen := kept.get(("entries", layer))) is not None:
                every = torch.arange(chosen.shape[1])
                complete = every.where(every < (positions[:, None] + 1) // 4, -1)
                found["entries"][layer] = torch.where(chosen == _ALL, complete, chosen)
        return found


@functools.cache
def _errors_in_bfloat16(folder, device):
    """What rounding each step's result does to the oracle's logits, and at worst to each kind of score."""
    tokens = tokens_of(0, 150)
    exact = Oracle(folder, Rounding(indexer="fp8"), device).run(tokens)
    rounding = Rounding(activations=True, indexer="fp8")
    rounded = Oracle(folder, rounding, device).run(tokens, exact.entries, exact.experts, exact.keys)

    def worst(scores, others):
        """In standard deviations of a row's scores. Early rows have too few entries to have one."""
        seen = scores.masked_fill(scores.isinf(), torch.nan)
        spread = (seen - seen.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
        return ((others - scores).abs().nan_to_num(0).amax(1) / spread)[64:].max().item()

    return row_errors(rounded.logits, exact.logits), {
        "entries": max(map(worst, exact.entry_scores.values(), rounded.entry_scores.values())),
        "experts": max(map(worst, exact.expert_scores.values(), rounded.expert_scores.values())),
    }


def assert_matches(case, folder, tokens, logits, choices, device="cpu"):
    """The logits of the last rows, and all the keys and choices."""
    trace = Oracle(folder, Rounding(indexer="fp8"), device).run(tokens, **choices)
    errors = row_errors(logits, trace.logits[-len(logits) :])
    bound, score_errors = _errors_in_bfloat16(folder, device)
    print(f"{len(logits)} of {len(tokens)} rows are off by {errors.mean():.4f}, at most {errors.max():.4f}")
    print(f"bf16 alone: {bound.mean():.4f} and {bound.max():.4f}")
    case.assertLess(errors.mean().item(), 1.25 * bound.mean().item())
    case.assertLess(errors.max().item(), 1.5 * bound.max().item())
    for layer, keys in trace.keys.items():
        # e4m3 moves a value by at most 1/16, and a row by about 2.7%.
        case.assertLess(row_errors(choices["keys"][layer], keys).max().item(), 1 / 24, layer)
    for kind, scores in (("entries", trace.entry_scores), ("experts", trace.expert_scores)):
        for layer in scores.keys() & choices[kind].keys():
            # Two scores change places if each errs by half their gap. A random choice is short by 2 or more.
            gap = shortfall(scores[layer], choices[kind][layer]).max().item()
            print(f"layer {layer}'s {kind} fall short by {gap:.3f}, of at most {2 * score_errors[kind]:.3f}")
            case.assertLess(gap, 2 * score_errors[kind], (kind, layer))
