"""save_pretrained: the model as it now is, under the names of the files that it came from."""

import copy
import itertools
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import convert_file_size_to_int

from ..._module import PreparedModule
from ...checkpoint import PathLike
from ...errors import BillfishError, InvalidArgumentError, UnsupportedError
from .files import ModelFiles, Tensors, same_bytes
from .matrices import require_same_shape
from .origin import Origin
from .plan import Plan
from .spelling import Spelling, spell
from .staging import staged, write_shards
from .stored import Named, in_dtype_if_exact
from .targets import Renaming


def save(
    model: Any,
    save_directory: PathLike,
    is_main_process: bool = True,
    state_dict: Tensors | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "5GB",
    variant: str | None = None,
    **keywords: Any,
) -> None:
    """It has the arguments of transformers' method. One shard at a time is in memory."""
    if variant is not None:
        raise InvalidArgumentError(
            f"variant is {variant!r}, but Billfish reads and writes {SAFE_WEIGHTS_NAME}"
        )
    for key, usual in (("save_original_format", True), ("distributed_checkpoint", False)):
        if keywords.pop(key, usual) != usual:
            raise InvalidArgumentError(f"{key} must be {usual} for a model with packed weights")
    if not is_main_process:
        return
    origin: Origin = model.hf_quantizer.origin
    folder = Path(save_directory)
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise InvalidArgumentError(f"{folder} has an adapter, which would be applied to the saved model")
    if "disk" in getattr(model, "hf_device_map", {}).values() and folder.resolve() == origin.folder.resolve():
        raise InvalidArgumentError(f"the model runs from the files in {folder}, so they cannot be replaced")
    origin.require_mappings_unchanged()
    given = None if state_dict is None else {_own_name(key): each for key, each in state_dict.items()}
    with staged(folder) as staging:
        tensors = itertools.chain(
            spell(_packed(model, origin, given)), _plain(model, origin, given), origin.carried.items()
        )
        files = write_shards(tensors, staging, convert_file_size_to_int(max_shard_size))
        for name, text in origin.config_files_for(model.config).items():
            (staging / name).write_bytes(text)
        for file in files:
            shutil.copymode(staging / CONFIG_NAME, file)  # safetensors makes its files private
        if model.can_generate():
            model.generation_config.save_pretrained(staging)
        origin.side_files.write(staging, folder)
        _check_that_it_loads(model, origin, files)
    if push_to_hub:
        model.push_to_hub(keywords.pop("repo_id", folder.name), max_shard_size=max_shard_size, **keywords)


def _own_name(name: str) -> str:
    """torch.compile puts a module inside a wrapper."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _modules_of(model: Any) -> dict[str, Any]:
    return {_own_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def _packed(model: Any, origin: Origin, given: Tensors | None) -> Iterator[tuple[str, Any, Spelling]]:
    """It takes their entries out of `given`."""
    modules, plain = _modules_of(model), _plain_state(model)
    for name, module in modules.items():
        # A layer's parts are two levels down.
        if isinstance(module, PreparedModule) and not any(
            each in origin.spellings or each in origin.twins for each in (name, name.rsplit(".", 2)[0])
        ):
            raise UnsupportedError(f"{name} cannot be saved: it is packed now, but not in the model's files")
    for name, other in origin.twins.items():
        copies = {key: given.pop(key) for key in [*given] if key.startswith(f"{name}.")} if given else {}
        if modules.get(name) is not modules.get(other) or not all(
            given and same_bytes(each, given.get(other + key.removeprefix(name), each))
            for key, each in copies.items()
        ):
            raise UnsupportedError(
                f"{name} cannot be saved: it differs from {other}, to which the files tie it"
            )
    for name, spelling in origin.spellings.items():
        if name not in modules:
            continue
        module = modules[name]
        if given is not None:
            own = {
                key: given[key] if key in plain else given.pop(key)
                for key in [*given]
                if key.startswith(f"{name}.")
            }
            if not own:
                raise InvalidArgumentError(f"state_dict has nothing for {name}")
            module = copy.deepcopy(module)
            module.load_state_dict({key.removeprefix(f"{name}."): each for key, each in own.items()})
        yield name, module, spelling


def _plain_state(model: Any) -> Tensors:
    """model.state_dict() would also export all the packed weights at once."""
    state: Tensors = {}
    for name, module in _modules_of(model).items():
        if not isinstance(module, PreparedModule):
            module._save_to_state_dict(state, f"{name}." if name else "", keep_vars=True)
    return state


def _plain(model: Any, origin: Origin, given: Tensors | None) -> Named:
    live = _plain_state(model)
    state = live if given is None else given
    # A tied tensor is written under the names that it had in the files, and no others.
    written = {id(live[name]) for name in origin.keys if name in live}
    by_key: dict[str, list[str]] = defaultdict(list)  # several, where transformers has split a tensor
    for name in [*live, *sorted(state.keys() - live.keys())]:
        is_tied_copy = name not in origin.keys and id(live.get(name)) in written
        if name not in state and not is_tied_copy:
            raise InvalidArgumentError(f"state_dict has nothing for {name}")
        if not is_tied_copy or (
            given is not None and name in given and not _is_still_tied(name, live, given)
        ):
            by_key[origin.keys.get(name, name)].append(name)

    def on_host(name: str) -> torch.Tensor:
        return (load_offloaded_parameter(model, name) if state[name].is_meta else state[name]).detach().cpu()

    renaming = Renaming(model)
    for key, names in by_key.items():
        if key in origin.padded:
            rows = on_host(names[0])
            padding = origin.padded[key][len(rows) :].to(rows.dtype)
            yield key, _as_in_files(origin, key, torch.cat([rows, padding]))
            continue
        if origin.converted.get(renaming.renamed(key)) != key:
            yield from ((key, _as_in_files(origin, key, on_host(name))) for name in names)
            continue
        for part, piece in revert_weight_conversion(model, {name: on_host(name) for name in names}).items():
            stored = origin.converted.get(renaming.renamed(part), part)
            yield stored, _as_in_files(origin, stored, piece)


def _is_still_tied(name: str, live: Tensors, given: Tensors) -> bool:
    others = (other for other in live if other != name and live[other] is live[name] and other in given)
    return any(same_bytes(given[name].cpu(), given[other].cpu()) for other in others)


def _as_in_files(origin: Origin, key: str, tensor: torch.Tensor) -> torch.Tensor:
    """With its original bytes, if nothing but loading has changed it."""
    original = origin.before_casting.get(key)
    if original is not None and same_bytes(original.to(tensor.dtype), tensor):
        return original
    return in_dtype_if_exact(tensor, origin.forms[key].dtype) if key in origin.forms else tensor


def _check_that_it_loads(model: Any, origin: Origin, files: list[Path]) -> None:
    """Applies the rule of loading to the new files, before they replace any."""
    with torch.device("meta"):
        blank = type(model)(copy.deepcopy(model.config))
    try:
        plan = Plan(blank, ModelFiles(files), None)
        for name, tensor in _plain_state(model).items():
            if name in plan.targets.state:
                require_same_shape(name, tensor.shape, "it", plan.targets.state[name].shape)
    except BillfishError as error:
        raise UnsupportedError(f"the model cannot be saved, since it would not load again: {error}") from None
    for key in sorted(set(plan.carried) - origin.carried.keys()):
        raise UnsupportedError(f"{key} cannot be saved: the model's config has no place for it")
    modules = _modules_of(model)
    for name, replacement in plan.replacements.items():
        if replacement.gating:
            experts = modules[name]
            found = {key: getattr(experts._asked, key) for key in replacement.gating}
            if found != replacement.gating or experts.first_expert != 0 or experts._asked.latent:
                raise UnsupportedError(
                    f"{name} cannot be saved: it has {found} from expert {experts.first_expert} on, "
                    f"but the model's config gives {replacement.gating}"
                )
