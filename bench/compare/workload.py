"""The calls of one point: an input, a routing for each call, and what the last call must give."""

import math

import numpy as np
import torch

from .job import Job, Shape
from .oracle import Oracle
from .weights import Weights


def draw_routings(shape: Shape, tokens: int, calls: int, zipf: bool) -> tuple[np.ndarray, np.ndarray]:
    """Ids and weights, both [calls, tokens, top_k]."""
    random = np.random.default_rng(1)
    ranks = np.arange(1, shape.experts + 1) if zipf else 1
    ring = random.permutation(shape.experts)
    ids = np.empty((calls, tokens, shape.top_k), np.int32)
    for call in ids:
        # The first to arrive in a race of exponentials are a draw without replacement.
        arrivals = random.standard_exponential((tokens, shape.experts), np.float32) * ranks
        drawn = np.argpartition(arrivals, shape.top_k - 1)[:, : shape.top_k]
        # They are renamed to the experts that have been idle the longest, which no cache holds.
        touched = random.permutation(np.unique(drawn))
        names = np.empty(shape.experts, np.int32)
        names[touched] = ring[: len(touched)]
        ring = np.roll(ring, -len(touched))
        call[:] = names[drawn]
    return ids, (random.uniform(0.5, 1.5, ids.shape) / shape.top_k).astype(np.float32)


class Workload:
    def __init__(self, job: Job, weights: Weights, routing: str, tokens: int) -> None:
        calls = min(max(256 // tokens, 4), 64)
        ids, shares = draw_routings(job.shape, tokens, calls, routing == "zipf")
        generator = torch.Generator(job.device).manual_seed(2)
        inputs = torch.randn((tokens, job.shape.hidden), generator=generator, device=job.device).bfloat16()
        # A tensor for each routing, since Triton compiles anew for a pointer that is less aligned.
        self.calls = [
            (
                inputs,
                torch.tensor(ids[call], device=job.device),
                torch.tensor(shares[call], device=job.device),
            )
            for call in range(calls)
        ]
        self._sampled = sorted({0, tokens // 2, tokens - 1})
        choices = [
            list(zip(ids[-1, token].tolist(), shares[-1, token].tolist(), strict=True))
            for token in self._sampled
        ]
        self.oracle = Oracle(job.shape, weights, inputs[self._sampled], choices)

    def error(self, output: torch.Tensor, activations: str) -> float:
        """Of the last call's output."""
        return self.oracle.error(output[self._sampled], activations) if output.isfinite().all() else math.inf
