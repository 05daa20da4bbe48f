"""Runs a Trial in a process of its own, so that subjects compile side by side and a fault stops only one."""

import faulthandler
import multiprocessing
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from .job import Job


class SubjectError(Exception):
    pass


def _serve(connection: Connection, name: str, job: Job) -> None:
    faulthandler.enable()
    trial = None
    for method, arguments in iter(connection.recv, None):
        try:
            if trial is None:
                from .trial import Trial  # here, so that a missing torch is reported like any other failure

                trial = Trial(name, job)
            connection.send((getattr(trial, method)(*arguments), None))
        except Exception as failure:
            print(f"{name}: {method}{arguments}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            reason = f"{type(failure).__name__}: {failure}"
            connection.send((None, reason.splitlines()[0]))


class Worker:
    def __init__(self, name: str, job: Job, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._timeout = timeout
        self._connection, remote = context.Pipe()
        self._process = context.Process(target=_serve, args=(remote, name, job), daemon=True)
        self._process.start()
        remote.close()

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the Trial."""
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(self._timeout):
                self.stop()
                raise SubjectError(f"{method} took more than {self._timeout:g} s")
            result, failure = self._connection.recv()
        except (EOFError, OSError) as error:
            self._process.join()
            raise SubjectError(f"its process ended with status {self._process.exitcode}") from error
        if failure is not None:
            raise SubjectError(failure)
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
