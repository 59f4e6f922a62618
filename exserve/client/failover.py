"""Carries a request from a replica that died to another, so that its caller sees only a pause."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol

from exserve.client.attempts import Attempts
from exserve.client.failures import ReplicaLostError
from exserve.client.line import Line
from exserve.client.patience import Patience
from exserve.client.progress import Progress
from exserve.errors import ExserveError, InvalidRequestError, UnavailableError
from exserve.outputs import Chunk
from exserve.request import Request

# A request that was getting tokens goes first, so that it has more before a suspect arrives.
BYSTANDER_PAUSE_S = (0.0, 0.1)
SUSPECT_PAUSE_S = (0.5, 4.0)

# The replica enforces the deadline too, and sends what it has before its error.
_DEADLINE_GRACE_S = 1.0

Chunks = AsyncGenerator[Chunk, None]


class Replicas(Protocol):
    """Makes one attempt, on whichever replica the router picks."""

    def stream(self, request: Request, *, silence_s: float, **options: bool) -> Chunks: ...

    async def call(self, method: str, *args: object, silence_s: float) -> Any: ...


async def call(replicas: Replicas, patience: Patience, method: str, *args: object) -> Any:
    """A method that has one answer, and no effect."""
    attempts = Attempts(patience)
    ask = partial(replicas.call, method, *args, silence_s=patience.silence_s)
    while True:
        try:
            return await attempts.until_accepted(ask)
        except ReplicaLostError as error:
            attempts.count_death(error, was_fruitful=False)


class Failover:
    """One request, which must have its seed. A `line` is where it waits for its first replica."""

    def __init__(
        self,
        replicas: Replicas,
        patience: Patience,
        request: Request,
        *,
        whole: bool = False,
        line: Line | None = None,
    ) -> None:
        self._replicas = replicas
        self._silence_s = patience.silence_s
        self._request = request
        self._whole = whole
        self._line = line
        self._attempts = Attempts(patience, request.deadline_s)
        self._progress = Progress(request)
        self._is_accepted = False

    async def stream(self) -> Chunks:
        """The chunks that a replica would send if it never died."""
        attempts, progress = self._attempts, self._progress
        while True:
            num_tokens, chunks = progress.num_tokens, None
            try:
                chunks = await attempts.until_accepted(self._open, self._line)
                async with aclosing(chunks):
                    if not self._is_accepted:
                        self._is_accepted = True
                        yield Chunk()
                    while chunk := await self._read(chunks):
                        if news := progress.add(chunk):
                            yield news
                return
            except InvalidRequestError as error:
                if not self._is_accepted:
                    raise
                raise UnavailableError(
                    "the replica died, and the next one has another checkpoint, adapter or limits; "
                    "send the request again"
                ) from error
            except UnavailableError as error:
                if chunks is None and not isinstance(error, ReplicaLostError):
                    raise
                await self._recover(error, was_fruitful=progress.num_tokens > num_tokens)

    async def _open(self) -> Chunks:
        chunks = self._replicas.stream(
            self._remainder(),
            silence_s=self._silence_s,
            whole=self._whole,
            is_failover=self._attempts.num_deaths > 0,
        )
        if await anext(chunks, None) is None:
            raise ReplicaLostError("the replica hung up")
        return chunks

    def _remainder(self) -> Request:
        changes: dict[str, object] = {}
        if self._attempts.num_deaths:
            changes["resume"] = self._progress.resume_points()
        if self._request.deadline_s:
            changes["deadline_s"] = max(self._attempts.remaining_s, 0.001)
        return self._request.model_copy(update=changes) if changes else self._request

    async def _read(self, chunks: Chunks) -> Chunk | None:
        """Reads on past the last chunk, or Serve would count the call as cancelled."""
        try:
            if chunk := await self._attempts.within_deadline(
                anext(chunks, None), _DEADLINE_GRACE_S
            ):
                return chunk
            raise ReplicaLostError("the replica hung up")
        except ExserveError:
            if self._progress.is_complete:
                return None
            raise

    async def _recover(self, error: UnavailableError, *, was_fruitful: bool) -> None:
        attempts, self._line = self._attempts, None
        attempts.count_death(error, was_fruitful=was_fruitful)
        if was_fruitful:
            await attempts.pause(*BYSTANDER_PAUSE_S)
            return
        # The pause starts once a replica is up. Otherwise all who wait for the same replacement
        # would reach it together, and die together with the one that kills it.
        try:
            ask = partial(self._replicas.call, "status", silence_s=self._silence_s)
            await attempts.until_accepted(ask)
        except ReplicaLostError:
            pass
        await attempts.pause(*SUSPECT_PAUSE_S)
