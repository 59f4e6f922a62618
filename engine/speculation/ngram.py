"""The n-gram proposer (prompt lookup): it drafts what followed the latest tokens before."""

from array import array
from collections.abc import Mapping
from itertools import cycle, islice, takewhile

from exserve.config.model import DEFAULT_DRAFT_TOKENS
from exserve.engine.prompt_embeds import ROW_IDS
from exserve.engine.scheduling.sequence import SequenceState

NGRAM_SIZES = (8, 4, 3, 2)
"""The longest that matches wins."""


class NgramProposer:
    default_num_tokens = DEFAULT_DRAFT_TOKENS["ngram"]

    def can_propose(self, sequence: SequenceState) -> bool:
        return _continuation(sequence.token_ids, NGRAM_SIZES[-1]) is not None

    def propose(self, counts: Mapping[SequenceState, int]) -> list[list[int]]:
        return [propose_ngram(sequence.token_ids, count) for sequence, count in counts.items()]


def propose_ngram(token_ids: "array[int]", count: int) -> list[int]:
    for size in NGRAM_SIZES:
        if start := _continuation(token_ids, size):
            # A match near the end means that the text repeats, so its continuation does too.
            following = islice(cycle(token_ids[start : start + count]), count)
            return list(takewhile(lambda token_id: token_id < ROW_IDS.start, following))
    return []


def _continuation(token_ids: "array[int]", size: int) -> int | None:
    """The place after the latest earlier appearance of the last `size` tokens."""
    text, width = token_ids.tobytes(), token_ids.itemsize
    ngram, end = text[-size * width :], len(text) - width
    while (start := text.rfind(ngram, 0, end)) >= 0:
        if start % width == 0:
            return start // width + size
        end = start + len(ngram) - 1
    return None
