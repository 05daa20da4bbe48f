"""Reads a tensor that holds a matrix of every expert, with its scales, as views."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._formats import VALUES_PER_ENTRY, WHOLE_ROW
from ...errors import BadDataError, InvalidArgumentError, UnsupportedError
from ...weight import Weight, encoding_of
from .files import Form, ModelFiles
from .layouts import Shape
from .stored import Stored, in_dtype_if_exact

# What follows a stack's name, less any "weight", in the names of its other tensors.
_ENDINGS = {
    **dict.fromkeys(("scale", "scales", "scale_inv"), "scales"),
    "scale_2": "global_scale",  # ModelOpt's
    "global_scale": "divisor",  # compressed-tensors'
    "amax": "amax",  # Inkling's global scale is the quotient of these two
    "outer_scale_denominator": "denominator",
}
_PUBLISHED_BLOCKS = ((128, 128), (32, 32))
_BLOCK_KEYS = ("weight_block_size", "block_structure", "block_size")


def _blocks_in(settings: Any) -> Iterator[tuple[int, int]]:
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key in _BLOCK_KEYS and isinstance(value, list) and len(value) == 2:
            yield int(value[0]), int(value[1])
        yield from _blocks_in(value)


def fits(form: Form, count: int, shape: Shape, inputs_first: bool) -> bool:
    rows, columns = shape[0], shape[1] / VALUES_PER_ENTRY.get(form.dtype, 1)
    if len(form.shape) == 4:  # gpt-oss's, whose rows are cut into blocks
        return not inputs_first and (*form.shape[:2], form.shape[2] * form.shape[3]) == (count, rows, columns)
    first, last = (columns, rows) if inputs_first else (rows, columns)
    return form.shape in ((count, first, last), (count * first, last))


class StackReader:
    def __init__(self, files: ModelFiles) -> None:
        self._files, self._keys = files, sorted(files.forms)
        self._blocks = [each for each in _blocks_in(files.config) if each[0] > 1] or _PUBLISHED_BLOCKS

    def tensors_beside(self, key: str) -> dict[str, str]:
        """The other tensors of the weight whose values are `key`, by their endings."""
        stem = re.sub(r"(\.weight)?(_packed|_blocks)?$", "", key, count=1)
        keys = self._keys[bisect.bisect(self._keys, stem) : bisect.bisect(self._keys, f"{stem}~")]
        matches = (re.fullmatch(r"[._](?:weight_)?(.+)", each[len(stem) :]) for each in keys if each != key)
        return {stem + match[0]: match[1] for match in matches if match}

    def read(
        self, key: str, count: int, shape: Shape, inputs_first: bool, bias: str | None
    ) -> tuple[Weight, Stored, bool]:
        """From values that `fits` has accepted. The last is the option power_of_two_scales."""
        keys = {"values": key} | ({} if bias is None else {"bias": bias})
        for other, ending in self.tensors_beside(key).items():
            if ending in _ENDINGS and keys.setdefault(_ENDINGS[ending], other) != other:
                raise BadDataError(f"{key} has both {keys[_ENDINGS[ending]]} and {other}")
        if "denominator" not in keys or "amax" not in keys:
            keys = {part: each for part, each in keys.items() if part not in ("amax", "denominator")}
        if self._files.forms[key].is_plain:  # any scales are left over, and the plan refuses them
            keys = {part: each for part, each in keys.items() if part in ("values", "bias")}
        elif "scales" not in keys:
            raise BadDataError(f"the files have {key}, but no scales for it")
        divides = "divisor" in keys and "global_scale" not in keys
        if divides:
            keys["global_scale"] = keys.pop("divisor")
        mapped = self._files.read(keys.values())
        tensors = {part: mapped[each] for part, each in keys.items()}

        values = tensors["values"].flatten(2) if tensors["values"].dim() == 4 else tensors["values"]
        values = values.view(count, -1, values.shape[-1])
        weight = Weight(
            values.mT if inputs_first else values,
            bias=tensors.get("bias"),
            global_scale_divides=divides,
            name=key,
            scales_name=keys.get("scales"),
            global_scale_name=keys.get("global_scale", keys.get("amax")),
        )
        if bias is not None and tensors["bias"].shape != (count, shape[0]):
            raise BadDataError(f"{bias} has shape {list(tensors['bias'].shape)}, not {[count, shape[0]]}")
        transposed, derived = ["values"] if inputs_first else [], {}
        if "amax" in keys:
            tensors["global_scale"] = tensors["amax"].float() / tensors["denominator"].float()
        if "global_scale" in tensors:
            each = _for_each_expert(str(weight.global_scale_name), tensors["global_scale"], count)
            weight = replace(weight, global_scale=each.float())
            derived = {} if "global_scale" in keys else {"global_scale": each.float()}
        if "scales" in keys:
            weight, flipped = self._with_scales(weight, tensors["scales"], inputs_first)
            transposed += ["scales"] if flipped else []
        parts = {
            part: (each, self._files.forms[each]) for part, each in keys.items() if part in weight.tensors()
        }
        others = tuple(each for part, each in keys.items() if part not in parts)
        stored = Stored(parts, shape[0], divides, count, tuple(transposed), derived, others)
        return weight, stored, _has_power_of_two_scales(weight)

    def _with_scales(self, weight: Weight, scales: torch.Tensor, inputs_first: bool) -> tuple[Weight, bool]:
        """In the first format that they fit. Also gives whether they were transposed."""
        count, name = len(weight.values), str(weight.scales_name)
        blocks: Sequence[tuple[int, int]] = self._blocks
        if scales.numel() in (1, count):
            grid, blocks = _for_each_expert(name, scales, count).view(count, 1, 1), [(WHOLE_ROW, WHOLE_ROW)]
            inputs_first = False
        elif scales.shape in ((count, weight.features), (count, weight.features, 1)):
            grid, inputs_first = scales.view(count, -1, 1), False
        else:
            grid = scales.mT if inputs_first and scales.dim() > 1 else scales
        # Some tools save one-byte scales in a wider type.
        narrow = torch.float8_e8m0fnu if weight.global_scale is None else torch.float8_e4m3fn
        for dtype in (grid.dtype, narrow):
            for block in blocks:
                candidate = replace(weight, scales=in_dtype_if_exact(grid, dtype), block=block)
                if _is_whole(candidate):
                    return candidate, inputs_first
        raise BadDataError(
            f"{name} is {scales.dtype} of shape {list(scales.shape)}, which fits no format of {weight.name}"
            + (" without a global scale" if weight.global_scale is None else "")
        )


def _for_each_expert(name: str, tensor: torch.Tensor, count: int) -> torch.Tensor:
    if tensor.numel() not in (1, count):
        raise UnsupportedError(f"{name} has shape {list(tensor.shape)}, but must have 1 or {count} numbers")
    return tensor.flatten().expand(count)


def _has_power_of_two_scales(stack: Weight) -> bool:
    if stack.scales is None or stack.format != "fp8_block":
        return True
    return stack.scales.element_size() == 1 or bool((stack.scales.float().frexp().mantissa == 0.5).all())


def _is_whole(stack: Weight) -> bool:
    assert stack.scales is not None
    try:
        encoding = encoding_of(stack)
    except InvalidArgumentError as error:
        raise UnsupportedError(str(error)) from None
    dtype = torch.float8_e8m0fnu if stack.scales.dtype == torch.uint8 else stack.scales.dtype
    return (
        dtype in encoding.info.scales_dtypes
        and (encoding.format == "int4") == (stack.values.dtype == torch.int32)  # in files, bytes are FP4
        and encoding.info.global_scale == (stack.global_scale is not None)
        and stack.scales.shape == (len(stack.values), *encoding.scales_shape(stack.features, stack.k))
    )
