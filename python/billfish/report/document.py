"""The report as Markdown that is safe to publish."""

import contextlib
import getpass
import json
import re
import socket
from collections.abc import Iterable
from pathlib import Path

from .finding import Finding

_LONGEST_LINE, _MOST_LINES = 400, 200
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# A URL, a path from the root or from home, or an IPv4 address.
_PLACE = re.compile(
    r"\b\w{1,16}://[^\s'\"]+|(?<![\w<])(~\w*|\.\.?)?/\S[^\s'\"]*|(?<![\w.])(\d{1,3}\.){3}\d{1,3}\b"
)


def _own_names() -> list[str]:
    names = [socket.gethostname()]
    with contextlib.suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        names += [getpass.getuser(), str(Path.home())]
    return names


def printable(text: str) -> str:
    """Without the characters that would steer a terminal or turn the text round."""
    lines = _COLOUR.sub("", text).expandtabs().splitlines()
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


class Censor:
    """Takes keys, paths, addresses and the names of the user and the machine out of others' text."""

    def __init__(self, key: str | None, names: Iterable[str]) -> None:
        def spellings(text: str) -> set[str]:
            return {text, json.dumps(text)[1:-1], json.dumps(text)[1:-1].replace("/", "\\/")}

        def any_of(texts: Iterable[str]) -> str:
            return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))

        # A name counts only as a whole word, since it may be as short as "li". A key counts anywhere.
        words = [each for name in (*names, *_own_names()) if name.strip("/.") for each in spellings(name)]
        anywhere = f"{any_of(spellings(key))}|" if key else ""
        self._private = re.compile(rf"{anywhere}(?<![^\W_])({any_of(words)})(?![^\W_])(/[^\s'\"]*)?")

    def __call__(self, text: str) -> str:
        lines = _PLACE.sub("[private]", self._private.sub("[private]", printable(text))).splitlines()
        # Only now, since half of a key would not be recognised.
        kept = [line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..." for line in lines]
        return "\n".join(kept if len(kept) <= _MOST_LINES else [*kept[:_MOST_LINES], "..."])


def _quoted(text: str) -> str:
    """Nothing in an indented block can end it, as backticks would end a fenced one."""
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())


def render(model: str | None, findings: dict[str, Finding], methods: Iterable[str], censor: Censor) -> str:
    blocks = ["# Billfish report"]
    if model is not None:
        # An engine names a local model by its path.
        blocks += ["The server's model:", _quoted(censor(Path(model).name))]
    rows = [f"| {title} | {finding.summary} |" for title, finding in findings.items()]
    blocks += ["\n".join(["| Part | Result |", "|---|---|", *rows]), *methods]
    for title, finding in findings.items():
        if finding.quotation:
            blocks += [f"## {title}", _quoted(censor(finding.quotation))]
    return "\n\n".join(blocks) + "\n"
