"""How the settings for scaling become Serve's options, and the policy that follows the engines."""

import math
import warnings
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from exserve.config.scaling import Autoscaling, IngressAutoscaling, Scaling
from exserve.status import ReplicaStatus

_REPORT_PERIOD_S = 2
_LOOK_BACK_S = 6
# A queue says that a replica is full, but little of how many more are needed.
_MAX_LOAD = 2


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
