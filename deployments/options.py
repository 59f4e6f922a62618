"""The Serve options of the ingress and of the models: environment, version and autoscaling."""

import hashlib
import json
import math
import warnings
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import ray
from ray.serve import Deployment
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from exserve.config.scaling import Autoscaling, IngressAutoscaling, Scaling
from exserve.engine.frontend.allocator import REPLICA_ALLOCATOR_ENV
from exserve.ray_compat import MAX_MESSAGE_BYTES, set_version
from exserve.status import ReplicaStatus

TRANSPORT_ENV = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(MAX_MESSAGE_BYTES),
}
"""Serve's faster settings, carried by each deployment so that the cluster needs none."""

VERSION_PREFIX = "exserve-"

_REPORT_PERIOD_S = 2
_LOOK_BACK_S = 6
# A queue says that a replica is full, but little of how many more are needed.
_MAX_LOAD = 2


def with_transport(
    actor_options: Mapping[str, Any], allocator_env: Mapping[str, str] = REPLICA_ALLOCATOR_ENV
) -> dict[str, Any]:
    """These `ray_actor_options`, with Serve's and the allocator's variables beneath their own."""
    # Serve gives the Ray job's environment only to deployments that have none of their own.
    inherited = ray.get_runtime_context().runtime_env if ray.is_initialized() else {}
    own = actor_options.get("runtime_env") or {}
    env_vars = {
        **allocator_env,
        **inherited.get("env_vars", {}),
        **TRANSPORT_ENV,
        **own.get("env_vars", {}),
    }
    return {**actor_options, "runtime_env": {**inherited, **own, "env_vars": env_vars}}


def pin_version(deployment: Deployment, config: Scaling, *arguments: object) -> Deployment:
    """Make the version a hash of exserve's own, and of all that a replica is started with.

    Serve restarts a replica whose deployment has a new version. Its own would restart them all:
    `serve.run` picks one at random, and `serve deploy` hashes the whole application's `args`.
    """
    settings = config.model_dump(exclude=set(Scaling.model_fields))
    text = json.dumps([_release(), settings, arguments], sort_keys=True, default=repr)
    digest = hashlib.sha256(text.encode()).hexdigest()[:32]
    set_version(deployment, VERSION_PREFIX + digest)
    return deployment


def _release() -> str:
    try:
        return metadata.version("exserve")
    except metadata.PackageNotFoundError:  # A `working_dir`, which Serve itself hashes.
        return ""


def scaling_options(config: Scaling) -> dict[str, Any]:
    """Options of `serve.deployment`, none of which restarts a replica when it changes."""
    options: dict[str, Any] = {
        "graceful_shutdown_timeout_s": config.drain_timeout_s,
        "max_surge_percent": config.max_surge_percent,
    }
    match config.autoscaling:
        case Autoscaling() as rule:
            policy = AutoscalingPolicy(policy_function=follow_load)  # type: ignore[no-untyped-call]
            specifics = {
                "policy": policy,
                "target_ongoing_requests": rule.target_load,
                "downscale_to_zero_delay_s": rule.idle_timeout_s,
            }
        case IngressAutoscaling() as rule:
            specifics = {"target_ongoing_requests": rule.target_requests}
        case _:
            return {**options, "num_replicas": config.replicas}
    with warnings.catch_warnings():
        # The variables that are to replace it have no effect yet.
        warnings.filterwarnings("ignore", "The `metrics_interval_s` field")
        options["autoscaling_config"] = AutoscalingConfig(
            min_replicas=rule.min_replicas,
            max_replicas=rule.max_replicas,
            upscale_delay_s=rule.upscale_delay_s,
            downscale_delay_s=rule.downscale_delay_s,
            metrics_interval_s=_REPORT_PERIOD_S,
            look_back_period_s=_LOOK_BACK_S,
            **specifics,
        )
    return options


def engine_load(status: ReplicaStatus) -> float:
    """1 is a replica that is just full: in its batch, in its cache or in its prefill budget."""
    if status.num_waiting:
        return min(1 + status.num_waiting / max(status.num_running, 1), _MAX_LOAD)
    return max(status.num_running / status.max_batch_size, status.cache_usage)


def autoscaling_stats(status: ReplicaStatus, was_called: bool) -> dict[str, float]:
    """One sample for `follow_load`. A short request can come and go between two samples."""
    load = engine_load(status)
    return {"load": load, "in_use": float(was_called or load > 0)}


def follow_load(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Enough replicas to carry the engines' summed load. Serve adds the bounds and the delays.

    Serve's own count of running requests plays no part, so one that leaks keeps nothing awake.
    This runs in the controller, which may lack exserve: it must use nothing else from here.
    """
    metrics = context.aggregated_metrics or {}
    loads = metrics.get("load", {})
    if context.running_replicas and not loads:
        return context.target_num_replicas, {}
    assert context.config is not None
    wanted = math.ceil(sum(loads.values()) / context.config.target_ongoing_requests - 1e-6)
    is_needed = any(metrics.get("in_use", {}).values()) or bool(context.total_queued_requests)
    return max(wanted, int(is_needed)), {}
