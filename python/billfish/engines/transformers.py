"""Loads a transformers model whose quantised weights stay packed.

transformers builds the model and loads its other tensors. The packed ones never reach it: their modules are
empty while it loads, and are then read from the mapped files.
"""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._tensors import resolved
from ..checkpoint import Files, PathLike, Source
from ..errors import InvalidArgumentError, UnsupportedError
from ..experts import Experts
from ..linear import Linear
from ..selection import Options
from ..weight import Weight
from . import announce
from .packed_tensors import Names, PackedTensors, Tensors

if TYPE_CHECKING:
    from typing import Unpack

_METHOD = "billfish"
# With these, transformers would read other tensors than Billfish does, cut them up, or return no plain model.
_NOT_FOR_LOADING = (
    *("variant", "gguf_file", "state_dict", "key_mapping", "config", "quantization_config"),
    *("tp_plan", "distributed_config", "output_loading_info", "dtype", "torch_dtype"),
)


class VisitingExperts(Experts):
    """Experts that may lie on another device than the rest of the model."""

    def forward(self, input: torch.Tensor, *routing: torch.Tensor, **keywords: Any) -> torch.Tensor:
        visitors = (each.to(self.storage.device) for each in (input, *routing))
        return super().forward(*visitors, **keywords).to(input.device)


class GroupedLinear(torch.nn.Module):
    """DeepSeek-V4's block-diagonal projection, from [..., groups, k] to [..., groups, features]."""

    def __init__(self, weight: Weight, groups: int, **settings: Any) -> None:
        super().__init__()
        each = weight.features // groups
        self.parts = torch.nn.ModuleList(
            Linear(weight.rows(i * each, (i + 1) * each), **settings) for i in range(groups)
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.stack([part(input[..., i, :]) for i, part in enumerate(self.parts)], dim=-2)

    def export(self) -> Weight:
        parts: list[Weight] = [part.export() for part in self.parts]
        by_rows = [name for name in parts[0].tensors() if name != "global_scale"]
        return replace(
            parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in by_rows}
        )


class _Config(QuantizationConfigMixin):
    def __init__(self, **_unused: object) -> None:
        self.quant_method = _METHOD


class _Quantizer(HfQuantizer):
    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **_: object
    ) -> None:
        self._packed = PackedTensors(checkpoint_files)
        self._savers: list[Callable[[], Tensors]] = []
        self._unused: Tensors = {}
        self._layers: dict[str, int] = {}  # by the name of the experts' module
        self._linears: dict[str, tuple[str, int | None]] = {}  # the prefix in the files, and the groups
        modules = dict(model.named_modules())
        for name in modules:
            found = re.fullmatch(r".*\blayers\.(\d+)\.mlp\.experts", name)
            if found and int(found[1]) in self._packed.experts:
                if isinstance(modules[name], torch.nn.ModuleList):
                    raise UnsupportedError(
                        f"{name} is a list of modules, but Billfish replaces only the experts of "
                        "transformers' own classes: leave out trust_remote_code"
                    )
                self._layers[name] = int(found[1])
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        state = model.state_dict()
        for prefix in self._packed.linears:
            key, _pattern = rename_source_key(
                f"{prefix}.weight", renamings, [], model.base_model_prefix, state
            )
            name = (key if key in state else f"{prefix}.weight").removesuffix(".weight")
            if name not in modules:
                continue  # a draft layer, which transformers leaves out, or one that is refused below
            groups = getattr(modules[name], "n_groups", None)
            if type(modules[name]) is not torch.nn.Linear and groups is None:
                raise UnsupportedError(
                    f"{prefix} is quantised, but is a {type(modules[name]).__name__} and no linear layer"
                )
            self._linears[name] = prefix, groups
        for name in (*self._layers, *self._linears):
            model.set_submodule(name, torch.nn.Module())
        self._refuse_the_rest(model, renamings, converters)
        # Now, so that what Billfish cannot run is refused before transformers has read the rest.
        files = Files(Path(checkpoint_files[0]).parent)
        self._sources: dict[str, Source] = {name: files.moe(layer) for name, layer in self._layers.items()}
        self._sources |= {name: files.linear(prefix) for name, (prefix, _) in self._linears.items()}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            self._ignored(renamings),
        }

    def _refuse_the_rest(self, model: Any, renamings: list[Any], converters: list[Any]) -> None:
        """transformers would load such codes without their scales, or leave their parameter random."""
        taken = {prefix for prefix, _ in self._linears.values()}
        taken |= {self._packed.experts[layer] for layer in self._layers.values()}
        state = model.state_dict()
        for key in self._packed.quantized_beside(taken):
            plain = re.sub(r"_(packed|blocks)$", "", key)
            target = rename_source_key(plain, renamings, converters, model.base_model_prefix, state)[0]
            parameter = state.get(target, state.get(plain))
            if parameter is not None and parameter.is_floating_point():
                raise UnsupportedError(
                    f"{key} is quantised, but belongs to no experts or linear layer that Billfish knows "
                    f"in a {model.config.model_type} model"
                )

    def _ignored(self, renamings: list[Any]) -> str:
        """A pattern for the packed tensors, which transformers reports under their new names."""
        prefixes = {prefix for prefix, _ in self._linears.values()}
        prefixes |= {rename_source_key(f"{each}.", renamings, [])[0].removesuffix(".") for each in prefixes}
        layers = "|".join(map(str, self._layers.values()))
        return rf"layers\.({layers})\.(mlp|ffn)\.experts\." + "".join(
            rf"|{re.escape(each)}\.[^.]*$" for each in prefixes
        )

    def fill(self, model: Any, experts_device: torch.device | None, options: Options) -> None:
        for name, (prefix, groups) in self._linears.items():
            source = self._sources.pop(name)
            weight = source.weight()
            settings = {**source.options, **_settings(options, _device_beside(model, name), model.dtype)}
            linear = (
                Linear(weight, **settings) if groups is None else GroupedLinear(weight, groups, **settings)
            )
            model.set_submodule(name, linear)
            self._unused |= self._packed.read_unused(prefix, [Names.of(weight)])
            self._savers.append(functools.partial(self._save_linear, linear, Names.of(weight)))
        for name, layer in self._layers.items():
            source, prefix = self._sources.pop(name), self._packed.experts[layer]
            routed = source.routed()
            settings = _settings(options, experts_device or _device_beside(model, name), model.dtype)
            experts = VisitingExperts(routed, **{**source.experts_settings(), **source.options, **settings})
            model.set_submodule(name, experts)
            if self._packed.is_stacked(prefix):
                self._savers.append(functools.partial(self._packed.spell_stacked, experts, prefix))
                continue
            names = [[Names.of(weight) for weight in expert] for expert in routed]
            self._unused |= self._packed.read_unused(prefix, (each for expert in names for each in expert))
            self._savers.append(functools.partial(self._save_experts, experts, names))

    def _save_linear(self, linear: Linear | GroupedLinear, names: Names) -> Tensors:
        return self._packed.spell(linear.export(), names)

    def _save_experts(self, experts: Experts, names: list[list[Names]]) -> Tensors:
        tensors: Tensors = {}
        for number, expert in enumerate(names):
            for weight, each in zip(experts.export(number), expert, strict=True):
                tensors |= self._packed.spell(weight, each)
        return tensors

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Tensors, dict[str, str]]:
        ours = {name: model.get_submodule(name) for name in (*self._layers, *self._linears)}
        try:
            for name in ours:
                model.set_submodule(name, torch.nn.Module())
            others = revert_weight_conversion(model, model.state_dict())
        finally:
            for name, module in ours.items():
                model.set_submodule(name, module)
        tensors = {
            key: self._packed.as_published(key, tensor) for key, tensor in others.items()
        } | self._unused
        for save in self._savers:
            tensors |= save()
        return tensors, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


register_quantization_config(_METHOD)(_Config)
register_quantizer(_METHOD)(_Quantizer)


def _settings(options: Options, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    in_place = options.get("weights_in_place", False) and device.type == "cpu"
    return {**options, "weights_in_place": in_place, "device": device, "dtype": dtype}


def _device_beside(model: Any, name: str) -> torch.device:
    """That of the nearest enclosing module's parameters."""
    while True:
        name = name.rpartition(".")[0]
        for parameter in model.get_submodule(name).parameters():
            return resolved(parameter.device)


def _in_own_dtype(module: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].to(module.weight.dtype)


def _summary(model: Any) -> str:
    def count(kind: type, label: str) -> str:
        modules = [module for module in model.modules() if isinstance(module, kind)]
        places = sorted({f"{module.backend} on {module.storage.device}" for module in modules})  # type: ignore[attr-defined]
        return f"{len(modules)} {label}" + (f" ({', '.join(places)})" if places else "")

    return f"{count(Experts, 'layers of experts')} and {count(Linear, 'linear layers')} run packed"


def from_pretrained(
    name_or_path: PathLike,
    *,
    device: torch.device | str | None = None,
    experts_device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    loading: dict[str, Any] | None = None,
    **options: "Unpack[Options]",
) -> Any:
    """A causal language model on `device`, with its routed experts on `experts_device` if that is given.

    `loading` goes to transformers' from_pretrained: a revision, say, or a device_map in place of `device`.
    """
    loading = dict(loading or {})
    if dtype not in (torch.bfloat16, torch.float16):
        raise InvalidArgumentError(f"dtype is {dtype}, but must be torch.bfloat16 or torch.float16")
    if options.get("widen_weights"):
        raise InvalidArgumentError("for widened weights, use transformers' own from_pretrained")
    for key in _NOT_FOR_LOADING:
        if loading.get(key):
            raise InvalidArgumentError(f"loading has '{key}', which Billfish cannot follow")
    name = os.fspath(name_or_path)
    hub = {
        key: loading[key]
        for key in ("revision", "token", "cache_dir", "local_files_only", "subfolder")
        if key in loading
    }
    config = transformers.AutoConfig.from_pretrained(name, **hub)
    weights = getattr(config, "transformers_weights", None)
    if weights not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise UnsupportedError(
            f"transformers_weights is {weights!r}, but Billfish reads model.safetensors or its index"
        )
    published = getattr(config, "quantization_config", None)
    config.quantization_config = {"quant_method": _METHOD}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, **loading | {"config": config, "dtype": dtype, "use_safetensors": True}
    )
    if "device_map" not in loading:
        model.to(resolved(device))
    model.hf_quantizer.fill(model, None if experts_device is None else resolved(experts_device), options)

    # In some releases of transformers, DeepSeek-V4's last norm gives float32, which its head refuses.
    if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        head.register_forward_pre_hook(_in_own_dtype)

    del model.config.quantization_config
    if published is not None:
        model.config.quantization_config = published
    # The quantiser's tensors already have their published names.
    model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
    announce(_summary(model))
    return model
