"""Finds transformers' MoE models in its source, and makes a tiny random one of each."""

import copy
import functools
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

_SOURCE = Path(transformers.__file__).with_name("models")
# A model type has the first class that these give it.
_AUTO_CLASSES = (
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
)
HIDDEN, WIDTH, EXPERTS, LAYERS, VOCABULARY = 128, 64, 4, 2, 128

# A larger default is cut down to the size of the first pattern that matches the setting's whole name.
_SIZES = {
    r".*vocab_size(_base|_per_layer_input)?|codebook_size": VOCABULARY,
    r"(moe_|expert_|share_expert_|shared_).*(_size|dim)|expert_ffn_hidden_size": WIDTH,
    r".*intermediate_size.*|ffn_hidden_size|d_ff|.*ffn_dim|mlp_dim": 96,
    r".*hidden_size|d_model|.*lora_rank|(\w+_)?(embed|in|out|input|output|decoder)_dims?": HIDDEN,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": EXPERTS,
    r"num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts": EXPERTS,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"(num_hidden|num|n|encoder|decoder|num_decoder)_layers|depth": LAYERS,
    r".*heads": 2,
    r"(max_)?(source_)?position(s|_embeddings|_embedding_size)|(mamba_)?chunk_size|split_ngram_parts": 64,
}
# What the rules above cannot work out.
_GEMMA = {"num_experts": EXPERTS, "top_k_experts": EXPERTS, "moe_intermediate_size": WIDTH}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_MAMBA = {
    "n_groups": 1,
    "num_key_value_heads": 2,
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
}
_SAM = {"sam_config": {"downsample_channels": [32, HIDDEN]}}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_SETTINGS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"moe_top_k": EXPERTS}},
    "deepseek_ocr2": {"text_config": _SPARSE | {"num_experts_per_tok": EXPERTS}, "vision_config": _SAM},
    "deepseek_v2": {"num_experts_per_tok": EXPERTS},
    "diffusion_gemma": {"text_config": _GEMMA, "canvas_length": 12},
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": HIDDEN},
        "audio_config": {"adapter_input_size": HIDDEN},
    },
    "ernie4_5_vl_moe": {
        "text_config": {
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "moe_intermediate_size": [WIDTH, 32],
        }
    },
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"text_config": _GEMMA | {"enable_moe_block": True}},
    "gemma4_text": _GEMMA | {"enable_moe_block": True},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "hunyuan_v1_moe": {"head_dim": 64, "num_experts": EXPERTS, "moe_topk": EXPERTS},
    "kolibri1_1": {"kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mistral_large4": {"text_config": {"kv_source_layers": [0, 1], "indexer_types": ["full", "full"]}},
    "muse_spark": {
        "audio_config": {
            "hidden_sizes": [32] * 4,
            "depths": [1] * 4,
            "patch_sizes": [2] * 4,
            "num_hidden_layers": 4,
        }
    },
    "nemo_speechlm": {"text_config": _MAMBA},
    "nemotron_h": _MAMBA,
    "nemotron_h_omni": {"text_config": _MAMBA, "vision_config": {"video_temporal_patch_size": 2}},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen3_omni_moe": {
        "talker_config": {"spatial_merge_size": 2, "text_config": {"shared_expert_intermediate_size": WIDTH}}
    },
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "step3p7": {"text_config": _SPARSE | {"sliding_window": 8, "swiglu_limits": [0, 1.5]}},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "unlimited_ocr": {"vision_config": _SAM},
    "vitpose_backbone": {"num_experts": EXPERTS, "part_features": 32, "image_size": [32, 32]},
}
_NO_MOE = {"gemma4_assistant"}  # It has Gemma 4's layers, and forbids their experts.


@functools.cache
def expert_classes():
    """The names of the classes that hold experts' weights or are a MoE block, by their module."""
    found = {}
    for file in _SOURCE.glob("*/modeling_*.py"):
        if names := re.findall(r"^class (\w*(?:Experts|Mo[eE]))\((?:torch\.)?nn\.", file.read_text(), re.M):
            found[file.parent.name] = names
    return found


@functools.cache
def model_classes():
    """The class of each model type that has such a module, borrows one, or has a part of such a type."""
    module_of = configuration_auto.model_type_to_module_name
    types = [each for each in configuration_auto.CONFIG_MAPPING_NAMES if module_of(each) in expert_classes()]
    mention = re.compile("num_experts_per_tok|" + "|".join(f'"{each}"' for each in types))
    modules = {
        file.parent.name for file in _SOURCE.glob("*/configuration_*.py") if mention.search(file.read_text())
    }
    modules |= expert_classes().keys()
    return {
        model_type: name
        for names in reversed(_AUTO_CLASSES)
        for model_type, name in names.items()
        if module_of(model_type) in modules and model_type not in _NO_MOE
    }


def _shrunk(defaults):
    layers = next((defaults[key] for key in ("num_hidden_layers", "depth") if key in defaults), None)
    settings = {}
    for key, value in defaults.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            settings[key] = _shrunk(value)
        elif key == "model_type":
            settings[key] = value
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            settings[key] = [value[0], value[-1]]
        elif type(value) is int and key.endswith(("_id", "token_index")) and value >= VOCABULARY:
            settings[key] = VOCABULARY - 1 - value % 20
        elif type(value) is int:
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
            settings |= {key: size} if size < value else {}
    return settings


def _merged(settings, changes):
    return settings | {
        key: _merged(settings[key], value) if isinstance(value, dict) and key in settings else value
        for key, value in changes.items()
    }


def tiny_config(model_type, **changes):
    needed = _SETTINGS[model_type] if model_type == "nemotron_h_omni" else {}  # its defaults are refused
    settings = _shrunk(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(needed)).to_dict())
    settings = _merged(_merged(settings, _SETTINGS.get(model_type, {})), changes)
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings) | {"model_type": model_type})


@torch.no_grad()
def tiny_model(model_type, **changes):
    """In float32, with values that bfloat16 holds. Its experts are large enough to matter."""
    torch.manual_seed(0)
    kind = getattr(transformers, model_classes()[model_type])
    model = kind._from_config(tiny_config(model_type, **changes), dtype=torch.float32).eval()
    for name, tensor in model.named_parameters():
        if re.search(r"expert|put_linear|router_mlp", name) and "norm" not in name:
            tensor.normal_(std=0.1)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor *= 0.5  # Sharp attention would magnify rounding.
        tensor.copy_(tensor.bfloat16())
    return model.requires_grad_(False)


@torch.no_grad()
def logits(model):
    if model.main_input_name == "pixel_values" and not model.can_generate():
        pixels = torch.linspace(0, 900, 4 * 3 * 32 * 32).sin().view(4, 3, 32, 32).bfloat16().to(model.dtype)
        return model(pixels, dataset_index=torch.arange(4)).feature_maps[0].float()
    model = getattr(model, "thinker", model)  # Qwen3-Omni itself only generates
    tokens = torch.arange(3, 27).view(2, 12)
    inputs = {"input_ids": tokens, "use_cache": False}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = tokens
    if model.config.model_type == "deepseek_v4":
        inputs["output_router_logits"] = (
            True  # This keeps its attention transformers' own, with unrounded keys.
        )
    return model(**inputs).logits.float()
