"""The speed of experts' forward and backward passes, and a training step's peak memory, packed and in bf16.

python3 -m bench.training [--tiny] [--device cuda]

The shapes are gpt-oss-120b's, and need a GPU of 80 GB. --tiny only tries the script, and runs anywhere.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import billfish
import peft
import torch
import transformers
from billfish.ops.widening import Widener
from torch import Tensor

from .models import random_model, tuning

TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_local_experts": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}
RANK = 16


def milliseconds(run: Callable[[], object], device: str, repeats: int) -> float:
    """The median by the host's clock, which counts any wait for the host too."""
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        run()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:])


class Widened:
    """The same experts on bf16 weights, with torch's grouped GEMMs and autograd."""

    def __init__(self, gate_up: billfish.Weight, down: billfish.Weight, limit: float) -> None:
        self.gate_up, self.down = billfish.dequantize(gate_up), billfish.dequantize(down)
        self.gate_up_bias, self.down_bias, self.limit = (
            gate_up.tensors()["bias"],
            down.tensors()["bias"],
            limit,
        )

    def sort(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        experts, slots = ids.flatten().sort()
        numbers = torch.arange(len(self.down), device=ids.device)
        return experts, slots, torch.searchsorted(experts, numbers, right=True, out_int32=True)

    def __call__(self, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts, slots, ends = self.sort(ids)
        products = torch._grouped_mm(input[slots // ids.shape[1]], self.gate_up.mT, ends)
        gate, up = (products + self.gate_up_bias[experts]).chunk(2, -1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        rows = torch._grouped_mm(gate * (1.702 * gate).sigmoid() * (up + 1), self.down.mT, ends)
        rows = (rows + self.down_bias[experts]) * weights.flatten()[slots, None].to(rows.dtype)
        return torch.empty_like(rows).index_copy(0, slots, rows).unflatten(0, ids.shape).sum(1)

    def gemms(self, ids: Tensor) -> Callable[[], object]:
        """The four that those passes have, and nothing else."""
        ends = self.sort(ids)[2]
        matrices = self.gate_up.mT, self.down.mT, self.down, self.gate_up
        inputs = [each.new_empty(ids.numel(), each.shape[1]).normal_() for each in matrices]
        return lambda: [torch._grouped_mm(*pair, ends) for pair in zip(inputs, matrices, strict=True)]


def speed(config: Any, tokens: int, device: str, repeats: int) -> None:
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def stack(features: int, k: int) -> billfish.Weight:
        weight = billfish.quantize(normal(count, features, k).div_(k**0.5), "mxfp4")
        return replace(weight, bias=normal(count, features) / 8)

    gate_up, down = stack(2 * width, hidden), stack(hidden, width)
    roles = gate_up.rows(0, width).unbind(), gate_up.rows(width).unbind(), down.unbind()
    experts = [billfish.Expert(*each) for each in zip(*roles, strict=True)]
    packed = billfish.Experts(experts, gating="gpt_oss", limit=config.swiglu_limit)
    widened = Widened(gate_up, down, config.swiglu_limit)
    logits, ids = torch.randn(tokens, count, device=device).topk(config.num_experts_per_tok)
    inputs = [normal(tokens, hidden).requires_grad_(), logits.softmax(-1).requires_grad_()]
    of_output = normal(tokens, hidden)
    shapes = (RANK, hidden), (2 * width, RANK), (RANK, width), (hidden, RANK)
    lora = [(normal(count, *shape).float() / 64).requires_grad_() for shape in shapes]

    def passes(layer: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        gradients: tuple[Tensor, ...] = torch.autograd.grad(
            layer(inputs[0], ids, inputs[1]), inputs, of_output
        )
        return gradients

    def with_lora() -> object:
        output = packed(inputs[0], ids, inputs[1], lora=billfish.ops.Lora(*lora))
        return torch.autograd.grad(output, inputs + lora, of_output)

    for name, ours, theirs in zip(("input", "weights"), passes(packed), passes(widened), strict=True):
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        if not error < 0.02:
            raise SystemExit(f"the gradients of the {name} differ by {error:.1%}")

    def timed(name: str, run: Callable[[], object]) -> float:
        print(f"{name:<52}{(taken := milliseconds(run, device, repeats)):9.2f} ms", flush=True)
        return taken

    print(f"{count} experts of {hidden} x {width}, {tokens} tokens, on {packed.backend}")
    own = timed("packed: forward and backward", lambda: passes(packed))
    timed("packed: forward", torch.no_grad()(lambda: packed(inputs[0], ids, inputs[1])))
    timed(f"packed: forward and backward with LoRA of rank {RANK}", with_lora)
    widener, numbers = (
        Widener(packed.storage, packed.spec, torch.bfloat16),
        torch.arange(count, device=device).int(),
    )
    taken = timed(
        "packed: widening every expert, 16 at a time",
        lambda: [widener.widen(0, projection, some) for some in numbers.split(16) for projection in (0, 1)],
    )
    moved = packed.storage.nbytes + 3 * count * hidden * width * widener.dtype.itemsize
    whole = timed("bf16: forward and backward", lambda: passes(widened))
    gemms = timed("bf16: their four grouped GEMMs alone", widened.gemms(ids))
    print(f"Widening moves {moved / taken / 1e6:.0f} GB/s.")
    print(
        f"Packed takes {own / whole:.2f} times as long as bf16, and {own / gemms:.2f} times its GEMMs alone."
    )
    print("The target is 1.3 on an H100 or H200.\n")


def peak_bytes(folder: Path, is_packed: bool, tokens: int, device: str) -> int:
    """Of two steps of AdamW with gradient checkpointing. On the CPU it is the whole process's peak."""
    if is_packed:
        model = billfish.from_pretrained(folder, device=device)
    else:
        config = transformers.AutoConfig.from_pretrained(folder)
        del config.quantization_config
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, tuning.lora_settings()).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=device)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return int(torch.cuda.max_memory_allocated())


def in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--tokens", type=int, help="for the speed: 4096 by default")
    parser.add_argument("--step-tokens", type=int, help="for the memory: 1024 by default")
    parser.add_argument("--layers", type=int, default=4, help="for the memory")
    parser.add_argument("--only", choices=("speed", "memory"))
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    changes, device = TINY if arguments.tiny else {}, arguments.device
    tokens = arguments.tokens or (64 if arguments.tiny else 4096)
    step_tokens = arguments.step_tokens or tokens // 4
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}",
        flush=True,
    )
    if arguments.only != "memory":
        speed(transformers.AutoConfig.for_model("gpt_oss", **changes), tokens, device, arguments.repeats)
    if arguments.only == "speed":
        return
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_own_process(random_model.write, "gpt-oss-120b", folder, arguments.layers, device, changes)
        packed, plain = (
            in_own_process(peak_bytes, folder, each, step_tokens, device) for each in (True, False)
        )
    print(f"A step of {arguments.layers} layers and {step_tokens} tokens, with LoRA on attention and experts")
    print(f"Peak: {packed / 2**30:.2f} GiB packed, {plain / 2**30:.2f} GiB in bf16, so {packed / plain:.0%}.")
    print("The target is 40% at true widths.")


if __name__ == "__main__":
    main()
