"""The experts of a MoE layer, with routing as an input."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from . import _abi
from ._library import call
from ._module import PreparedModule
from ._spec import Spec
from ._tensors import require_shape, resolved
from .errors import InvalidArgumentError
from .selection import Options, with_options
from .weight import Weight, destination_of, encoding_of, matrix_of

if TYPE_CHECKING:
    from typing import Unpack

# Small enough that mapped files are still in the page cache when they are repacked.
_BATCH_BYTES = 128 << 20


class Expert(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class Experts(PreparedModule):
    """The weighted sum of each token's experts, plus the shared one, on `device` or else where they are.

    Expert i answers to the id `first_expert` + i. Other ids add nothing. A `limit` of 0 turns the clamps off.
    """

    def __init__(
        self,
        experts: Sequence[Expert],
        *,
        shared: Expert | None = None,
        gating: Literal["swiglu", "gpt_oss"] = "swiglu",
        limit: float = 0.0,
        first_expert: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        **options: "Unpack[Options]",
    ) -> None:
        if len(experts) == 0:
            raise InvalidArgumentError("there are no experts")
        gate, _, down = experts[0]
        spec = Spec(gate.k, gate.features, encoding_of(gate), len(experts), gating=gating, limit=limit)
        spec = spec._replace(gate_up_bias=gate.bias is not None, down_bias=down.bias is not None)
        if shared is not None:
            spec = spec._replace(shared_width=shared.gate.features, shared_encoding=encoding_of(shared.gate))
        super().__init__(with_options(spec, options), resolved(device or gate.values.device), dtype)
        self.num_experts, self.first_expert = len(experts), first_expert
        batch = max(1, _BATCH_BYTES // self._handle.info().expert_bytes)
        for first in range(0, len(experts), batch):
            self.update([experts[i] for i in range(first, min(first + batch, len(experts)))], first)
        if shared is not None:
            self.update_shared(shared)

    def forward(
        self,
        input: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None = None,
        *,
        input_scales: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`expert_map` gives each id's expert, or -1, in place of `first_expert`.

        An e4m3 input has `input_scales`, a float32 for each 128 columns, and gives the module's `dtype`.
        """
        rows, ids, weights = (_as_rows(each) for each in (input, topk_ids, topk_weights))
        offset = self.first_expert if expert_map is None else 0
        scales = None if input_scales is None else _as_rows(input_scales)
        output = torch.ops.billfish.experts(
            rows, ids, weights, self.storage, self.spec, expert_map, offset, scales, self._dtype
        )
        return output.view(input.shape)

    def run_contiguous(
        self,
        input: torch.Tensor,
        row_experts: torch.Tensor,
        *,
        input_scales: torch.Tensor | None = None,
        expected_rows: int = 0,
    ) -> torch.Tensor:
        """Each row through one routed expert, numbered from 0 on this rank, and not weighted.

        Rows of expert -1 are padding, and their output is not written. `expected_rows` is about how many
        are not, or 0 for all. It affects only the speed.
        """
        require_shape("row_experts", row_experts, *input.shape[:-1])
        ids = row_experts.reshape(-1, 1)
        weights = torch.ones(ids.shape, dtype=torch.float32, device=ids.device)
        scales = None if input_scales is None else _as_rows(input_scales)
        output = torch.ops.billfish.experts(
            _as_rows(input), ids, weights, self.storage, self._routed_spec, None, 0, scales, self._dtype,
            True, expected_rows,
        )  # fmt: skip
        return output.view(input.shape)

    def run_masked(
        self,
        input: torch.Tensor,
        counts: torch.Tensor,
        *,
        input_scales: torch.Tensor | None = None,
        expected_count: int = 0,
    ) -> torch.Tensor:
        """As `run_contiguous`, for [experts, capacity, hidden] in which expert e has `counts[e]` rows."""
        if input.dim() != 3 or input.shape[0] != self.num_experts:
            raise InvalidArgumentError(
                f"input has shape {list(input.shape)}, but must have [{self.num_experts}, capacity, hidden]"
            )
        require_shape("counts", counts, self.num_experts)
        experts, places = (torch.arange(n, dtype=torch.int32, device=counts.device) for n in input.shape[:2])
        row_experts = torch.where(places < counts[:, None], experts[:, None], -1)
        expected = expected_count * self.num_experts
        return self.run_contiguous(input, row_experts, input_scales=input_scales, expected_rows=expected)

    def update(self, experts: Sequence[Expert], first: int = 0) -> None:
        """Replaces experts from number `first` on, in place, so that captured graphs see the new ones."""
        self._require_expert(first)
        self._prepare(experts, first)

    def update_shared(self, shared: Expert) -> None:
        self._prepare([shared], _abi.SHARED_EXPERT)

    def export(self, expert: int) -> Expert:
        """The published bytes, on the CPU."""
        self._require_expert(expert)
        return self._export(expert)

    def export_shared(self) -> Expert | None:
        return self._export(_abi.SHARED_EXPERT) if self._asked.shared_width else None

    def _require_expert(self, expert: int) -> None:
        if not 0 <= expert < self.num_experts:
            raise InvalidArgumentError(f"there is no expert {expert} among {self.num_experts}")

    def _prepare(self, experts: Sequence[Expert], first: int) -> None:
        if not experts:
            return
        encoding = self._asked.shared_encoding if first == _abi.SHARED_EXPERT else self._asked.encoding
        weights = self._reachable([weight for expert in experts for weight in expert], encoding)
        matrices = [matrix_of(weight) for weight in weights]
        arrays = [(_abi.Matrix * len(experts))(*matrices[role::3]) for role in range(3)]
        transfer = self._transfer(weights[0].values.device)
        call("experts_prepare", self._handle.pointer, first, len(experts), *arrays, transfer)
        self._keep(3 * first, weights)

    def _blanks(self, number: int, device: str) -> Expert:
        spec = self._asked
        routed = number != _abi.SHARED_EXPERT
        encoding, width = (spec.encoding, spec.width) if routed else (spec.shared_encoding, spec.shared_width)
        matrix = 3 * (number if routed else spec.experts)
        return Expert(
            self._blank(matrix, encoding, width, spec.hidden, routed and spec.gate_up_bias, device),
            self._blank(matrix + 1, encoding, width, spec.hidden, routed and spec.gate_up_bias, device),
            self._blank(matrix + 2, encoding, spec.hidden, width, routed and spec.down_bias, device),
        )

    def _export(self, number: int) -> Expert:
        expert = self._blanks(number, "cpu")
        destinations = [destination_of(weight) for weight in expert]
        call(
            "experts_export",
            self._handle.pointer,
            number,
            1,
            *destinations,
            self._transfer(torch.device("cpu")),
        )
        return expert

    def _recipe(self, device: torch.device) -> tuple["_Exports", dict[str, Any]]:
        settings = {
            "gating": self._asked.gating,
            "limit": self._asked.limit,
            "first_expert": self.first_expert,
        }
        return _Exports(self), settings | {"shared": self.export_shared()} | self._options(device)

    def _units(self) -> dict[int, list[str]]:
        names = {number: str(number) for number in range(self.num_experts)}
        if self._asked.shared_width:
            names[_abi.SHARED_EXPERT] = "shared"
        return {number: [f"{name}.{role}." for role in Expert._fields] for number, name in names.items()}

    def _update_units(self, units: dict[int, list[Weight]]) -> None:
        # One call for each run of consecutive experts. The shared one comes last, and continues no run.
        for _, run in itertools.groupby(enumerate(units), lambda each: each[1] - each[0]):
            numbers = [number for _, number in run]
            self._prepare([Expert(*units[number]) for number in numbers], numbers[0])


class _Exports:
    """A module's experts, exported as they are needed, so that moving it holds few at a time."""

    def __init__(self, module: Experts) -> None:
        self._module = module

    def __len__(self) -> int:
        return self._module.num_experts

    def __getitem__(self, number: int) -> Expert:
        return self._module.export(number)

    def __iter__(self) -> Iterator[Expert]:
        return map(self._module.export, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
