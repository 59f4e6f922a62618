"""Time `exserve serve` until it is healthy, and a request that wakes a model from zero replicas.

Each figure comes with the phases that the command, the replica and the engine logged. Run it twice
if Triton's cache is empty, or the weights are not in the page cache.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

from benchmarks.cluster import HOST, free_port
from exserve.engine.checkpoint.locate import locate

_PHASES = re.compile(r"(?:Command ready|Replica ready|Loaded on .*,) in [\d.]+ s \(.*\)")
_POLL_S = 0.1
_TIMEOUT_S = 600


class Server:
    def __init__(self, process: subprocess.Popen[bytes], http: httpx.Client, log: Path) -> None:
        self._process, self.http, self._log = process, http, log

    def wait_for(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The server did not start:\n{self._read_log()[-4000:]}")
            time.sleep(_POLL_S)

    def is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False

    def has_logged(self, *texts: str) -> bool:
        return all(text in self._read_log() for text in texts)

    def print_phases(self) -> None:
        self.wait_for(partial(self.has_logged, "Command ready", "Replica ready"))
        for line in _PHASES.findall(self._read_log()):
            print(f"  {line}", flush=True)

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace")


@contextmanager
def serve(model: dict[str, object], flags: Sequence[str]) -> Iterator[Server]:
    application = {"import_path": "exserve.deployments.app:build", "args": {"models": {"m": model}}}
    with tempfile.TemporaryDirectory() as folder:
        config, log, port = Path(folder, "config.yaml"), Path(folder, "log"), free_port()
        config.write_text(json.dumps({"applications": [application]}))
        command = [sys.executable, "-m", "exserve", "serve", str(config), "-v", f"--port={port}"]
        with (
            log.open("wb") as output,
            httpx.Client(base_url=f"http://{HOST}:{port}", timeout=_TIMEOUT_S) as http,
            subprocess.Popen([*command, *flags], stdout=output, stderr=output) as process,
        ):
            try:
                yield Server(process, http, log)
            finally:
                process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.startup",
        description=__doc__,
        epilog="Other flags go to exserve serve.",
    )
    parser.add_argument("model", help="a folder or hub id")
    options, flags = parser.parse_known_args()
    model: dict[str, object] = {"model": str(locate(options.model))}

    began = time.monotonic()
    with serve(model, flags) as server:
        server.wait_for(server.is_healthy)
        print(f"Healthy after {time.monotonic() - began:.1f} s", flush=True)
        server.print_phases()

    with serve(model | {"autoscaling": {"min_replicas": 0, "max_replicas": 1}}, flags) as server:
        server.wait_for(partial(server.has_logged, "Command ready"))
        began = time.monotonic()
        server.http.post("/tokenize", json={"prompt": "Hi"}).raise_for_status()
        print(f"Awake after {time.monotonic() - began:.1f} s", flush=True)
        server.print_phases()


if __name__ == "__main__":
    main()
