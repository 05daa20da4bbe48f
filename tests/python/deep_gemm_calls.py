"""Random calls of DeepGEMM's functions at any size, each with its formula in float64 on the same device."""

import os
import unittest.mock
from collections.abc import Callable
from typing import NamedTuple

import billfish
import plain
import torch
from billfish import deep_gemm as dg

E4M3 = torch.float8_e4m3fn
GEMM_TOLERANCE = 4e-3  # two roundings to bf16
# The FP8 tensor core keeps about 14 bits in a sum of 128 products, and the heads' weights may cancel.
WGMMA_LOGITS_TOLERANCE = 2**-10


def decoded(pair, rows, columns):
    values, scales = pair
    if values.dtype == torch.int8:
        codes = values.view(torch.uint8).long()
        values = plain.E2M1.to(codes.device)[torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)]
    if scales.dtype != torch.float32:
        scales = (scales.clone(memory_format=torch.contiguous_format).view(torch.uint8).double() - 127).exp2()
    scales = scales.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return values.double() * scales[..., : values.shape[-2], : values.shape[-1]]


def index_logits(q, keys, scales, weights):
    scores = torch.einsum("qhd,kd->qhk", q.double(), keys.double()).relu()
    return torch.einsum("qhk,qh->qk", scores, weights.double()) * scales.double()


def tensors_in(nest):
    if isinstance(nest, tuple):
        return [tensor for each in nest for tensor in tensors_in(each)]
    return [nest] if isinstance(nest, torch.Tensor) else []


class Call(NamedTuple):
    run: Callable[[], torch.Tensor | None]
    tensors: tuple
    # From what `run` returned to triples of output, formula and tolerance, by what the tensors hold now.
    comparisons: Callable

    def take_data_of(self, other):
        for mine, theirs in zip(tensors_in(self.tensors), tensors_in(other.tensors), strict=True):
            mine.copy_(theirs)


class Operand(NamedTuple):
    given: tuple | torch.Tensor
    block: tuple[int, int] | None = None

    def part(self, index):
        if self.block is None:
            return self.given[index].double()
        return decoded([each[index] for each in self.given], *self.block)


class Calls:
    """`weights` is "bf16", "fp8" with F32 scales, or "fp8 e8m0" or "mxfp4" with scales as published."""

    def __init__(self, device, logits_tolerance):
        self.device, self.logits_tolerance = device, logits_tolerance

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).to(dtype)

    def positive(self, *shape):
        return torch.rand(shape, device=self.device) + 0.25

    def bytes(self, low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, device=self.device)

    def integers(self, values):
        return values.to(self.device, torch.int32)

    def poisoned(self, *shape, dtype=torch.bfloat16):
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def weights(self, kind, *shape):
        *groups, n, k = shape
        if kind == "bf16":
            return Operand(self.normal(*shape))
        if kind == "mxfp4":
            codes = self.bytes(0, 256, *groups, n, k // 2).view(torch.int8)
            return Operand((codes, self.bytes(118, 124, *groups, n, k // 32)), (1, 32))
        grid = *groups, dg.ceil_div(n, 128), dg.ceil_div(k, 128)
        scales = self.positive(*grid) if kind == "fp8" else self.bytes(118, 124, *grid)
        # Without the exponent's top bit no byte is a NaN.
        return Operand((self.bytes(0, 256, *shape).bitwise_and_(0xBF).view(E4M3), scales), (128, 128))

    def rows(self, weights, group, *shape):
        """With F32 scales for each 128 columns, or packed ones for each 32."""
        if weights.block is None:
            return Operand(self.normal(*shape))
        scales = self.positive(*shape[:-1], dg.ceil_div(shape[-1], group))
        if group == 128:
            scales = dg.get_mn_major_tma_aligned_tensor(scales)
        else:
            scales = dg.get_mn_major_tma_aligned_packed_ue8m0_tensor((4 * scales).floor().exp2())
        return Operand((self.normal(*shape, dtype=E4M3), scales), (1, group))

    @staticmethod
    def _gemm(name, a, b, *arguments, **keywords):
        recipes = {} if b.block is None else {"recipe_a": a.block, "recipe_b": b.block}
        function = getattr(dg, name.format("fp8_fp4" if recipes else "bf16"))
        return lambda: function(a.given, b.given, *arguments, **recipes, **keywords)

    def dense(self, weights, m, n, k, group=128, dtype=torch.bfloat16):
        b = self.weights(weights, n, k)
        a, d = self.rows(b, group, m, k), self.poisoned(m, n, dtype=dtype)
        return Call(
            self._gemm("{}_gemm_nt", a, b, d),
            (a, b, d),
            lambda _: [(d, a.part(...) @ b.part(...).T, GEMM_TOLERANCE)],
        )

    def grouped(self, weights, layout, experts, slots, n, k, group=128):
        """`slots` rows go to random experts. `layout` is "masked", "row ids" or "psum"."""
        b, mean = self.weights(weights, experts, n, k), dg.ceil_div(slots, experts)
        capacity = 2 * mean + 20
        counts = torch.bincount(torch.randint(experts, [slots]), minlength=experts).clamp(max=capacity)
        padded = dg.align(counts, 128)
        # Room for any routing, as an engine leaves.
        m = dg.align(slots + 127 * min(slots, experts), 128)
        shape = [experts, capacity] if layout == "masked" else [m]
        a, d = self.rows(b, group, *shape, k), self.poisoned(*shape, n)
        starts = padded.cumsum(0) - padded
        if layout == "masked":
            groups = self.integers(counts)
            run = self._gemm("m_grouped_{}_gemm_nt_masked", a, b, d, groups, mean)
        else:
            ids = torch.full([m], -1)
            for expert in range(experts):
                ids[starts[expert] :][: counts[expert]] = expert
            groups = self.integers(starts + counts if layout == "psum" else ids)
            run = self._gemm(
                "m_grouped_{}_gemm_nt_contiguous", a, b, d, groups, use_psum_layout=layout == "psum"
            )

        def comparisons(_):
            places = [
                (expert, (expert, slice(count)) if layout == "masked" else slice(start, start + count))
                for expert, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True))
                if count > 0
            ]
            assert all(d[place].isfinite().all() for _, place in places), "a row was not written"
            # Decoding every expert of a real layer would take too long.
            for expert, place in [*places[: -1 : dg.ceil_div(len(places), 8)], places[-1]]:
                yield d[place], a.part(place) @ b.part(expert).T, GEMM_TOLERANCE

        return Call(run, (a, b, d, groups, starts, counts), comparisons)

    def einsum(self, weights, tokens, heads, n, k):
        b = self.weights(weights, heads, n, k)
        a = Operand(
            (self.normal(tokens, heads, k, dtype=E4M3), self.positive(tokens, heads, k // 128)), (1, 128)
        )
        d = self.poisoned(tokens, heads, n)
        return Call(
            lambda: dg.fp8_einsum("bhr,hdr->bhd", a.given, b.given, d),
            (a, b, d),
            lambda _: [(d, torch.einsum("bhr,hdr->bhd", a.part(...), b.part(...)), GEMM_TOLERANCE)],
        )

    def prenorm(self, m, n, k, splits):
        a, b = self.normal(m, k), self.normal(n, k, dtype=torch.float32)
        d, squares = self.poisoned(splits, m, n, dtype=b.dtype), self.poisoned(splits, m, dtype=b.dtype)
        return Call(
            lambda: dg.tf32_hc_prenorm_gemm(a, b, d, squares, splits),
            (a, b, d, squares),
            lambda _: [
                (d.sum(0), a.double() @ b.double().T, 5e-5),
                (squares.sum(0), a.double().square().sum(-1), 1e-5),
            ],
        )

    def _some_queries(self, logits, q, weights, spans, keys_of):
        places = torch.arange(logits.shape[1], device=self.device)
        real = (places >= spans[0].view(-1, 1)) & (places < spans[1].view(-1, 1))
        assert logits[real].isfinite().all(), "a logit was not written"
        for row in {*range(0, len(q), dg.ceil_div(len(q), 16)), len(q) - 1}:
            expected = index_logits(q[row, None], *keys_of(row), weights[row, None])[0]
            yield logits[row][real[row]], expected[real[row]], self.logits_tolerance

    def logits(self, queries, keys):
        """Causal, in two sequences. Each query has at least 16 keys."""
        q, weights = self.normal(queries, 64, 128, dtype=E4M3), self.normal(queries, 64, dtype=torch.float32)
        kv = self.normal(keys, 128, dtype=E4M3), self.positive(keys)
        ends = torch.linspace(16, keys, queries).long()
        second = int(torch.randint(16, keys - 16, []))
        spans = self.integers(torch.where(ends >= second + 16, second, 0)), self.integers(ends)
        return Call(
            lambda: dg.fp8_mqa_logits(q, kv, weights, *spans),
            (q, weights, kv, spans),
            lambda logits: self._some_queries(logits, q, weights, spans, lambda _: kv),
        )

    def paged_logits(self, batch, next_n, keys):
        pages = batch * keys // 64
        q = self.normal(batch * next_n, 64, 128, dtype=E4M3)
        weights = self.normal(batch * next_n, 64, dtype=torch.float32)
        values, scales = self.normal(pages, 64, 128, dtype=E4M3), self.positive(pages, 64)
        cache = torch.cat([each.view(torch.uint8).flatten(1) for each in (values, scales)], 1)
        table = self.integers(torch.randperm(pages).view(batch, -1))
        lengths = self.integers(torch.randint(16, keys - next_n, [batch, 1]) + torch.arange(next_n))

        def run():
            schedule = dg.get_paged_mqa_logits_metadata(lengths, 64, dg.get_num_sms())
            return dg.fp8_paged_mqa_logits(
                q.view(batch, next_n, 64, 128), cache.view(pages, 64, 1, 132), weights, lengths, table,
                schedule, keys,
            )  # fmt: skip

        def keys_of(row):
            own = table[row // next_n].long()
            return values.view(torch.uint8)[own].view(E4M3).flatten(0, 1), scales[own].flatten()

        return Call(
            run,
            (q, weights, values, scales, cache, table, lengths),
            lambda logits: self._some_queries(logits, q, weights, (0 * lengths, lengths), keys_of),
        )


def one_of_each(calls):
    """A small call of each GEMM and each kind of logits: its name, function, arguments and outputs."""
    ids, counts = calls.integers(torch.tensor([1] * 5 + [-1] * 3)), calls.integers(torch.tensor([8, 3]))
    for format, kind, recipes in (
        ("bf16", "bf16", ()),
        ("fp8_fp4", "fp8", ()),
        ("fp8_fp4", "mxfp4", ((1, 1, 32),)),
    ):
        for name, rows, groups, rest in (
            ("{}_gemm_nt", [8], [], (calls.normal(8, 256),)),
            ("m_grouped_{}_gemm_nt_contiguous", [8], [2], (ids,)),
            ("m_grouped_{}_gemm_nt_masked", [2, 8], [2], (counts, 4)),
        ):
            b, d = calls.weights(kind, *groups, 256, 256), calls.poisoned(*rows, 256)
            a = calls.rows(b, 32 if recipes else 128, *rows, 256)
            name = name.format(format)
            yield f"{name} on {kind}", getattr(dg, name), (a.given, b.given, d, *rest, *recipes), [d]
    d = calls.poisoned(8, 16)
    yield "nn", dg.bf16_gemm_nn, (calls.normal(8, 64), calls.normal(16, 64).T, d), [d]
    a, b, d = calls.einsum("fp8", 3, 2, 256, 256).tensors
    yield "einsum", dg.fp8_einsum, ("bhr,hdr->bhd", a.given, b.given, d), [d]
    tensors = calls.prenorm(3, 24, 128, 2).tensors
    yield "prenorm", dg.tf32_hc_prenorm_gemm, (*tensors, 2), tensors[2:]
    q, weights, kv, spans = calls.logits(3, 70).tensors
    yield "logits", dg.fp8_mqa_logits, (q, kv, weights, *spans), []
    yield (
        "moved logits",
        dg.fp8_fp4_mqa_logits,
        ((q, None), kv, weights, *spans, True, 64, torch.bfloat16),
        [],
    )
    q, weights, _, _, cache, table, lengths = calls.paged_logits(2, 2, 128).tensors
    schedule = dg.get_paged_mqa_logits_metadata(lengths, 64, 3)
    q, rest = q.view(2, 2, 64, 128), (cache.view(4, 64, 1, 132), weights, lengths, table, schedule, 128, True)
    yield "paged logits", dg.fp8_paged_mqa_logits, (q, *rest), []
    yield "paged logits of a pair", dg.fp8_fp4_paged_mqa_logits, ((q, None), *rest), []


def results_of(function, arguments, outputs):
    for each in outputs:
        each.fill_(torch.nan)
    result = function(*arguments)
    return [each.clone() for each in outputs or [result]]


class Case(plain.Case):
    """Runs with `backend` forced, or with the library's choice."""

    device, backend = "cuda", ""

    def setUp(self):
        super().setUp()
        self.enterContext(unittest.mock.patch.dict(os.environ, BILLFISH_BACKEND=self.backend))
        wgmma = self.device == "cuda" and self.backend != "sm80" and on_hopper()
        self.logits_tolerance = WGMMA_LOGITS_TOLERANCE if wgmma else 1e-5
        self.calls = Calls(self.device, self.logits_tolerance)

    def assert_right(self, call, result):
        for actual, expected, tolerance in call.comparisons(result):
            self.assert_rows_close(actual, expected, tolerance)

    def check(self, kind, *sizes, **more):
        with self.subTest(kind, sizes=sizes, **more):
            call = getattr(self.calls, kind)(*sizes, **more)
            self.assert_right(call, call.run())


def on_hopper():
    """As the library sees it, which with BILLFISH_AS_SM80 is not as torch does."""
    report = billfish.plan("fp8_block", 128, 128, device="cuda") if torch.cuda.is_available() else []
    return any(each.backend == "sm90" and each.verdict != "declined" for each in report)
