"""Times LMDeploy's own MoE layer classes, on its Triton kernels and on Billfish. It needs a GPU."""

import argparse
import os
import statistics
import sys
from collections.abc import Callable

import billfish
import lmdeploy
import torch
from billfish.engines.lmdeploy import enable
from lmdeploy.pytorch.nn.moe.blocked_fp8 import FusedMoEBlockedF8
from lmdeploy.pytorch.nn.moe.v4_fp4 import FusedMoEV4FP4

from .compare.job import MODELS, Shape
from .compare.stopwatch import Stopwatch
from .compare.workload import draw_routings

SHAPES = {
    "deepseek-v4-flash": MODELS["deepseek-v4-flash"],
    "qwen3-30b-fp8": Shape(hidden=2048, width=768, experts=128, top_k=8, limit=0.0),
}
SUBJECTS = {
    "LMDeploy": {"BILLFISH_LAYERS": "linear"},
    "Billfish, `exact`": {"BILLFISH_LAYERS": "experts", "BILLFISH_ACTIVATIONS": "exact"},
    "Billfish, `fp8`": {"BILLFISH_LAYERS": "experts", "BILLFISH_ACTIVATIONS": "fp8"},
}
TOLERANCE = 0.1  # two ways to round activations to e4m3 differ by about half of this


def loaded_layer(model: str) -> Callable[..., torch.Tensor]:
    shape, device = SHAPES[model], torch.device("cuda")
    sizes = shape.hidden, shape.width, shape.experts, shape.top_k
    if model == "deepseek-v4-flash":
        layer = FusedMoEV4FP4(*sizes, swiglu_limit=shape.limit, device=device)
    else:
        layer = FusedMoEBlockedF8(*sizes, dtype=torch.bfloat16, device=device)
    torch.manual_seed(0)
    for stack, k in ((layer.gate_up, shape.hidden), (layer.down, shape.width)):
        for values, scales in zip(*stack.parameters(), strict=True):
            plain = torch.randn(len(values), k, device=device, dtype=torch.bfloat16) / k**0.5
            weight = billfish.quantize(plain, "mxfp4" if values.dtype == torch.int8 else "fp8_block")
            values.copy_(weight.values.view(values.dtype))
            scales.copy_(weight.scales)
    layer.update_weights()
    return lambda rows, ids, weights: layer(rows, weights, ids)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="deepseek-v4-flash")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024, 4096, 8192])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch has no GPU")
    enable()
    shape, stopwatch, layers = SHAPES[arguments.model], Stopwatch(), {}
    for name, variables in SUBJECTS.items():
        os.environ.update(variables)
        layers[name] = loaded_layer(arguments.model)

    print(f"{arguments.model} on {torch.cuda.get_device_name()}, LMDeploy {lmdeploy.__version__}, in µs\n")
    print(f"| Tokens | {' | '.join(SUBJECTS)} |\n|--:|{'--:|' * len(SUBJECTS)}")
    speedups, difference = [], 0.0
    for tokens in arguments.tokens:
        rows = torch.randn(tokens, shape.hidden, device="cuda", dtype=torch.bfloat16)
        routings = zip(*draw_routings(shape, tokens, min(max(256 // tokens, 4), 64), zipf=False), strict=True)
        calls = [
            (rows, torch.tensor(ids).long().cuda(), torch.tensor(weights).cuda()) for ids, weights in routings
        ]
        times, outputs = zip(*(stopwatch.time(layer, calls, 9) for layer in layers.values()), strict=True)
        theirs = outputs[0].float()
        errors = torch.stack([(ours - theirs).norm() / theirs.norm() for ours in outputs[1:]])
        difference = max(difference, errors.nan_to_num(torch.inf).max().item())
        speedups.append([times[0] / each for each in times])
        print(f"| {tokens} | {' | '.join(f'{each:.0f}' for each in times)} |", flush=True)
    means = [f"{statistics.geometric_mean(each):.2f}x" for each in zip(*speedups, strict=True)]
    print(f"| Geometric mean | {' | '.join(means)} |\n")
    print(f"Outputs differ by at most {difference:.1%} of their norm.")
    return int(difference > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
