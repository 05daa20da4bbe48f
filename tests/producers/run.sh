#!/usr/bin/env bash
# Usage: run.sh BUILD [TEST...], where a test is named as in test_producers.ModelOpt.
set -euo pipefail

build=$(realpath -- "$1")
cd "$(dirname "$0")"
exec ./python.sh "$build" -m unittest --buffer "${@:2}"
