"""The software and the GPUs of the machine on which the report is made."""

import ctypes
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from .. import _native
from .finding import Finding

_PACKAGES = (
    *("torch", "triton", "transformers", "lmdeploy", "vllm", "sglang", "lm-eval"),
    *("ray", "nvidia-nccl-cu12", "nvidia-nccl-cu13"),  # what joins the ranks
)
METHOD = "The versions and devices are those of the machine and the Python that made this report."


def _run(command: list[str | Path], timeout: float) -> tuple[bool, str]:
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    return done.returncode == 0, done.stdout


def versions() -> Finding:
    found = [f"Billfish {_native.version()}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        found += [f"{name} {each.version}" for each in metadata.distributions(name=name)][:1]
    return Finding(", ".join(found))


def driver(timeout: float) -> Finding:
    if shutil.which("nvidia-smi") is None:
        return Finding("nvidia-smi is not installed")
    # No serial number, UUID or list of processes.
    fields = "index,name,driver_version,memory.total,memory.used,power.limit,pcie.link.gen.max"
    passed, output = _run(["nvidia-smi", f"--query-gpu={fields}", "--format=csv"], timeout)
    return Finding("As nvidia-smi gives them, below" if passed else "Failed", output, failed=not passed)


def devices() -> list[str]:
    """Each GPU that CUDA may use, or else "auto", for which `doctor` says why there is none."""
    count = ctypes.c_int(0)
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ["auto"]
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    return [f"cuda:{index}" for index in range(count.value)] or ["auto"]


def doctor(device: str, timeout: float) -> Finding:
    passed, output = _run(
        [_native.HOME / "bin" / "billfish", "doctor", "--full", "--device", device], timeout
    )
    return Finding("Passed" if passed else "Failed", output, failed=not passed)
