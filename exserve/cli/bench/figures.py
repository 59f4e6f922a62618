"""From the replies at one concurrency to their figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class Sample(NamedTuple):
    """One request that succeeded. Times count from when it was sent."""

    first_chunk_s: float
    last_chunk_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @property
    def per_token_s(self) -> float | None:
        """Unknown for a reply that came in one piece."""
        if self.output_tokens < 2 or self.last_chunk_s == self.first_chunk_s:
            return None
        return (self.last_chunk_s - self.first_chunk_s) / (self.output_tokens - 1)


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        return cls(*np.percentile(values, (50, 90, 99)).tolist()) if values else None


@dataclass(frozen=True)
class Level:
    """A failure adds its time to the duration, and nothing to any other figure."""

    concurrency: int
    num_requests: int
    failures: dict[str, int]
    """How many requests failed for each reason."""
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    time_to_first_token_s: Percentiles | None
    time_per_token_s: Percentiles | None
    latency_s: Percentiles | None

    @classmethod
    def of(
        cls, concurrency: int, samples: Sequence[Sample], failures: Sequence[str], duration_s: float
    ) -> Self:
        output_tokens = sum(each.output_tokens for each in samples)
        return cls(
            concurrency=concurrency,
            num_requests=len(samples) + len(failures),
            failures=dict(Counter(failures).most_common()),
            duration_s=duration_s,
            requests_per_s=len(samples) / duration_s,
            output_tokens_per_s=output_tokens / duration_s,
            prompt_tokens=sum(each.prompt_tokens for each in samples),
            cached_tokens=sum(each.cached_tokens for each in samples),
            output_tokens=output_tokens,
            time_to_first_token_s=Percentiles.of([each.first_chunk_s for each in samples]),
            time_per_token_s=Percentiles.of([s for each in samples if (s := each.per_token_s)]),
            latency_s=Percentiles.of([each.last_chunk_s for each in samples]),
        )

    @property
    def num_failures(self) -> int:
        return sum(self.failures.values())


@dataclass(frozen=True)
class Report:
    url: str
    model: str
    request: dict[str, object]
    """The fields that every request had, beside its prompt."""
    levels: list[Level]
