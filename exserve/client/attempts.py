"""When a call is tried again, and when it is given up."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from exserve.client.failures import ReplicaLostError, is_permanent
from exserve.client.line import Line
from exserve.client.patience import Patience
from exserve.errors import DeadlineError, OverloadedError, UnavailableError

_T = TypeVar("_T")

MAX_FRUITLESS_DEATHS = 2
"""In a row, with no token to show for them. It is how a request that kills engines looks."""

_FIRST_BACKOFF_S = 0.02
_MAX_BACKOFF_S = 2.0

# Callers may seed the global generator alike, and would then all come back at the same moment.
_jitter = random.SystemRandom()


class Attempts:
    """One call's allowance of time and of deaths. Refusals cost only time."""

    def __init__(self, patience: Patience, deadline_s: float | None = None) -> None:
        self.num_deaths = 0
        self._patience = patience
        self._now = asyncio.get_running_loop().time
        self._deadline = math.inf if deadline_s is None else self._now() + deadline_s
        self._num_fruitless = 0

    @property
    def remaining_s(self) -> float:
        return self._deadline - self._now()

    async def until_accepted(
        self, ask: Callable[[], Awaitable[_T]], line: Line | None = None
    ) -> _T:
        """What `ask` gives once a replica takes the call. A death is the caller's to count."""
        began = self._now()
        if line is None:
            return await self._keep_asking(ask, Line(), began)
        await self.within_deadline(line.front.acquire())
        try:
            return await self._keep_asking(ask, line, began)
        finally:
            line.front.release()

    async def within_deadline(self, work: Awaitable[_T], grace_s: float = 0.0) -> _T:
        if self._deadline == math.inf:
            return await work
        try:
            async with asyncio.timeout_at(self._deadline + grace_s):
                return await work
        except TimeoutError:
            raise DeadlineError() from None

    async def pause(self, least_s: float, most_s: float) -> None:
        await self.within_deadline(asyncio.sleep(_jitter.uniform(least_s, most_s)))

    def count_death(self, error: UnavailableError, *, was_fruitful: bool) -> None:
        """Raises `UnavailableError` if it was one too many."""
        self.num_deaths += 1
        self._num_fruitless = 0 if was_fruitful else self._num_fruitless + 1
        if self._num_fruitless >= MAX_FRUITLESS_DEATHS:
            raise UnavailableError(
                f"{self._num_fruitless} replicas in a row died before they gave this request a "
                f"token, so it may be the cause. The last time, {error}"
            ) from error
        if self.num_deaths > self._patience.max_failovers:
            raise UnavailableError(
                f"{error}, and this request may fail over no more "
                f"than {self._patience.max_failovers} times"
            ) from error

    async def _keep_asking(self, ask: Callable[[], Awaitable[_T]], line: Line, began: float) -> _T:
        patience, backoff_s, refusal = self._patience, _FIRST_BACKOFF_S, ""
        while (left_s := max(began, line.answered_at) + patience.wait_s - self._now()) > 0:
            try:
                async with asyncio.timeout(left_s):
                    answer = await self.within_deadline(ask())
            except (DeadlineError, ReplicaLostError):
                raise
            except TimeoutError:
                continue
            except OverloadedError as error:
                if patience.wait_for_room:
                    line.answered_at = self._now()
                elif not self.num_deaths:
                    raise
                refusal = f": {error}"
            except UnavailableError as error:
                if is_permanent(error):
                    raise
                refusal = f": {error}"
            else:
                line.answered_at = self._now()
                return answer
            await self.pause(backoff_s / 2, backoff_s)
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S, patience.wait_s / 2)
        raise UnavailableError(
            f"no replica of the model took the request within {patience.wait_s:g} s{refusal}"
        )
