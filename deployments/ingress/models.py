"""The model registry: which served model a request means, and the status of each."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import Context

from exserve.client.cluster_status import ServingStatus
from exserve.client.remote import RemoteModel
from exserve.deployments.ingress.body import Json, quoted
from exserve.deployments.ingress.errors import ModelNotAllowedError
from exserve.errors import InvalidRequestError, ModelNotFoundError, UnavailableError
from exserve.status import OUTCOMES, Histogram, ReplicaStatus

ClusterStatus = Mapping[str, ServingStatus]
FetchStatus = Callable[[], Awaitable[ClusterStatus]]

HEALTH_REUSE_S = 1.0
"""/health needs no key, so its callers must not decide how often the replicas are asked."""
HEALTH_WAIT_S = 0.5
"""A frozen replica makes a status refresh slower than a load balancer's probe will wait."""


class ModelRegistry:
    def __init__(
        self,
        models: Mapping[str, RemoteModel],
        fetch_status: FetchStatus,
        parents: Mapping[str, str] | None = None,
    ) -> None:
        self.replace(models, parents or {})
        self._fetch_status = fetch_status
        self._refreshing: asyncio.Task[ClusterStatus] | None = None
        self._refreshed_at: float | None = None
        self._ready: set[str] = set()
        self._dormant: set[str] = set()
        """Asleep, or still waking."""
        self.context_lens: dict[str, int] = {}
        """As last reported: only a running replica knows how much of a context its cache holds."""

    def replace(self, models: Mapping[str, RemoteModel], parents: Mapping[str, str]) -> None:
        """`parents` has the name of each adapter's model. An adapter is served as a model is."""
        adapted = {name: models[parent].with_adapter(name) for name, parent in parents.items()}
        self.models, self.parents = {**models, **adapted}, parents

    def served_name(self, name: str | None, allows: Callable[[str], bool]) -> str:
        """The model that a request means, among those that its key `allows`."""
        if name and name in self.models:
            if allows(name):
                return name
            raise ModelNotAllowedError(
                f"model: this key may not use {quoted(name)}; /v1/models lists those that it may"
            )
        usable = list(filter(allows, self.models))
        candidates = [each for each in usable if each not in self.parents] or usable
        if not name and len(candidates) == 1:
            return candidates[0]
        cure = f"choose from {', '.join(usable)}" if usable else "this key may use none"
        if not name:
            raise InvalidRequestError.of("model", f"is required; {cure}")
        raise ModelNotFoundError(f"model: {quoted(name)} is not served; {cure}")

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[RemoteModel]:
        """If the model turns out to be unavailable, the error says why."""
        if name not in self.models:
            raise ModelNotFoundError(f"model: {quoted(name)} has just been removed")
        try:
            yield self.models[name]
        except UnavailableError as error:
            name = self.parents.get(name, name)
            model = (await self.statuses()).get(name)
            if model is None or model.state in ("ready", "asleep"):
                raise
            why = f"The state of {quoted(name)} is {model.state}: {model.reason}"
            raise UnavailableError(f"{error}. {why}") from error

    async def statuses(self) -> ClusterStatus:
        return await asyncio.shield(self._shared_refresh())

    async def statuses_for(self, allows: Callable[[str], bool]) -> ClusterStatus:
        """Of the models that a key may use, with an adapter or without."""
        statuses = await self.statuses()
        adapted = {parent for name, parent in self.parents.items() if allows(name)}
        return {name: each for name, each in statuses.items() if allows(name) or name in adapted}

    async def can_serve(self) -> bool:
        """Whether any model can. One that is broken must not take the others out of service."""
        await self.refresh_if_stale()
        return bool((self._ready | self._dormant) & self.models.keys())

    async def refresh_if_stale(self) -> None:
        if self._refreshed_at is None:
            await self.statuses()
        elif time.monotonic() - self._refreshed_at >= HEALTH_REUSE_S:
            await asyncio.wait([self._shared_refresh()], timeout=HEALTH_WAIT_S)

    def _shared_refresh(self) -> asyncio.Task[ClusterStatus]:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh(), context=Context())
        return self._refreshing

    async def _refresh(self) -> ClusterStatus:
        statuses = await self._fetch_status()
        self._refreshed_at = time.monotonic()
        for name, model in statuses.items():
            if model.replicas:
                self.context_lens[name] = min(each.context_len for each in model.replicas.values())
            if model.state == "unknown" and not model.target_replicas:
                continue  # The controller had nothing to say, and requests go on without it.
            if model.state != "starting":
                self._dormant.discard(name)
            self._ready.discard(name)
            if model.state == "asleep":
                self._dormant.add(name)
            elif model.state == "ready":
                self._ready.add(name)
        return statuses


def status_body(statuses: ClusterStatus) -> Json:
    return {"models": {name: _model_body(model) for name, model in statuses.items()}}


def _model_body(model: ServingStatus) -> Json:
    replicas = model.replicas.values()
    return {
        "state": model.state,
        "reason": model.reason or None,
        "target_replicas": model.target_replicas,
        "num_waiting": sum(replica.num_waiting for replica in replicas),
        "num_running": sum(replica.num_running for replica in replicas),
        "replicas": [{"id": id_, **_replica_body(each)} for id_, each in model.replicas.items()],
    }


def _replica_body(replica: ReplicaStatus) -> Json:
    body = {**vars(replica), **vars(replica.totals), "cache_usage": replica.cache_usage}
    body["requests"] = {outcome: replica.totals.requests[outcome] for outcome in OUTCOMES}
    del body["totals"]
    body.pop("tenants", None)  # Only /metrics has them.
    return {name: value for name, value in body.items() if not isinstance(value, Histogram)}
