"""`ModelReplica`: a model's Serve deployment, and the class that Serve runs for each replica."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from typing import Any, Self

import ray
from ray import serve
from ray.exceptions import RayError

from exserve.client.router import router_config, routing_stats
from exserve.config import ModelConfig
from exserve.config.scaling import Scaling
from exserve.deployments.options import (
    autoscaling_stats,
    pin_version,
    scaling_options,
    with_transport,
)
from exserve.engine.frontend.allocator import tune_interpreter
from exserve.engine.frontend.model_files import download
from exserve.engine.frontend.service import Fields, ModelService
from exserve.engine.stopwatch import startup
from exserve.engine.text.tokenizer_files import import_transformers_without_torch
from exserve.errors import (
    ConfigError,
    DeadEndError,
    DeadlineError,
    InvalidRequestError,
    ModelLoadError,
    OverloadedError,
    UnavailableError,
)
from exserve.naming import deployment_name
from exserve.outputs import Chunk, Completion, Pooled
from exserve.ray_compat import (
    count_gpus,
    deployed_args,
    on_each_deploy,
    stop_answering_cancelled_calls,
)
from exserve.request import Prompt, Request
from exserve.request.pooling import EmbedRequest, RerankRequest
from exserve.status import ReplicaStatus, adapters_version
from exserve.this_replica import this_replica

# The queue is the engine's, so Serve must let through all who wait and all who run.
_MAX_RUNNING_REQUESTS = 16_384
_RETRY_S = 1

LIVE_SETTINGS = frozenset({*Scaling.model_fields, "adapters"})
"""These change with no restart."""

logger = logging.getLogger("ray.serve")


class ReplicaActor:
    """`ModelService`, in the shape that Serve expects. Serve awaits `__init__` and `__del__`."""

    async def __init__(self, config: ModelConfig) -> None:  # type: ignore[misc]
        logger.addFilter(_is_not_refusal)
        stop_answering_cancelled_calls()
        written, config = config, _keep_to_own_gpu(config)
        startup.lap("process")
        _enter_phase("looking for its files")
        config = await asyncio.to_thread(download, config, lambda: _enter_phase("downloading"))
        _enter_phase("loading")
        startup.lap("files")
        self._service = await ModelService.start(
            config,
            lambda: _enter_phase("warming up"),
            written.adapters,
            import_transformers_without_torch,
        )
        self._following = asyncio.create_task(self._follow_adapters(written))
        self._was_called = False
        tune_interpreter()
        this_replica.describe = self._service.status
        startup.lap("checks")
        logger.info("Replica ready in %s", startup)

    async def stream(
        self, request: Request | Fields, *, whole: bool = False, is_failover: bool = False
    ) -> AsyncIterator[Chunk]:
        self._was_called = True
        chunks = self._service.stream(request, whole=whole, is_failover=is_failover)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def generate(self, request: Request | Fields) -> Completion:
        self._was_called = True
        return await self._service.generate(request)

    async def embed(self, request: EmbedRequest | Fields) -> Pooled:
        self._was_called = True
        return await self._service.embed(request)

    async def rerank(self, request: RerankRequest | Fields) -> Pooled:
        self._was_called = True
        return await self._service.rerank(request)

    async def tokenize(self, prompt: Prompt | Fields) -> list[int]:
        self._was_called = True
        return await self._service.tokenize(prompt)

    async def detokenize(self, ids: Sequence[int]) -> str:
        self._was_called = True
        return await self._service.detokenize(ids)

    async def status(self) -> ReplicaStatus:
        return self._service.status()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        was_called, self._was_called = self._was_called, False
        return autoscaling_stats(self._service.status(), was_called)

    async def record_routing_stats(self) -> dict[str, Any]:
        try:
            return routing_stats(self._service.status())
        except UnavailableError:
            return routing_stats(None)

    async def check_health(self) -> None:
        self._service.check_health()

    async def _follow_adapters(self, own: ModelConfig) -> None:
        """Apply the `adapters` of each update that leaves this replica running.

        Serve's own way, `user_config`, takes a replica out of routing while it is delivered.
        """
        context, is_stale = serve.get_replica_context(), asyncio.Event()
        with ExitStack() as stack:
            stack.callback(await on_each_deploy(is_stale.set))
            while await is_stale.wait():
                is_stale.clear()
                try:
                    (config,) = await deployed_args(context.deployment, context.app_name)
                except RayError:  # Ray restarts a controller that dies.
                    await asyncio.sleep(_RETRY_S)
                    is_stale.set()
                    continue
                if _fixed_settings(config) == _fixed_settings(own):
                    await self._service.adapters.update(config.adapters)

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self._service.close()


def _fixed_settings(config: ModelConfig) -> dict[str, Any]:
    return config.model_dump(exclude=set(LIVE_SETTINGS))


def _enter_phase(phase: str) -> None:
    this_replica.describe = lambda: phase


def _keep_to_own_gpu(config: ModelConfig) -> ModelConfig:
    """Go by what Ray gave this actor: deployment options may have overridden the config's.

    An actor that was given no GPU can still see those of other actors.
    """
    resources = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
    return with_gpu_share(config, resources.get("GPU", 0))


def with_gpu_share(config: ModelConfig, share: float) -> ModelConfig:
    if share:
        options = {**config.ray_actor_options, "num_gpus": share}
        return config.model_copy(update={"ray_actor_options": options})
    if config.device == "cuda":
        raise ModelLoadError('device is "cuda", but the replica was given no GPU; raise num_gpus')
    return config.model_copy(update={"device": "cpu"})


def _is_not_refusal(record: logging.LogRecord) -> bool:
    """Serve would log each refusal's traceback, and a template's error may quote the prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(
        error, InvalidRequestError | OverloadedError | DeadlineError | DeadEndError
    )


@dataclass(frozen=True)
class ReplicaDeployment:
    """Has the `options` and `bind` of a Serve deployment."""

    overrides: Mapping[str, Any] = field(default_factory=dict)

    def options(self, **options: Any) -> Self:
        """Any of `serve.deployment`'s options. They win over what the config implies."""
        return type(self)({**self.overrides, **options})

    def bind(self, config: ModelConfig | Mapping[str, Any]) -> serve.Application:
        config = ModelConfig.parse(config)
        options: dict[str, Any] = {
            "name": deployment_name(config.model),
            "max_ongoing_requests": config.limits.max_waiting_requests + _MAX_RUNNING_REQUESTS,
            # Serve replaces a replica after three failed checks; a check costs next to nothing.
            "health_check_period_s": 1,
            # Serve retries a deployment that has failed only when it changes. This changes at
            # every update, and restarts nothing that runs.
            "health_check_timeout_s": 30 + random.SystemRandom().random(),
            # Serve ignores new arguments unless an option changes too, and users may set that one.
            "rolling_update_percentage": 0.2 + int(adapters_version(config.adapters), 16) / 2**52,
            "graceful_shutdown_wait_loop_s": 0.5,
            # Serve counts failures over all of a deployment's replicas together.
            "max_constructor_retry_count": 2 * max(config.min_replicas, 1),
            "request_router_config": router_config(config),
            **self._scaling_options(config),
            **self.overrides,
            "ray_actor_options": self._actor_options(config),
        }
        deployment = serve.deployment(**options)(ReplicaActor)
        fixed = config.model_copy(update={"adapters": {}})
        return pin_version(deployment, fixed).bind(config)

    def _scaling_options(self, config: ModelConfig) -> dict[str, Any]:
        options = scaling_options(config)
        if self.overrides.get("autoscaling_config") or self.overrides.get("num_replicas"):
            options.pop("autoscaling_config", None)
            options.pop("num_replicas", None)
        return options

    def _actor_options(self, config: ModelConfig) -> dict[str, Any]:
        options = {**config.ray_actor_options, **(self.overrides.get("ray_actor_options") or {})}
        if config.needs_gpu or (
            config.device == "auto" and (options.get("accelerator_type") or _has_gpu())
        ):
            options.setdefault("num_gpus", config.num_gpus)
        check_memory_fraction(config, options.get("num_gpus"))
        return with_transport(options)


ModelReplica = ReplicaDeployment()


def check_memory_fraction(config: ModelConfig, gpu_share: float | None) -> None:
    if gpu_share and config.memory_fraction and config.memory_fraction > gpu_share:
        raise ConfigError(
            f"memory_fraction is more than the replica's share of the GPU, {gpu_share:g}: "
            "lower it, or raise ray_actor_options.num_gpus"
        )


def _has_gpu() -> bool:
    """In the cluster, or before there is one, on this machine."""
    return "GPU" in ray.cluster_resources() if ray.is_initialized() else count_gpus() > 0
