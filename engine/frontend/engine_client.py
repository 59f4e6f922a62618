"""The replica's end of the engine: a process, and the socket to it."""

import asyncio
import pickle
import signal
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, TypeVar

from exserve.config import ModelConfig
from exserve.engine.frontend.engine_process import Child, EngineProcess, engine_environment
from exserve.engine.frontend.standby import Claimed
from exserve.engine.protocol import (
    HEADER,
    Command,
    EngineCoreOutputs,
    Failed,
    LoadModel,
    Message,
    Ready,
    WarmingUp,
    frame,
)
from exserve.errors import ModelLoadError

_T = TypeVar("_T")

_EXIT_GRACE_S = 2
_NUM_STALL_CHECKS = 4


class EngineCoreClient:
    """Call `spawn`, `open` and `watch` in that order, and `close` whatever happens."""

    def __init__(
        self, process: EngineProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._num_silent_checks = 0

    @classmethod
    async def spawn(cls, *, hide_gpus: bool) -> Self:
        return await cls._connect(Child(engine_environment("" if hide_gpus else None)))

    @classmethod
    async def claim_or_spawn(cls, config: ModelConfig) -> Self:
        """A standby engine for this config, if there is one."""
        if claimed := await asyncio.to_thread(Claimed.claim, config):
            return await cls._connect(claimed)
        return await cls.spawn(hide_gpus=config.device == "cpu")

    @classmethod
    async def _connect(cls, process: EngineProcess) -> Self:
        return cls(process, *await asyncio.open_unix_connection(sock=process.socket))

    @property
    def pid(self) -> int:
        return self._process.pid.result()

    async def open(
        self, message: LoadModel, on_warm_up: Callable[[], object] = lambda: None
    ) -> Ready:
        """Load the model, however long that takes."""
        if not isinstance(self._process, Claimed):
            self._writer.write(frame(message))
        while isinstance(answer := await self._receive(), WarmingUp):
            on_warm_up()
        match answer:
            case Ready() as ready:
                return ready
            case Failed(reason):
                raise ModelLoadError(reason)
            case _:
                raise ModelLoadError(
                    f"the engine {await self._cause_of_exit()} while loading the model"
                )

    def send(self, message: Command) -> None:
        """Never waits. Once the engine is gone it does nothing; `watch` tells of that."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def watch(
        self, on_outputs: Callable[[EngineCoreOutputs], None], stall_timeout_s: float
    ) -> str:
        """Pass on each step's outputs until the engine dies or freezes, then say which it did."""
        dying = asyncio.create_task(self._relay(on_outputs))
        freezing = asyncio.create_task(self._await_silence(stall_timeout_s))
        try:
            done, _ = await asyncio.wait([dying, freezing], return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            dying.cancel()
            freezing.cancel()

    async def close(self) -> None:
        """The engine has nothing to save, and only SIGKILL ends one that is stopped or stuck."""
        await _result(self._process.pid)
        self._process.kill()
        self._writer.transport.abort()
        await _result(self._process.exit_code)

    async def _receive(self) -> Message | None:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            message: Message = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    async def _relay(self, on_outputs: Callable[[EngineCoreOutputs], None]) -> str:
        while isinstance(outputs := await self._receive(), EngineCoreOutputs):
            self._num_silent_checks = 0
            on_outputs(outputs)
            # Reading a backlog never waits. Without this, it would all leave as one huge chunk.
            await asyncio.sleep(0)
        if isinstance(outputs, Failed):
            return f"the engine ended, since {outputs.reason}"
        return f"the engine {await self._cause_of_exit()}"

    async def _await_silence(self, timeout_s: float) -> str:
        # Counting checks rather than seconds, so that a pause of this process is not blamed
        # on the engine, whose outputs may be lying unread.
        while self._num_silent_checks <= _NUM_STALL_CHECKS:
            await asyncio.sleep(timeout_s / _NUM_STALL_CHECKS)
            self._num_silent_checks += 1
        return f"the engine froze: it finished no step in {timeout_s:g} s"

    async def _cause_of_exit(self) -> str:
        try:
            code = await asyncio.wait_for(_result(self._process.exit_code), _EXIT_GRACE_S)
        except TimeoutError:
            return "hung up"
        return describe_exit(code)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-code}" if code < 0 else f"exited with code {code}"


async def _result(future: Future[_T]) -> _T:
    # Unshielded, a waiter that is cancelled would cancel the future for everyone.
    return await asyncio.shield(asyncio.wrap_future(future))
