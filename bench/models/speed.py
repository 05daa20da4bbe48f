"""Tokens a second and peak GPU memory of a random model, packed and on transformers' dequantised path."""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import billfish
import torch
import transformers

from . import random_model

# Rounding to bf16 sends a few tokens to other experts, so this is for the median token.
TOLERANCE = 3e-2
# transformers does not round V4's keys to FP8, which moves the logits by 4% and changes experts.
TOLERANCE_WITH_FP8_KEYS = 0.15
PATHS = {"billfish": "Billfish", "modules": "Packed, in transformers' modules", "dequantised": "Dequantised"}


def dequantised(folder: Path, device: str) -> Any:
    gpt_oss = transformers.AutoConfig.from_pretrained(folder).model_type == "gpt_oss"
    config = (transformers.Mxfp4Config if gpt_oss else transformers.FineGrainedFP8Config)(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=config, device_map=device
    )
    model.model.norm.bfloat16()  # transformers 5.17 keeps DeepSeek-V4's in float32, and then fails on it
    return model


def seconds(work: Callable[[], torch.Tensor], rounds: int) -> float:
    """The median, after a run to warm up."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def peak_gib() -> str:
    """Since the last call."""
    if not torch.cuda.is_initialized():
        return ""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak / 2**30:.1f}"


def measure(path: str, folder: Path, arguments: argparse.Namespace) -> torch.Tensor:
    """Prints a row, and returns the logits of a prompt."""
    gc.collect()
    peak_gib()
    load = dequantised if path == "dequantised" else billfish.from_pretrained
    model = load(folder, device=arguments.device)
    if path == "modules":
        vars(model.model).pop("billfish", None)
    loading = peak_gib()
    generator = torch.Generator().manual_seed(1)

    def tokens(*shape: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, shape, generator=generator).to(arguments.device)

    def generating(prompts: torch.Tensor, count: int) -> float:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        mask = torch.ones_like(prompts)
        return seconds(lambda: model.generate(prompts, attention_mask=mask, **settings), arguments.rounds)

    prompt, count = tokens(1, arguments.prompt), arguments.new_tokens
    prefill = arguments.prompt / seconds(lambda: model(prompt, logits_to_keep=1).logits, arguments.rounds)
    # All that generate does after the first token, recording a graph included.
    step = (generating(prompt, 1 + count) - generating(prompt, 1)) / count
    rates = [batch * count / generating(tokens(batch, 8), count) for batch in arguments.batches]
    cells = [PATHS[path], f"{prefill:.0f}", f"{1e3 * step:.2f}", *(f"{rate:.0f}" for rate in rates)]
    print(f"| {' | '.join(cells)} | {loading} | {peak_gib()} |", flush=True)
    return model(prompt[:, :256]).logits[0].float().cpu()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=random_model.MODELS, default="deepseek-v4-flash")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument(
        "--config", type=json.loads, default={}, help="changes to the model's config, in JSON"
    )
    parser.add_argument("--folder", type=Path, help="keeps the model; one that is there already is used")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompt", type=int, default=1024, help="tokens of the prefill")
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 32], help="sequences that generate at once"
    )
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--paths", choices=PATHS, nargs="+", help="by default all that the model has")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch has no GPU; --device cpu runs without one")

    with tempfile.TemporaryDirectory() as scratch:
        folder, device = arguments.folder or Path(scratch), arguments.device
        if not (folder / "config.json").exists():
            random_model.write(arguments.model, folder, arguments.layers, device, arguments.config)
        hardware = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        print(f"{arguments.model} on {hardware}, {versions}\n")
        columns = [
            "Prefill",
            "Then, ms a token",
            *(f"Generating {batch}" for batch in arguments.batches),
            "GiB loading",
            "GiB running",
        ]
        print(f"| Path | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        is_v4 = arguments.model == "deepseek-v4-flash"
        paths = arguments.paths or [path for path in PATHS if is_v4 or path != "modules"]
        logits = {path: measure(path, folder, arguments) for path in paths}
    if (theirs := logits.pop("dequantised", None)) is None:
        return 0
    print()
    failed = False
    for path, ours in logits.items():
        error = ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median().item()
        print(
            f"{PATHS[path]}: the median token's logits differ by {error:.2%} of the dequantised ones' norm."
        )
        failed |= not error < (TOLERANCE_WITH_FP8_KEYS if is_v4 and path == "billfish" else TOLERANCE)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
