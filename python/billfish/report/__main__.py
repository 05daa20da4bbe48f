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
    add("url", nargs="?", help="such as http://127.0.0.1:23333")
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


def _server_parts(client: Client, options: argparse.Namespace) -> dict[str, Part]:
    """A server that dies of the longest prompt has been timed and scored by then."""
    parts: dict[str, Part] = {}
    if "speed" in options.only:
        for count in speed.STREAMS:
            parts[f"{count} stream{'s' * (count > 1)}"] = partial(speed.time_streams, client, count)
        parts[f"Prefill of {speed.PREFILL // 1024}K"] = partial(speed.time_prefill, client)
    if "gsm8k" in options.only:
        parts["GSM8K"] = partial(gsm8k.score, client, options.gsm8k_data, options.gsm8k_limit)
    if "needles" in options.only:
        for length in needles.LENGTHS:
            parts[f"Needles at {length // 1024}K"] = partial(needles.find, client, length)
    return parts


def _machine_parts(timeout: float) -> dict[str, Part]:
    parts: dict[str, Part] = {
        "Versions": machine.versions,
        "GPUs and driver": partial(machine.driver, timeout),
    }
    for device in machine.devices():
        parts[f"doctor --full --device {device}"] = partial(machine.doctor, device, timeout)
    return parts


def _outcome(part: Part) -> Finding:
    try:
        return part()
    except DoesNotFit as error:
        return Finding("Does not fit the server's context", str(error))
    except Exception as error:  # lm-eval and its downloads fail in many ways, and the other parts still count
        return Finding("Failed", f"{type(error).__name__}: {error}", failed=True)


def _run(parts: dict[str, Part], save: Callable[[dict[str, Finding]], object], censor: Censor) -> bool:
    """Whether no part failed. It saves before each, so that a run that is killed leaves what it has."""
    findings = dict.fromkeys(parts, Finding("Not run: the report was interrupted", failed=True))
    try:
        for title, part in parts.items():
            save(findings)
            print(f"{title}...", flush=True)
            findings[title] = finding = _outcome(part)
            print(f"  {finding.summary}")
            if finding.failed and finding.quotation:
                print(censor(finding.quotation))
    except KeyboardInterrupt:
        print("Interrupted.")
    save(findings)
    return not any(each.failed for each in findings.values())


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options, key = parser.parse_args(arguments), os.environ.get("BILLFISH_API_KEY")
    needs_server = set(options.only) != {"machine"}
    if needs_server and options.url is None:
        parser.error("the URL is needed, except with --only machine")
    for name in gsm8k.DATA_FILES.values() if options.gsm8k_data else ():
        if not (options.gsm8k_data / name).is_file():
            parser.error(f"--gsm8k-data: {options.gsm8k_data} has no {name}")

    parts: dict[str, Part] = {}
    model, private = None, [str(each) for each in (options.gsm8k_data, Path.cwd()) if each]
    try:
        if needs_server:
            client = Client(options.url, options.model, key, options.timeout)
            model = client.find_model()
            private += [client.host, model] if "/" in model else [client.host]
            parts |= _server_parts(client, options)
        options.output.write_text("")
    except (OSError, ServerError, ValueError) as error:
        message = printable(str(error))
        parser.exit(2, f"{parser.prog}: {message.replace(key, '[private]') if key else message}\n")
    if "machine" in options.only:
        parts |= _machine_parts(options.timeout)

    censor, methods = Censor(key, private), [text for name, text in _METHODS.items() if name in options.only]

    def save(findings: dict[str, Finding]) -> None:
        options.output.write_text(render(model, findings, methods, censor), encoding="utf-8")

    passed = _run(parts, save, censor)
    print(f"The report is in {options.output}. Read it before you publish it.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
