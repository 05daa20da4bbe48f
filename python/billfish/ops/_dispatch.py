"""Defines an operator of torch.ops.billfish: its kernel, its fake, and its backward pass or a refusal."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .._tensors import raise_if_out_of_memory, with_memory_errors
from ..errors import UnsupportedError

Kernel = Callable[..., object]
# From the last output's gradient, any other outputs and then the arguments, to gradients by argument's place.
Backward = Callable[..., dict[int, Tensor]]

_operators = torch.library.Library("billfish", "DEF")
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, torch.dtype, tuple, str, int, float, bool, type(None)))


def define(
    real: Kernel,
    fake: Kernel | None = None,
    writes: Collection[str] = (),
    *,
    backward: Backward | None = None,
    synchronizes: bool = False,
) -> Callable[..., Any]:
    """Returns a function that acts as the operator, but skips the dispatcher in plain eager inference.

    The operator has the annotated parameters of `real`, and its name without a leading underscore.
    Without a `fake`, `real` must take fake tensors too. One that `synchronizes` is kept out of
    torch.compile's CUDA graphs.
    torch.library.custom_op would add several times the overhead to each call.
    """
    kernel = with_memory_errors(real)
    operator = _register(kernel, fake or real, writes, synchronizes)

    def autograd_kernel(keys: Any, *arguments: object) -> object:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise UnsupportedError(_no_gradient(operator, backward is not None, "in forward mode"))
        if is_grad_enabled() and _any_requires_grad(*arguments):
            if _are_functorch_transforms_active():  # torch.func.grad, whose backward pass is certain
                raise UnsupportedError(_no_gradient(operator, backward is not None, "under torch.func"))
            return _Node.apply(operator, backward, keys, *arguments)
        if _only_device_is_left(keys.raw_repr()):
            return kernel(*arguments)
        return _below_autograd(operator, keys, *arguments)

    def run(*arguments: object) -> Any:
        # Autograd, a tensor subclass, a tracer, a mode or the profiler has to see the call.
        if (
            is_compiling()
            or not _PLAIN_TYPES.issuperset(map(type, arguments))
            or (is_grad_enabled() and _any_requires_grad(*arguments))
            or forward_ad._current_level >= 0
            or _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or _profiler_enabled()
        ):
            return operator(*arguments)
        try:
            return real(*arguments)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise

    _operators.impl(operator, autograd_kernel, "Autograd", with_keyset=True)
    return run


def _register(real: Kernel, fake: Kernel, writes: Collection[str] = (), synchronizes: bool = False) -> Any:
    name, schema = real.__name__.removeprefix("_"), torch.library.infer_schema(real, mutates_args=writes)
    tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.cudagraph_unsafe] if synchronizes else [])]
    _operators.define(name + schema, tags=tags)
    _operators.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"billfish::{name}", fake, lib=_operators)
    return getattr(torch.ops.billfish, name).default


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


@functools.cache
def _only_device_is_left(keys: int) -> bool:
    """Whether the dispatcher would go from autograd straight to the kernel."""
    left = torch._C.DispatchKeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset
    return left.highestPriorityTypeId() in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def _below_autograd(operator: Any, keys: Any, *arguments: object) -> object:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _no_gradient(operator: Any, is_differentiable: bool, case: str) -> str:
    name = str(operator.overloadpacket)
    if is_differentiable:
        return f"{name} has no gradient {case}"
    if name.endswith("_backward"):
        return f"{name} has no gradient, so a layer has no second derivative"
    return (
        f"{name} is for inference only, and has no gradient. To train only what follows it, detach its output"
    )


def _refuse_gradient(
    gradient: Tensor, message: str, shape: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    raise UnsupportedError(message)


# torch.compile traces the backward pass along with the forward one. An operator raises only when it is run.
_gradient_of = _register(
    _refuse_gradient,
    lambda gradient, _message, shape, dtype, device: gradient.new_empty(shape, dtype=dtype, device=device),
)


class _Node(torch.autograd.Function):
    """An argument that the operator has no gradient for is an error. Autograd would take it as zero."""

    @staticmethod
    def forward(context: Any, operator: Any, backward: Backward | None, keys: Any, *arguments: Any) -> object:
        context.set_materialize_grads(False)
        context.operator, context.gradients_of = operator, backward
        context.inputs = [
            (each.shape, each.dtype, each.device) if isinstance(each, Tensor) and each.requires_grad else None
            for each in arguments
        ]
        output = _below_autograd(operator, keys, *arguments)
        if backward is not None:
            kept = [*(output[:-1] if isinstance(output, tuple) else ()), *arguments]
            # Autograd refuses to save the weights of a layer that was built under inference_mode.
            saved = [each if isinstance(each, Tensor) and not each.is_inference() else None for each in kept]
            context.save_for_backward(*saved)
            context.others = [
                each if tensor is None else None for each, tensor in zip(kept, saved, strict=True)
            ]
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = next((each for each in reversed(gradients) if each is not None), None)
        results: list[Tensor | None] = [None] * len(context.inputs)
        if given is None:
            return None, None, None, *results
        found: dict[int, Tensor] = {}
        if context.gradients_of is not None:
            pairs = zip(context.saved_tensors, context.others, strict=True)
            found = context.gradients_of(
                given, *(other if saved is None else saved for saved, other in pairs)
            )
        for place, like in enumerate(context.inputs):
            if like is not None and place in found:
                results[place] = found[place]
            elif like is not None:
                case = f"for {context.operator._schema.arguments[place].name} in this call"
                message = _no_gradient(context.operator, context.gradients_of is not None, case)
                results[place] = _gradient_of(given, message, *like)
        return None, None, None, *results
