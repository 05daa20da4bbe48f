"""Runs vLLM's quantised experts and linear layers. `plugins.for_vllm` is the way in."""
