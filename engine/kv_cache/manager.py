"""The KV cache manager: it matches, allocates and frees pages for the scheduler."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

from exserve.engine.kv_cache.host_pool import HostBackedPool
from exserve.engine.kv_cache.pool import PagePool
from exserve.engine.kv_cache.spec import CacheGroup, PageTable, PrefixHit

PageTables = tuple[PageTable, ...]
"""A sequence's page table in each cache group."""

MIN_SHARED_TOKENS = 32
"""A shorter prefix is not worth a snapshot, or a step's wait."""
MAX_AHEAD_TOKENS = 8192
"""Of the pages that are swapped out ahead of time. Until they are evicted, both tiers hold them."""


class KVCacheManager:
    """All cache groups take their pages from one pool, and so share one memory budget."""

    def __init__(
        self, groups: Sequence[CacheGroup], num_pages: int, chunk_size: int, num_host_pages: int = 0
    ) -> None:
        num_ahead = pages_for_sequence(groups, min(2 * chunk_size, MAX_AHEAD_TOKENS), chunk_size)
        self.host = HostBackedPool(num_pages, num_host_pages, num_ahead) if num_host_pages else None
        self.pool = self.host or PagePool(num_pages)
        self.takes_snapshots = not all(group.spec.is_per_token for group in groups)
        self._groups = groups
        self._chunk_size = chunk_size

    def new_page_tables(self, salt: bytes) -> PageTables:
        return tuple(
            spec.new_page_table(self.pool, page_size, index.to_bytes(2) + salt)
            for index, (spec, page_size) in enumerate(self._groups)
        )

    def admit(
        self,
        tables: PageTables,
        reusable_ids: array[int],
        num_tokens: int,
        branch_points: Iterable[int] = (),
    ) -> int | None:
        """Take pages for `num_tokens`, or else take nothing and return `None`.

        Returns how many of `reusable_ids` the prefix cache held.
        """
        pool, (hits, longest) = self.pool, _common_hit(tables, reusable_ids)
        counts = [
            table.num_pages_to_start(hit, num_tokens, self._chunk_size)
            for table, hit in zip(tables, hits, strict=True)
        ]
        shared = [page for hit in hits for page in hit.shared]
        if (num_taken := sum(counts) - sum(not pool.is_free(p) for p in shared)) > pool.num_free:
            return None
        # Sources are held until their turn, or an earlier group might be given one.
        num_free = pool.num_free
        for page in *shared, *(hit.source for hit in hits if hit.source is not None):
            pool.hold(page)
        pool.prepare(max(num_taken - (num_free - pool.num_free), 0))
        num_cached = hits[0].num_tokens
        # Where this prompt parts from an earlier one, a third is likely to part too.
        parting = [longest] if longest - num_cached >= MIN_SHARED_TOKENS else []
        points = sorted({*branch_points, *parting})
        for table, hit, count in zip(tables, hits, counts, strict=True):
            if copy := table.start(hit._replace(shared=pool.swap_in(hit.shared)), count, points):
                pool.add_copy(copy)
        return num_cached

    def is_swapping(self, tables: PageTables) -> bool:
        """Whether a step with this sequence would wait for swaps to or from its pages."""
        swapping = self.host.swapping if self.host else set()
        return any(not swapping.isdisjoint(table.pages) for table in tables)

    def allocate(self, tables: PageTables, start: int, end: int) -> int | None:
        """Make room for a row of these positions, and return its end, which may come sooner.

        Returns `None` if the pool ran out.
        """
        for table in tables:
            end = table.row_end(start, end)
        for table in tables:
            if not table.allocate(start, end):
                return None
        return end

    def allocate_drafts(self, tables: PageTables, start: int, end: int) -> bool:
        return all(table.allocate_drafts(start, end) for table in tables)

    def free(self, tables: PageTables, token_ids: array[int], num_computed: int) -> None:
        """What they hold stays in the prefix cache."""
        for table in tables:
            table.publish_last(token_ids, num_computed)
            table.free()

    def can_rewind(self, tables: PageTables, num_computed: int, num_kept: int) -> bool:
        """Whether a sequence with `num_computed` tokens can go back to `num_kept` in place."""
        return all(table.earliest_rewind(num_computed) <= num_kept for table in tables)

    def would_fit(self, num_tokens: int, beside: Iterable[PageTables]) -> bool:
        """Whether a new sequence would have room if only these others kept their pages."""
        kept = {page for tables in beside for table in tables for page in table.pages}
        num_needed = pages_for_sequence(self._groups, num_tokens, self._chunk_size)
        return num_needed + len(kept) <= self.pool.num_free + self.pool.num_used


def pages_for_sequence(groups: Iterable[CacheGroup], num_tokens: int, chunk_size: int) -> int:
    return sum(spec.num_pages(num_tokens, page_size, chunk_size) for spec, page_size in groups)


def _common_hit(tables: PageTables, token_ids: array[int]) -> tuple[list[PrefixHit], int]:
    """The longest prefix from which every group can continue, and the longest that one holds.

    A window needs its last pages, and a state a snapshot, so each may shorten the others' hit.
    """
    hits: dict[PageTable, PrefixHit] = {}
    longest = 0
    ordered = sorted(tables, key=lambda table: not table.keeps_whole_prefix)
    while stale := [t for t in ordered if t not in hits or hits[t].num_tokens != len(token_ids)]:
        hits[stale[0]] = hit = stale[0].match(token_ids)
        token_ids, longest = token_ids[: hit.num_tokens], max(longest, hit.num_tokens)
    return [hits[table] for table in tables], longest
