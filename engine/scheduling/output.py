"""One step's work, as the scheduler hands it to a runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class PageCopy(NamedTuple):
    """Pages of the host cache are numbered after the device's. A copy with one is a *swap*."""

    source: int
    target: int


class LoraLoad(NamedTuple):
    slot: int
    adapter: int
    """0 empties the slot."""


class UnverifiedDrafts(NamedTuple):
    """A sequence's drafts in the last step, which the host has not read yet.

    Its rows are scheduled as if none were accepted. The runner moves them on by those that are.
    """

    run: int
    """Where the device has the number of accepted ones."""
    num_drafts: int


class ScheduledRequest(NamedTuple):
    """A row of the batch: a run of one sequence's tokens, with logits for the last of them."""

    request_id: int
    start: int
    """The position of the first token; the KV cache holds all before it."""
    token_ids: Sequence[int]
    """An id of `~i` stands for the previous step's sample `i`, which is still on the device.

    Only one token of a step may stand for each sample.
    """
    page_tables: tuple[Sequence[int], ...]
    """The sequence's pages in each cache group. A table that changes must be a new object."""
    adapter: int = 0
    """0 for none, or else the number of one that is in a slot."""
    draft_ids: tuple[int, ...] = ()
    """The draft tokens that the row assumes; the last is its own token.

    A draft head leaves its drafts on the device in place of the samples, so they too may be `~i`.
    """
    unverified: UnverifiedDrafts | None = None
    prompt_logprob_ids: Sequence[int] = ()
    """The prompt tokens that follow the row's first positions, where their logprobs are wanted."""
    num_top_logprobs: int = 0
    embeddings: tuple[tuple[int, NDArray[np.floating]], ...] = ()
    """Vectors that replace the embeddings of the row's tokens, each run after its offset."""
    wants_hidden_state: bool = False
    rope_shift: int = 0
    """M-RoPE: what RoPE adds to its positions, since an image takes fewer of those than tokens."""
    rope_positions: NDArray[np.int32] | None = None
    """M-RoPE: [tokens, frequencies] in place of that, for a row that holds some of an image."""
    blocks: tuple[tuple[int, int], ...] = ()
    """The first and the end offset of each run of tokens that attend to each other both ways."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def latest_end(self) -> int:
        return self.end + (self.unverified.num_drafts if self.unverified else 0)


@dataclass(frozen=True)
class SchedulerOutput:
    rows: tuple[ScheduledRequest, ...]
    """Decodes come first, and then prefills.

    Each draft token is a decode of its own, which reads the keys of the rows before it.
    """
    copies: tuple[PageCopy, ...] = ()
    """To be made in this order, before the forward pass uses their pages."""
    has_drafts: bool = False
    lora_loads: tuple[LoraLoad, ...] = ()
