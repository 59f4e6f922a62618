"""The recurrent form, for rows of one token: convolution, gates, update and norm in one kernel.

A program holds one head's matrix in registers, so it is read once and written at most once. It goes
on through the draft tokens that follow its row, and their own programs do nothing.

To be batch-invariant it takes the longer rows too, a token at a time, and leaves no update pending.
"""

import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.linear_attention.common import (
    L2_EPS,
    NUM_COUNTS,
    block_size,
    conv_columns,
    gate_column,
    head_state,
    projected_columns,
    silu,
    softplus,
    sum_splits,
)
from exserve.kernels.linear_attention.params import GateProjection, LinearAttentionParams
from exserve.kernels.linear_attention.reference import LinearAttentionWeights
from exserve.kernels.metadata import AttentionMetadata
from exserve.kernels.triton_utils import is_hopper, pdl_wait, prefetch

MAX_CHAIN = tl.constexpr(32)
"""The most rows that a token and its draft tokens may take."""
CELLS_PER_WARP = 4096
"""Half of its registers. More warps would only repeat the work that is not on the matrix."""
PREFETCH_PROGRAMS = 128
"""A program asks the L2 cache for the state of the one that starts so many later."""


def decode(
    projected: Tensor,
    gates: Tensor | GateProjection,
    weights: LinearAttentionWeights,
    cache: Tensor,
    batch: AttentionMetadata,
    params: LinearAttentionParams,
    output: Tensor,
    applies_norm: bool,
    takes_all_rows: bool = False,
) -> None:
    gate_weight, num_inputs = None, 0
    if isinstance(gates, GateProjection):
        x, gate_weight = gates
        gates, num_inputs = x[None], x.shape[1]
    keys, values = block_size(params.key_size), block_size(params.value_size)
    _recurrent[(params.num_heads, len(batch.seq_lens) if takes_all_rows else batch.num_decodes)](
        projected,
        len(projected),
        projected.stride(0),
        gates,
        len(gates),
        gates.stride(0),
        gate_weight,
        *weights[:-1],
        weights.norm if applies_norm else None,
        cache,
        cache.stride(0),
        batch.cu_seqlens_q,
        batch.seq_lens,
        batch.page_table,
        output,
        PREFETCH_PROGRAMS // params.num_heads,
        params,
        projected.stride(1),
        gates.stride(1),
        num_inputs,
        block_size(num_inputs),
        keys,
        values,
        block_size(params.head_channels + params.value_size),
        block_size(params.max_pending * params.pending_size),
        takes_all_rows,
        launch_pdl=is_hopper(),
        num_warps=max(keys * values // CELLS_PER_WARP, 4),
        maxnreg=128 if keys * values <= 2 * CELLS_PER_WARP else None,
    )


@triton.jit(do_not_specialize=["num_splits", "num_gate_splits", "gate_split_stride", "rows_ahead"])
def _recurrent(
    projected: tl.tensor,
    num_splits: tl.tensor,
    split_stride: tl.tensor,
    gates: tl.tensor,
    num_gate_splits: tl.tensor,
    gate_split_stride: tl.tensor,
    gate_weight: tl.tensor,
    conv: tl.tensor,
    conv_bias: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    norm: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    page_table: tl.tensor,
    output: tl.tensor,
    rows_ahead: tl.tensor,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHANNELS: tl.constexpr,
    PENDING: tl.constexpr,
    ALL_ROWS: tl.constexpr,
) -> None:
    """With `gate_weight`, `gates` holds the inputs of that matrix and not its outputs."""
    head, first = tl.program_id(0), tl.program_id(1)
    source, length = tl.load(page_table + 4 * first), tl.load(seq_lens + first)
    # Rows of one token come first, so such a row's number is also its token's.
    rows = first + tl.arange(0, MAX_CHAIN)
    is_row = rows < tl.num_programs(1)
    counts = tl.load(cu_seqlens_q + rows + 1, is_row, 0) - tl.load(cu_seqlens_q + rows, is_row, 0)
    is_draft = tl.load(page_table + 4 * rows, is_row, 0) < 0
    is_own = (counts == 1) & (is_draft == (rows > first))
    end = tl.min(tl.where(is_own, first + MAX_CHAIN, rows), 0)
    start, has_state = first, length > 1
    if ALL_ROWS:
        start = tl.load(cu_seqlens_q + first)
        count = tl.load(cu_seqlens_q + first + 1) - start
        end, has_state = start + tl.where(count > 1, count, end - first), length > count
    if end == start:
        pdl_wait()
        return

    # The state was written by an earlier step, so it can be read while the projection still runs.
    keys, values, channels = tl.arange(0, KEYS), tl.arange(0, VALUES), tl.arange(0, CHANNELS)
    is_key, is_value, is_conv = keys < P.key_size, values < P.value_size, channels < P.head_channels
    state = head_state(cache, source, page_stride, head, P)
    cells, is_cell = _cells(state, P, KEYS, VALUES)
    matrix = tl.reshape(tl.load(cells, tl.where(has_state, is_cell, False), 0.0), KEYS, VALUES)
    num_pending = tl.load(state + P.counts_start, has_state, 0.0).to(tl.int32)
    has_later = (rows_ahead > 0) & (first + rows_ahead < tl.num_programs(1))
    later = tl.load(page_table + 4 * (first + rows_ahead), has_later, -1)
    later_state = head_state(cache, later, page_stride, head, P)
    prefetch(later_state, tl.where(later >= 0, 4 * P.head_state_size, 0))
    places = tl.arange(0, PENDING)
    pending = tl.load(state + P.pending_start + places, places < P.max_pending * P.pending_size)
    history: tl.tuple = ()
    for tap in tl.static_range(tl.constexpr(P.conv_size - 1)):
        inputs = state + P.matrix_size + tap * P.head_channels + channels
        history += (tl.load(inputs, tl.where(has_state, is_conv, False), 0.0),)
    taps: tl.tuple = ()
    columns = conv_columns(head, channels, P)
    for tap in tl.static_range(tl.constexpr(P.conv_size)):
        taps += (tl.load(conv + tap * P.conv_width + columns, is_conv, 0.0),)
    if conv_bias is not None:
        bias = tl.load(conv_bias + columns, is_conv, 0.0)
    rate, dt_shift = tl.load(decay_rate + head), tl.load(dt_bias + head)
    if skip is not None:
        skip_weight = tl.load(skip + head)
    if norm is not None:
        norm_weight = tl.load(norm + head * P.value_size + values, is_value, 0.0)
    gate = gate_column(head, P)
    if gate_weight is not None:
        features = tl.arange(0, INPUTS)
        is_feature = features < NUM_INPUTS
        b_weight = tl.load(gate_weight + gate * NUM_INPUTS + features, is_feature, 0.0)
        gate_weight += (gate + P.dt_start) * NUM_INPUTS
        dt_weight = tl.load(gate_weight + features, is_feature, 0.0)
    projected += projected_columns(head, channels, P)
    for index in range(num_pending):
        # The same operations as below, so the result does not depend on when a matrix is written.
        old_key = _take(pending, index * P.pending_size, keys, is_key)
        old_update = _take(pending, index * P.pending_size + P.key_size, values, is_value)
        matrix *= tl.load(state + P.decays_start + index)
        matrix = _add_outer(matrix, old_key, old_update)
    pdl_wait()

    for token in range(start, end):
        row, offset, is_last = token, 1, True
        if ALL_ROWS:
            row, offset = (
                tl.where(count > 1, first, token),
                tl.where(count > 1, token - start + 1, 1),
            )
            is_last = offset == count
        is_channel = channels < P.head_channels + P.value_size
        x = sum_splits(projected + token * WIDTH, is_channel, num_splits, split_stride)
        if gate_weight is not None:
            hidden = tl.load(gates + token * GATES_WIDTH + features, is_feature, 0.0).to(tl.float32)
            b, dt = tl.sum(hidden * b_weight, 0), tl.sum(hidden * dt_weight, 0)
        else:
            own = gates + token * GATES_WIDTH + gate
            b = sum_splits(own, True, num_gate_splits, gate_split_stride)
            dt = sum_splits(own + P.dt_start, True, num_gate_splits, gate_split_stride)
        target, snapshot = tl.load(page_table + 4 * row + 1), tl.load(page_table + 4 * row + 2)
        has_snapshot = tl.load(page_table + 4 * row + 3) == offset

        total = x * taps[P.conv_size - 1]
        for tap in tl.static_range(tl.constexpr(P.conv_size - 1)):
            total += history[tap] * taps[tap]
        if conv_bias is not None:
            total += bias
        history = _shift(history, x)
        activated = silu(tl.where(is_conv, total, x))
        k = _take(activated, P.key_size, keys, is_key)
        v = _take(activated, 2 * P.key_size, values, is_value)

        dt = softplus(dt + dt_shift)
        decay = tl.exp(dt * rate)
        matrix *= decay
        if P.is_delta_rule:
            k *= tl.rsqrt(tl.sum(k * k, 0) + L2_EPS)
            update = tl.sigmoid(b) * (v - tl.sum(k[:, None] * matrix, 0))
        else:
            update = dt * v
        matrix = _add_outer(matrix, k, update)
        if is_last:
            tl.debug_barrier()  # The target is usually the source, which all must have read.
            written = head_state(cache, target, page_stride, head, P)
            _store_history(written, history, P)
            is_in_place = (row == first) & (target == source) & has_state
            if not ALL_ROWS and is_in_place & (num_pending < P.max_pending):
                _store_count(state, num_pending + 1, P)
                tl.store(state + P.decays_start + num_pending, decay)
                record = state + P.pending_start + num_pending * P.pending_size
                tl.store(record + keys, k, is_key)
                tl.store(record + P.key_size + values, update, is_value)
            else:
                _store_matrix(written, matrix, P)

        q = _take(activated, 0, keys, is_key)
        mixed = tl.sum(q[:, None] * matrix, 0)
        if P.is_delta_rule:
            mixed *= tl.rsqrt((tl.sum(q * q, 0) + L2_EPS) * P.key_size)
        if skip is not None:
            mixed += skip_weight * v
        if norm is not None:
            mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) / P.value_size + P.eps) * norm_weight
            mixed *= _take(activated, P.head_channels, values, is_value)
        tl.store(output + token * P.value_width + head * P.value_size + values, mixed, is_value)
        if has_snapshot:
            copy = head_state(cache, snapshot, page_stride, head, P)
            _store_history(copy, history, P)
            _store_matrix(copy, matrix, P)


@triton.jit
def _shift(history: tl.tuple, newest: tl.tensor) -> tl.tuple:
    shifted: tl.tuple = ()
    for tap in tl.static_range(1, len(history)):
        shifted += (history[tap],)
    shifted += (newest,)
    return shifted


@triton.jit
def _take(x: tl.tensor, start: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, tl.gather(x, tl.where(mask, start + places, 0), 0), 0.0)


@triton.jit
def _add_outer(matrix: tl.tensor, key: tl.tensor, update: tl.tensor) -> tl.tensor:
    keys, updates = tl.broadcast(key[:, None], update[None, :])
    return tl.fma(keys, updates, matrix)


@triton.jit
def _cells(
    state: tl.tensor, P: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A matrix's places and mask, as 16 runs of rows. A thread has the same place in each run, so
    its addresses differ by constants and take one register."""
    first_keys, run = tl.arange(0, 16)[:, None] * (KEYS // 16), tl.arange(0, KEYS // 16 * VALUES)
    keys, values = run[None, :] // VALUES, run[None, :] % VALUES
    places = state + (keys * P.value_size + values)
    places = tl.broadcast_to(places, 16, KEYS // 16 * VALUES) + first_keys * P.value_size
    return places, (first_keys + keys < P.key_size) & (values < P.value_size)


@triton.jit
def _store_matrix(state: tl.tensor, matrix: tl.tensor, P: tl.constexpr) -> None:
    cells, is_cell = _cells(state, P, matrix.shape[0], matrix.shape[1])
    tl.store(cells, tl.reshape(matrix, cells.shape), is_cell)
    _store_count(state, 0, P)


@triton.jit
def _store_count(state: tl.tensor, count: tl.tensor, P: tl.constexpr) -> None:
    tl.store(state + P.counts_start + tl.arange(0, NUM_COUNTS), count)


@triton.jit
def _store_history(state: tl.tensor, history: tl.tuple, P: tl.constexpr) -> None:
    channels = tl.arange(0, history[0].shape[0])
    for tap in tl.static_range(len(history)):
        inputs = state + P.matrix_size + tap * P.head_channels + channels
        tl.store(inputs, history[tap], channels < P.head_channels)
