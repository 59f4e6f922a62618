"""Logits processors: the interface through which a request constrains its own generation."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import reduce
from time import thread_time
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

TokenMask = NDArray[np.uint8]
"""A bit for each token, set if it may come next: token `i` is bit `i % 8` of byte `i // 8`."""


def pack_mask(allowed: NDArray[np.bool_]) -> TokenMask:
    return np.packbits(allowed, bitorder="little")


class LogitsProcessor(Protocol):
    """Narrows what one sequence may sample, and may take tokens back. It lives in the engine.

    One that wraps others lists them in `inner`, for `precompute_masks` to find their grammars.
    One that never takes tokens back defines `__copy__`, and its sequence then gets draft tokens:
    the copy goes on from the same place, and leaves the original as it is.
    """

    @property
    def num_held(self) -> int:
        """How many of the latest tokens it may still take back. Those are not yet sent."""

    def mask(self) -> TokenMask | None:
        """Called while the forward pass runs, with every earlier token already accepted.

        The mask has just enough bytes for the vocabulary, and is read before the next call.
        """

    def accept(self, token_id: int) -> int:
        """Note the next token. Returns how many tokens to take back, this one included."""

    def rewind(self, num_tokens: int) -> None:
        """Forget the latest tokens, whichever of the sequence's processors took them back."""


def allows(processor: LogitsProcessor, token_id: int) -> bool:
    return _is_allowed(processor.mask(), token_id)


def can_look_ahead(processor: LogitsProcessor) -> bool:
    inner = getattr(processor, "inner", ())
    return hasattr(processor, "__copy__") and all(map(can_look_ahead, inner))


def joint_mask(processors: Iterable[LogitsProcessor]) -> TokenMask | None:
    masks = [mask for each in processors if (mask := each.mask()) is not None]
    return reduce(np.bitwise_and, masks) if masks else None


def look_ahead(
    processors: Sequence[LogitsProcessor], draft_ids: Sequence[int], budget_s: float = math.inf
) -> list[TokenMask | None]:
    """The mask that would follow each draft token, up to the first token that is not allowed.

    Copies take the drafts, so one that leads to an error costs nothing but the drafts after it.
    No further draft is taken once that has cost `budget_s` of CPU time.
    """
    if not processors:
        return [None] * len(draft_ids)
    masks: list[TokenMask | None] = []
    deadline = thread_time() + budget_s
    with suppress(Exception):
        copies = [copy(each) for each in processors]
        mask = joint_mask(copies)
        for token_id in draft_ids:
            if not _is_allowed(mask, token_id) or thread_time() > deadline:
                break
            for each in copies:
                each.accept(token_id)
            mask = joint_mask(copies)
            masks.append(None if mask is None else mask.copy())
    return masks


def _is_allowed(mask: TokenMask | None, token_id: int) -> bool:
    return mask is None or bool(mask[token_id // 8] >> token_id % 8 & 1)


class LogitsProcessorSpec(Protocol):
    """A processor's settings: small enough to cross the socket with its request."""

    def build(self, vocabulary: Sequence[bytes], resumed_ids: Sequence[int]) -> LogitsProcessor:
        """Runs beside the engine's thread, so it may be slow as long as it releases the GIL.

        `vocabulary` is the same object in every call, and has no bytes for a special token.
        """


@dataclass(frozen=True)
class TokenHealing:
    """The prompt's last token is sampled again, from the tokens that begin with it."""

    candidates: bytes = field(repr=False)
    """Laid out as a `TokenMask`."""

    def build(self, vocabulary: Sequence[bytes], resumed_ids: Sequence[int]) -> LogitsProcessor:
        return _TokenHealingProcessor(np.frombuffer(self.candidates, np.uint8), len(resumed_ids))


class _TokenHealingProcessor:
    num_held = 0

    def __init__(self, candidates: TokenMask, num_outputs: int) -> None:
        self._candidates = candidates
        self._num_outputs = num_outputs

    def __copy__(self) -> LogitsProcessor:
        return _TokenHealingProcessor(self._candidates, self._num_outputs)

    def mask(self) -> TokenMask | None:
        return None if self._num_outputs else self._candidates

    def accept(self, token_id: int) -> int:
        self._num_outputs += 1
        return 0

    def rewind(self, num_tokens: int) -> None:
        self._num_outputs -= num_tokens


@dataclass(frozen=True)
class AnyOf:
    """A union: it allows what any of the options allows. None may take tokens back."""

    options: tuple[LogitsProcessorSpec, ...]

    def build(self, vocabulary: Sequence[bytes], resumed_ids: Sequence[int]) -> LogitsProcessor:
        processor = _AnyOfProcessor([option.build(vocabulary, ()) for option in self.options])
        for token_id in resumed_ids:
            processor.accept(token_id)
        return processor


@dataclass
class _Option:
    processor: LogitsProcessor
    num_tokens: int = 0
    """It falls behind at the first token that it does not allow, until that is taken back."""


class _AnyOfProcessor:
    num_held = 0

    def __init__(self, processors: Sequence[LogitsProcessor]) -> None:
        self._options = [_Option(processor) for processor in processors]
        self._num_tokens = 0

    def __copy__(self) -> LogitsProcessor:
        return _AnyOfProcessor([copy(each) for each in self.inner])

    @property
    def inner(self) -> list[LogitsProcessor]:
        return [option.processor for option in self._live()]

    def mask(self) -> TokenMask | None:
        masks = []
        for option in self._live():
            if (mask := option.processor.mask()) is None:
                return None
            masks.append(mask)
        return reduce(np.bitwise_or, masks)

    def accept(self, token_id: int) -> int:
        live = self._live()
        if len(live) > 1:
            live = [each for each in live if allows(each.processor, token_id)] or live
        for option in live:
            option.processor.accept(token_id)
            option.num_tokens += 1
        self._num_tokens += 1
        return 0

    def rewind(self, num_tokens: int) -> None:
        self._num_tokens -= num_tokens
        for option in self._options:
            if option.num_tokens > self._num_tokens:
                option.processor.rewind(option.num_tokens - self._num_tokens)
                option.num_tokens = self._num_tokens

    def _live(self) -> list[_Option]:
        return [option for option in self._options if option.num_tokens == self._num_tokens]
