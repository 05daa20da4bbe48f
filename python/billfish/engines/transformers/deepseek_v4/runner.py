"""Takes each call of a model, or leaves it to transformers' own modules and says why."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerationMode
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4ForCausalLM, DeepseekV4Model

from .... import v4
from ...._log import announce_once
from ...._patching import around
from ....errors import InvalidArgumentError, UnsupportedError
from ....experts import Experts
from . import graphs, layers
from .batch import Batch
from .cache import RESERVE, Cache, Storage
from .survey import Survey, fingerprint_of, survey_of

_PARAMETERS = list(inspect.signature(DeepseekV4Model.forward).parameters)[1:-1]
_CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"  # its name in older releases
_ONLY_IN_TRANSFORMERS = ("output_attentions", "output_router_logits")

Arguments = dict[str, Any]


class Runner:
    """The `billfish` attribute of a DeepseekV4Model. It does not refer back, so a model is freed at once."""

    def __init__(self, architecture: v4.Architecture) -> None:
        self.architecture = architecture
        self._survey: Survey | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.architecture,)

    def survey(self, base: Any) -> Survey:
        if self._survey is None or self._survey.fingerprint != fingerprint_of(base):
            self._survey = survey_of(base)
        return self._survey


def take_over(base: Any) -> str:
    """Returns the end of the log line. A model of a shape that the operations lack is left as it is."""
    try:
        if base.config.scoring_func not in layers.SCORES:
            raise UnsupportedError(f"scoring_func is {base.config.scoring_func!r}")
        base.billfish = Runner(v4.Architecture.from_config(base.config.to_dict()))
    except UnsupportedError as error:
        return f"the rest is transformers' own, since {error}"
    if obstacle := base.billfish.survey(base).obstacle:
        return f"the rest is transformers' own, since {obstacle}"
    return "attention, hyper-connections and routers run on Billfish too"


@around(DeepseekV4Model, "forward")
def _forward(theirs: Any, base: Any, *positional: Any, **named: Any) -> Any:
    given = dict(zip(_PARAMETERS, positional, strict=False)) | named
    cache = given.get("cache", given.get("past_key_values"))
    if isinstance(cache, Cache):
        return _forward_or_refuse(base, given, cache)
    # A compiler can trace only transformers' modules.
    if "billfish" in base.__dict__ and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        outcome = f"its cache is a {type(cache).__name__}" if cache is not None else _try(base, given, None)
        if not isinstance(outcome, str):
            return outcome
        announce_once(f"a call of DeepSeek-V4 runs on transformers' own, slower modules, since {outcome}")
    return theirs(base, *positional, **named)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward_or_refuse(base: Any, given: Arguments, cache: Cache) -> Any:
    outcome = _try(base, given, cache) if "billfish" in base.__dict__ else "it has no Billfish attention"
    if isinstance(outcome, str):
        raise UnsupportedError(
            f"the model cannot use Billfish's cache, since {outcome}: start from transformers' DynamicCache"
        )
    return outcome


@around(DeepseekV4ForCausalLM, "_prepare_cache_for_generation")
def _prepare_cache(
    theirs: Any, model: Any, settings: Any, given: Arguments, mode: Any, batch: int, max_length: int
) -> Any:
    """Gives `generate` our cache in place of its default one, unless it will need to crop it."""
    is_default = given.get(_CACHE) is None and settings.cache_implementation is None
    result, base = theirs(model, settings, given, mode, batch, max_length), model.model
    if "billfish" not in base.__dict__:
        return result
    if _counts_tokens(given.get("position_ids"), given.get("attention_mask")):
        asked = {name: getattr(settings, name, None) for name in _ONLY_IN_TRANSFORMERS} | given
        if (
            is_default
            and type(given.get(_CACHE)) is transformers.DynamicCache
            and not (mode == GenerationMode.ASSISTED_GENERATION or settings.is_assistant)
            and _obstacle(base, base.billfish.survey(base), asked) is None
        ):
            given[_CACHE] = Cache(max(min(max_length, RESERVE), 1), graph=not settings.disable_compile)
        if isinstance(given.get(_CACHE), Cache):
            # The cache knows them. After padding on the right, `generate` would count from 0 again.
            given.pop("position_ids", None)
    return result


def _counts_tokens(positions: Tensor | None, mask: Tensor | None) -> bool:
    if positions is None:
        return True
    real = (torch.ones_like(positions) if mask is None else mask.to(positions.device)) != 0
    if positions.dim() != 2 or positions.shape[1] != real.shape[1]:
        return False
    return bool(((positions == real.cumsum(1) - 1) | ~real).all())


def _setting(base: Any, given: Arguments, name: str, default: Any = None) -> Any:
    return getattr(base.config, name, default) if given.get(name) is None else given[name]


def _obstacle(base: Any, survey: Survey, given: Arguments) -> str | None:
    if survey.obstacle:
        return survey.obstacle
    for name in _ONLY_IN_TRANSFORMERS:
        if _setting(base, given, name):
            return f"{name} is set"
    mask, kind = given.get("attention_mask"), survey.places[0].device.type
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        return "attention_mask is not of [sequences, tokens]"
    if given.get("cu_seq_lens_q") is not None:
        return "its sequences are packed"
    if base.training and base.config.attention_dropout:
        return "attention has dropout"
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != torch.bfloat16:
        return "autocast is not to bfloat16"
    return None


def _try(base: Any, given: Arguments, cache: Cache | None) -> Any:
    """The model's output, or else why Billfish cannot give it."""
    survey, ids, embeddings = base.billfish.survey(base), given.get("input_ids"), given.get("inputs_embeds")
    if obstacle := _obstacle(base, survey, given):
        return obstacle
    wanting = _wanting_gradients(base, embeddings)
    if wanting and not _is_as_loaded(base, embeddings):
        return "some of its parameters may need a gradient, outside torch.no_grad"
    is_captured = survey.places[0].device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_captured and cache is None:
        return "it is being captured without Billfish's cache"
    shape, kept = _shape_of(ids, embeddings), _kept_states(base, given)
    if ids is None and any(layer.mlp.is_hash for layer in base.layers):
        raise InvalidArgumentError(
            "some layers choose experts by token, so give input_ids with inputs_embeds"
        )
    tied = _setting(base, given, "tie_last_hidden_states") in (None, True)
    computed = [number for number in kept if not (tied and number == len(base.layers))]
    returns_cache = cache is not None or _setting(base, given, "use_cache")
    if cache is None:
        cache = Cache() if returns_cache else Cache(shape[1], graph=False)

    call = _Call(base, survey, cache, computed)
    with torch.no_grad(), graphs.calling():
        if is_captured:
            states = call.in_users_graph(shape, given)
        else:
            batch = Batch(shape, given.get("attention_mask"), cache.lengths(), cache.get_seq_length())
            if given.get("position_ids") is not None and not batch.has_positions(given["position_ids"]):
                return "position_ids do not count each sequence's tokens from 0"
            states = call.on(batch, ids, embeddings)
    if wanting:
        states = [_WithoutGradient.apply([each], *wanting) for each in states]

    fields = {"last_hidden_state": states[-1], _CACHE: cache if returns_cache else None}
    if kept:
        by_number = dict(zip(kept, states, strict=False))  # a tied one takes the last hidden state
        fields["hidden_states"] = tuple(by_number.get(number) for number in range(len(base.layers) + 1))
    output = MoeModelOutputWithPast(**fields)
    return output if _setting(base, given, "return_dict", True) else output.to_tuple()


def _shape_of(ids: Tensor | None, embeddings: Tensor | None) -> tuple[int, int]:
    shapes = {*([] if ids is None else [ids.shape]), *([] if embeddings is None else [embeddings.shape[:-1]])}
    shape: Sequence[int] = shapes.pop() if len(shapes) == 1 else ()
    if len(shape) != 2 or 0 in shape:
        raise InvalidArgumentError(
            "the model needs input_ids of [sequences, tokens], inputs_embeds of [sequences, tokens, hidden], "
            "or both, with at least one token"
        )
    return shape[0], shape[1]


def _kept_states(base: Any, given: Arguments) -> list[int]:
    """output_hidden_states is a flag, an index or a list of them."""
    asked, count = _setting(base, given, "output_hidden_states"), len(base.layers) + 1
    if asked is None or isinstance(asked, bool):
        return list(range(count)) if asked else []
    numbers = [asked] if isinstance(asked, int) else asked
    return sorted({each % count for each in numbers if -count <= each < count})


def _wanting_gradients(base: Any, embeddings: Tensor | None) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [each for each in (embeddings, *base.parameters()) if each is not None and each.requires_grad]


def _is_as_loaded(base: Any, embeddings: Tensor | None) -> bool:
    """Every parameter then wants a gradient that nobody asks for, and a call need not be slow for that."""
    if base.training:
        return False
    first = base.embed_tokens.parameters() if embeddings is None else [embeddings]
    earlier = (*first, *base.layers[0].attn_hc.parameters())
    return isinstance(base.layers[0].mlp.experts, Experts) and any(each.requires_grad for each in earlier)


class _WithoutGradient(torch.autograd.Function):
    """Without this, autograd would take the gradients of the model's parameters as zero."""

    @staticmethod
    def forward(_context: Any, boxed: list[Tensor], *_wanting: Tensor) -> Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> None:
        raise UnsupportedError(
            "a packed DeepSeek-V4 has no gradient in eval mode: call model.train(). To train only what "
            "follows it, call model.model.requires_grad_(False)"
        )


class _Call:
    """One forward pass. Its methods return the hidden states in `kept`, and then the last one."""

    def __init__(self, base: Any, survey: Survey, cache: Cache, kept: Sequence[int]) -> None:
        self._base, self._survey, self._cache, self._kept = base, survey, cache, kept
        self._architecture, self._devices = (
            base.billfish.architecture,
            [each.device for each in survey.places],
        )

    def on(self, batch: Batch, ids: Tensor | None, embeddings: Tensor | None) -> list[Tensor]:
        ids, embeddings = (
            None if each is None else batch.packed(each).to(self._devices[0]) for each in (ids, embeddings)
        )
        with self._cache.extended(
            self._architecture, self._devices[:-1], batch.counts, batch.shape[1]
        ) as storage:
            if batch.is_decode_step:
                if ids is not None and embeddings is None and self._may_replay():
                    states = [self._replayed(storage, ids)]
                else:
                    states = self._decode(storage, graphs.Schedule(), ids, embeddings)
                storage.lengths += 1
            else:
                states = self._prefill(storage, batch, ids, embeddings)
        return list(map(batch.padded, states))

    def in_users_graph(self, shape: tuple[int, int], given: Arguments) -> list[Tensor]:
        if shape[1] != 1 or given.get("attention_mask") is not None or given.get("position_ids") is not None:
            raise UnsupportedError(
                "a captured step takes one token for each sequence, and no attention_mask or position_ids"
            )
        places = self._survey.places
        if len(set(self._devices)) > 1 or not all(each.experts_in_graph for each in places[:-1]):
            raise UnsupportedError("a captured step needs the whole model on one GPU, with packed experts")
        storage = self._cache.lend_to_capture(self._architecture, shape[0])
        schedule = graphs.Forking(self._devices[0]) if self._survey.capturable else graphs.Schedule()
        inputs = (given.get("input_ids"), given.get("inputs_embeds"))
        states = self._decode(storage, schedule, *(None if each is None else each[:, 0] for each in inputs))
        storage.lengths += 1
        # A replay cannot raise an error.
        states[-1].masked_fill_(storage.lengths[:, None] > storage.capacity, math.nan)
        return [each[:, None] for each in states]

    def _may_replay(self) -> bool:
        return bool(
            self._cache.graph
            and self._survey.capturable
            and not self._kept
            and not torch.is_autocast_enabled("cuda")
            and not torch._C._len_torch_dispatch_stack()  # a mode has to see each operator
        )

    def _replayed(self, storage: Storage, ids: Tensor) -> Tensor:
        cache, key = (
            self._cache,
            (self._survey, *map(torch.cuda.current_stream, dict.fromkeys(self._devices))),
        )
        if cache.replay is None or cache.replay.key != key:
            cache.replay = graphs.Replay(key)
        return cache.replay(lambda *inputs: self._decode(storage, *inputs)[0], ids)

    def _decode(
        self,
        storage: Storage,
        schedule: graphs.Schedule,
        ids: Tensor | None,
        embeddings: Tensor | None = None,
    ) -> list[Tensor]:
        inputs = layers.Inputs(ids, storage.lengths, None, storage.slots, storage.table)
        return layers.run(self._base, self._survey, schedule, storage.layers, inputs, embeddings, self._kept)

    def _prefill(
        self, storage: Storage, batch: Batch, ids: Tensor | None, embeddings: Tensor | None
    ) -> list[Tensor]:
        config, tokens = self._base.config, sum(batch.counts)
        shapes = [(config.hc_mult, config.hidden_size)] * len(self._kept) + [(config.hidden_size,)]
        states = [
            torch.empty(tokens, *shape, dtype=torch.bfloat16, device=self._devices[number])
            for number, shape in zip([*self._kept, -1], shapes, strict=True)
        ]
        run = functools.partial(layers.run, self._base, self._survey, graphs.Schedule(), storage.layers)
        for rows, positions, starts, sequences, max_length in batch.chunks(self._devices[0]):
            own_ids, own_embeddings = (None if each is None else each[rows] for each in (ids, embeddings))
            inputs = layers.Inputs(own_ids, positions, starts, sequences, storage.table[sequences])
            for state, output in zip(
                states, run(inputs, own_embeddings, self._kept, max_length), strict=True
            ):
                state[rows] = output
            storage.lengths.index_add_(0, sequences, starts.diff())
        return states
