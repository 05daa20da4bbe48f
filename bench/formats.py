"""Times INT4, FP8 by rows and MXFP8, each beside the format that it should keep up with.

Other arguments go to `billfish bench`, such as --tokens and --experts.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

# The model's shape, the activations, the baseline, the formats, and the most that they should take beside it.
COMPARISONS = (
    ("kimi-k2.5", "exact", "mxfp4", ("int4",), 1.15),
    ("deepseek-v3", "exact", "fp8_block", ("fp8_row", "mxfp8"), 1.05),
    ("deepseek-v3", "fp8", "fp8_block", ("fp8_row", "mxfp8"), 1.05),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", type=Path, default="build/bin/billfish")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options, others = parser.parse_known_args()

    def rows_of(*arguments: str) -> list[dict[str, float]]:
        """Empty if it cannot run, which the program has then said."""
        command = [
            options.program,
            "bench",
            "--json",
            "--routed-only",
            "--device",
            options.device,
            *arguments,
            *others,
        ]
        finished = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        return json.loads(finished.stdout)["rows"] if finished.returncode == 0 else []

    complete = True
    for model, activations, baseline, formats, most in COMPARISONS:
        common = "--model", model, "--activations", activations
        # INT4 is held to MXFP4 on mma.sync, whichever backend it takes itself.
        backend = ("--backend", "sm80") if baseline == "mxfp4" and options.device == "cuda" else ()
        bases = rows_of(*common, "--format", baseline, *backend)
        print(f"\n{model}, {activations} activations: microseconds, and * if over {most} times the first row")
        for format in (baseline, *formats):
            rows = rows_of(*common, "--format", format) if bases and format != baseline else bases
            if not rows:
                complete = False
                print(f"{format:<27} not measured")
                continue
            if format == baseline:
                print(f"{'tokens':<27}" + "".join(f"{row['tokens']:>10}{'':8}" for row in rows))
            ratios = [row["us"] / base["us"] for row, base in zip(rows, bases, strict=True)]
            cells = (
                f"{row['us']:>10.1f} ({ratio:.2f}){'*' if ratio > most else ' '}"
                for row, ratio in zip(rows, ratios, strict=True)
            )
            print(f"{format:<10} {rows[0]['backend']:<16}" + "".join(cells), flush=True)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
