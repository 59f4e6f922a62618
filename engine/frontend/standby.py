"""A standby engine, which `exserve serve` starts ahead of the replica that will claim it.

It loads its model while Ray starts. For a model that sleeps it only imports its libraries, and so
holds no GPU until it is claimed. A replica claims it over a Unix socket, and is passed the engine's
own socket. That connection then stands for the process: the engine is killed when it closes, and
the exit code comes back on it.
"""

import logging
import os
import pickle
import secrets
import signal
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Self

from exserve.config import ModelConfig
from exserve.engine.frontend.engine_process import Child, engine_environment
from exserve.engine.frontend.model_files import read_files
from exserve.engine.protocol import frame

logger = logging.getLogger(__name__)

ADDRESS_VARIABLE = "EXSERVE_STANDBY"

_NUMBER = struct.Struct("<i")
_CREDENTIALS = struct.Struct("iII")
_CLAIM_TIMEOUT_S = 30
_SEND_TIMEOUT_S = 24 * 3600


class Standby:
    """The command's end. Make it before Ray starts, whose processes inherit its address."""

    def __init__(self, gpus: list[str]) -> None:
        self._gpus, self._env = set(gpus), engine_environment(",".join(gpus))
        self._lock = threading.Lock()
        self._config: ModelConfig | None = None
        self._num_threads: int | None = None
        self._engine: Child | None = None
        self._is_loading = False
        self._spawn()
        self._listener = socket.socket(socket.AF_UNIX)
        os.environ[ADDRESS_VARIABLE] = name = f"exserve-standby-{secrets.token_hex(8)}"
        self._listener.bind(f"\0{name}")
        self._listener.listen()

    def offer(self, config: ModelConfig, num_threads: int | None) -> None:
        """Only a replica with this config may claim it. It loads now, unless the model sleeps."""
        self._config, self._num_threads = config, num_threads
        if config.min_replicas:
            self._load()
        _in_thread(self._accept)

    def discard(self) -> None:
        """End an engine that has a model and no replica, and wait until its GPUs are free."""
        with self._lock:
            if self._engine and self._is_loading:
                _end(self._engine)
                self._engine.socket.close()
                self._engine = None

    def _spawn(self) -> None:
        # In a group of its own, a terminal's signals leave it to finish its streams.
        self._engine, self._is_loading = Child(self._env, process_group=0), False

    def _load(self) -> None:
        engine, config = self._engine, self._config
        assert engine
        assert config
        self._is_loading = True
        # The replica makes this shared socket non-blocking. With a timeout, `sendall` still waits.
        engine.socket.settimeout(_SEND_TIMEOUT_S)

        def send() -> None:
            try:
                message = replace(read_files(config).message, num_threads=self._num_threads)
                engine.socket.sendall(frame(message))
            except Exception as error:  # The replica reads the same files, and says what is wrong.
                if not engine.exit_code.done():  # Or it has been discarded meanwhile.
                    logger.warning("The standby engine got no model: %s", error)
                _end(engine)

        _in_thread(send)

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            _in_thread(self._answer, connection)

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, EOFError):
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
                return
            with connection.makefile("rb") as file:
                gpus, settings = pickle.load(file)
            assert self._config
            is_alike = settings == self._config.model_dump()
            if is_alike and (gpus == self._gpus or self._config.device == "cpu"):
                if engine := self._take():
                    self._lend(engine, connection)
            elif gpus & self._gpus:
                self.discard()

    def _take(self) -> Child | None:
        with self._lock:
            if (engine := self._engine) is None or engine.pid.exception():
                return None
            if not self._is_loading:
                if engine.exit_code.done():
                    engine.socket.close()
                    self._spawn()
                self._load()
            engine, self._engine = self._engine, None
            return engine

    def _lend(self, engine: Child, connection: socket.socket) -> None:
        def report(code: Future[int]) -> None:
            with suppress(OSError):
                connection.sendall(_NUMBER.pack(code.result()))

        try:
            with suppress(OSError):
                pid = _NUMBER.pack(engine.pid.result())
                socket.send_fds(connection, [pid], [engine.socket.fileno()])
                engine.exit_code.add_done_callback(report)
                connection.recv(1)
        finally:
            _end(engine)
            engine.socket.close()
            if self._config and not self._config.min_replicas:
                with self._lock:
                    self._spawn()


class Claimed:
    """The replica's end: an `EngineProcess` that has been told what to load."""

    def __init__(self, connection: socket.socket, pid: int, descriptor: int) -> None:
        self._connection = connection
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.pid: Future[int] = Future()
        self.pid.set_result(pid)
        self.exit_code: Future[int] = Future()
        _in_thread(self._wait)

    @classmethod
    def claim(cls, config: ModelConfig) -> Self | None:
        """`None` unless a standby engine has this config and this process's GPUs."""
        if not (name := os.environ.get(ADDRESS_VARIABLE)):
            return None
        gpus = set() if config.device == "cpu" else set(visible_gpus() or ())
        connection = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            connection.settimeout(_CLAIM_TIMEOUT_S)
            connection.connect(f"\0{name}")
            connection.sendall(pickle.dumps((gpus, config.model_dump())))
            pid, descriptors, *_ = socket.recv_fds(connection, _NUMBER.size, 1)
            if descriptors:
                connection.settimeout(None)
                return cls(connection, _NUMBER.unpack(pid)[0], descriptors[0])
        connection.close()
        return None

    def kill(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def _wait(self) -> None:
        code = b""
        with self._connection, suppress(OSError):
            code = self._connection.recv(_NUMBER.size)
        self.exit_code.set_result(_NUMBER.unpack(code)[0] if code else -signal.SIGKILL)


def visible_gpus() -> list[str] | None:
    """`None` if nothing is hidden."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if named is None else [each for each in named.split(",") if each]


def _end(engine: Child) -> None:
    if not engine.pid.exception():
        engine.kill()
        engine.exit_code.result()


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="exserve-standby", daemon=True).start()
