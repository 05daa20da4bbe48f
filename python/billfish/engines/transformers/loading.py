"""billfish.from_pretrained, and what it is asked for in the form that transformers takes."""

import os
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers.utils.quantization_config import QuantizationConfigMixin
from typing_extensions import Unpack

from ..._formats import QUANTIZED
from ..._tensors import require_among, resolved
from ...checkpoint import PathLike
from ...errors import InvalidArgumentError, UnsupportedError
from ...selection import Options, checked_options
from .files import MODELOPT_CONFIG

# Before 5.15, some DeepSeek-V4 files load with random attention. This module is the first to be imported,
# so the others cannot trip over an old release.
if Version(transformers.__version__).release < (5, 15):
    raise UnsupportedError(f"transformers is {transformers.__version__}, but Billfish needs 5.15 or later")

METHOD = "billfish"
# With these, transformers would read other tensors than Billfish does, cut them up, or return no plain model.
_NOT_FOR_LOADING = (
    *("variant", "gguf_file", "state_dict", "key_mapping", "config", "quantization_config"),
    *("tp_plan", "tp_size", "distributed_config", "output_loading_info", "dtype", "torch_dtype"),
    "ignore_mismatched_sizes",
)
_HUB_KEYS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "force_download", "proxies")


def require_16_bits(dtype: object) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise InvalidArgumentError(f"dtype is {dtype}, but must be torch.bfloat16 or torch.float16")


class BillfishConfig(QuantizationConfigMixin):
    """A `quantization_config` for transformers, with the arguments of billfish.from_pretrained."""

    def __init__(
        self,
        quantize: str | None = None,
        *,
        experts_device: torch.device | str | int | None = None,
        **options: Unpack[Options],
    ) -> None:
        if quantize is not None:
            require_among("quantize", quantize, QUANTIZED)
        # Here, since a model may have no packed layer that would check them.
        checked_options(options)
        if options.get("widen_weights"):
            raise InvalidArgumentError("for widened weights, use transformers' own from_pretrained")
        if quantize is not None and options.get("weights_in_place"):
            raise InvalidArgumentError(
                "weights_in_place needs quantised files: quantise, save, and load that"
            )
        self.quant_method = METHOD
        self.quantize = quantize
        self.options = options
        # Devices are text, because transformers prints a config as JSON.
        self.experts_device = None if experts_device is None else str(resolved(experts_device))
        self.device: str | None = None  # of the whole model, where there is no device_map

    def to_dict(self) -> dict[str, Any]:
        settings = {"quantize": self.quantize, "experts_device": self.experts_device, **self.options}
        return {"quant_method": METHOD, **settings}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **_: object) -> "BillfishConfig":
        return cls(**{key: value for key, value in config_dict.items() if key != "quant_method"})


def from_pretrained(
    name_or_path: PathLike,
    *,
    quantize: str | None = None,
    device: torch.device | str | int | None = None,
    experts_device: torch.device | str | int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    loading: dict[str, Any] | None = None,
    **options: Unpack[Options],
) -> Any:
    """A model on `device`, with its routed experts on `experts_device` if that is given.

    `quantize` packs an unquantised model: its experts in that format, and its other projections in block FP8.
    `loading` goes to transformers' from_pretrained: a revision, say, or a device_map in place of `device`.
    """
    loading = dict(loading or {})
    require_16_bits(dtype)
    settings = BillfishConfig(quantize, experts_device=experts_device, **options)
    for key in _NOT_FOR_LOADING:
        if loading.pop(key, None):
            raise InvalidArgumentError(f"loading has '{key}', which Billfish cannot follow")
    if loading.get("device_map") is None:
        settings.device = str(resolved(device))
    elif device is not None:
        raise InvalidArgumentError("there is both a device and a device_map in loading; give one of them")

    from .classes import classes_for, config_of  # these two need a release that has passed the check above
    from .plan import MissingPartError

    name = os.fspath(name_or_path)
    config, unused = config_of(name, loading)
    hub = {key: loading[key] for key in _HUB_KEYS if key in loading}
    # transformers does not download this file, which alone names the format of some ModelOpt models.
    transformers.utils.cached_file(name, MODELOPT_CONFIG, _raise_exceptions_for_missing_entries=False, **hub)
    # Or transformers would warn that it skips a method that only Billfish knows.
    config.quantization_config = {"quant_method": METHOD}
    passed = {key: value for key, value in loading.items() if key in unused or not hasattr(config, key)}
    passed |= {"use_safetensors": True, "config": config, "dtype": dtype, "quantization_config": settings}
    first, *others = classes_for(config)
    try:
        return first.from_pretrained(name, **passed)
    except MissingPartError:
        if not others:
            raise
    # Copies of a multimodal model's text part often keep its config.
    return others[0].from_pretrained(name, **passed)
