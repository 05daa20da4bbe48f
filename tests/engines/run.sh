#!/usr/bin/env bash
# Tests an adapter on the engine's real classes, with the `python3` in which that engine is installed.
# Usage: run.sh BUILD lmdeploy|vllm|sglang [CLASS[.TEST]...]
set -euo pipefail

build=$(realpath -- "$1")
tests=("${@:3}")
cd "$(dirname "$0")"
export BILLFISH_HOME=$build PYTHONPATH=$PWD/../../python:$PWD/../python:$PWD/../..${PYTHONPATH:+:$PYTHONPATH}
export HF_HUB_OFFLINE=1 TQDM_DISABLE=1 GLOO_SOCKET_IFNAME=lo
exec python3 "test_$2.py" --verbose "${tests[@]}"
