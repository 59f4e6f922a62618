"""The proposer of a draft head, MTP or EAGLE-3: one CUDA graph, which follows a step's sampling.

The host does not know yet how many of that step's drafts are accepted. So it writes the head's
inputs for every outcome, and the graph compares the samples with the drafts and picks one. It
leaves that outcome with the runner, which places the next step's rows by it.

The head writes its keys after the sequence's own, where the next step overwrites them. Each row
has a few scratch pages, which continue its page table.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exserve.config.model import DEFAULT_DRAFT_TOKENS, MAX_DRAFT_TOKENS
from exserve.engine.kv_cache.storage import LayerCache
from exserve.engine.layers.base import ForwardBatch
from exserve.engine.models.mtp import KEYS_LAYER, STATE_LAYER, DraftingDecoder
from exserve.engine.runners.base import Runner
from exserve.engine.runners.cuda_graphs import GraphPool
from exserve.engine.runners.model_runner import ModelRunner
from exserve.engine.runners.transfer import download, mark, upload, upload_into
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.sampling.sampler import kernel_settings, noise_keys
from exserve.engine.scheduling.sequence import SequenceState
from exserve.engine.speculation.speculator import SampledRun
from exserve.kernels.metadata import AttentionMetadata

ROW_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
TOKEN_SIZES = (1, 2, 3, 4, 6, 8, 16)
"""There is a graph for each pair of sizes that is below the limits, and for the limits."""
RECENT_TOKENS = 128
"""So many of each sequence's tokens decide whether the head drafts from the common tokens alone."""
_NO_DRAFT = -2
"""No sample equals it, since a failed one is -1."""


def scratch_tokens(kernel_page_size: int) -> int:
    """A row's scratch slots: whole kernel pages, for the one that it copies and for its drafts."""
    return (1 + -(-MAX_DRAFT_TOKENS // kernel_page_size)) * kernel_page_size


class _Row(NamedTuple):
    sampling: SamplingParams
    position: int
    """Of its first sample's token."""
    first_sample: int
    draft_ids: tuple[int, ...]
    pages: Sequence[int]
    state_page: int


class _Inputs(NamedTuple):
    """Views of one buffer. A row has an outcome for each number of accepted drafts."""

    samples: Tensor  # [rows, outcomes + 1]: which sample is then the row's last token
    draft_ids: Tensor  # [rows, outcomes]: the draft that this sample has to match
    first_pages: Tensor  # [2, rows]: the source and target of a copy
    noise_keys: Tensor  # [drafts, rows * outcomes]
    fields: Tensor  # [2 + drafts * 3, rows * outcomes]: a state's place; positions, slots, lengths
    settings: Tensor  # [rows, 4]

    @classmethod
    def allocate(
        cls, num_rows: int, num_tokens: int, device: torch.device
    ) -> tuple[Tensor, "_Inputs"]:
        """With rows in fours, every vector that a kernel takes is 16-byte aligned."""
        outcomes = num_rows, num_tokens + 1
        layout = [
            ((num_rows, num_tokens + 2), torch.int64),
            (outcomes, torch.int32),
            ((2, num_rows), torch.int64),
            ((num_tokens, math.prod(outcomes)), torch.int64),
            ((2 + 3 * num_tokens, math.prod(outcomes)), torch.int32),
            ((num_rows, 4), torch.float32),
        ]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layout]
        buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        parts = zip(buffer.split(sizes), layout, strict=True)
        return buffer, cls(*(part.view(dtype).view(shape) for part, (shape, dtype) in parts))


class HeadProposer:
    """The head samples with the sequence's own noise, temperature, top-k, top-p and min-p."""

    default_num_tokens = DEFAULT_DRAFT_TOKENS["head"]
    max_rare_share = 0.1
    """Past this, the drafts that the common tokens miss would cost more than the whole LM head."""

    @torch.inference_mode()
    def __init__(
        self, runner: Runner, vocab_size: int, max_tokens: int | None, max_rows: int
    ) -> None:
        assert isinstance(runner, ModelRunner)
        assert isinstance(runner.model, DraftingDecoder)
        self._model, self._sampled_ids = runner.model, runner.sampled_ids
        self._nums_accepted = runner.nums_accepted
        self.num_common_tokens = runner.model.num_common_tokens
        limits, device = runner.limits, runner.model.device
        self._vocab_size, self._context_len = vocab_size, limits.context_len
        max_rows = min(max_rows, limits.max_batch_size)
        max_tokens = max_tokens or self.default_num_tokens
        self._keys, self._state_group = runner.cache[KEYS_LAYER], runner.cache[STATE_LAYER].group
        self._states = runner.model.state_pages(runner.cache)
        kernel_pages = self._model.cache_layout.kernel_pages[self._keys.group]
        assert kernel_pages is not None
        self._kernel_pages, size = kernel_pages, kernel_pages.num_tokens
        pages = limits.num_pages + np.arange(limits.num_scratch_pages, dtype=np.int32)
        width = scratch_tokens(size) // size
        self._scratch = kernel_pages.of(pages[None])[0, : max_rows * width].reshape(max_rows, width)

        num_rows = max_rows + -max_rows % 4
        buffer, views = _Inputs.allocate(num_rows, max_tokens, torch.device("cpu"))
        self._host_buffer, self._host = buffer.numpy(), [each.numpy() for each in views]
        self._buffer, self._inputs = _Inputs.allocate(num_rows, max_tokens, device)
        # Always as wide, so that the kernels are compiled once.
        table_width = -(-limits.context_len // size) + width
        self._table = torch.zeros(num_rows, table_width, dtype=torch.int32, device=device)
        self._cu_seqlens_q = torch.arange(num_rows + 1, dtype=torch.int32, device=device)
        self._rows = torch.arange(num_rows, device=device)

        self._graphs: dict[tuple[int, int, bool], tuple[Callable[[], None], Tensor]] = {}
        if self._model.wants_graph(max_rows):
            self._states[limits.num_pages].zero_()
            self._write([_Row(SamplingParams(), 1, 0, (), pages[-1:].tolist(), limits.num_pages)])
            self._capture(_sizes(ROW_SIZES, max_rows), _sizes(TOKEN_SIZES, max_tokens))

    def can_propose(self, sequence: SequenceState) -> bool:
        return not sequence.request.embeddings

    @torch.inference_mode()
    def launch(self, runs: Sequence[SampledRun], num_tokens: int) -> Callable[[], list[int]]:
        self._write([self._row(*run) for run in runs])
        only_common = self._are_common([run.sequence for run in runs])
        holding = (
            each
            for each in self._graphs
            if each[0] >= len(runs) and each[1] >= num_tokens and each[2] == only_common
        )
        if shape := min(holding, default=None):
            replay, drafts = self._graphs[shape]
            replay()
        else:
            drafts = self._draft(len(runs), num_tokens, only_common)
        token_ids = self._sampled_ids[: len(runs) * (1 + num_tokens)]
        token_ids.view(len(runs), -1).copy_(drafts[: len(runs), : 1 + num_tokens])
        host_ids, wait_for_device = download(token_ids), mark(self._model.device)

        def wait() -> list[int]:
            wait_for_device()
            return host_ids.tolist()

        return wait

    def _capture(self, row_sizes: Sequence[int], token_sizes: Sequence[int]) -> None:
        pool, sizes = GraphPool(), sorted(product(row_sizes, token_sizes), reverse=True)
        for only_common in (False, True) if self.num_common_tokens else (False,):
            for size in sizes:
                self._graphs[*size, only_common] = pool.capture(
                    partial(self._draft, *size, only_common)
                )

    def _are_common(self, sequences: Sequence[SequenceState]) -> bool:
        if not self.num_common_tokens:
            return False
        recent = np.concatenate([each.token_ids[-RECENT_TOKENS:] for each in sequences])
        return bool(
            np.count_nonzero(recent >= self.num_common_tokens) / len(recent) <= self.max_rare_share
        )

    def _row(self, sequence: SequenceState, first_sample: int, draft_ids: tuple[int, ...]) -> _Row:
        position, tables = sequence.num_computed, sequence.page_tables
        pages, (state_page,) = tables[self._keys.group].pages, tables[self._state_group].pages
        return _Row(sequence.request.sampling, position, first_sample, draft_ids, pages, state_page)

    def _write(self, rows: Sequence[_Row]) -> None:
        """A graph's spare rows repeat the last, and write what it writes.

        A sequence's first token has no hidden state before it, so its key is left out. Its page is
        copied to scratch, where the first draft's key takes that slot. The keys' order does not
        matter to a decode, since they have been rotated.
        """
        size, (num_rows, num_outcomes) = self._kernel_pages.num_tokens, self._inputs.draft_ids.shape
        # Only the pages that the step has written, since the others may be under a swap.
        widths = [-(-(row.position + len(row.draft_ids)) // size) for row in rows]
        pages = np.zeros((len(rows), max(len(row.pages) for row in rows)), np.int32)
        draft_ids = np.full((len(rows), num_outcomes), _NO_DRAFT)
        for i, row in enumerate(rows):
            pages[i, : len(row.pages)] = row.pages
            draft_ids[i, : len(row.draft_ids)] = row.draft_ids
        own, after = self._kernel_pages.of(pages), self._scratch[:, 1:]
        table = np.zeros((len(rows), max(widths) + after.shape[1]), np.int32)
        for i, width in enumerate(widths):
            table[i, :width], table[i, width : width + after.shape[1]] = own[i, :width], after[i]
        source = np.minimum(np.arange(num_rows), len(rows) - 1)
        first_pages = table[source, 0], self._scratch[source, 0]
        table = table[source]
        table[:, 0] = first_pages[1]

        numbers = [(r.position, r.first_sample, len(r.draft_ids), r.state_page) for r in rows]
        starts, first_samples, nums_drafts, state_pages = np.array(numbers)[source].T[..., None]
        nums_accepted = np.minimum(np.arange(num_outcomes), nums_drafts)
        positions = starts + nums_accepted + np.arange(num_outcomes - 1)[:, None, None]
        places = positions - 1  # [drafts, rows, outcomes]
        places[0] = 0
        slots = table[np.arange(num_rows)[:, None], places // size] * size + places % size
        by_draft = np.hstack([np.minimum(positions, self._context_len - 1), slots, positions])
        states = np.broadcast_arrays(state_pages, positions[0] % self._states.shape[1])
        seeds = np.array([row.sampling.seed for row in rows], np.uint64)[source, None]
        values: tuple[NDArray[Any], ...] = (
            first_samples + np.minimum(np.arange(num_outcomes + 1), nums_drafts),
            draft_ids[source],
            np.array(first_pages),
            noise_keys(seeds, (positions + 1).astype(np.uint64)),
            np.concatenate([*states, by_draft], axis=None),
            kernel_settings([row.sampling for row in rows])[source],
        )
        for target, value in zip(self._host, values, strict=True):
            target[...] = value.reshape(target.shape)
        upload_into(self._buffer, self._host_buffer)
        self._table[:, : table.shape[1]] = upload(table, self._model.device)

    def _draft(self, num_rows: int, num_tokens: int, only_common: bool) -> Tensor:
        """Each row's last token and its drafts. Nothing here waits for the device."""
        model, inputs, cache = self._model, self._inputs, LayerCache(self._keys.pages, 0)
        sampled = self._sampled_ids[inputs.samples]
        # As on the host, a draft counts only if the sample after it has not failed.
        is_last = (sampled[:, :-1] != inputs.draft_ids) | (sampled[:, 1:] < 0)
        nums_accepted = is_last.view(torch.uint8).argmax(1)
        self._nums_accepted[:num_rows] = nums_accepted[:num_rows]
        outcomes = nums_accepted.add(self._rows, alpha=is_last.shape[1])
        token_ids = sampled.gather(1, nums_accepted[:, None])[:num_rows, 0].clamp_(min=0)
        keys, (state_pages, state_slots, *fields) = (
            each.gather(1, outcomes.expand(len(each), -1))[:, :num_rows]
            for each in (inputs.noise_keys, inputs.fields)
        )
        previous = self._states[state_pages, state_slots]
        sources, targets = inputs.first_pages[:, :num_rows]
        words = cache.pages.flatten(2).view(torch.int64)  # torch copies an element at a time.
        words[:, targets] = words[:, sources]

        drafts = [token_ids]
        for index in range(num_tokens):
            positions, slots, lengths = fields[3 * index : 3 * index + 3]
            metadata = AttentionMetadata(
                positions=positions,
                slot_mapping=slots,
                cu_seqlens_q=self._cu_seqlens_q[: num_rows + 1],
                seq_lens=lengths,
                page_table=self._table[:num_rows],
                num_decodes=num_rows,
                num_prefills=0,
                max_row_tokens=1,
                max_length=self._context_len,
            )
            batch = ForwardBatch(token_ids, None, (metadata,))
            logits, previous = model.predict(batch, previous, cache, only_common)
            settings = inputs.settings[:num_rows]
            token_ids = model.backend.sample(logits[:, : self._vocab_size], settings, keys[index])
            drafts.append(token_ids.clamp_(min=0))
        return torch.stack(drafts, 1)


def _sizes(usual: Sequence[int], limit: int) -> list[int]:
    return [*(size for size in usual if size < limit), limit]
