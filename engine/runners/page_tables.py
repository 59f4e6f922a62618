"""The rows' page tables, which stay on the device. A step uploads only their new entries."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exserve.engine.kv_cache.storage import KernelPages
from exserve.engine.scheduling.output import ScheduledRequest

PAGE_BYTES = np.dtype(np.int32).itemsize
"""Of a page's number, in a table's *contents*."""


class TableChanges(NamedTuple):
    """What turns the device's tables into those of a step's rows."""

    rows: Sequence[ScheduledRequest]
    contents: dict[int, list[bytes]]
    """By cache group, each row's table as int32."""
    arrays: tuple[NDArray[np.integer], ...]
    """To upload: each row's former row if any has moved, and the new entries' places and values."""


class PageTables:
    """Of kernel pages, for the groups that hold tokens. They lie side by side in one tensor."""

    def __init__(
        self,
        groups: Sequence[KernelPages | None],
        max_rows: int,
        context_len: int,
        device: torch.device,
    ) -> None:
        self._groups = {index: group for index, group in enumerate(groups) if group}
        widths = [-(-context_len // group.num_tokens) for group in self._groups.values()]
        firsts = [0, *accumulate(-(-width // 4) * 4 for width in widths)]  # 16-byte aligned
        self._all = torch.zeros(max_rows, firsts[-1], dtype=torch.int32, device=device)
        self._columns = {
            index: np.arange(first, first + width)
            for index, first, width in zip(self._groups, firsts, widths, strict=False)
        }
        self.tables = {
            index: self._all[:, first : first + width]
            for index, first, width in zip(self._groups, firsts, widths, strict=False)
        }
        self._held: TableChanges | None = None
        """The last that were applied."""

    def compare(self, rows: Sequence[ScheduledRequest]) -> TableChanges:
        """Each row starts from its request's row in the last step, if it had one."""
        held = self._held or TableChanges((), {index: [] for index in self._groups}, ())
        sources = _former_rows(rows, held.rows)
        contents: dict[int, list[bytes]] = {}
        places, values = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for index, group in self._groups.items():
            # A source of -1 finds the empty table at the end.
            held_tables = [*(row.page_tables[index] for row in held.rows), None]
            held_contents = [*held.contents[index], b""]
            contents[index] = own = [held_contents[source] for source in sources]
            for place, (row, source) in enumerate(zip(rows, sources, strict=True)):
                if row.page_tables[index] is held_tables[source]:
                    continue
                pages = np.asarray(row.page_tables[index], np.int32)
                before, own[place] = own[place], pages.tobytes()
                if own[place] == before:
                    continue
                num_kept = len(before) // PAGE_BYTES if own[place].startswith(before) else 0
                (entries,) = group.of(pages[None, num_kept:])
                columns = self._columns[index][num_kept * group.num_per_page :][: len(entries)]
                places.append(place * self._all.shape[1] + columns)
                values.append(entries[: len(columns)].astype(np.int32))
        has_moved = any(source not in (place, -1) for place, source in enumerate(sources))
        moves = np.array(sources if has_moved else (), np.int64).clip(min=0)
        return TableChanges(rows, contents, (moves, np.concatenate(places), np.concatenate(values)))

    def apply(self, changes: TableChanges, *uploaded: Tensor | None) -> None:
        """uploaded: the changes' arrays, or `None` for those that are empty."""
        sources, places, values = uploaded
        self._held = None  # If a launch fails, the next step uploads everything.
        if sources is not None:
            self._all[: len(sources)] = self._all.index_select(0, sources)
        if places is not None and values is not None:
            self._all.view(-1).index_copy_(0, places, values)
        self._held = changes._replace(rows=tuple(changes.rows))


def _former_rows(rows: Sequence[ScheduledRequest], former: Sequence[ScheduledRequest]) -> list[int]:
    """For each row, one that was its request's, or else -1."""
    request_ids, former_ids = ([row.request_id for row in each] for each in (rows, former))
    if request_ids == former_ids[: len(rows)]:
        return list(range(len(rows)))
    places = {request_id: place for place, request_id in enumerate(former_ids)}
    return [places.get(request_id, -1) for request_id in request_ids]


def find_slots(
    group: KernelPages,
    tables: Sequence[Sequence[int]],
    positions: NDArray[np.int32],
    ends: NDArray[np.integer],
    num_decodes: int,
) -> NDArray[np.integer]:
    """Each token's slot. ends: where each row's tokens end among the positions."""
    indices, offsets = np.divmod(positions, group.num_tokens * group.num_per_page)
    pages = np.empty_like(positions)
    of_decodes = zip(tables, indices[:num_decodes].tolist(), strict=False)
    pages[:num_decodes] = [table[index] for table, index in of_decodes]
    first = num_decodes
    for table, end in zip(tables[num_decodes:], ends[num_decodes:].tolist(), strict=True):
        pages[first:end], first = np.asarray(table, np.int32)[indices[first:end]], end
    slots: NDArray[np.integer] = group.firsts(pages) * group.num_tokens + offsets
    return slots
