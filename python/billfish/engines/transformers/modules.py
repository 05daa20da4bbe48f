"""The modules that stand in for transformers' own."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ... import ops
from ...experts import Experts
from ...linear import Linear
from ...weight import Weight
from .files import same_bytes
from .layouts import NORM, Layout

# Under this, calling the library costs more than its kernel saves.
_LEAST_WEIGHTS = 1 << 19
# From here on torch's GEMM is the faster, where it has bf16 instructions. Without them it never is.
_HAS_BF16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
_MOST_TOKENS = 8 if _HAS_BF16 else float("inf")
_WIDENED_WEIGHTS = 1 << 21  # at a time


class _Float32Product(torch.autograd.Function):
    """input @ weight.T for a frozen weight. Without bf16 instructions, torch's gradient is far slower."""

    @staticmethod
    def forward(context: Any, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(weight)
        wide, parts = input.float(), weight.split(-(_WIDENED_WEIGHTS // -weight.shape[1]))
        return torch.cat([(wide @ part.float().T).to(input.dtype) for part in parts], -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (weight,) = context.saved_tensors
        rows = -(_WIDENED_WEIGHTS // -weight.shape[1])
        total = gradient.new_zeros(*gradient.shape[:-1], weight.shape[1], dtype=torch.float32)
        for own, part in zip(gradient.split(rows, -1), weight.split(rows), strict=True):
            total += own.float() @ part.float()
        return total.to(gradient.dtype), None


class PlainLinear(torch.nn.Linear):
    """An unquantised layer, such as the head.

    On a CPU, it takes Billfish's kernel where that is the faster. The kernel reads `weight` as it lies.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        if input.dtype != weight.dtype:
            # transformers keeps some of DeepSeek-V4's layers in float32, and does not cast around them all.
            return super().forward(input.to(weight.dtype)).to(input.dtype)
        if self._trains_in_float32(input):
            output: torch.Tensor = _Float32Product.apply(input, weight)
            return output if self.bias is None else output + self.bias
        if not self._suits_the_kernel(input):
            return super().forward(input)
        rows = input.reshape(-1, input.shape[-1]).contiguous()
        output = rows.new_empty(len(rows), len(weight))
        bias = None if self.bias is None else self.bias.expand_as(output)
        ops.gemm((rows, None, 0, 0), (weight, None, 0, 0), output, bias)
        return output.view(*input.shape[:-1], len(weight))

    def _trains_in_float32(self, input: torch.Tensor) -> bool:
        return bool(
            input.requires_grad
            and input.is_cpu
            and not _HAS_BF16
            and torch.is_grad_enabled()
            and not (self.weight.requires_grad or torch._C._are_functorch_transforms_active())
        )

    def _suits_the_kernel(self, input: torch.Tensor) -> bool:
        weight = self.weight
        return bool(
            not torch.compiler.is_compiling()
            and not (
                torch.is_grad_enabled() and any(each.requires_grad for each in (input, *self.parameters()))
            )
            and input.is_cpu
            and weight.is_cpu
            and weight.dtype == torch.bfloat16
            and weight.numel() >= _LEAST_WEIGHTS
            and weight.is_contiguous()
            and weight.shape[1] % 32 == 0
            and 0 < input.numel() <= _MOST_TOKENS * weight.shape[1]
        )


class Placeholder(torch.nn.Module):
    """Holds a module's place while transformers loads the rest, and keeps only the experts' norm."""

    def __init__(self, replaced: torch.nn.Module) -> None:
        super().__init__()
        self.__dict__["_replaced"] = replaced
        if hasattr(replaced, NORM):
            self._modules[NORM] = getattr(replaced, NORM)
        # device_map="auto" counts this as the packed bytes: see Quantizer.param_element_size.
        self.register_buffer("storage", torch.empty(1, dtype=torch.uint8, device="meta"), persistent=False)

    def __getattr__(self, name: str) -> Any:
        # A model's _init_weights may reach into its children. Their tensors are on the meta device.
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(vars(self)["_replaced"], name)


class VisitingExperts(Experts):
    """Experts with the call of transformers' interface. They may lie on another device than their input."""

    def take_layout_of(self, replaced: Any, layout: Layout) -> None:
        """An adapter's shapes follow the parameters of transformers' module."""
        self.stacks, self.interleaved = layout.stacks, layout.interleaved
        self.is_transposed = getattr(replaced, "is_transposed", False)

    def forward(  # type: ignore[override]
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        lora: ops.Lora | None = None,
    ) -> torch.Tensor:
        home = self.storage.device
        if hidden_states.device == home:
            return super().forward(hidden_states, top_k_index, top_k_weights, lora=lora)
        visitors = (each.to(home) for each in (hidden_states, top_k_index, top_k_weights))
        return super().forward(*visitors, lora=lora).to(hidden_states.device)


class BatchedExperts(VisitingExperts):
    """DBRX's, which get [batch, tokens, hidden] and a flat routing."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        lora: ops.Lora | None = None,
    ) -> torch.Tensor:
        return (
            super()
            .forward(hidden_states.flatten(0, -2), top_k_index, top_k_weights, lora)
            .view_as(hidden_states)
        )


class NormedExperts(VisitingExperts):
    """Each expert's output goes through transformers' own norm before it is weighted."""

    def take_norm_of(self, replaced: Any) -> None:
        self.add_module(NORM, getattr(replaced, NORM))
        self._apply_norm = replaced._apply_post_expert_norm.__func__

    def forward(  # type: ignore[override]
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        lora: ops.Lora | None = None,
    ) -> torch.Tensor:
        ids, weights = top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)
        rows = hidden_states.repeat_interleave(top_k_index.shape[1], dim=0)
        outputs = self._apply_norm(
            self, super().forward(rows, ids, torch.ones_like(weights), lora), ids[:, 0]
        )
        return (outputs.float() * weights).unflatten(0, top_k_index.shape).sum(1).to(hidden_states.dtype)


class VisitingLinear(Linear):
    """A linear layer that may lie on another device than its input."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.to(self.storage.device)).to(input.device)


class LinearParts(torch.nn.Module):
    def __init__(self, parts: Iterable[Linear]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)


class JoinedLinear(LinearParts):
    """A layer that transformers joins from several of the files' matrices, each with its own scales."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.cat([part(input) for part in self.parts], dim=-1)


class LinearExperts(LinearParts):
    """JetMoE's: each expert is a linear layer, and gets the next `expert_size[e]` rows."""

    def forward(self, inputs: torch.Tensor, expert_size: list[int]) -> torch.Tensor:
        return torch.cat(
            [part(rows) for part, rows in zip(self.parts, inputs.split(expert_size), strict=True)]
        )


class GroupedLinear(torch.nn.Module):
    """DeepSeek-V4's block-diagonal projection, from [..., groups, k] to [..., groups, features]."""

    def __init__(self, weight: Weight, groups: int, **settings: Any) -> None:
        super().__init__()
        each = weight.features // groups
        self.parts = torch.nn.ModuleList(
            Linear(weight.rows(i * each, (i + 1) * each), **settings) for i in range(groups)
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.to(self.parts[0].storage.device)
        outputs = [part(rows[..., i, :]) for i, part in enumerate(self.parts)]
        return torch.stack(outputs, dim=-2).to(input.device)

    def export(self) -> Weight:
        parts: list[Weight] = [part.export() for part in self.parts]
        by_rows = [name for name in parts[0].tensors() if name != "global_scale"]
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in by_rows}
        if "scales" in joined and parts[0].block[0] > parts[0].features:  # all rows had the same scales
            if not all(same_bytes(each, joined["scales"][0]) for each in joined["scales"]):
                return replace(parts[0], **joined, block=(parts[0].features, parts[0].block[1]))
            joined["scales"] = joined["scales"][:1]
        return replace(parts[0], **joined)
