"""One of LMDeploy's workers without its scheduler: its model builder, cache pools and graph runner.

The caller says where each sequence lives. The tests use it too, and on the CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lmdeploy import PytorchEngineConfig
from lmdeploy.pytorch.backends import get_backend
from lmdeploy.pytorch.config import MiscConfig, ModelConfig
from lmdeploy.pytorch.distributed import get_dist_manager
from lmdeploy.pytorch.engine.cache_engine.collector import collect_block_cache_requests
from lmdeploy.pytorch.engine.cache_engine.plan import build_block_cache_plan
from lmdeploy.pytorch.engine.cache_engine.schema import build_state_cache_tensor_specs
from lmdeploy.pytorch.engine.cache_engine.view import NamedCacheView
from lmdeploy.pytorch.engine.config_builder import ConfigBuilder
from lmdeploy.pytorch.model_inputs import BuildModelContext, ModelInputs, step_ctx_manager
from lmdeploy.pytorch.models.patch import build_patched_model
from lmdeploy.pytorch.strategies import build_strategy_factory
from torch import Tensor


@dataclass
class Request:
    slot: int  # of its state
    blocks: list[int]
    length: int = 0  # tokens in the caches


class Worker:
    def __init__(self, folder: Path, device: str, **settings: Any) -> None:
        """`settings` are for PytorchEngineConfig, and include max_batch_size and num_gpu_blocks."""
        self.device = torch.device(device)
        engine, dist_config = (
            PytorchEngineConfig(block_size=256, **settings),
            get_dist_manager().current_config(),
        )
        self._config = ModelConfig.from_pretrained(
            str(folder), dtype="bfloat16", dist_config=dist_config, device_type=device, block_size=256
        )
        self._cache_config = ConfigBuilder.build_cache_config(engine)
        strategies = build_strategy_factory(self._config, MiscConfig.from_engine_config(engine))
        options = BuildModelContext(strategy_factory=strategies, quant_config=self._config.quant_config)
        self.model = build_patched_model(self._config, self.device, options)

        requests = partial(collect_block_cache_requests, self.model)
        plan = build_block_cache_plan(self._config, self._cache_config, dist_config.attn_tp, requests)
        self.blocks = plan.allocate(engine.num_gpu_blocks, self.device)
        self._block_views = NamedCacheView(plan.tensor_specs, self.blocks.tensor_views)
        specs = build_state_cache_tensor_specs((), self._config.state_cache_specs)
        layout = get_backend().get_cache_backend().build_state_layout(specs)
        self.states = layout.allocate(engine.max_batch_size + 2, self.device)
        self._state_views = NamedCacheView(specs, self.states.tensor_views)

        backend_config = ConfigBuilder.build_backend_config(engine)
        self._runner = get_backend().build_graph_runner(
            self.model, self._config, self._cache_config, backend_config, self.device
        )
        # As LMDeploy does, since the default stream cannot be captured.
        self.stream = torch.cuda.Stream() if self.device.type == "cuda" else None

    def inputs(self, requests: Sequence[Request], tokens: Sequence[Tensor], is_decoding: bool) -> ModelInputs:
        """Each request's next tokens, which count as cached from here on."""
        counts, histories = [len(each) for each in tokens], [each.length for each in requests]
        for request, count in zip(requests, counts, strict=True):
            request.length += count
        widest = max(len(each.blocks) for each in requests)
        return ModelInputs(
            input_ids=torch.cat(list(tokens))[None],
            seq_length=torch.tensor(counts),
            history_lengths=torch.tensor(histories),
            block_offsets=torch.tensor(
                [each.blocks + [0] * (widest - len(each.blocks)) for each in requests]
            ),
            is_decoding=is_decoding,
            num_ignored_history=torch.zeros(len(requests), dtype=torch.long),
            max_q_seqlen=max(counts),
            max_kv_seqlen=max(each.length for each in requests),
            sum_kv_seqlen=sum(each.length for each in requests),
            state_offsets=torch.tensor([each.slot for each in requests]),
        ).to_device(self.device)

    def forward(self, inputs: ModelInputs) -> Tensor:
        """The hidden states. On a GPU, call it with `stream` current."""
        manager = self.model.ctx_mgr
        with torch.inference_mode(), step_ctx_manager(manager):
            context = manager.build_context(inputs, self._config, self._cache_config)
            context.block_caches, context.named_state_caches = self._block_views, self._state_views
            with manager.context(context):
                arguments = self._runner.prepare_inputs_for_generation([], context=context)
                return self._runner(**arguments)["hidden_states"]
