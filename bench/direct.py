"""Times DeepGEMM's functions as Billfish provides them, at DeepSeek-V4-Flash's shapes. It needs a GPU."""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from billfish.deep_gemm import gemms, indexer, prenorm, utils
from torch import Tensor

from .compare.stopwatch import Stopwatch

COLD_BYTES = 256 << 20  # of distinct operands in a graph, so that none comes from L2
TOLERANCE = 1e-2


class Case(NamedTuple):
    """`run` takes the operands, and `expect` gives the first rows of its output from the same ones."""

    make: Callable[[], tuple[Any, ...]]
    run: Callable[..., Tensor]
    expect: Callable[..., Tensor]
    bytes: float
    operations: float


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def integers(value: int, *shape: int) -> Tensor:
    return torch.full(shape, value, device="cuda", dtype=torch.int32)


def decoded(pair: tuple[Tensor, Tensor], group: int, rows: int, columns: int) -> Tensor:
    values, scales = (each[group] for each in pair)
    if values.dtype == torch.int8:
        codes = torch.stack([values & 15, values >> 4 & 15], dim=-1).flatten(-2).long()
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")[codes % 8] * (1 - codes // 8 * 2)
    if scales.dtype == torch.int32:
        scales = scales.contiguous().view(torch.float8_e8m0fnu)
    return values.float() * scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def gemm(groups: int, m: int, n: int, k: int, fp4: bool) -> Case:
    """Masked, with every row real. One group is a dense GEMM, and eight are the einsum."""
    block = (1, 32) if fp4 else (128, 128)

    def make() -> tuple[Any, ...]:
        weights = normal(groups, n, k)
        b = (
            utils.per_token_cast_to_fp4(weights, True, 32, True)
            if fp4
            else utils.per_block_cast_to_fp8(weights, False)
        )
        return (
            utils.per_token_cast_to_fp8(normal(groups, m, k), fp4),
            b,
            normal(groups, m, n),
            integers(m, groups),
        )

    def run(a: Any, b: Any, d: Tensor, counts: Tensor) -> Tensor:
        gemms.m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, counts, m, recipe_a=(1, 128), recipe_b=block)
        return d[0]

    def expect(a: Any, b: Any, *_others: Tensor) -> Tensor:
        return decoded(a, 0, 1, 128) @ decoded(b, 0, *block).T

    moved = n * k * (17 / 32 if fp4 else 1) + m * (k + 2 * n)
    return Case(make, run, expect, groups * moved, 2 * groups * m * n * k)


def hyper_connection(m: int, splits: int, n: int = 24, k: int = 16384) -> Case:
    def make() -> tuple[Any, ...]:
        return normal(m, k), normal(n, k).float(), normal(splits, m, n).float(), normal(splits, m).float()

    def run(a: Tensor, b: Tensor, d: Tensor, squares: Tensor) -> Tensor:
        prenorm.tf32_hc_prenorm_gemm(a, b, d, squares, splits)
        return d[0]

    def expect(a: Tensor, b: Tensor, *_outputs: Tensor) -> Tensor:
        return a[:, : k // splits].float() @ b[:, : k // splits].T

    return Case(make, run, expect, 2 * m * k + 4 * n * k, 2 * m * n * k)


def logits(queries: int, keys: int, paged: bool) -> Case:
    pages = (queries if paged else 1) * keys // 64

    def make() -> tuple[Any, ...]:
        q, values = (normal(*each, 128).to(torch.float8_e4m3fn) for each in ([queries, 64], [pages * 64]))
        scales = normal(pages * 64).float().abs()
        cache = torch.cat([each.view(torch.uint8).view(pages, -1) for each in (values, scales)], 1)
        table = torch.arange(pages, device="cuda", dtype=torch.int32).view(-1, keys // 64)
        spans = integers(0, queries), integers(keys, queries)
        return q, normal(queries, 64).float(), (values, scales), cache.view(pages, 64, 1, 132), table, spans

    def run(q: Tensor, weights: Tensor, kv: Any, cache: Tensor, table: Tensor, spans: Any) -> Tensor:
        if paged:
            return indexer.fp8_paged_mqa_logits(q[:, None], cache, weights, spans[1], table, table, keys)
        return indexer.fp8_mqa_logits(q, kv, weights, spans[0], spans[1], False)

    def expect(q: Tensor, weights: Tensor, kv: Any, *_others: Any) -> Tensor:
        return weights[:1] @ (q[0].float() @ kv[0][:keys].float().T).relu() * kv[1][:keys]

    return Case(make, run, expect, pages * 64 * 132 + queries * (4 * keys + 8192), 2 * queries * keys * 8192)


def cases() -> Iterator[tuple[str, Case]]:
    for n, k in ((7168, 2048), (4096, 7168), (24576, 1536), (7168, 16384)):
        for m in (1, 16, 64, 128, 1024, 4096):
            yield f"FP8, {m} x {n} x {k}", gemm(1, m, n, k, False)
    for m in (1, 8, 32, 192):
        yield f"MXFP4, 64 experts of {m} x 4096 x 4096", gemm(64, m, 4096, 4096, True)
    for m in (1, 128, 4096):
        yield f"einsum, 8 heads of {m} x 1024 x 4096", gemm(8, m, 1024, 4096, False)
    for m, splits in ((1, 64), (128, 16), (8192, 1)):
        yield f"prenorm, {m} tokens in {splits} splits", hyper_connection(m, splits)
    for queries, keys, paged in ((1, 65536, True), (128, 8192, True), (4096, 8192, False)):
        yield f"logits, {queries} queries of {keys} {'paged ' * paged}keys", logits(queries, keys, paged)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the start of the rows' names")
    parser.add_argument("--bandwidth", type=float, required=True, help="GB/s, from `billfish bench`")
    parser.add_argument("--peak", type=float, required=True, help="TFLOP/s, from the same")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch has no GPU")
    stopwatch, wrong = Stopwatch(), 0
    print(
        f"On {torch.cuda.get_device_name()}, in µs\n\n| Operation | Time | Floor | Error |\n|---|--:|--:|--:|"
    )
    for name, case in cases():
        if not name.startswith(arguments.only):
            continue
        calls = [case.make() for _ in range(min(max(int(COLD_BYTES / case.bytes), 2), 64))]
        time, output = stopwatch.time(case.run, calls, 9)
        expected = case.expect(*calls[-1])
        error = ((output[: len(expected)] - expected).norm() / expected.norm()).item()
        wrong += not error <= TOLERANCE
        floor = max(case.bytes / arguments.bandwidth / 1e3, case.operations / arguments.peak / 1e6)
        print(f"| {name} | {time:.1f} | {floor:.1f} | {error:.1e} |", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
