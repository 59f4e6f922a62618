"""The chunked form, for rows of several tokens.

After the convolution, `_solve` does all that needs no state, for every chunk at once. `_scan` then
takes each row's chunks in turn with the state in registers, so no state between chunks is stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.linear_attention import reference
from exserve.kernels.linear_attention.chunks import (
    CHUNK,
    locate_chunk,
    most_chunks,
    row_arguments,
    row_counts,
)
from exserve.kernels.linear_attention.common import (
    block_size,
    count_accepted,
    gate_column,
    head_state,
    projected_columns,
    softplus,
)
from exserve.kernels.linear_attention.convolution import convolve
from exserve.kernels.linear_attention.params import MAX_CONV_SIZE, LinearAttentionParams
from exserve.kernels.metadata import AttentionMetadata
from exserve.kernels.triton_utils import is_hopper, pdl_wait

_MAX_HISTORY = tl.constexpr(MAX_CONV_SIZE - 1)
SCAN_VALUES = 64
"""The values of one program of the scan: the rows of one of Hopper's wgmma instructions."""


def prefill(
    projected: Tensor,
    gates: Tensor,
    weights: reference.LinearAttentionWeights,
    cache: Tensor,
    batch: AttentionMetadata,
    params: LinearAttentionParams,
    output: Tensor,
) -> None:
    """projected, gates: [tokens, columns]. The tensor cores' operands take `output`'s dtype."""
    p, num_tokens = params, len(projected)
    qkv = output.new_empty(num_tokens, p.conv_width)
    # For each token and head, its row of its chunk's attention scores, and of the solved system.
    scores = output.new_empty(num_tokens, p.num_heads, 1 + p.is_delta_rule, CHUNK.value)
    # The decay from its chunk's start to each token, and the weight of its update at the end.
    decays = output.new_empty(num_tokens, p.num_heads, 2, dtype=torch.float32)
    convolve(projected, weights, cache, batch, p, qkv)
    shared = {"qkv": qkv, "scores": scores, "decays": decays, "P": p, **row_arguments(batch)}
    shared |= {"KEYS": block_size(p.key_size), "launch_pdl": is_hopper()}
    # Mamba2's heads have too little work each to be worth loading their keys again.
    heads = 1 if p.is_delta_rule else p.group
    _solve[(p.num_heads // heads, most_chunks(num_tokens, batch))](
        gates,
        weights.decay_rate,
        weights.dt_bias,
        weights.skip,
        GATES_WIDTH=gates.stride(0),
        HEADS=heads,
        **shared,
        num_stages=1,
    )
    # Each stage holds a chunk's queries, keys, values and scores in shared memory.
    num_stages = (3 if is_hopper() else 2) - (p.key_size > 128 or output.itemsize > 2)
    _scan[(triton.cdiv(p.value_size, SCAN_VALUES), p.num_heads, batch.num_prefills)](
        output,
        projected,
        cache,
        cache.stride(0),
        batch.seq_lens,
        WIDTH=projected.stride(0),
        CHANNELS=block_size(p.head_channels),
        VALUES=SCAN_VALUES,
        STAGES=num_stages,
        **shared,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _solve(
    gates: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    cu_seqlens_q: tl.tensor,
    page_table: tl.tensor,
    num_rows: tl.tensor,
    qkv: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    P: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One chunk of some value heads that share a key head."""
    _, start, end = locate_chunk(cu_seqlens_q, page_table, num_rows, tl.program_id(1), ROWS)
    pdl_wait()
    if start >= end:
        return
    first_head, count, start = tl.program_id(0) * HEADS, end - start, start.to(tl.int64)
    tokens, dims = tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :]
    is_real, i, j = tokens < count, tokens[:, None], tokens[None, :]
    qkv += start * P.conv_width + first_head // P.group * P.key_size
    queries, inside = qkv + (i * P.conv_width + dims), (i < count) & (dims < P.key_size)
    q, k = tl.load(queries, inside, 0.0), tl.load(queries + P.key_width, inside, 0.0)
    qk = tl.dot(q, tl.trans(k))
    if P.is_delta_rule:
        kk = tl.dot(k, tl.trans(k))

    SCORES: tl.constexpr = CHUNK * (1 + P.is_delta_rule)
    for member in range(HEADS):
        head = first_head + member
        own = gates + (start + tokens) * GATES_WIDTH + gate_column(head, P)
        dt = tl.load(own + P.dt_start, is_real, 0.0).to(tl.float32)
        dt = tl.where(is_real, softplus(dt + tl.load(dt_bias + head)), 0.0)
        total = tl.cumsum(dt * tl.load(decay_rate + head))
        decay = tl.where(i >= j, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
        to_end = tl.exp(tl.sum(tl.where(tokens == CHUNK - 1, total, 0.0)) - total)
        targets = scores + (start * P.num_heads + head) * SCORES + (i * P.num_heads * SCORES + j)
        if P.is_delta_rule:
            tl.store(targets, qk * decay, i < count)
            beta = tl.sigmoid(tl.load(own, is_real, 0.0).to(tl.float32))
            inverse = _invert(kk * decay * beta[:, None], q.dtype)
            tl.store(targets + CHUNK, inverse * beta[None, :], i < count)
        else:
            own_value = tl.where(i == j, tl.load(skip + head), 0.0)
            tl.store(targets, qk * decay * dt[None, :] + own_value, i < count)
            to_end *= dt
        pairs = decays + ((start + tokens) * P.num_heads + head) * 2
        tl.store(pairs, tl.exp(total), is_real)
        tl.store(pairs + 1, to_end, is_real)


@triton.jit
def _invert(system: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The inverse of the unit lower triangular matrix that has `system` below its diagonal.

    Block substitution on the tensor cores: each round joins pairs of inverted diagonal blocks. The
    entries are at most 1, so fp16 holds them even when the model runs in bf16.
    """
    OPERAND: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    below = tl.where(i > j, -system, 0.0).to(OPERAND)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, below.to(tl.float32), 0.0))
    for level in range(1, 6):
        corners = tl.where((i ^ j) >> level == 1, below, 0.0)
        blocks = inverse.to(OPERAND)
        inverse = tl.dot(tl.dot(blocks, corners).to(OPERAND), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["num_rows"])
def _scan(
    output: tl.tensor,
    projected: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens_q: tl.tensor,
    page_table: tl.tensor,
    num_rows: tl.tensor,
    qkv: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Some values of one head of one row. All is transposed, to [values, keys or tokens], so that
    what depends on the state is the tensor core's left operand and never leaves the registers.
    """
    head, counts = tl.program_id(1), row_counts(cu_seqlens_q, num_rows, ROWS)
    row = tl.sum((counts == 1).to(tl.int32)) + tl.program_id(2)
    pdl_wait()
    if row >= tl.sum((counts > 0).to(tl.int32)):
        return
    first, last = tl.load(cu_seqlens_q + row), tl.load(cu_seqlens_q + row + 1)
    position, cut = tl.load(seq_lens + row) - (last - first), tl.load(page_table + 4 * row + 3)
    state = head_state(cache, tl.load(page_table + 4 * row), page_stride, head, P)
    snapshot = head_state(cache, tl.load(page_table + 4 * row + 2), page_stride, head, P)
    has_state, num_accepted = position > 0, count_accepted(state, tl.program_id(0), position, P)

    if tl.program_id(0) == 0:
        ages, channels = tl.arange(0, _MAX_HISTORY)[:, None], tl.arange(0, CHANNELS)[None, :]
        is_kept = (ages < P.conv_size - 1) & (channels < P.head_channels)
        places = P.matrix_size + ages * P.head_channels + channels
        inputs = projected + first.to(tl.int64) * WIDTH + projected_columns(head, channels, P)
        old = state + num_accepted * P.head_channels + places, inputs, ages, is_kept, has_state
        at_cut, at_end = _history(old, cut, P, WIDTH), _history(old, last - first, P, WIDTH)
        tl.debug_barrier()  # Every thread must have read what is overwritten.
        tl.store(snapshot + places, at_cut, tl.where(cut > 0, is_kept, False))
        tl.store(state + places, at_end, is_kept)

    SCORES: tl.constexpr = CHUNK * (1 + P.is_delta_rule)
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :]
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    is_key, is_value = keys < P.key_size, values < P.value_size
    cells, is_cell = keys * P.value_size + values, is_key & is_value
    matrix = tl.load(state + cells, tl.where(has_state, is_cell, False), 0.0)
    count = P.counts_start + tl.program_id(0)
    for index in range(tl.load(state + count, has_state, 0.0).to(tl.int32) + num_accepted):
        # As whole tiles, or their layout would become the matrix's.
        pending = state + P.pending_start + index * P.pending_size + tl.zeros_like(cells)
        old_key = tl.load(pending + keys, is_cell, 0.0)
        old_update = tl.load(pending + P.key_size + values, is_cell, 0.0)
        matrix = tl.fma(old_key, old_update, matrix * tl.load(state + P.decays_start + index))
    tl.debug_barrier()
    key_places = tokens[:, None] * P.conv_width + head // P.group * P.key_size + keys
    value_places = tokens[None, :] * P.conv_width + 2 * P.key_width + head * P.value_size + values
    score_places = (tokens[:, None] * P.num_heads + head) * SCORES + tokens[None, :]
    output_places = tokens[None, :] * P.value_width + head * P.value_size + values
    dtype: tl.constexpr = qkv.dtype.element_ty
    for segment in range((cut == 0).to(tl.int32), 2):
        end = tl.where(segment == 0, first + cut, last)
        for start in tl.range(first + segment * cut, end, CHUNK, num_stages=STAGES):
            is_real, base = start + tokens < end, tl.cast(start, tl.int64)
            own_qkv, own_scores = qkv + base * P.conv_width, scores + base * P.num_heads * SCORES
            q = tl.load(own_qkv + key_places, is_real[:, None] & is_key, 0.0)
            k = tl.load(own_qkv + P.key_width + key_places, is_real[:, None] & is_key, 0.0)
            update = tl.load(own_qkv + value_places, is_real[None, :] & is_value, 0.0)
            attention = tl.load(own_scores + score_places, is_real[:, None], 0.0)
            pairs = decays + ((start + tokens) * P.num_heads + head) * 2
            from_start, to_end = tl.load(pairs, is_real, 0.0), tl.load(pairs + 1, is_real, 0.0)
            final = tl.minimum(start + CHUNK, end) - 1
            whole = tl.load(decays + (final * P.num_heads + head) * 2)

            before = matrix.to(dtype)
            if P.is_delta_rule:
                inverse = tl.load(own_scores + CHUNK + score_places, is_real[:, None], 0.0)
                recalled = tl.dot(before, tl.trans(k)) * -from_start[None, :]
                # Two products and not one of a sum, so that the values are loaded ahead as well.
                update = tl.dot(update, tl.trans(inverse))
                update = tl.dot(recalled.to(dtype), tl.trans(inverse), update)
            mixed = tl.dot(before, tl.trans(q)) * from_start[None, :]
            mixed = tl.dot(update.to(dtype), tl.trans(attention), mixed)
            matrix = tl.dot((update * to_end[None, :]).to(dtype), k, matrix * whole)
            targets = output + base * P.value_width + output_places
            tl.store(targets, mixed, is_real[None, :] & is_value)
        written = tl.where(segment == 0, snapshot, state)
        tl.store(written + cells, matrix, is_cell)
        tl.store(written + count, 0.0)
        if P.max_drafts:
            tl.store(written + P.lengths_start + tl.program_id(0), position + end - first)


@triton.jit
def _history(old: tl.tuple, count: tl.tensor, P: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The convolution's last inputs after `count` of a row's tokens."""
    stored, inputs, ages, is_kept, has_state = old
    tokens = count + ages + (1 - P.conv_size)
    new = tl.load(inputs + tokens.to(tl.int64) * WIDTH, is_kept & (tokens >= 0), 0.0)
    is_old = tl.where(has_state, is_kept & (tokens < 0), False)
    return new.to(tl.float32) + tl.load(stored + count * P.head_channels, is_old, 0.0)
