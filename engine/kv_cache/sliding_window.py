"""The cache of a sliding-window layer, which frees the pages that its window has passed."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from exserve.engine.kv_cache.full_attention import FullAttentionSpec, FullPageTable
from exserve.engine.kv_cache.pool import PagePool, page_contents
from exserve.engine.kv_cache.spec import PageTable, PrefixHit
from exserve.engine.scheduling.output import PageCopy


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    window: int

    def num_pages(self, num_tokens: int, page_size: int, chunk_size: int) -> int:
        """A chunk needs the window of its first token, and need not begin where a page does."""
        return min(-(-num_tokens // page_size), -(-(self.window + chunk_size) // page_size) + 1)

    def new_page_table(self, pool: PagePool, page_size: int, salt: bytes) -> PageTable:
        return WindowPageTable(pool, page_size, salt, self.window)

    def pages_in_use(
        self, entries: Sequence[int], start: int, end: int, page_size: int
    ) -> Sequence[int]:
        return entries[max(start - self.window + 1, 0) // page_size : -(-end // page_size)]


class WindowPageTable(FullPageTable):
    """A freed page stays in the prefix cache, and a hit needs only the pages of its last window."""

    keeps_whole_prefix = False

    def __init__(self, pool: PagePool, page_size: int, salt: bytes, window: int) -> None:
        super().__init__(pool, page_size, salt)
        self._window = window
        self._num_freed = 0
        """The pages that would come before `pages`."""

    def match(self, token_ids: array[int]) -> PrefixHit:
        size = self._page_size
        contents = page_contents(self._root_key, token_ids, size)
        last = len(contents) - 1
        while last >= 0:
            if (match := self._pool.find(contents[last].content)) is None:
                last -= 1
                continue
            num_tokens = last * size + match.num_tokens
            pages = [match.page]
            for index in reversed(range(self._first_page(num_tokens), last)):
                earlier = self._pool.find(contents[index].content)
                if earlier is None or earlier.num_tokens < size:
                    last = index
                    break
                pages.append(earlier.page)
            else:
                if match.num_tokens < size:
                    return PrefixHit(
                        num_tokens, tuple(pages[:0:-1]), match.page, contents[last].parent
                    )
                # A window that ends with a page still holds that page, if only its last token.
                return PrefixHit(num_tokens, tuple(pages[::-1]), None, contents[last].key)
        return PrefixHit(0, key=self._root_key)

    def num_pages_to_start(self, hit: PrefixHit, num_tokens: int, chunk_size: int) -> int:
        """As many as its prefill will ever hold, so that it need not preempt others later."""
        most = -(-(self._window + chunk_size) // self._page_size) + 1
        return min(-(-num_tokens // self._page_size) - self._first_page(hit.num_tokens), most)

    def start(self, hit: PrefixHit, num_pages: int, branch_points: list[int]) -> PageCopy | None:
        self._num_freed = self._first_page(hit.num_tokens)
        return super().start(hit, num_pages, branch_points)

    def allocate(self, start: int, end: int) -> bool:
        while self._num_freed < self._first_page(start):
            self._pool.release(self.pages.pop(0))
            self._num_freed += 1
        return self._grow(-(-end // self._page_size) - self._num_freed)

    def entries(self, start: int, end: int) -> Sequence[int]:
        """The kernels index the table by position, but read nothing before the window."""
        first = len(self._entries) - self._num_freed
        pages = self.pages[max(first, 0) : -(-end // self._page_size) - self._num_freed]
        return self._extended([0] * -first + pages)

    def earliest_rewind(self, num_computed: int) -> int:
        return self._num_freed and self._num_freed * self._page_size + self._window - 1

    def free(self) -> None:
        super().free()
        self._num_freed = 0

    def _publish_page(self, index: int, content: bytes) -> None:
        if index >= self._num_freed:
            self._pool.publish(self.pages[index - self._num_freed], content)

    def _first_page(self, position: int) -> int:
        """The first that the token at this position attends to."""
        return max(position - self._window + 1, 0) // self._page_size
