"""Layers from a model's files, which the library maps and checks."""

import ctypes
import os
from typing import Any, SupportsIndex

import torch
from typing_extensions import Unpack

from ._binding import query
from ._native import Owned
from ._tensors import dtype_named, integer, resolved
from .errors import InvalidArgumentError
from .experts import Expert, Experts
from .linear import Linear
from .moe import Moe, NoRouter
from .router import Router
from .selection import Options
from .weight import Weight

PathLike = str | os.PathLike[str]
Ranks = tuple[SupportsIndex, SupportsIndex]


def open_files(path: PathLike, family: str | None = None) -> Owned:
    return Owned(query("open", path, family), "billfish_checkpoint_close")


class _Source:
    """A layer's tensors as views of the mapped files or of copies, which they keep alive.

    They must not be written.
    """

    def __init__(self, files: Owned, maker: str, *arguments: object) -> None:
        self._owners = files, Owned(query(maker, files.address, *arguments), "billfish_source_destroy")
        self.facts = query("describe_source", self._owners[1].address)
        self.options: Options = {"power_of_two_scales": self.facts["power_of_two_scales"]}

    def weight(self, fields: list[Any]) -> Weight:
        values, scales, global_scale, bias = (view and self.view(*view) for view in fields[:4])
        return Weight(values, scales, global_scale, bias, tuple(fields[4]), *fields[5:])

    def expert(self, matrices: list[Any]) -> Expert:
        gate, up, down = matrices
        return Expert(gate and self.weight(gate), self.weight(up), self.weight(down))

    def view(self, start: int, dtype_name: str, shape: list[int], stride: int) -> torch.Tensor:
        dtype, columns = dtype_named(dtype_name), shape[1] if len(shape) == 2 else 1
        step = stride // dtype.itemsize or columns
        memory = (ctypes.c_uint8 * (((shape[0] - 1) * step + columns) * dtype.itemsize)).from_address(start)
        memory.owners = self._owners
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, (step, 1)[: len(shape)])


def _rank_and_ranks(name: str, pair: Ranks) -> tuple[int, ...]:
    try:
        rank, ranks = pair
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{name} is {pair!r}, but must be (rank, ranks)") from None
    return integer(f"{name}'s rank", rank), integer(f"{name}'s ranks", ranks)


def linear_in(files: Owned, name: str) -> tuple[Weight, Options]:
    source = _Source(files, "linear_source", name)
    return source.weight(source.facts["weight"]), source.options


def load_moe(
    path: PathLike,
    layer: SupportsIndex,
    *,
    family: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    tensor_parallel: Ranks = (0, 1),
    expert_parallel: Ranks = (0, 1),
    **options: Unpack[Options],
) -> Moe:
    """One MoE layer, or with (rank, ranks) that rank's part. All ranks' outputs add up to the whole.

    `family` is the model_type to read an unknown model as. Of Gemma 4 and Kimi K3 only the routed experts
    are loaded: call the result's `experts` with the model's own routing.
    """
    files = open_files(path, family)
    share = _rank_and_ranks("tensor_parallel", tensor_parallel)
    share += _rank_and_ranks("expert_parallel", expert_parallel)
    source = _Source(files, "moe_source", integer("layer", layer), *share)
    facts, device = source.facts, resolved(device)
    routed = [source.expert(each) for each in facts["routed"]]
    shared = facts["shared"] and source.expert(facts["shared"])
    settings = facts["experts"] | source.options | options
    settings["shared_gate"] = facts["shared_gate"] and source.weight(facts["shared_gate"])
    settings["latent"] = facts["latent"] and tuple(map(source.weight, facts["latent"]))
    experts = Experts(routed, shared=shared, device=device, dtype=dtype, **settings)
    if "router_absence" in facts:
        return Moe(NoRouter(facts["router_absence"]), experts)
    tensors = {name: view and source.view(*view) for name, view in facts["router_tensors"].items()}
    return Moe(Router(**facts["router"], **tensors).to(device), experts)


def load_linear(
    path: PathLike,
    name: str,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    **options: Unpack[Options],
) -> Linear:
    """`name` is the weight's name without ".weight"."""
    weight, stored = linear_in(open_files(path), name)
    return Linear(weight, device=resolved(device), dtype=dtype, **(stored | options))
