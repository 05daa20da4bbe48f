"""The order of a run: subjects get ready together, then have the card one at a time."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .job import Job
from .results import Point, Results
from .worker import SubjectError, Worker

# Repacking takes several times the weights' memory, so all at once would not fit.
LOADING_AT_ONCE = 3


def run(job: Job, results: Results, path: Path, timeout: float) -> None:
    """Fills in `results`, and saves them after every measurement."""
    start = time.monotonic()
    loading = threading.Semaphore(LOADING_AT_ONCE)
    workers = {name: Worker(name, job, timeout) for name in results.subjects}
    cold: dict[tuple[str, int], str] = {}  # why a subject cannot run a token count

    def log(name: str, message: str) -> None:
        print(f"{time.monotonic() - start:6.1f} s  {name:18} {message}\n", end="", flush=True)

    def get_ready(name: str) -> None:
        worker, series = workers[name], results.subjects[name]
        try:
            results.machine = worker.call("describe")
            with loading:
                series.version = worker.call("load")
        except SubjectError as failure:
            series.failure = str(failure)
            worker.stop()
            log(name, f"cannot run: {failure}")
            return
        log(name, "loaded")
        for tokens in job.tokens:
            try:
                worker.call("warm_up", tokens)
            except SubjectError as failure:
                cold[name, tokens] = str(failure)
        log(name, "warmed up")

    def measure(name: str, routing: str, tokens: int) -> Point:
        if (name, tokens) in cold:
            return Point(routing, tokens, failure=cold[name, tokens])
        try:
            return Point(routing, tokens, workers[name].call("measure", routing, tokens))
        except SubjectError as failure:
            return Point(routing, tokens, failure=str(failure))

    with ThreadPoolExecutor(len(workers)) as threads, contextlib.ExitStack() as cleanup:
        for worker in workers.values():
            cleanup.callback(worker.stop)
        list(threads.map(get_ready, workers))
        results.save(path)
        # Subjects take turns at each point, so that all meet the card at much the same temperature.
        for routing, tokens in job.points:
            for name, series in results.subjects.items():
                if series.failure is None:
                    point = measure(name, routing, tokens)
                    series.points.append(point)
                    results.save(path)
                    outcome = (
                        f"{point.measurement.microseconds:9.1f} us" if point.measurement else point.failure
                    )
                    log(name, f"{routing:7} {tokens:5} {outcome}")
