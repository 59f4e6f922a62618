"""The pytest plugin with which `make test` shares the modules out among pytest-xdist's workers.

A worker that needs Ray starts its own and keeps it. The modules that share `server` are one long
piece of work, which starts at once. Those that kill and scale replicas are another, which comes
last: Serve's deadlines need the cores.
"""

from collections import defaultdict

import pytest

from exserve.deployments.local import count_local_gpus

NUM_WORKERS = 3
"""Enough to keep two cores busy while some wait for Ray."""
SLOWEST = ("tests/cli/", "tests/benchmarks/")
"""These go before their like, so that the run does not end with one of them alone."""


def pytest_xdist_auto_num_workers(config):
    """No workers for a selection of tests, nor on a GPU, which one model's cache fills."""
    if config.option.keyword or config.option.file_or_dir or count_local_gpus():
        return 0
    _create_ray_token()
    return NUM_WORKERS


def pytest_collection_modifyitems(items):
    fixtures = defaultdict(set)
    for item in items:
        fixtures[item.path].update(item.fixturenames)

    def group(item):
        shared = (name for name in ("server", "ray_cluster") if name in fixtures[item.path])
        return next(shared, str(item.path))

    def turn(item):
        return {"server": 0, "ray_cluster": 2}.get(group(item), 1), not item.nodeid.startswith(
            SLOWEST
        )

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=turn)


def _create_ray_token():
    """Or else Rays that start together, on a machine that has none, might each write their own."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()
