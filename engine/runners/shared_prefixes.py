"""The host's part of cascade attention: which decodes read their first pages together.

Rows share pages after a hit in the prefix cache, and a sequence's draft tokens share all of theirs.
The tables form a tree, and a row joins at most one group: a subtree, less any groups inside it that
save more by themselves. Savings are counted in keys that need not be read.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exserve.engine.kv_cache.pool import common_prefix_length
from exserve.engine.kv_cache.storage import KernelPages
from exserve.engine.runners.page_tables import PAGE_BYTES
from exserve.engine.scheduling.output import ScheduledRequest

NUM_LINES = 4
"""Of `AttentionMetadata.shared_prefixes`."""
ROWS_PER_READ = 16
"""About as many as a kernel's tile holds."""
ROW_COST = 640
"""Merging a row's two parts takes about as long as reading this many keys from the L2 cache."""
MIN_SAVING = 4096
"""Of a whole step."""


class _Group(NamedTuple):
    first: int
    end: int
    """The sorted rows that it spans, with those of the groups inside it."""
    size: int
    num_keys: int
    saving: int


def write_shared_prefixes(
    lines: NDArray[np.int32], tables: Sequence[bytes], starts: NDArray[np.int32], pages: KernelPages
) -> None:
    """Fill in `AttentionMetadata.shared_prefixes`, from the decodes' tables and positions."""
    lines[:] = 0
    if len({table[:PAGE_BYTES] for table in tables}) == len(tables):
        return
    if np.maximum(starts[: len(tables)] - ROW_COST, 0).sum() < MIN_SAVING:  # No row saves more.
        return
    by_table = sorted(range(len(tables)), key=tables.__getitem__)
    ordered, order = [tables[row] for row in by_table], np.array(by_table)
    num_pages = np.array(list(map(_num_common_pages, ordered, ordered[1:])))
    # A table may go on past its row's token, as that of a sequence with drafts does.
    most = starts[order] // pages.num_tokens
    common = np.minimum(num_pages * pages.num_per_page, np.minimum(most[:-1], most[1:]))
    groups = _best_groups((common * pages.num_tokens).tolist())
    if not groups or sum(group.saving for group in groups) < MIN_SAVING:
        return
    labels = np.full(len(order), len(groups))
    for label, group in reversed(list(enumerate(groups))):
        labels[group.first : group.end] = label
    _, _, sizes, nums_keys, _ = np.array(groups).T
    rows, lengths = order[labels.argsort(kind="stable")[: sizes.sum()]], nums_keys.repeat(sizes)
    lines[0, rows] = lengths
    ranks = np.arange(len(rows)) - (sizes.cumsum() - sizes).repeat(sizes)
    lines[1:, : len(rows)] = lengths, rows, ranks


def write_later_drafts(
    counts: NDArray[np.int32], decodes: Sequence[ScheduledRequest], nums_shared: list[int]
) -> None:
    """Fill in `AttentionMetadata.nums_later_drafts`."""
    later = [0] * len(decodes)
    for row in range(len(decodes) - 1, 0, -1):
        if decodes[row].draft_ids and nums_shared[row] == nums_shared[row - 1]:
            later[row - 1] = later[row] + 1
    counts[: len(later)], counts[len(later) :] = later, 0


@lru_cache(maxsize=2048)
def _num_common_pages(first: bytes, second: bytes) -> int:
    """Most neighbours are the same as in the last step, and bytes remember their hashes."""
    return common_prefix_length(first, second)


def _best_groups(common: list[int]) -> list[_Group]:
    """Each after those inside it. common: the keys that each sorted row shares with the next."""
    groups: list[_Group] = []
    # The subtrees that are still open: their keys, first rows and first groups.
    stack = [(0, 0, 0)]
    for end, num_next in enumerate([*common, 0], 1):
        if num_next == stack[-1][0]:
            continue
        first, first_group = end - 1, len(groups)
        while stack[-1][0] > num_next:
            num_keys, first, first_group = stack.pop()
            groups[first_group:] = _regroup(groups[first_group:], first, end, num_keys)
        if stack[-1][0] < num_next:
            stack.append((num_next, first, first_group))
    return groups


def _regroup(inner: list[_Group], first: int, end: int, num_keys: int) -> list[_Group]:
    """The groups of a subtree, from those of its children."""
    size, lost, kept = end - first, 0, []
    for group in inner:
        if group.saving > group.size * (num_keys - num_keys // ROWS_PER_READ - ROW_COST):
            size -= group.size
            kept.append(group)
        else:
            lost += group.saving
    saving = (size - -(-size // ROWS_PER_READ)) * num_keys - size * ROW_COST
    return [*kept, _Group(first, end, size, num_keys, saving)] if saving > lost else inner
