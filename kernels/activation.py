"""Elementwise kernels after a GEMM: the gated activation, and soft-capping of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.fp8.rows import FP8, new_rows
from exserve.kernels.fp8.write import quantize_row, store_row, widen_runs
from exserve.kernels.metadata import Activation
from exserve.kernels.triton_utils import (
    is_hopper,
    load_partials,
    pdl_launch_next,
    pdl_wait,
    saturate,
    store_saturated,
    tanh,
)


def act_and_mul(gate_up: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    num_splits, num_tokens, width = gate_up.shape
    size, block = width if activation == "relu2" else width // 2, 1024
    output = gate_up.new_empty(num_tokens, size, dtype=dtype)
    _act_and_mul[(num_tokens, triton.cdiv(size, block))](
        gate_up,
        num_splits,
        output,
        size,
        block,
        *activation_constants(activation),
        launch_pdl=is_hopper(),
    )
    return output


def activation_constants(activation: Activation) -> tuple[str, float | None, float | None]:
    """The last three arguments of `load_activated`."""
    return (activation, None, None) if isinstance(activation, str) else ("clamped", *activation)


@triton.jit(do_not_specialize=["num_splits"])
def _act_and_mul(
    gate_up: tl.tensor,
    num_splits: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    pdl_launch_next()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait()
    result = load_activated(gate_up, columns, columns < SIZE, num_splits, SIZE, KIND, ALPHA, LIMIT)
    store_saturated(output + tl.program_id(0).to(tl.int64) * SIZE + columns, result, columns < SIZE)


def act_and_quantize(
    gate_up: Tensor, activation: Activation, dtype: torch.dtype, widens_runs: bool
) -> Tensor:
    """`quantize_rows` of `act_and_mul`. A token's scale needs its whole row in one program."""
    num_splits, num_tokens, width = gate_up.shape
    size = width if activation == "relu2" else width // 2
    rows, block = new_rows(gate_up, num_tokens, size, FP8), triton.next_power_of_2(size)
    _act_and_quantize[(num_tokens,)](
        gate_up,
        num_splits,
        rows,
        size,
        block,
        tl.float16 if dtype == torch.float16 else tl.bfloat16,
        widens_runs,
        *activation_constants(activation),
        num_warps=max(1, min(block // 512, 16)),
        launch_pdl=is_hopper(),
    )
    return rows


@triton.jit(do_not_specialize=["num_splits"])
def _act_and_quantize(
    gate_up: tl.tensor,
    num_splits: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDENS_RUNS: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    pdl_wait()
    row = load_activated(gate_up, columns, columns < SIZE, num_splits, SIZE, KIND, ALPHA, LIMIT)
    codes = quantize_row(saturate(row, DTYPE), rows, SIZE)
    if WIDENS_RUNS:
        codes = widen_runs(codes)
    store_row(rows, codes, SIZE)


@triton.jit
def load_activated(
    gate_up: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    num_splits: tl.tensor,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """The activation at some columns of the row that the grid's first axis names."""
    WIDTH: tl.constexpr = SIZE if KIND == "relu2" else 2 * SIZE
    gate_up += tl.program_id(0).to(tl.int64) * WIDTH + columns
    up = load_partials(gate_up + (WIDTH - SIZE), mask, num_splits, WIDTH)
    gate = up if KIND == "relu2" else load_partials(gate_up, mask, num_splits, WIDTH)
    if KIND == "relu2":
        gate = tl.where(gate < 0, 0.0, gate)
    elif KIND == "gelu":
        gate *= 0.5 * (1 + tanh(0.7978845608 * (gate + 0.044715 * gate * gate * gate)))
    elif KIND == "silu":
        gate *= tl.sigmoid(gate)
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        gate *= tl.sigmoid(ALPHA * gate)
        up = tl.clamp(up, -1.0 * LIMIT, 1.0 * LIMIT, tl.PropagateNan.ALL) + 1
    return gate * up


def soft_cap(partials: Tensor, cap: float) -> Tensor:
    num_splits, num_tokens, size = partials.shape
    capped = partials.new_empty(num_tokens, size, dtype=torch.float32)
    block = 1024
    _soft_cap[(num_tokens, triton.cdiv(size, block))](
        partials, num_splits, capped, cap, size, block, launch_pdl=is_hopper()
    )
    return capped


@triton.jit(do_not_specialize=["num_splits"])
def _soft_cap(
    partials: tl.tensor,
    num_splits: tl.tensor,
    capped: tl.tensor,
    cap: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < SIZE, tl.program_id(0).to(tl.int64) * SIZE + columns
    pdl_wait()
    total = load_partials(partials + places, inside, num_splits, SIZE)
    tl.store(capped + places, tanh(total / cap) * cap, inside)
