"""Billfish, through its C ABI."""

import ctypes

import torch

from .. import abi
from ..job import Job
from ..library import Library
from ..weights import Projection, Weights
from .interface import Run

ALIGNMENT = 256  # of a workspace, which torch gives only on a GPU
SCALES_DTYPES = {torch.uint8: abi.E8M0, torch.bfloat16: abi.BF16, torch.float32: abi.F32}


def _matrices(projection: Projection, first_row: int, features: int) -> "ctypes.Array[abi.Matrix]":
    matrices = [
        abi.Matrix(
            features=features,
            k=projection.k,
            values=projection.values[expert, first_row].data_ptr(),
            scales=projection.scales[expert, first_row // projection.block[0]].data_ptr(),
            bias=None if projection.bias is None else projection.bias[expert, first_row].data_ptr(),
            scales_dtype=SCALES_DTYPES[projection.scales.dtype],
            bias_dtype=abi.BF16,
        )
        for expert in range(len(projection.values))
    ]
    return (abi.Matrix * len(matrices))(*matrices)


class Subject:
    def __init__(self, job: Job, weights: Weights, backend: str, fp8: bool) -> None:
        shape, format = job.shape, weights.down.format
        self._library = Library(job.library)
        self.version = self._library.version
        self._layer = ctypes.c_void_p()
        self._library.call(
            "billfish_experts_create",
            abi.ExpertsShape(
                hidden=shape.hidden,
                width=shape.width,
                experts=shape.experts,
                top_k=shape.top_k,
                encoding=abi.Encoding(format.number, format.block_rows, format.block_k),
                gating=abi.GATINGS.index("gpt_oss" if shape.gpt_oss else "swiglu"),
                limit=shape.limit,
                gate_up_bias=shape.gpt_oss,
                down_bias=shape.gpt_oss,
            ),
            abi.Options(
                device=abi.Device(abi.CUDA if job.device == "cuda" else abi.CPU),
                activations=abi.ACTIVATIONS.index("fp8" if fp8 else "exact"),
                backend=backend.encode(),
            ),
            ctypes.byref(self._layer),
        )
        torch.cuda.synchronize()  # the library may read the weights on another stream
        self._library.call(
            "billfish_experts_prepare",
            self._layer,
            0,
            shape.experts,
            _matrices(weights.gate_up, 0, shape.width),
            _matrices(weights.gate_up, shape.width, shape.width),
            _matrices(weights.down, 0, shape.hidden),
            abi.Transfer(source_memory=abi.DEVICE_MEMORY),
        )
        info = abi.LayerInfo()
        self._library.call("billfish_layer_describe", self._layer, info)
        self._variant = f"{info.exact_matrices} matrices left exact" if info.exact_matrices else "default"

    def variants(self, tokens: int) -> dict[str, Run]:
        size = ctypes.c_size_t()
        self._library.call(
            "billfish_layer_workspace_bytes", self._layer, ctypes.c_int64(tokens), ctypes.byref(size)
        )

        def run(inputs: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
            output = torch.empty_like(inputs)
            workspace = inputs.new_empty(size.value + ALIGNMENT, dtype=torch.uint8)
            call = abi.Call(
                tokens=tokens,
                input=inputs.data_ptr(),
                output=output.data_ptr(),
                workspace=workspace.data_ptr() + -workspace.data_ptr() % ALIGNMENT,
                workspace_bytes=size.value,
                stream=torch.cuda.current_stream().cuda_stream,
            )
            routing = abi.Routing(
                ids=ids.data_ptr(), weights=shares.data_ptr(), ids_dtype=abi.I32, weights_dtype=abi.F32
            )
            self._library.call("billfish_experts_run", self._layer, call, routing)
            return output

        return {self._variant: run}
