"""Compares a part of the public surface with its record. Additions pass, and anything else fails.

Usage: check.py BUILD c|command_line|python [--record]

With --record, a surface that passes becomes the record.
"""

import importlib
import sys
from pathlib import Path

Facts = dict[str, str]


def read(text: str) -> Facts:
    return {name: value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())}


def breaks(part, recorded: Facts, found: Facts) -> list[str]:
    """A part's `may_change` and `may_add` say which differences an existing program cannot notice."""
    problems = []
    for name, old in recorded.items():
        new = found.get(name)
        if new != old and not part.may_change(name, old, new, recorded):
            problems.append(f"{name} is gone" if new is None else f"{name} was '{old}', and is now '{new}'")
    for name, new in found.items():
        if name not in recorded and not part.may_add(name, new, recorded):
            problems.append(f"{name} is new, and as '{new}' it would break existing callers")
    return problems


def main() -> int:
    build, part = Path(sys.argv[1]).resolve(), importlib.import_module(f"of_{sys.argv[2]}")
    record = Path(__file__).with_name(f"{sys.argv[2]}.txt")
    recorded, found = read(record.read_text()), part.facts(build)
    if problems := breaks(part, recorded, found):
        print(*problems, sep="\n")
        return 1
    if sys.argv[3:] == ["--record"]:
        record.write_text("".join(f"{name}: {value}".rstrip() + "\n" for name, value in found.items()))
    elif added := [name for name in found if name not in recorded]:
        print("Not yet recorded:", *added, sep="\n  ")
    return 0


if __name__ == "__main__":
    sys.exit(main())
