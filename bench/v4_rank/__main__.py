"""Times one tensor-parallel rank of DeepSeek-V4 in LMDeploy, with random weights and no communication.

BILLFISH_BACKEND=sm80 python3 -m bench.v4_rank [--model pro --tp 16] [--profile]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdeploy
import torch
from billfish import ops
from billfish.engines.lmdeploy import enable
from billfish.v4 import BLOCK
from lmdeploy.pytorch.config import DistConfig
from lmdeploy.pytorch.distributed import DistContext, get_dist_manager
from torch import Tensor, distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from ..models import random_model
from .worker import Request, Worker

MODELS: dict[str, dict[str, Any]] = {
    "flash": {"num_hidden_layers": 43, "num_hash_layers": 3},
    "pro": {
        "num_hidden_layers": 61, "num_hash_layers": 3, "compress_ratios": [128, 128] + [4, 128] * 29 + [4],
        "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16,
        "index_topk": 1024, "moe_intermediate_size": 3072, "n_routed_experts": 384,
        "routed_scaling_factor": 2.5,
    },
    "tiny": random_model.V4_TINY | {"num_hidden_layers": 5},
}  # fmt: skip
CHUNK = 8192  # LMDeploy's max_prefill_token_num
STEPS, REPEATS = 16, 5


def random_tensors(config: dict[str, Any], device: str) -> Iterator[tuple[str, Tensor]]:
    """Layers of a kind get the same values, which saves time and changes no access to memory."""
    source, kinds = random_model._V4Tensors(config, device, seed=0), defaultdict(list)
    yield from source.ends().items()
    for layer in range(config["num_hidden_layers"]):
        kinds[config["compress_ratios"][layer], layer < config["num_hash_layers"]].append(layer)
    for layers in kinds.values():
        tensors = {name.split(".", 2)[2]: each for name, each in source.layer(layers[0]).items()}
        for layer in layers:
            yield from ((f"layers.{layer}.{name}", each) for name, each in tensors.items())
        del tensors


def pretend_to_be_a_rank(ranks: int) -> DistContext:
    """Collectives do nothing, but a gather fills its output with copies of this rank's part."""
    if ranks > 1:
        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    context = DistContext.build(dist_config=DistConfig())
    context.dist_config = DistConfig(tp=ranks)
    context.attn_tp_group.gpu_group = distributed.group.WORLD
    return context


class Bench:
    def __init__(self, worker: Worker, ranks: int, profile: bool) -> None:
        self._worker, self._profile = worker, profile
        # Other ranks would supply the embeddings of other tokens.
        self._vocabulary = worker.model.config.vocab_size // ranks

    def requests(self, count: int, tokens: int) -> list[Request]:
        blocks = -(-tokens // BLOCK)
        order = (1 + torch.randperm(count * blocks)).view(count, blocks)
        return [Request(1 + number, each) for number, each in enumerate(order.tolist())]

    def _step(self, inputs: Any) -> Tensor:
        hidden = self._worker.forward(inputs)
        with torch.inference_mode():
            return self._worker.model.get_logits(hidden if inputs.is_decoding else hidden[:, -1:])

    def _chunks(self, request: Request, tokens: int) -> list[Any]:
        prompt = torch.randint(self._vocabulary, (tokens,))
        return [self._worker.inputs([request], [chunk], False) for chunk in prompt.split(CHUNK)]

    def _seconds(self, steps: list[Any]) -> float:
        """The host runs ahead of the GPU, as it does in the engine."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for inputs in steps:
            logits = self._step(inputs)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if not logits.isfinite().all() or not logits.any():
            raise RuntimeError("the logits are not finite, or are all zero")
        return seconds

    def decode(self, streams: int, context: int) -> None:
        requests = self.requests(streams, context + STEPS * (REPEATS + 2) + 1)
        for request in requests:
            self._seconds(self._chunks(request, context))

        def steps(count: int, is_decoding: bool = True) -> list[Any]:
            tokens = torch.randint(self._vocabulary, (count, streams, 1))
            return [self._worker.inputs(requests, list(each), is_decoding) for each in tokens]

        experts = self._experts_read(steps(1, is_decoding=False))
        self._seconds(steps(STEPS))  # captures the graph
        times = [1e3 * self._seconds(steps(STEPS)) / STEPS for _ in range(REPEATS)]
        kernels = self._kernels(steps(4))
        print(
            f"Decode, {streams} x {context} tokens: {statistics.median(times):.2f} ms a step "
            f"({min(times):.2f} to {max(times):.2f}), {sum(map(len, kernels.values())) / 4:.0f} launches, "
            f"{experts:.1f} experts read in a layer"
        )
        self._show(kernels, 4)

    def prefill(self, tokens: int) -> None:
        def chunks() -> list[Any]:
            return self._chunks(self.requests(1, tokens)[0], tokens)

        self._seconds(chunks()[-1:])  # lets the allocator grow
        torch.cuda.reset_peak_memory_stats()
        times = [self._seconds(chunks()) for _ in range(3)]
        spare = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**30
        print(
            f"Prefill of {tokens} tokens: {statistics.median(times):.3f} s "
            f"({min(times):.3f} to {max(times):.3f}), with {spare:.2f} GiB of activations"
        )
        if self._profile:
            self._show(self._kernels(chunks()), 1)

    def _experts_read(self, steps: list[Any]) -> float:
        counts: list[int] = []

        def count(_module: object, inputs: tuple[Tensor, ...]) -> None:
            counts.append(len(inputs[1].unique()))

        hooks = [layer.moe.experts.register_forward_pre_hook(count) for layer in self._worker.model.layers]
        self._seconds(steps)
        for hook in hooks:
            hook.remove()
        return statistics.mean(counts)

    def _kernels(self, steps: list[Any]) -> dict[str, list[float]]:
        """The microseconds by which each launch moved the end of all work, since a kernel may start early."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for inputs in steps:
                self._step(inputs)
            torch.cuda.synchronize()
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            profile.export_chrome_trace(file.name)
            events = json.loads(Path(file.name).read_text())["traceEvents"]
        launches = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
        kernels, end = defaultdict(list), 0.0
        for each in sorted(launches, key=lambda each: each["ts"] + each["dur"]):
            name = (
                each["name"]
                .removeprefix("void ")
                .replace("billfish::", "")
                .replace("(anonymous namespace)::", "")
            )
            grid = "" if len(steps) > 4 else " grid " + "x".join(map(str, each["args"].get("grid", ())))
            kernels[name[:110] + grid].append(each["ts"] + each["dur"] - max(end, each["ts"]))
            end = each["ts"] + each["dur"]
        return kernels

    def _show(self, kernels: dict[str, list[float]], steps: int) -> None:
        if self._profile:
            print(f"{'µs':>10} {'launches':>8} {'µs each':>8}")
            for name, times in sorted(kernels.items(), key=lambda each: -sum(each[1]))[:32]:
                total, launches = sum(times) / steps, len(times) / steps
                print(f"{total:10.0f} {launches:8.0f} {statistics.mean(times):8.1f}  {name}")
            print(f"{sum(map(sum, kernels.values())) / steps:10.0f} in all\n")


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="flash")
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--context", type=int, default=4096, help="of each stream")
    parser.add_argument("--prefill", type=int, nargs="*", default=[65536])
    parser.add_argument("--session-len", type=int, default=1 << 20, help="as for the server")
    parser.add_argument("--no-pdl", action="store_true", help="kernels do not overlap, as before SM90")
    parser.add_argument("--profile", action="store_true", help="also list the kernels")
    return parser.parse_args(argv)


def loaded_worker(arguments: argparse.Namespace, device: str = "cuda") -> Worker:
    """Its cache holds a whole session, as a server's does, so a graph is sized for that."""
    config, streams = random_model.v4_config(**MODELS[arguments.model]), max([1, *arguments.streams])
    tokens = max(arguments.session_len, streams * (arguments.context + 2 * BLOCK))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = {"session_len": arguments.session_len, "num_gpu_blocks": tokens // BLOCK + 2}
        worker = Worker(Path(folder), device, max_batch_size=streams, **settings)
    worker.model.load_weights(random_tensors(config, device))
    worker.model.update_weights()
    return worker


def main() -> None:
    arguments = parse()
    if not torch.cuda.is_available():
        raise SystemExit("torch has no GPU")
    enable()
    ops.set_pdl(not arguments.no_pdl)
    torch.manual_seed(0)
    get_dist_manager().set_context(pretend_to_be_a_rank(arguments.tp))
    worker = loaded_worker(arguments)
    torch.cuda.synchronize()
    weights = sum(each.nbytes for each in worker.model.parameters())
    held = torch.cuda.memory_allocated() - worker.blocks.nbytes - worker.states.nbytes
    print(f"One of {arguments.tp} ranks of {arguments.model} on {torch.cuda.get_device_name()}, ", end="")
    print(
        f"LMDeploy {lmdeploy.__version__}: {weights / 2**30:.2f} GiB of weights, {held / 2**30:.2f} GiB held"
    )
    bench = Bench(worker, arguments.tp, arguments.profile)
    with torch.cuda.stream(worker.stream):
        for streams in arguments.streams:
            bench.decode(streams, arguments.context)
        for tokens in arguments.prefill:
            bench.prefill(tokens)


if __name__ == "__main__":
    main()
