"""The configurations of Humming that are tried.

Humming has heuristics but no tuner. So its heuristics are also asked about other loads and for its other
Hopper card, and the answers for the two GEMMs are mixed.
"""

import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from humming.config import GemmType, LayerConfig
from humming.kernel.humming import HummingKernel
from humming.tune import get_heuristics_config
from humming.tune.sm90_h20 import Sm90H20Heuristics

# Skewed routing favours the taller tiles of a heavier load.
LOADS = (0.5, 1.5, 2, 4)
# Mean rows for an expert. Below this, overlapping launches is tried; from it on, a sorted copy of the input.
BUSY = 16

Config = dict[str, Any]


@dataclass(frozen=True)
class Gemm:
    """The arguments that select a kernel, in the JSON by which Humming caches it."""

    layer: str
    compute: str
    tuning: str
    tile: int  # rows


@dataclass(frozen=True)
class Plan:
    indexed: bool  # the GEMMs gather their rows; otherwise they take a sorted copy
    m_major_scales: bool
    pdl: bool
    gate_up: Gemm
    down: Gemm


def _candidates(layer: LayerConfig, compute: Config, rows: int, tune: bool) -> dict[str, Config]:
    found = {"default": get_heuristics_config(layer, rows, **compute)}
    if not tune:
        return found
    for load in LOADS:
        found[f"{load}x load"] = get_heuristics_config(layer, round(rows * load), **compute)
    if layer.sm_version == 90:
        gemm_type = GemmType(compute["gemm_type"])
        found["H20"] = Sm90H20Heuristics.get_config(layer, rows, **compute | {"gemm_type": gemm_type})
        if gemm_type == GemmType.INDEXED:  # which cannot gather through TMA
            found["H20"] |= dict.fromkeys(("use_tma_a", "use_tma_c", "use_tma_as", "use_tma_as2"), False)
    return found


def _layout_plans(
    layers: tuple[LayerConfig, LayerConfig], rows: int, indexed: bool, pdl: bool, tune: bool
) -> dict[str, Plan]:
    layout = "indexed" if indexed else "grouped_contiguous"
    m_major_scales = not indexed and layers[0].input_scale_group_size > 0
    compute = {"gemm_type": layout, "use_m_major_input_scale": m_major_scales}
    first, second = (_candidates(layer, compute, rows, tune) for layer in layers)
    if tune:
        first["down's"], second["gate/up's"] = second["default"], first["default"]

    def gemm(layer: LayerConfig, config: Config) -> Gemm:
        tuning = json.dumps(config | {"use_pdl": pdl}, sort_keys=True)
        return Gemm(layer.to_str(), json.dumps(compute), tuning, config["block_shape"][0])

    names: dict[Plan, str] = {}
    for one, other in itertools.product(first, second):
        plan = Plan(indexed, m_major_scales, pdl, gemm(layers[0], first[one]), gemm(layers[1], second[other]))
        if one == other or plan.gate_up.tile == plan.down.tile:
            names.setdefault(plan, f"{layout}{', PDL' * pdl}: {one} + {other}")
    return {name: plan for plan, name in names.items()}


def _compile(gemm: Gemm) -> Exception | None:
    try:
        HummingKernel.prepare_kernels(gemm.layer, gemm.compute, gemm.tuning)
    except Exception as failure:
        return failure
    return None


def compiled_plans(
    layers: tuple[LayerConfig, LayerConfig], row_counts: list[int], tune: bool
) -> dict[int, dict[str, Plan]]:
    """For each number of routed rows, the plans that Humming accepts, with its default first."""
    plans = {}
    for rows in row_counts:
        plans[rows] = _layout_plans(layers, rows, indexed=True, pdl=False, tune=tune)
        if tune and rows >= BUSY * layers[0].num_experts:
            plans[rows] |= _layout_plans(layers, rows, indexed=False, pdl=False, tune=True)
        elif tune and layers[0].sm_version >= 90:
            plans[rows] |= _layout_plans(layers, rows, indexed=True, pdl=True, tune=True)

    gemms = {
        gemm for named in plans.values() for plan in named.values() for gemm in (plan.gate_up, plan.down)
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:  # Humming compiles in subprocesses
        failures = dict(zip(gemms, threads.map(_compile, gemms), strict=True))
    refused = [failure for failure in failures.values() if failure]
    if len(refused) == len(gemms):
        raise refused[0]
    if refused:
        print(
            f"Humming refused {len(refused)} of {len(gemms)} kernels, such as: {refused[0]!r}",
            file=sys.stderr,
        )
    return {
        rows: {
            name: plan for name, plan in named.items() if not (failures[plan.gate_up] or failures[plan.down])
        }
        for rows, named in plans.items()
    }
