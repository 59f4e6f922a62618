from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support.devices import HAS_GPU


@pytest.fixture
def device():
    """The GPU, or else the CPU under Triton's interpreter."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def _spare_the_interpreter_idle_work(monkeypatch):
    """It patches the language at each call of a helper, and tests for overflows but tells none."""
    if HAS_GPU or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        monkeypatch.setattr(interpreter, "_patch_lang", cache(patch))
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)


@pytest.fixture
def tensor_core_order(monkeypatch):
    """The interpreter adds 16 products at a time, in order.

    BLAS would choose an order by the tile's shape, and on some CPUs by a row's place in it.
    """
    if HAS_GPU or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    def dot(self, a, b, start, *_):
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), start.data
        for first in range(0, len(right), 16):
            inputs = slice(first, first + 16)
            total = (total + left[:, inputs] @ right[inputs]).astype(total.dtype)
        return interpreter.TensorHandle(total, start.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
