"""The draft model proposer: a small model, with an engine core and a KV cache of its own."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from exserve.config.model import DEFAULT_DRAFT_TOKENS
from exserve.engine.core import EngineCore
from exserve.engine.scheduling.sequence import SequenceState
from exserve.engine.types import EngineCoreRequest


class DraftModelProposer:
    """Each draft is a short request, which finds all that went before it in the cache.

    So the model does nothing while no drafts are wanted, and catches up when they are. It samples
    with the sequence's own noise: where the two models agree, so do their samples.
    """

    default_num_tokens = DEFAULT_DRAFT_TOKENS["draft_model"]

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._context_len = core.limits.context_len
        self._cache_tokens = core.limits.num_pages * core.limits.page_size
        self._request_ids = itertools.count()

    def can_propose(self, sequence: SequenceState) -> bool:
        return not sequence.request.embeddings and len(sequence.token_ids) < self._context_len

    def propose(self, counts: Mapping[SequenceState, int]) -> list[list[int]]:
        drafts: dict[int, list[int]] = {}
        room = self._cache_tokens
        for request in itertools.starmap(self._request, counts.items()):
            drafts[request.id] = []
            # Sequences that evicted each other would be read again in every round.
            if (size := len(request.prompt_ids) + request.max_tokens) <= room:
                room -= size
                self._core.add_request(request)
        while not self._core.is_idle:
            for output in self._core.step():
                drafts[output.request_id] += output.token_ids
        return list(drafts.values())

    def _request(self, sequence: SequenceState, count: int) -> EngineCoreRequest:
        count = min(count, self._context_len - len(sequence.token_ids))
        return replace(
            sequence.request,
            id=next(self._request_ids),
            max_tokens=sequence.num_outputs + count,
            resumed_ids=tuple(sequence.token_ids[len(sequence.request.prompt_ids) :]),
            num_top_logprobs=None,
            wants_prompt_logprobs=False,
            processors=(),
            adapter=0,
        )
