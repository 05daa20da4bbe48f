"""The ways in which checkpoints publish a quantised matrix: a config, and tensors by name."""

from dataclasses import replace
from typing import NamedTuple

import billfish
import plain
import torch

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"all": group},
        "ignore": [],
    }


def _floats(bits, strategy, **more):
    return {"type": "float", "num_bits": bits, "strategy": strategy} | more


def _modelopt(algorithm, **more):
    return {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": []} | more


def _random(format, features, k):
    if format in ("mxfp4", "nvfp4", "fp8_block"):
        return plain.random_weight(format, features, k)
    group = {"int4": 64, "mxfp8": 32, "fp8_row": k}[format]
    scales = (torch.rand(features, k // group) + 0.5) / k**0.5
    if format == "int4":
        values = torch.randint(256, (features, k // 2), dtype=torch.uint8).view(torch.int32)
        return billfish.Weight(values, (scales / 4).bfloat16())
    values = torch.randn(features, k).to(torch.float8_e4m3fn)
    return billfish.Weight(
        values, scales.to(torch.float8_e8m0fnu) if format == "mxfp8" else scales, block=(1, group)
    )


class Checkpoint(NamedTuple):
    format: str
    config: dict
    values: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None
    input_scale: str | None = None

    def random(self, features, k):
        weight = _random(self.format, features, k)
        if self.global_scale is None:
            return weight
        # Each matrix has a scale of its own, also those that an engine joins.
        scale = weight.global_scale * (torch.rand(()) + 0.5)
        divides = self.global_scale == "weight_global_scale"
        return replace(weight, global_scale=1 / scale if divides else scale, global_scale_divides=divides)

    def tensors(self, weight):
        scales = weight.scales.view(torch.uint8) if self.format.startswith("mx") else weight.scales
        named = {self.values: weight.values, self.scales: scales}
        if self.global_scale:
            named[self.global_scale] = weight.global_scale.reshape(())
        if self.input_scale:
            named[self.input_scale] = torch.tensor(0.25)
        if self.format == "int4":
            named["weight_shape"] = torch.tensor([weight.features, weight.k])
        return named


_TOKENS = _floats(8, "token", dynamic=True)
_NVFP4, _MX = _floats(4, "tensor_group", group_size=16), {"group_size": 32, "scale_dtype": "torch.uint8"}
CHECKPOINTS = {
    "Fp8Block": Checkpoint("fp8_block", FP8, scales="weight_scale_inv"),
    "ModelOptNvfp4": Checkpoint(
        "nvfp4",
        {"quant_method": "modelopt_fp4", "quantization": _modelopt("NVFP4", group_size=16)},
        global_scale="weight_scale_2",
        input_scale="input_scale",
    ),
    "Mxfp8": Checkpoint(
        "mxfp8",
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        scales="weight_scale_inv",
    ),
    "CompressedFp8Block": Checkpoint(
        "fp8_block",
        _compressed(
            "float-quantized",
            _floats(8, "block", block_structure=[128, 128]),
            _floats(8, "group", group_size=128, dynamic=True),
        ),
    ),
    "CompressedFp8Row": Checkpoint("fp8_row", _compressed("float-quantized", _floats(8, "channel"), _TOKENS)),
    "CompressedInt4": Checkpoint(
        "int4",
        _compressed("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}),
        "weight_packed",
    ),
    "CompressedMxfp4": Checkpoint(
        "mxfp4", _compressed("mxfp4-pack-quantized", _floats(4, "group", **_MX)), "weight_packed"
    ),
    "CompressedMxfp8": Checkpoint(
        "mxfp8",
        _compressed("mxfp8-quantized", _floats(8, "group", **_MX), _floats(8, "group", dynamic=True, **_MX)),
    ),
    "CompressedNvfp4": Checkpoint(
        "nvfp4",
        _compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
        "weight_packed",
        global_scale="weight_global_scale",
        input_scale="input_global_scale",
    ),
}


_ALIKE_IN_EVERY_FORMAT = (
    "an_update_that_was_not_begun_fails", "bad_settings_are_named", "no_tokens",
    "offloading_that_runs_on_a_state_dict_stays_with_vllm", "running_before_loading_is_refused",
    "the_weight_cache_stays_with_sglang", "the_whole_layer_routes_and_adds_its_shared_expert",
)  # fmt: skip


def cases(checkpoints, *bases):
    """For each checkpoint and each pair of bases, a class by its name."""
    repeated = dict.fromkeys(f"test_{each}" for each in _ALIKE_IN_EVERY_FORMAT)
    return {
        name + second.__name__: type(
            name + second.__name__,
            (first, second),
            repeated | {"checkpoint": each, "__module__": first.__module__},
        )
        for name, each in checkpoints.items()
        for first, second in bases
    }
