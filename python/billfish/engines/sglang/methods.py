"""Quantisation methods that run SGLang's layers on Billfish."""

import contextvars
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.model_loader.loader import device_loading_context
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from ...errors import UnsupportedError
from ..fused_linear import linear_packing
from ..packing import Packing
from ..schemes import Scheme
from .parameters import add_experts, add_linear

ENGINE = "SGLang"
_loading_state = contextvars.ContextVar("loading_state", default=False)


class _Method:
    _packing: Packing

    def __init__(self, config: Any, scheme: Scheme, **settings: Any) -> None:
        offload = get_exec().offload
        self.quant_config, self._scheme = config, scheme
        self._settings = settings | {
            "batch_invariant": bool(get_exec().deterministic.enable_deterministic_inference),
            "offloading": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        }

    def process_weights_after_loading(self, layer: Any) -> None:
        if not _loading_state.get():
            self._packing.pack(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._packing.unpack(layer)


class BillfishExpertsMethod(_Method, FusedMoEMethodBase):
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        with_bias: bool = False,
        **attributes: Any,
    ) -> None:
        scheme, dtypes = self._scheme, self._scheme.dtypes(params_dtype)
        # For FlashInfer, the default on Blackwell, SGLang pads both sizes but not the input.
        hidden, width = layer.hidden_size_unpadded, attributes["moe_intermediate_size"] // layer.moe_tp_size
        if scheme.format == "mxfp4":  # its loaders cut a rank's width in whole groups
            width = -(intermediate_size_per_partition // -32) * 32
            if scheme.scales == "weight_scale_inv":  # DeepSeek-V4's converts numbers to these, not bits
                dtypes = torch.int8, torch.float8_e8m0fnu
        scheme = add_experts(layer, scheme, dtypes, (num_experts, hidden, width), with_bias, **attributes)
        stacks = [scheme.parameters(each, "weight_bias" if with_bias else None) for each in ("w13_", "w2_")]
        self._packing = Packing(ENGINE, layer, stacks, scheme.block, params_dtype, **self._settings)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """With no runner, SGLang delivers plain top-k ids, numbered within this rank."""
        self.runner = None

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        ids, weights = dispatch_output.topk_output.topk_ids, dispatch_output.topk_output.topk_weights
        # Models leave this factor to a runner that has not asked for it in the top-k, as Triton's has not.
        if (factor := layer.moe_runner_config.routed_scaling_factor) not in (None, 1):
            weights = weights * factor
        return StandardCombineInput(
            self._packing.run_experts(layer, dispatch_output.hidden_states, ids, weights)
        )


class BillfishLinearMethod(_Method, LinearMethodBase):
    """No subclass of a format's own method, since SGLang's fused kernels read those weights directly."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        k, widths, scheme = input_size_per_partition, output_partition_sizes, self._scheme
        layer.input_size_per_partition, layer.output_size_per_partition = k, sum(widths)
        layer.logical_widths, layer.orig_dtype = widths, params_dtype
        add_linear(layer, scheme, scheme.dtypes(params_dtype), widths, k, attributes["weight_loader"])
        self._packing = linear_packing(ENGINE, layer, scheme, widths, params_dtype, **self._settings)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor):
            raise UnsupportedError(
                "this model quantises a linear layer's input itself; set BILLFISH_LAYERS=experts"
            )
        return self._packing.run_linear(layer, x, bias)


def load_state(stock: Any, loader: Any, *arguments: Any, **keywords: Any) -> Any:
    """The layers stay unpacked while it runs, so that their state dict is their own memory."""

    def each_layer(model: torch.nn.Module, step: str) -> None:
        for layer in model.modules():
            if isinstance(method := getattr(layer, "quant_method", None), _Method):
                with device_loading_context(layer, method._packing.device):
                    getattr(method, step)(layer)

    given = next(
        (each for each in (*arguments, *keywords.values()) if isinstance(each, torch.nn.Module)), None
    )
    if given is not None:
        each_layer(given, "restore_weights_before_loading")
    token = _loading_state.set(True)
    try:
        result = stock(loader, *arguments, **keywords)
    finally:
        _loading_state.reset(token)
    each_layer(result if given is None else given, "process_weights_after_loading")
    return result
