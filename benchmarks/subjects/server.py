"""exserve as users meet it: started by its command, and called over HTTP."""

import http.client
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.clients import start_clients
from benchmarks.cluster import HOST, free_port
from benchmarks.subjects import Run
from benchmarks.workload import Workload

_CHECKOUT = Path(__file__).parents[2]
_STOP_TIMEOUT_S = 30
_LOG_TAIL_BYTES = 4000


@contextmanager
def start(folder: Path, workloads: Sequence[Workload]) -> Iterator[Run]:
    port = free_port()
    url = f"http://{HOST}:{port}/v1/completions"
    with _serve(folder, port) as server, start_clients(url, model=str(folder)) as run:
        while not _is_healthy(port):
            if server.poll() is not None:
                raise RuntimeError(f"the server ended with status {server.returncode}")
            time.sleep(0.2)
        yield run


@contextmanager
def _serve(folder: Path, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """The server's output is shown only if something goes wrong."""
    command = [sys.executable, "-m", "exserve", "serve", str(folder), "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, cwd=_CHECKOUT, stdout=log, stderr=log)
        try:
            yield server
        except BaseException:
            tail = Path(log.name).read_bytes()[-_LOG_TAIL_BYTES:]
            print("The server's last output:", tail.decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            server.terminate()
            try:
                server.wait(_STOP_TIMEOUT_S)
            finally:
                server.kill()


def _is_healthy(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
