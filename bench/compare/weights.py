"""Random experts in a format's published layout. Every process makes the same ones."""

import math
from dataclasses import dataclass

import torch

from .job import FORMATS, Shape

NIBBLES = {
    "e2m1": [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)],
    "int4": [code - 8.0 for code in range(16)],
}
# Root mean squares: of evenly drawn codes, and of a factor drawn evenly from 1, 2, 4 and 8.
CODES_RMS = {"e2m1": 2.926, "int4": 4.637, "e4m3": 99.7}
SCALE_SPREAD_RMS = 4.61


class Projection:
    """`values` are bytes, and so are e8m0 `scales`."""

    def __init__(self, shape: Shape, features: int, k: int, generator: torch.Generator) -> None:
        source = {"generator": generator, "device": generator.device}
        self.format = format = FORMATS[shape.format]
        self.features = features
        self.k = k
        self.block = format.block_rows, format.block_k or k
        row_bytes = k if format.codes == "e4m3" else k // 2
        self.values = torch.empty(
            (shape.experts, features, row_bytes), dtype=torch.uint8, device=generator.device
        )
        for expert in self.values:
            expert.random_(0, 256, generator=generator)
            if format.codes == "e4m3":
                expert.masked_fill_(expert & 0x7F == 0x7F, 0)  # NaNs
        # Outputs then have about the inputs' variance.
        lowest = 127 - round(math.log2(math.sqrt(k) * CODES_RMS[format.codes] * SCALE_SPREAD_RMS))
        grid = shape.experts, features // self.block[0], k // self.block[1]
        self.scales = torch.randint(lowest, lowest + 4, grid, dtype=torch.uint8, **source)
        self._powers = torch.tensor([2.0 ** (code - 127) for code in range(255)], device=generator.device)
        if format.scales != "float8_e8m0fnu":
            exponents, self.scales = self.scales, self.scales.to(getattr(torch, format.scales))
            for expert, own in zip(self.scales, exponents, strict=True):
                expert.copy_(self._powers[own.int()] * (0.75 + 0.5 * torch.rand(own.shape, **source)))
        self.bias = (
            (0.5 * torch.randn((shape.experts, features), **source)).bfloat16() if shape.gpt_oss else None
        )
        if nibbles := NIBBLES.get(format.codes):
            pairs = [(nibbles[byte % 16], nibbles[byte // 16]) for byte in range(256)]
            self._pairs = torch.tensor(pairs, device=generator.device).flatten()

    def decode(self, expert: int) -> torch.Tensor:
        """One expert's [features, k] weights in float32, which rounds only those with float32 scales."""
        if self.format.codes == "e4m3":
            values = self.values[expert].view(torch.float8_e4m3fn).float()
        else:
            # As one 8-byte word, a pair takes a single look-up.
            values = self._pairs.view(torch.int64)[self.values[expert].int()].view(torch.float32)
        scales = self.scales[expert]
        scales = self._powers[scales.int()] if scales.dtype == torch.uint8 else scales.float()
        blocks = values.view(len(scales), self.block[0], -1, self.block[1])
        return (blocks * scales[:, None, :, None]).view(self.features, self.k)


@dataclass(frozen=True)
class Weights:
    gate_up: Projection  # gate's rows, then up's
    down: Projection


def random_weights(shape: Shape, device: str) -> Weights:
    generator = torch.Generator(device).manual_seed(1)
    return Weights(
        Projection(shape, 2 * shape.width, shape.hidden, generator),
        Projection(shape, shape.hidden, shape.width, generator),
    )
