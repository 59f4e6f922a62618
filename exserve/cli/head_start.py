"""Starts a model's first engine beside a private Ray, rather than after it."""

import os
import sys

from exserve.config import AppConfig
from exserve.deployments.local import count_local_gpus
from exserve.engine.frontend.standby import Standby, visible_gpus


def start_standby(app: AppConfig) -> Standby | None:
    """Only where it is known which GPUs Ray will give the replica, and in what environment."""
    model, *others = app.models.values()
    if sys.platform != "linux" or others:
        return None
    if model.ray_actor_options.keys() & {"runtime_env", "num_gpus"}:
        return None
    count, visible = 0 if model.device == "cpu" else model.num_gpus, visible_gpus()
    return Standby(list(map(str, range(count))) if visible is None else visible[:count])


def offer_model(standby: Standby, app: AppConfig) -> None:
    """After preflight, which has imported Ray. The config is as the replica will have it."""
    from exserve.deployments.app import gpu_share, requested
    from exserve.deployments.replica.deployment import with_gpu_share

    (model,) = app.models.values()
    # Ray would set this variable for the replica, and so for an engine that is its child.
    num_threads = (
        None if "OMP_NUM_THREADS" in os.environ else int(requested(model, "num_cpus")) or 1
    )
    standby.offer(with_gpu_share(model, gpu_share(model, count_local_gpus() > 0)), num_threads)
