"""The one rule of loading, applied before any weight is read.

Each tensor of the files is used, carried along for saving, or refused by name. Each parameter of the model
has a tensor, of its shape.
"""

import itertools
import re
from typing import Any

import torch
from transformers import PreTrainedModel

from ..._formats import FORMATS
from ...errors import InvalidArgumentError, UnsupportedError
from .converters import keeps_rows_whole
from .files import ModelFiles
from .layouts import NORM, Layout, is_transformers_own, layout_of
from .matrices import require_same_shape
from .readers import Reader, Replacement
from .scheme import BLOCK, PROJECTIONS, Scheme
from .targets import MissingTensorError, Targets

# Beside a weight, these change no product. The model itself says whether it has a bias.
_HARMLESS = re.compile(
    r"(bias|(input|input_global|output|activation|[kv])_scale|input_zero_point|input_scale_ub|weight_shape|amax)$"
)
# The library reads these beside a matrix, and refuses any that would change it.
_CHECKED = ("qzeros", "g_idx", "weight_g_idx", "weight_shape")
# Narrower layers are gates and the like, which are cheap to keep and costly to round.
_LEAST_FEATURES = 32
# Mamba's mixers multiply by this layer's weight, and do not call the layer.
_READ_BY_THE_MODEL = ("dt_proj",)


def is_router(name: str) -> bool:
    return any(part == "gate" or "router" in part for part in name.split("."))


def _is_linear(module: Any) -> bool:
    return type(module) is torch.nn.Linear or (
        isinstance(module, torch.nn.Linear) and hasattr(module, "n_groups")
    )


def _parents(name: str) -> list[str]:
    """The nearest comes first, and the model itself last."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) - 1, -1, -1)]


class MissingPartError(MissingTensorError):
    """The files have nothing for a whole part of the model, such as its vision tower."""


class Plan:
    def __init__(self, model: Any, files: ModelFiles, scheme: Scheme | None) -> None:
        # An empty tensor marks a stack that has been saved as separate experts: see Origin.
        self._empty = {key for key, form in files.forms.items() if form.shape == (0,)}
        self.files, self.targets = files, Targets(model, files.forms.keys() - self._empty)
        self._modules = dict(model.named_modules())
        self._layouts = {name: each for name, module in self._modules.items() if (each := layout_of(module))}
        self._tied: dict[str, str] = dict(model.all_tied_weights_keys)
        self._require_every_part()
        self.replacements: dict[str, Replacement] = {}
        self.twins: dict[str, str] = {}  # the modules that are tied to a replaced one, each with that one
        replaced = self._choose_replacements(model, scheme)
        self.unstacked = [key for each in self.replacements.values() if each.unstacks for key in each.keys]
        # The parameters and buffers that transformers loads.
        self.plain = [name for name in self.targets.state if name not in replaced]
        self.untied = [name for name, other in self._tied.items() if name in replaced or other in replaced]
        self._check_plain(model)
        used = {key for each in self.replacements.values() for key in each.keys}
        used |= {source.key for name in self.plain for source in self.targets.sources[name]}
        self.carried = [key for key in files.forms if key not in used]
        self.unused = self._unused()
        self._check_unused(model)

    def _require_every_part(self) -> None:
        for part, module in self._modules.items():
            if part and isinstance(module, PreTrainedModel):
                own = [f"{part}.{name}" for name, _ in module.named_parameters()]
                tied = (self._tied.get(name, name) for name in own)
                if own and not any(self.targets.sources.get(name) for name in (*own, *tied)):
                    raise MissingPartError(own[0])

    def _choose_replacements(self, model: Any, scheme: Scheme | None) -> set[str]:
        """Gives the parameters that they stand for."""
        reader, quantised = Reader(self.files, self.targets, scheme), self._quantised_parameters()
        if scheme is not None and quantised:
            raise InvalidArgumentError(
                f"quantize is {scheme.format!r}, but {next(iter(quantised.values()))} is quantised already"
            )
        replaced: set[str] = set()
        bodies = self._bodies(model)
        twins, tied = self._twins(), {*self._tied, *self._tied.values()}
        for name, module in self._modules.items():
            if name in twins:
                continue
            if layout := self._layouts.get(name):
                own = {f"{name}.{each}" for each in layout.parameters}
                if scheme or own & quantised.keys() or reader.matrices.transformers_misreads(name, layout):
                    self._refuse_other_state(name, module, layout)
                    self.replacements[name] = reader.experts(name, module, layout)
                    replaced |= own
            elif name.rpartition(".")[2] == "experts" and not is_transformers_own(module):
                self._refuse_other_experts(name, module, scheme is not None)
            elif self._takes_linear(name, module, scheme is not None):
                is_tied = f"{name}.weight" in tied and name not in twins.values()
                format = scheme and not is_tied and self._format_for(model, name, scheme, bodies)
                if format or f"{name}.weight" in quantised:
                    self.replacements[name] = reader.linear(name, module, format or None)
                    replaced |= {f"{name}.weight", f"{name}.bias"}
        self.twins = {name: other for name, other in twins.items() if other in self.replacements}
        replaced |= {f"{name}.{own}" for name in self.twins for own in self._modules[name].state_dict()}
        for name, key in quantised.items():
            if name not in replaced:
                raise UnsupportedError(
                    f"{key} is quantised, but belongs to no experts or linear layer that Billfish knows "
                    f"in a {model.config.model_type} model"
                )
        if scheme is not None and not self.replacements:
            raise UnsupportedError(
                f"a {model.config.model_type} model has no layer that Billfish can quantise"
            )
        return replaced

    def _twins(self) -> dict[str, str]:
        """Each module that has no tensors, with the one of its class that has them for both."""
        twins = {}
        for pair in self._tied.items():
            for name, other in itertools.permutations(each.rpartition(".")[0] for each in pair):
                module = self._modules.get(name)
                if module is None or type(module) is not type(self._modules.get(other)):
                    continue
                pairs = [(f"{name}.{own}", f"{other}.{own}") for own in self._modules[name].state_dict()]
                if all(
                    (self._tied.get(mine) == theirs or self._tied.get(theirs) == mine)
                    and not self.targets.sources[mine]
                    and self.targets.sources[theirs]
                    for mine, theirs in pairs
                ):
                    twins[name] = other
        return twins

    def _quantised_parameters(self) -> dict[str, str]:
        """Each with one of the tensors that hold its codes."""
        return {
            name: source.key
            for name, sources in self.targets.sources.items()
            if name in self.targets.state and self.targets.state[name].is_floating_point()
            for source in reversed(sources)
            if not self.files.forms[source.key].is_plain
        }

    def _refuse_other_experts(self, name: str, module: Any, quantising: bool) -> None:
        inside = self.targets.unprefixed(name) + "."
        codes = (key for key, form in self.files.forms.items() if not form.is_plain)
        if quantising or any(self.targets.renamed(key).startswith(inside) for key in codes):
            remedy = ": leave out trust_remote_code" if isinstance(module, torch.nn.ModuleList) else ""
            raise UnsupportedError(
                f"{name} is a {type(module).__name__}, but Billfish replaces only experts that have "
                f"transformers' experts interface{remedy}"
            )

    @staticmethod
    def _refuse_other_state(name: str, module: Any, layout: Layout) -> None:
        for other in sorted(module.state_dict().keys() - set(layout.parameters)):
            if not (layout.has_norm and other.startswith(f"{NORM}.")):
                raise UnsupportedError(f"{name} has {other}, which Billfish's experts lack")
        if layout.has_norm != hasattr(module, NORM):
            raise UnsupportedError(f"{name} has a norm after each expert that Billfish does not know")

    def _takes_linear(self, name: str, module: Any, quantising: bool) -> bool:
        """A tensor that transformers cuts up or reorders is taken only if it is quantised already."""
        sources = self.targets.sources.get(f"{name}.weight", [])
        return (
            _is_linear(module)
            and len(sources) > 0
            and all(each.is_matrix and keeps_rows_whole(each, False) for each in sources)
            and not (quantising and len(sources) == 1 and sources[0].converter is not None)
        )

    def _owner(self, name: str) -> str:
        """The innermost of transformers' models that holds a module."""
        return next(each for each in _parents(name) if isinstance(self._modules[each], PreTrainedModel))

    def _bodies(self, model: Any) -> set[str]:
        """The parts that have experts or are the language model, which leaves out heads and encoders."""
        models = [name for name, module in self._modules.items() if isinstance(module, PreTrainedModel)]
        text = type(model.config.get_text_config())
        innermost = set(models) - {self._owner(name) for name in models if name}
        bodies = {name for name in innermost if type(self._modules[name].config) is text}
        return bodies | {self._owner(name) for name in self._layouts}

    def _format_for(self, model: Any, name: str, scheme: Scheme, bodies: set[str]) -> str | None:
        """What a linear layer is quantised to, if it is."""
        module = self._modules[name]
        kept = (*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ()))
        block = name.rpartition(".")[0]
        siblings = (f"{block}.{child}" for child, _ in self._modules[block].named_children())
        format = scheme.format if "experts" in name.split(".") else PROJECTIONS
        keeps_its_values = (
            module is model.get_output_embeddings()
            or self._owner(name) not in bodies
            or is_router(name)
            or module.out_features
            in [self._layouts[each].count for each in siblings if each in self._layouts]
            or any(f".{each}." in f".{name}." for each in (*kept, *_READ_BY_THE_MODEL))
            or module.out_features < _LEAST_FEATURES
            or module.in_features % FORMATS[format].k_multiple != 0
            or (hasattr(module, "n_groups") and module.out_features // module.n_groups % BLOCK[0] != 0)
        )
        return None if keeps_its_values else format

    def _check_plain(self, model: Any) -> None:
        sources = self.targets.sources
        supplied = {name for name in self.plain if sources[name]}
        # Any one of the names that a tied tensor has will do.
        supplied |= {original for name, original in self._tied.items() if name in supplied}
        supplied |= {name for name, original in self._tied.items() if original in supplied}
        optional = [name for name, _ in model.named_buffers()]
        ignored = model._keys_to_ignore_on_load_missing or ()
        for name in self.plain:
            if (
                name not in supplied
                and self.targets.state[name].numel() > 0
                and not (name in optional and any(re.search(each, name) for each in ignored))
            ):
                raise MissingTensorError(name)
            # transformers checks a converter's result.
            if any(source.converter is None for source in sources[name]):
                key = self.targets.only_source(name).key
                require_same_shape(key, self.files.forms[key].shape, name, self.targets.state[name].shape)

    def _unused(self) -> list[str]:
        """The carried tensors, less those that only describe a packed weight."""
        describing = set(self._empty)
        for replacement in self.replacements.values():
            for stored in {piece.stored for piece in replacement.spelling or ()}:
                stem = stored.name.rpartition(".")[0]
                describing.update(stored.beside if stored.count else (f"{stem}.{each}" for each in _CHECKED))
        return [key for key in self.carried if key not in describing]

    def _check_unused(self, model: Any) -> None:
        """Draft layers and the like are carried. A part of a layer that runs is not passed over."""
        unprefixed = self.targets.unprefixed
        blocks = {unprefixed(name).rpartition(".")[0]: name.rpartition(".")[0] for name in self._layouts}
        with_weights = {
            unprefixed(name): name
            for name, module in self._modules.items()
            if name in self._layouts or isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        }
        # By the files' own names too, since a converter's patterns match only a weight itself.
        converted = (each.key for name in self.plain for each in self.targets.sources[name] if each.converter)
        packed = (key for each in self.replacements.values() for key in each.keys)
        matrices = {key.rpartition(".")[0]: key for key in (*converted, *packed) if ".weight" in key}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        for key in self.unused:
            renamed = self.targets.renamed(key)
            if _HARMLESS.search(key) or any(re.search(each, renamed) for each in ignored):
                continue
            is_matrix = len(self.files.forms[key].shape) > 1
            owners = [
                with_weights.get(each) or (is_matrix and blocks.get(each)) for each in _parents(renamed)[:-1]
            ]
            for found in filter(None, [*owners, matrices.get(key.rpartition(".")[0])]):
                raise UnsupportedError(
                    f"{key} belongs to {found}, but a {model.config.model_type} model has no use for it, "
                    "and its answers would be wrong without it"
                )
