"""DeepGEMM's getters and setters. Only the alignment changes what Billfish does."""

from typing import Any

import torch

from ..errors import InvalidArgumentError
from . import native

_values: dict[str, Any] = {
    "num_sms": 0,
    "tc_util": 100,
    "pdl": False,
    "mk_alignment_for_contiguous_layout": 128,
}


def _set(name: str, value: Any) -> None:
    _values[name] = value
    native.pass_on(f"set_{name}", value)


def set_num_sms(new_num_sms: int) -> None:
    _set("num_sms", new_num_sms)


def get_num_sms() -> int:
    if _values["num_sms"] or not torch.cuda.is_available():
        return int(_values["num_sms"] or 1)
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_tc_util(new_tc_util: int) -> None:
    _set("tc_util", new_tc_util)


def get_tc_util() -> int:
    return int(_values["tc_util"])


def set_pdl(new_enable_pdl: bool) -> None:
    _set("pdl", new_enable_pdl)


def get_pdl() -> bool:
    return bool(_values["pdl"])


def set_ignore_compile_dims(new_value: bool) -> None:
    _set("ignore_compile_dims", new_value)


def set_block_size_multiple_of(new_value: int | tuple[int, int]) -> None:
    _set("block_size_multiple_of", new_value)


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    if new_value < 1:
        raise InvalidArgumentError(f"the alignment is {new_value}, but must be positive")
    _set("mk_alignment_for_contiguous_layout", new_value)


def get_mk_alignment_for_contiguous_layout() -> int:
    return int(_values["mk_alignment_for_contiguous_layout"])


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    real = native.working_module()
    return 128 if real is None else int(real.get_theoretical_mk_alignment_for_contiguous_layout(expected_m))
