"""When the pieces of one streamed reply arrived."""

import time
from collections.abc import AsyncIterable, Callable
from typing import NamedTuple

from exserve.cli.events import Usage, read_events


class Timing(NamedTuple):
    chunk_times: list[float]
    """From `time.monotonic`. A chunk may hold several tokens, so only `usage` counts them."""
    usage: Usage | None


async def time_reply(
    lines: AsyncIterable[bytes], wants_more: Callable[[], bool] = lambda: True
) -> Timing:
    """`wants_more` is asked after each chunk. A reply that it cuts off has no usage."""
    times, usage = [], None
    async for event in read_events(lines):
        if event.has_output:
            times.append(time.monotonic())
            if not wants_more():
                return Timing(times, None)
        usage = event.usage or usage
    return Timing(times, usage)
