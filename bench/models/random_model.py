"""Random models in their publishers' layouts, at the published widths or smaller.

python3 -m bench.models.random_model FOLDER [--tiny] [--layers 4] [--config JSON] [--tokenizer]
"""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

MODELS = ("deepseek-v4-flash", "gpt-oss-120b")
Tensors = dict[str, torch.Tensor]

# The publisher's config.json for DeepSeek-V4-Flash, with one layer of each kind in place of 43.
V4_FLASH: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": 4096,
    "num_hidden_layers": 4,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
    "rms_norm_eps": 1e-6,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "attention_bias": False,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
# 10 MB, and it splits between two ranks. The top-k selects from the 68th token on.
V4_TINY: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_topk": 16,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
_E2M1_RMS = 2.93  # of uniformly random codes
_SPECIAL_TOKENS = ("<bos>", "<eos>", "<user>", "<assistant>")
_CHAT_TEMPLATE = (
    "<bos>{% for message in messages %}"
    "{{ '<assistant>' if message.role == 'assistant' else '<user>' }}{{ message.content }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


class _V4Tensors:
    """Nothing is left at zero or one, where a missing or misplaced term would pass.

    Each projection takes inputs of size 1 to outputs of about its `gain`.
    """

    def __init__(self, config: dict[str, Any], device: str, seed: int) -> None:
        self._config, self._hidden = config, config["hidden_size"]
        self._source: dict[str, Any] = {
            "device": device,
            "generator": torch.Generator(device).manual_seed(seed),
        }

    def ends(self) -> Tensors:
        vocabulary = self._config["vocab_size"]
        return {
            "embed.weight": self._normal(vocabulary, self._hidden).bfloat16(),
            "head.weight": self._bf16(vocabulary, self._hidden),
            "norm.weight": self._norm(self._hidden),
            **self._hyper_connection("hc_head", 4, 1),
        }

    def layer(self, number: int) -> Tensors:
        tensors = {
            "attn_norm.weight": self._norm(self._hidden),
            "ffn_norm.weight": self._norm(self._hidden),
            **self._hyper_connection("hc_attn", 24, 3),
            **self._hyper_connection("hc_ffn", 24, 3),
            **_under("attn", self._attention(self._config["compress_ratios"][number])),
            **_under("ffn", self._moe(number < self._config["num_hash_layers"])),
        }
        return _under(f"layers.{number}", tensors)

    def _hyper_connection(self, name: str, mixes: int, scales: int) -> Tensors:
        return {
            f"{name}_fn": self._normal(mixes, 4 * self._hidden) / math.sqrt(4 * self._hidden),
            f"{name}_base": self._normal(mixes),
            f"{name}_scale": torch.rand(scales, **self._source) * 0.75 + 0.25,
        }

    def _attention(self, ratio: int) -> Tensors:
        config, hidden = self._config, self._hidden
        heads, width, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
        groups, joined = config["o_groups"], config["o_groups"] * config["o_lora_rank"]
        tensors = {
            # The keys of a full window sum to about e^5.
            "attn_sink": 3 + 2 * self._normal(heads),
            "q_norm.weight": self._norm(rank),
            "kv_norm.weight": self._norm(width),
            **self._fp8("wq_a", rank, hidden),
            **self._fp8("wq_b", heads * width, rank),
            **self._fp8("wkv", width, hidden),
            # A mean of many keys is small.
            **self._fp8("wo_a", joined, heads * width // groups, gain=4),
            **self._fp8("wo_b", hidden, joined),
        }
        if ratio:
            tensors |= _under("compressor", self._compressor(ratio, width))
        if ratio == 4:
            heads, width = config["index_n_heads"], config["index_head_dim"]
            tensors |= _under("indexer.compressor", self._compressor(ratio, width))
            tensors |= self._fp8("indexer.wq_b", heads * width, rank)
            tensors["indexer.weights_proj.weight"] = self._bf16(heads, hidden)
        return tensors

    def _compressor(self, ratio: int, width: int) -> Tensors:
        projected = 2 * width if ratio == 4 else width
        return {
            "wkv.weight": self._bf16(projected, self._hidden),
            "wgate.weight": self._bf16(projected, self._hidden),
            "ape": self._normal(ratio, projected),
            "norm.weight": self._norm(width),
        }

    def _moe(self, hashed: bool) -> Tensors:
        config, hidden = self._config, self._hidden
        experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
        tensors = {"gate.weight": self._bf16(experts, hidden)}
        if hashed:
            order = torch.rand(config["vocab_size"], experts, **self._source)
            tensors["gate.tid2eid"] = order.topk(config["num_experts_per_tok"]).indices
        else:
            tensors["gate.bias"] = 0.1 * self._normal(experts)
        routed = self._mxfp4 if config.get("expert_dtype") == "fp4" else self._fp8
        for name, matrix in [
            ("shared_experts", self._fp8),
            *((f"experts.{i}", routed) for i in range(experts)),
        ]:
            # One or two gates and ups in a hundred reach the limit.
            tensors |= matrix(f"{name}.w1", width, hidden, gain=4)
            tensors |= matrix(f"{name}.w3", width, hidden, gain=4)
            tensors |= matrix(f"{name}.w2", hidden, width, gain=1 / 16)
        return tensors

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, **self._source)

    def _norm(self, width: int) -> torch.Tensor:
        return (torch.rand(width, **self._source) + 0.5).bfloat16()

    def _bf16(self, features: int, k: int) -> torch.Tensor:
        return self._normal(features, k).div_(math.sqrt(k)).bfloat16()

    def _scales(self, rows: int, columns: int, size: float) -> torch.Tensor:
        """The two powers of two on either side of `size`, at random."""
        below = math.floor(math.log2(size)) + 127
        exponents = torch.randint(below, below + 2, (rows, columns), dtype=torch.uint8, **self._source)
        return exponents.view(torch.float8_e8m0fnu)

    def _fp8(self, name: str, features: int, k: int, gain: float = 1) -> Tensors:
        values = self._normal(features, k).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        scales = self._scales(math.ceil(features / 128), math.ceil(k / 128), gain / 80 / math.sqrt(k))
        return {f"{name}.weight": values, f"{name}.scale": scales}

    def _mxfp4(self, name: str, features: int, k: int, gain: float = 1) -> Tensors:
        codes = torch.randint(-128, 128, (features, k // 2), dtype=torch.int8, **self._source)
        scales = self._scales(features, k // 32, gain / _E2M1_RMS / math.sqrt(k))
        return {f"{name}.weight": codes, f"{name}.scale": scales}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def v4_config(**changes: Any) -> dict[str, Any]:
    """Unless `changes` has them, the ratios are Flash's: 0, 0, and then 4 and 128 in turn."""
    config = V4_FLASH | changes
    ratios = [0 if layer < 2 else (4, 128)[layer % 2] for layer in range(config["num_hidden_layers"])]
    return {"compress_ratios": ratios} | config


def write_v4(
    folder: Path, *, device: str = "cpu", seed: int = 0, tokenizer: bool = False, **changes: Any
) -> Path:
    """`changes` are to Flash's config. One layer at a time is in memory, and has a file of its own."""
    config = v4_config(**changes)
    source, layers = _V4Tensors(config, device, seed), config["num_hidden_layers"]
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    size = 0
    for shard in range(layers + 1):
        name = f"model-{shard + 1:05}-of-{layers + 1:05}.safetensors"
        tensors = source.layer(shard) if shard < layers else source.ends()
        save_file(tensors, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if tokenizer:
        write_tokenizer(folder, config["vocab_size"])
    return folder


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Text becomes a token for each byte. Every other id decodes to a word, such as " w300"."""
    import tokenizers

    pieces = [*_SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    if vocabulary < len(pieces):
        raise ValueError(f"vocab_size is {vocabulary}, but a tokenizer needs {len(pieces)}")
    pieces += [f"\u0120w{number}" for number in range(len(pieces), vocabulary)]  # U+0120 stands for a space
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<bos>",
        "eos_token": "<eos>",
        "pad_token": "<eos>",
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _write_gpt_oss(folder: Path, device: str, **changes: Any) -> None:
    """transformers' defaults are those of gpt-oss-120b. `device` must hold the model in bf16, twice over."""
    import billfish
    import transformers

    config = transformers.AutoConfig.for_model("gpt_oss", **changes)
    torch.manual_seed(0)
    with torch.device(device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {}
    for name, tensor in plain.state_dict().items():
        if re.search(r"\.experts\.(gate_up|down)_proj$", name):
            weight = billfish.quantize(tensor.mT, "mxfp4")
            tensors[f"{name}_blocks"] = weight.values.unflatten(-1, (-1, 16)).cpu()
            tensors[f"{name}_scales"] = weight.tensors()["scales"].view(torch.uint8).cpu()
        else:
            tensors[name] = tensor.contiguous().cpu()
    config.quantization_config = {"quant_method": "mxfp4"}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)  # last, since it marks the folder as complete


def write(model: str, folder: Path, layers: int, device: str, changes: dict[str, Any]) -> None:
    writer = write_v4 if model == "deepseek-v4-flash" else _write_gpt_oss
    changes = {"num_hidden_layers": layers} | changes
    writer(folder, device=device, **changes)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a random DeepSeek-V4 checkpoint.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true", help="the smallest widths, in place of Flash's")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--config", type=json.loads, default={}, help="changes to the config, in JSON")
    parser.add_argument("--tokenizer", action="store_true")
    parser.add_argument("--device", default="cpu", help="where the random numbers are made")
    arguments = parser.parse_args()
    changes = (V4_TINY if arguments.tiny else {}) | {"num_hidden_layers": arguments.layers} | arguments.config
    write_v4(arguments.folder, device=arguments.device, tokenizer=arguments.tokenizer, **changes)


if __name__ == "__main__":
    main()
