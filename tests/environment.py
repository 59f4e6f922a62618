"""The variables under which the tests run, and every process that they start."""

import os
from pathlib import Path

from exserve.config import API_KEY_VARIABLE
from exserve.deployments.allocator import RELAY_ALLOCATOR_ENV
from exserve.deployments.local import set_local_environment

_VARIABLES = {
    # Ray lowers its workers' priority, and then any busy test starves them.
    "RAY_worker_niceness": "0",
    # On busy cores, more threads make a small model many times slower. torch obeys MKL's variable.
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_STARTUP = str(Path(__file__).with_name("startup"))


def set_test_environment():
    """Call this before importing Ray, and again after whatever sets a private Ray's variables."""
    set_local_environment()
    # The allocator's are for Ray's processes. Elsewhere each tensor would take new pages.
    for name in (API_KEY_VARIABLE, "RAY_ADDRESS", *RELAY_ALLOCATOR_ENV):
        os.environ.pop(name, None)
    folders = dict.fromkeys([_STARTUP, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    os.environ.update(_VARIABLES, PYTHONPATH=os.pathsep.join(filter(None, folders)))
