"""Runs clang-tidy over sources, many at a time.

Usage: tidy.py BUILD FILE...

Sources are read together as the unity build compiles them, since headers take much of the time. clang-tidy
cannot parse CUDA 13, so kernels are read as the host model compiles them: as C++.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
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
    """Leaves out warnings and code generation, which are the compiler's business."""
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


def plan(build: Path, files: list[Path]) -> list[Batch]:
    """Puts each source in the first unit that compiles it."""
    entries = json.loads((build / "compile_commands.json").read_text())
    on_host = [entry for entry in entries if " -x cu " not in entry["command"]]
    left = set(files)
    batches = []
    for entry in on_host:
        sources = [source for source in map(Path.resolve, sources_of(Path(entry["file"]))) if source in left]
        left.difference_update(sources)
        if sources:
            batches.append(Batch(parsing_flags(entry["command"]), sources))
    for file in sorted(left):
        if file.suffix == ".c":
            batches.append(Batch(("-std=c99", f"-I{ROOT}/include"), [file]))
        elif file.suffix == ".cpp" and len(on_host) < len(entries):
            # A stand-in for a build without CUDA, or part of another project.
            batches.append(Batch(("-std=c++20", f"-I{ROOT}/include", f"-I{ROOT}/src"), [file]))
        elif file.suffix == ".cpp":
            print(f"Not linted, because this build does not compile it: {file.relative_to(ROOT)}")
    return sorted(batches, key=lambda batch: -len(batch.sources))


def tidy(batch: Batch) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".c" if batch.sources[0].suffix == ".c" else ".cpp") as unit:
        unit.writelines(f'#include "{source}"  // NOLINT\n' for source in batch.sources)
        unit.flush()
        command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT}/.clang-tidy", unit.name]
        return subprocess.run([*command, "--", *batch.flags], capture_output=True, text=True, check=False)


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
        return 0 if all(list(pool.map(lint, batches))) else 1


if __name__ == "__main__":
    sys.exit(main())
