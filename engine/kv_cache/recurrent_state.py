"""The cache of a recurrent layer, such as Gated DeltaNet or Mamba: one state for each sequence.

A state cannot be rewound, and cannot be cut to a prefix. So the prefix cache holds *snapshots* of
it, in pages of the same pool, and a sequence that must go back is computed again from one of those.
Only draft tokens can be taken back, since the kernels note them beside the state.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from exserve.engine.kv_cache.pool import PagePool, page_contents
from exserve.engine.kv_cache.spec import KVCacheSpec, PageTable, PrefixHit
from exserve.engine.scheduling.output import PageCopy

if TYPE_CHECKING:
    import torch

    from exserve.kernels.backend import Backend

SNAPSHOT_INTERVAL_PAGES = 3
"""Between branch points, a snapshot is taken after about this many pages of tokens. A state takes
about as much memory as they do."""


@dataclass(frozen=True)
class RecurrentStateSpec(KVCacheSpec):
    is_per_token = False

    size: int
    """In fp32 numbers."""
    max_drafts: int = 0
    """That it has room for."""

    def meta_page(self, backend: Backend, dtype: torch.dtype) -> torch.Tensor:
        import torch

        return torch.empty(self.size, dtype=torch.float32, device="meta")

    def num_pages(self, num_tokens: int, page_size: int, chunk_size: int) -> int:
        return 1

    def new_page_table(self, pool: PagePool, page_size: int, salt: bytes) -> PageTable:
        return StateTable(pool, page_size, salt, self.max_drafts)

    def pages_in_use(
        self, entries: Sequence[int], start: int, end: int, page_size: int
    ) -> Sequence[int]:
        page, _, snapshot, snapshot_offset = entries
        return (page, snapshot) if snapshot_offset else (page,)


class StateEntries(NamedTuple):
    """What the kernels are told of a row. One that starts at position 0 starts from zeros."""

    page: int
    is_draft: bool = False
    """It continues from the row before it."""
    snapshot: int = 0
    snapshot_offset: int = 0
    """Unless it is 0, the state after this many of the row's tokens also goes to `snapshot`."""


class StateTable(PageTable):
    """`pages` holds the state. Snapshots have pages besides, if any are free."""

    keeps_whole_prefix = False

    def __init__(self, pool: PagePool, page_size: int, salt: bytes, max_drafts: int) -> None:
        super().__init__(pool, page_size, salt)
        self._max_drafts = max_drafts
        self._snapshots: dict[int, int] = {}
        """By position, the pages of those whose tokens are not yet final."""
        self._published: list[int] = []
        """Held until the next step, since the one that was last scheduled may still write them."""
        self._branch_points: list[int] = []
        self._last_snapshot = 0

    def match(self, token_ids: array[int]) -> PrefixHit:
        contents = page_contents(self._root_key, token_ids, self._page_size)
        for index in reversed(range(len(contents))):
            if match := self._pool.find_prefix(contents[index].content):
                return PrefixHit(index * self._page_size + match.num_tokens, source=match.page)
        return PrefixHit(0)

    def num_pages_to_start(self, hit: PrefixHit, num_tokens: int, chunk_size: int) -> int:
        return 1

    def start(self, hit: PrefixHit, num_pages: int, branch_points: list[int]) -> PageCopy | None:
        self._branch_points = branch_points
        self._last_snapshot = hit.num_tokens
        return super().start(hit, num_pages, branch_points)

    def row_end(self, start: int, end: int) -> int:
        """A row can take only one snapshot, so it stops short of a second branch point."""
        return min([end, *(each - 1 for each in self._branch_points_after(start)[1:2])])

    def allocate(self, start: int, end: int) -> bool:
        self._release(self._published)
        points = [each for each in self._branch_points_after(start) if each <= end]
        position = points[0] if points else end if self._is_due(end) else None
        if position and position not in self._snapshots and self._pool.num_free:
            self._snapshots[position], self._last_snapshot = self._pool.allocate(), position
        return True

    def allocate_drafts(self, start: int, end: int) -> bool:
        return end - start <= self._max_drafts

    def reserve(self, start: int, end: int) -> bool:
        """A step that takes a snapshot has to know its position."""
        return not self._is_due(start + 1)

    def entries(self, start: int, end: int) -> StateEntries:
        (page,) = self.pages
        for position, snapshot in self._snapshots.items():
            if start < position <= end:
                return StateEntries(page, False, snapshot, position - start)
        return StateEntries(page)

    def draft_entries(self, start: int, end: int) -> StateEntries:
        return StateEntries(self.pages[0], is_draft=True)

    def publish(self, token_ids: array[int], num_final: int, num_computed: int) -> None:
        for position in [each for each in self._snapshots if each <= min(num_final, num_computed)]:
            self._published.append(page := self._snapshots.pop(position))
            self._publish_page(page, token_ids[:position])

    def publish_last(self, token_ids: array[int], num_computed: int) -> None:
        """The state itself becomes a snapshot, unless it has read a token that was taken back."""
        super().publish_last(token_ids, num_computed)
        if 0 < num_computed <= len(token_ids):
            self._publish_page(self.pages[0], token_ids[:num_computed])

    def earliest_rewind(self, num_computed: int) -> int:
        return num_computed

    def free(self) -> None:
        for pages in list(self._snapshots.values()), self._published, self.pages:
            self._release(pages)
        self._snapshots.clear()

    def _is_due(self, position: int) -> bool:
        return position - self._last_snapshot >= SNAPSHOT_INTERVAL_PAGES * self._page_size

    def _branch_points_after(self, position: int) -> list[int]:
        return [each for each in self._branch_points if each > position]

    def _publish_page(self, page: int, token_ids: array[int]) -> None:
        self._pool.publish(
            page, page_contents(self._root_key, token_ids, self._page_size)[-1].content
        )

    def _release(self, pages: list[int]) -> None:
        while pages:
            self._pool.release(pages.pop())
