"""What LMDeploy runs as a custom module map. No model is replaced, only the kernels of its layers."""

from billfish.engines.lmdeploy import enable

MODULE_MAP: dict[str, str] = {}

enable()
