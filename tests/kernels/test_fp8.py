"""8-bit activations: each kernel against torch's own rounding to FP8."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.kernels import norm, reference
from exserve.kernels.backend import Backend, triton_backend
from exserve.kernels.exl3.linear import Exl3Linear
from exserve.kernels.fp8 import linear as fp8
from exserve.kernels.fp8.linear import fp8_linear
from exserve.kernels.fp8.rows import FP8, choose_scales, decode_rows, round_weights
from exserve.kernels.gemm import packing
from exserve.kernels.gemm.linear import exl2_linear, gptq_linear
from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS
from exserve.kernels.gemm.scaled import scaled_linear
from exserve.kernels.gptq import GptqMatrix
from exserve.kernels.metadata import RMSNorm
from tests.kernels.batches import decoder_logits, noise
from tests.kernels.matrices import MIXES, packed
from tests.kernels.test_scaled import random_matrix
from tests.support.devices import HAS_GPU, relative_error
from tests.support.exl3 import random_stored
from tests.support.gptq_packer import pack_gptq
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="the GPU has no FP8"
)

LONG = MAX_FUSED_TOKENS + 1
TOKEN_COUNTS = [
    33,
    LONG,
    *([64, 65, 100, 129, 300, fp8.MAX_TOKENS_ON_HOPPER + 1] if HAS_GPU else []),
]
BOUND = 8e-3
"""A few roundings fall the other way. Leaving either operand unrounded would give over 0.02."""


@pytest.fixture(autouse=True)
def _let_the_interpreter_round_to_fp8(monkeypatch):
    """It would lose the carry out of a mantissa."""
    if HAS_GPU:
        return
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def exactly(values, source, target, rounding):
        if source == tl.float8e4nv and target == tl.float16:
            return torch.tensor(values).view(FP8).half().numpy().view(np.uint16)
        if target == tl.float8e4nv:
            return torch.tensor(values).clamp(-448, 448).to(FP8).view(torch.uint8).numpy()
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", exactly)


def rounded(x):
    scales = x.float().abs().amax(1, keepdim=True) / 448
    return (x / scales).to(FP8).float() * scales


def assert_multiplies(linear, weight, bias=0, token_counts=TOKEN_COUNTS, dtype=torch.float16):
    """weight: [inputs, outputs], as the tensor cores are to see it."""
    for num_tokens in {max(each, linear.min_fp8_tokens) for each in token_counts}:
        x = noise(num_tokens, len(weight), device=weight.device, dtype=dtype)
        x *= 1 + torch.arange(num_tokens, device=x.device)[:, None] % 7
        output = linear(reference.reorder(x, linear.fp8_order, FP8))
        assert relative_error(output.float().sum(0), rounded(x) @ weight + bias) < BOUND
        if HAS_GPU or num_tokens < LONG:  # The interpreter is slow over so many rows.
            own = linear(reference.reorder(x, linear.order))
            assert relative_error(own.float().sum(0), output.float().sum(0)) < BOUND


def as_multiplied(linear, weight):
    """The rounded weights, read back through the GEMM. Each must be a neighbour of the true one."""
    eye = torch.eye(len(weight), device=weight.device).half()
    inputs = eye.repeat(-(-linear.min_fp8_tokens // len(eye)), 1)
    found = linear(reference.reorder(inputs, linear.fp8_order, FP8)).float().sum(0)[: len(eye)]
    assert ((found - weight).abs() <= weight.abs() / 15 + weight.abs().amax(0) / 500).all()
    assert relative_error(found, weight) < 0.027
    return found


def gptq(num_outputs, num_inputs, group_size, device):
    weight = noise(num_outputs, num_inputs, device="cpu", dtype=torch.float32) / 8
    weight *= 2.0 ** -(torch.arange(num_outputs)[:, None] % 5)
    tensors = {name: each.to(device) for name, each in pack_gptq(weight, group_size)[0].items()}
    return GptqMatrix.from_stored(**tensors, zero_offset=1)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_the_kernels_before_a_gemm_round_its_inputs(is_ordered, device):
    x = noise(3, 192, device=device) * torch.tensor([[1], [0], [3000]], device=device).half()
    order = torch.arange(256, device=device).flip(0).int() % 192 if is_ordered else None
    weights, qkv = RMSNorm(noise(192, device=device), 1e-5), noise(1, 3, 512, device=device)
    for run in (
        lambda ops, dtype: ops.reorder(x, order, dtype),
        lambda ops, dtype: ops.gate_output(x.view(3, 3, 64), qkv, order, dtype),
        lambda ops, dtype: ops.add_rms_norm(
            x.float(), x[None].float(), None, weights, order, dtype
        ),
    ):
        expected = rounded(run(reference, torch.float16)).nan_to_num()
        for ops in norm, reference:
            found = decode_rows(run(ops, FP8))
            assert not found[1].any()
            assert max(relative_error(found[row], expected[row]) for row in (0, 2)) < 0.015


def test_chosen_scales_round_better_than_the_largest_weights_do(device):
    weight = gptq(64, 512, 64, device).decode().T
    error = relative_error(round_weights(weight, choose_scales(weight)), weight)
    assert error < 0.9 * relative_error(rounded(weight), weight)
    mxfp4 = replace(random_matrix("MXFP4", 16, 256, device), row_scales=None).decode().T
    mxfp4[0] = 0
    assert torch.equal(round_weights(mxfp4, choose_scales(mxfp4)), mxfp4)


@pytest.mark.parametrize("on_hopper", [True, False])
def test_gptq_with_a_bias_in_slices_and_after_an_activation(on_hopper, device, monkeypatch):
    monkeypatch.setattr(packing, "is_hopper", lambda: on_hopper)
    monkeypatch.setattr(fp8, "MAX_SCRATCH_BYTES", 128 * 256)
    matrix, bias = gptq(160, 256, 128, device), noise(160, device=device)
    weight = as_multiplied(
        fp8_linear(gptq_linear([matrix], None), None, bias.dtype), matrix.decode()
    )
    exact = gptq_linear([matrix], bias)
    linear = fp8_linear(exact, bias, bias.dtype)
    assert_multiplies(linear, weight, bias)

    gate_up = noise(2, linear.min_fp8_tokens, 512, device=device, dtype=torch.float32)
    x = reference.act_and_mul(gate_up, "silu", bias.dtype)
    output = linear.after_activation(gate_up, "silu", bias.dtype)
    assert relative_error(output.float().sum(0), linear(x).float().sum(0)) < BOUND
    assert len(x) - 1 == (128 if exact.is_on_hopper else 32)
    assert torch.equal(linear(x[:-1]), exact(x[:-1]))


@pytest.mark.parametrize("is_compact", [False, True])
def test_exl2_of_mixed_widths(is_compact, device):
    mix = MIXES[-2] if HAS_GPU else [(8, 32, 32), (6, 96, 32), (3, 64, 64)]
    matrix, weight = packed(mix, 96, device)
    linear = fp8_linear(exl2_linear([matrix], None, is_compact), None, torch.float16)
    assert_multiplies(linear, as_multiplied(linear, weight))


@pytest.mark.parametrize("kind", ["FP8 by row", "FP8 by block"])
def test_fp8_weights_are_not_rounded_again(kind, device):
    matrix = random_matrix(kind, 144, 320, device)
    for dtype in [torch.float16, torch.bfloat16][: 1 + HAS_GPU]:
        bias = noise(144, device=device, dtype=dtype)
        linear = fp8_linear(scaled_linear([matrix], bias), bias, dtype)
        assert_multiplies(linear, matrix.decode(), bias, dtype=dtype)


@pytest.mark.parametrize("kind", ["MXFP8", "NVFP4", "int8", "int4"])
def test_other_scaled_weights_are_expanded_for_long_steps(kind, device, monkeypatch):
    monkeypatch.setattr(fp8, "MAX_SCRATCH_BYTES", 128 * 192)
    matrix = random_matrix(kind, 144, 192, device, act_order=kind == "int4")
    linear = fp8_linear(scaled_linear([matrix], None), None, torch.float16)
    assert_multiplies(linear, as_multiplied(linear, matrix.decode()), 0, [LONG])


def test_exl3_with_padding_between_matrices_and_a_bias(device):
    generator = torch.Generator().manual_seed(0)
    matrices = [random_stored(size, 192, ("mul1", 4), generator, device)[0] for size in (64, 96)]
    weight, bias = torch.cat([each.decode() for each in matrices], 1), noise(160, device=device)
    plain, biased = (fp8_linear(Exl3Linear(matrices, b), b, bias.dtype) for b in (None, bias))
    assert_multiplies(biased, as_multiplied(plain, weight), bias, [LONG])


def test_a_matrix_whose_sizes_cublas_refuses_stays_in_16_bits(device):
    exact = gptq_linear([gptq(24, 128, 128, device)], None)
    assert fp8_linear(exact, None, torch.float16) is exact


def test_the_decoder_is_as_near_to_16_bits_as_its_emulation_is(device, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "is_hopper", lambda: True)
    folder = write_tiny_model(tmp_path, exl2=True, num_hidden_layers=1, attention_bias=True)
    checkpoint, fast = Checkpoint.open(folder), triton_backend()
    plain = Backend(page_size=fast.page_size)

    def logits(backend, bits, dtype):
        backend = replace(backend, activation_bits=bits)
        return decoder_logits(checkpoint, backend, dtype, [(20, 129 if HAS_GPU else 65)], device)

    exact = logits(plain, 16, torch.float32)
    emulated = relative_error(logits(plain, 8, torch.float32), exact)
    assert 0.01 < emulated < 0.15
    assert relative_error(logits(fast, 8, torch.float16), exact) == pytest.approx(emulated, rel=0.2)
