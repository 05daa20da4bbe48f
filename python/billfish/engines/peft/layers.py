"""peft's LoRA layers, for packed weights. They keep its names and shapes, so an adapter fits either."""

from dataclasses import replace
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from ...errors import UnsupportedError
from ...experts import Expert
from ...ops import Lora
from ...weight import Weight
from .merging import Squares, checked, merged, require_quantizer

_DOWN = "down_proj"


def stacks_of(module: Any) -> dict[str, bool]:
    """The parameters of the transformers module that this one replaces, and whether each has inputs first."""
    return {
        stack.parameter: stack.inputs_first
        for stack in vars(module).get("stacks", ())
        if "." not in stack.parameter
    }


def stand_in(experts: Any, stack: str) -> torch.nn.Parameter:
    """It has that parameter's shape, dtype and device, and one element."""
    matrices = experts._asked.matrices(0)
    own = matrices[-1:] if stack == _DOWN else matrices[:-1]
    sides = sum(features for _, features, _, _ in own), own[0][2]
    element = torch.empty((), dtype=experts._dtype, device=experts.storage.device)
    shape = experts.num_experts, *(reversed(sides) if stacks_of(experts)[stack] else sides)
    return torch.nn.Parameter(element.expand(shape), requires_grad=False)


class _Packed:
    get_base_layer: Any
    lora_A: Any  # noqa: N815
    merged_adapters: list[str]

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """All the adapters at once, so that the weights are rounded once. It is always a safe merge."""
        if names := self._names_to_merge(adapter_names):
            with torch.no_grad(), checked(lambda squares: self._merged(names, squares)):
                self.get_base_layer().update(self._merged(names, None))
            self.merged_adapters += names

    def measure_merge(self, adapter_names: list[str] | None, squares: Squares) -> None:
        if names := self._names_to_merge(adapter_names):
            self._merged(names, squares)

    def _names_to_merge(self, adapter_names: list[str] | None) -> list[str]:
        return [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]

    def unmerge(self) -> None:
        if self.merged_adapters:
            raise UnsupportedError(
                "merging has quantised the weights again, and cannot be undone: load the model again"
            )

    def _merged(self, names: list[str], squares: Squares | None) -> Any:
        raise NotImplementedError


class Linear(_Packed, lora.Linear):
    def resolve_lora_variant(self, *, config: Any, **keywords: Any) -> Any:
        if config.use_dora:
            raise UnsupportedError("DoRA needs a layer's weight in every step, but this one's is packed")
        return super().resolve_lora_variant(config=config, **keywords)

    def require_mergeable(self) -> None:
        base = self.get_base_layer()
        require_quantizer(base._asked, 0, 0)
        if self.lora_variant:
            raise UnsupportedError("only plain LoRA can be merged into a packed layer")
        if any(self.lora_bias.values()) and base.bias is None:
            raise UnsupportedError(
                "the adapter has lora_bias, but the packed layer has no bias to merge it into"
            )

    def _merged(self, names: list[str], squares: Squares | None) -> Weight:
        self.require_mergeable()
        base = self.get_base_layer()
        change = sum(
            self.scaling[name] * self.lora_B[name].weight.float() @ self.lora_A[name].weight.float()
            for name in names
        )
        (weight,) = merged([base.export()], change, squares)
        for name in names:
            if self.lora_bias[name] and weight.bias is not None:
                added = self.scaling[name] * self.lora_B[name].bias.to(weight.bias.device)
                weight = replace(weight, bias=(weight.bias + added).to(weight.bias.dtype))
        return weight


class ParamWrapper(_Packed, lora.layer.ParamWrapper):
    """LoRA on one projection of packed experts. peft nests one for each, and knows them by this name."""

    def __init__(
        self, base_layer: Any, adapter_name: str, parameter_name: str | None = None, **keywords: Any
    ) -> None:
        if parameter_name is None:
            raise UnsupportedError(
                "packed experts take LoRA through target_parameters, and not target_modules"
            )
        super().__init__(base_layer, adapter_name, parameter_name, **keywords)

    def get_param(self) -> Tensor:
        return stand_in(self.get_base_layer(), self.parameter_name)

    def forward(self, input: Tensor, *routing: Any, lora: Lora | None = None, **keywords: Any) -> Tensor:
        self._check_forward_args(input, *routing, **keywords)
        keywords.pop("adapter_names", None)
        if self.disable_adapters:
            self.unmerge()
        elif names := [
            name for name in self.active_adapters if name in self.lora_A and name not in self.merged_adapters
        ]:
            a, b = self._factors(names)
            up_a, up_b, down_a, down_b = lora or Lora()
            lora = Lora(up_a, up_b, a, b) if self.parameter_name == _DOWN else Lora(a, b, down_a, down_b)
        return self.base_layer(input, *routing, lora=lora, **keywords)

    def require_mergeable(self) -> None:
        require_quantizer(self.get_base_layer()._asked, 0, -1 if self.parameter_name == _DOWN else 0)

    def _factors(self, names: list[str]) -> tuple[Tensor, Tensor]:
        """As Lora has them. Several adapters are one of their total rank."""
        base, count = self.get_base_layer(), self.num_experts
        a = torch.cat([self.lora_A[name].weight.unflatten(0, (count, -1)) for name in names], 1)
        b = torch.cat(
            [self.scaling[name] * self.lora_B[name].weight.unflatten(1, (-1, count)) for name in names], 1
        )
        b = b.permute(2, 0, 1)
        # peft takes a stack's last dimension for its inputs, unless the module says that it is transposed.
        if stacks_of(base)[self.parameter_name] != base.is_transposed:
            a, b = b.mT, a.mT
        if base.interleaved and self.parameter_name == "gate_up_proj":
            b = torch.cat([b[:, 0::2], b[:, 1::2]], 1)
        return a, b

    def _merged(self, names: list[str], squares: Squares | None) -> list[Expert]:
        self.require_mergeable()
        base, experts = self.get_base_layer(), []
        for number, (a, b) in enumerate(zip(*self._factors(names), strict=True)):
            (gate, up, down), change = base.export(number), b.float() @ a.float()
            if self.parameter_name == _DOWN:
                (down,) = merged([down], change, squares)
            elif gate is None:
                (up,) = merged([up], change, squares)
            else:
                gate, up = merged([gate, up], change, squares)
            experts.append(Expert(gate, up, down))
        return experts
