"""The random DeepSeek-V4 models that tests share, and transformers' own way of running them."""

import contextlib
import functools
import tempfile
from pathlib import Path

import torch
import transformers

from bench.models import random_model

_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def published(**changes):
    """One layer of each ratio, the first with a hashed router. Tests must not change the folder."""
    settings = random_model.V4_TINY | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]} | changes
    return random_model.write_v4(Path(tempfile.mkdtemp(dir=_SCRATCH.name)), **settings)


def tokens(count, seed=0):
    return torch.randint(2, 512, (count,), generator=torch.Generator().manual_seed(seed))


def dequantised(folder, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
        experts_implementation="eager",
    )
    return (model.float() if dtype == torch.float32 else model).cpu().requires_grad_(False)


@contextlib.contextmanager
def own_choices(model):
    """Gathers the entries and experts that transformers' modules choose for one sequence, by layer."""
    entries, experts = {}, {}
    with contextlib.ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            keep = functools.partial(_keep, experts, number, 2)
            hooks.enter_context(layer.mlp.gate.register_forward_hook(keep))
            if indexer := getattr(layer.self_attn.compressor, "indexer", None):
                hooks.enter_context(
                    indexer.register_forward_hook(functools.partial(_keep, entries, number, 0))
                )
        yield {"entries": entries, "experts": experts}


def _keep(choices, layer, place, _module, _inputs, output):
    choices[layer] = output[place]
