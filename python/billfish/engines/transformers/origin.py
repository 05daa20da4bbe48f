"""What saving needs to know of the files that a model came from."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME, CHAT_TEMPLATE_DIR, CONFIG_NAME

from ...errors import BadDataError
from .converters import drops_padding
from .files import MODELOPT_CONFIG, Form, Tensors, json_bytes, json_in
from .plan import Plan
from .spelling import Spelling

# Weights in other forms, and their indexes, would contradict the saved ones.
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack"}
_NOT_COPIED = (CONFIG_NAME, MODELOPT_CONFIG, ADAPTER_CONFIG_NAME)
_MOST_HELD_BYTES = 64 << 20  # of one file; the largest tokenizers have half of it
# They say how a model was loaded, and not what it is.
_INCIDENTAL = (
    "_name_or_path",
    "transformers_version",
    "dtype",
    "quantization_config",
    "architectures",
    "model_type",
)


def _names_in(folder: Path) -> list[Path]:
    files = (*folder.glob("[!.]*"), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*"))
    return [
        file.relative_to(folder)
        for file in files
        if file.is_file()
        and not _WEIGHT_SUFFIXES.intersection(file.suffixes)
        and file.name not in _NOT_COPIED
    ]


def _identity(folder: Path) -> object:
    """What models that share a tokenizer have in common."""
    config = json_in(folder / CONFIG_NAME)
    text = config.get("text_config") or config
    return config.get("model_type"), text.get("hidden_size")


class SideFiles:
    """The files that come with a model's weights: its tokenizer, its licence and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._identity = folder, _identity(folder)
        # For a save after the folder has gone.
        self._held = {
            name: (folder / name).read_bytes()
            for name in _names_in(folder)
            if (folder / name).stat().st_size <= _MOST_HELD_BYTES
        }

    def write(self, staging: Path, destination: Path) -> None:
        """A file that the user has saved in `destination` stays, unless it came with another model."""
        taken = (staging,) if self._has_another_model(destination) else (staging, destination)
        # A tokenizer may have been downloaded or changed since the model was loaded.
        present = [] if self._has_another_model(self._folder) else _names_in(self._folder)
        for name in {*present, *self._held}:
            if any((folder / name).exists() for folder in taken):
                continue
            (staging / name).parent.mkdir(exist_ok=True)
            if name in present:
                shutil.copyfile(self._folder / name, staging / name)
            else:
                (staging / name).write_bytes(self._held[name])

    def _has_another_model(self, folder: Path) -> bool:
        return (folder / CONFIG_NAME).exists() and _identity(folder) != self._identity


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _settings(value) for key, value in config.items() if key not in _INCIDENTAL}


def _version(file: Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_mtime_ns


class Origin:
    """It holds no module, and it still serves when the files have been moved or replaced."""

    def __init__(self, model: Any, plan: Plan, spellings: dict[str, Spelling], unchanged: Any) -> None:
        """`unchanged` is the config as the files have it."""
        files, sources = plan.files, plan.targets.sources
        self.folder: Path = files.folder
        self.spellings, self.twins = spellings, plan.twins
        # Each plain parameter's key. Where transformers made it from several tensors, it is the first's.
        self.keys = {name: plan.targets.first_key(name) for name in plan.plain if sources[name]}
        loaded = {source.key: name for name in plan.plain for source in sources[name]}
        self.forms: dict[str, Form] = {key: files.forms[key] for key in loaded}
        # The keys that transformers stacked, split or reordered, by a name that its inverse also leads to.
        self.converted = {
            plan.targets.renamed(key): key
            for key, name in loaded.items()
            if sources[name][0].converter is not None
        }
        # Mapped, so they take no memory: what the model does not use, and what loading may have rounded.
        self.carried: Tensors = files.read(plan.carried)
        self.before_casting: Tensors = files.read(
            key
            for key, name in loaded.items()
            if self.forms[key].dtype != model.get_parameter_or_buffer(name).dtype
        )
        self.padded: Tensors = files.read(
            key for key, name in loaded.items() if drops_padding(sources[name][0])
        )
        # transformers leaves the parameters that are on the CPU mapped too.
        is_mapped = (
            self.carried
            or self.before_casting
            or self.padded
            or any(each.is_cpu for each in model.parameters())
        )
        self._mapped = {file: _version(file) for file in files.paths if is_mapped}
        # transformers cannot stack these families' experts again. Without a tensor of the stack's name it
        # would make them random, and an empty one stops it.
        self.carried |= {key: torch.empty(0) for key in plan.unstacked}
        self.side_files = SideFiles(self.folder)
        self.config_files = {
            name: (self.folder / name).read_bytes()
            for name in (CONFIG_NAME, MODELOPT_CONFIG)
            if (self.folder / name).exists()
        }
        self._settings = _settings(unchanged.to_dict())

    def __deepcopy__(self, memo: object) -> "Origin":
        return self

    def require_mappings_unchanged(self) -> None:
        """A file that was replaced lives on in its mapping, but one that was overwritten does not."""
        for file, (inode, modified) in self._mapped.items():
            if file.exists() and _version(file)[0] == inode and _version(file)[1] != modified:
                raise BadDataError(f"{file} has been overwritten since the model was loaded from it")

    def add_to_config(self, **settings: Any) -> None:
        self.config_files[CONFIG_NAME] = json_bytes(json.loads(self.config_files[CONFIG_NAME]) | settings)

    def config_files_for(self, config: Any) -> dict[str, bytes]:
        """The files' own, since engines read the publishers' keys, unless a setting has been changed."""
        files = dict(self.config_files)
        if _settings(config.to_dict()) != self._settings:
            published, now = json.loads(files[CONFIG_NAME]), json.loads(config.to_json_string())
            if "text_config" in published and "text_config" not in now:  # the model is the text part alone
                now = published | {"text_config": now}
            files[CONFIG_NAME] = json_bytes(now)
        return files
