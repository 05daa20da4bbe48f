"""Every change to LMDeploy, each made as its module is imported.

LMDeploy has no plugins, and reads its settings as it is imported, so nothing here imports it early.
"""

import functools
import os
from typing import Any

from ..._patching import after_import, around
from .. import takes
from ..releases import require_fit

_V4_TYPE = "deepseek_v4"


def _takes_v4() -> bool:
    return takes("experts") and takes("linear")


def _answer_for_operators(module: Any) -> None:
    stock = module.CudaOpsBackend.build_op.__func__

    def build_op(*arguments: Any, **keywords: Any) -> Any:
        from . import layers

        return layers.build_op(stock, *arguments, **keywords)

    module.CudaOpsBackend.build_op = classmethod(build_op)


def _send_settings_to_ray(module: Any) -> None:
    """The workers of an existing cluster inherit nothing."""

    @around(module, "get_all_envs")
    def get_all_envs(stock: Any) -> Any:
        return stock() | {name: value for name, value in os.environ.items() if name.startswith("BILLFISH_")}


def _offer_v4(module: Any) -> None:
    module.CUSTOM_MODULE_MAP.setdefault("DeepseekV4ForCausalLM", f"{__name__}.build_v4")


def build_v4(config: Any, *arguments: Any, **keywords: Any) -> Any:
    """LMDeploy calls this in place of a model class."""
    if _takes_v4() and not getattr(config, "billfish_declined", False):
        from .v4.model import DeepseekV4ForCausalLM
    else:
        from lmdeploy.pytorch.models.deepseek_v4 import DeepseekV4ForCausalLM  # type: ignore[no-redef]
    return DeepseekV4ForCausalLM(config, *arguments, **keywords)


def _waive_v4s_packages(module: Any) -> None:
    @around(module, "_check_env_v4")
    def check(stock: Any, *arguments: Any) -> None:
        if not _takes_v4():
            stock(*arguments)


def _check_v4s_settings(module: Any) -> None:
    """An executor is the first to see them all, and has not yet started a worker or read a weight."""

    @around(module.ExecutorBase, "__init__")
    def start(stock: Any, executor: Any, *arguments: Any, **keywords: Any) -> None:
        stock(executor, *arguments, **keywords)
        config = executor.model_config.hf_config
        if config.model_type == _V4_TYPE and _takes_v4():
            from .v4 import settings

            # The config travels to the workers.
            config.billfish_declined = not settings.accepts(executor, keywords.get("adapters"))


def _pass_on_session_length(module: Any) -> None:
    """It bounds the indexer's logits in a graph. Workers would know only the size of the whole cache."""

    @around(module.ConfigBuilder, "build_cache_config")
    def build(stock: Any, engine_config: Any) -> Any:
        cache_config = stock(engine_config)
        cache_config.billfish_session_len = engine_config.session_len
        return cache_config

    module.ConfigBuilder.build_cache_config = staticmethod(module.ConfigBuilder.build_cache_config)


def _check_token_ids(module: Any) -> None:
    """An id outside the vocabulary would trip an assertion on the GPU, which ends the server."""

    def check(stock: Any, engine: Any, input_ids: Any, *arguments: Any, **keywords: Any) -> Any:
        if engine.hf_cfg.model_type == _V4_TYPE:
            size = engine.hf_cfg.vocab_size
            for prompt in input_ids if input_ids and isinstance(input_ids[0], list) else [input_ids]:
                if len(prompt) and not 0 <= min(prompt) <= max(prompt) < size:
                    token = min(prompt) if min(prompt) < 0 else max(prompt)
                    message = f"input_ids has {token}, but ids must be from 0 to {size - 1}."
                    raise module.RequestError(module.ErrorCode.INVALID_REQUEST, message)
        return stock(engine, input_ids, *arguments, **keywords)

    for name in ("_determine_gen_config", "async_get_logits", "async_get_ppl"):
        around(module.AsyncEngine, name)(check)


_PATCHES = {
    "pytorch.backends.cuda.op_backend": _answer_for_operators,
    "pytorch.envs": _send_settings_to_ray,
    "pytorch.models.module_map": _offer_v4,
    "pytorch.configurations.deepseek_v4": _waive_v4s_packages,
    "pytorch.engine.executor.base": _check_v4s_settings,
    "pytorch.engine.config_builder": _pass_on_session_length,
    "serve.core.async_engine": _check_token_ids,
}


@functools.cache
def enable() -> None:
    """For the engines, models and layers that this process builds from now on."""
    require_fit("lmdeploy")
    for name, patch in _PATCHES.items():
        after_import(f"lmdeploy.{name}", patch)
