"""How a checkpoint stores a layer. vLLM's and SGLang's parameters have the names of its tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._formats import WHOLE_ROW, Encoding, encoding_with
from . import Obstacle
from .packing import Parameters
from .policy import odd_sizes


class Scheme(NamedTuple):
    format: str
    block: tuple[int, int]  # the rows and columns that share a scale
    values: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None
    unused: tuple[str, ...] = ()  # what the checkpoint also has, such as the scales of 4-bit activations
    fp8_activations: bool = False  # whether the checkpoint asks for them

    @property
    def encoding(self) -> Encoding:
        return encoding_with(self.format, self.block)

    @property
    def group(self) -> int:
        """A rank's part of a row must be a multiple of this."""
        return 32 if self.block[1] == WHOLE_ROW else self.block[1]

    @property
    def chosen_sides(self) -> tuple[int, ...]:
        """Those of the block that the format leaves to the checkpoint."""
        return {"fp8_block": self.block, "int4": (self.group,)}.get(self.format, ())

    def obstacles(
        self, settings: Mapping[str, Any], hidden: int, width: int, has_bias: bool
    ) -> list[Obstacle]:
        """To experts with these settings of a Packing, and this `width` on a rank."""
        width *= self.format != "mxfp4"  # its loaders can pad
        return [
            odd_sizes(hidden, width, *self.chosen_sides),
            (self.format == "int4" and width % self.group, "a rank's width that cuts their groups"),
            (settings.get("interleaved") and self.block[0] > 1, "gate and up in the same blocks"),
            (settings["weights_on_input"] and has_bias, "biases and routing weights on their input"),
        ]

    def dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
        """Of the values and the scales, in a model of this `dtype`."""
        return {
            "fp8_block": (torch.float8_e4m3fn, torch.float32),
            "fp8_row": (torch.float8_e4m3fn, torch.float32),
            "int4": (torch.int32, dtype),
            "mxfp4": (torch.uint8, torch.uint8),
            "mxfp8": (torch.float8_e4m3fn, torch.uint8),
            "nvfp4": (torch.uint8, torch.float8_e4m3fn),
        }[self.format]

    def parameters(self, prefix: str = "", bias: str | None = None) -> Parameters:
        global_scale = self.global_scale and prefix + self.global_scale
        divides = self.global_scale == "weight_global_scale"
        return Parameters(
            prefix + self.values, prefix + self.scales, bias and prefix + bias, global_scale, divides
        )


MXFP4 = Scheme("mxfp4", (1, 32))
MXFP8 = Scheme("mxfp8", (1, 32), fp8_activations=True)
FP8_ROW = Scheme("fp8_row", (1, WHOLE_ROW), fp8_activations=True)
MODELOPT_NVFP4 = Scheme("nvfp4", (1, 16), global_scale="weight_scale_2", unused=("input_scale",))
COMPRESSED_MXFP4 = MXFP4._replace(values="weight_packed")
COMPRESSED_NVFP4 = Scheme("nvfp4", (1, 16), "weight_packed", global_scale="weight_global_scale")


def fp8_block(block: Any, scales: str = "weight_scale_inv") -> Scheme | None:
    """Without a block, a matrix has one scale."""
    return Scheme("fp8_block", (block[0], block[1]), scales=scales, fp8_activations=True) if block else None


def int4(bits: int, symmetric: bool, group: int | None) -> Scheme | None:
    """compressed-tensors' packing. A group of None or -1 is a whole row."""
    block = 1, group if group and group > 0 else WHOLE_ROW
    return (
        Scheme("int4", block, "weight_packed", unused=("weight_shape",)) if bits == 4 and symmetric else None
    )


def compressed_tensors(weights: Any, inputs: Any = None) -> Scheme | None:
    """From its QuantizationArgs."""
    kind, group = (weights.type, weights.num_bits, weights.strategy), weights.group_size
    scheme = None
    if not weights.symmetric or weights.actorder == "group":
        return None
    if kind in (("int", 4, "group"), ("int", 4, "channel")) and inputs is None:
        scheme = int4(4, True, group)
    elif kind == ("float", 4, "tensor_group") and group == 16:
        scheme = COMPRESSED_NVFP4._replace(unused=() if inputs is None else ("input_global_scale",))
    elif kind[0] == "float" and kind[2] == "group" and group == 32:
        scheme = {4: COMPRESSED_MXFP4, 8: MXFP8}.get(weights.num_bits)
    elif kind == ("float", 8, "block"):
        scheme = fp8_block(weights.block_structure, "weight_scale")
    elif kind == ("float", 8, "channel"):
        scheme = FP8_ROW._replace(unused=() if inputs is None or inputs.dynamic else ("input_scale",))
    asks_for_fp8 = inputs is not None and (inputs.type, inputs.num_bits) == ("float", 8)
    return scheme and scheme._replace(fp8_activations=asks_for_fp8)
