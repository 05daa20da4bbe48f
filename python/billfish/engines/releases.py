"""Checks that an adapter fits the installed engine, before it changes anything there.

It reads the engine's sources and imports none, since LMDeploy takes its settings as it is imported.
"""

import ast
import functools
import importlib.metadata
import importlib.util
import os
import symtable
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import UnsupportedError
from . import announce_once


class Engine(NamedTuple):
    name: str
    tested: tuple[str, ...]
    # What the adapter replaces or calls by name, as module:attribute. Its imports are found in its sources.
    names: tuple[str, ...]


ENGINES = {
    "lmdeploy": Engine("LMDeploy", ("0.18.0",), (
        "pytorch.backends.cuda.op_backend:CudaOpsBackend.build_op",
        "pytorch.backends.cuda.blockedf8_modules:CudaLinearBlockedF8Impl._gemm",
        "pytorch.backends.cuda.blockedf8_modules:_has_deep_gemm",
        "pytorch.backends.cuda.blockedf8_modules:quant_fp8_tma",
        "pytorch.configurations.deepseek_v4:_check_env_v4",
        "pytorch.engine.config_builder:ConfigBuilder.build_cache_config",
        "pytorch.engine.executor.base:ExecutorBase.__init__",
        "pytorch.envs:get_all_envs",
        "pytorch.models.module_map:CUSTOM_MODULE_MAP",
        "pytorch.nn.linear.blocked_fp8:BlockedF8Linear.get_unquantized_weight",
        "pytorch.nn.linear.blocked_fp8:BlockedF8Linear.update_weights",
        "pytorch.nn.moe.blocked_fp8:FusedMoEBlockedF8.update_weights",
        "pytorch.nn.moe.v4_fp4:FusedMoEV4FP4.update_weights",
        "serve.core.async_engine:AsyncEngine._determine_gen_config",
        "serve.core.async_engine:AsyncEngine.async_get_logits",
        "serve.core.async_engine:AsyncEngine.async_get_ppl",
    )),
    "sglang": Engine("SGLang", ("1.0.1",), (
        "srt.layers.deep_gemm_wrapper.compile_utils:_maybe_compile_deep_gemm_one_type_all",
        "srt.layers.deep_gemm_wrapper.configurer:_DEEPGEMM_MIN_SM",
        "srt.layers.deep_gemm_wrapper.configurer:_compute_enable_deep_gemm",
        "srt.layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsConfig._get_moe_scheme_dict",
        "srt.layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsConfig.get_scheme_dict",
        "srt.layers.quantization.fp8_utils:_dispatch_auto_backend",
        "srt.layers.quantization.modelopt_quant:ModelOptNvFp4FusedMoEMethod.__init__",
        "srt.model_loader.loader:PreshardedModelLoader._load_from_presharded",
        "srt.model_loader.loader:RemoteModelLoader._load_model_from_remote_kv",
        "srt.model_loader.loader:ShardedStateLoader.load_model",
        "srt.model_loader.loader:ShardedStateLoader.reload_weights",
    )),
    "vllm": Engine("vLLM", ("0.36.0",), (
        "model_executor.kernels.linear:DeepGemmFp8BlockLinearKernel",
        "model_executor.kernels.linear:MarlinFp8LinearKernel",
        "model_executor.kernels.linear:_POSSIBLE_FP8_BLOCK_KERNELS",
        "model_executor.layers.fused_moe.oracle.fp8:_get_priority_backends",
        "model_executor.layers.fused_moe.oracle.mxfp4:_get_priority_backends",
        "model_executor.layers.fused_moe.oracle.mxfp4:_get_priority_backends_for_gpt_oss",
        "model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method",
        "model_executor.layers.linear:resolve_quant_method",
        "model_executor.layers.quantization.fp8:Fp8LinearMethod.create_weights",
        "model_executor.layers.quantization.utils.fp8_utils:per_token_group_quant_fp8",
        "models.deepseek_v4.attention:DeepseekV4Attention._alloc_attn_out",
        "models.deepseek_v4.attention:DeepseekV4Attention._get_indexer_cls",
        "models.deepseek_v4.attention:DeepseekV4Attention._run_parallel_input_projections",
        "models.deepseek_v4.attention:DeepseekV4Indexer._get_attn_cls",
        "models.deepseek_v4.nvidia.dspark:_insert_context_kv",
        "models.deepseek_v4.nvidia.model:_select_dsv4_attn_cls",
        "platforms.interface:Platform.get_accelerator_view_from_cpu_tensor",
        "utils.deep_gemm:_deep_gemm_nvcc_path",
        "utils.deep_gemm:_nvcc_version",
    )),
}  # fmt: skip
_VARIABLE = "BILLFISH_UNTESTED_ENGINE"


def _imports(package: str) -> Iterator[str]:
    for path in sorted(Path(__file__).with_name(package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == 0:
                root, _, module = (node.module or "").partition(".")
                if root == package:
                    yield from (f"{module}:{each.name}" for each in node.names)


def _source(stem: Path) -> Path | None:
    return next((each for each in (stem / "__init__.py", stem.with_suffix(".py")) if each.is_file()), None)


def _missing_names(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{ENGINES[package].name} is not installed", name=package)
    root = Path(spec.origin).parent

    @functools.cache
    def scope_of(source: Path) -> symtable.SymbolTable:
        return symtable.symtable(source.read_text("utf-8"), str(source), "exec")

    def exists(module: str, attribute: str) -> bool:
        stem, (*classes, name) = root.joinpath(*module.split(".")), attribute.split(".")
        if not classes and _source(stem / name) is not None:
            return True
        if (source := _source(stem)) is None:
            return False
        scopes = [scope_of(source)]
        for each in classes:
            scopes = [child for scope in scopes for child in scope.get_children() if child.get_name() == each]
        symbols = [scope.lookup(name) for scope in scopes if name in scope.get_identifiers()]
        return any(each.is_assigned() or each.is_imported() for each in symbols)

    names = sorted({*ENGINES[package].names, *_imports(package)})
    return [
        f"{package}.{each.replace(':', '.').lstrip('.')}" for each in names if not exists(*each.split(":"))
    ]


def _release(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return "of an unknown release"


@functools.cache
def require_fit(package: str) -> None:
    """Names alone do not show that a release fits: a change in what one means would give wrong answers."""
    engine, release = ENGINES[package], _release(package)
    facts = (
        f"{engine.name} {release} is installed, and Billfish was tested with {' and '.join(engine.tested)}"
    )
    advice = f"Install {package}=={engine.tested[-1]}"
    if missing := _missing_names(package):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UnsupportedError(f"{facts}. This one lacks {missing[0]}{more}. {advice}, or turn Billfish off")
    if any(release.split(".")[:2] == each.split(".")[:2] for each in engine.tested):
        return
    if os.environ.get(_VARIABLE) != "1":
        raise UnsupportedError(f"{facts}. {advice}, or set {_VARIABLE}=1 and check the model's answers")
    announce_once(facts)
