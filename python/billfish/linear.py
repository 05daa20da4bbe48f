"""A linear layer on a packed weight."""

from typing import TYPE_CHECKING, Any

import torch

from ._library import call
from ._module import PreparedModule
from ._spec import Spec
from ._tensors import resolved
from .selection import Options, with_options
from .weight import Weight, destination_of, encoding_of, matrix_of

if TYPE_CHECKING:
    from typing import Unpack


class Linear(PreparedModule):
    """input @ weight.T + bias, on `device` or else where the weight is.

    It takes bfloat16 and float16 alike. The first call in another type than `dtype` may probe a backend.
    """

    def __init__(
        self,
        weight: Weight,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        **options: "Unpack[Options]",
    ) -> None:
        spec = Spec(weight.k, weight.features, encoding_of(weight), gate_up_bias=weight.bias is not None)
        super().__init__(with_options(spec, options), resolved(device or weight.values.device), dtype)
        self.in_features, self.out_features = weight.k, weight.features
        self.update(weight)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = torch.ops.billfish.linear(input.reshape(-1, input.shape[-1]), self.storage, self.spec)
        return output.view(*input.shape[:-1], self.out_features)

    def update(self, weight: Weight) -> None:
        """Replaces the weight in place, so that captured graphs see the new one."""
        (weight,) = self._reachable([weight], self._asked.encoding)
        call("linear_prepare", self._handle.pointer, matrix_of(weight), self._transfer(weight.values.device))
        self._keep(0, [weight])

    def export(self) -> Weight:
        """The published bytes, on the CPU."""
        (weight,) = self._blanks(0, "cpu")
        call(
            "linear_export",
            self._handle.pointer,
            destination_of(weight),
            self._transfer(weight.values.device),
        )
        return weight

    def _recipe(self, device: torch.device) -> tuple[Weight, dict[str, Any]]:
        return self.export(), self._options(device)

    def _units(self) -> dict[int, list[str]]:
        return {0: [""]}

    def _blanks(self, unit: int, device: str) -> list[Weight]:
        spec = self._asked
        return [self._blank(0, spec.encoding, spec.width, spec.hidden, spec.gate_up_bias, device)]

    def _export(self, unit: int) -> list[Weight]:
        return [self.export()]

    def _update_units(self, units: dict[int, list[Weight]]) -> None:
        self.update(*units[0])
