"""Rewrites a tiny model's files as the publishers of quantised models have them.

A format is a function from a matrix to its tensors, by their endings, and the matrix that those stand for.
"""

import json
import re

import billfish
import plain
import torch
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn


def bf16(matrix):
    return {"weight": matrix}, matrix


def _scaled(matrix, group, largest, dtype):
    """Each group of a row over its scale, and the scales."""
    groups = matrix.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1) / largest).to(dtype)
    return groups / scales.float()[..., None], scales


def _int4(matrix, group, dtype):
    groups, scales = _scaled(matrix, group, 7.5, dtype)
    codes = groups.round().clamp(-8, 7)
    words = ((codes.long() + 8).view(len(matrix), -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
    return words, scales, (codes * scales.float()[..., None]).flatten(1)


def int4(matrix):
    words, scales, dense = _int4(matrix, 32, torch.bfloat16)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(matrix.shape)}, dense


def gptq(matrix):
    words, scales, dense = _int4(matrix, 64, torch.float16)
    zeros = torch.full((scales.shape[1], len(matrix) // 8), 0x77777777, dtype=torch.int32)
    groups = torch.arange(matrix.shape[1], dtype=torch.int32) // 64
    return {"qweight": words.T, "scales": scales.T, "qzeros": zeros, "g_idx": groups}, dense


def fp8_rows(matrix):
    groups, scales = _scaled(matrix, matrix.shape[1], 440, torch.bfloat16)
    codes = groups[:, 0].to(E4M3)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales.float()


def fp8_tensor(matrix):
    scale = matrix.float().abs().max() / 440
    codes = (matrix / scale).to(E4M3)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.5)}, codes.float() * scale


def mxfp8(matrix):
    groups = matrix.float().unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    codes = (groups / 2**exponents).to(E4M3)
    tensors = {"weight": codes.flatten(1), "weight_scale_inv": (exponents[..., 0] + 127).byte()}
    return tensors, (codes.float() * 2**exponents).flatten(1)


def fp8_block(matrix):
    weight = billfish.quantize(matrix, "fp8_block")
    return {"weight": weight.values, "weight_scale_inv": weight.scales}, plain.decoded(weight)


def mxfp4(matrix):
    weight = billfish.quantize(matrix, "mxfp4")
    tensors = {"weight": weight.values.view(torch.uint8), "weight_scale": weight.scales.view(torch.uint8)}
    return tensors, plain.decoded(weight)


def nvfp4(matrix):
    weight = billfish.quantize(matrix, "nvfp4")
    scales = {
        "weight_scale": weight.scales,
        "weight_scale_2": weight.global_scale,
        "input_scale": torch.tensor(0.5),
    }
    return {"weight": weight.values.view(torch.uint8), **scales}, plain.decoded(weight)


def with_wider_scales(format):
    def widened(matrix):
        tensors, dense = format(matrix)
        for ending in {"weight_scale", "weight_scale_inv"} & tensors.keys():
            scales = tensors[ending]
            tensors[ending] = (
                scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
            ).float()
        return tensors, dense

    return widened


# A layout is a function from a tensor of the unquantised files to those that replace it, and its new values.


def matrix_in(format):
    def layout(key, tensor):
        tensors, dense = format(tensor)
        return {key.removesuffix("weight") + ending: each for ending, each in tensors.items()}, dense

    return layout


def _turned(tensor, turn):
    return tensor.mT if turn else tensor


def separate(format, *, inputs_first=False, roles=None):
    """A stack becomes a matrix for each expert and role. `inputs_first` is how the stack lies."""

    def layout(key, stack):
        prefix, _, name = key.rpartition(".")
        names = (roles or ("gate_proj", "up_proj")) if name == "gate_up_proj" else (name,)
        files, matrices = {}, []
        for number, joined in enumerate(_turned(stack, inputs_first)):
            for role, matrix in zip(names, joined.chunk(len(names)), strict=True):
                tensors, dense = matrix_in(format)(f"{prefix}.{number}.{role}.weight", matrix.contiguous())
                files |= tensors
                matrices.append(dense)
        return files, _turned(torch.cat(matrices).unflatten(0, (len(stack), -1)), inputs_first)

    return layout


def stacked(format, *, inputs_first=False, turn=False, endings=None, as_one=False):
    """A stack stays one. `turn` stores it the other way round, and `as_one` quantises it as one matrix."""

    def layout(key, stack):
        experts = _turned(stack, inputs_first).contiguous()
        made = [format(each) for each in ([experts.flatten(0, 1)] if as_one else experts)]
        files = {}
        for ending, first in made[0][0].items():
            if as_one:
                tensor = first.unflatten(0, (len(stack), -1)) if first.dim() == 2 else first
            else:
                tensor = torch.stack([tensors[ending] for tensors, _ in made])
            if key.endswith(".weight"):
                name = key.removesuffix("weight") + ending
            else:
                name = key + (endings or {}).get(ending, "" if ending == "weight" else f"_{ending}")
            files[name] = _turned(tensor, tensor.dim() == 3 and inputs_first != turn)
        return files, _turned(torch.cat([dense for _, dense in made]).view(experts.shape), inputs_first)

    return layout


def _write(folder, tensors, config):
    folder.mkdir()
    copies = {key: each.clone(memory_format=torch.contiguous_format) for key, each in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def publish(model, scratch, layouts, quantization, rename=str):
    """Gives the folder, and transformers' own model of the decoded weights.

    A tensor takes the layout of the first pattern that it matches, or stays as it is.
    """
    model.save_pretrained(scratch)
    config, files, decoded = json.loads((scratch / "config.json").read_text()), {}, {}
    unmatched = set(layouts)
    for key, tensor in load_file(scratch / "model.safetensors").items():
        pattern = next((each for each in layouts if re.search(each, rename(key))), None)
        unmatched.discard(pattern)
        stored = tensor.bfloat16() if tensor.is_floating_point() else tensor
        tensors, dense = layouts[pattern](rename(key), stored) if pattern else ({rename(key): stored}, tensor)
        files |= tensors
        decoded[key] = dense.to(tensor.dtype)
    assert not unmatched, f"no tensor matches {unmatched}"
    reference = type(model).from_pretrained(_write(scratch / "decoded", decoded, config), dtype=torch.float32)
    config["dtype"] = "bfloat16"
    if quantization:
        config["quantization_config"] = quantization
    return _write(scratch / "published", files, config), reference
