"""A draft head's input: the hidden state before each token, normed beside its embedding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.metadata import AttentionMetadata, RMSNorm
from exserve.kernels.triton_utils import is_hopper, load_saturated, pdl_wait, store_saturated

BLOCK = 1024


def shift_states(hidden: Tensor, batch: AttentionMetadata, pages: Tensor) -> Tensor:
    hidden, table = hidden.contiguous(), batch.page_table
    previous, size = hidden.roll(1, 0), hidden.shape[1]
    _carry[(len(batch.seq_lens), triton.cdiv(size, BLOCK))](
        hidden,
        previous,
        pages,
        batch.cu_seqlens_q,
        batch.seq_lens,
        table,
        table.stride(0),
        pages.stride(0),
        pages.shape[1],
        size,
        BLOCK,
    )
    return previous


@triton.jit
def _carry(
    hidden: tl.tensor,
    previous: tl.tensor,
    pages: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    table: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's first token gets its state, unless it continues the row before."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(cu_seqlens_q + row), tl.load(cu_seqlens_q + row + 1)
    if start == end:
        return
    entries, is_real = table + row * TABLE_WIDTH, columns < SIZE
    own = pages + tl.load(entries).to(tl.int64) * PAGE_STRIDE + columns
    snapshot = pages + tl.load(entries + 2).to(tl.int64) * PAGE_STRIDE + columns
    length, offset = tl.load(seq_lens + row), tl.load(entries + 3)
    position = length - (end - start)
    if tl.load(entries + 1) == 0:
        carried = tl.where(position > 0, tl.load(own + position % SLOTS * SIZE, is_real), 0.0)
        tl.store(previous + start * SIZE + columns, carried.to(previous.dtype.element_ty), is_real)
    tl.debug_barrier()  # A longer row may end in the slot that it starts from.
    last = tl.load(hidden + (end - 1) * SIZE + columns, is_real)
    tl.store(own + length % SLOTS * SIZE, last.to(tl.float32), is_real)
    if offset > 0:
        kept = tl.load(hidden + (start + offset - 1) * SIZE + columns, is_real)
        tl.store(snapshot + (position + offset) % SLOTS * SIZE, kept.to(tl.float32), is_real)


def rms_norm_pair(
    first: Tensor, second: Tensor, norms: tuple[RMSNorm, RMSNorm], dtype: torch.dtype
) -> Tensor:
    num_tokens, size = first.shape
    normed = first.new_empty(num_tokens, 2 * size, dtype=dtype)
    block = triton.next_power_of_2(size)
    _norm_pair[(num_tokens, 2)](
        first.contiguous(),
        *norms[0],
        second.contiguous(),
        *norms[1],
        normed,
        size,
        block,
        num_warps=max(1, min(block // 256, 16)),
        launch_pdl=is_hopper(),
    )
    return normed


@triton.jit
def _norm_pair(
    first: tl.tensor,
    first_weights: tl.tensor,
    first_eps: tl.tensor,
    second: tl.tensor,
    second_weights: tl.tensor,
    second_eps: tl.tensor,
    normed: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.program_id(1) == 0:
        _norm_half(first, first_weights, first_eps, normed, SIZE, BLOCK)
    else:
        _norm_half(second, second_weights, second_eps, normed + SIZE, SIZE, BLOCK)


@triton.jit
def _norm_half(
    rows: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    normed: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < SIZE
    weight = tl.load(weights + columns, inside, 0.0)
    pdl_wait()
    x = load_saturated(rows + token * SIZE + columns, inside)
    x = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight
    store_saturated(normed + token * 2 * SIZE + columns, x, inside)
