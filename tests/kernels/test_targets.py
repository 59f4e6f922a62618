import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

NUM_KERNELS = 15


@pytest.mark.parametrize(("architecture", "limit_kib"), [(80, 163), (86, 99), (89, 99), (90, 227)])
def test_every_kernel_compiles_within_the_cards_shared_memory(architecture, limit_kib):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.cross_compile", str(architecture)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
    )
    shared_bytes = json.loads(output)
    assert len(shared_bytes) == NUM_KERNELS
    assert {name: size for name, size in shared_bytes.items() if size > limit_kib * 1024} == {}
