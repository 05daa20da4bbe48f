"""Implementations of LMDeploy's operators, and the hooks that hand them its layers."""

import functools
from typing import Any

import torch
from lmdeploy.pytorch.backends.blockedf8_modules import LinearBlockedF8BuildSpec
from lmdeploy.pytorch.backends.cuda.blockedf8_modules import CudaLinearBlockedF8Impl
from lmdeploy.pytorch.backends.moe import FusedMoEBlockedF8BuildSpec, FusedMoEV4FP4BuildSpec
from lmdeploy.pytorch.nn.linear.blocked_fp8 import BlockedF8Linear
from lmdeploy.pytorch.nn.moe.blocked_fp8 import FusedMoEBlockedF8
from lmdeploy.pytorch.nn.moe.v4_fp4 import FusedMoEV4FP4
from torch import Tensor

from ..._patching import around
from ...errors import InvalidArgumentError, UnsupportedError
from .. import Obstacle
from ..packing import Packing, Parameters
from ..policy import Kind, Layers, odd_sizes

_ENGINE = "LMDeploy"


class _Operator:
    """It reads its layer's parameters, and not those that `forward` is given, which are the same."""

    def __init__(self, spec: Any, batch_invariant: bool) -> None:
        # All of LMDeploy's own kernels for these layers take e4m3 activations.
        self._settings: dict[str, Any] = {"batch_invariant": batch_invariant, "engine_uses_fp8": True}
        self._spec = spec
        self._layer: Any = None
        self._packing: Packing  # from the first call of pack on

    def pack(self, layer: torch.nn.Module) -> None:
        if self._layer is None:
            self._layer, self._packing = layer, self._adopt(layer)
        self._packing.pack(layer)
        # An update has no first step: it just calls the loaders.
        for parameter in layer.parameters():
            if getattr(parameter.weight_loader, "func", None) != self._unpack_and_load:
                parameter.weight_loader = functools.partial(self._unpack_and_load, parameter.weight_loader)

    def unpack(self) -> None:
        if self._layer is not None:
            self._packing.unpack(self._layer)

    def _unpack_and_load(self, loader: Any, *arguments: object, **keywords: object) -> object:
        self.unpack()
        return loader(*arguments, **keywords)

    def _packed(self) -> Packing:
        if self._layer is None:
            raise InvalidArgumentError(
                "the layer has no weights yet; the last update must have finished=True"
            )
        self._packing.pack(self._layer)  # LMDeploy may run a request between the parts of an update
        return self._packing

    def _adopt(self, layer: Any) -> Packing:
        raise NotImplementedError


class Fp4Experts(_Operator):
    def forward(self, input: Tensor, weights: Tensor, ids: Tensor, *_parameters: Tensor) -> Tensor:
        return self._packed().run_experts(self._layer, input, ids, weights)

    def _adopt(self, layer: Any) -> Packing:
        stacks = [Parameters(f"{name}.weight", f"{name}.scale") for name in ("gate_up", "down")]
        limit = max(self._spec.swiglu_limit, 0.0)
        return Packing(_ENGINE, layer, stacks, (1, 32), torch.bfloat16, limit=limit, **self._settings)


class Fp8Experts(_Operator):
    def forward(
        self, input: Tensor, weights: Tensor, ids: Tensor, *_parameters: Tensor, **_more: Any
    ) -> Tensor:
        if self._spec.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return self._packed().run_experts(self._layer, input, ids, weights)

    def pack(self, layer: Any) -> None:
        # With more ranks than blocks of width some get nothing, and their layer answers by itself.
        if layer.ffn_dim > 0:
            super().pack(layer)

    def _adopt(self, layer: Any) -> Packing:
        if layer.down.bias is not None:
            raise UnsupportedError(
                "LMDeploy rounds these experts' biases to e4m3; set BILLFISH_LAYERS=linear"
            )
        stacks = [Parameters(f"{name}.weight", f"{name}.weight_scale_inv") for name in ("gate_up", "down")]
        block = [self._spec.block_size] * 2
        return Packing(_ENGINE, layer, stacks, block, layer.dtype, **self._settings)


class Fp8Linear(_Operator, CudaLinearBlockedF8Impl):
    """LMDeploy's half of it adds the bias and reduces."""

    def _gemm(self, input: Tensor, *_parameters: Tensor) -> Tensor:
        return self._packed().run_linear(self._layer, input)

    def _adopt(self, layer: Any) -> Packing:
        matrix, block = Parameters("weight", "weight_scale_inv"), [self._spec.block_size] * 2
        return Packing(_ENGINE, layer, [matrix], block, layer.dtype, **self._settings)


_OPERATORS: dict[type, tuple[Layers, str, type[_Operator]]] = {
    FusedMoEV4FP4BuildSpec: ("experts", "mxfp4", Fp4Experts),
    FusedMoEBlockedF8BuildSpec: ("experts", "fp8_block", Fp8Experts),
    LinearBlockedF8BuildSpec: ("linear", "fp8_block", Fp8Linear),
}


def _obstacles(spec: Any) -> list[Obstacle]:
    values = getattr(spec, "fp8_dtype", torch.float8_e4m3fn)
    return [
        (getattr(spec, "ep_size", 1) > 1, "expert parallelism"),
        (getattr(spec, "custom_gateup_act", False), "an activation of their own"),
        (values != torch.float8_e4m3fn, f"values in {values}"),
        odd_sizes(getattr(spec, "in_features", 0)),
    ]


def build_op(stock: Any, backend: type, spec: Any, *, enable_deterministic: bool = False) -> Any:
    if type(spec) in _OPERATORS:
        layers, format, operator = _OPERATORS[type(spec)]
        if Kind(_ENGINE, layers, format).can_run(_obstacles(spec)):
            _hook_layers()
            return operator(spec, enable_deterministic)
    return stock(backend, spec, enable_deterministic=enable_deterministic)


def _update_weights(stock: Any, layer: Any) -> None:
    if isinstance(layer.impl, _Operator):
        layer.impl.pack(layer)
    else:
        stock(layer)


def _get_unquantized_weight(stock: Any, layer: Any, out_dtype: torch.dtype) -> Tensor:
    """Latent attention folds one of its projections into others, after every load."""
    if not isinstance(layer.impl, _Operator) or layer.weight.dim() == 2:
        return stock(layer, out_dtype)
    layer.impl.unpack()
    weight = stock(layer, out_dtype)
    layer.impl.pack(layer)
    return weight


@functools.cache
def _hook_layers() -> None:
    for kind in (FusedMoEV4FP4, FusedMoEBlockedF8, BlockedF8Linear):
        around(kind, "update_weights")(_update_weights)
    around(BlockedF8Linear, "get_unquantized_weight")(_get_unquantized_weight)
