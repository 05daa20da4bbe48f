#!/usr/bin/env bash
# Runs tests on the LMDeploy that scripts/install-engines has put in BUILD/engines. Without it, skips.
# Usage: pinned.sh BUILD [--labels=gpu | --labels=-gpu] TEST..., where a test is named as in test_server.Kernels.
set -euo pipefail

build=$(realpath -- "$1")
cd "$(dirname "$0")"
root=$(realpath ../..)
if ! cmp -s requirements.txt "$build/engines/installed.txt"; then
  printf '%s\n' "engines: Skipped" "the engines are not installed; scripts/install-engines does that"
  exit 77
fi
export BILLFISH_HOME=$build PYTHONPATH=$root/python:$root/tests/python:$PWD:$root:$build/engines
export HF_HUB_OFFLINE=1 TQDM_DISABLE=1 GLOO_SOCKET_IFNAME=lo
exec "$build/producers/bin/python" ../python/runner.py "${@:2}"
