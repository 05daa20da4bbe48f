"""Quantisation methods that run vLLM's layers on Billfish. vLLM's own methods still create the parameters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.offloader import NoopOffloader, get_offloader, should_pin_memory
from vllm.platforms import current_platform

from ..fused_linear import linear_packing
from ..packing import Packing
from ..schemes import Scheme
from . import dispatch

ENGINE = "vLLM"
_IN_HOST_MEMORY = "_vllm_is_uva_offloaded"


def _shared_settings() -> dict[str, Any]:
    offloading = not isinstance(get_offloader(), NoopOffloader)
    return {"batch_invariant": bool(envs.VLLM_BATCH_INVARIANT), "offloading": offloading}


def _pack(packing: Packing, layer: Any) -> None:
    """vLLM takes a parameter that still has its mark to be in host memory, and leaves it where it is."""
    if packing.is_packed(layer):
        return
    tensors = packing.tensors(layer)
    offloaded = any(getattr(each, _IN_HOST_MEMORY, False) for each in tensors)
    packing.pack(layer)
    if offloaded:
        with torch.inference_mode(tensors[0].is_inference()):
            host = torch.empty_like(tensors[0].data, device="cpu", pin_memory=should_pin_memory())
            tensors[0].data = current_platform.get_accelerator_view_from_cpu_tensor(
                host.copy_(tensors[0].data)
            )
        setattr(tensors[0], _IN_HOST_MEMORY, True)


class ExpertsMethod(FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(self, stock: Any, scheme: Scheme, settings: dict[str, Any]) -> None:
        super().__init__(stock.moe)
        self._stock, self._scheme, self._settings = stock, scheme, settings
        # The loaders ask for these.
        self.uses_weight_scale_2_pattern = stock.uses_weight_scale_2_pattern
        for name in ("use_global_sf", "weight_dtype", "weight_scale_refine"):
            if hasattr(stock, name):
                setattr(self, name, getattr(stock, name))

    def maybe_roundup_sizes(self, hidden: int, width: int, *others: object) -> tuple[int, int]:
        # Dispatchers have sizes of their own, and the loaders cut a rank's width in whole groups.
        return super().maybe_roundup_sizes(hidden, width, *others)[0], -(width // -32) * 32

    def create_weights(self, layer: Any, **settings: Any) -> None:
        with skip_checkpoint_backend_selection():
            self._stock.create_weights(layer, **settings)
        bias = "bias" if hasattr(layer, "w13_bias") else None
        stacks = [self._scheme.parameters(prefix, bias) for prefix in ("w13_", "w2_")]
        self._packing = Packing(
            ENGINE,
            layer,
            stacks,
            self._scheme.block,
            self.moe.in_dtype,
            **_shared_settings(),
            **self._settings,
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        _pack(self._packing, layer)
        if self.moe_kernel is None and dispatch.is_needed(layer):
            self.moe_kernel = dispatch.kernel_for(layer, self._packing)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any
    ) -> Any:
        if self.moe_kernel is not None:
            return dispatch.run(self.moe_kernel, layer, x, topk_weights, topk_ids, **shared_experts)
        return self._packing.run_experts(layer, x, topk_ids, topk_weights, layer.expert_map)


@functools.cache
def _named(name: str) -> Any:
    return type(name, (ExpertsMethod,), {"__module__": __name__})


def experts_method(stock: Any, scheme: Scheme, **settings: Any) -> Any:
    """Its class has the name of vLLM's, by which the loaders choose how to read a checkpoint."""
    return _named(type(stock).__name__)(stock, scheme, settings)


class LinearMethod(LinearMethodBase):
    """No subclass of a format's own method, since vLLM reads the weights of those directly."""

    def __init__(self, stock: Any, scheme: Scheme, choose: Callable[[dict[str, Any]], Any]) -> None:
        self._stock, self._scheme, self._choose = stock, scheme, choose

    def create_weights(self, layer: Any, *sizes: Any, **settings: Any) -> None:
        names = (
            "input_size_per_partition",
            "output_partition_sizes",
            "input_size",
            "output_size",
            "params_dtype",
        )
        arguments = dict(zip(names, sizes, strict=False)) | settings
        choice = self._choose(arguments)
        if not isinstance(choice, bool):
            layer.quant_method = choice
            choice.create_weights(layer, **arguments)
            return
        with skip_checkpoint_backend_selection():
            self._stock.create_weights(layer, **arguments)
        widths, self._dtype = arguments["output_partition_sizes"], arguments["params_dtype"]
        self._packing = linear_packing(
            ENGINE, layer, self._scheme, widths, self._dtype, engine_uses_fp8=choice, **_shared_settings()
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        _pack(self._packing, layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # With an FP8 cache, latent attention may pass its keys as e4m3.
        return self._packing.run_linear(layer, x.to(self._dtype), bias)
