"""DeepSeek-V4 in float64, with no cache, straight from the publisher's files.

It shares no code with the library or an engine. A near tie in a top-k falls either way, and changes all that
follows. So give `Oracle.run` the engine's choices, and judge those apart with `shortfall`. A value near the
middle of two FP8 codes also falls either way, which costs the logits 3%. So it can take an engine's keys too.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_ROTARY = 64
_QUERIES_AT_ONCE = 128


@dataclass(frozen=True)
class Rounding:
    """Where an implementation rounds. No two engines agree."""

    activations: bool = False  # each step's result, to bf16
    linear_inputs: bool = False  # those of quantised layers other than wo_a, to FP8
    wo_a_input: bool = False  # to FP8
    keys: bool = False  # the plain values of keys and entries, to FP8
    compressor_inputs: bool = False  # u and g, to bf16
    rotations: bool = False  # cosines and sines, to bf16
    hadamard: bool = False  # rotates the indexer's queries and keys before they are rounded
    indexer: str | None = None  # its queries and keys, to "fp8" or "mxfp4"


EXACT = Rounding()
# What Billfish's caches hold, with no other rounding: the measure of an engine's own arithmetic.
CACHED = Rounding(keys=True, indexer="fp8")
# DeepSeek's own inference code.
REFERENCE = Rounding(activations=True, linear_inputs=True, keys=True, hadamard=True, indexer="mxfp4")


@dataclass
class Trace:
    """The dicts are by layer, and their tensors have a row for each token."""

    logits: torch.Tensor | None = None
    streams: dict = field(default_factory=dict)  # [tokens, 4, hidden], after the layer
    attention_inputs: dict = field(default_factory=dict)
    attention_outputs: dict = field(default_factory=dict)
    entries: dict = field(default_factory=dict)  # the chosen ones, and then -1
    entry_scores: dict = field(default_factory=dict)  # -inf for an entry that is not complete yet
    keys: dict = field(default_factory=dict)  # the oracle's own, and after them a row for each entry
    given_keys: dict = field(default_factory=dict)
    experts: dict = field(default_factory=dict)
    expert_scores: dict = field(default_factory=dict)  # with the bias; a hashed layer has none


def row_errors(actual, expected):
    """Each token's error, as a share of its norm."""
    difference = actual.to(expected.device).double() - expected
    return difference.flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def shortfall(scores, chosen):
    """By how much each row's best rejected score beats its worst chosen one, in standard deviations.

    It is 0 for a true top-k, and infinite for a row that has a wrong count, a repeat or a future entry.
    """
    chosen, valid = chosen.to(scores.device), scores.isfinite()
    if scores.shape[1] == 0:
        return torch.where((chosen < 0).all(1), 0.0, math.inf)
    taken, count = _as_mask(chosen, scores.shape[1]), valid.sum(1)
    wanted = count.clamp(max=chosen.shape[1])
    legal = ((taken & valid).sum(1) == wanted) & ((chosen >= 0).sum(1) == wanted)
    gap = scores.masked_fill(taken, -math.inf).amax(1) - scores.masked_fill(~taken, math.inf).amin(1)
    seen = scores.masked_fill(~valid, math.nan)
    spread = (seen - seen.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
    return torch.where(legal, torch.where(gap > 0, gap / spread, 0), math.inf)


def _as_mask(chosen, columns):
    mask = torch.zeros(len(chosen), columns + 1, dtype=torch.bool, device=chosen.device)
    inside = (chosen >= 0) & (chosen < columns)
    return mask.scatter_(1, torch.where(inside, chosen, columns).long(), True)[:, :columns]


def _bf16(x):
    return x.bfloat16().double()


def _in_blocks(x, block, largest, least_amax, rounded):
    blocks = x.unflatten(-1, (-1, block))
    scales = (blocks.abs().amax(-1, keepdim=True).clamp(min=least_amax) / largest).log2().ceil().exp2()
    return (rounded(blocks / scales) * scales).flatten(-2)


def _fp8(x, block):
    return _in_blocks(x, block, 448, 1e-4, lambda each: each.to(torch.float8_e4m3fn).double())


def _mxfp4(x):
    def nearest(each):
        step = torch.where(each.abs() < 2, 0.5, torch.where(each.abs() < 4, 1.0, 2.0))
        return (each / step).round() * step

    return _in_blocks(x, 32, 6, 6 * 2.0**-126, nearest)


def _hadamard(x):
    matrix = x.new_ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return x @ matrix / math.sqrt(len(matrix))


class Oracle:
    def __init__(self, folder, rounding=EXACT, device="cpu"):
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.rounding, self.device = rounding, device
        files = Path(folder).glob("*.safetensors")
        self._tensors = {name: each for file in files for name, each in load_file(file).items()}

    def run(self, tokens, entries=None, experts=None, keys=None):
        """One sequence from its start. The dicts replace the choices, or keys, of the layers in them."""
        tokens, trace = torch.as_tensor(tokens).to(self.device), Trace(given_keys=keys or {})
        trace.entries, trace.experts = (
            {layer: each.to(self.device).long() for layer, each in (given or {}).items()}
            for given in (entries, experts)
        )
        embedded = self._tensors["embed.weight"][tokens.cpu()].to(self.device).double()
        streams = embedded[:, None].expand(-1, self.config["hc_mult"], -1)
        for layer in range(self.config["num_hidden_layers"]):
            x, post, combination = self._mixed(streams, f"layers.{layer}.hc_attn")
            x = self._norm(x, f"layers.{layer}.attn_norm")
            streams = self._merged(streams, self.attention(layer, x, trace), post, combination)
            x, post, combination = self._mixed(streams, f"layers.{layer}.hc_ffn")
            x = self._norm(x, f"layers.{layer}.ffn_norm")
            streams = self._merged(streams, self.moe(layer, x, tokens, trace), post, combination)
            trace.streams[layer] = streams
        trace.logits = self._norm(self._mixed(streams, "hc_head")[0], "norm") @ self.tensor("head.weight").T
        return trace

    def tensor(self, name):
        """Decoded, if it has scales."""
        values = self._tensors[name].to(self.device)
        scales = self._tensors.get(name.removesuffix("weight") + "scale")
        if scales is None:
            return values.double()
        scales = scales.double().to(self.device)
        if values.dtype == torch.float8_e4m3fn:
            scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
            return values.double() * scales[: values.shape[0], : values.shape[1]]
        codes = values.view(torch.uint8).long()
        nibbles = torch.stack([codes % 16, codes // 16], dim=-1).flatten(1)
        return torch.cat([_E2M1, -_E2M1]).to(self.device)[nibbles] * scales.repeat_interleave(32, 1)

    def attention(self, layer, x, trace):
        """From the normed input of a whole sequence."""
        name, ratio, width = (
            f"layers.{layer}.attn",
            self.config["compress_ratios"][layer],
            self.config["head_dim"],
        )
        positions = torch.arange(len(x), device=self.device)
        latent = self._norm(self._linear(x, f"{name}.wq_a"), f"{name}.q_norm")
        queries = self._step(self._rms(self._linear(latent, f"{name}.wq_b").unflatten(1, (-1, width))))
        queries = self._rotated(queries, positions, ratio)
        keys = self._norm(self._linear(x, f"{name}.wkv"), f"{name}.kv_norm")
        keys = self._as_cached(self._rotated(keys, positions, ratio))

        entries, visible = keys[:0], torch.zeros(len(x), 0, dtype=torch.bool, device=self.device)
        if ratio:
            entries = self._as_cached(self._compressed(x, f"{name}.compressor", ratio))
            visible = torch.arange(len(entries), device=self.device) < (positions[:, None] + 1) // ratio
        if ratio == 4:
            scores = self._index_scores(x, latent, f"{name}.indexer").masked_fill(~visible, -math.inf)
            best = scores.topk(min(self.config["index_topk"], len(entries)))
            chosen = trace.entries.setdefault(layer, best.indices.masked_fill(best.values == -math.inf, -1))
            trace.entry_scores[layer], visible = scores, visible & _as_mask(chosen, len(entries))

        trace.keys[layer] = torch.cat([keys, entries])
        if layer in trace.given_keys:
            keys, entries = trace.given_keys[layer].to(x).split([len(keys), len(entries)])
        heads = self._attended(queries, keys, entries, visible, self.tensor(f"{name}.attn_sink"))
        groups = self._rotated(heads, -positions, ratio).reshape(len(x), self.config["o_groups"], -1)
        groups = _fp8(groups, 128) if self.rounding.wo_a_input else groups
        wo_a = self.tensor(f"{name}.wo_a.weight").unflatten(0, (self.config["o_groups"], -1))
        output = self._linear(
            self._step(torch.einsum("tgk,gnk->tgn", groups, wo_a)).flatten(1), f"{name}.wo_b"
        )
        trace.attention_inputs[layer], trace.attention_outputs[layer] = x, output
        return output

    def moe(self, layer, x, tokens, trace):
        name = f"layers.{layer}.ffn"
        scores = torch.nn.functional.softplus(x @ self.tensor(f"{name}.gate.weight").T).sqrt()
        if layer < self.config["num_hash_layers"]:
            own = self._tensors[f"{name}.gate.tid2eid"].to(self.device)[tokens]
        else:
            trace.expert_scores[layer] = scores + self.tensor(f"{name}.gate.bias")
            own = trace.expert_scores[layer].topk(self.config["num_experts_per_tok"]).indices
        chosen = trace.experts.setdefault(layer, own)
        weights = scores.gather(1, chosen)
        weights = weights / weights.sum(1, keepdim=True) * self.config["routed_scaling_factor"]
        output = self._expert(x, f"{name}.shared_experts", 1)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            share = self._expert(x[rows], f"{name}.experts.{expert}", weights[rows, slots, None])
            output.index_add_(0, rows, share)
        return self._step(output)

    def _expert(self, x, name, weights):
        limit = self.config["swiglu_limit"]
        gate = self._linear(x, f"{name}.w1").clamp(max=limit)
        up = self._linear(x, f"{name}.w3").clamp(-limit, limit)
        return self._linear(self._step(gate * gate.sigmoid() * up * weights), f"{name}.w2")

    def _mixed(self, streams, name):
        """The sublayer's input before its norm, and but for the head, the weights for `_merged`."""
        eps, count = self.config["hc_eps"], self.config["hc_mult"]
        scale, base = self.tensor(f"{name}_scale"), self.tensor(f"{name}_base")
        mixes = self._rms(streams.flatten(1)) @ self.tensor(f"{name}_fn").T
        pre = (scale[0] * mixes[:, :count] + base[:count]).sigmoid() + eps
        x = self._step(torch.einsum("ti,tid->td", pre, streams))
        if len(scale) == 1:
            return x, None, None
        post = 2 * (scale[1] * mixes[:, count : 2 * count] + base[count : 2 * count]).sigmoid()
        combination = (scale[2] * mixes[:, 2 * count :] + base[2 * count :]).view(-1, count, count)
        combination = combination.softmax(2) + eps
        for dimension in (1, *(2, 1) * (self.config["hc_sinkhorn_iters"] - 1)):
            combination = combination / (combination.sum(dimension, keepdim=True) + eps)
        return x, post, combination

    def _merged(self, streams, branch, post, combination):
        return self._step(
            post[..., None] * branch[:, None] + torch.einsum("tij,tid->tjd", combination, streams)
        )

    def _compressed(self, x, name, ratio):
        """The complete entries, normed and rotated."""
        count = len(x) // ratio
        groups = x[: count * ratio].unflatten(0, (count, ratio))
        values, gates = (groups @ self.tensor(f"{name}.{each}.weight").T for each in ("wkv", "wgate"))
        if self.rounding.compressor_inputs:
            values, gates = _bf16(values), _bf16(gates)
        gates = gates + self.tensor(f"{name}.ape")
        if ratio == 4:
            values, gates = self._overlapped(values, 0), self._overlapped(gates, -math.inf)
        pooled = self._norm(self._step((gates.softmax(1) * values).sum(1)), f"{name}.norm")
        return self._rotated(pooled, torch.arange(count, device=self.device) * ratio, ratio)

    @staticmethod
    def _overlapped(groups, before_the_start):
        """The first halves of the group before, and then the group's own second halves."""
        first, second = groups.chunk(2, dim=2)
        earlier = torch.cat([torch.full_like(first[:1], before_the_start), first[:-1]])
        return torch.cat([earlier, second], dim=1)

    def _index_scores(self, x, latent, name):
        heads, width = self.config["index_n_heads"], self.config["index_head_dim"]
        queries = self._linear(latent, f"{name}.wq_b").unflatten(1, (heads, width))
        queries = self._as_indexed(self._rotated(queries, torch.arange(len(x), device=self.device), 4))
        keys = self._as_indexed(self._compressed(x, f"{name}.compressor", 4))
        weights = self._step(x @ self.tensor(f"{name}.weights_proj.weight").T) / math.sqrt(heads * width)
        return sum(weights[:, head, None] * (queries[:, head] @ keys.T).relu() for head in range(heads))

    def _attended(self, queries, keys, entries, visible, sink):
        window, outputs = self.config["sliding_window"], []
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            rows = torch.arange(start, min(start + _QUERIES_AT_ONCE, len(queries)), device=self.device)
            near = torch.arange(max(start - window + 1, 0), start + len(rows), device=self.device)
            age, used = rows[:, None] - near, visible[rows].any(0)
            seen = torch.cat([(age >= 0) & (age < window), visible[rows][:, used]], dim=1)
            both = torch.cat([keys[near], entries[used]])
            scores = (queries[rows] @ both.T / math.sqrt(both.shape[1])).masked_fill(
                ~seen[:, None], -math.inf
            )
            top = scores.amax(2, keepdim=True)
            shares = (scores - top).exp()
            total = shares.sum(2, keepdim=True) + (sink[:, None] - top).exp()
            outputs.append(self._step(self._step(shares) @ both / total))
        return torch.cat(outputs)

    def _frequencies(self, ratio):
        pairs = torch.arange(_ROTARY // 2, dtype=torch.float64, device=self.device)
        theta, yarn = (
            self.config["compress_rope_theta" if ratio else "rope_theta"],
            self.config["rope_scaling"],
        )
        frequencies = theta ** (-2 * pairs / _ROTARY)
        if not ratio:
            return frequencies
        # YaRN slows the pairs that made few turns in the original context.
        fast, slow = (
            _ROTARY / 2 * math.log(yarn["original_max_position_embeddings"] / (2 * math.pi * turns), theta)
            for turns in (yarn["beta_fast"], yarn["beta_slow"])
        )
        ramp = ((pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1)
        return frequencies * (1 - (1 - 1 / yarn["factor"]) * ramp)

    def _rotated(self, x, positions, ratio):
        angles = positions.view(-1, *[1] * (x.dim() - 1)) * self._frequencies(ratio)
        cos, sin = (_bf16(each) if self.rounding.rotations else each for each in (angles.cos(), angles.sin()))
        even, odd = x[..., -_ROTARY::2], x[..., 1 - _ROTARY :: 2]
        turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)
        return torch.cat([x[..., :-_ROTARY], self._step(turned)], dim=-1)

    def _as_cached(self, keys):
        if not self.rounding.keys:
            return keys
        return torch.cat([_fp8(keys[:, :-_ROTARY], 64), _bf16(keys[:, -_ROTARY:])], dim=1)

    def _as_indexed(self, x):
        x = self._step(_hadamard(x)) if self.rounding.hadamard else x
        if self.rounding.indexer is None:
            return x
        return {"fp8": lambda each: _fp8(each, 128), "mxfp4": _mxfp4}[self.rounding.indexer](x)

    def _linear(self, x, name):
        x = _fp8(x, 128) if self.rounding.linear_inputs else x
        return self._step(x @ self.tensor(f"{name}.weight").T)

    def _rms(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()

    def _norm(self, x, name):
        return self._step(self._rms(x) * self.tensor(f"{name}.weight"))

    def _step(self, x):
        return _bf16(x) if self.rounding.activations else x
