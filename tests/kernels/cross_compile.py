"""Compile every kernel for cards that need not be present, and print its shared memory on each.

Usage: python -m tests.kernels.cross_compile ARCHITECTURE...
"""

import json
import sys
import warnings
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from exserve.kernels.activation import act_and_quantize
from exserve.kernels.backend import triton_backend, with_quantized_cache
from exserve.kernels.exl3.linear import Exl3Linear
from exserve.kernels.fp8 import packed as fp8_packed
from exserve.kernels.fp8.linear import fp8_linear
from exserve.kernels.fp8.rows import FP8, split_rows
from exserve.kernels.fp8.write import quantize
from exserve.kernels.gemm import matmul
from exserve.kernels.gemm.linear import exl2_linear, gptq_linear
from exserve.kernels.gemm.scaled import scaled_linear
from exserve.kernels.gptq import GptqMatrix
from exserve.kernels.invariant import matmul as invariant
from exserve.kernels.linear_attention.fused import linear_attention
from exserve.kernels.metadata import AttentionParams, LoraStack, RMSNorm
from exserve.kernels.moe.interface import Expert, Router
from exserve.kernels.moe.routing import Routing
from exserve.kernels.scaled import ScaledMatrix
from exserve.kernels.triton_utils import is_hopper
from tests.kernels.batches import scattered_batch
from tests.kernels.matrices import MIXES, packed
from tests.kernels.recurrent import NEMOTRON, QWEN3_5, Row, random_weights, state_batch
from tests.support.exl3 import random_stored
from tests.support.gptq_packer import pack_gptq

MULTIPROCESSOR_KIB = {80: 164, 86: 100, 89: 100, 90: 228, 120: 100}
"""Shared memory. CUDA keeps 1 KiB of it for each program."""


class AbsentCard:
    def __init__(self, architecture):
        self._target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        """Triton keeps a target, and its kernels, for each device."""
        return self._target.arch

    def get_current_stream(self, device):
        return 0


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def launch_the_largest_of_each():
    ops = triton_backend()
    launch_gemms(ops)
    launch_exl3(ops)
    launch_four_bits(ops)
    if triton.runtime.driver.active.get_current_target().arch >= 89:
        launch_fp8(ops)
    launch_invariant_gemm()
    launch_row_kernels(ops)
    launch_attention(ops)


def launch_gemms(ops):
    tensors, _ = pack_gptq(torch.ones(256, 256), 64)
    gptq = GptqMatrix.from_stored(**tensors, zero_offset=1)
    exl2 = exl2_linear([packed(MIXES[0], 128)[0]], None)
    exl2(halves(matmul.MAX_FUSED_TOKENS, 256))
    exl2(halves(matmul.MAX_FUSED_TOKENS + 1, 256))

    codes = torch.zeros(256, 256, dtype=torch.uint8)
    fp8 = scaled_linear([ScaledMatrix("e4m3", codes, halves(256, 4), gptq.g_idx)], None)
    fp8(halves(matmul.MAX_FUSED_TOKENS, 256).bfloat16())
    fp8(halves(matmul.MAX_FUSED_TOKENS + 1, 256).bfloat16())

    # The grouped GEMM has the dense one's loop, so GPTQ is enough, and far quicker to compile.
    reversed_gptq = replace(gptq, g_idx=gptq.g_idx.flip(0))
    routed = [Expert(each, each, each) for each in (gptq, reversed_gptq)]
    experts = ops.experts(routed, Expert(*halves(3, 256, 256)), "silu", torch.float16, "cpu")
    routing = Routing(256, 1, "sigmoid", num_groups=8, top_groups=4, shared_expert="gated")
    x, slots = halves(512, 256), torch.zeros(512, dtype=torch.int32)
    experts(x, *ops.route(x, Router(routing, halves(257, 256)), slots))


def launch_invariant_gemm():
    x, weight = halves(matmul.MAX_FUSED_TOKENS + 1, 256), halves(128, 256)
    for num_segments in 1, 2:
        invariant.gemm(x, weight, 1.0, num_segments, halves(1, len(x), 128))


def launch_exl3(ops):
    """Both GEMMs have one loop, so the dense one takes the other assembly, at its least size.

    The highest rate takes the most shared memory.
    """
    narrow, _ = random_stored(128, 128, ("mcg", 1), torch.Generator(), "cpu")
    Exl3Linear([narrow], None)(halves(1, 128))
    matrix, _ = random_stored(256, 256, ("mul1", 8), torch.Generator(), "cpu")
    Exl3Linear([matrix], None)(halves(matmul.MAX_FUSED_TOKENS + 1, 256))
    experts = ops.experts([Expert(None, matrix, matrix)], None, "relu2", torch.float16, "cpu")
    experts(halves(512, 256), torch.zeros(1, 512), torch.zeros(1, 512, dtype=torch.int32))


def launch_four_bits(ops):
    """The scaled GEMM's nibbles, zero points and powers of two, and its loop in the grouped one."""
    codes, groups = torch.ones(128, 64, dtype=torch.uint8), torch.arange(128) // 32
    int4 = ScaledMatrix("int4", codes, halves(128, 4), groups, codes[:, :4].char())
    scaled_linear([int4], None).dequantize(range(128), torch.float16)
    mxfp4 = ScaledMatrix("e2m1", codes, codes[:, :4], groups, scale_type="e8m0")
    experts = ops.experts([Expert(None, mxfp4, mxfp4)], None, "relu2", torch.float16, "cpu")
    experts(halves(1, 128), torch.zeros(1, 1), torch.zeros(1, 1, dtype=torch.int32))


def launch_fp8(ops):
    gptq = GptqMatrix.from_stored(**pack_gptq(torch.ones(256, 256), 64)[0], zero_offset=1)
    matrix, scales = gptq_linear([gptq], None).matrix, torch.ones(256)
    rows = split_rows(act_and_quantize(halves(1, 256, 512), "silu", torch.float16, is_hopper()))
    fp8_packed.gemm(*rows, matrix, scales, None, matmul.choose_tiling(256, 2, 2))
    fp8_packed.expand(matrix, scales)
    quantize(halves(1, 256), is_hopper())
    codes, groups = torch.zeros(256, 256, dtype=torch.uint8), torch.arange(256) // 128
    stored = scaled_linear([ScaledMatrix("e4m3", codes, halves(256, 2), groups)], None)
    fp8_linear(stored, None, torch.float16)(halves(256, 256))
    order = torch.zeros(8192, dtype=torch.int32)
    ops.rms_norm(halves(1, 1, 8192), RMSNorm(halves(8192), 1e-5), order, FP8)


def launch_row_kernels(ops):
    row, order = torch.zeros(1, 8192), torch.zeros(8192, dtype=torch.int32)
    norm = RMSNorm(row[0], 1e-5)
    for delta_norm, activation in (None, "silu"), (norm, "gelu"):
        ops.reorder(ops.add_rms_norm(row, row[None], delta_norm, norm, order, torch.float16), order)
        ops.act_and_mul(row[None], activation, torch.float16)
    ops.gate_output(halves(1, 16, 256), torch.zeros(1, 1, 9216), order[:4096])
    stack = LoraStack(halves(192, 8192), halves(8192, 192), order[:192])
    ops.add_lora(row, row.half(), stack, order[:1])
    ops.soft_cap(row[None], 30.0)
    ops.rms_norm_pair(row.half(), row, (RMSNorm(row[0], 1e-6),) * 2, torch.float16)
    ops.shift_states(row.half(), state_batch([Row(1, 1, 0)]), row[None])
    ops.sample(torch.zeros(1, 128256), torch.zeros(1, 4), torch.zeros(1, dtype=torch.int64))
    ops.apply_masks(halves(1, 128256), order[:1].long(), torch.zeros(1, 16032, dtype=torch.uint8))


def launch_attention(ops):
    batch, num_pages = scattered_batch([(0, 1), (0, 2)], ops.page_size, "cpu")
    slots, cos_sin_cache = (num_pages, ops.page_size), torch.zeros(2, 64)
    for head_size, params in (
        (128, AttentionParams(0.1)),
        (128, AttentionParams(0.1, 50.0, 4096, torch.zeros(8))),
        (256, AttentionParams(0.1)),
        (256, AttentionParams(0.1, 50.0, 4096)),
        (512, AttentionParams(0.1)),
    ):
        cache, qkv = halves(2, *slots, 1, head_size), torch.zeros(1, 3, 10 * head_size)
        norm = RMSNorm(torch.zeros(9, head_size), 1e-5) if params.cap else None
        queries = ops.rope_and_cache(qkv, norm, cos_sin_cache, cache, batch)
        ops.attend(queries, cache, batch, params)
        if not params.cap:
            ops.attend(queries, cache, batch, params, is_invariant=True)
        if head_size == 256 and not params.cap:
            ops.attend(queries, cache, replace(batch, nums_later_drafts=batch.seq_lens), params)

    cache, norm = halves(1, *slots, 1, 576), RMSNorm(torch.zeros(512), 1e-5)
    inputs = halves(1, 3, 32 * 192), halves(1, 3, 576), norm, halves(32, 128, 512)
    queries = ops.rope_and_cache_latent(*inputs, cos_sin_cache, cache, batch, True)
    ops.attend_latent(queries, cache, batch, AttentionParams(0.1), 512)

    rows = state_batch([Row(1, 1, 0), Row(0, 15, 1)])
    for layer in replace(QWEN3_5, max_drafts=15), NEMOTRON:
        x, states = (
            torch.zeros(1, 16, layer.projected_width).half(),
            torch.zeros(2, layer.state_size),
        )
        linear_attention(x, x, random_weights(layer, "cpu"), states, rows, layer, None, x.dtype)

    # Codes take less shared memory than 16 bits do, so one shape is enough.
    ops = with_quantized_cache(ops, 4, torch.float16)
    cache = ops.new_cache((2, *slots), (1, 64), torch.float16, "cpu")
    queries = ops.rope_and_cache(torch.zeros(1, 3, 640), None, cos_sin_cache, cache, batch)
    ops.attend(queries, cache, batch, AttentionParams(0.1))


def compile_for(architecture):
    triton.runtime.driver.set_active(AbsentCard(architecture))
    is_hopper.cache_clear()
    matmul.shared_memory_bytes = lambda: MULTIPROCESSOR_KIB[architecture] * 1024
    run, shared_bytes = triton.JITFunction.run, {}

    def compile_only(function, *args, **kwargs):
        kernel = run(function, *args, **kwargs | {"warmup": True})
        assert kernel.metadata.target.arch == architecture
        assert kernel.metadata.enable_fp_fusion
        shared_bytes[kernel.name] = max(kernel.metadata.shared, shared_bytes.get(kernel.name, 0))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch_the_largest_of_each()
    return shared_bytes


if __name__ == "__main__":
    warnings.filterwarnings("error", category=UserWarning, module="triton")
    print(json.dumps({name: compile_for(int(name)) for name in sys.argv[1:]}))
