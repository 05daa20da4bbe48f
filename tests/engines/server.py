"""The real `lmdeploy serve api_server`, on loopback and on a GPU that looks like an A100."""

import atexit
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

AS_SM80 = Path(__file__).resolve().parent / "as_sm80"
_PATIENCE = 600  # seconds, for the start and for a request
# On a busy machine LMDeploy may end its multiprocessing.Manager before the engine's process is done with it.
_STARTING_RACE = re.compile(r"in _mp_proc\n +with condition:")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A context manager. What the server's processes print goes to the file `log`."""

    def __init__(self, model, log, *options, **variables):
        port = _free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._command = [sys.executable, "-m", "lmdeploy", "serve", "api_server", str(model)]
        self._command += ["--server-name", "127.0.0.1", "--server-port", str(port), *map(str, options)]
        path = os.pathsep.join([str(AS_SM80), os.environ["PYTHONPATH"]])
        self._environment = os.environ | {"BILLFISH_ENABLE": "1", "PYTHONPATH": path} | variables
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self):
        for _ in range(3):
            if self._start():
                return self
            if not _STARTING_RACE.search(self.log.read_text()):
                break
        raise AssertionError(f"the server did not start:\n{self.log.read_text()}")

    def _start(self):
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        atexit.register(self.stop)  # Ctrl-C reaches neither its session nor unittest's cleanups
        deadline = time.monotonic() + _PATIENCE
        while not self.is_healthy():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                return False
            time.sleep(0.2)
        return True

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Lets the server shut down, and then ends any process of its group that is left."""
        atexit.unregister(self.stop)
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def request(self, path, body=None):
        """The status and the text of the answer. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request, timeout=_PATIENCE) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def answer(self, path, body=None):
        status, text = self.request(path, body)
        if status != 200:
            raise AssertionError(f"{path} gave {status}: {text}\n{self.log.read_text()[-6000:]}")
        return json.loads(text)

    def is_healthy(self):
        try:
            return self.request("/health")[0] == 200
        except OSError:
            return False

    def metric(self, name):
        return float(
            re.search(rf"^lmdeploy:{name}{{.*}} (\S+)$", self.request("/metrics")[1], re.MULTILINE)[1]
        )
