"""A weight as it is published."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ._binding import query
from ._formats import F32_SCALES, FORMATS, VALUES_PER_ENTRY, WHOLE_ROW, Encoding, encoding_with
from ._spec import Handle, Spec
from .errors import InvalidArgumentError

TENSORS = ("values", "scales", "global_scale", "bias")


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix of [features, k], or a stack of them. The tensors' dtypes and shapes tell the format."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    block: tuple[int, int] = (128, 128)  # where the format leaves it open
    global_scale_divides: bool = False
    name: str = "weight"  # these three are for messages
    scales_name: str | None = None
    global_scale_name: str | None = None

    @property
    def format(self) -> str:
        return encoding_of(self).format

    @property
    def features(self) -> int:
        return int(self.values.shape[-2])

    @property
    def k(self) -> int:
        return int(self.values.shape[-1]) * VALUES_PER_ENTRY.get(self.values.dtype, 1)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in TENSORS if getattr(self, name) is not None}

    def to(self, device: torch.device | str) -> "Weight":
        return replace(self, **{name: tensor.to(device) for name, tensor in self.tensors().items()})

    def unbind(self) -> list["Weight"]:
        """The matrices of a stack, as views."""
        return [
            replace(
                self, name=f"{self.name}[{i}]", **{name: each[i] for name, each in self.tensors().items()}
            )
            for i in range(len(self.values))
        ]

    def rows(self, start: int, stop: int | None = None, step: int = 1) -> "Weight":
        """A view of some features, such as the gate's half of a gate and up that are stored together."""
        start, stop, step = slice(start, stop, step).indices(self.features)
        part: dict[str, Any] = {"values": self.values[..., start:stop:step, :]}
        if self.bias is not None:
            part["bias"] = self.bias[..., start:stop:step]
        if self.scales is not None:
            side = encoding_of(self).block[0]
            if side < self.features and (start % side != 0 or (step > 1 and side > 1)):
                raise InvalidArgumentError(
                    f"rows from {start} in steps of {step} cut the blocks of {self.name}"
                )
            part["scales"] = self.scales[..., start // side : -(stop // -side) : step, :]
        return replace(self, **part)

    def __getstate__(self) -> dict[str, Any]:
        """pickle alone cannot load torch's float8 and float4 tensors, so they travel as bytes."""
        narrow = {name: each for name, each in self.tensors().items() if each.element_size() == 1}
        as_bytes = {name: each.view(torch.uint8) for name, each in narrow.items()}
        return vars(self) | as_bytes | {"dtypes": {name: each.dtype for name, each in narrow.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        typed = {name: state[name].view(dtype) for name, dtype in fields.pop("dtypes", {}).items()}
        self.__dict__.update(fields | typed)


def encoding_of(weight: Weight) -> Encoding:
    values, scales = weight.values.dtype, None if weight.scales is None else weight.scales.dtype
    formats = [
        format
        for format in FORMATS.values()
        if values in format.values_dtypes and bool(format.scales_dtypes) == (scales is not None)
    ]
    if not formats:
        raise InvalidArgumentError(
            f"{weight.name} has {values} values and {scales or 'no'} scales, which is no format"
        )
    # Engines keep e8m0 as plain bytes. Scales that no format takes are left for the library to refuse.
    scales = torch.float8_e8m0fnu if scales == torch.uint8 else scales
    formats = [each for each in formats if scales in each.scales_dtypes] or formats[:1]
    encodings = [encoding_with(each.name, weight.block) for each in formats]
    if weight.scales is None or min(weight.values.ndim, weight.scales.ndim) < 2:
        return encodings[0]
    grid, k = tuple(weight.scales.shape[-2:]), weight.k
    has_groups = formats[0].variable == (False, True)
    if has_groups and scales == torch.float32:
        encodings = [each._replace(block_rows=F32_SCALES) for each in encodings]
    if has_groups and grid[1] > 0 and k % grid[1] == 0:
        # The scales' shape gives the size of a row's groups. A last group that is cut short needs `block`.
        even = encodings[0]._replace(block_k=k // grid[1] if grid[1] > 1 else WHOLE_ROW)
        is_plain = (
            tuple(weight.block) == Weight.block and grid[1] > 1 and even.block_k % even.info.k_multiple == 0
        )
        encodings.insert(0 if is_plain else 1, even)
    # Block FP8 in blocks of one row is a format of its own, if there is one with that block.
    fitting = [
        each for each in encodings if min(each.block) > 0 and each.scales_shape(weight.features, k) == grid
    ]
    named = [each for each in fitting if not any(each.info.variable) and each.block == tuple(weight.block)]
    return (named or fitting or encodings)[0]


def has_encoding(weight: Weight, encoding: Encoding) -> bool:
    """Blocks that reach past the matrix are all alike."""
    own, sides = encoding_of(weight), (weight.features, weight.k)
    return own == encoding or (
        own.format == encoding.format and [*map(min, own.block, sides)] == [*map(min, encoding.block, sides)]
    )


def spec_of(weights: Sequence[Weight], experts: int = 0) -> Spec:
    """From a linear layer's one weight, or from one expert's weights."""
    first, last = weights[0], weights[-1]
    spec = Spec(first.k, first.features, encoding_of(first), experts, gate_up_bias=first.bias is not None)
    if not experts:
        return spec
    return spec._replace(down_bias=last.bias is not None, down_encoding=encoding_of(last))


def unstacked(gate_up: Weight, down: Weight, interleaved: bool) -> list[Weight]:
    """Each expert's gate, up and down in turn. Gates come first, or with `interleaved` on the even rows."""
    halves = ((0, None, 2), (1, None, 2)) if interleaved else ((0, down.k), (down.k,))
    roles = [*(gate_up.rows(*half).unbind() for half in halves), down.unbind()]
    return [weight for expert in zip(*roles, strict=True) for weight in expert]


def transfer(
    verb: Literal["prepare", "export"],
    handle: Handle,
    storage: torch.Tensor,
    first: int,
    weights: Sequence[Weight],
) -> None:
    """`weights` are those of each unit from `first` on."""
    arguments: list[object] = []
    for weight in weights:
        name = weight.name
        arguments += name, *(getattr(weight, each) for each in TENSORS), *encoding_of(weight).arguments()
        names = weight.scales_name or f"{name}.scales", weight.global_scale_name or f"{name}.global_scale"
        arguments += *names, bool(weight.global_scale_divides)
    query(verb, storage, handle.address, first, len(handle.spec.matrices(first)), *arguments)
