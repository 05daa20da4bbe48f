"""The steps that transformers calls while it loads a model for Billfish."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers.quantizers import (
    AutoHfQuantizer,
    HfQuantizer,
    register_quantization_config,
    register_quantizer,
)
from transformers.utils import CONFIG_NAME
from transformers.utils.logging import tqdm

from ..._log import announce
from ..._patching import around
from ..._tensors import resolved
from ...errors import InvalidArgumentError, UnsupportedError
from ...experts import Expert, Experts
from ...linear import Linear
from ...weight import Weight
from .files import ModelFiles
from .layouts import GATE
from .loading import METHOD, BillfishConfig, require_16_bits
from .modules import (
    BatchedExperts,
    GroupedLinear,
    JoinedLinear,
    LinearExperts,
    NormedExperts,
    Placeholder,
    PlainLinear,
    VisitingExperts,
    VisitingLinear,
)
from .origin import Origin
from .plan import Plan, is_router
from .readers import Replacement
from .scheme import Scheme
from .spelling import Spelling
from .stored import Piece, Stored, kind_of

DeviceMap = dict[str, Any]


class Quantizer(HfQuantizer):
    quantization_config: BillfishConfig
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: BillfishConfig, **_: object) -> None:
        # transformers never sees a quantised tensor, so it loads the others as it would without a quantiser.
        super().__init__(quantization_config, pre_quantized=False)
        self.origin: Origin | None = None
        self._device_map: DeviceMap | None = None
        self._own_entries: DeviceMap = {}

    def save_model(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        """What _transformers_hook makes of save_pretrained."""
        from .saving import save  # loading needs none of what that takes from transformers

        save(model, *arguments, **keywords)

    def validate_environment(self, *_arguments: object, device_map: object = None, **_: object) -> None:
        # transformers calls this again with the map that it has inferred from "auto".
        if isinstance(device_map, dict):
            self._device_map = dict(device_map)

    def update_device_map(self, device_map: Any) -> Any:
        return dict(device_map) if isinstance(device_map, dict) else device_map  # a copy to take entries from

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Where transformers has taken the dtype from the files."""
        return torch.bfloat16 if dtype == torch.float32 else dtype

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        replacements = self._plan.replacements if self.origin is None else {}
        replacement = replacements.get(param_name.rpartition(".")[0])
        if replacement is None:
            return float(param.element_size())
        elsewhere = replacement.layout is not None and self.quantization_config.experts_device is not None
        return 0 if elsewhere else replacement.packed_bytes

    def preprocess_model(self, model: Any, dtype: torch.dtype | None = None, **keywords: Any) -> None:
        require_16_bits(dtype)
        self._dtype = dtype
        super().preprocess_model(model, dtype, **keywords)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], device_map: object = None, **_: object
    ) -> None:
        asked = self.quantization_config
        rounded = asked.options.get("power_of_two_scales", False)
        self._scheme = None if asked.quantize is None else Scheme(asked.quantize, rounded)
        with torch.device("cpu"):  # transformers has made "meta" the default
            self._plan = Plan(model, ModelFiles(checkpoint_files), self._scheme)
        for name, replacement in self._plan.replacements.items():
            if replacement.layout is not None and replacement.layout.weights_on_input:
                from .llama4 import SparseMoe  # this imports transformers' classes for Llama 4

                model.get_submodule(name.rpartition(".")[0]).__class__ = SparseMoe
        for name in (*self._plan.replacements, *self._plan.twins):
            model.set_submodule(name, Placeholder(model.get_submodule(name)))
        for name in self._plan.untied:
            del model.all_tied_weights_keys[name]
        for name, module in model.named_modules():
            if type(module) is torch.nn.Linear and not is_router(name):
                module.__class__ = PlainLinear
            # Their weights are float32, and in some releases of transformers so are their outputs.
            if type(module).__name__ == "DeepseekV4RMSNorm":
                module.register_forward_hook(_in_the_inputs_dtype)
        if isinstance(device_map, dict):
            self._own_entries = _take_entries(device_map, self._plan.replacements)
        # The plan has accounted for every tensor, and transformers would report the packed ones.
        self._ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {".*"}

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        model._keys_to_ignore_on_load_unexpected = self._ignored
        if self.quantization_config.device is not None:
            model.to(self.quantization_config.device)
        if self._own_entries:
            model.hf_device_map = self._device_map
        plan, spellings = self._plan, {}
        # Each is dropped once it is packed, with what it has mapped.
        for name in tqdm(list(plan.replacements), desc="Packing weights"):
            layout = plan.replacements[name].layout
            module, spellings[name] = self._packed(name, plan.replacements.pop(name))
            if isinstance(module, VisitingExperts) and layout is not None:
                module.take_layout_of(model.get_submodule(name), layout)
            if isinstance(module, NormedExperts):
                module.take_norm_of(model.get_submodule(name))
            model.set_submodule(name, module.train(model.training))
        for name, other in plan.twins.items():
            model.set_submodule(name, model.get_submodule(other))
        self._record_origin(model, spellings)
        summary = _summary(model, plan.unused)
        if type(model.base_model).__module__.startswith("transformers.models.deepseek_v4."):
            from .deepseek_v4 import take_over  # this imports transformers' classes for V4

            summary += f"; {take_over(model.base_model)}"
        announce(summary)
        del self._plan
        return model

    def _packed(self, name: str, replacement: Replacement) -> tuple[torch.nn.Module, Spelling]:
        asked = self.quantization_config
        in_place = asked.options.get("weights_in_place", False)
        device_map = self._device_map or {"": asked.device or "cpu"}
        if replacement.layout is not None and asked.experts_device is not None:
            device_map = self._own_entries | {"": asked.experts_device}
        device = _device_in(device_map, name, in_place)
        weights = replacement.read(device)
        spelling = replacement.spelling or [Piece(Stored.of(each), kind_of(each)) for each in weights]
        settings: dict[str, Any] = {"power_of_two_scales": replacement.power_of_two_scales}
        settings.update(asked.options, device=device, dtype=self._dtype)
        settings["weights_in_place"] = in_place and device.type == "cpu"
        is_spread = replacement.layout is not None or len({str(each) for each in device_map.values()}) > 1
        return _module_of(replacement, weights, VisitingLinear if is_spread else Linear, settings), spelling

    def _record_origin(self, model: Any, spellings: dict[str, Spelling]) -> None:
        folder = self._plan.files.folder
        unchanged = type(model.config).from_pretrained(folder)
        self.origin = Origin(model, self._plan, spellings, unchanged)
        if self._scheme is not None and spellings:
            self.origin.add_to_config(quantization_config=self._described(self._scheme, self.origin))
        # The config says how the weights are stored, as it does after any other load.
        del model.config.quantization_config
        stored = json.loads(self.origin.config_files[CONFIG_NAME]).get("quantization_config")
        if described := getattr(unchanged, "quantization_config", None) or stored:
            model.config.quantization_config = described

    @staticmethod
    def _described(scheme: Scheme, origin: Origin) -> dict[str, Any]:
        experts: list[str] = []
        projections: list[str] = []
        for spelling in origin.spellings.values():
            for piece in spelling:
                stem, _, ending = piece.stored.name.rpartition(".")
                (experts if ending == "weight_packed" else projections).append(stem)
        shapes = {key: each.shape for key, each in (origin.forms | origin.carried).items()}
        plain = {key.removesuffix(".weight") for key, shape in shapes.items() if len(shape) > 1}
        return scheme.config(experts, projections, sorted(plain | {"lm_head"}))

    def is_serializable(self) -> bool:
        return True


def _module_of(
    replacement: Replacement, weights: Sequence[Weight], linear: type[Linear], settings: dict[str, Any]
) -> torch.nn.Module:
    layout = replacement.layout
    if layout is not None and replacement.gating:
        size = len(layout.shapes)
        gate = () if GATE in layout.shapes else (None,)
        experts = [Expert(*gate, *weights[first : first + size]) for first in range(0, len(weights), size)]
        kind = NormedExperts if layout.has_norm else BatchedExperts if layout.batched else VisitingExperts
        return kind(experts, **replacement.gating, **settings)
    if replacement.groups is not None:
        return GroupedLinear(weights[0], replacement.groups, **settings)
    parts = [linear(weight, **settings) for weight in weights]
    if layout is not None:
        return LinearExperts(parts)
    return parts[0] if len(parts) == 1 else JoinedLinear(parts)


def _take_entries(device_map: DeviceMap, modules: Collection[str]) -> DeviceMap:
    """Removes the packed modules' entries. To accelerate, "cpu" means "copy to a GPU for each call"."""
    for key in device_map:
        for name in modules:
            if key.startswith(f"{name}."):
                raise InvalidArgumentError(f"the device_map places {key}, but {name} has only one device")
    return {name: device_map.pop(name) for name in modules if name in device_map}


def _device_in(device_map: DeviceMap, name: str, mapped: bool) -> torch.device:
    """That of the nearest enclosing entry. Weights that run from `mapped` files may stay on the disk."""
    entry = name
    while entry and entry not in device_map:
        entry = entry.rpartition(".")[0]
    if entry not in device_map:
        raise InvalidArgumentError(f"the device_map has no entry for {name}")
    if device_map[entry] != "disk":
        return resolved(device_map[entry])
    if not mapped:
        raise UnsupportedError(
            f"the device_map leaves {name} on the disk, from where only quantised files run, "
            "with weights_in_place"
        )
    return torch.device("cpu")


def _in_the_inputs_dtype(_module: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output.to(inputs[0].dtype)


def _summary(model: Any, carried: list[str]) -> str:
    def count(kind: type, label: str) -> str:
        modules: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
        places = sorted({f"{module.backend} on {module.storage.device}" for module in modules})
        return f"{len(modules)} {label}" + (f" ({', '.join(places)})" if places else "")

    unused = (
        f"; {len(carried)} unused tensors, such as {carried[0]!r}, are kept for saving" if carried else ""
    )
    return f"{count(Experts, 'layers of experts')} and {count(Linear, 'linear layers')} run packed{unused}"


@around(AutoHfQuantizer, "merge_quantization_configs")
def _merge_unless_ours(merge: Any, stored: Any, asked: Any) -> Any:
    """transformers refuses a config of another method than the files', but Billfish reads many methods."""
    return asked if isinstance(asked, BillfishConfig) else merge(stored, asked)


register_quantization_config(METHOD)(BillfishConfig)
register_quantizer(METHOD)(Quantizer)
