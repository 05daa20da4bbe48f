"""Describes a tensor that holds a matrix of every expert, with its scales."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._binding import query
from ..._formats import FORMATS, VALUES_PER_ENTRY
from ..._tensors import dtype_named
from ...errors import BadDataError, UnsupportedError
from ...weight import Weight
from .files import Form, ModelFiles, Tensors
from .layouts import Shape
from .stored import Array, Stored, in_dtype_if_exact

# Inkling's NVFP4 has the first over the second as its global scale.
QUOTIENT = ("_amax", "_outer_scale_denominator")


def fits(form: Form, count: int, shape: Shape, inputs_first: bool) -> bool:
    rows, columns = shape[0], shape[1] / VALUES_PER_ENTRY.get(form.dtype, 1)
    if len(form.shape) == 4:  # gpt-oss's, whose rows are cut into blocks
        return not inputs_first and (*form.shape[:2], form.shape[2] * form.shape[3]) == (count, rows, columns)
    first, last = (columns, rows) if inputs_first else (rows, columns)
    return form.shape in ((count, first, last), (count * first, last))


class MappedStack(NamedTuple):
    stored: Stored
    tensors: Tensors  # each part's, dense, and in a dtype that the format takes
    block: tuple[int, int] = Weight.block

    def weight(self, half: int) -> Weight:
        """[count, features, k]. Where gate and up have a scale each, it has that of one `half`."""
        arrays, count = self.stored.parts | self.stored.computed, self.stored.count
        assert count is not None
        views = {part: arrays[part].view(each, count, half) for part, each in self.tensors.items()}
        return Weight(
            views["values"],
            views.get("scales"),
            views["global_scale"][:, 0, 0] if "global_scale" in views else None,
            views["bias"][..., 0] if "bias" in views else None,
            self.block,
            self.stored.divides,
            *(arrays[part].key if part in arrays else None for part in ("values", "scales", "global_scale")),  # type: ignore[arg-type]
        )

    def runnable(self) -> "MappedStack":
        """Unquantised values run only as bf16."""
        values = self.tensors["values"]
        if Form.of(values).is_plain:
            values = in_dtype_if_exact(values, torch.bfloat16)
            if values.dtype != torch.bfloat16:
                raise UnsupportedError(f"{self.stored.name} is {values.dtype}, and bfloat16 would round it")
        return self._replace(tensors=self.tensors | {"values": values})

    @property
    def has_power_of_two_scales(self) -> bool:
        """As the option means it, which only block FP8 can fail."""
        scales = self.tensors.get("scales")
        if scales is None or scales.element_size() == 1 or self.weight(0).format != "fp8_block":
            return True
        return bool((scales.float().frexp().mantissa == 0.5).all())


def read_stack(
    files: ModelFiles,
    key: str,
    count: int,
    shape: Shape,
    *,
    inputs_first: bool,
    joined: bool,
    bias: str | None,
) -> MappedStack:
    """`fits` has accepted `key`. It is `joined` if it has both gate and up."""

    def dense(name: str, rows: int, columns: int) -> Array:
        if name not in files.forms or math.prod(files.forms[name].shape) != count * rows * columns:
            raise BadDataError(f"{key} needs a {name} with {count} matrices of {rows} x {columns}")
        return Array.dense(name, files.forms[name], rows, columns, inputs_first)

    features, k = shape
    if files.forms[key].is_plain:  # in any float type, which the library would not take
        parts = {"values": dense(key, *shape)} | ({} if bias is None else {"bias": dense(bias, features, 1)})
        return _mapped(files, Stored(parts, features, False, count))
    if all(key + ending in files.forms for ending in QUOTIENT):
        block = FORMATS["nvfp4"].block[1]
        parts = {
            "values": dense(key, features, k // 2),
            "scales": dense(f"{key}_scale", features, k // block),
        }
        keys = tuple(key + ending for ending in QUOTIENT)
        amax, denominator = (each.float() for each in files.read(keys).values())
        quotient = (amax / denominator).expand(count).contiguous()
        computed = {"global_scale": replace(Array.dense(keys[0], Form.of(quotient), 1, 1), fixed=quotient)}
        stack = _mapped(files, Stored(parts, features, False, count, computed, keys))
        return stack._replace(tensors=stack.tensors | {"global_scale": quotient})

    name = re.sub(r"(\.q?weight)?(_packed|_blocks)?$", "", key, count=1)
    facts = query(
        "describe_stack", files.library.address, name, count, *shape, inputs_first, joined, bias is not None
    )
    parts = {}
    for part, (own, rows, columns, *strides) in facts["parts"].items():
        form = files.forms[own]
        *steps, up_offset = (each // form.dtype.itemsize for each in strides)
        columns = k // VALUES_PER_ENTRY[form.dtype] if part == "values" else columns
        parts[part] = Array(own, form, (rows, columns), tuple(steps), up_offset)
    stack = _mapped(files, Stored(parts, features, facts["divides"], count, beside=tuple(facts["checked"])))
    scales, dtype = stack.tensors["scales"], dtype_named(facts["scales_dtype"])
    stack.tensors["scales"] = (
        scales.view(dtype) if scales.element_size() == 1 else in_dtype_if_exact(scales, dtype)
    )
    if stack.tensors["scales"].dtype != dtype:
        raise BadDataError(f"{parts['scales'].key} has scales that its format's {dtype} cannot hold")
    if "global_scale" in parts:
        stack.tensors["global_scale"] = stack.tensors["global_scale"].float()
    return stack._replace(block=tuple(facts["block"]))


def _mapped(files: ModelFiles, stored: Stored) -> MappedStack:
    tensors = files.read(stored.keys)
    return MappedStack(stored, {part: tensors[array.key] for part, array in stored.parts.items()})
