import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

NUM_KERNELS = 41
NUM_FP8_KERNELS = 5
LIMITS_KIB = {"80": 163, "86": 99, "89": 99, "90": 227, "120": 99}
COMPILE_QUICKLY = {"TRITON_DISABLE_LINE_INFO": "1", "DISABLE_PTXAS_OPT": "1"}
"""Neither changes what ptxas accepts, nor the shared memory."""


@pytest.fixture(scope="module")
def compiled():
    # It gives way to the tests beside it, whose Rays cost something for as long as they live.
    output = subprocess.check_output(
        ["nice", "-n5", sys.executable, "-m", "tests.kernels.cross_compile", *LIMITS_KIB],
        cwd=Path(__file__).parents[2],
        env=os.environ | COMPILE_QUICKLY | {"TRITON_INTERPRET": "0"},
    )
    return json.loads(output)


@pytest.mark.timeout(600 * len(LIMITS_KIB))
@pytest.mark.parametrize("architecture", LIMITS_KIB)
def test_every_kernel_compiles_within_the_cards_shared_memory(compiled, architecture):
    shared_bytes, limit = compiled[architecture], LIMITS_KIB[architecture] * 1024
    assert len(shared_bytes) == NUM_KERNELS + NUM_FP8_KERNELS * (int(architecture) >= 89)
    assert {name: size for name, size in shared_bytes.items() if size > limit} == {}
