"""The part of billfish.h that the benchmark uses, so that it can time any version of the library."""

import ctypes
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

F32, E8M0, I32, BF16 = 2, 3, 4, 7
FP8_BLOCK = 1
CPU, CUDA = 1, 2
DEVICE_MEMORY = 1

# Each name's place is its number.
ACTIVATIONS = ("exact", "fp8", "int8")
GATINGS = ("swiglu", "gpt_oss")


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Device(ctypes.Structure):
    _fields_ = _fields(kind=c_int32, index=c_int32)


class Encoding(ctypes.Structure):
    _fields_ = _fields(format=c_int32, block_rows=c_int32, block_k=c_int32)


class Growable(ctypes.Structure):
    _fields_ = _fields(struct_size=c_size_t)

    def __init__(self, **values: object) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **values)


class Options(Growable):
    _fields_ = _fields(
        device=Device,
        dtype=c_int32,
        activations=c_int32,
        backend=c_char_p,
        progress=c_void_p,
        progress_context=c_void_p,
        batch_invariant=c_int32,
        reserved=c_int32,
        lossy_changes=c_int64,
        power_of_two_scales=c_int32,
        widen_weights=c_int32,
        weights_in_place=c_int64,
    )


class ExpertsShape(Growable):
    _fields_ = _fields(
        hidden=c_int64,
        width=c_int64,
        shared_width=c_int64,
        experts=c_int32,
        top_k=c_int32,
        encoding=Encoding,
        shared_encoding=Encoding,
        gating=c_int32,
        limit=c_float,
        gate_up_bias=c_int32,
        down_bias=c_int32,
        slope=c_float,
        up_limit=c_float,
        shared_limit=c_float,
        weights_on_input=c_int32,
        shared_gate=c_int32,
        has_down_encodings=c_int32,
        down_encoding=Encoding,
        shared_down_encoding=Encoding,
        latent=c_int64,
        latent_in_encoding=Encoding,
        latent_out_encoding=Encoding,
    )


class LinearShape(Growable):
    _fields_ = _fields(features=c_int64, k=c_int64, encoding=Encoding, bias=c_int32)


class LayerInfo(Growable):
    _fields_ = _fields(
        backend=c_char_p,
        device_name=c_char_p,
        device=Device,
        inputs=c_int64,
        outputs=c_int64,
        storage_bytes=c_size_t,
        expert_bytes=c_size_t,
        experts=c_int32,
        top_k=c_int32,
        exact_matrices=c_int64,
        requantized_matrices=c_int64,
        requantization_error=c_double,
        matrices=c_int64,
        report=c_void_p,
    )


class Matrix(Growable):
    _fields_ = _fields(
        name=c_char_p,
        scales_name=c_char_p,
        features=c_int64,
        k=c_int64,
        values=c_void_p,
        values_stride=c_int64,
        scales=c_void_p,
        scales_stride=c_int64,
        bias=c_void_p,
        bias_stride=c_int64,
        scales_dtype=c_int32,
        bias_dtype=c_int32,
        global_scale=c_void_p,
        global_scale_name=c_char_p,
        global_scale_divides=c_int32,
        reserved=c_int32,
    )


class Transfer(Growable):
    _fields_ = _fields(
        storage=c_void_p, storage_bytes=c_size_t, stream=c_void_p, source_memory=c_int32, reserved=c_int32
    )


class Call(Growable):
    _fields_ = _fields(
        tokens=c_int64,
        input=c_void_p,
        input_stride=c_int64,
        output=c_void_p,
        output_stride=c_int64,
        storage=c_void_p,
        workspace=c_void_p,
        workspace_bytes=c_size_t,
        stream=c_void_p,
        input_scales=c_void_p,
        input_scales_stride=c_int64,
        input_scales_group_stride=c_int64,
    )


class Routing(Growable):
    _fields_ = _fields(
        ids=c_void_p,
        weights=c_void_p,
        ids_dtype=c_int32,
        weights_dtype=c_int32,
        expert_map=c_void_p,
        expert_map_size=c_int32,
        expert_offset=c_int32,
        expected_slots=c_int32,
        skip_padding=c_int32,
    )
