"""What the engine core needs of a runner."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from exserve.engine.kv_cache.full_attention import FullAttentionSpec
from exserve.engine.kv_cache.spec import CacheGroup
from exserve.engine.processors import TokenMask
from exserve.engine.sampling.params import SamplingParams
from exserve.engine.scheduling.output import SchedulerOutput
from exserve.engine.types import TokenLogprobs

if TYPE_CHECKING:
    from exserve.engine.checkpoint.adapter import LoraAdapter
    from exserve.engine.checkpoint.lora_limits import LoraLimits


@dataclass(frozen=True)
class EngineLimits:
    """What a runner can do. The scheduler keeps within it."""

    page_size: int
    """The cache's tokens for each of its pages. Each group has a size of its own."""
    num_pages: int
    context_len: int
    max_batch_size: int
    chunk_size: int
    overlaps: bool
    """Launches return before the device is done, so the next step can be scheduled meanwhile."""
    groups: tuple[CacheGroup, ...] = ()
    """A runner without a model may leave them out."""
    num_host_pages: int = 0
    max_loras: int = 0
    """At the start."""
    num_scratch_pages: int = 0
    """Beyond `num_pages`, for a draft head. The scheduler never sees them."""
    long_graph_sizes: tuple[int, ...] = ()
    """In tokens. Such CUDA graphs take memory that only a large card has to spare."""
    verifies_drafts: bool = False

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return self.groups or (CacheGroup(FullAttentionSpec(0, 0), self.page_size),)


class SamplingMetadata(NamedTuple):
    """All that decides the token that follows one row."""

    row: int
    sampling: SamplingParams
    token_ids: Sequence[int]
    """The whole sequence so far. It changes after the call, so a runner must not keep it.

    Ids beyond the vocabulary stand for rows of the prompt's embeddings.
    """
    num_prompt_tokens: int
    banned_ids: Collection[int] = ()
    mask: TokenMask | None = None
    num_top_logprobs: int | None = None


class SamplerOutput(NamedTuple):
    """Zero or more tokens, each with its logprobs if those were asked for."""

    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...] = ()


@dataclass(frozen=True)
class RunnerOutput:
    sampled: Sequence[SamplerOutput | None]
    """One for each sample: `None` where the logits allowed no token."""
    prompt_logprobs: Mapping[int, list[TokenLogprobs]]
    """By row, for the rows with `prompt_logprob_ids`."""
    hidden_states: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    """By row, that of its last token, for the rows that want it."""
    swapping_pages: Collection[int] = ()
    """The device's pages whose swaps, of any step so far, had not ended when this was read."""


class Runner(Protocol):
    """Owns the model and the KV cache. All of its work runs in the order of these calls."""

    @property
    def limits(self) -> EngineLimits: ...

    @property
    def device_name(self) -> str: ...

    @property
    def kernel_names(self) -> str: ...

    def forward(self, scheduled: SchedulerOutput) -> None:
        """Launch the step's page copies, adapter loads and forward pass."""

    def sample(self, samples: Sequence[SamplingMetadata]) -> Callable[[], RunnerOutput]:
        """Launch sampling from the latest forward pass. Returns the step's one wait."""

    def add_adapter(self, number: int, adapter: "LoraAdapter") -> Future[Any]:
        """Start to read it, so that steps can load it. The future raises `ModelLoadError`."""

    def remove_adapter(self, number: int) -> None:
        """No later step loads it."""

    def resize_slots(self, limits: "LoraLimits") -> Future[bool]:
        """Do the next piece of making such slots. The future says whether they are complete."""

    def end_resizing(self, has_succeeded: bool) -> None:
        """Later steps have the new slots, which are empty, or else those are dropped."""

    def check_device(self) -> None:
        """After a failed launch: raise if the device is lost, and return if it can go on."""
