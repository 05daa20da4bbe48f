"""Where in the model each tensor of the files belongs, by transformers' own rules for renaming them."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ...errors import BadDataError
from .layouts import GATE, GATE_UP, STACKS, UP

_CODES_ENDING = re.compile(r"(?<=weight)_packed$|(?<=_proj)_(blocks|packed)$")
_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.weight")


def _as_if_plain(key: str) -> str:
    return re.sub(r"\.qweight$", ".weight", _CODES_ENDING.sub("", key))


class MissingTensorError(BadDataError):
    def __str__(self) -> str:
        return f"the files have nothing for {self.args[0]}, which would be left random"


class Source(NamedTuple):
    """A tensor that a parameter is made from."""

    key: str
    converter: Any = None  # transformers' WeightConverter, if it takes more than a new name
    pattern: str | None = None  # the one of the converter's that matched
    expert: int | None = None  # with the role, if it is one expert's matrix
    role: str | None = None

    @property
    def is_matrix(self) -> bool:
        """Whether it is named as a linear layer's weight, in any format."""
        return _as_if_plain(self.key).endswith(".weight")

    @property
    def stem(self) -> str:
        return self.key.rpartition(".")[0]


class Renaming:
    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix

    def renamed(self, key: str) -> str:
        """The name that `key` has in the model, less the prefix that the files may have or lack."""
        return self.unprefixed(rename_source_key(key, self._renamings, [])[0])

    def unprefixed(self, name: str) -> str:
        return name.removeprefix(f"{self._prefix}.")


class Targets(Renaming):
    def __init__(self, model: Any, keys: Iterable[str]) -> None:
        super().__init__(model)
        self.state, self.config = model.state_dict(), model.config
        self.sources: dict[str, list[Source]] = defaultdict(list)  # by the parameter's name
        for key in sorted(keys, key=dot_natural_key):
            names, source = self.find(key)
            for name in names:
                self.sources[name].append(source)

    def needed(self, name: str) -> list[Source]:
        if not self.sources.get(name):
            raise MissingTensorError(name)
        return self.sources[name]

    def in_order(self, name: str, without: Container[str] = ()) -> list[Source]:
        """A parameter's one source, or one for each of its converter's patterns."""
        first, *others = sources = [each for each in self.needed(name) if each.key not in without]
        for other in others:
            if None in (first.converter, other.converter) or first.pattern == other.pattern:
                raise BadDataError(f"both {first.key} and {other.key} are {name}")
        return (
            sorted(sources, key=lambda each: each.converter.source_patterns.index(each.pattern))
            if others
            else sources
        )

    def only_source(self, name: str) -> Source:
        first, *others = self.needed(name)
        if others:
            raise BadDataError(f"both {first.key} and {others[0].key} are {name}")
        return first

    def first_key(self, name: str) -> str:
        """It is the same for all the parameters that a converter makes at once."""
        converter = self.sources[name][0].converter
        first, *others = [name] if converter is None else converter.target_patterns
        leader = next((name.replace(other, first) for other in others if other in name), name)
        return (self.sources.get(leader) or self.sources[name])[0].key

    def find(self, key: str) -> tuple[list[str], Source]:
        """The parameters that are made from `key`, and how."""
        plain = _as_if_plain(key)
        one = _ONE_EXPERT.fullmatch(plain)
        name, pattern = self._target(plain, self._renamings, self._converters)
        if name not in self.state and plain in self.state:
            name, pattern = self._target(plain, [], [])
        if name not in self.state:
            return self._unknown_to_transformers(key, plain)
        if pattern is None:
            return [name], Source(key)
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        source = Source(key, converter, pattern)
        first, *others = converter.target_patterns
        names = [name, *(name.replace(first, other) for other in others)]
        role = name.rpartition(".")[2]
        if not (one and role in STACKS and "*" in pattern):
            return names, source
        if role == GATE_UP and len(converter.source_patterns) == 2:
            role = (GATE, UP)[converter.source_patterns.index(pattern)]
        # ERNIE's files number the experts of its text and vision modules in one run.
        count = len(self.state[name])
        module = min(int(one[2]) // count, len(names) - 1)
        return [names[module]], source._replace(expert=int(one[2]) - module * count, role=role)

    def _unknown_to_transformers(self, key: str, plain: str) -> tuple[list[str], Source]:
        """It stacks separate experts only for the families that were published so."""
        one = _ONE_EXPERT.fullmatch(plain)
        # Some tools name a stack's tensors as they do a linear layer's.
        if not one and plain.endswith("_proj.weight"):
            name = self._target(plain.removesuffix(".weight"), self._renamings, [])[0]
            return [name] if name in self.state else [], Source(key)
        for stack in STACKS.get(one[3], ()) if one else ():
            assert one is not None
            for renamings in (self._renamings, []):
                if (name := self._target(f"{one[1]}.{stack}", renamings, [])[0]) in self.state:
                    return [name], Source(key, expert=int(one[2]), role=one[3])
        return [], Source(key)

    def _target(self, key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        name, pattern = rename_source_key(key, renamings, converters, self._prefix, self.state)
        return name, pattern
