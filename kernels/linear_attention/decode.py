"""The recurrent form, for rows of one token: convolution, gates, update and norm in one kernel.

A program holds one head's matrix in registers, so it is read once and written at most once. It goes
on through the draft tokens that follow its row, and their own programs do nothing.

To be batch-invariant it takes the longer rows too, a token at a time. Otherwise, on Hopper, most
Gated DeltaNet layers go to `hopper/delta_net.cu` instead.
"""

import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.hopper import delta_net as hopper
from exserve.kernels.linear_attention.common import (
    L2_EPS,
    NUM_COUNTS,
    add_up,
    block_size,
    conv_columns,
    count_accepted,
    gate_column,
    head_state,
    load_splits,
    projected_columns,
    silu,
    softplus,
)
from exserve.kernels.linear_attention.params import GateProjection, LinearAttentionParams
from exserve.kernels.linear_attention.reference import LinearAttentionWeights
from exserve.kernels.metadata import AttentionMetadata
from exserve.kernels.triton_utils import is_hopper, pdl_wait, prefetch

CELLS_PER_WARP = 4096
"""Half of its registers. More warps would only repeat the work that is not on the matrix."""
PREFETCH_PROGRAMS = 128
"""A program asks the L2 cache for the state of the one that starts so many later."""
GATE_TOKENS = tl.constexpr(4)
"""Their gates are computed at a time."""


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
    rows_ahead = PREFETCH_PROGRAMS // params.num_heads
    if not takes_all_rows and hopper.takes(projected, gate_weight, weights, params, output):
        layer = weights, cache, batch, params, output, applies_norm
        hopper.decode(projected, gates, gate_weight, *layer, rows_ahead)
        return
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
        rows_ahead,
        params,
        projected.stride(1),
        gates.stride(1),
        num_inputs,
        block_size(num_inputs),
        keys,
        values,
        block_size(params.head_channels + params.value_size),
        block_size(params.max_pending * params.pending_size),
        triton.next_power_of_2(1 + params.max_drafts),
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
    RUN: tl.constexpr,
    ALL_ROWS: tl.constexpr,
) -> None:
    """With `gate_weight`, `gates` holds the inputs of that matrix and not its outputs."""
    head, first = tl.program_id(0), tl.program_id(1)
    page, length = tl.load(page_table + 4 * first), tl.load(seq_lens + first)
    snapshot, cut = tl.load(page_table + 4 * first + 2), tl.load(page_table + 4 * first + 3)
    # Rows of one token come first, so such a row's number is also its token's.
    start, count, num_tokens = first, 1, _count_run(cu_seqlens_q, page_table, first, RUN)
    if ALL_ROWS:
        start = tl.load(cu_seqlens_q + first)
        count = tl.load(cu_seqlens_q + first + 1) - start
        num_tokens = tl.where(count > 1, count, num_tokens)
    if num_tokens == 0:
        if head + first == 0:  # The others make room for programs that have work.
            pdl_wait()
        return
    if RUN == 1 and not ALL_ROWS:
        num_tokens = 1

    # The state was written by an earlier step, so it can be read while the projection still runs.
    state, has_state = head_state(cache, page, page_stride, head, P), length > count
    gate = gate_column(head, P)
    if gate_weight is not None:
        prefetch(state, tl.where(has_state, 4 * P.head_state_size, 0))
        run_bs, run_dts = _project_gates(
            gates + start * GATES_WIDTH,
            gate_weight + gate * NUM_INPUTS,
            num_tokens,
            P,
            GATES_WIDTH,
            NUM_INPUTS,
            INPUTS,
            RUN,
        )
    keys, values, channels = tl.arange(0, KEYS), tl.arange(0, VALUES), tl.arange(0, CHANNELS)
    is_key, is_value, is_conv = keys < P.key_size, values < P.value_size, channels < P.head_channels
    num_accepted = count_accepted(state, 0, length - count, P)
    num_pending = tl.load(state + P.counts_start, has_state, 0.0).to(tl.int32) + num_accepted
    cells, is_cell = _cells(state, P, KEYS, VALUES)
    matrix = tl.reshape(tl.load(cells, tl.where(has_state, is_cell, False), 0.0), KEYS, VALUES)
    later_row = first + rows_ahead * num_tokens
    has_later = (rows_ahead > 0) & (later_row < tl.num_programs(1))
    later = tl.load(page_table + 4 * later_row, has_later, 0)
    later_state = head_state(cache, later, page_stride, head, P)
    prefetch(later_state, tl.where(has_later, 4 * P.head_state_size, 0))
    pending = _load_updates(state, 0, P, PENDING)
    history: tl.tuple = ()
    for tap in tl.static_range(tl.constexpr(P.conv_size - 1)):
        inputs = state + P.matrix_size + (num_accepted + tap) * P.head_channels + channels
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
    for index in range(num_pending):
        place = index % P.max_pending * P.pending_size
        if P.max_updates > P.max_pending and (place == 0) & (index > 0):
            pending = _load_updates(state, index, P, PENDING)
        # The same operations as below, so the result does not depend on when a matrix is written.
        old_key = _take(pending, place, keys, is_key)
        old_update = _take(pending, place + P.key_size, values, is_value)
        matrix *= tl.load(state + P.decays_start + index)
        matrix = _add_outer(matrix, old_key, old_update)
    stays_pending = has_state & (count == 1) & (num_pending < P.max_pending)
    first_draft = tl.where(stays_pending, num_pending + 1, 0)
    projected += start * WIDTH + projected_columns(head, channels, P)
    is_channel = channels < P.head_channels + P.value_size
    pdl_wait()

    # Each token's inputs are loaded while the one before is computed.
    x_parts = load_splits(projected, is_channel, num_splits, split_stride)
    if gate_weight is None:
        both = tl.arange(0, 2)
        gates += start * GATES_WIDTH + gate + both * P.dt_start
        gate_parts = load_splits(gates, both < 2, num_gate_splits, gate_split_stride)
    for index in range(num_tokens):
        x, has_next = add_up(x_parts), index + 1 < num_tokens
        is_next = tl.where(has_next, is_channel, False)
        x_parts = load_splits(projected + (index + 1) * WIDTH, is_next, num_splits, split_stride)
        if gate_weight is None:
            b, dt = tl.split(add_up(gate_parts))
            next_gates, are_next = gates + (index + 1) * GATES_WIDTH, both < 2 * has_next
            gate_parts = load_splits(next_gates, are_next, num_gate_splits, gate_split_stride)
        else:
            is_own = tl.arange(0, RUN) == index
            b, dt = tl.sum(tl.where(is_own, run_bs, 0), 0), tl.sum(tl.where(is_own, run_dts, 0), 0)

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
        if index == count - 1:
            tl.debug_barrier()  # Every thread must have read what is overwritten.
            _store_history(state, history, length, P)
            if stays_pending:
                _store_update(state, num_pending, decay, k, update, P)
                _store_count(state, num_pending + 1, P)
            else:
                _store_matrix(state, matrix, P)
        elif P.max_drafts and index >= count:
            _store_inputs(state, P.conv_size - 1 + index - count, x, P)
            _store_update(state, first_draft + index - count, decay, k, update, P)

        q = _take(activated, 0, keys, is_key)
        mixed = tl.sum(q[:, None] * matrix, 0)
        if P.is_delta_rule:
            mixed *= tl.rsqrt((tl.sum(q * q, 0) + L2_EPS) * P.key_size)
        if skip is not None:
            mixed += skip_weight * v
        if norm is not None:
            mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) / P.value_size + P.eps) * norm_weight
            mixed *= _take(activated, P.head_channels, values, is_value)
        own_output = output + (start + index) * P.value_width + head * P.value_size
        tl.store(own_output + values, mixed, is_value)
        if index + 1 == cut:
            copy = head_state(cache, snapshot, page_stride, head, P)
            _store_history(copy, history, length - count + cut, P)
            _store_matrix(copy, matrix, P)


@triton.jit
def _count_run(
    cu_seqlens_q: tl.tensor, page_table: tl.tensor, first: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """A row of one token and its drafts, or 0 for any other row."""
    places = tl.arange(0, RUN)
    rows = first + places
    is_row = rows < tl.num_programs(1)
    counts = tl.load(cu_seqlens_q + rows + 1, is_row, 0) - tl.load(cu_seqlens_q + rows, is_row, 0)
    is_draft = tl.load(page_table + 4 * rows + 1, is_row, 0) > 0
    return tl.min(tl.where((counts == 1) & (is_draft == (places > 0)), RUN, places), 0)


@triton.jit
def _project_gates(
    x: tl.tensor,
    weight: tl.tensor,
    num_tokens: tl.tensor,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A head's b and dt for each token of a run.

    This needs no `pdl_wait`, since the projection has waited for the same `x`.
    """
    TOKENS: tl.constexpr = min(RUN, GATE_TOKENS)
    features = tl.arange(0, INPUTS)[None, :]
    is_feature = features < NUM_INPUTS
    b_weight = tl.load(weight + features, is_feature, 0.0)
    dt_weight = tl.load(weight + P.dt_start * NUM_INPUTS + features, is_feature, 0.0)
    bs, dts = tl.zeros((RUN,), tl.float32), tl.zeros((RUN,), tl.float32)
    for first in range(0, num_tokens, TOKENS):
        tokens = first + tl.arange(0, TOKENS)[:, None]
        is_there, is_own = is_feature & (tokens < num_tokens), tokens == tl.arange(0, RUN)[None, :]
        hidden = tl.load(x + tokens * WIDTH + features, is_there, 0.0, cache_modifier=".cg")
        hidden = hidden.to(tl.float32)
        bs += tl.sum(tl.where(is_own, tl.sum(hidden * b_weight, 1)[:, None], 0), 0)
        dts += tl.sum(tl.where(is_own, tl.sum(hidden * dt_weight, 1)[:, None], 0), 0)
    return bs, dts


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
def _load_updates(
    state: tl.tensor, first: tl.tensor, P: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    places = first * P.pending_size + tl.arange(0, SIZE)
    return tl.load(state + P.pending_start + places, places < P.max_updates * P.pending_size)


@triton.jit
def _store_update(
    state: tl.tensor,
    index: tl.tensor,
    decay: tl.tensor,
    key: tl.tensor,
    update: tl.tensor,
    P: tl.constexpr,
) -> None:
    keys, values = tl.arange(0, key.shape[0]), tl.arange(0, update.shape[0])
    record = state + P.pending_start + index * P.pending_size
    tl.store(state + P.decays_start + index, decay)
    tl.store(record + keys, key, keys < P.key_size)
    tl.store(record + P.key_size + values, update, values < P.value_size)


@triton.jit
def _store_history(state: tl.tensor, history: tl.tuple, length: tl.tensor, P: tl.constexpr) -> None:
    for tap in tl.static_range(len(history)):
        _store_inputs(state, tap, history[tap], P)
    if P.max_drafts:
        tl.store(state + P.lengths_start + tl.arange(0, NUM_COUNTS), length)


@triton.jit
def _store_inputs(state: tl.tensor, index: tl.tensor, x: tl.tensor, P: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[0])
    places = state + P.matrix_size + index * P.head_channels + channels
    tl.store(places, x, channels < P.head_channels)
