"""The order of a step's page copies over three streams, whatever the device.

Swaps run on a side stream for each direction, beside the steps. An event for each page makes the
copies behave as if they ran in the order given, and a step waits only for the pages that it uses.

A long context is a thousand copies. A step's own upload and download share the copy engines with
them, and would wait for a whole batch. So swaps are queued, and each step launches only as many as
should end during its forward pass.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple, Protocol

from exserve.engine.runners.base import EngineLimits
from exserve.engine.scheduling.output import PageCopy, ScheduledRequest, SchedulerOutput

BATCH_S = 0.003
"""About what a full batch takes on a PCIe 4 bus."""
MAX_IN_FLIGHT = 32
"""Batches that no step needs yet. A launch blocks once its stream holds about a thousand others."""


class Event(Protocol):
    def query(self) -> bool:
        """Whether all that its stream was given before it has ended."""


class CopyStream(Protocol):
    """None of these calls waits for the device."""

    @property
    def batch_size(self) -> int: ...

    def copy(self, copies: Sequence[PageCopy]) -> None:
        """At most `batch_size` of them, if it is a side stream."""

    def record(self) -> Event: ...

    def wait(self, event: Any) -> None:
        """What the stream is given from now on starts after the event."""


class _Batch(NamedTuple):
    stream: CopyStream
    copies: list[PageCopy]
    pages: list[int]


class Swapper:
    def __init__(
        self, limits: EngineLimits, main: CopyStream, to_host: CopyStream, to_device: CopyStream
    ) -> None:
        """main: the stream of the forward passes, which also copies within the device."""
        self._num_pages, self._groups = limits.num_pages, limits.cache_groups
        self._main, self._to_host, self._to_device = main, to_host, to_device
        self._events: dict[int, Event] = {}
        """By page, of the device or the host, the end of the latest swap from it or to it."""
        self._in_flight = {side: deque[tuple[Event, _Batch]]() for side in (to_host, to_device)}
        self._queue: deque[_Batch] = deque()
        self._queued_pages: dict[int, int] = {}
        """By page, how many batches have been launched once its last queued swap has."""
        self._num_launched = 0

    def launch(self, scheduled: SchedulerOutput) -> None:
        """Take the step's copies. Its forward pass may then be launched on the main stream."""
        for stream, run in groupby(scheduled.copies, self._stream_of):
            copies = list(run)
            if stream is self._main:
                self._make_ready(_pages_in(copies))
                stream.copy(copies)
                continue
            for start in range(0, len(copies), stream.batch_size):
                batch = copies[start : start + stream.batch_size]
                self._queue.append(_Batch(stream, batch, pages := _pages_in(batch)))
                number = self._num_launched + len(self._queue)
                self._queued_pages |= dict.fromkeys(pages, number)
        if self._events or self._queue:
            self._make_ready([page for row in scheduled.rows for page in self._pages_of(row)])

    def launch_queued(self, step_s: float) -> None:
        """Between a step's upload and its forward pass, which should take about `step_s`."""
        most, counts = max(step_s // BATCH_S, 1), Counter[CopyStream]()
        while self._queue and self._room > 0 and counts[self._queue[0].stream] < most:
            counts[self._queue[0].stream] += 1
            self._launch_until(self._num_launched + 1)

    def poll(self) -> list[int]:
        """The device's pages whose swaps have not ended."""
        for in_flight in self._in_flight.values():
            while in_flight and in_flight[0][0].query():
                event, batch = in_flight.popleft()
                for page in batch.pages:
                    if self._events.get(page) is event:
                        del self._events[page]
        return list(
            {page for page in (*self._events, *self._queued_pages) if page < self._num_pages}
        )

    @property
    def _room(self) -> int:
        return MAX_IN_FLIGHT - sum(map(len, self._in_flight.values()))

    def _stream_of(self, copy: PageCopy) -> CopyStream:
        if copy.source >= self._num_pages:
            return self._to_device
        return self._to_host if copy.target >= self._num_pages else self._main

    def _make_ready(self, pages: list[int]) -> None:
        """For the main stream."""
        queued = self._queued_pages.keys() & pages
        self._launch_until(max(map(self._queued_pages.__getitem__, queued), default=0))
        self._wait(self._main, pages)

    def _launch_until(self, num_launched: int) -> None:
        while self._queue and self._num_launched < num_launched:
            stream, copies, pages = batch = self._queue.popleft()
            self._num_launched += 1
            for page in pages:
                if self._queued_pages.get(page) == self._num_launched:
                    del self._queued_pages[page]
            self._wait(stream, pages)
            # Earlier steps and copies may still be writing these pages, or reading them.
            stream.wait(self._main.record())
            stream.copy(copies)
            self._in_flight[stream].append((event := stream.record(), batch))
            self._events |= dict.fromkeys(pages, event)

    def _wait(self, stream: CopyStream, pages: Iterable[int]) -> None:
        for event in {self._events[page] for page in self._events.keys() & pages}:
            stream.wait(event)

    def _pages_of(self, row: ScheduledRequest) -> Iterable[int]:
        for (spec, page_size), entries in zip(self._groups, row.page_tables, strict=True):
            yield from spec.pages_in_use(entries, row.start, row.latest_end, page_size)


def _pages_in(copies: Sequence[PageCopy]) -> list[int]:
    return list(chain.from_iterable(copies))
