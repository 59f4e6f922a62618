"""What a kind of cache declares: the memory of its pages, and how a sequence uses them.

A new kind, such as a sliding window or a recurrent state, is one file with a subclass of each.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from exserve.engine.kv_cache.pool import PagePool, page_key
from exserve.engine.scheduling.output import PageCopy

if TYPE_CHECKING:
    import torch

    from exserve.kernels.backend import Backend


@dataclass(frozen=True)
class KVCacheSpec(ABC):
    """One layer's cache. The scheduler, the runner and `doctor` all go by it."""

    is_per_token: ClassVar[bool] = True
    """Whether a page holds a run of tokens. If not, it holds a whole state."""
    sets_group_size: ClassVar[bool] = True
    """A draft head's lone layer does not, or every other layer would need a page table too."""

    @abstractmethod
    def meta_page(self, backend: Backend, dtype: torch.dtype) -> torch.Tensor:
        """A page as the kernels see it, on the meta device.

        That of tokens is `[planes, tokens, ...]`, where keys and values are a plane each.
        """

    @abstractmethod
    def num_pages(self, num_tokens: int, page_size: int, chunk_size: int) -> int:
        """The most pages that a sequence of this length needs at once."""

    @abstractmethod
    def new_page_table(self, pool: PagePool, page_size: int, salt: bytes) -> PageTable: ...

    def pages_in_use(
        self, entries: Sequence[int], start: int, end: int, page_size: int
    ) -> Sequence[int]:
        """Of `PageTable.entries`, the pages that the row of these positions reads or writes."""
        return entries[: -(-end // page_size)]


class CacheGroup(NamedTuple):
    """Layers of one spec that share a page table."""

    spec: KVCacheSpec
    page_size: int
    """In tokens. Pages are alike in bytes, so a group whose tokens are smaller fits more."""


class PrefixHit(NamedTuple):
    """What the prefix cache holds of a sequence."""

    num_tokens: int
    shared: tuple[int, ...] = ()
    """Pages that the sequence will only read."""
    source: int | None = None
    """A page that it will also write, and so takes a copy of."""
    key: bytes = b""
    """The hash of the tokens before those of `source`."""


class PageTable(ABC):
    """One sequence's pages in one cache group."""

    keeps_whole_prefix: ClassVar[bool] = True
    """Whether every prefix of a hit is a hit too."""

    def __init__(self, pool: PagePool, page_size: int, salt: bytes) -> None:
        self.pages: list[int] = []
        """Those that it holds."""
        self._pool = pool
        self._page_size = page_size
        self._root_key = page_key(salt)

    @abstractmethod
    def match(self, token_ids: array[int]) -> PrefixHit:
        """The longest cached prefix of these tokens from which a sequence could continue."""

    def start(self, hit: PrefixHit, num_pages: int, branch_points: list[int]) -> PageCopy | None:
        """Take over the hit's pages, which are held already, and add more until it has so many.

        branch_points: in order, the positions at which later prompts are likely to part from it.
        """
        self.pages = list(hit.shared)
        if hit.source is not None:
            self._pool.release(hit.source)
        self._grow(num_pages)
        return None if hit.source is None else PageCopy(hit.source, self.pages[len(hit.shared)])

    @abstractmethod
    def num_pages_to_start(self, hit: PrefixHit, num_tokens: int, chunk_size: int) -> int:
        """What a sequence of this length takes when it is admitted, shared pages included."""

    def row_end(self, start: int, end: int) -> int:
        """Where a row for these positions must end."""
        return end

    @abstractmethod
    def allocate(self, start: int, end: int) -> bool:
        """Make room for a step that computes these positions, or say that the pool ran out."""

    def allocate_drafts(self, start: int, end: int) -> bool:
        """The same for draft tokens, which follow a decode in its step and may be rejected."""
        return self.allocate(start - 1, end)

    def reserve(self, start: int, end: int) -> bool:
        """Make room for a step that lies anywhere among these positions, if it may."""
        return self.allocate(start, end)

    @abstractmethod
    def entries(self, start: int, end: int) -> Sequence[int]:
        """What the kernels are told for the row of these positions, once it has room."""

    def draft_entries(self, start: int, end: int) -> Sequence[int]:
        """The same for a draft token."""
        return self.entries(start, end)

    @abstractmethod
    def publish(self, token_ids: array[int], num_final: int, num_computed: int) -> None:
        """Offer the prefix cache what is computed and depends on final tokens alone."""

    def publish_last(self, token_ids: array[int], num_computed: int) -> None:
        """The sequence is about to free its pages, so nothing in them will change."""
        self.publish(token_ids, len(token_ids), num_computed)

    @abstractmethod
    def earliest_rewind(self, num_computed: int) -> int:
        """The fewest tokens that the sequence can go back to without being computed again."""

    def free(self) -> None:
        # Last page first, so that a suffix is evicted before the prefix that it hangs from.
        while self.pages:
            self._pool.release(self.pages.pop())

    def _grow(self, num_pages: int) -> bool:
        while len(self.pages) < num_pages:
            if not self._pool.num_free:
                return False
            self.pages.append(self._pool.allocate())
        return True


def group_layers(specs: Sequence[KVCacheSpec]) -> tuple[tuple[KVCacheSpec, ...], list[int]]:
    """The spec of each cache group, and the group of each layer.

    As in vLLM, no group has more layers than the rarest kind, so that the groups' pages are alike
    in size and can come from one pool. But one layer more does not get a group to itself, where
    that would be nearly empty.
    """
    counts = Counter(spec for spec in specs if spec.sets_group_size).values()
    size, seen = min(counts), Counter[KVCacheSpec]()
    size += size >= 8 and size + 1 in counts
    groups: dict[tuple[KVCacheSpec, int], int] = {}
    indices = []
    for spec in specs:
        indices.append(groups.setdefault((spec, seen[spec] // size), len(groups)))
        seen[spec] += 1
    return tuple(spec for spec, _ in groups), indices
