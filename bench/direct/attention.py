"""The operations around DeepSeek's attention: projections, hyper-connections and the indexer."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import billfish
import torch
from billfish.deep_gemm import utils
from torch import Tensor

from .case import DEVICE, Case, Trial, cold, decoded, integers, normal, worst_row

HEADS, HEAD_SIZE, PAGE = 64, 128, 64


@functools.lru_cache(1)
def _weights(*shape: int) -> list[tuple[Any, ...]]:
    return cold(lambda: utils.per_block_cast_to_fp8(normal(*shape), False), math.prod(shape))


def _dense(m: int, n: int, k: int) -> Trial:
    values, scales = utils.per_token_cast_to_fp8(normal(m, k), False)
    a, d, calls = (values, utils.get_mn_major_tma_aligned_tensor(scales)), normal(m, n), _weights(n, k)
    expected = decoded(values, scales) @ decoded(*calls[-1]).T

    def run(module: Any, *b: Tensor) -> Tensor:
        module.fp8_fp4_gemm_nt(a, b, d)
        return d

    moved = n * k + m * (k + 2 * n)
    return Trial(_binding(run), calls, lambda output: worst_row(output, expected), moved, 2 * m * n * k)


def _prepared(m: int, n: int, k: int) -> Trial:
    """With exact activations, which is all that SM80 has for block FP8."""
    rows, weights = normal(m, k), _weights(n, k)
    calls = [(billfish.Linear(billfish.Weight(*each)),) for each in weights]
    expected = rows.float() @ decoded(*weights[-1]).T
    work = n * k + 2 * m * (k + n), 2 * m * n * k
    return Trial(lambda _: lambda layer: layer(rows), calls, lambda out: worst_row(out, expected), *work)


def einsum(m: int, heads: int = 8, n: int = 1024, k: int = 4096) -> Trial:
    values, scales = utils.per_token_cast_to_fp8(normal(m, heads, k), False)
    a = values, utils.get_mn_major_tma_aligned_tensor(scales.transpose(0, 1)).transpose(0, 1)
    d, calls = normal(m, heads, n), _weights(heads, n, k)
    rows = decoded(values.flatten(0, 1), scales.flatten(0, 1)).view(m, heads, k)
    weights = decoded(*(each.flatten(0, 1) for each in calls[-1])).view(heads, n, k)
    expected = torch.einsum("bhr,hdr->bhd", rows, weights)

    def run(module: Any, *b: Tensor) -> Tensor:
        module.fp8_einsum("bhr,hdr->bhd", a, b, d)
        return d

    moved = heads * (n * k + m * (k + 2 * n))
    return Trial(_binding(run), calls, lambda out: worst_row(out, expected), moved, 2 * heads * m * n * k)


def prenorm(m: int, splits: int, n: int = 24, k: int = 16384) -> Trial:
    moved = 2 * m * k + 4 * n * k
    calls = cold(lambda: (normal(m, k), normal(n, k).float()), moved)
    both = torch.empty(splits * m * (n + 1), device=DEVICE)

    def parts(memory: Tensor) -> tuple[Tensor, Tensor]:
        return memory[: splits * m * n].view(splits, m, n), memory[splits * m * n :].view(splits, m)

    def run(module: Any, a: Tensor, b: Tensor) -> Tensor:
        module.tf32_hc_prenorm_gemm(a, b, *parts(both), splits)
        return both

    def error(output: Tensor) -> float:
        (products, squares), rows = parts(output), calls[-1][0].float()
        return max(
            worst_row(products.sum(0), rows @ calls[-1][1].T),
            worst_row(squares.sum(0)[:, None], rows.square().sum(1, keepdim=True)),
        )

    return Trial(_binding(run), calls, error, moved, 2 * m * n * k, fp8=False)


def _e4m3(*shape: int) -> Tensor:
    return normal(*shape, HEAD_SIZE).to(torch.float8_e4m3fn)


def _logits_error(
    q: Tensor, weights: Tensor, ends: list[int], keys_of: Callable[[int], tuple[Tensor, Tensor]]
) -> Callable[[Tensor], float]:
    """Every logit must be finite, and those of the first, middle and last queries right."""
    rows, expected = sorted({0, len(q) // 2, len(q) - 1}), []
    for row in rows:
        keys, scales = (each[: ends[row]] for each in keys_of(row))
        expected.append(weights[row] @ (q[row].float() @ keys.float().T).relu() * scales)

    def error(output: Tensor) -> float:
        real = torch.arange(output.shape[1], device=DEVICE) < integers(ends)[:, None]
        if (real & ~output.isfinite()).any():
            return math.inf
        return worst_row(torch.cat([output[row, : ends[row]] for row in rows]), torch.cat(expected))

    return error


def paged_logits(queries: int, keys: int) -> Trial:
    pages = queries * keys // PAGE
    q, weights, lengths = _e4m3(queries, HEADS), normal(queries, HEADS).float(), integers([[keys]] * queries)
    table = torch.randperm(pages, device=DEVICE).int().view(queries, -1)

    def make() -> tuple[Tensor]:
        parts = _e4m3(pages, PAGE), normal(pages, PAGE).float().abs()
        return (torch.cat([each.view(torch.uint8).flatten(1) for each in parts], 1).view(pages, PAGE, 1, -1),)

    def bind(module: Any) -> Callable[[Tensor], Tensor]:
        # An engine makes the schedule once for all its layers.
        schedule = module.get_paged_mqa_logits_metadata(lengths, PAGE, module.get_num_sms())
        return lambda cache: module.fp8_fp4_paged_mqa_logits(
            (q[:, None], None), cache, weights, lengths, table, schedule, keys
        )

    def keys_of(row: int) -> tuple[Tensor, Tensor]:
        own = calls[-1][0].flatten(1)[table[row]].split([PAGE * HEAD_SIZE, PAGE * 4], 1)
        values, scales = (each.flatten() for each in own)
        return values.view(torch.float8_e4m3fn).view(keys, -1), scales.view(torch.float32)

    moved = queries * (keys * (HEAD_SIZE + 8) + HEADS * HEAD_SIZE)
    calls = cold(make, queries * keys * HEAD_SIZE)
    error = _logits_error(q, weights, [keys] * queries, keys_of)
    return Trial(bind, calls, error, moved, 2 * queries * keys * HEADS * HEAD_SIZE)


def prefill_logits(queries: int, keys: int, causal: bool) -> Trial:
    """The queries are the last of their sequence."""
    ends = list(range(keys - queries + 1, keys + 1)) if causal else [keys] * queries
    weights, spans = normal(queries, HEADS).float(), (integers([0] * queries), integers(ends))
    moved = keys * (HEAD_SIZE + 4) + queries * HEADS * HEAD_SIZE + 4 * sum(ends)
    calls = cold(lambda: (_e4m3(queries, HEADS), (_e4m3(keys), normal(keys).float().abs())), moved)

    def run(module: Any, q: Tensor, kv: tuple[Tensor, Tensor]) -> Tensor:
        return module.fp8_fp4_mqa_logits((q, None), kv, weights, *spans, False, keys)

    error = _logits_error(calls[-1][0], weights, ends, lambda _row: calls[-1][1])
    return Trial(_binding(run), calls, error, moved, 2 * sum(ends) * HEADS * HEAD_SIZE)


def _binding(run: Callable[..., Tensor]) -> Callable[[Any], Callable[..., Tensor]]:
    return lambda module: functools.partial(run, module)


def cases() -> Iterator[Case]:
    partial = functools.partial
    for n, k in ((7168, 2048), (4096, 7168), (24576, 1536), (7168, 16384)):
        for m in (1, 16, 64, 128, 1024, 4096):
            summary = "FP8 GEMMs " + ("up to 128 tokens" if m <= 128 else "from 1024 tokens")
            yield Case(f"FP8, {m} x {n} x {k}", partial(_dense, m, n, k), f"{n}, {k}, {m <= 64}", summary)
    for m in (1, 128, 4096):
        name, sizes = f"linear, {m} x 4096 x 8192", (m, 4096, 8192)
        prepared = Case(f"{name}, prepared", partial(_prepared, *sizes), None)
        yield Case(name, partial(_dense, *sizes), "linear", "linear", prepared)
    for m in (1, 128, 4096):
        yield Case(f"einsum, 8 heads of {m} x 1024 x 4096", partial(einsum, m), "einsum", "einsum")
    for m, splits in ((1, 64), (128, 16), (8192, 1)):
        yield Case(f"prenorm, {m} tokens in {splits} splits", partial(prenorm, m, splits), "hc", "prenorm")
    for queries, keys in ((1, 65536), (16, 16384), (128, 8192)):
        name = f"logits, {queries} queries of {keys} paged keys"
        yield Case(name, partial(paged_logits, queries, keys), "logits", "paged logits")
    for queries, keys, causal in ((4096, 8192, False), (4096, 4096, True), (2048, 32768, True)):
        name = f"logits, {queries} {'causal ' * causal}queries of {keys} keys"
        yield Case(name, partial(prefill_logits, queries, keys, causal), "logits", "prefill logits")
