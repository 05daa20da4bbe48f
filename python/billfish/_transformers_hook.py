"""Guards the two places where transformers and peft would pass over a packed module without an error.

save_pretrained would write it under names that nothing loads, so that it came back random. The method is
replaced on the class, since a part of a model can be saved too, and a model can be packed by hand.
peft would find no parameters in packed experts, and leave out that part of an adapter.
"""

import functools
import importlib
import sys
from typing import Any

import torch

from ._patching import around
from .errors import UnsupportedError


@functools.cache
def _take_over_saving(base: type) -> None:
    @around(base, "save_pretrained")
    def save_pretrained(theirs: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        from ._module import PreparedModule

        # With an adapter, transformers saves that alone.
        if not getattr(model, "_hf_peft_config_loaded", False):
            quantizer: Any = getattr(model, "hf_quantizer", None)
            if getattr(quantizer, "origin", None) is not None:
                return quantizer.save_model(model, *arguments, **keywords)
            for name, module in model.named_modules():
                if isinstance(module, PreparedModule):
                    raise UnsupportedError(
                        f"{name} is packed, and save_pretrained knows how to store that only for a whole "
                        "model from billfish.from_pretrained: save that, or load_state_dict into one"
                    )
        return theirs(model, *arguments, **keywords)


@functools.cache
def _take_over_adapters(base: type) -> None:
    @around(base, "inject_adapter")
    def inject_adapter(
        theirs: Any, tuner: Any, model: Any, adapter_name: str, *rest: Any, **named: Any
    ) -> None:
        from ._module import PreparedModule

        if not any(isinstance(module, PreparedModule) for module in model.modules()):
            theirs(tuner, model, adapter_name, *rest, **named)
            return
        with importlib.import_module("billfish.engines.peft").injecting(
            tuner.peft_config[adapter_name], model
        ):
            theirs(tuner, model, adapter_name, *rest, **named)


def _on_new_child(*_: object) -> None:
    # Importing either takes seconds, so this waits until the program has done it.
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _take_over_saving(base)
    if base := getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", None):
        _take_over_adapters(base)


torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)
