"""What LMDeploy runs as a custom module map. `enable` does all the work."""

from billfish.engines.lmdeploy import enable

MODULE_MAP: dict[str, str] = {}

enable()
