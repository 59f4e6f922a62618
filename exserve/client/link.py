"""Single attempts at a model's replicas, through Serve."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

from ray.serve.handle import DeploymentResponse, DeploymentResponseGenerator

from exserve.client.failures import ReplicaLostError, typed_errors
from exserve.client.handles import (
    Handle,
    Response,
    Routing,
    abandon,
    bind_to_running_loop,
    holder_among,
    is_assigned,
)
from exserve.client.lookout import Lookout, Watch
from exserve.errors import UnavailableError
from exserve.outputs import Chunk
from exserve.request import Request


class Link:
    """It can be made anywhere, and belongs to the loop that first calls it."""

    def __init__(self, handle: Handle) -> None:
        self._unbound = handle

    async def call(self, method: str, *args: object, silence_s: float) -> Any:
        with typed_errors():
            response = self._handle.options(method_name=method).remote(*args)
        with self._attending(response, silence_s):
            return await cast(DeploymentResponse[Any], response)

    async def stream(
        self, request: Request, *, silence_s: float, **options: bool
    ) -> AsyncGenerator[Chunk, None]:
        with typed_errors():
            handle = self._handle.options(method_name="stream", stream=True)
            response = handle.remote(request, **options)
        with self._attending(response, silence_s) as watch:
            reader = _Reader(cast(DeploymentResponseGenerator[Chunk], response))
            while (chunk := await reader.next()) is not None:
                watch.quiet_s = 0.0
                yield chunk

    @cached_property
    def _handle(self) -> Handle:
        return bind_to_running_loop(self._unbound)

    @cached_property
    def _routing(self) -> Routing:
        return Routing(self._handle)

    @cached_property
    def _lookout(self) -> Lookout:
        return Lookout(self._routing)

    @contextmanager
    def _attending(self, response: Response, silence_s: float) -> Iterator[Watch]:
        with self._lookout.watching(response, silence_s) as watch:
            try:
                with typed_errors():
                    yield watch
            except UnavailableError as error:
                if error.__cause__ and is_assigned(response):
                    raise ReplicaLostError("the replica died or froze") from error
                # The replica's own word that its engine is gone, which is for good. Serve takes
                # seconds to notice, and until then would favour it for its empty queue.
                if holder := holder_among(self._routing.replicas(), response):
                    self._routing.drop(holder)
                raise
            finally:
                abandon(response)


class _Reader:
    """Reads a call in a task of its own, which only the end of the call ends.

    gRPC frees a read's buffers only if its waiter wakes normally: a cancelled one leaks 8 KiB.
    """

    def __init__(self, chunks: AsyncIterator[Chunk]) -> None:
        self._unread: asyncio.Queue[Chunk | None] = asyncio.Queue()
        self._reading = asyncio.create_task(self._read(chunks, self._unread))
        self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def next(self) -> Chunk | None:
        """The next chunk. After the last comes `None`, or else the call's error."""
        if (chunk := await self._unread.get()) is None:
            self._reading.result()
        return chunk

    @staticmethod
    async def _read(chunks: AsyncIterator[Chunk], unread: asyncio.Queue[Chunk | None]) -> None:
        """Without `self`, which would make a cycle with the traceback of the task's error."""
        try:
            async for chunk in chunks:
                unread.put_nowait(chunk)
        finally:
            unread.put_nowait(None)
