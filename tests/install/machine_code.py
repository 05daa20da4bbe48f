"""Checks the GPU code inside the library.

Usage: machine_code.py LIBRARY TOOLS ARCHITECTURE...
       machine_code.py LIBRARY TOOLS --as-sm80, for a build with BILLFISH_AS_SM80

TOOLS is what scripts/install-cuobjdump fills. Without a cuobjdump there or in PATH, this is skipped.
"""

import gzip
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

SKIPPED = 77
MAX_COMPRESSED_BYTES = 40_000_000
# Its kernels are those that every GPU falls back on, preparation included. Later ones may lack a target.
BASELINE = 80
# Cards that also run another target's code, and so need their own only where it differs.
SERVED_BY = {89: 86, 103: 100, 121: 120}
EXECUTABLE = 4  # among an ELF section's flags
LDGSTS = 0xAE  # the first byte of every form of that instruction
# What PTX for SM80 cannot ask for, as nvdisasm spells it. Hopper's own code must show the first four.
LATER_FEATURES = {
    "wgmma": r"[HQI]GMMA",
    "TMA or a bulk copy": r"UTMA|UBLK",
    "dependent launch": r"ACQBULK|PREEXIT",
    "an FP8 conversion": r"E4M3|E5M2",
    "a cluster": r"UCGABAR|MAPA",
    "a transaction barrier": r"SYNCS",
    "stmatrix": r"STSM",
    "setmaxnreg": r"USETMAXREG",
}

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
        card: runnable.get(card, set()) | {f"{by}", f"{by}f"}
        for card, by in SERVED_BY.items()
        if by in runnable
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


def instructions(cubin: bytes) -> Iterator[bytes]:
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_bytes, entries = struct.unpack_from("<HH", cubin, 0x3A)
    for entry in range(table, table + entries * entry_bytes, entry_bytes):
        flags, _, start, size = struct.unpack_from("<QQQQ", cubin, entry + 8)
        if flags & EXECUTABLE:
            yield from (cubin[at : at + 16] for at in range(start, start + size, 16))


def listings_by_target(cuobjdump: Path, library: Path) -> dict[str, str]:
    """Each distinct cp.async, and one of each form of the other instructions. All would take a minute."""
    nvdisasm = shutil.which("nvdisasm", path=cuobjdump.parent) or "nvdisasm"
    samples: dict[str, dict[bytes, bytes]] = defaultdict(dict)
    listings = {}
    with tempfile.TemporaryDirectory() as folder:
        command = [cuobjdump.absolute(), "--extract-elf", "all", library.absolute()]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        for cubin in Path(folder).iterdir():
            target = cubin.stem.rpartition("sm_")[2]
            for each in instructions(cubin.read_bytes()):
                if each[0] == LDGSTS:
                    samples[target][each] = each
                elif target.startswith("90"):
                    samples[target][each[:2] + each[9:12]] = each  # the opcode, and the modifiers
        for target, found in samples.items():
            raw = Path(folder, target)
            raw.write_bytes(b"".join(sorted(found.values())))
            command = [nvdisasm, "--binary", f"SM{target}", "--no-dataflow", raw]
            listings[target] = subprocess.check_output(command, text=True)
    return listings


def later_features(listing: str) -> list[str]:
    return [name for name, pattern in LATER_FEATURES.items() if re.search(pattern, listing)]


def unseen_features(listings: dict[str, str]) -> list[str]:
    """So that a change in nvdisasm's spelling cannot make the check of --as-sm80 pass."""
    seen = later_features(listings["90a"] + listings["90"])
    return [f"SM90's code does not show {name}" for name in list(LATER_FEATURES)[:4] if name not in seen]


def misencoded_copies(listings: dict[str, str]) -> list[str]:
    """ptxas can give a cp.async with a cache policy half a descriptor, which is an illegal instruction."""
    problems = [f"sm_{target} shows no cp.async" for target, text in listings.items() if "LDGSTS" not in text]
    if not any("desc[UR" in text for text in listings.values()):
        problems.append("no cp.async shows a descriptor")
    for target, text in listings.items():
        if odd := re.search(r"LDGSTS.*desc\[UR\d*[13579]\].*;", text):
            problems.append(f"a cp.async for sm_{target} has an odd descriptor register: {odd[0]}")
    return problems


def main() -> int:
    library, tools = Path(sys.argv[1]), Path(sys.argv[2])
    as_sm80 = sys.argv[3:] == ["--as-sm80"]
    architectures = [90] if as_sm80 else [int(name.rstrip("af")) for name in sys.argv[3:]]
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
    compressed = len(gzip.compress(library.read_bytes(), compresslevel=6))
    for target, names in kernels.items():
        print(f"sm_{target}: {len(names)} kernels")
    print(f"{compressed / 1e6:.1f} MB compressed")

    problems = gaps(kernels, architectures)
    if "PTX file" in dump("--list-ptx"):
        problems.append("it holds PTX, which a driver would compile at run time")
    # cuobjdump names a family target's files without the "f".
    listings = {target.removesuffix("f"): "" for target in kernels}
    listings |= listings_by_target(Path(cuobjdump), library)
    problems += misencoded_copies(listings)
    if as_sm80:
        problems += [f"it has code for sm_{target}" for target in kernels if target != "90"]
        problems += [
            f"it uses {name}, which SM80 lacks" for name in later_features("".join(listings.values()))
        ]
    elif 90 in architectures:
        problems += unseen_features(listings)
    if compressed >= MAX_COMPRESSED_BYTES:
        problems.append(f"it must stay under {MAX_COMPRESSED_BYTES / 1e6:.0f} MB compressed")
    for problem in problems:
        print(f"{library.name}: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
