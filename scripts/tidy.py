"""Runs clang-tidy over sources, many at a time.

Usage: tidy.py BUILD FILE...

clang-tidy spends much of its time on library headers, so sources that share their flags are included into one
translation unit. It cannot parse CUDA 13, so kernels are read as the host model compiles them: as C++.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TAKES_VALUE = ("-isystem", "-iquote", "-include")
CHANGES_PARSING = ("-I", "-D", "-U", "-std=", "-m", "-fopenmp")

Flags = tuple[str, ...]


@dataclass
class Batch:
    flags: Flags
    sources: list[Path]


def parsing_flags(command: str) -> Flags:
    """Leaves out warnings and code generation, which are the compiler's business and would split batches."""
    flags: list[str] = []
    words = iter(shlex.split(command))
    for word in words:
        if word in TAKES_VALUE:
            flags += [word, next(words)]
        elif word.startswith(CHANGES_PARSING):
            flags.append(word)
    return tuple(flags)


def sources_of(unit: Path) -> list[Path]:
    """Looks through CMake's unity builds."""
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'#include "(.*)"', unit.read_text())]


def read_build(build: Path) -> tuple[dict[Path, Flags], bool]:
    """Returns the flags of each source that the host compiler builds, and whether the build has CUDA."""
    flags: dict[Path, Flags] = {}
    has_cuda = False
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if " -x cu " in entry["command"]:
            has_cuda = True
        else:
            for source in sources_of(Path(entry["file"])):
                flags.setdefault(source.resolve(), parsing_flags(entry["command"]))
    return flags, has_cuda


def plan(build: Path, files: list[Path]) -> list[Batch]:
    built, has_cuda = read_build(build)
    groups: dict[tuple[Flags, Path], list[Path]] = defaultdict(list)
    for file in files:
        if file in built:
            groups[built[file], file.relative_to(ROOT).parents[-2]].append(file)
        elif file.suffix == ".c":
            groups[("-std=c99", f"-I{ROOT}/include"), file].append(file)
        elif file.suffix == ".cpp" and has_cuda:
            # A stand-in for a build without CUDA, or part of another project.
            groups[("-std=c++20", f"-I{ROOT}/include", f"-I{ROOT}/src"), file.parent].append(file)
        elif file.suffix == ".cpp":
            print(f"Not linted, because this build does not compile it: {file.relative_to(ROOT)}")
    batches = [Batch(flags, sources) for (flags, _), sources in groups.items()]
    return sorted(batches, key=lambda batch: -len(batch.sources))


def tidy(batch: Batch, *options: str) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".c" if batch.sources[0].suffix == ".c" else ".cpp") as unit:
        unit.writelines(f'#include "{source}"  // NOLINT\n' for source in batch.sources)
        unit.flush()
        command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT}/.clang-tidy", *options, unit.name]
        return subprocess.run([*command, "--", *batch.flags], capture_output=True, text=True, check=False)


def without_clashes(batch: Batch) -> list[Batch]:
    """Splits a batch whose sources use the same private names. Parsing costs an eighth of linting."""
    if len(batch.sources) == 1:
        return [batch]
    parsed = tidy(batch, "--checks=-*,misc-misplaced-const")  # clang-tidy insists on one check
    if parsed.returncode == 0:
        return [batch]
    blamed = set(re.findall(r"^(.*):\d+:\d+: error:", parsed.stdout, re.MULTILINE))
    apart = [source for source in batch.sources if str(source) in blamed]
    if len(apart) in (0, len(batch.sources)):
        apart = batch.sources[::2]
    rest = [source for source in batch.sources if source not in apart]
    return without_clashes(Batch(batch.flags, rest)) + without_clashes(Batch(batch.flags, apart))


def lint(batch: Batch) -> bool:
    started = time.monotonic()
    result = tidy(batch)
    first, more = batch.sources[0].relative_to(ROOT), len(batch.sources) - 1
    print(f"{time.monotonic() - started:4.0f} s  {first}" + (f" and {more} more" if more else ""), flush=True)
    if result.returncode:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    batches = plan(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        parts = [part for split in pool.map(without_clashes, batches) for part in split]
        return 0 if all(list(pool.map(lint, parts))) else 1


if __name__ == "__main__":
    sys.exit(main())
