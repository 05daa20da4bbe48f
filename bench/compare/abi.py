"""The part of include/billfish/billfish.h that the benchmark calls, for ctypes."""

import ctypes
from ctypes import c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

BF16, F32, E8M0, I32 = 0, 2, 3, 4
ACTIVATIONS_EXACT, ACTIVATIONS_FP8 = 0, 1
SWIGLU, SWIGLU_GPT_OSS = 0, 1
CPU, CUDA = 1, 2
DEVICE_MEMORY = 1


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
    )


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
    )


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.billfish_version.restype = c_char_p
        self._library.billfish_last_error.restype = c_char_p
        self.version: str = self._library.billfish_version().decode()

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function that returns a status. Structs go by address, and plain ints as int32_t."""
        passed = [ctypes.byref(each) if isinstance(each, Growable) else each for each in arguments]
        if getattr(self._library, name)(*passed) != 0:
            raise RuntimeError(f"{name}: {self._library.billfish_last_error().decode()}")
