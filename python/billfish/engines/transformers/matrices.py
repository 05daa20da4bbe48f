"""Finds a module's matrices in the files, as views, and holds them against that module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...checkpoint import linear_in
from ...errors import BadDataError, UnsupportedError
from ...weight import Weight
from .converters import keeps_rows_whole, rows_of, transposes
from .files import ModelFiles
from .layouts import GATE, GATE_UP, UP, Layout, Shape, Stack
from .stacks import QUOTIENT, fits, read_stack
from .stored import Rows, Stored
from .targets import Source, Targets


class Matrix(NamedTuple):
    weight: Weight
    stored: Stored
    power_of_two_scales: bool
    expert: int | None = None  # in a stack
    rows: Rows | None = None
    half: int = 0


def require_same_shape(key: str, found: Sequence[int], name: str, wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise BadDataError(f"{key} has shape {list(found)}, but the config gives {name} {list(wanted)}")


def _rows(weight: Weight, choices: Sequence[torch.Tensor]) -> Sequence[Rows | None]:
    """None stands for all of them."""
    is_whole = len(choices) == 1 and choices[0].equal(torch.arange(weight.features, device="cpu"))
    return [None] if is_whole else Rows.of(weight, choices)


def _cut(whole: Matrix, choices: Sequence[torch.Tensor]) -> list[Matrix]:
    return [
        whole if each is None else whole._replace(weight=each.take(whole.weight), rows=each)
        for each in _rows(whole.weight, choices)
    ]


class Matrices:
    """Each call maps the files anew. With `plain`, the matrices are yet to be quantised."""

    def __init__(self, files: ModelFiles, targets: Targets, plain: bool) -> None:
        self._files, self._targets, self._plain = files, targets, plain

    def of_linear(self, name: str, shape: Shape, has_bias: bool) -> list[Matrix]:
        """Several, where transformers joins the rows of several tensors."""
        sources = self._targets.in_order(f"{name}.weight")
        wholes = self._separate(name, sources, has_bias)
        rows = rows_of(
            self._targets, f"{name}.weight", sources, [each.weight.features for each in wholes], False
        )
        for whole in wholes:
            require_same_shape(whole.stored.name, (len(rows), whole.weight.k), name, shape)
        if len(wholes) == 1:
            return _cut(wholes[0], [rows])
        if not rows.equal(torch.arange(sum(each.weight.features for each in wholes), device="cpu")):
            raise UnsupportedError(f"{name} mixes the rows of {sources[0].key} and {sources[1].key}")
        return wholes

    def of_experts(self, name: str, layout: Layout) -> list[Matrix]:
        """Each expert's in turn."""
        sources = [
            each for stack in layout.stacks for each in self._targets.needed(f"{name}.{stack.parameter}")
        ]
        if any(source.expert is not None for source in sources):
            return self._of_separate_experts(name, layout, sources)
        flipped = self._is_flipped(name, layout)
        if flipped is None:
            raise self._misfit(name, layout)
        roles = [each for stack in layout.stacks for each in self._of_stack(name, layout, stack, flipped)]
        return [matrix for expert in zip(*roles, strict=True) for matrix in expert]

    def transformers_misreads(self, name: str, layout: Layout) -> bool:
        """Whether it would leave unquantised experts random, or take a stack the wrong way round."""
        sources = [
            each for stack in layout.stacks for each in self._targets.sources[f"{name}.{stack.parameter}"]
        ]
        if not sources or any(source.expert is not None for source in sources):
            return any(source.converter is None for source in sources)
        shapes = [self._files.forms[source.key].shape for source in sources]
        corrects = all(map(transposes, sources)) and all(shape[-1:] != shape[-2:-1] for shape in shapes)
        return bool(self._is_flipped(name, layout)) and not corrects

    # ---- A tensor for each matrix ----

    def _separate(self, name: str, sources: Sequence[Source], has_bias: bool) -> list[Matrix]:
        for source in sources if has_bias else ():
            if f"{source.stem}.bias" not in self._files.forms:
                raise BadDataError(
                    f"the config gives {name} a bias, but the files have no {source.stem}.bias"
                )
        read = self._plain_reader(name, sources, has_bias) if self._plain else self._published
        matrices = []
        for source in sources:
            weight, powers_of_two = read(source)
            weight = weight if has_bias else replace(weight, bias=None)
            matrices.append(Matrix(weight, Stored.of(weight, self._files.forms), powers_of_two))
        return matrices

    def _published(self, source: Source) -> tuple[Weight, bool]:
        weight, options = linear_in(self._files.library, source.stem)
        return weight, options["power_of_two_scales"]

    def _plain_reader(
        self, name: str, sources: Sequence[Source], has_bias: bool
    ) -> Callable[[Source], tuple[Weight, bool]]:
        biases = [f"{source.stem}.bias" for source in sources if has_bias]
        tensors = self._files.read([source.key for source in sources] + biases)

        def read(source: Source) -> tuple[Weight, bool]:
            values, bias = tensors[source.key], tensors.get(f"{source.stem}.bias")
            if values.dim() != 2:
                raise BadDataError(f"{source.key} has shape {list(values.shape)}, but must be a matrix")
            if bias is not None:
                require_same_shape(f"{source.stem}.bias", bias.shape, name, values.shape[:1])
            return Weight(values, bias=bias, name=source.key), False

        return read

    def _of_separate_experts(self, name: str, layout: Layout, sources: list[Source]) -> list[Matrix]:
        def roles_in(source: Source) -> tuple[Any, ...]:
            return (GATE, UP) if source.role == GATE_UP else (source.role,)

        homes: dict[tuple[int | None, str], Source] = {}
        for source in sources:
            if source.expert is None or source.expert >= layout.count:
                raise BadDataError(
                    f"{source.key} is none of the {layout.count} experts that the config gives {name}"
                )
            for role in roles_in(source):
                if (other := homes.setdefault((source.expert, role), source)) is not source:
                    raise BadDataError(f"{other.key} and {source.key} are the same matrix of {name}")
        places = [(expert, role) for expert in range(layout.count) for role in layout.shapes]
        for expert, role in places:
            if (expert, role) not in homes:
                raise BadDataError(f"the files have nothing for {name}.{expert}.{role}.weight")
        found: dict[tuple[int | None, str], Matrix] = {}
        for source, whole in zip(sources, self._separate(name, sources, layout.has_bias), strict=True):
            roles, weight = roles_in(source), whole.weight
            features, k = layout.shapes[roles[0]]
            require_same_shape(weight.name, (weight.features, weight.k), name, (features * len(roles), k))
            numbers = torch.arange(weight.features, device="cpu")
            cut = (
                [whole]
                if len(roles) == 1
                else _cut(whole, [numbers[layout.rows_of(each, roles)] for each in roles])
            )
            found |= {(source.expert, role): each for role, each in zip(roles, cut, strict=True)}
        return [found[place] for place in places]

    # ---- A tensor for all the experts ----

    def _stored_stacks(self, name: str, layout: Layout, stack: Stack) -> tuple[list[Source], Shape, bool]:
        """One, or one for each role. They have that shape, and by transformers' rules that direction."""
        target = f"{name}.{stack.parameter}"
        # A converter that dequantises has the scales among its sources.
        keys = [each.key for each in self._targets.needed(target)]
        beside = {key + ending for key in keys for ending in ("_scale", *QUOTIENT)}
        sources = self._targets.in_order(target, without=beside)
        features, k = layout.shapes[stack.roles[0]]
        turns = any(not each.check_dims for each in transposes(sources[0]))
        return sources, (features * len(stack.roles) // len(sources), k), stack.inputs_first != turns

    def _misfits(self, name: str, layout: Layout, flipped: bool) -> list[tuple[str, Shape, bool]]:
        found = []
        for stack in layout.stacks:
            sources, shape, inputs_first = self._stored_stacks(name, layout, stack)
            for source in sources:
                if not fits(self._files.forms[source.key], layout.count, shape, inputs_first != flipped):
                    found.append((source.key, shape, inputs_first != flipped))
        return found

    def _is_flipped(self, name: str, layout: Layout) -> bool | None:
        """One stack may be square, so all of them decide. None if they fit neither way."""
        return next((each for each in (False, True) if not self._misfits(name, layout, each)), None)

    def _misfit(self, name: str, layout: Layout) -> BadDataError:
        key, (features, k), _ = min((self._misfits(name, layout, each) for each in (False, True)), key=len)[0]
        form = self._files.forms[key]
        return BadDataError(
            f"{key} has shape {list(form.shape)} in {form.dtype}, but the config gives {name} "
            f"{layout.count} matrices of {features} x {k} there"
        )

    def _of_stack(self, name: str, layout: Layout, stack: Stack, flipped: bool) -> list[list[Matrix]]:
        """For each of its roles, each expert's matrix."""
        target = f"{name}.{stack.parameter}"
        sources, shape, inputs_first = self._stored_stacks(name, layout, stack)
        if not keeps_rows_whole(sources[0], True):
            raise UnsupportedError(
                f"transformers converts {sources[0].key} in a way that Billfish cannot follow"
            )
        biases: Sequence[str | None] = [None] * len(sources)
        if layout.has_bias:
            biases = [self._targets.only_source(f"{target}_bias").key]
        rows = rows_of(self._targets, target, sources, [shape[0]] * len(sources), True)
        choices = [rows[layout.rows_of(role, stack.roles)] for role in stack.roles]
        roles = []
        for number, (source, bias) in enumerate(zip(sources, biases, strict=True)):
            own = choices if len(sources) == 1 else [choices[number] - number * shape[0]]
            if any(each.min() < 0 or each.max() >= shape[0] for each in own):
                raise UnsupportedError(f"{target} mixes the rows of {source.key} with others")
            mapped = read_stack(
                self._files,
                source.key,
                layout.count,
                shape,
                inputs_first=inputs_first != flipped,
                joined=len(own) > 1,
                bias=bias,
            )
            mapped = mapped if self._plain else mapped.runnable()
            powers_of_two = mapped.has_power_of_two_scales
            for half, taken in enumerate(_rows(mapped.weight(0), own)):
                weight = mapped.weight(half) if taken is None else taken.take(mapped.weight(half))
                roles.append(
                    [
                        Matrix(each, mapped.stored, powers_of_two, e, taken, half)
                        for e, each in enumerate(weight.unbind())
                    ]
                )
        return roles
