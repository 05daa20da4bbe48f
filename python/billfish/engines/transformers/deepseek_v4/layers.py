"""The model's arithmetic, on a row for each token. It reads the weights from transformers' modules."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import ops, v4
from ....experts import Experts
from ..modules import GroupedLinear
from .graphs import Schedule
from .survey import Place, Survey, compressor_projections

SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}


class Inputs(NamedTuple):
    """What follows the streams from device to device. All but `ids` are arguments of v4.Step."""

    ids: Tensor | None
    positions: Tensor
    query_starts: Tensor | None
    state_slots: Tensor
    table: Tensor


def run(
    base: Any,
    survey: Survey,
    schedule: Schedule,
    caches: Sequence[v4.LayerCaches],
    inputs: Inputs,
    embeddings: Tensor | None,
    kept: Sequence[int],
    max_length: int | None = None,
) -> list[Tensor]:
    """Returns the streams that enter each layer in `kept`, and then the last hidden state.

    A sublayer's output is merged into the streams by the next hyper-connection's kernel.
    """
    config, results, (*places, end) = base.config, [], survey.places
    connect = functools.partial(
        ops.hyper_connect,
        eps=config.hc_eps,
        norm_eps=config.rms_norm_eps,
        iterations=config.hc_sinkhorn_iters,
    )
    device, step = places[0].device, None
    embeddings = base.embed_tokens(inputs.ids) if embeddings is None else embeddings
    streams = embeddings.to(device, torch.bfloat16)[:, None].expand(-1, config.hc_mult, -1).contiguous()
    update: Any = None  # a sublayer's output, and the post and comb that merge it
    for number, (layer, place) in enumerate(zip(base.layers, places, strict=True)):
        if place.device != device:
            streams, *moved = schedule.move(device := place.device, streams, *update, *inputs)
            update, inputs, step = tuple(moved[:3]), Inputs(*moved[3:]), None
        step = step or v4.Step(base.billfish.architecture, *inputs[1:], max_length=max_length)
        with _weights_present(layer, place):
            weights = _mixing_weights(layer.attn_hc)
            streams, x, post, comb = connect(streams, *weights, layer.input_layernorm.weight, update=update)
            if number in kept:
                results.append(streams)
            y = _attention(layer.self_attn, place, schedule, step, caches[number], x)
            weights, norm = _mixing_weights(layer.ffn_hc), layer.post_attention_layernorm.weight
            streams, x, post, comb = connect(streams, *weights, norm, update=(y, post, comb))
            update = _moe(layer.mlp, place, schedule, SCORES[config.scoring_func], x, inputs.ids), post, comb

    if end.device != device:
        streams, *update = schedule.move(end.device, streams, *update)
    with _weights_present(base, end):
        head, norm = base.hc_head, base.norm.weight.to(end.device)
        weights = head.hc_fn.float(), head.hc_scale.float(), head.hc_base.float()
        streams, x, _, _ = connect(streams, *weights, norm, update=tuple(update))
    if len(places) in kept:
        results.append(streams)
    return [*results, x]


def _mixing_weights(connection: Any) -> tuple[Tensor, Tensor, Tensor]:
    return connection.fn.float(), connection.scale.float(), connection.base.float()


@contextlib.contextmanager
def _weights_present(parent: Any, place: Place) -> Iterator[None]:
    """accelerate would bring them when their module is called, and it is not."""
    with contextlib.ExitStack() as stack:
        for name in place.offloaded:
            from accelerate.utils import align_module_device

            stack.enter_context(align_module_device(parent.get_submodule(name)))
        yield


def _attention(
    attention: Any, place: Place, schedule: Schedule, step: v4.Step, caches: v4.LayerCaches, x: Tensor
) -> Tensor:
    compressor = attention.compressor
    indexer = getattr(compressor, "indexer", None)
    weights = v4.LayerWeights(
        attention.q_a_norm.weight,
        attention.kv_norm.weight,
        attention.sinks.float(),
        *(
            v4.CompressorWeights(each.position_bias.float(), each.kv_norm.weight)
            for each in (compressor, indexer)
            if each is not None
        ),
    )

    def project_queries(latent: Tensor) -> Any:
        if indexer is None or not step.selects:
            return attention.q_b_proj(latent), None
        return schedule.together(lambda: attention.q_b_proj(latent), lambda: indexer.q_b_proj(latent))

    latent, key, compressed = schedule.together(
        lambda: attention.q_a_proj(x),
        lambda: attention.kv_proj(x),
        lambda: _compressor_inputs(compressor_projections(attention), place.joined, x),
    )
    heads = v4.attend(step, weights, caches, v4.Projected(latent, key, *compressed), project_queries)
    groups, wo_a = heads.view(len(x), attention.config.o_groups, -1), attention.o_a_proj
    if schedule.forks and type(wo_a) is GroupedLinear:
        parts = (functools.partial(part, groups[:, number]) for number, part in enumerate(wo_a.parts))
        return attention.o_b_proj(torch.cat(schedule.together(*parts), 1))
    return attention.o_b_proj(wo_a(groups).flatten(1))


def _compressor_inputs(projections: list[Any], joined: bool, x: Tensor) -> Sequence[Tensor]:
    if not joined:
        return [each(x) for each in projections]
    widths, first = [each.out_features for each in projections], projections[0].weight
    matrix = first.as_strided((sum(widths), first.shape[1]), first.stride())
    output = x.new_empty(len(x), len(matrix), dtype=torch.float32)
    ops.gemm((x, None, 0, 0), (matrix, None, 0, 0), output)
    return list(output.split_with_sizes(widths, 1))


def _moe(block: Any, place: Place, schedule: Schedule, score: str, x: Tensor, ids: Tensor | None) -> Tensor:
    def choose() -> tuple[Tensor, Tensor]:
        return _route(block.gate, block.is_hash, score, x, ids)

    if place.experts_in_graph:
        routed, shared = schedule.together(
            lambda: block.experts(x, *choose()), lambda: block.shared_experts(x)
        )
    else:
        (chosen, weights), shared = schedule.together(choose, lambda: block.shared_experts(x))
        chosen = chosen if isinstance(block.experts, Experts) else chosen.long()
        routed = schedule.outside(block.experts, x, chosen, weights)
    return routed + shared


def _route(gate: Any, hashed: bool, score: str, x: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    bias = table = rows = None
    if not hashed:
        bias = gate.e_score_correction_bias.float()
    else:
        assert ids is not None
        # The kernel reads an int32 table. A converted copy of the whole one could go stale.
        table = gate.tid2eid.index_select(0, ids).int()
        rows = torch.arange(len(x), device=x.device)
    scale = float(gate.routed_scaling_factor)
    choice: tuple[Tensor, Tensor] = ops.route(
        x, gate.weight, gate.top_k, score, 1, 1, True, scale, None, bias, table, rows
    )
    return choice
