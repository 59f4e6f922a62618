"""What goes into the engine core, and what comes out. It holds no text."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exserve.engine.processors import LogitsProcessorSpec
from exserve.engine.sampling.params import SamplingParams
from exserve.outputs import FinishReason

NO_TOWER = "it has no vision tower"
"""The usual reason why a model takes no images."""


@dataclass(frozen=True, eq=False)
class PromptEmbeds:
    """Vectors that the model reads in place of tokens' embeddings."""

    rows: NDArray[np.floating]
    """[tokens, hidden size], finite, and fp16 or fp32."""
    digest: bytes
    """A cryptographic hash of the rows' type, shape and values, or of the image that they show."""
    positions: NDArray[np.int32] | None = None
    """M-RoPE: [tokens, frequencies], counted from the position that follows the tokens before.
    The tokens after it continue from its greatest."""
    is_bidirectional: bool = False
    """Its tokens attend to each other both ways, so no prefill chunk may end among them."""


@dataclass(frozen=True, eq=False)
class ImageInput:
    """An image's file, which its sender has checked."""

    data: bytes = field(repr=False)
    is_low_detail: bool
    digest: bytes
    """A cryptographic hash of those two."""
    runs: tuple[int, ...]
    """The length of each run of tokens that it takes. Text may come between them."""


@dataclass(frozen=True)
class EngineCoreRequest:
    """One sequence to generate. Its sender has checked that it fits the model."""

    id: int
    prompt_ids: tuple[int, ...]
    """At least one id; with `max_tokens`, no more than the context."""
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    num_top_logprobs: int | None = None
    """`None` for no log-probabilities at all."""
    wants_prompt_logprobs: bool = False
    wants_hidden_state: bool = False
    """Whether to return that of the prompt's last token, after the final norm."""
    resumed_ids: tuple[int, ...] = ()
    """Output that was generated elsewhere. It counts as output, but is not sent again."""
    salt: bytes = b""
    """Whatever, besides the tokens, decides which cached pages the request may use."""
    processors: tuple[LogitsProcessorSpec, ...] = ()
    embeddings: tuple[tuple[int, PromptEmbeds], ...] = ()
    """Each after its position in `prompt_ids`, which holds a filler id for each of its rows."""
    images: tuple[tuple[tuple[int, ...], ImageInput], ...] = ()
    """Each after the positions of its runs. The engine turns them into `embeddings`."""
    tenant: str = ""
    priority: int = 0
    """Among a tenant's requests, lower goes first."""
    adapter: int = 0
    """0 for none, or else its number in the engine. `salt` must hold its digest."""
    token_type_ids: tuple[int, ...] = ()
    """For a cross-encoder: which text of the pair each token belongs to."""


class TokenLogprobs(NamedTuple):
    """A token's log-probability, and the likeliest (id, log-probability) pairs in its place."""

    logprob: float
    top: tuple[tuple[int, float], ...]


class PrefillStats(NamedTuple):
    """How a request's prefill went."""

    num_cached_tokens: int
    queue_s: float
    prefill_s: float
    prompt_logprobs: tuple[TokenLogprobs, ...]
    """With `wants_prompt_logprobs`, one for each prompt token but the first."""
    hidden_state: NDArray[np.float32] | None = None


class EngineCoreOutput(NamedTuple):
    """A request's progress in one step. The last has a `finish_reason` or an `error`."""

    request_id: int
    token_ids: tuple[int, ...] = ()
    """Only ids that can no longer be rewound. A stop id is included."""
    logprobs: tuple[TokenLogprobs, ...] = ()
    start: PrefillStats | None = None
    """Set on the first output, unless that is an error."""
    finish_reason: FinishReason | None = None
    error: str | None = None
    is_dead_end: bool = False
    """Whether the request's own constraints caused the error."""


@dataclass(frozen=True)
class SchedulerStats:
    """The scheduler's state between two steps."""

    num_waiting: int
    num_running: int
    num_used_pages: int
    num_preemptions: int
    num_drafted: int = 0
    num_accepted: int = 0
    num_used_host_pages: int = 0
    num_swapped_in: int = 0
    num_swapped_out: int = 0
