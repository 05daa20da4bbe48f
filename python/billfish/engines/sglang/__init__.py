"""Runs SGLang's quantised experts and linear layers. `plugins.for_sglang` is the way in."""
