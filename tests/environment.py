"""The variables under which the tests run, and every process that they start."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from exserve import ray_compat
from exserve.config import API_KEY_VARIABLE
from exserve.deployments.local import set_local_environment, start_local_ray
from exserve.engine.frontend.allocator import RELAY_ALLOCATOR_ENV

# On busy cores, more threads make a small model many times slower. torch obeys MKL's variable.
_ONE_THREAD = {"MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_QUIET = {
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_memory_monitor_refresh_ms": "5000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    # Even an idle worker wakes 100 times a second.
    "RAY_num_workers_soft_limit": "1",
    "RAY_idle_worker_killing_time_threshold_ms": "20000",
}
_STARTUP = str(Path(__file__).with_name("startup"))


def set_test_environment():
    """Call this before importing Ray."""
    set_local_environment()
    # The allocator's are for Ray's processes. Elsewhere each tensor would take new pages.
    for name in (API_KEY_VARIABLE, "RAY_ADDRESS", *RELAY_ALLOCATOR_ENV):
        os.environ.pop(name, None)
    folders = dict.fromkeys([_STARTUP, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    os.environ.update(_ONE_THREAD, PYTHONPATH=os.pathsep.join(filter(None, folders)))


@contextmanager
def quiet_nodes():
    """Nodes started here poll less often, and make no task events, which no test reads.

    The Rays that commands start keep their defaults, since their tests look at every open port.
    """
    with mock.patch.dict(os.environ, _QUIET), ray_compat.minimal_agent():
        yield


def start_quiet_ray():
    with quiet_nodes():
        address = start_local_ray()
    from ray._private.worker import _global_node

    _global_node.kill_log_monitor()
    _global_node.kill_monitor()
    return address
