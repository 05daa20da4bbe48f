"""The command line, which runs the parts in turn."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import gsm8k, machine, needles, speed
from .client import Client, DoesNotFit, ServerError
from .document import Censor, printable, render
from .finding import Finding

Part = Callable[[], Finding]
# In this order: a server that dies of the longest prompt has been timed and scored by then.
_METHODS = {
    "speed": speed.METHOD,
    "gsm8k": gsm8k.METHOD,
    "needles": needles.METHOD,
    "machine": machine.METHOD,
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not '{text}'")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m billfish.report",
        description="Scores and times an OpenAI-compatible server, and writes a report for an issue. "
        "Run it on the server's machine, in the server's Python. A key is read from BILLFISH_API_KEY.",
    )
    add = parser.add_argument
    add("url", help="such as http://127.0.0.1:23333")
    add("--model", metavar="NAME", help="needed if the server has several")
    add(
        "--output", type=Path, metavar="FILE", default=Path(time.strftime("billfish-report-%Y%m%d-%H%M%S.md"))
    )
    add("--only", nargs="+", choices=_METHODS, default=list(_METHODS), help="the parts to run")
    add("--gsm8k-limit", type=_positive, metavar="N", help="score only the first N problems")
    add(
        "--gsm8k-data", type=Path, metavar="FOLDER", help="has train.jsonl and test.jsonl; saves the download"
    )
    add("--timeout", type=_positive, default=900, metavar="SECONDS", help="for a silent server or program")
    return parser


def _parts(group: str, client: Client, options: argparse.Namespace) -> dict[str, Part]:
    if group == "speed":
        streams: dict[str, Part] = {
            f"{count} stream{'s' * (count > 1)}": partial(speed.time_streams, client, count)
            for count in speed.STREAMS
        }
        return streams | {f"Prefill of {speed.PREFILL // 1024}K": partial(speed.time_prefill, client)}
    if group == "gsm8k":
        return {"GSM8K": partial(gsm8k.score, client, options.gsm8k_data, options.gsm8k_limit)}
    if group == "needles":
        return {
            f"Needles at {each // 1024}K": partial(needles.find, client, each) for each in needles.LENGTHS
        }
    software: dict[str, Part] = {"Versions": machine.versions}
    software["GPUs and driver"] = partial(machine.driver, options.timeout)
    return software | {
        f"doctor --full --device {each}": partial(machine.doctor, each, options.timeout)
        for each in machine.devices()
    }


def _outcome(part: Part) -> Finding:
    try:
        return part()
    except DoesNotFit as error:
        return Finding("Does not fit the server's context", str(error))
    except Exception as error:  # lm-eval and its downloads fail in many ways, and the other parts still count
        return Finding("Failed", f"{type(error).__name__}: {error}", failed=True)


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options, key = parser.parse_args(arguments), os.environ.get("BILLFISH_API_KEY")
    groups = [group for group in _METHODS if group in options.only]
    for name in gsm8k.DATA_FILES.values() if options.gsm8k_data else ():
        if not (options.gsm8k_data / name).is_file():
            parser.error(f"--gsm8k-data: {options.gsm8k_data} has no {name}")
    try:
        client = Client(options.url, options.model, key, options.timeout)
        if groups != ["machine"]:
            client.find_model()
        options.output.write_text("")
    except (OSError, ServerError, ValueError) as error:
        message = printable(str(error))
        parser.exit(2, f"{parser.prog}: {message.replace(key, '[private]') if key else message}\n")

    folders = [str(each) for each in (options.gsm8k_data, Path.cwd()) if each]
    model_paths = [client.model] if client.model and "/" in client.model else []
    censor = Censor(key, [client.host, *folders, *model_paths])
    parts = {title: part for group in groups for title, part in _parts(group, client, options).items()}
    findings = dict.fromkeys(parts, Finding("Not run: the report was interrupted", failed=True))

    def save() -> None:
        text = render(client.model, findings, [_METHODS[group] for group in groups], censor)
        options.output.write_text(text, encoding="utf-8")

    try:
        for title, part in parts.items():
            # Before each part, so that a run that is killed leaves what it has.
            save()
            print(f"{title}...", flush=True)
            findings[title] = finding = _outcome(part)
            print(f"  {finding.summary}", *([censor(finding.quotation)] if finding.failed else []), sep="\n")
    except KeyboardInterrupt:
        print("Interrupted.")
    save()
    print(f"The report is in {options.output}. Read it before you publish it.")
    return int(any(each.failed for each in findings.values()))


if __name__ == "__main__":
    sys.exit(main())
