"""Which of a checkpoint's tensors Billfish takes, and the way from its modules back to them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from safetensors import safe_open

from ..experts import Expert, Experts
from ..weight import Weight

Tensors = dict[str, torch.Tensor]

_PACKED = ("F8_E4M3", "U8", "I8", "F4")
_UNQUANTIZED = ("BF16", "F16", "F32", "F64", "I64", "BOOL")
_VALUES = re.compile(r"(.*)\.weight(_packed)?")
_ROUTED = re.compile(r"((?:.*\.)?layers\.(\d+)\.(?:ffn|mlp)\.experts)\..*")
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class Names:
    """Of the tensors that a Weight came from."""

    values: str
    scales: str | None
    global_scale: str | None
    bias: str

    @staticmethod
    def of(weight: Weight) -> "Names":
        return Names(
            weight.name,
            weight.scales_name,
            weight.global_scale_name,
            weight.name.rpartition(".")[0] + ".bias",
        )


class PackedTensors:
    """Reads only the files' headers."""

    def __init__(self, files: Iterable[str]) -> None:
        self._headers: dict[str, tuple[str, str, list[int]]] = {}  # file, dtype and shape
        for file in files:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is not iterable)
                    entry = opened.get_slice(key)
                    self._headers[key] = file, entry.get_dtype(), entry.get_shape()
        self.experts: dict[int, str] = {}  # the prefix of each layer's routed ones, if they are packed
        self.linears: list[str] = []
        self._keys: dict[str, list[str]] = defaultdict(list)
        for key, (_, dtype, _) in self._headers.items():
            routed, values = _ROUTED.fullmatch(key), _VALUES.fullmatch(key)
            self._keys[routed[1] if routed else key.rpartition(".")[0]].append(key)
            if dtype in _PACKED and routed:
                self.experts[int(routed[2])] = routed[1]
            elif dtype in _PACKED and values:
                self.linears.append(values[1])

    def quantized_beside(self, prefixes: set[str]) -> list[str]:
        """The tensors outside those prefixes whose dtypes may hold codes."""
        return [
            key
            for prefix, keys in self._keys.items()
            if prefix not in prefixes
            for key in keys
            if self._headers[key][1] not in _UNQUANTIZED
        ]

    def read_unused(self, prefix: str, used: Iterable[Names]) -> Tensors:
        """Small things, such as calibrated input scales, which have to be saved again."""
        taken = {name for names in used for name in vars(names).values()}
        unused: dict[str, list[str]] = defaultdict(list)
        for key in set(self._keys[prefix]) - taken:
            unused[self._headers[key][0]].append(key)
        tensors: Tensors = {}
        for file, keys in unused.items():
            with safe_open(file, "pt") as opened:
                tensors |= {key: opened.get_tensor(key).clone() for key in keys}
        return tensors

    def is_stacked(self, prefix: str) -> bool:
        """As gpt-oss has its experts."""
        return f"{prefix}.gate_up_proj_blocks" in self._headers

    def as_published(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that transformers loaded, in the dtype that it had in the files."""
        return tensor.to(_DTYPES.get(self._headers[key][1], tensor.dtype)) if key in self._headers else tensor

    def spell(self, weight: Weight, names: Names) -> Tensors:
        return {
            getattr(names, part): self._reshaped(getattr(names, part), each)
            for part, each in weight.tensors().items()
        }

    def spell_stacked(self, experts: Experts, prefix: str) -> Tensors:
        exported: list[Expert] = [experts.export(number) for number in range(experts.num_experts)]
        tensors = {}
        for part, suffix in (("values", "blocks"), ("scales", "scales"), ("bias", "bias")):
            gate, up, down = (
                torch.stack(
                    [getattr(weight, part).view(torch.uint8).view(weight.features, -1) for weight in role]
                )
                for role in zip(*exported, strict=True)
            )
            for name, tensor in (("gate_up_proj", torch.stack([gate, up], dim=2)), ("down_proj", down)):
                key = f"{prefix}.{name}_{suffix}"
                tensors[key] = self._reshaped(key, tensor)
        return tensors

    def _reshaped(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        _, dtype, shape = self._headers[key]
        # A header counts F4 in values, and torch in pairs.
        shape = [*shape[:-1], shape[-1] // 2] if dtype == "F4" else shape
        return tensor.flatten().view(torch.uint8).view(_DTYPES[dtype]).view(shape)
