"""Random MXFP4 experts in the published layout. Every process makes the same ones."""

import math
from dataclasses import dataclass

import torch

from .job import Shape

BLOCK = 32
E2M1 = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
# Root mean squares: of evenly drawn codes, and of a factor drawn evenly from 1, 2, 4 and 8.
E2M1_RMS = 2.926
SCALE_SPREAD_RMS = 4.61


class Projection:
    def __init__(self, experts: int, features: int, k: int, bias: bool, generator: torch.Generator) -> None:
        source = {"generator": generator, "device": generator.device}
        self.features = features
        self.k = k
        self.values = torch.empty((experts, features, k // 2), dtype=torch.uint8, device=generator.device)
        for expert in self.values:
            expert.random_(0, 256, generator=generator)
        # Outputs then have about the inputs' variance.
        lowest = 127 - round(math.log2(math.sqrt(k) * E2M1_RMS * SCALE_SPREAD_RMS))
        self.scales = torch.randint(
            lowest, lowest + 4, (experts, features, k // BLOCK), dtype=torch.uint8, **source
        )
        self.bias = (0.5 * torch.randn((experts, features), **source)).bfloat16() if bias else None
        pairs = [(E2M1[byte % 16], E2M1[byte // 16]) for byte in range(256)]
        self._pairs = torch.tensor(pairs, device=generator.device).flatten()
        self._powers = torch.tensor([2.0 ** (code - 127) for code in range(255)], device=generator.device)

    def decode(self, expert: int) -> torch.Tensor:
        """One expert's [features, k] weights in float32, which holds them exactly."""
        # As one 8-byte word, a pair takes a single look-up.
        values = self._pairs.view(torch.int64)[self.values[expert].int()].view(torch.float32)
        scales = self._powers[self.scales[expert].int()]
        return (values.view(self.features, -1, BLOCK) * scales[..., None]).flatten(1)


@dataclass(frozen=True)
class Weights:
    gate_up: Projection  # gate's rows, then up's
    down: Projection


def random_weights(shape: Shape, device: str) -> Weights:
    generator = torch.Generator(device).manual_seed(1)
    return Weights(
        Projection(shape.experts, 2 * shape.width, shape.hidden, shape.gpt_oss, generator),
        Projection(shape.experts, shape.hidden, shape.width, shape.gpt_oss, generator),
    )
