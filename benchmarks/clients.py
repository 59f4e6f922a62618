"""When a round's requests are sent. `exserve bench`'s client sends and times each of them.

They are spread over processes, so that the clients are not what is measured.
"""

import asyncio
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from multiprocessing.pool import Pool
from typing import NamedTuple

from benchmarks.subjects import Run
from benchmarks.workload import SCHEMA, TEMPERATURE, TOP_K, TOP_P, StreamSpec, Trace
from exserve.cli.bench.load import time_request
from exserve.cli.http_client import Endpoint

_NUM_PROCESSES = max(1, min(4, (os.cpu_count() or 1) // 2))
# Time for every process to receive its share of the requests before any is sent.
_LEAD_S = 0.1
_UNDER_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}
}


class _Request(NamedTuple):
    number: int
    body: bytes
    delay_s: float
    due_s: float


_Client = list[_Request]
"""It sends each request once the last has been answered."""


@contextmanager
def start_clients(endpoint: Endpoint, model: str) -> Iterator[Run]:
    # A signal to our process group could end a worker that holds the pool's lock, and hang it.
    with multiprocessing.get_context("spawn").Pool(_NUM_PROCESSES, os.setpgrp) as pool:
        yield partial(_run, pool, endpoint, model)


def _run(pool: Pool, endpoint: Endpoint, model: str, streams: Sequence[StreamSpec]) -> list[Trace]:
    clients: list[_Client] = []
    for number, stream in enumerate(streams):
        if not stream.follows:
            clients.append([])
        clients[-1].append(_Request(number, _body(model, stream), stream.delay_s, stream.due_s))
    # Latecomers wait for all the other streams, so one process must see them all.
    num_shares = 1 if any(stream.delay_s for stream in streams) else _NUM_PROCESSES
    shares = [clients[first::num_shares] for first in range(num_shares)]
    send = partial(_send_share, endpoint, time.monotonic() + _LEAD_S)
    traces = dict(chain.from_iterable(pool.map(send, shares, chunksize=1)))
    return [traces[number] for number in range(len(streams))]


def _body(model: str, stream: StreamSpec) -> bytes:
    request = {
        "model": model,
        "prompt": stream.prompt_ids,
        "max_tokens": stream.max_tokens,
        "ignore_eos": True,
        "temperature": TEMPERATURE,
        "top_k": TOP_K,
        "top_p": TOP_P,
        "seed": stream.seed,
        "stream": True,
        "stream_options": {"include_usage": True},
        **(_UNDER_SCHEMA if stream.has_schema else {}),
    }
    return json.dumps(request).encode()


def _send_share(
    endpoint: Endpoint, start_at: float, clients: Sequence[_Client]
) -> list[tuple[int, Trace]]:
    return list(asyncio.run(_send_all(endpoint, start_at, clients)).items())


async def _send_all(
    endpoint: Endpoint, start_at: float, clients: Sequence[_Client]
) -> dict[int, Trace]:
    latecomers = {first.number for first, *_ in clients if first.delay_s}
    unstarted = {first.number for first, *_ in clients} - latecomers
    all_decoding = asyncio.Event()
    traces: dict[int, Trace] = {}

    def wants_more(number: int) -> bool:
        unstarted.discard(number)
        if not unstarted:
            all_decoding.set()
        return not latecomers or not latecomers <= traces.keys()

    async def play(client: _Client) -> None:
        for request in client:
            if request.delay_s:
                await all_decoding.wait()
            # A time counts from when the request was due, even if this process was late.
            due = time.monotonic() + (wait_s := request.delay_s + request.due_s)
            if wait_s:
                await asyncio.sleep(wait_s)
            traces[request.number] = await send(request, due, partial(wants_more, request.number))

    async def send(request: _Request, due: float, wants_more: Callable[[], bool]) -> Trace:
        url = f"{endpoint.url}/completions"
        times, usage = await time_request(endpoint, session, url, request.body, wants_more)
        if usage is None:  # It was cut off, so its chunks count as its tokens.
            return Trace(due, times, len(times), num_cached_tokens=0)
        return Trace(due, times, usage.completion_tokens, usage.cached_tokens)

    async with endpoint.session() as session:
        await asyncio.sleep(start_at - time.monotonic())
        await asyncio.gather(*map(play, clients))
    return traces
