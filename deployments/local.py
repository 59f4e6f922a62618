"""A private Ray on this machine, which stays on loopback and contacts nothing.

Ray reads most of these settings when it is imported, so this module imports it late.
"""

import json
import os
import sys
from contextlib import nullcontext
from typing import NamedTuple

import psutil

from exserve import ray_compat
from exserve.addresses import pin_loopback
from exserve.engine.frontend.allocator import RELAY_ALLOCATOR_ENV
from exserve.errors import ConfigError

# Despite its name, "0" makes Ray use 127.0.0.1 on Linux too.
_LOOPBACK_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_METRICS_VARIABLE = "RAY_enable_metrics_collection"
_DIRECT_VARIABLE = "EXSERVE_DIRECT_INGRESS"

_REQUIRED = {
    _LOOPBACK_VARIABLE: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray asks cloud metadata addresses where it is, over plain HTTP: that ends at a closed port.
    # Hub downloads use HTTPS, and so the user's own `https_proxy`.
    "http_proxy": "http://127.0.0.1:9",
    "no_proxy": "127.0.0.1,localhost",
    # Every replica has a gRPC port on all interfaces, whose handler unpickles what it is sent.
    "RAY_AUTH_MODE": "token",
    # These two bind fixed ports, some of them on all interfaces.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}
_PREFERRED = {
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(ray_compat.MAX_MESSAGE_BYTES),
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1000",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "exserve.deployments.ingress.proxy.middleware",
    # The proxy has no environment but its node's.
    **RELAY_ALLOCATOR_ENV,
    # Ray would start an idle Python process for every logical CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Or else any busy program starves Ray's workers, and Serve gives up on its proxy after 15 s.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # exserve's own metrics do not pass through Ray's.
    _METRICS_VARIABLE: "0",
    # Any free port, so that two Rays can share a machine.
    "AUTOSCALER_METRIC_PORT": "0",
    "DASHBOARD_METRIC_PORT": "0",
}
_SPARE_CPUS = 32
_OBJECT_STORE_BYTES = 512 * 2**20


class DirectIngress(NamedTuple):
    """Where one application's ingress replicas listen themselves, with no proxy before them."""

    app_name: str
    host: str
    port: int


def listen_if_direct() -> None:
    """Call this in an ingress replica's constructor."""
    if text := os.environ.get(_DIRECT_VARIABLE):
        from ray import serve

        direct = DirectIngress(*json.loads(text))
        if direct.app_name == serve.get_replica_context().app_name:
            ray_compat.share_direct_port(direct.host, direct.port)


def set_local_environment() -> None:
    """Configure this process and its children for a private Ray. Call it before importing Ray."""
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_VARIABLE) != "0":
        raise ConfigError("Ray is imported already: call set_local_environment() before that")
    os.environ.update(_PREFERRED | dict(os.environ) | _REQUIRED)


def count_local_cores() -> int:
    """The physical cores, or fewer where a container allows fewer."""
    set_local_environment()
    allowed = ray_compat.count_cpus()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def count_local_gpus() -> int:
    """The GPUs that a private Ray will offer."""
    set_local_environment()
    return ray_compat.count_gpus()


def start_local_ray(
    *, reserved_cpus: int = 0, log_to_driver: bool = False, direct: DirectIngress | None = None
) -> str:
    """Start a new Ray, join it and return its address. It dies with the calling thread.

    Logical CPUs are only slots, and an actor without one waits for ever. So there are
    `reserved_cpus` for the caller's replicas, and more than the cores for everything else.
    """
    set_local_environment()
    if direct:
        os.environ[_DIRECT_VARIABLE] = json.dumps(direct)
        os.environ.update(
            RAY_SERVE_ENABLE_DIRECT_INGRESS="1", RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S="0"
        )
    import ray

    agent = ray_compat.minimal_agent() if os.environ[_METRICS_VARIABLE] == "0" else nullcontext()
    with agent, ray_compat.no_dashboard():
        ray.init(
            address="local",
            num_cpus=reserved_cpus + (os.cpu_count() or 1) + _SPARE_CPUS,
            num_gpus=ray_compat.count_gpus(),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=log_to_driver,
        )
    return pin_loopback(ray.get_runtime_context().gcs_address)
