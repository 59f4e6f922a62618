"""Rows that were scheduled before the host knew how many of the last step's drafts are accepted.

The host writes each of their fields for every outcome, and the device picks one.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from exserve.engine.kv_cache.storage import KernelPages
from exserve.engine.runners.page_tables import find_slots
from exserve.engine.scheduling.output import ScheduledRequest


def list_outcomes(
    groups: Sequence[KernelPages | None],
    positions: int,
    seq_lens: int,
    slots: Sequence[int],
    rows: Sequence[ScheduledRequest],
) -> tuple[NDArray[np.integer], ...]:
    """Each word's place, its run, and its values. All are empty if no row has unverified drafts.

    positions, seq_lens and each group's slots: where those fields begin in a step's buffer.
    """
    found = [(index, row, row.unverified) for index, row in enumerate(rows) if row.unverified]
    if not found:
        return (np.empty(0, np.int64),) * 3
    numbers = [(i, row.start, row.rope_shift, each.run, each.num_drafts) for i, row, each in found]
    indices, starts, shifts, own_runs, nums_drafts = np.array(numbers, np.int64).T
    width = nums_drafts.max() + 1
    moved = (starts[:, None] + np.minimum(np.arange(width), nums_drafts[:, None])).astype(np.int32)
    # Decodes come first, so a row's number is also its token's.
    words = [(positions + indices, own_runs, moved + shifts[:, None])]
    words.append((seq_lens + indices, own_runs, moved + 1))
    for number, group in enumerate(groups):
        if group:
            tables = [row.page_tables[number] for _, row, _ in found for _ in range(width)]
            own = find_slots(group, tables, moved.ravel(), indices[:0], len(tables))
            words.append((slots[number] + indices, own_runs, own))
    places, runs, values = (np.concatenate(each, axis=None) for each in zip(*words, strict=True))
    return places, runs, values.astype(np.int32)


def pick_outcomes(
    buffer: Tensor, nums_accepted: Tensor, places: Tensor, runs: Tensor, values: Tensor
) -> None:
    outcomes = nums_accepted.index_select(0, runs)[:, None]
    buffer.index_copy_(0, places, values.view(len(places), -1).gather(1, outcomes)[:, 0])
