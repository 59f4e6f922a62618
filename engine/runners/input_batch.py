"""A step's rows, written into device buffers whose addresses never change."""

import operator
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exserve.engine.kv_cache.recurrent_state import StateEntries
from exserve.engine.kv_cache.sliding_window import SlidingWindowSpec
from exserve.engine.kv_cache.storage import KernelPages
from exserve.engine.layers.base import ForwardBatch, ImageBlock
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.outcomes import list_outcomes, pick_outcomes
from exserve.engine.runners.page_tables import PageTables, find_slots
from exserve.engine.runners.shared_prefixes import (
    NUM_LINES,
    write_later_drafts,
    write_shared_prefixes,
)
from exserve.engine.runners.transfer import upload, upload_into
from exserve.engine.scheduling.output import ScheduledRequest
from exserve.kernels.metadata import PADDING_SLOT, AttentionMetadata

_EXTRA_WORDS = 2**15
"""Room behind the fields for what varies in size. What does not fit is uploaded by itself."""


class BatchShape(NamedTuple):
    """All that a batch's kernel launches depend on."""

    num_tokens: int
    num_rows: int
    num_decodes: int
    num_prefills: int
    has_adapters: bool = False

    @classmethod
    def of(cls, rows: Sequence[ScheduledRequest]) -> Self:
        counts = [len(row.token_ids) for row in rows]
        num_decodes = counts.count(1)
        has_adapters = any(row.adapter for row in rows)
        return cls(sum(counts), len(rows), num_decodes, len(rows) - num_decodes, has_adapters)

    def holds(self, other: Self) -> bool:
        return all(map(operator.ge, self, other))


class InputBatch:
    """A step makes one upload: the fields of its tokens and rows, and its page tables' changes."""

    def __init__(
        self, limits: EngineLimits, groups: Sequence[KernelPages | None], device: torch.device
    ) -> None:
        """groups: `None` for a group of states, whose entries go to the kernels as they are."""
        self._groups, self._verifies_drafts = groups, limits.verifies_drafts
        self._max_rows = max_rows = limits.max_batch_size
        max_tokens = max_rows + limits.chunk_size
        self._page_tables = PageTables(groups, max_rows, limits.context_len, device)
        self._windowed = {
            index
            for index, group in enumerate(limits.cache_groups)
            if isinstance(group.spec, SlidingWindowSpec)
        }
        self.sampled_ids = torch.zeros(max_rows, dtype=torch.int32, device=device)
        """The latest samples, from which rows take the tokens that the host has not seen yet."""
        self.nums_accepted = torch.zeros(max_rows, dtype=torch.int64, device=device)
        # Behind the tokens, each sample has a spare place, where it goes if no token takes it.
        self._spare_places = max_tokens + np.arange(len(self.sampled_ids))

        sizes = [max_tokens, max_tokens + len(self.sampled_ids), max_tokens, max_rows + 1, max_rows]
        sizes += [max_tokens] * len(groups)
        num_lines, num_entries = NUM_LINES + limits.verifies_drafts, len(StateEntries._fields)
        sizes += [max_rows * (num_lines if each else num_entries) for each in groups]
        bounds = [0, *accumulate(map(_aligned, sizes))]
        self._num_fixed = bounds[-1]
        self._list_outcomes = partial(list_outcomes, groups, bounds[2], bounds[4], bounds[5:])
        self._host = np.zeros(bounds[-1] + _EXTRA_WORDS, np.int32)
        self._buffer = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        fields = [slice(first, first + size) for first, size in zip(bounds, sizes, strict=False)]
        self._host_fields = [self._host[field] for field in fields]
        self._fields = [self._buffer[field] for field in fields]

    def write(
        self, rows: Sequence[ScheduledRequest], shape: BatchShape | None = None
    ) -> ForwardBatch:
        """Upload the rows, padded to the given shape."""
        shape = shape or BatchShape.of(rows)
        counts = np.array([len(row.token_ids) for row in rows], np.int32)
        starts = np.array([row.start for row in rows], np.int32)
        adapters, token_ids, positions, cu_seqlens_q, seq_lens, *of_groups = self._host_fields
        flat_ids = array("i")
        for row in rows:
            flat_ids.extend(row.token_ids)
        num_rows, num_tokens = len(rows), len(flat_ids)
        ends, owners = counts.cumsum(), np.repeat(np.arange(num_rows), counts)
        real, padding = slice(num_tokens), slice(num_tokens, shape.num_tokens)

        token_ids[real], token_ids[padding] = flat_ids, 0
        cu_seqlens_q[1 : num_rows + 1], cu_seqlens_q[num_rows + 1 :] = ends, num_tokens
        seq_lens[:num_rows], seq_lens[num_rows:] = starts + counts, 0
        positions[real] = np.arange(num_tokens) + (seq_lens[:num_rows] - ends)[owners]
        positions[padding] = 0
        if shape.has_adapters:
            adapters[real] = np.array([row.adapter for row in rows], np.int32)[owners]
            adapters[padding] = 0

        changes = self._page_tables.compare(rows)
        num_decodes = int(np.logical_and.accumulate(counts == 1).sum())
        for index, group in enumerate(self._groups):
            slots, of_rows = of_groups[index :: len(self._groups)]
            # A group of states has no slots, but a router still tells padding by them.
            slots[real], slots[padding] = 0, PADDING_SLOT
            tables = [row.page_tables[index] for row in rows]
            if group is None:
                for_rows = of_rows.reshape(self._max_rows, -1)
                entries = np.array(tables, np.int32, ndmin=2)
                for_rows[: len(entries), : entries.shape[1]] = entries
                continue
            slots[real] = find_slots(group, tables, positions[real], ends, num_decodes)
            if index not in self._windowed:
                contents = changes.contents[index][:num_decodes]
                lines = of_rows.reshape(-1, self._max_rows)
                write_shared_prefixes(lines[:NUM_LINES], contents, starts, group)
                if self._verifies_drafts:
                    write_later_drafts(lines[-1], rows[:num_decodes], lines[0].tolist())
        if any(shifts := [row.rope_shift for row in rows]):  # Only now, since slots go by place.
            positions[real] += np.array(shifts, np.int32)[owners]

        extras = self._sample_targets(token_ids[real]), *self._list_outcomes(rows), *changes.arrays
        targets, places, runs, values, *of_tables = self._upload(*extras)
        max_length = int(seq_lens.max())
        if places is not None and runs is not None and values is not None:
            pick_outcomes(self._buffer[: self._num_fixed], self.nums_accepted, places, runs, values)
            max_length = max(row.latest_end for row in rows)
        if targets is not None:
            # A failed sample is -1. Its request is about to end, but must still index the
            # embedding, so it leaves the 0 that is there.
            self._fields[1].scatter_reduce_(0, targets, self.sampled_ids, "amax")
        self._page_tables.apply(changes, *of_tables)
        batch = self._batch(shape, int(counts.max(initial=0)), max_length)
        if any(row.embeddings for row in rows):
            return self._with_images(batch, rows, positions[real])
        return batch

    def _with_images(
        self, batch: ForwardBatch, rows: Sequence[ScheduledRequest], positions: NDArray[np.int32]
    ) -> ForwardBatch:
        """Such a step is never a CUDA graph, so these tensors may be new."""
        blocks, by_frequency = [], None
        starts = accumulate((len(row.token_ids) for row in rows), initial=0)
        for index, (row, start) in enumerate(zip(rows, starts, strict=False)):
            for first, end in row.blocks:
                blocks.append(ImageBlock(index, slice(start + first, start + end), row.start + end))
            if (own := row.rope_positions) is not None:
                if by_frequency is None:
                    by_frequency = np.repeat(positions[:, None], own.shape[1], axis=1)
                by_frequency[start : start + len(own)] = own
        uploaded = None if by_frequency is None else upload(by_frequency, self._buffer.device)
        moved = [index for index, row in enumerate(rows) if row.unverified]
        if uploaded is not None and moved:  # Only the device knows these decodes' positions.
            tokens = upload(np.array(moved), self._buffer.device)
            uploaded[tokens] = batch.groups[0].positions[tokens, None]
        return batch._replace(rope_positions=uploaded, image_blocks=tuple(blocks))

    def _sample_targets(self, token_ids: NDArray[np.int32]) -> NDArray[np.int64]:
        """Where each sample goes, or nothing if no token stands for one. Such tokens become 0."""
        places = np.flatnonzero(token_ids < 0)
        if not len(places):
            return places
        targets, samples = self._spare_places.copy(), ~token_ids[places]
        targets[samples], token_ids[places] = places, 0
        assert (targets[samples] == places).all()
        return targets

    def _upload(self, *extras: NDArray[np.integer]) -> list[Tensor | None]:
        """The fields, and behind them these int32 or int64 arrays. An empty one gives `None`."""
        end, device = self._num_fixed, self._buffer.device
        uploaded: list[Tensor | None] = []
        for extra in extras:
            words = slice(end, end + extra.nbytes // self._host.itemsize)
            if not len(extra):
                uploaded.append(None)
            elif words.stop > len(self._host):
                uploaded.append(upload(extra, device))
            else:
                self._host[words], end = extra.view(np.int32), _aligned(words.stop)
                dtype = torch.int64 if extra.dtype == np.int64 else torch.int32
                uploaded.append(self._buffer[words].view(dtype))
        upload_into(self._buffer[:end], self._host[:end])
        return uploaded

    def _batch(self, shape: BatchShape, max_row_tokens: int, max_length: int) -> ForwardBatch:
        adapters, token_ids, positions, cu_seqlens_q, seq_lens, *of_groups = self._fields
        tokens, rows = slice(shape.num_tokens), slice(shape.num_rows)
        metadata = partial(
            AttentionMetadata,
            positions=positions[tokens],
            cu_seqlens_q=cu_seqlens_q[: shape.num_rows + 1],
            seq_lens=seq_lens[rows],
            num_decodes=shape.num_decodes,
            num_prefills=shape.num_prefills,
            max_row_tokens=max_row_tokens,
            max_length=max_length,
        )
        groups = []
        for index, group in enumerate(self._groups):
            slots, of_rows = of_groups[index :: len(self._groups)]
            own = partial(metadata, slot_mapping=slots[tokens])
            if group is None:
                groups.append(own(page_table=of_rows.view(self._max_rows, -1)[rows]))
                continue
            lines = of_rows.view(-1, self._max_rows)
            groups.append(
                own(
                    page_table=self._page_tables.tables[index][rows],
                    shared_prefixes=lines[:NUM_LINES],
                    nums_later_drafts=lines[-1] if self._verifies_drafts else None,
                )
            )
        return ForwardBatch(
            token_ids[tokens], adapters[tokens] if shape.has_adapters else None, tuple(groups)
        )


def _aligned(num_words: int) -> int:
    """To 16 bytes."""
    return -(-num_words // 4) * 4
