"""A model's deployment, as seen from one event loop."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from copy import copy
from typing import Self, cast
from weakref import WeakValueDictionary

from exserve.client import failover
from exserve.client.chunk_stream import ChunkStream
from exserve.client.handles import Handle
from exserve.client.line import Line
from exserve.client.link import Link
from exserve.client.patience import Patience
from exserve.outputs import Chunk, Completion
from exserve.request import Prompt, Request
from exserve.status import ReplicaStatus

__all__ = ["ChunkStream", "Patience", "RemoteModel"]


class RemoteModel:
    """Calls a `ModelReplica`, and raises only exserve's errors. Cancelling a call ends its job.

    A call outlives its replica, as far as `patience` allows. It can be made anywhere, and belongs
    to the loop that first calls it.
    """

    def __init__(self, handle: Handle, patience: Patience | None = None) -> None:
        self._replicas: failover.Replicas = Link(handle)
        self._patience = patience or Patience()
        self._adapter: str | None = None
        self._lines: WeakValueDictionary[tuple[str, int], Line] = WeakValueDictionary()

    def with_patience(self, patience: Patience) -> Self:
        """The same model, by the same router."""
        other = copy(self)
        other._patience = patience
        return other

    def with_adapter(self, adapter: str | None) -> Self:
        """The same again, with an adapter for the requests that name none."""
        other = copy(self)
        other._adapter = adapter
        return other

    async def open(self, request: Request) -> ChunkStream:
        """Returns once a replica has accepted the request. The caller closes the stream."""
        stream = self.prepare(request)
        stream.start()
        try:
            await stream.accepted()
        except BaseException:
            stream.close()
            raise
        return stream

    def prepare(self, request: Request) -> ChunkStream:
        """A stream that is yet to be started. Any thread may call this."""
        return ChunkStream(self._stream(request, whole=False))

    async def generate(self, request: Request) -> Completion:
        return Completion.merge([chunk async for chunk in self._stream(request, whole=True)])

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return cast(list[int], await self._call("tokenize", prompt))

    async def detokenize(self, ids: Sequence[int]) -> str:
        return cast(str, await self._call("detokenize", ids))

    async def status(self) -> ReplicaStatus:
        """The status of whichever replica answers."""
        return cast(ReplicaStatus, await self._call("status"))

    async def _call(self, method: str, *args: object) -> object:
        return await failover.call(self._replicas, self._patience, method, *args)

    async def _stream(self, request: Request, *, whole: bool) -> AsyncGenerator[Chunk, None]:
        if self._adapter and request.adapter is None:
            request = request.model_copy(update={"adapter": self._adapter})
        line = None
        if self._patience.wait_for_room:
            line = self._lines.setdefault((request.tenant, request.priority), Line())
        journey = failover.Failover(
            self._replicas, self._patience, _seeded(request), whole=whole, line=line
        )
        async with aclosing(journey.stream()) as chunks:
            async for chunk in chunks:
                yield chunk


def _seeded(request: Request) -> Request:
    """With the seed drawn here, any replica would give this request the same answer."""
    if request.seed is not None:
        return request
    return request.model_copy(update={"seed": secrets.randbits(64)})
