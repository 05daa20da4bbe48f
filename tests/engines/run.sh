#!/usr/bin/env bash
# Tests an adapter on the engine's real classes, with the `python3` in which that engine is installed.
# Usage: run.sh BUILD lmdeploy|vllm|vllm_v4|sglang|sglang_engine [CLASS[.TEST]...]
set -euo pipefail

build=$(realpath -- "$1")
tests=("${@:3}")
cd "$(dirname "$0")"
export BILLFISH_HOME=$build PYTHONPATH=$PWD/../../python:$PWD/../python:$PWD/../..${PYTHONPATH:+:$PYTHONPATH}
# shellcheck source=tests/engines/offline.sh
. ./offline.sh
exec python3 "test_$2.py" --verbose "${tests[@]}"
