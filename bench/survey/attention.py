"""The operations in and around DeepSeek-V4's attention."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from billfish import flash_mla, ops
from billfish.deep_gemm import own
from torch import Tensor

from ..direct import attention as direct
from ..direct.case import DEVICE, integers, normal, worst_row
from .problem import EIGHT_BIT_TOLERANCE, Problem, Way, cold_calls, copies, from_direct, normed

HEAD, ROTARY, ENTRY_BYTES, PAGE = 512, 64, 584, 64
TOKENS = (3, 200, 5000)
WIDTHS = (2560, 7168)
# Queries, each one's keys, and whether those are in pages.
LOGITS = ((3, 22_400, True), (50, 5120, True), (100, 3000, False), (1000, 6000, False))
SCORES = ((3, 50_000, 1024), (200, 3000, 256), (2500, 20_000, 2048))  # rows, columns and k
ATTENTION = (
    (3, 16, 384),
    (48, 32, 896),
    (24, 128, 1152),
    (1500, 16, 896),
    (700, 128, 384),
)  # rows, heads, keys
SAMPLED = 7  # one row in so many is checked
CACHED_KEYS = 3072 * PAGE
PROMPTS = ((3, 128), (5, 1024))  # sequences, and each one's tokens


def _rotations(tokens: int) -> Tensor:
    angles = 6 * torch.rand(tokens, ROTARY // 2, device=DEVICE)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _turned(heads: Tensor, rotations: Tensor) -> Tensor:
    """RoPE on [tokens, heads, size], in place."""
    pairs = torch.view_as_complex(heads[..., -ROTARY:].float().unflatten(-1, (-1, 2)))
    turns = torch.complex(*rotations.chunk(2, -1))[:, None]
    heads[..., -ROTARY:] = torch.view_as_real(pairs * turns).flatten(-2)
    return heads


def _cache(entries: int, page: int = PAGE) -> Tensor:
    return torch.zeros(-(entries // -page), page, ENTRY_BYTES, dtype=torch.uint8, device=DEVICE)


def _keys_of(cache: Tensor) -> Tensor:
    """In bf16, by slot."""
    pages, page, _ = cache.shape
    values, scales = (
        each.view(pages, page, -1) for each in cache.flatten(1).split([576 * page, 8 * page], 1)
    )
    codes = values[..., : HEAD - ROTARY].view(torch.float8_e4m3fn).bfloat16().unflatten(-1, (7, -1))
    scaled = (codes * (scales[..., :7, None] - 127.0).exp2().bfloat16()).flatten(2)
    return torch.cat([scaled, values[..., HEAD - ROTARY :].view(torch.bfloat16)], -1).flatten(0, 1)


def prenorm() -> Iterator[Problem]:
    def plain(rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return rows @ weight.T, torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)

    k = 4 * WIDTHS[0]
    for m, splits in zip(TOKENS, (40, 10, 1), strict=True):
        by_torch = Way(plain, cold_calls(normal(m, k), normal(24, k))[:16])
        yield from_direct(f"prenorm, {m} x 24 x {k}", direct.prenorm(m, splits, k=k), own, by_torch)


def logits() -> Iterator[Problem]:
    def plain(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        return weights @ (q @ keys.mT).relu_()

    for queries, keys, paged in LOGITS:
        q, weights = normal(queries, direct.HEADS, direct.HEAD_SIZE), normal(queries, 1, direct.HEADS)
        calls = cold_calls(normal(*[queries] * paged, keys, direct.HEAD_SIZE))[-16 if paged else -2 :]
        trial = direct.paged_logits(queries, keys) if paged else direct.prefill_logits(queries, keys, False)
        name = f"logits, {queries} of {keys} {'paged ' * paged}keys"
        yield from_direct(name, trial, own, Way(functools.partial(plain, q, weights), calls))


def topk() -> Iterator[Problem]:
    def problem(rows: int, columns: int, k: int) -> Problem:
        calls = cold_calls(torch.randn(rows, columns, device=DEVICE))

        def chosen(indices: Tensor) -> Tensor:
            return calls[-1][0].gather(1, indices.long()).sort().values

        plain = Way(lambda scores: scores.topk(k, sorted=False).indices, calls[-8:], chosen)
        way = Way(lambda scores: ops.topk(scores, k), calls, chosen, tolerance=0)
        return Problem(f"topk, {k} of {rows} x {columns}", 4 * rows * (columns + k), 0, plain, {"ops": way})

    return itertools.starmap(problem, SCORES)


def attention() -> Iterator[Problem]:
    cache, slots = _cache(CACHED_KEYS), torch.arange(CACHED_KEYS, dtype=torch.int32, device=DEVICE)
    ops.store_keys(normal(CACHED_KEYS, HEAD), normal(HEAD).fill_(1), _rotations(CACHED_KEYS), cache, slots)
    keys, scale = _keys_of(cache), HEAD**-0.5

    def problem(rows: int, heads: int, count: int) -> Problem:
        q, is_prefill = normal(rows, heads, HEAD), rows > 100
        # A prompt's queries share its keys, and decoded rows do not.
        span = min(CACHED_KEYS, 12_000) if is_prefill else CACHED_KEYS
        calls = copies(
            lambda: (torch.randint(span, (rows, count), device=DEVICE).int(),), rows * count * ENTRY_BYTES
        )

        def plain(indices: Tensor) -> Tensor:
            chosen = keys[indices]
            return (q @ chosen.mT * scale).softmax(-1) @ chosen

        def error(output: Tensor) -> float:
            """torch's bf16 logits are too coarse to judge by."""
            chosen, sample = keys[calls[-1][0][::SAMPLED]].float(), q[::SAMPLED].float()
            expected = (sample @ chosen.mT * scale).softmax(-1) @ chosen
            return worst_row(output[::SAMPLED], expected) if output.isfinite().all() else math.inf

        def prefill(indices: Tensor) -> Tensor:
            return flash_mla.flash_mla_sparse_fwd(q, keys[:, None], indices[:, None], scale)[0]

        def decode(indices: Tensor) -> Tensor:
            arguments = q[:, None], cache[:, :, None], None, None, HEAD, None
            return flash_mla.flash_mla_with_kvcache(
                *arguments, is_fp8_kvcache=True, indices=indices[:, None]
            )[0][:, 0]

        ways = {
            "ops": Way(
                lambda indices: ops.sparse_attention(q, [ops.Keys(cache, indices)], scale), calls, error=error
            ),
            "flash_mla": Way(prefill if is_prefill else decode, calls, error=error),
        }
        moved = min(rows * count, span) * ENTRY_BYTES + 2 * q.nbytes
        name = f"attention, {rows} rows of {heads} heads and {count} keys"
        return Problem(name, moved, 4 * q.numel() * count, Way(plain, calls[-8:]), ways)

    return itertools.starmap(problem, ATTENTION)


def _plain_merge(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return torch.bmm(comb.mT.bfloat16(), streams).addcmul_(post[..., None].bfloat16(), y[:, None])


def _plain_connect(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor, fn: Tensor) -> tuple[Tensor, ...]:
    streams = _plain_merge(streams, y, post, comb)
    pre, post, comb = (normed(streams.flatten(1)) @ fn.bfloat16().T).float().split([4, 4, 16], 1)
    comb = comb.view(-1, 4, 4).exp()
    for dim in (2, 1) * 20:
        comb = comb / comb.sum(dim, keepdim=True)
    return normed((pre.sigmoid()[:, None].bfloat16() @ streams)[:, 0]), 2 * post.sigmoid(), comb


def hyper() -> Iterator[Problem]:
    def problems(width: int, m: int) -> Iterator[Problem]:
        fn, ones = normal(24, 4 * width).float() * (4 * width) ** -0.5, normal(width).fill_(1)
        scale, base = torch.ones(3, device=DEVICE), torch.zeros(24, device=DEVICE)
        post, comb = torch.rand(m, 4, device=DEVICE), torch.rand(m, 4, 4, device=DEVICE)
        calls = cold_calls(normal(m, 4, width), normal(m, width), post, comb, fn)

        def connect(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor, fn: Tensor) -> Tensor:
            return ops.hyper_connect(streams, fn, scale, base, ones, update=(y, post, comb))[1]

        plain = Way(_plain_connect, calls[-4:], lambda results: results[0])
        name, operations = f"{m} x 4 x {width}", 2 * m * fn.numel()
        yield Problem(
            f"hyper, connect, {name}",
            20 * m * width + fn.nbytes,
            operations,
            plain,
            {"ops": Way(connect, calls)},
        )
        calls = [call[:4] for call in calls]
        ways = {"ops": Way(ops.hyper_merge, calls)}
        yield Problem(f"hyper, merge, {name}", 18 * m * width, 0, Way(_plain_merge, calls), ways)

    for width, m in itertools.product(WIDTHS, TOKENS):
        yield from problems(width, m)


def kv_cache() -> Iterator[Problem]:
    """torch leaves its keys in bf16, and outside the cache."""
    ones = normal(HEAD).fill_(1)

    def plain(heads: Tensor, rotations: Tensor) -> Tensor:
        return _turned(normed(heads), rotations)

    def rows(m: int) -> Iterator[Problem]:
        calls = cold_calls(normal(m, 24, HEAD), _rotations(m))
        way = Way(lambda q, rotations: ops.rotate_queries(q, rotations)[0], calls)
        yield Problem(
            f"kv_cache, queries, {m} x 24", 2 * calls[0][0].nbytes, 0, Way(plain, calls[-8:]), {"ops": way}
        )

        calls, cache, slots = cold_calls(normal(m, 1, HEAD), _rotations(m)), _cache(m), integers(range(m))

        def store(key: Tensor, rotations: Tensor) -> Tensor:
            ops.store_keys(key[:, 0], ones, rotations, cache, slots)
            return cache

        way = Way(store, calls, lambda cache: _keys_of(cache)[:m, None], EIGHT_BIT_TOLERANCE)
        yield Problem(
            f"kv_cache, keys, {m}", m * (2 * HEAD + ENTRY_BYTES), 0, Way(plain, calls[-8:]), {"ops": way}
        )

    def compress(sequences: int, tokens: int, ratio: int) -> Problem:
        overlap, m, entries = 2 if ratio == 4 else 1, sequences * tokens, tokens // ratio
        calls = cold_calls(normal(m, overlap * HEAD), normal(m, overlap * HEAD), _rotations(m))
        ape, cache = torch.zeros(ratio, overlap * HEAD, device=DEVICE), _cache(m // ratio, min(entries, 8))
        state = torch.empty(sequences, 2 * overlap * ratio, overlap * HEAD, device=DEVICE)
        layout = [[*range(tokens)] * sequences, range(0, m + 1, tokens), range(sequences), range(len(cache))]
        positions, starts, slots, table = map(integers, layout)

        def run(values: Tensor, gates: Tensor, rotations: Tensor) -> Tensor:
            compressor = ops.Compressor(values, gates, ape, ones, state, cache)
            ops.compress([compressor], rotations, positions, starts, slots, table.view(sequences, -1))
            return cache

        def pooled(part: Tensor, padding: float) -> Tensor:
            groups = part.view(sequences, entries, ratio, -1)
            if overlap == 1:
                return groups
            before = torch.nn.functional.pad(groups[:, :-1, :, :HEAD], (0, 0, 0, 0, 1, 0), value=padding)
            return torch.cat([before, groups[..., HEAD:]], 2)

        def by_torch(values: Tensor, gates: Tensor, rotations: Tensor) -> Tensor:
            sums = (pooled(values, 0) * pooled(gates, -torch.inf).softmax(2)).sum(2)
            return plain(sums.view(-1, 1, HEAD), rotations[ratio - 1 :: ratio])[:, 0]

        ways = {"ops": Way(run, calls, _keys_of, EIGHT_BIT_TOLERANCE)}
        name = f"kv_cache, compress by {ratio}, {sequences} x {tokens}"
        return Problem(name, 2 * calls[0][0].nbytes + cache.nbytes, 0, Way(by_torch, calls[-8:]), ways)

    for m in TOKENS:
        yield from rows(m)
    for prompts, ratio in itertools.product(PROMPTS, (4, 128)):
        yield compress(*prompts, ratio)
