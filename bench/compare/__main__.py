"""Times Billfish's experts call beside the peers that are installed, on the first CUDA device."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from . import report, schedule
from .job import FORMATS, MODELS, Job
from .results import Results, Series
from .subjects import SUBJECTS


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted({count(item) for item in text.split(",")})


def subject_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in SUBJECTS:
            raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(SUBJECTS)}")
    return [name for name in SUBJECTS if name in names]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python3 -m bench.compare",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", choices=MODELS, default="deepseek-v4-flash", help="the shape of the random weights")
    add("--format", choices=FORMATS, help="of the weights, if not the model's own")
    add("--tp", type=count, default=1, help="time one of this many tensor-parallel ranks")
    add("--tokens", type=counts, default="1,4,16,64,256,1024,4096,8192", help="batch sizes")
    add("--routing", choices=["uniform", "zipf", "both"], default="both", help="zipf has exponent 1")
    add("--subjects", type=subject_names, help="what to time, if not all that take the format")
    add("--untuned", action="store_true", help="run only the peers' default configurations")
    add("--library", type=Path, default="build/lib", help="libbillfish.so, or its folder")
    add("--output", type=Path, default="build/compare", help="the folder for the JSON, table and plot")
    add("--timeout", type=count, default=600, help="seconds after which a silent subject is stopped")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    model = MODELS[options.model]
    format = options.format or model.format
    suited = [name for name, entry in SUBJECTS.items() if format in entry.formats]
    if unsuited := [name for name in options.subjects or () if name not in suited]:
        parser.error(f"{unsuited[0]} does not take {format}")
    try:
        shape = replace(model, format=format).shard(options.tp)
        options.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    library = options.library / "libbillfish.so" if options.library.is_dir() else options.library
    routings = ["uniform", "zipf"] if options.routing == "both" else [options.routing]
    job = Job(shape, options.tokens, routings, library.resolve(), tune=not options.untuned)

    title = options.model + (f"-{format}" if format != model.format else "")
    results = Results(title, options.tp, job.tokens, job.routings, job.tune)
    for name in options.subjects or suited:
        entry = SUBJECTS[name]
        results.subjects[name] = Series(entry.label, entry.activations, entry.package)
    path = options.output / (title + (f"-tp{options.tp}" if options.tp > 1 else "") + ".json")
    schedule.run(job, results, path, options.timeout)
    report.write(results, path)

    ours = [series for series in results.subjects.values() if series.package is None]
    return int(any(series.failure or any(point.failure for point in series.points) for series in ours))


if __name__ == "__main__":
    sys.exit(main())
