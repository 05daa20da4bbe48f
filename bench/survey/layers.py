"""Linear layers, experts and routers."""

import ctypes
import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator

import billfish
import numpy as np
import torch
from billfish import Weight
from billfish._native import HOME, Owned
from billfish._tensors import aligned_bytes
from billfish.deep_gemm import own, utils
from billfish.engines.packing import Packing, Parameters
from billfish.selection import Activations
from billfish.weight import unstacked
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from ..compare import abi
from ..compare.job import Job, Shape
from ..compare.library import Library
from ..compare.subjects.billfish import Subject
from ..compare.weights import random_weights
from ..compare.workload import draw_routings
from ..direct.case import DEVICE, integers, normal
from .problem import EIGHT_BIT_TOLERANCE, Problem, Way, cold_calls, copies, on_each, widened

LIBRARY = HOME / "lib" / "libbillfish.so"
# Each with the types of activations that change its kernels.
FORMATS: dict[str, tuple[Activations, ...]] = {
    "fp8_block": ("exact", "fp8"),
    "mxfp4": ("exact", "fp8", "int8"),
    "nvfp4": ("exact",),
    "bf16": ("exact",),
}
BLOCKS = {"fp8_block": (128, 128), "mxfp4": (1, 32)}  # of the formats that engines and deep_gemm pass
MATRICES = ((640, 5120), (9216, 3328))
LINEAR_TOKENS = (3, 40, 200, 3000)
LAYERS = (
    Shape(3072, 1280, experts=40, top_k=4, limit=0.0),
    Shape(1536, 384, experts=160, top_k=8, limit=0.0),
)
EXPERTS_TOKENS = (2, 24, 300, 3000)
GROUP_ROWS = (3, 40, 300)
ROUTERS = ((96, 3072, 4), (384, 7168, 8))
ROUTER_TOKENS = (3, 200, 5000)


def chosen_backend() -> str:
    return next(each.backend for each in billfish.plan("mxfp4", 128, 128) if each.verdict == "chosen")


def _kinds(format: str) -> list[Activations]:
    """Before SM89 no backend takes fp8."""
    reports = {
        kind: billfish.plan(format, 128, 128, device=DEVICE, activations=kind) for kind in FORMATS[format]
    }
    return [kind for kind, report in reports.items() if any(each.verdict == "chosen" for each in report)]


def _weight(format: str, *shape: int) -> Weight:
    plain = normal(*shape).mul_(shape[-1] ** -0.5)
    return Weight(plain) if format == "bf16" else billfish.quantize(plain, format)


def _bytes(*weights: Weight) -> int:
    return sum(each.nbytes for weight in weights for each in weight.tensors().values())


def _adapted(*weights: Weight) -> tuple[Packing, torch.nn.Module]:
    """What the adapters of LMDeploy, vLLM and SGLang make of an engine's layer."""
    layer, names = torch.nn.Module(), [Parameters(f"values{i}", f"scales{i}") for i in range(len(weights))]
    for weight, name in zip(weights, names, strict=True):
        for field, tensor in zip(name, weight.tensors().values(), strict=False):
            setattr(layer, str(field), torch.nn.Parameter(tensor.clone(), requires_grad=False))
    packing = Packing(None, layer, names, BLOCKS[weights[0].format], torch.bfloat16)
    packing.pack(layer)
    return packing, layer


class _LinearInC:
    """Of block FP8."""

    def __init__(self, library: Library, weight: Weight) -> None:
        assert weight.scales is not None
        self._library, self._layer, self._features = library, ctypes.c_void_p(), weight.features
        sizes = {"features": weight.features, "k": weight.k}
        shape = abi.LinearShape(**sizes, encoding=abi.Encoding(abi.FP8_BLOCK, 128, 128))
        options = abi.Options(device=abi.Device(abi.CUDA if weight.values.is_cuda else abi.CPU))
        library.call("billfish_linear_create", shape, options, ctypes.byref(self._layer))
        self._owner = Owned(self._layer.value or 0, "billfish_layer_destroy")
        arrays = {name: each.data_ptr() for name, each in weight.tensors().items()}
        matrix = abi.Matrix(**sizes, **arrays, scales_dtype=abi.F32)
        library.call(
            "billfish_linear_prepare", self._layer, matrix, abi.Transfer(source_memory=abi.DEVICE_MEMORY)
        )

    def __call__(self, rows: Tensor) -> Tensor:
        size = ctypes.c_size_t()
        self._library.call(
            "billfish_layer_workspace_bytes", self._layer, ctypes.c_int64(len(rows)), ctypes.byref(size)
        )
        output, workspace = rows.new_empty(len(rows), self._features), aligned_bytes(size.value, rows.device)
        call = abi.Call(
            tokens=len(rows),
            input=rows.data_ptr(),
            output=output.data_ptr(),
            workspace=workspace.data_ptr(),
            workspace_bytes=size.value,
            stream=torch.cuda.current_stream().cuda_stream,
        )
        self._library.call("billfish_linear_run", self._layer, call)
        return output


def _operand(rows: Tensor, format: str) -> Tensor | tuple[Tensor, Tensor]:
    """deep_gemm's activations for weights of this format."""
    if format == "bf16":
        return rows
    values, scales = utils.per_token_cast_to_fp8(rows, True)
    return values, utils.get_mn_major_tma_aligned_tensor(scales)


def _published(function: str, rows: Tensor, weight: Weight, *layout: object) -> Way:
    """`function` is deep_gemm's, with {} where it names the types."""
    format, tensors = weight.format, list(weight.tensors().values())
    a, d = _operand(rows, format), rows.new_empty(*rows.shape[:-1], weight.features)
    gemm = getattr(own, function.format("bf16" if format == "bf16" else "fp8_fp4"))
    recipes = {"recipe_a": (1, 128), "recipe_b": BLOCKS[format]} if format in BLOCKS else {}
    if format == "mxfp4":
        tensors[0] = tensors[0].view(torch.int8)

    def run(*b: Tensor) -> Tensor:
        gemm(a, b[0] if format == "bf16" else b, d, *layout, **recipes)
        return d

    return Way(run, cold_calls(*tensors), tolerance=2e-2 if format == "bf16" else EIGHT_BIT_TOLERANCE)


def _tolerance(interface: str) -> float:
    return EIGHT_BIT_TOLERANCE if interface.endswith("8") else 2e-2


def linear() -> Iterator[Problem]:
    library = Library(LIBRARY)
    for (n, k), format in itertools.product(MATRICES, FORMATS):
        weight = _weight(format, n, k)
        size, plain = _bytes(weight), cold_calls(widened(**weight.tensors()))
        layers = {
            f"Linear, {kind}": copies(functools.partial(billfish.Linear, weight, activations=kind), size)
            for kind in _kinds(format)
        }
        if format == "fp8_block":
            layers["C"] = copies(functools.partial(_LinearInC, library, weight), size)
            adapted = copies(functools.partial(_adapted, weight), size)
            layers["adapters"] = [functools.partial(packing.run_linear, layer) for packing, layer in adapted]
        for m in LINEAR_TOKENS:
            rows = normal(m, k)
            ways = {name: on_each(each, rows, tolerance=_tolerance(name)) for name, each in layers.items()}
            if format != "nvfp4":
                ways["deep_gemm"] = _published("{}_gemm_nt", rows, weight)
            by_torch = Way(functools.partial(torch.nn.functional.linear, rows), plain)
            name = f"linear, {format}, {m} x {n} x {k}"
            yield Problem(name, size + 2 * m * (n + k), 2 * m * n * k, by_torch, ways)


def einsum() -> Iterator[Problem]:
    groups, (n, k) = 5, MATRICES[0]
    weight = _weight("fp8_block", groups * n, k)
    stacks = cold_calls(*(each.unflatten(0, (groups, -1)) for each in weight.tensors().values()))
    plain, layers = cold_calls(widened(*stacks[0])), []
    if importlib.util.find_spec("transformers"):
        from billfish.engines.transformers import GroupedLinear

        layers = copies(lambda: GroupedLinear(weight, groups), _bytes(weight))

    def problem(m: int) -> Problem:
        rows, d = normal(m, groups, k), normal(m, groups, n)
        values, scales = utils.per_token_cast_to_fp8(rows, False)
        a = values, utils.get_mn_major_tma_aligned_tensor(scales.transpose(0, 1)).transpose(0, 1)

        def run(*b: Tensor) -> Tensor:
            own.fp8_einsum("bhr,hdr->bhd", a, b, d)
            return d

        ways = {"deep_gemm": Way(run, stacks, tolerance=EIGHT_BIT_TOLERANCE)}
        if layers:
            ways["transformers"] = on_each(layers, rows)
        by_torch = Way(functools.partial(torch.einsum, "bhr,hdr->bhd", rows), plain)
        moved = _bytes(weight) + rows.nbytes + d.nbytes
        return Problem(f"einsum, {groups} of {m} x {n} x {k}", moved, 2 * d.numel() * k, by_torch, ways)

    return map(problem, LINEAR_TOKENS)


def _plain_experts(gate_up: Tensor, down: Tensor, rows: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    experts, order = ids.flatten().sort()
    every = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = grouped_mm(rows[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    outputs = grouped_mm(silu(gate) * up, down.mT, offs=ends)
    slots = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*ids.shape, -1)
    return torch.bmm(shares[:, None].to(slots.dtype), slots)[:, 0]


def _experts_of(shape: Shape, format: str) -> Iterator[Problem]:
    """Each call has its own routing, to the experts that have been idle the longest."""
    layers: dict[str, Callable[..., Tensor]] = {}
    in_c = None
    if format == "mxfp4":
        made = random_weights(shape, DEVICE)
        in_c = Subject(Job(shape, [], [], LIBRARY, False, DEVICE), made, chosen_backend(), fp8=False)
        stacks = [
            Weight(each.values, each.scales.view(torch.float8_e8m0fnu)) for each in (made.gate_up, made.down)
        ]
    else:
        sizes = (2 * shape.width, shape.hidden), (shape.hidden, shape.width)
        stacks = [_weight(format, shape.experts, *each) for each in sizes]
    matrices = iter(unstacked(stacks[0], stacks[1], interleaved=False))
    experts = list(map(billfish.Expert, matrices, matrices, matrices))
    for kind in _kinds(format):
        layers[f"Experts, {kind}"] = billfish.Experts(experts, activations=kind)
    if format in BLOCKS:
        packing, layer = _adapted(*stacks)
        layers["adapters"] = functools.partial(packing.run_experts, layer)
    plain = functools.partial(_plain_experts, *(widened(**each.tensors()) for each in stacks))
    # Before SM90, torch's grouped GEMM reads its offsets on the host.
    is_captured = torch.cuda.get_device_capability() >= (9, 0)
    for tokens, zipf in [*((each, False) for each in EXPERTS_TOKENS), (EXPERTS_TOKENS[-1], True)]:
        rows, routings = (
            normal(tokens, shape.hidden),
            draw_routings(shape, tokens, 16 if tokens < 16 else 3, zipf),
        )
        calls = [
            (rows, integers(ids), torch.tensor(shares, device=DEVICE))
            for ids, shares in zip(*routings, strict=True)
        ]
        ways = {name: Way(layer, calls, tolerance=_tolerance(name)) for name, layer in layers.items()}
        if in_c is not None:
            ways["C"] = Way(next(iter(in_c.variants(tokens).values())), calls)
        touched = np.mean([len(np.unique(ids)) for ids in routings[0]])
        layer_name = f"{shape.experts} of {shape.hidden} x {shape.width}"
        yield Problem(
            f"experts, {format}, {tokens}{' skewed' * zipf} on {layer_name}",
            _bytes(*stacks) * touched / shape.experts + 2 * rows.nbytes,
            6 * tokens * shape.top_k * shape.hidden * shape.width,
            Way(plain, calls, is_captured=is_captured),
            ways,
        )


def experts() -> Iterator[Problem]:
    for shape, format in itertools.product(LAYERS, FORMATS):
        yield from _experts_of(shape, format)


def grouped() -> Iterator[Problem]:
    """One projection of experts that all have the same number of rows, so that torch needs only bmm."""
    groups, n, k = LAYERS[0].experts, LAYERS[0].width, LAYERS[0].hidden

    def problem(weight: Weight, plain: Tensor, m: int) -> Problem:
        capacity = math.ceil(m / 128) * 128
        rows, places = normal(groups, capacity, k), torch.arange(capacity, device=DEVICE)
        ids = torch.where(places < m, torch.arange(groups, device=DEVICE)[:, None], -1).flatten().int()
        layouts = {"masked": (rows, integers([m] * groups), m), "contiguous": (rows.flatten(0, 1), ids)}
        ways = {
            f"deep_gemm, {name}": _published(f"m_grouped_{{}}_gemm_nt_{name}", a, weight, *layout)._replace(
                read=lambda d: d.view(groups, capacity, n)[:, :m]
            )
            for name, (a, *layout) in layouts.items()
        }
        by_torch = Way(torch.bmm, [(rows[:, :m], plain.mT)] * 4)
        name = f"grouped, {weight.format}, {groups} of {m} x {n} x {k}"
        return Problem(
            name, _bytes(weight) + 2 * groups * m * (n + k), 2 * groups * m * n * k, by_torch, ways
        )

    for format in (*BLOCKS, "bf16"):
        weight = _weight(format, groups, n, k)
        yield from map(functools.partial(problem, weight, widened(**weight.tensors())), GROUP_ROWS)


def _plain_router(top_k: int, rows: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(rows, weight).float().topk(top_k).values.softmax(-1)


def router() -> Iterator[Problem]:
    for count, hidden, top_k in ROUTERS:
        weight = _weight("bf16", count, hidden).values
        plain = cold_calls(weight)
        routers = [billfish.Router(each, top_k) for (each,) in plain]
        for m in ROUTER_TOKENS:
            rows = normal(m, hidden)
            # By their weights, which hardly change where rounding changes a choice.
            way = on_each(
                routers[-(4 if m > 1000 else 64) :],
                rows,
                read=lambda both: both[1].sort(descending=True)[0],
                tolerance=5e-2,
            )
            by_torch = Way(functools.partial(_plain_router, top_k, rows), plain[-len(way.calls) :])
            name = f"router, {m} x {count} x {hidden}"
            yield Problem(
                name, weight.nbytes + rows.nbytes, 2 * m * count * hidden, by_torch, {"Router": way}
            )
