"""The experts of a MoE layer, with routing as an input."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from typing_extensions import Unpack

from . import ops
from ._module import PreparedModule
from ._spec import LATENT_IN, LATENT_OUT, SHARED_EXPERT, SHARED_GATE
from ._tensors import autocast, integer, require_integers, require_shape, resolved
from .errors import InvalidArgumentError
from .selection import Options, checked_options
from .weight import Weight, encoding_of, spec_of

Gating = Literal["swiglu", "gpt_oss", "step", "geglu", "geglu_tanh", "situ", "relu2"]


class Expert(NamedTuple):
    gate: Weight | None  # None under "relu2"
    up: Weight
    down: Weight


def _weights_of(expert: Expert) -> list[Weight]:
    return [weight for weight in expert if weight is not None]


def _expert_of(weights: Sequence[Weight]) -> Expert:
    return Expert(weights[0] if len(weights) == 3 else None, weights[-2], weights[-1])


class Experts(PreparedModule):
    """The weighted sum of each token's experts, plus the shared one, on `device` or else where they are.

    Expert i answers to the id `first_expert` + i. Other ids add nothing. A `limit` of 0 turns the clamps off.
    `latent` is the projections to and from a width of the routed experts' own. `shared_gate` is a bfloat16
    [1, hidden], and the sigmoid of its product multiplies the shared expert.
    """

    def __init__(
        self,
        experts: Sequence[Expert],
        *,
        shared: Expert | None = None,
        gating: Gating = "swiglu",
        limit: float = 0.0,
        slope: float = 0.0,
        up_limit: float = 0.0,
        shared_limit: float | None = None,
        weights_on_input: bool = False,
        shared_gate: Weight | None = None,
        latent: tuple[Weight, Weight] | None = None,
        first_expert: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        **options: Unpack[Options],
    ) -> None:
        if len(experts) == 0:
            raise InvalidArgumentError("there are no experts")
        first_expert = integer("first_expert", first_expert)
        # A lazy sequence may quantise each expert that it is asked for, so the first is not asked for again.
        known = {0: _weights_of(Expert(*experts[0]))}
        spec = spec_of(known[0], len(experts))._replace(
            gating=gating,
            limit=float(limit),
            slope=float(slope),
            up_limit=float(up_limit),
            shared_limit=0.0
            if shared_limit is None or shared_limit == limit
            else float(shared_limit or math.inf),
            weights_on_input=bool(weights_on_input),
            shared_gate=shared_gate is not None,
        )
        if shared is not None:
            known[SHARED_EXPERT] = _weights_of(shared)
            own = spec_of(known[SHARED_EXPERT], 1)
            spec = spec._replace(
                shared_width=own.width, shared_encoding=own.encoding, shared_down_encoding=own.down_encoding
            )
        if shared_gate is not None:
            known[SHARED_GATE] = [shared_gate]
        if latent is not None:
            inward, outward = latent
            known |= {LATENT_IN: [inward], LATENT_OUT: [outward]}
            spec = spec._replace(
                hidden=inward.k,
                latent=inward.features,
                latent_in_encoding=encoding_of(inward),
                latent_out_encoding=encoding_of(outward),
            )
        super().__init__(
            spec._replace(**checked_options(options)),
            resolved(known[0][0].values.device if device is None else device),
            dtype,
            lambda number: known.pop(number) if number in known else _weights_of(experts[number]),
        )
        self.num_experts, self.first_expert = len(experts), first_expert

    def forward(
        self,
        input: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None = None,
        *,
        input_scales: torch.Tensor | None = None,
        lora: ops.Lora | None = None,
    ) -> torch.Tensor:
        """`expert_map` gives each id's expert, or -1, in place of `first_expert`.

        An e4m3 input has `input_scales`, a float32 for each 128 columns, and gives the module's `dtype`.
        """
        offset = self.first_expert if expert_map is None else 0
        if lora is not None:
            if input_scales is not None:
                raise InvalidArgumentError("experts with LoRA take no input_scales")
            routing = topk_ids, topk_weights
            return ops.lora_experts(
                autocast(input), *routing, self.storage, self.spec, expert_map, offset, *lora
            )
        # self.storage would go through Module.__getattr__, which is slow.
        return ops.experts(
            autocast(input), topk_ids, topk_weights, self._buffers["storage"], self.spec, expert_map, offset,
            input_scales, self._dtype,
        )  # fmt: skip

    def run_contiguous(
        self,
        input: torch.Tensor,
        row_experts: torch.Tensor,
        *,
        input_scales: torch.Tensor | None = None,
        expected_rows: int = 0,
        zero_padding: bool = True,
    ) -> torch.Tensor:
        """Each row through one routed expert, numbered from 0 on this rank, and not weighted.

        With a latent width, the rows have that width.
        Rows of expert -1 are padding. Their output is zero, or without `zero_padding` is not written.
        `expected_rows` is about how many are not padding, or 0 for all. It affects only the speed.
        """
        require_shape("row_experts", row_experts, *input.shape[:-1])
        ids = row_experts[..., None]
        weights = torch.ones(ids.shape, dtype=torch.float32, device=ids.device)
        return ops.experts(
            autocast(input), ids, weights, self.storage, self._routed_spec, None, 0, input_scales,
            self._dtype, True, expected_rows, zero_padding,
        )  # fmt: skip

    def run_masked(
        self,
        input: torch.Tensor,
        counts: torch.Tensor,
        *,
        input_scales: torch.Tensor | None = None,
        expected_count: int = 0,
        zero_padding: bool = True,
    ) -> torch.Tensor:
        """As `run_contiguous`, for [experts, capacity, hidden] in which expert e has `counts[e]` rows."""
        if input.dim() != 3 or input.shape[0] != self.num_experts:
            raise InvalidArgumentError(
                f"input has shape {list(input.shape)}, but must have [{self.num_experts}, capacity, hidden]"
            )
        require_shape("counts", counts, self.num_experts)
        require_integers("counts", counts)
        experts, places = (torch.arange(n, dtype=torch.int32, device=counts.device) for n in input.shape[:2])
        row_experts = torch.where(places < counts[:, None], experts[:, None], -1)
        expected = expected_count * self.num_experts
        return self.run_contiguous(
            input, row_experts, input_scales=input_scales, expected_rows=expected, zero_padding=zero_padding
        )

    def update(self, experts: Sequence[Expert], first: int = 0) -> None:
        """Replaces experts from number `first` on, in place, so that captured graphs see the new ones."""
        first = self._number_of(first)
        self._update({self._number_of(first + i): _weights_of(experts[i]) for i in range(len(experts))})

    def update_shared(self, shared: Expert) -> None:
        if not self._asked.shared_width:
            raise InvalidArgumentError("the layer has no shared expert")
        self._update({SHARED_EXPERT: _weights_of(shared)})

    def export(self, expert: int) -> Expert:
        """The published bytes, on the CPU."""
        return _expert_of(self._export(self._number_of(expert)))

    def export_shared(self) -> Expert | None:
        return _expert_of(self._export(SHARED_EXPERT)) if self._asked.shared_width else None

    def _number_of(self, expert: int) -> int:
        number = integer("the expert's number", expert)
        if not 0 <= number < self.num_experts:
            raise InvalidArgumentError(f"there is no expert {number} among {self.num_experts}")
        return number
