#!/usr/bin/env bash
# Usage: run.sh BUILD [TEST...], where a test is named as in test_modules.OnCpu.
set -euo pipefail

build=$(realpath -- "$1")
cd "$(dirname "$0")"
if ! cmp -s ../producers/requirements.txt "$build/producers/installed.txt"; then
  printf '%s\n' "python: Skipped" "torch and transformers are not installed; scripts/install-producers does that"
  exit 77
fi
export BILLFISH_HOME=$build PYTHONPATH=$PWD/../../python HF_HUB_OFFLINE=1 TQDM_DISABLE=1
exec "$build/producers/bin/python" -m unittest --buffer "${@:2}"
