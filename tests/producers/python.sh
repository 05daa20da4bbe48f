#!/usr/bin/env bash
# Runs the Python that has torch and the producers, on a build's library and program. Without it, skips.
# Usage: python.sh BUILD [ARGUMENT...]
set -euo pipefail

build=$(realpath -- "$1")
root=$(realpath -- "$(dirname "$0")/../..")
if ! cmp -s "$root/tests/producers/requirements.txt" "$build/producers/installed.txt"; then
  printf '%s\n' "producers: Skipped" "the producers are not installed; scripts/install-producers does that"
  exit 77
fi
export BILLFISH_HOME=$build BILLFISH_PROGRAM=$build/bin/billfish PYTHONPATH=$root/python:$root/tests/python:$root
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1} TQDM_DISABLE=1
# On a GPU, transformers would download kernels for its own modules.
export USE_HUB_KERNELS=0
exec "$build/producers/bin/python" "${@:2}"
