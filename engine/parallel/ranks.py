"""Rank 0's side of a replica's other ranks: it starts them, watches them and sends them each call.

Rank 0 is the engine process, and alone schedules and samples. The others are its children, which
Linux kills when it ends. They all call their runners in one order, so their collectives match.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import torch
from torch import distributed

from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.frontend.engine_client import describe_exit
from exserve.engine.parallel.collectives import Group
from exserve.engine.runners.base import Runner, RunnerOutput, SamplingMetadata
from exserve.engine.scheduling.output import SchedulerOutput
from exserve.errors import ModelLoadError

logger = logging.getLogger(__name__)

_TIMEOUT = timedelta(minutes=30)
"""For a rank that loads more slowly than the others. In a step, `stall_timeout_s` comes first."""


class LoadRunner(Protocol):
    def __call__(self, *, group: Group, on_warm_up: Callable[[], object] = ...) -> Runner: ...


class Call(NamedTuple):
    """Of a runner's method."""

    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Done(NamedTuple):
    """A rank's answer to a call that returned a future."""

    error: BaseException | None


def end_process(reason: str) -> NoReturn:
    """At once and from any thread, since the main one may be waiting in a collective."""
    logger.error("The engine ends: %s", reason)
    os._exit(1)


class Ranks:
    """Make it in a thread that lasts, since Linux kills the children when that thread ends."""

    def __init__(
        self, size: int, device_type: str, on_failure: Callable[[str], object] = end_process
    ) -> None:
        """`on_failure` is called in another thread, when the first rank fails or dies."""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._answers: list[SimpleQueue[Done]] = [SimpleQueue() for _ in range(1, size)]
        self._on_failure = on_failure
        # The file store has no name, so no other process can find it, and a kill leaves nothing.
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        self._num_threads = torch.get_num_threads()
        own_threads = max(self._num_threads // size, 1)
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        for rank in range(1, size):
            ours, theirs = socket.socketpair()
            with theirs:
                files = theirs.fileno(), self._store.fileno()
                arguments = map(str, (*files, os.getpid(), rank, size, own_threads, device_type))
                command = [sys.executable, "-P", "-m", "exserve.engine.parallel.worker", *arguments]
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=files, env=env
                )
            self._processes.append(process)
            self._connections.append(Connection(ours.detach()))
        self._watcher = threading.Thread(target=self._watch, name="ranks", daemon=True)
        self._watcher.start()
        self.group = join(self._store.fileno(), 0, size, own_threads, device_type)

    @classmethod
    def start(
        cls, size: int, device: torch.device, on_failure: Callable[[str], object] = end_process
    ) -> Self:
        """With a GPU for each, unless they run on the CPU."""
        if sys.platform != "linux":
            raise ModelLoadError("tensor_parallel needs Linux: leave it out")
        if device.type == "cuda" and (num_gpus := torch.cuda.device_count()) < size:
            raise ModelLoadError(
                f"tensor_parallel is {size}, but the replica sees {num_gpus} of that many GPUs: "
                "lower it"
            )
        return cls(size, device.type, on_failure)

    def load(self, load: LoadRunner, on_warm_up: Callable[[], object] = lambda: None) -> Runner:
        """Have every rank call `load`, in place of any runner that it has."""
        self.send(load)
        runner: Any = _ParallelRunner(load(group=self.group, on_warm_up=on_warm_up), self)
        return runner  # type: ignore[no-any-return]

    def send(self, message: LoadRunner | Call) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for connection in self._connections:
            connection.send_bytes(body)

    def wait_for(self, own: Future[Any]) -> Any:
        """Rank 0's result, once a call's future has ended on every rank. Raises the first error."""
        for error in own.exception(), *(each.get().error for each in self._answers):
            if error:
                raise error
        return own.result()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def close(self) -> None:
        """For a process that outlives its ranks."""
        self._on_failure = lambda reason: None
        self.kill()
        self._watcher.join()
        for connection in self._connections:
            connection.close()
        self._store.close()
        distributed.destroy_process_group()
        torch.set_num_threads(self._num_threads)

    def _watch(self) -> None:
        reason = self._collect_answers()
        self._on_failure(reason)
        for answers in self._answers:
            answers.put(Done(ModelLoadError(reason)))

    def _collect_answers(self) -> str:
        """Until a rank is lost. Returns why."""
        while True:
            ready = wait(self._connections)
            index = next(i for i, each in enumerate(self._connections) if each in ready)
            try:
                message = self._connections[index].recv()
            except (EOFError, ConnectionError):
                return f"rank {index + 1} {describe_exit(self._processes[index].wait())}"
            if not isinstance(message, Done):
                return f"rank {index + 1} failed: {message}"
            self._answers[index].put(message)


def join(store_file: int, rank: int, size: int, num_threads: int, device_type: str) -> Group:
    """Wait for all the ranks. They share a node, so they listen on loopback only."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(num_threads)
    backend, device = "gloo", None
    if device_type == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() >= size:  # NCCL refuses two ranks on one card.
            backend, device = "nccl", torch.device("cuda", rank)
    store = distributed.FileStore(f"/proc/self/fd/{store_file}", size)  # type: ignore[attr-defined]
    distributed.init_process_group(
        backend, timeout=_TIMEOUT, world_size=size, rank=rank, store=store, device_id=device
    )
    return Group(rank, size, can_capture=backend == "nccl")


class _ParallelRunner:
    """Rank 0's runner. A call of any method but `sample` and `check_device` goes to every rank."""

    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self._runner, self._ranks = runner, ranks
        self._failure: Exception | None = None
        self._waiter = ThreadPoolExecutor(1, "ranks")
        self.kernel_names = f"{runner.kernel_names}, {ranks.group.size} ranks"

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._runner, name)
        return partial(self._call, name) if callable(value) else value

    def sample(self, samples: Sequence[SamplingMetadata]) -> Callable[[], RunnerOutput]:
        return self._runner.sample(samples)

    def forward(self, scheduled: SchedulerOutput) -> None:
        try:
            self._call("forward", scheduled)
        except Exception as error:
            self._failure = error
            raise

    def add_adapter(self, number: int, adapter: LoraAdapter) -> Future[Any]:
        """Each rank reads the files itself, and a step that one of them could not load is fatal."""
        return self._waiter.submit(self._ranks.wait_for, self._call("add_adapter", number, adapter))

    def resize_slots(self, limits: LoraLimits) -> Future[bool]:
        return self._waiter.submit(self._ranks.wait_for, self._call("resize_slots", limits))

    def check_device(self) -> None:
        if self._failure:
            raise RuntimeError(
                "a forward pass failed, so the ranks are out of step"
            ) from self._failure
        self._runner.check_device()

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        self._ranks.send(Call(method, arguments, options))
        return getattr(self._runner, method)(*arguments, **options)
