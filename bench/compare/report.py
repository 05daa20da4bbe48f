"""Writes the table and the plot beside a run's JSON file. Needs no GPU and no torch."""

import argparse
import importlib.util
import sys
from pathlib import Path

from .results import Results
from .table import markdown


def write(results: Results, path: Path) -> None:
    table = markdown(results)
    path.with_suffix(".md").write_text(table)
    print(table)
    if importlib.util.find_spec("matplotlib") is None:
        print(
            f"No plot: install matplotlib and run `python3 -m {__package__}.report {path}`", file=sys.stderr
        )
    elif any(series.times(each) for series in results.subjects.values() for each in results.routings):
        from .plot import draw

        draw(results, path.with_suffix(".svg"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m bench.compare.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="JSON files that bench.compare wrote")
    for path in parser.parse_args().results:
        try:
            results = Results.load(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} does not hold a run's results: {error!r}")
        write(results, path)


if __name__ == "__main__":
    main()
