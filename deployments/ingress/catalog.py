"""The served models: which one a request means, and how each is doing."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import Context

from exserve.client.overview import ModelOverview
from exserve.client.remote import RemoteModel
from exserve.deployments.ingress.errors import quoted
from exserve.errors import InvalidRequestError, ModelNotFoundError, UnavailableError

Overviews = Mapping[str, ModelOverview]
Survey = Callable[[], Awaitable[Overviews]]

HEALTH_REUSE_S = 1.0
"""/health needs no key, so its callers must not decide how often the replicas are asked."""
HEALTH_WAIT_S = 0.5
"""A frozen replica makes a survey slower than a load balancer's probe will wait."""


class Catalog:
    def __init__(
        self,
        models: Mapping[str, RemoteModel],
        survey: Survey,
        parents: Mapping[str, str] | None = None,
    ) -> None:
        """`parents` has the name of each adapter's model. An adapter is served as a model is."""
        self.parents = parents = parents or {}
        adapted = {name: models[parent].with_adapter(name) for name, parent in parents.items()}
        self.models = {**models, **adapted}
        self._survey = survey
        self._surveying: asyncio.Task[Overviews] | None = None
        self._surveyed_at: float | None = None
        self._ready: set[str] = set()
        self._dormant: set[str] = set()
        """Asleep, or still waking."""

    def served_name(self, name: str | None) -> str:
        if name is not None and name in self.models:
            return name
        if name is None and len(self.models) - len(self.parents) == 1:
            return next(iter(self.models))
        names = ", ".join(self.models)
        if name is None:
            raise InvalidRequestError(f"model: is required; choose from {names}", "model")
        raise ModelNotFoundError(f"model: {quoted(name)} is not served; choose from {names}")

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[RemoteModel]:
        """If the model turns out to be unavailable, the error says why."""
        try:
            yield self.models[name]
        except UnavailableError as error:
            name = self.parents.get(name, name)
            model = (await self.overviews())[name]
            if model.state in ("ready", "asleep"):
                raise
            why = f"The state of {quoted(name)} is {model.state}: {model.reason}"
            raise UnavailableError(f"{error}. {why}") from error

    async def overviews(self) -> Overviews:
        return await asyncio.shield(self._join_survey())

    async def can_serve(self) -> bool:
        """Whether any model can. One that is broken must not take the others out of service."""
        if self._surveyed_at is None:
            await self.overviews()
        elif time.monotonic() - self._surveyed_at >= HEALTH_REUSE_S:
            await asyncio.wait([self._join_survey()], timeout=HEALTH_WAIT_S)
        return bool(self._ready or self._dormant)

    def _join_survey(self) -> asyncio.Task[Overviews]:
        if self._surveying is None or self._surveying.done():
            self._surveying = asyncio.create_task(self._run_survey(), context=Context())
        return self._surveying

    async def _run_survey(self) -> Overviews:
        overviews = await self._survey()
        self._surveyed_at = time.monotonic()
        for name, model in overviews.items():
            if model.state == "unknown" and not model.target_replicas:
                continue  # The controller had nothing to say, and requests go on without it.
            if model.state != "starting":
                self._dormant.discard(name)
            self._ready.discard(name)
            if model.state == "asleep":
                self._dormant.add(name)
            elif model.state == "ready":
                self._ready.add(name)
        return overviews
