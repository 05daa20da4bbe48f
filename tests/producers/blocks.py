"""transformers' own MoE blocks with random weights, inside models of which nothing else is ever allocated."""

import importlib
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS = 128, 64, 16, 3, 4

# Under every spelling. A family gets those that its config has.
_SIZES = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "vocab_size": 64,
    "pad_token_id": 0,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), WIDTH),
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"), TOP_K),
}


class Blocks:
    """A model's MoE blocks. `config` has only the sizes and `settings`, so the rest is left to defaults."""

    def __init__(self, model_type: str, **settings: object) -> None:
        kind = transformers.CONFIG_MAPPING[model_type]
        for key in ("thinker_config", "text_config"):
            kind = kind.sub_configs.get(key, kind)
        fields = kind.__dataclass_fields__
        sizes = {key: value for key, value in _SIZES.items() if key in fields}
        self.config = {"model_type": kind.model_type, **sizes, **settings}
        config = kind(**sizes | settings)
        config._experts_implementation = "eager"
        self.full_config = json.loads(config.to_json_string(use_diff=False))
        with torch.device("meta"):
            self.model = _language_model(config)
        self.layers = {}
        for number, layer in enumerate(self.model.layers):
            if blocks := _blocks_in(layer):
                self.layers[number] = blocks
        torch.manual_seed(0)
        for block in (block for blocks in self.layers.values() for block in blocks):
            for name, tensor in block.to_empty(device="cpu").float().eval().state_dict().items():
                if name.endswith("tid2eid"):
                    tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, :TOP_K])
                else:
                    tensor.copy_((torch.randn(tensor.shape) * (0.05 if "bias" in name else 0.1)).bfloat16())

    def output(self, layer: int, *inputs: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            outputs = [block(*inputs) for block in self.layers[layer]]
        return sum(
            (each[0] if isinstance(each, tuple) else each).reshape(inputs[0].shape) for each in outputs
        )

    def write(self, folder: Path, config: dict[str, object], published_names: bool) -> Path:
        """Under the names that save_pretrained gives, or else those that the modules have."""
        tensors = {name: each for name, each in self.model.state_dict().items() if not each.is_meta}
        tensors = {f"model.{name}": each for name, each in tensors.items()}
        if published_names:
            tensors = revert_weight_conversion(self.model, tensors)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(
            {name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
        )
        return folder


def _language_model(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    name = type(config).__name__.removesuffix("Config")
    return getattr(module, f"{name}Model".replace("OmniMoe", "OmniMoeThinker"))(config)


def _blocks_in(layer: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules whose outputs add up to the MoE layer's. Gemma 4 has its experts directly in the layer."""
    if hasattr(layer, "experts"):
        return [layer.experts]
    blocks = [child for child in layer.children() if hasattr(child, "experts")]
    shared = getattr(layer, "shared_mlp", None)
    return [*blocks, shared] if blocks and shared is not None else blocks
