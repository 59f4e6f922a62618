"""Fitting an application's replicas to this machine's GPUs and cores."""

import math

from exserve.config import AppConfig, ModelConfig
from exserve.deployments.local import count_local_cores
from exserve.errors import ConfigError

_ENGINE_SHARE_OF_CORES = 0.75


def check_gpus(app: AppConfig, num_gpus: int) -> None:
    """Refuse replicas that would wait for ever for a GPU. Sleeping models can take turns."""
    from exserve.deployments.app import gpu_share
    from exserve.deployments.replica.deployment import check_memory_fraction

    on_gpu = []
    for model in app.models.values():
        if share := gpu_share(model, has_gpus=num_gpus > 0):
            if not num_gpus:
                raise ConfigError(_why_a_gpu(model))
            check_memory_fraction(model, share)
            on_gpu.append((share, model.min_replicas))
    awake = [share for share, count in on_gpu for _ in range(count)]
    guests = [[], *([share] for share, count in on_gpu if count == 0)]
    if (needed := max(_gpus_needed(awake + guest) for guest in guests)) > num_gpus:
        raise ConfigError(
            f"the replicas need {needed} GPUs and this machine has {num_gpus}; lower --replicas, "
            "or let them share one with ray_actor_options.num_gpus in a config file"
        )


def _why_a_gpu(model: ModelConfig) -> str:
    if model.gpus_per_replica > 1:
        return f"gpus_per_replica is {model.gpus_per_replica}, but no GPU was found; remove it"
    if model.runner == "exllamav2":
        return "runner is exllamav2, but no GPU was found; set runner to auto"
    if model.device == "auto":
        return "accelerator_type is set, but no GPU was found; remove it, or set device to cpu"
    return "device is cuda, but no GPU was found; set device to auto or cpu"


def share_cores(app: AppConfig, num_gpus: int) -> AppConfig:
    """Divide the cores among the CPU replicas: Ray gives torch one thread for each `num_cpus`.

    Some stay free for Serve and for the user. Torch's threads wait for each other at every
    operation, so one that has to share its core slows the whole step several times over.
    """
    from exserve.deployments.app import gpu_share

    on_cpu = {name: m for name, m in app.models.items() if not gpu_share(m, num_gpus > 0)}
    num_replicas = sum(model.max_replicas for model in on_cpu.values())
    num_cores = int(count_local_cores() * _ENGINE_SHARE_OF_CORES)
    models = dict(app.models)
    for name, model in on_cpu.items():
        options = {"num_cpus": max(1, num_cores // num_replicas)} | model.ray_actor_options
        models[name] = model.model_copy(update={"ray_actor_options": options})
    return app.model_copy(update={"models": models})


def _gpus_needed(shares: list[float]) -> int:
    """A fraction cannot straddle two GPUs, so pack them, largest first."""
    room: list[float] = []
    for share in sorted(shares, reverse=True):
        fit = next((index for index, free in enumerate(room) if share <= free + 1e-9), None)
        if fit is None:
            room += [0] * (math.ceil(share) - 1) + [math.ceil(share) - share]
        else:
            room[fit] -= share
    return len(room)
