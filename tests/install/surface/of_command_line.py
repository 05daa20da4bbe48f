"""The program's commands, their arguments and flags, and the flags' choices, as --help shows them."""

import re
import subprocess


def arguments(command, text):
    found = {}
    for name, kind, notes in re.findall(
        r"^  (?:-\w, ?)?(--[\w-]+|[A-Z]+)( (?!REQ|Excl|Needs)\S+)?(.*)", text, re.M
    ):
        need = "required" if "REQUIRED" in notes else "optional"
        found[f"{command} {name}"] = f"{need}, with a value" if kind else need
        choices = re.findall(r"(?:^ |\|)([a-z]\w*)", kind) if "|" in kind else []
        found |= {f"{command} {name} {choice}": "" for choice in choices}
    return found


def facts(build):
    def help_of(*command):
        text = subprocess.check_output([build / "bin/billfish", *command, "--help"], text=True)
        # A long flag may be followed by its description after a single space.
        return re.sub(r"^(  --[\w-]+) (?=[A-Z][a-z]+ )", r"\1  ", text, flags=re.M)

    top = help_of()
    found = arguments("billfish", top)
    for command in re.findall(r"^  ([a-z]+) ", top, re.M):
        found[f"billfish {command}"] = ""
        found |= arguments(f"billfish {command}", help_of(command))
    return found


def may_change(name, old, new, recorded):
    return new == old.replace("required", "optional")


def may_add(name, new, recorded):
    return not new.startswith("required") or name.rpartition(" ")[0] not in recorded
