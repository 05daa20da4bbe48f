"""What the model class cannot run."""

import inspect
from typing import Any

import torch
from lmdeploy.messages import QuantPolicy
from lmdeploy.pytorch.configurations import deepseek_v4
from lmdeploy.pytorch.disagg.config import EngineRole

from ....errors import UnsupportedError
from ....v4 import Architecture
from ... import Obstacle, announce_once
from .weights import SCALE_BLOCK

SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid", "softmax": "softmax"}


def _refuse(obstacles: list[Obstacle]) -> None:
    if present := [words for is_present, words in obstacles if is_present]:
        raise UnsupportedError(f"Billfish's DeepSeek-V4 does not support {', or '.join(present)}")


def checked_architecture(config: Any, dtype: torch.dtype, dist_config: Any) -> Architecture:
    architecture, ranks = Architecture.from_config(config.to_dict()), dist_config.attn_tp
    quantization = getattr(config, "quantization_config", None) or {}
    scheme = quantization.get("quant_method"), list(quantization.get("weight_block_size") or ())
    recoded = quantization.get("moe_quant_algo")
    width, groups = config.moe_intermediate_size, config.o_groups
    sizes = {name: getattr(config, name) for name in ("hidden_size", "q_lora_rank", "o_lora_rank")}
    _refuse([
        (dist_config.dp > 1, f"data parallelism (--dp {dist_config.dp})"),
        (dist_config.ep > 1, f"expert parallelism (--ep {dist_config.ep})"),
        (dist_config.enable_microbatch, "--enable-microbatch"),
        (dist_config.enable_eplb, "--enable-eplb"),
        (groups % ranks, f"--tp {ranks}, which does not divide the {groups} o_groups"),
        (width % (32 * ranks), f"--tp {ranks}, which does not cut experts of {width} into multiples of 32"),
        (dtype != torch.bfloat16, f"{dtype} activations (pass --dtype bfloat16)"),
        (scheme != ("fp8", [SCALE_BLOCK] * 2), "a quantization_config other than fp8 in blocks of 128 x 128"),
        # NVIDIA's conversions keep the publisher's quant_method and expert_dtype.
        (recoded, f"experts in {recoded} (serve the publisher's checkpoint)"),
        (config.n_shared_experts != 1, f"n_shared_experts = {config.n_shared_experts}"),
        (config.scoring_func not in SCORES, f"scoring_func = {config.scoring_func}"),
        (config.hidden_act != "silu", f"hidden_act = {config.hidden_act}"),
        (config.tie_word_embeddings, "tie_word_embeddings"),
        (architecture.ring != architecture.window, f"an odd sliding_window ({architecture.window})"),
        *((size % SCALE_BLOCK, f"{name} = {size}, no multiple of 128") for name, size in sizes.items()),
    ])  # fmt: skip
    return architecture


def _lmdeploys_model_can_run() -> bool:
    try:
        inspect.unwrap(deepseek_v4._check_env_v4)()
    except ImportError:
        return False
    return torch.cuda.get_device_capability()[0] in (9, 10)  # FlashMLA's


def accepts(executor: Any, adapters: object) -> bool:
    """If not, LMDeploy's own model class is to run. Where that cannot either, this raises."""
    model, cache, misc = executor.model_config, executor.cache_config, executor.misc_config
    try:
        _refuse([
            (executor.device_type != "cuda", f"--device {executor.device_type}"),
            (adapters, "LoRA (--adapters)"),
            (executor.specdecode_config, "speculative decoding (--speculative-algorithm)"),
            (misc.memdecode_config, "MemDecode"),
            (misc.enable_return_routed_experts, "--enable-return-routed-experts"),
            (cache.quant_policy not in (QuantPolicy.NONE, QuantPolicy.FP8), "--quant-policy other than fp8"),
            # Both move blocks, and leave the window and the compressors' state behind.
            (cache.role != EngineRole.Hybrid, f"--role {cache.role.name}"),
            (cache.kv_transfer_config, "--kv-transfer-config"),
        ])  # fmt: skip
        checked_architecture(model.hf_config, model.dtype, executor.dist_config)
    except UnsupportedError as error:
        if not _lmdeploys_model_can_run():
            raise
        announce_once(f"{error}, so LMDeploy's own model class runs")
        return False
    return True
