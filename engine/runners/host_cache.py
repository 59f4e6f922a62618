"""The host cache's pinned memory, and the streams that move pages to it and from it."""

import time
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exserve.engine.kv_cache.storage import KVCache
from exserve.engine.kv_cache.swapping import Event, Swapper
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.transfer import upload
from exserve.engine.scheduling.output import PageCopy, SchedulerOutput
from exserve.errors import ModelLoadError

STAGING_BYTES = 64 * 2**20
"""Of the device, for each direction. A page's layers lie apart there, and together on the host."""


class HostCache:
    """Makes all of a step's page copies, on each device that holds a part of the KV cache."""

    def __init__(self, cache: KVCache, limits: EngineLimits) -> None:
        self._swappers = []
        for device, memory in cache.memory.items():
            # [pages, layers, words]. Torch's indexing kernels move one element for each thread.
            pages = memory.view(torch.int64).transpose(0, 1)
            host = pages.new_empty(limits.num_host_pages, *pages.shape[1:], device="cpu")
            if device.type == "cuda":
                self._pin(host, device)
            sides = (kind(pages, host) for kind in (_ToHost, _ToDevice))
            self._swappers.append(Swapper(limits, _Main(pages), *sides))
        self._step_times = deque[float](maxlen=3)

    def launch(self, scheduled: SchedulerOutput) -> None:
        for swapper in self._swappers:
            swapper.launch(scheduled)

    def launch_queued(self) -> None:
        """The step should take as long as the last ones, of which one may have followed a pause."""
        self._step_times.append(time.monotonic())
        step_s = min((end - start for start, end in pairwise(self._step_times)), default=0)
        for swapper in self._swappers:
            swapper.launch_queued(step_s)

    def poll(self) -> list[int]:
        return [page for swapper in self._swappers for page in swapper.poll()]

    def _pin(self, host: Tensor, device: torch.device) -> None:
        """In place, since torch's own pinned memory is rounded up to a power of two."""
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(device):
            if code := int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)):
                raise ModelLoadError(
                    f"CUDA cannot pin {host.nbytes / 2**30:.1f} GiB of host memory (error {code}): "
                    "lower host_cache"
                )

        def unpin() -> None:
            torch.cuda.synchronize(device)
            runtime.cudaHostUnregister(host.data_ptr())

        weakref.finalize(self, unpin).atexit = False


def num_staging_pages(page_bytes: int) -> int:
    return max(STAGING_BYTES // page_bytes, 1)


class _Stream:
    """The CPU's streams and events do nothing, so it runs the same code."""

    def __init__(self, pages: Tensor) -> None:
        self._pages = pages
        self._torch: Any = torch.get_device_module(pages.device)
        self._stream = self._torch.current_stream(pages.device)

    def record(self) -> Event:
        event = self._torch.Event()
        event.record(self._stream)
        return event  # type: ignore[no-any-return]

    def wait(self, event: Any) -> None:
        event.wait(self._stream)


class _Main(_Stream):
    batch_size = 1

    def copy(self, copies: Sequence[PageCopy]) -> None:
        for source, target in copies:
            if source != target:
                self._pages[target] = self._pages[source]


class _Side(_Stream):
    """One kernel gathers or scatters a batch, and the copy engine moves each page whole."""

    def __init__(self, pages: Tensor, host: Tensor) -> None:
        super().__init__(pages)
        self._stream = self._torch.Stream(pages.device)
        self._host = host
        self.batch_size = min(num_staging_pages(host[0].nbytes), len(host))
        self._staging = pages.new_empty(self.batch_size, *pages.shape[1:])

    def _upload(self, pages: list[int]) -> Tensor:
        return upload(np.array(pages, np.int64), self._pages.device)


class _ToHost(_Side):
    def copy(self, copies: Sequence[PageCopy]) -> None:
        staged = self._staging[: len(copies)]
        with self._torch.stream(self._stream):
            sources = self._upload([copy.source for copy in copies])
            torch.index_select(self._pages, 0, sources, out=staged)
            for page, copy in zip(staged, copies, strict=True):
                self._host[copy.target - len(self._pages)].copy_(page, non_blocking=True)


class _ToDevice(_Side):
    def copy(self, copies: Sequence[PageCopy]) -> None:
        # Of two copies to one page the later counts, and a scatter keeps no order.
        sources = {target: source for source, target in copies}
        staged = self._staging[: len(sources)]
        with self._torch.stream(self._stream):
            for page, source in zip(staged, sources.values(), strict=True):
                page.copy_(self._host[source - len(self._pages)], non_blocking=True)
            self._pages.index_copy_(0, self._upload(list(sources)), staged)
