"""A model's safetensors files: what they list, and views of their tensors."""

import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..._binding import query
from ...checkpoint import open_files
from ...errors import BadDataError, UnsupportedError

MODELOPT_CONFIG = "hf_quant_config.json"
Tensors = dict[str, torch.Tensor]


class Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Form":
        return Form(tensor.dtype, tuple(tensor.shape))

    @property
    def is_plain(self) -> bool:
        """Whether its elements are numbers as they stand, and not codes that need scales."""
        return bool(self.dtype.is_floating_point and self.dtype.itemsize > 1)


def json_in(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadDataError(f"{file} is no JSON object: {error}") from None


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    if Form.of(left) != Form.of(right):
        return False
    return bool(torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (left, right))))


class ModelFiles:
    def __init__(self, paths: Iterable[str | Path]) -> None:
        """`paths` are the ones that transformers will read."""
        files = [Path(os.path.abspath(path)) for path in paths]
        # An index may keep its shards in a subfolder.
        self.folder = next((up for up in files[0].parents if (up / CONFIG_NAME).exists()), files[0].parent)
        whole, index = self.folder / SAFE_WEIGHTS_NAME, self.folder / SAFE_WEIGHTS_INDEX_NAME
        listed = json_in(index)["weight_map"] if index.exists() and not whole.exists() else {}
        if not ({self.folder / name for name in listed.values()} or {whole}) <= set(files):
            raise UnsupportedError(
                f"transformers would read {files[0].name}, but Billfish reads {whole.name} or its index"
            )
        # Opening refuses damaged files by their cause, and formats that Billfish does not have.
        self.library = open_files(index if listed else whole)
        self.paths = files
        self.forms: dict[str, Form] = {}
        self._homes: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is not iterable)
                    tensor = opened.get_tensor(key)
                    if key in self.forms and not same_bytes(tensor, self.read([key])[key]):
                        raise BadDataError(f"{self._homes[key].name} and {file.name} each have another {key}")
                    self.forms[key], self._homes[key] = Form.of(tensor), file
        for key in listed or self.forms:
            query("check_tensor", self.library.address, key)

    def read(self, keys: Iterable[str]) -> Tensors:
        """Views of a new mapping, so the pages that they touch leave memory with them."""
        opened = functools.cache(lambda file: safe_open(file, "pt"))
        return {key: opened(self._homes[key]).get_tensor(key) for key in keys}
