"""The CUDA RMSNorm. On Hopper, test_fused.py and every model's tests run it too."""

import re

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from exserve.kernels.hopper import rms_norm as norm
from exserve.kernels.metadata import RMSNorm
from tests.kernels.batches import noise
from tests.kernels.test_fused import random_order
from tests.support.devices import needs_hopper, relative_error
from tests.support.nvrtc import compiler_report

KINDS = pytest.mark.parametrize(
    ("size", "num_parts", "has_order", "delta", "weight", "dtype"),
    [
        (4096, 8, False, torch.float32, torch.float16, torch.float16),
        (580, 3, True, torch.float32, torch.float32, torch.float16),
        (2880, 9, False, torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (norm.MAX_WIDTH, norm.MAX_PARTS, True, torch.float16, torch.float32, torch.float16),
    ],
)


@KINDS
def test_it_compiles_without_spills(size, num_parts, has_order, delta, weight, dtype):
    report = compiler_report(
        "rms_norm", norm.macros(size, num_parts, has_order, delta, weight, dtype)
    )
    assert " 0 bytes spill stores" in report
    assert not re.search(r"ignored|warning", report)


@needs_hopper
@KINDS
@pytest.mark.parametrize("num_tokens", [1, norm.MAX_TOKENS])
def test_it_norms_as_torch_does(num_tokens, size, num_parts, has_order, delta, weight, dtype):
    parts = noise(num_parts, num_tokens, size + 24, device="cuda", dtype=delta)[..., 8 : 8 + size]
    residual = noise(num_tokens, size, device="cuda", dtype=torch.float32, seed=1)
    residual *= torch.arange(1, num_tokens + 1, device="cuda")[:, None]
    gain = RMSNorm(noise(size, device="cuda", dtype=weight, seed=2), 0.5)
    order = random_order(size, "cuda") if has_order else None
    total = residual + parts.float().sum(0)
    expected = functional.rms_norm(total, (size,), gain.weight.float(), gain.eps)
    expected = expected if order is None else expected[:, order]

    normed = torch.empty(expected.shape, dtype=dtype, device="cuda")
    assert norm.takes(residual, parts, gain, normed)
    norm.add_rms_norm(residual, parts, gain, order, normed)
    torch.testing.assert_close(residual, total)
    assert max(map(relative_error, normed, expected)) < torch.finfo(dtype).eps
