"""The model class: LMDeploy's calls for loading, for a forward pass and for logits."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from lmdeploy.pytorch.distributed import get_dist_group, get_dist_manager
from lmdeploy.pytorch.models.patch import get_build_model_context
from lmdeploy.pytorch.models.utils.cudagraph import CudaGraphMixin
from lmdeploy.pytorch.models.utils.model import DeployModelMixin
from lmdeploy.pytorch.nn.embedding import ParallelEmbedding, ParallelLMHead
from torch import Tensor, nn

from .... import v4
from ...._log import announce
from ...._tensors import require_shape, resolved
from ....errors import InvalidArgumentError
from .layers import STREAMS, HyperConnection, Layer
from .settings import checked_architecture
from .weights import Builder, Loaded, Place

# LMDeploy starts a step before it has seen that the last one ended the sequence.
_STEPS_PAST_THE_END = 3


class _Vocabulary(Loaded):
    """LMDeploy's embedding or head, which ranks split by tokens."""

    def __init__(self, name: str, table: ParallelEmbedding) -> None:
        super().__init__()
        self.table = table
        self.places[name] = Place("weight", (table.vocab_size, table.weight.shape[1]))

    def load(self, name: str, tensor: Tensor) -> None:
        require_shape(name, tensor, *self.places[name].shape)
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise InvalidArgumentError(f"{name} is {tensor.dtype}, but must be {self.table.weight.dtype}")
        self.table.weight_loader(self.table.weight, tensor)

    def forward(self, input: Tensor) -> Tensor:
        return self.table(input)


class DeepseekV4ForCausalLM(nn.Module, DeployModelMixin, CudaGraphMixin):
    """Its hidden states are the head's input: the streams are already collapsed and normed."""

    def __init__(
        self, config: Any, ctx_mgr: Any, dtype: torch.dtype | None = None, device: Any = None
    ) -> None:
        super().__init__()
        self.config, self.ctx_mgr = config, ctx_mgr
        dtype, device = dtype or torch.bfloat16, resolved(device)
        dist_config, options = get_dist_manager().current_config(), get_build_model_context()
        self.architecture = checked_architecture(config, dtype, dist_config)
        self._group = get_dist_group("attn")
        fp4_experts = getattr(config, "expert_dtype", None) == "fp4"
        builder = Builder(
            device, self._group.rank, dist_config.attn_tp, fp4_experts, options.enable_deterministic
        )

        sizes, head_dtype = (
            (config.vocab_size, config.hidden_size),
            torch.float32 if options.fp32_lm_head else dtype,
        )
        self.embed = _Vocabulary("embed.weight", ParallelEmbedding(*sizes, None, dtype, device, is_tp=True))
        self.layers = nn.ModuleList(
            Layer(builder, config, self.architecture, layer) for layer in range(config.num_hidden_layers)
        )
        self.before_head = HyperConnection(builder, config, "hc_head", "norm", is_head=True)
        self.head = _Vocabulary("head.weight", ParallelLMHead(*sizes, dtype=head_dtype, device=device))

        self._owners: dict[str, list[Loaded]] = defaultdict(list)  # each of wo_a's groups takes a part of it
        for module in self.modules():
            for name in module.places if isinstance(module, Loaded) else ():
                self._owners[name].append(module)
        self._missing = set(self._owners)
        if builder.rank == 0:
            announce(self._description(builder))

    def _description(self, builder: Builder) -> str:
        layer, device = self.layers[0], builder.device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        return (
            f"LMDeploy's DeepSeek-V4 runs on {builder.ranks} x {card}: hyper-connections, attention, "
            f"caches and routers are Billfish's; {layer.moe.experts.packing.description}; "
            f"{layer.attention.wo_b.packing.description}; bf16 projections and the head are torch's"
        )

    # Loading and updating

    @classmethod
    def rename_weight(cls, name: str) -> str:
        """The other spellings that LMDeploy's own class takes."""
        return name.replace(".weight_scale_inv", ".scale").replace(".tie2eid", ".tid2eid")

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Any of the checkpoint's tensors. An update is ready to run when this returns."""
        is_update, touched = not self._missing, set()
        with torch.inference_mode(), contextlib.ExitStack() as at_the_end:
            for name, tensor in weights:
                if name.startswith("mtp."):  # the draft layers, for which LMDeploy has no proposer
                    continue
                if name not in self._owners:
                    raise InvalidArgumentError(f"{name} is no tensor of the model that config.json describes")
                for owner in self._owners[name]:
                    # A captured graph may be replayed between the parts of an update, or after a refused one.
                    if is_update and owner not in touched:
                        touched.add(owner)
                        at_the_end.callback(owner.finish)
                    owner.load(name, tensor)
                self._missing.discard(name)

    def update_weights(self) -> None:
        """LMDeploy calls this after the last tensor."""
        self._require_weights()
        for module in self.modules():
            if isinstance(module, Loaded):
                module.finish()

    def _require_weights(self) -> None:
        if self._missing:
            names = ", ".join(sorted(self._missing)[:3])
            raise InvalidArgumentError(f"{len(self._missing)} tensors have not been loaded, such as {names}")

    # Running

    def prepare_inputs_for_generation(
        self, past_key_values: Any, inputs_embeds: Tensor | None = None, context: Any = None
    ) -> dict[str, Any]:
        """The names are those of the graph runner's buffers."""
        if inputs_embeds is not None or context.input_embeddings is not None:
            raise InvalidArgumentError("DeepSeek-V4 routes by token ids, so it takes no input embeddings")
        return {
            "input_ids": context.input_ids,
            "position_ids": context.position_ids,
            "past_key_values": past_key_values,
            "attn_metadata": context.attn_metadata,
            "inputs_embeds": None,
            "state_ids": context.state_offsets,
        }

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attn_metadata: Any,
        state_ids: Tensor,
        **_unused: object,
    ) -> Tensor:
        self._require_weights()
        context, tokens = self.ctx_mgr.current_context(), input_ids[0]
        step = self._step(context, position_ids[0], attn_metadata, state_ids)
        if context.is_decoding:
            # LMDeploy pads a graph with random tokens, each of which would read experts of its own.
            tokens = torch.where(state_ids >= 0, tokens, tokens[:1])

        streams, update = self.embed(tokens)[:, None].repeat(1, STREAMS, 1), None
        for layer in self.layers:
            streams, x, post, comb = layer.before_attention(streams, update)
            update = self._reduced(layer.attention(x, step, layer.attention.caches(context))), post, comb
            streams, x, post, comb = layer.before_moe(streams, update)
            update = self._reduced(layer.moe(x, tokens)), post, comb
        return self.before_head(streams, update)[1][None]

    def get_logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hidden_states)

    def _step(self, context: Any, positions: Tensor, metadata: Any, state_ids: Tensor) -> v4.Step:
        if context.is_decoding:  # perhaps in a graph, which must serve every later length
            session = getattr(context.cache_config, "billfish_session_len", None)
            query_starts, max_length = None, session and session + _STEPS_PAST_THE_END
        else:
            query_starts, max_length = metadata.cu_seqlens_q, context.max_kv_seqlen
        return v4.Step(
            self.architecture,
            positions,
            query_starts,
            state_ids,
            metadata.block_offsets,
            max_length=max_length,
            group=self._group.gpu_group,
        )

    def _reduced(self, partial: Tensor) -> Tensor:
        if self._group.gpu_group is not None:
            self._group.all_reduce_(partial)
        return partial
