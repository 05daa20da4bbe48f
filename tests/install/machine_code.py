"""Checks the GPU code inside the library.

Usage: machine_code.py LIBRARY TOOLS ARCHITECTURE...

TOOLS is what scripts/install-cuobjdump fills. Without a cuobjdump there or in PATH, this is skipped.
"""

import gzip
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

SKIPPED = 77
MAX_COMPRESSED_BYTES = 40_000_000
# Its kernels are those that every GPU falls back on, preparation included. Later ones may lack a target.
BASELINE = 80
# Cards that have no target of their own, and the target whose code they run.
SERVED_BY = {103: 100}

Kernels = dict[str, set[str]]  # by target, such as "90a"


def kernels_by_target(symbols: str) -> Kernels:
    kernels: Kernels = defaultdict(set)
    target = ""
    for line in symbols.splitlines():
        if found := re.fullmatch(r"arch = sm_(\w+)", line):
            target = found[1]
        elif re.search(r"\b(STO_)?ENTRY\b", line):
            kernels[target].add(line.split()[-1])
    return kernels


def gaps(kernels: Kernels, architectures: list[int]) -> list[str]:
    runnable = {
        architecture: {f"{architecture}{each}" for each in ("", "f", "a")} for architecture in architectures
    }
    # Code for an "a" target runs on that one architecture.
    runnable |= {
        card: {f"{by}", f"{by}f"} for card, by in SERVED_BY.items() if by in runnable and card not in runnable
    }
    problems = []
    for architecture, targets in sorted(runnable.items()):
        present = {name for target in targets for name in kernels.get(target, ())}
        if not present:
            problems.append(f"SM{architecture} has no machine code")
        elif missing := kernels.get(str(BASELINE), set()) - present:
            problems.append(
                f"SM{architecture} lacks {len(missing)} of SM{BASELINE}'s kernels, such as {min(missing)}"
            )
    return problems


def misencoded_copies(cuobjdump: Path, library: Path) -> int:
    """ptxas can give a cp.async with a cache policy half a descriptor, which is an illegal instruction."""
    path = {"PATH": os.pathsep.join([str(cuobjdump.parent), os.environ["PATH"]])}  # for nvdisasm
    command = [cuobjdump, "--dump-sass", library]
    listing = subprocess.run(command, capture_output=True, check=True, env=os.environ | path).stdout
    descriptors = re.findall(rb"LDGSTS.*desc\[UR(\d+)\]", listing)
    if not descriptors:
        sys.exit("the disassembly shows no cp.async")
    return sum(int(register) % 2 for register in descriptors)


def main() -> int:
    library, tools = Path(sys.argv[1]), Path(sys.argv[2])
    architectures = [int(name.rstrip("af")) for name in sys.argv[3:]]
    cuobjdump = next(tools.glob("lib/*/site-packages/nvidia/*/bin/cuobjdump"), None) or shutil.which(
        "cuobjdump"
    )
    if cuobjdump is None:
        # In GoogleTest's form, for scripts/run-tests.
        print(f"{__file__}: Skipped\ncuobjdump is missing; scripts/install-cuobjdump installs it")
        return SKIPPED

    def dump(option: str) -> str:
        return subprocess.run([cuobjdump, option, library], capture_output=True, text=True, check=True).stdout

    kernels = kernels_by_target(dump("--dump-elf-symbols"))
    compressed = len(gzip.compress(library.read_bytes()))
    for target, names in kernels.items():
        print(f"sm_{target}: {len(names)} kernels")
    print(f"{compressed / 1e6:.1f} MB compressed")

    problems = gaps(kernels, architectures)
    if "PTX file" in dump("--list-ptx"):
        problems.append("it holds PTX, which a driver would compile at run time")
    if count := misencoded_copies(Path(cuobjdump), library):
        problems.append(f"{count} of its cp.async instructions have an odd descriptor register")
    if compressed >= MAX_COMPRESSED_BYTES:
        problems.append(f"it must stay under {MAX_COMPRESSED_BYTES / 1e6:.0f} MB compressed")
    for problem in problems:
        print(f"{library.name}: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
