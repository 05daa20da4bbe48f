"""Checkpoints in GPTQ's format, rounded and packed by AutoRound."""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from models import Weights, linear_names, write_weights
from safetensors.torch import load_file

# AutoRound imports these to download calibration text, which rounding to nearest does not need.
sys.modules.update(datasets=MagicMock(), requests=MagicMock())
from auto_round.data_type.int import quant_tensor_rtn_sym  # noqa: E402
from auto_round.export.export_to_autogptq.export import pack_layer  # noqa: E402

del sys.modules["datasets"], sys.modules["requests"]


def write(original: Path, folder: Path, group_size: int) -> Weights:
    """Returns the library's own dequantisation. About half of its scales are negative."""
    weights = load_file(original / "model.safetensors")
    stored = dict(weights)
    for name in linear_names(weights):
        weight = stored.pop(f"{name}.weight").float()
        features, k = weight.shape
        linear = torch.nn.Linear(k, features, bias=False)
        linear.weight.data, scale, linear.zp = quant_tensor_rtn_sym(weight, 4, group_size)
        linear.scale = scale.reshape(features, -1)
        linear.bits, linear.group_size, linear.sym = 4, group_size, True
        owner = torch.nn.ModuleDict({"linear": linear})
        pack_layer("linear", owner, "auto_gptq", "cpu")
        stored |= owner["linear"].state_dict(prefix=f"{name}.")
        del owner["linear"].g_idx  # with it, the layer's forward fails if it has more outputs than inputs
        weights[f"{name}.weight"] = owner["linear"](torch.eye(k)).T
    write_weights(stored, original, folder)
    return weights
