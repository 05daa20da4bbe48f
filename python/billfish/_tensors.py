"""torch's devices, dtypes and tensors, as the C ABI takes them."""

import ctypes
from collections.abc import Sequence

import torch

from . import _abi
from .errors import InvalidArgumentError

DTYPES = {
    _abi.BF16: torch.bfloat16,
    _abi.F16: torch.float16,
    _abi.F32: torch.float32,
    _abi.E8M0: torch.float8_e8m0fnu,
    _abi.I32: torch.int32,
    _abi.I64: torch.int64,
    _abi.E4M3: torch.float8_e4m3fn,
}
# Engines keep e8m0 as plain bytes.
_CODES = {dtype: code for code, dtype in DTYPES.items()} | {torch.uint8: _abi.E8M0}


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in _CODES:
        raise InvalidArgumentError(f"{name} is {dtype}, which Billfish does not take")
    return _CODES[dtype]


def number_of(name: str, value: str, choices: Sequence[str]) -> int:
    if value not in choices:
        raise InvalidArgumentError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
    return choices.index(value)


def resolved(device: torch.device | str | None) -> torch.device:
    """With its index, if it is a GPU. None is the current GPU if torch has one, and otherwise the CPU."""
    found = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type != "cuda":
        raise InvalidArgumentError(f"the device is {found}, but must be the CPU or a CUDA GPU")
    if found.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return found


def device_struct(device: torch.device) -> _abi.Device:
    device = resolved(device)
    return _abi.Device(_abi.CUDA, device.index) if device.type == "cuda" else _abi.Device(_abi.CPU, 0)


def stream_of(device: torch.device) -> int | None:
    # torch.cuda.current_stream builds an object, which costs about as much as launching a kernel.
    return int(torch._C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else None


def aligned_bytes(size: int, device: torch.device) -> torch.Tensor:
    """A CPU tensor is not aligned enough by itself."""
    padded = torch.empty(size + _abi.ALIGNMENT, dtype=torch.uint8, device=device)
    return padded.narrow(0, -padded.data_ptr() % _abi.ALIGNMENT, size)


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else int(tensor.data_ptr())


def pointer(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(address(tensor))


def row_stride(tensor: torch.Tensor | None) -> int:
    """In bytes. A single row's is arbitrary in torch, and 0 means dense."""
    return 0 if tensor is None or tensor.shape[0] <= 1 else int(tensor.stride(0) * tensor.element_size())


def readable_rows(rows: torch.Tensor) -> torch.Tensor:
    """The matrix itself if kernels can read it in place, and otherwise a copy."""
    apart = rows.stride(1) == 1 and (rows.shape[0] <= 1 or rows.stride(0) >= rows.shape[1])
    if apart and (rows.data_ptr() | row_stride(rows)) % 16 == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def require_shape(name: str, tensor: torch.Tensor, *shape: int) -> None:
    if tuple(tensor.shape) != shape:
        raise InvalidArgumentError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")


def require_device(device: torch.device, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise InvalidArgumentError(f"{name} is on {tensor.device}, but must be on {device}")
