import os
from functools import cache
from importlib.util import find_spec

import pytest

from tests.devices import HAS_GPU

# Triton reads this when a kernel is defined, so before the test modules are imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    """The GPU, or else the CPU under Triton's interpreter."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def _patch_the_language_once_a_launch(monkeypatch):
    """The interpreter would do it at every call of a helper, which is half of its time."""
    if HAS_GPU or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        monkeypatch.setattr(interpreter, "_patch_lang", cache(patch))
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
