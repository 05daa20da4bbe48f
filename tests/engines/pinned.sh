#!/usr/bin/env bash
# Runs tests on the engines that scripts/install-engines has put in BUILD. Without them, skips.
# Usage: pinned.sh BUILD [--labels=gpu | --labels=-gpu] TEST..., where a test is named as in test_server.Kernels.
set -euo pipefail

build=$(realpath -- "$1")
cd "$(dirname "$0")"
root=$(realpath ../..)
export PYTHONPATH=$root/python:$root/tests/python:$PWD:$root

use() {
  if ! cmp -s "$1" "$build/$2/installed.txt"; then
    printf '%s\n' "engines: Skipped" "the engines are not installed; scripts/install-engines does that"
    exit 77
  fi
  PYTHONPATH+=:$build/$2
}

use requirements.txt engines
if [[ ${*:2} =~ test_(vllm|sglang|releases) ]]; then
  use requirements-plugins.txt plugin-engines
  # Their compiled kernels are for another torch.
  export VLLM_TARGET_DEVICE=cpu VLLM_CACHE_ROOT=$build/plugin-engines/cache
  [[ $2 == --labels=gpu ]] || export CUDA_VISIBLE_DEVICES=
fi
# shellcheck source=tests/engines/offline.sh
. ./offline.sh
BILLFISH_HOME=$build exec "$build/producers/bin/python" ../python/runner.py "${@:2}"
