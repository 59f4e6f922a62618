"""Deferred compilation rests on a private method of Triton's, so it is tried on a real kernel."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import torch, triton
from exserve.kernels.activation import act_and_mul
from exserve.kernels.compilation import deferred_compilation
from tests.kernels.cross_compile import AbsentCard

triton.runtime.driver.set_active(AbsentCard(90))
run, kernels = triton.JITFunction.run, []
triton.JITFunction.run = lambda *a, **k: kernels.append(run(*a, **k | {"warmup": True}))

def launch():
    with deferred_compilation() as compilations:
        for _ in range(2):
            act_and_mul(torch.zeros(1, 3, 256), "silu", torch.float16)
    return compilations

(compile_it,) = launch().values()
assert kernels == [None, None]
compiled = ThreadPoolExecutor().submit(compile_it).result()
assert not launch()
assert kernels[2:] == [compiled, compiled]
"""


def test_a_kernel_is_skipped_until_another_thread_has_compiled_it():
    env = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=env, check=True)
