"""Makes a later GPU look like an A100 to every Python process that has this folder on its PYTHONPATH.

Billfish takes its SM80 kernels, torch reports capability 8.0, Triton refuses what SM80 lacks, and FlashMLA
and its like are not installed. cuBLAS still runs the real GPU's kernels, so timings do not transfer.
"""

import os
import site
from importlib.machinery import PathFinder
from pathlib import Path

ABSENT = {"deep_gemm", "fast_hadamard_transform", "flash_mla", "tile_kernels", "tilelang"}
# Names a file that gets a line for each Triton kernel that a process compiles.
TRITON_LOG = "BILLFISH_TEST_TRITON_LOG"

_real_properties = None


class _Properties:
    major, minor = 8, 0

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return getattr(self._real, name)


def _in_torch(torch):
    global _real_properties
    _real_properties = torch.cuda.get_device_properties
    # get_device_capability reads these.
    torch.cuda.get_device_properties = lambda device=None: _Properties(_real_properties(device))


def _log_kernel(*, fn, **_):
    with open(os.environ[TRITON_LOG], "a") as log:
        print(fn.name.rpartition(".")[2], file=log)


def _in_triton(triton):
    """Triton lowers as for TRITON_OVERRIDE_ARCH, but must assemble for the GPU that loads the result."""

    def real_target(driver):
        real = _real_properties(driver.get_current_device())
        return triton.backends.compiler.GPUTarget("cuda", 10 * real.major + real.minor, real.warp_size)

    triton.backends.backends["nvidia"].driver.get_current_target = real_target
    if TRITON_LOG in os.environ:
        triton.knobs.runtime.jit_post_compile_hook = _log_kernel


_AFTER_IMPORT = {"torch": _in_torch, "triton": _in_triton}
_find_spec = PathFinder.find_spec


def _find_spec_as_sm80(name, path=None, target=None):
    spec = None if name in ABSENT else _find_spec(name, path, target)
    if spec is not None and name in _AFTER_IMPORT:
        run = spec.loader.exec_module

        def run_and_change(module):
            run(module)
            _AFTER_IMPORT[name](module)

        spec.loader.exec_module = run_and_change
    return spec


PathFinder.find_spec = staticmethod(_find_spec_as_sm80)
# Inductor takes its target from torch, and would build kernels that the real GPU cannot load.
os.environ.update(BILLFISH_BACKEND="sm80", TRITON_OVERRIDE_ARCH="sm80", TORCHDYNAMO_DISABLE="1")
# Python runs a .pth file only in a site directory, where pip would have put ours.
site.addsitedir(str(Path(__file__).resolve().parents[3] / "python"))
