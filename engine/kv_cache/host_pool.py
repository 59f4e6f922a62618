"""The host cache, as the scheduler sees it: a second tier of the prefix cache.

Host pages are numbered after the device's, so a swap is a `PageCopy` like any other. No sequence
holds a host page: a hit is swapped in to a page of the device first.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import islice

from exserve.engine.kv_cache.pool import KEY_BYTES, TOKEN_BYTES, Match, PageIndex, PagePool
from exserve.engine.scheduling.output import PageCopy

SWAP_BATCH = 8
"""In pages. A long hit is swapped in by turns with what it evicts, so both directions overlap."""
MIN_SWAPPED_TOKENS = 16
"""A host page that holds only a few more of a prompt's tokens than the device does is left."""


class HostBackedPool(PagePool):
    """Swaps out each page that it evicts, and drops the host's least recently used.

    The next `num_ahead` pages to be evicted are swapped out ahead of time, as an operating system
    cleans dirty pages, so that whoever takes one need not wait. A page that is swapped in stays on
    the host too, so evicting it again takes no swap. A small host drops such pages first.
    """

    def __init__(self, num_pages: int, num_host_pages: int, num_ahead: int) -> None:
        super().__init__(num_pages)
        self.num_swapped_in = self.num_swapped_out = 0
        self.swapping: set[int] = set()
        """The device's pages whose swaps are not known to have ended."""
        self._host_pages = range(num_pages, num_pages + num_host_pages)
        self._num_ahead = min(num_ahead, num_host_pages // 4)
        self._is_inclusive = num_host_pages >= 2 * num_pages
        self._host_index = PageIndex()
        self._saved: OrderedDict[bytes, int] = OrderedDict()
        """Host pages by content, least recently used first. It lacks those that a hit holds."""
        self._empty = deque(self._host_pages)

    @property
    def num_used_host_pages(self) -> int:
        return len(self._host_pages) - len(self._empty)

    def is_free(self, page: int) -> bool:
        return page in self._host_pages or super().is_free(page)

    def allocate(self) -> int:
        self._swap_out(islice(self._free, 1))
        return super().allocate()

    def hold(self, page: int) -> None:
        """A host page is held until its swap is queued."""
        if page in self._host_pages:
            del self._saved[self._host_index.contents[page]]
        else:
            super().hold(page)

    def release(self, page: int) -> None:
        if page not in self._host_pages:
            super().release(page)

    def find(self, content: bytes) -> Match | None:
        if (own := self._index.find(content)) is None:
            return self._host_index.find(content)
        num_tokens = (len(content) - KEY_BYTES) // TOKEN_BYTES
        if own.num_tokens == num_tokens or (saved := self._host_index.find(content)) is None:
            return own
        is_worth = saved.num_tokens >= min(num_tokens, own.num_tokens + MIN_SWAPPED_TOKENS)
        return saved if is_worth else own

    def find_prefix(self, content: bytes) -> Match | None:
        matches = super().find_prefix(content), self._host_index.find_prefix(content)
        return max(filter(None, matches), key=lambda match: match.num_tokens, default=None)

    def forget_contents(self) -> None:
        super().forget_contents()
        self._host_index.clear()
        self._saved.clear()
        self._empty = deque(self._host_pages)

    def prepare(self, num_pages: int) -> None:
        """The pages after these go first, or a decode that took one would wait behind them all."""
        self._swap_out(islice(self._free, num_pages, num_pages + self._num_ahead))

    def swap_in(self, pages: tuple[int, ...]) -> tuple[int, ...]:
        saved = [page for page in pages if page in self._host_pages]
        moved: dict[int, int] = {}
        # Swaps out lead by a batch, so that a swap in need not wait for the one beside it.
        lead = min(SWAP_BATCH, len(self._host_pages) // 32)
        for start in range(0, len(saved), SWAP_BATCH):
            batch = saved[start : start + SWAP_BATCH]
            self._swap_out(islice(self._free, len(batch) + lead))
            for source in batch:
                moved[source] = target = super().allocate()
                self._index.add(target, content := self._host_index.contents[source])
                self._copies.append(PageCopy(source, target))
                self._saved[content] = source
                self._saved.move_to_end(content, last=self._is_inclusive)
        self.num_swapped_in += len(moved)
        self.swapping.update(moved.values())
        return tuple(moved.get(page, page) for page in pages)

    def add_copy(self, copy: PageCopy) -> None:
        super().add_copy(copy)
        if copy.source in self._host_pages:
            self.num_swapped_in += 1
            self.swapping.add(copy.target)
            # The sequence will write to its copy, so the host keeps the original.
            if content := self._host_index.contents.get(copy.source):
                self._saved[content] = copy.source

    def take_copies(self) -> tuple[PageCopy, ...]:
        self.prepare(0)
        return super().take_copies()

    def _swap_out(self, pages: Iterable[int]) -> None:
        for page in pages:
            if (content := self._index.contents.get(page)) is None:
                continue
            if content in self._saved:
                self._saved.move_to_end(content)
            elif self._empty or self._saved:
                target = self._empty.popleft() if self._empty else self._saved.popitem(False)[1]
                self._host_index.add(target, content)
                self._saved[content] = target
                self._copies.append(PageCopy(page, target))
                self.num_swapped_out += 1
                self.swapping.add(page)
