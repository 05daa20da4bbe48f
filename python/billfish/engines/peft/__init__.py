"""peft's LoRA on packed layers. _transformers_hook imports this when their model gets an adapter."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import peft
import torch

from ..._module import PreparedModule, left_out_of_state_dicts
from ..._patching import around
from ...errors import UnsupportedError
from ...experts import Experts
from ...linear import Linear
from ..transformers.layouts import STACKS
from ..transformers.modules import GroupedLinear, LinearExperts, LinearParts
from . import layers
from .merging import Squares, checked

_STACK_NAMES = sorted({name for names in STACKS.values() for name in names} - {"weight"})


@contextlib.contextmanager
def injecting(config: Any, model: torch.nn.Module) -> Iterator[None]:
    """Has peft find the targets that it would in transformers' own model, and wrap them in our layers."""
    _refuse_what_would_not_train(config, model)
    with contextlib.ExitStack() as undo:
        for name, module in list(model.named_modules()):
            for stack in layers.stacks_of(module):
                module.register_parameter(stack, layers.stand_in(module, stack))
                undo.callback(delattr, module, stack)
            if isinstance(module, GroupedLinear | LinearParts):
                # An adapter for the parts would fit no other copy of the model.
                undo.callback(module.add_module, "parts", module._modules.pop("parts"))
                if getattr(config, "target_modules", None) == "all-linear" and not isinstance(
                    module, LinearExperts
                ):
                    leaf = name.rpartition(".")[2]
                    warnings.warn(f"{leaf} is packed in several parts, and gets no adapter", stacklevel=1)
        if isinstance(config, peft.LoraConfig):
            theirs = config._custom_modules
            undo.callback(setattr, config, "_custom_modules", theirs)
            config._custom_modules = {Linear: layers.Linear, Experts: layers.ParamWrapper} | (theirs or {})
        yield
    _refuse_what_would_not_train(config, model)  # peft has now translated older adapters' targets


def _matches(name: str, targets: Any) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def _refuse_what_would_not_train(config: Any, model: torch.nn.Module) -> None:
    """peft would pass over these, since it finds no parameter."""
    parameters, saved = (getattr(config, each, None) for each in ("target_parameters", "modules_to_save"))
    for name, module in model.named_modules():
        if isinstance(module, Experts):
            unserved = [] if layers.stacks_of(module) else _STACK_NAMES
        else:
            unserved = ["weight"] if isinstance(module, Linear | GroupedLinear | LinearParts) else []
        for stack in unserved:
            if _matches(f"{name}.{stack}", parameters):
                raise UnsupportedError(f"the adapter is for {name}.{stack}, which is packed and takes none")
        if not isinstance(module, PreparedModule):
            continue
        path = name.split(".")
        if any(_matches(".".join(path[: end + 1]), saved) for end in range(len(path))):
            raise UnsupportedError(
                f"modules_to_save has {name}, which is packed and cannot be trained itself"
            )
        bias = getattr(config, "bias", "none")
        is_asked = bias == "all" or (
            bias != "none" and isinstance(module, Linear) and path[-1] == "base_layer"
        )
        if is_asked and (module._asked.gate_up_bias or module._asked.down_bias):
            raise UnsupportedError(
                f"bias is {bias!r}, but the bias of {name} is packed and cannot be trained"
            )


def _without_packed_weights(theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    """peft picks an adapter's tensors out of the whole state dict, which would export every weight."""
    with left_out_of_state_dicts():
        return theirs(*arguments, **keywords)


for _owner in (peft, peft.utils, peft.utils.save_and_load, peft.peft_model):
    for _name in ("get_peft_model_state_dict", "set_peft_model_state_dict"):
        around(_owner, _name)(_without_packed_weights)


def _merge(theirs: Any, tuner: Any, *arguments: Any, **keywords: Any) -> Any:
    """A merge that is refused changes no layer."""
    packed = [each for each in tuner.model.modules() if isinstance(each, layers.Linear | layers.ParamWrapper)]
    for module in packed:
        module.require_mergeable()
    names = inspect.signature(theirs).bind(tuner, *arguments, **keywords).arguments.get("adapter_names")

    def trial(squares: Squares) -> None:
        for module in packed:
            module.measure_merge(names, squares)

    with checked(trial):
        return theirs(tuner, *arguments, **keywords)


for _name in ("merge_adapter", "merge_and_unload"):
    around(peft.tuners.tuners_utils.BaseTuner, _name)(_merge)
