"""Starting an engine process, and ending it."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Protocol

from exserve.engine.frontend.allocator import for_engine
from exserve.errors import ModelLoadError

WORKER_VARIABLE = "EXSERVE_ENGINE_WORKER"
"""Names a module to run in the worker's place, so that load can be tested without a GPU."""


class EngineProcess(Protocol):
    socket: socket.socket
    pid: Future[int]
    """It raises `ModelLoadError` if the process could not be started."""
    exit_code: Future[int]

    def kill(self) -> None:
        """Once `pid` is known."""


def engine_environment(gpus: str | None) -> dict[str, str]:
    """With `gpus` as its `CUDA_VISIBLE_DEVICES`, or else with those that this process sees."""
    # Ray adds a `working_dir` to `sys.path`, where a child would not otherwise look.
    env = {**for_engine(os.environ), "PYTHONPATH": os.pathsep.join(sys.path)}
    return env if gpus is None else env | {"CUDA_VISIBLE_DEVICES": gpus}


class Child:
    """The worker, and the thread that starts it and then waits for it.

    Linux kills the worker when that *thread* ends, so a pool's thread would not do.
    """

    def __init__(self, env: Mapping[str, str], process_group: int | None = None) -> None:
        self.socket, theirs = socket.socketpair()
        self.pid: Future[int] = Future()
        self.exit_code: Future[int] = Future()
        threading.Thread(
            target=self._run, args=(theirs, env, process_group), name="exserve-engine", daemon=True
        ).start()

    def kill(self) -> None:
        self._process.kill()

    def _run(self, theirs: socket.socket, env: Mapping[str, str], group: int | None) -> None:
        fd, module = theirs.fileno(), env.get(WORKER_VARIABLE, "exserve.engine.worker")
        command = [sys.executable, "-P", "-m", module, str(fd), str(os.getpid())]
        try:
            with theirs:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[fd], env=env, process_group=group
                )
        except OSError as error:
            self.pid.set_exception(ModelLoadError(f"cannot start the engine: {error}"))
            return
        self.pid.set_result(self._process.pid)
        self.exit_code.set_result(self._process.wait())
