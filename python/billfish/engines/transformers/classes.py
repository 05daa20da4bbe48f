"""Which of transformers' classes a checkpoint is loaded as."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

# By name, since looking up a class imports its module.
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_OTHERS_THAT_GENERATE = (
    (transformers.AutoModelForMultimodalLM, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES),
    (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
)


def _named_class(architectures: list[str] | None) -> Any:
    kind = getattr(transformers, architectures[0], None) if architectures else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def config_of(name: str, loading: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Also gives the keywords that it has not used."""
    stored, _ = transformers.PreTrainedConfig.get_config_dict(name, **loading)
    is_known = stored.get("model_type") in CONFIG_MAPPING or loading.get("trust_remote_code")
    # Kimi K2 has a type of its own, and DeepSeek-V3's architecture.
    if is_known or (kind := _named_class(stored.get("architectures"))) is None:
        config, unused = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **loading)
    else:
        config, unused = kind.config_class.from_pretrained(name, return_unused_kwargs=True, **loading)
        config.model_type = kind.config_class.model_type
    return config, unused


def classes_for(config: Any) -> list[Any]:
    """The class to load, and then that of its text part if it has one."""
    causal = [transformers.AutoModelForCausalLM]
    for auto, names in _OTHERS_THAT_GENERATE:
        if config.model_type in names and config.model_type not in _CAUSAL:
            return [auto]
        if config.sub_configs and names.get(config.model_type) in (config.architectures or ()):
            return [auto, *causal]
    if config.model_type in _CAUSAL or getattr(config, "auto_map", None):
        return causal
    return [_named_class(config.architectures) or causal[0]]
