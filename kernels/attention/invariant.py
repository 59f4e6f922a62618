"""Batch-invariant attention: a query's output depends on its own keys alone, bit for bit.

Keys are cut into *segments* at fixed positions. One loop, in one kernel for decodes and prefills,
takes each segment from an empty state, and the segments' states are folded together from the first
to the last. A masked key and an empty segment change no bit, so a query's neighbours in a tile do
not matter. Nor does it matter who folds: the same program, or a second kernel after a long decode
has had a program for each segment.

Segment `i` starts at key `UNIT * i * (i + 1)`, so both their number and their length grow as the
square root of the context.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.attention.softmax import (
    LOWEST,
    Tiles,
    find_head,
    initial_state,
    kernel_constants,
    load_queries,
    online_softmax,
    padded_dims,
)
from exserve.kernels.metadata import AttentionMetadata, AttentionParams
from exserve.kernels.triton_utils import (
    is_hopper,
    num_multiprocessors,
    pdl_launch_next,
    pdl_wait,
    store_saturated,
)

UNIT = tl.constexpr(64)
TILES = {128: Tiles(64, 64, 4, 2), 256: Tiles(32, 32, 4, 2), 512: Tiles(16, 32, 4, 2)}
"""By the size of a head."""
HOPPER_TILES = TILES | {128: Tiles(64, 64, 4, 3)}
PROGRAMS_PER_MULTIPROCESSOR = 2


def attend_invariantly(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    params: AttentionParams,
    bits: int | None,
    output: Tensor,
) -> None:
    _, num_heads, head_size = output.shape
    table = HOPPER_TILES if is_hopper() and not bits else TILES
    tiles = table[max(padded_dims(head_size, bits), 128)]
    constants = kernel_constants(queries, cache, output, batch, params, bits, tiles)
    num_rows, num_kv_heads = len(batch.seq_lens), constants["KV_HEADS"]
    num_shares = max(PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors() // num_kv_heads, 1)
    most_segments = math.isqrt(batch.page_table.shape[1] * cache.shape[2] // UNIT.value) + 1
    most_split = min(batch.num_decodes, num_shares)
    accs = output.new_empty(
        max(most_split * most_segments, 1), num_heads, head_size, dtype=torch.float32
    )
    states = accs, accs.new_empty(len(accs), num_heads, 2)
    lengths = batch.cu_seqlens_q, batch.seq_lens, num_rows, num_shares
    rows = max(256, triton.next_power_of_2(num_rows))
    num_programs = batch.num_decodes + min(len(accs), 2 * num_shares)
    if batch.num_prefills:
        num_programs += len(queries) // (tiles.queries // constants["GROUP"]) + batch.num_prefills
    _attend_segments[(num_kv_heads, num_programs)](
        queries,
        cache[0],
        cache[-1],
        params.sinks,
        batch.page_table,
        output,
        *states,
        *lengths,
        ROWS=rows,
        QUERIES=tiles.queries,
        **constants,
    )
    if most_split:
        _fold_segments[(num_heads, most_split)](
            params.sinks,
            output,
            *states,
            *lengths,
            rows,
            num_heads,
            head_size,
            constants["DIMS"],
            params.window,
            num_warps=1,
            launch_pdl=is_hopper(),
        )


@triton.jit(do_not_specialize=["num_rows", "num_shares"])
def _attend_segments(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    page_table: tl.tensor,
    output: tl.tensor,
    accs: tl.tensor,
    statistics: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    num_rows: tl.tensor,
    num_shares: tl.tensor,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    TANH_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BITS: tl.constexpr,
    ENTRY: tl.constexpr,
) -> None:
    """A *task* is a tile of a row's queries, with all its segments or, if it is split, with one."""
    TOKENS: tl.constexpr = QUERIES // GROUP
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(0)
    keys, values = find_head(keys, values, kv_head // SHARING, KV_HEADS // SHARING, HEAD_SIZE, BITS)
    counts, nums_splits = _count_splits(cu_seqlens_q, seq_lens, num_rows, num_shares, ROWS, WINDOW)
    ends = tl.cumsum(tl.maximum(tl.cdiv(counts, TOKENS), nums_splits))
    num_tasks = tl.max(ends)
    if tl.program_id(0) + tl.program_id(1) == 0:
        pdl_wait()
    for index in range(tl.program_id(1), num_tasks, tl.num_programs(1)):
        task = num_tasks - 1 - index  # Last tasks first: they have the most keys.
        row = tl.sum((ends <= task).to(tl.int32))
        part = task - tl.max(tl.where(ends <= task, ends, 0))
        is_split = tl.sum(tl.where(tl.arange(0, ROWS) == row, nums_splits, 0)) > 0
        slot = tl.sum(tl.where(tl.arange(0, ROWS) < row, nums_splits, 0)) + part
        first = tl.load(cu_seqlens_q + row) + tl.where(is_split, 0, part * TOKENS)
        row_end, length = tl.load(cu_seqlens_q + row + 1), tl.load(seq_lens + row)
        first_position = first + length - row_end
        oldest, end = _oldest(first_position, WINDOW), tl.minimum(first_position + TOKENS, length)
        first_segment = _segment(oldest) + tl.where(is_split, part, 0)
        last_segment = tl.where(is_split, first_segment, _segment(end - 1))
        pages = page_table + row * TABLE_WIDTH
        pdl_wait()

        members, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
        tokens, heads = first + members // GROUP, kv_head * GROUP + members % GROUP
        is_head = (members < TOKENS * GROUP) & (tokens < row_end)
        positions = tl.minimum(tokens[:, None] + length - row_end, end - 1)
        q = load_queries(queries, tokens * HEADS + heads, is_head, HEAD_SIZE, DIMS, TAIL, TAIL_DIMS)
        total = initial_state(sinks, heads, tl.where(is_split, False, is_head), DIMS)
        for segment in range(first_segment, last_segment + 1):
            start = tl.maximum(UNIT * segment * (segment + 1), oldest)
            state = online_softmax(
                initial_state(None, heads, is_head, DIMS),
                q,
                keys,
                values,
                pages,
                tl.load(pages + start // PAGE),
                start,
                tl.minimum(UNIT * (segment + 1) * (segment + 2), end),
                positions,
                HEAD_SIZE,
                KEYS,
                PAGE,
                SCALE,
                TANH_SCALE,
                WINDOW,
                BITS,
                ENTRY,
            )
            total = _fold(total, state)
        acc, row_max, row_sum = total
        is_real = is_head[:, None] & (dims < HEAD_SIZE)
        if is_split:
            results = slot * HEADS + heads
            tl.store(accs + results[:, None] * HEAD_SIZE + dims, acc, is_real)
            tl.store(statistics + 2 * results, row_max, is_head)
            tl.store(statistics + 2 * results + 1, row_sum, is_head)
        else:
            places = (tokens * HEADS + heads)[:, None] * HEAD_SIZE + dims
            store_saturated(output + places, _normalize(total), is_real)


@triton.jit(do_not_specialize=["num_rows", "num_shares"])
def _fold_segments(
    sinks: tl.tensor,
    output: tl.tensor,
    accs: tl.tensor,
    statistics: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    num_rows: tl.tensor,
    num_shares: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """A program takes one head of one split row."""
    pdl_launch_next()
    UNROLLED: tl.constexpr = 8  # So that the loads overlap.
    _, nums_splits = _count_splits(cu_seqlens_q, seq_lens, num_rows, num_shares, ROWS, WINDOW)
    row = tl.sum((tl.cumsum((nums_splits > 0).to(tl.int32)) <= tl.program_id(1)).to(tl.int32))
    first = tl.sum(tl.where(tl.arange(0, ROWS) < row, nums_splits, 0))
    end = tl.sum(tl.where(tl.arange(0, ROWS) <= row, nums_splits, 0))
    if (row < num_rows) | (tl.program_id(0) + tl.program_id(1) == 0):
        pdl_wait()
    if row >= num_rows:
        return

    head, dims = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, DIMS)[None, :]
    total = initial_state(sinks, head, head < HEADS, DIMS)
    for start in range(first, end, UNROLLED):
        for offset in tl.static_range(UNROLLED):
            results = (start + offset) * HEADS + head
            is_there = results < end * HEADS
            is_real = is_there[:, None] & (dims < HEAD_SIZE)
            state = (
                tl.load(accs + results[:, None] * HEAD_SIZE + dims, is_real, 0.0),
                tl.load(statistics + 2 * results, is_there, LOWEST),
                tl.load(statistics + 2 * results + 1, is_there, 0.0),
            )
            total = _fold(total, state)
    places = (tl.load(cu_seqlens_q + row) * HEADS + head)[:, None] * HEAD_SIZE + dims
    store_saturated(output + places, _normalize(total), dims < HEAD_SIZE)


@triton.jit
def _count_splits(
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    num_rows: tl.tensor,
    num_shares: tl.tensor,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Each row's tokens, and its segments if it is split.

    Only a decode with more than a share of the decodes' keys is, so fewer than `num_shares` are.
    """
    rows = tl.arange(0, ROWS)
    counts = tl.load(cu_seqlens_q + rows + 1, rows < num_rows, 0)
    counts -= tl.load(cu_seqlens_q + rows, rows < num_rows, 0)
    lengths = tl.where(counts == 1, tl.load(seq_lens + rows, rows < num_rows, 0), 0)
    positions = tl.maximum(lengths - 1, 0)
    oldest = _oldest(positions, WINDOW)
    nums_segments, nums_keys = _segment(positions) - _segment(oldest) + 1, lengths - oldest
    is_split = (nums_keys > tl.sum(nums_keys) // num_shares) & (nums_segments > 1)
    return counts, tl.where(is_split, nums_segments, 0)


@triton.jit
def _oldest(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first key that the token at this position sees."""
    return tl.zeros_like(position) if WINDOW is None else tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def _segment(position: tl.tensor) -> tl.tensor:
    """The root is of a number that is never a square, so it need not be exact."""
    return (tl.sqrt((position // UNIT * 4 + 2).to(tl.float32)).to(tl.int32) - 1) // 2


@triton.jit
def _fold(total: tl.tuple, state: tl.tuple) -> tl.tuple:
    """The multiply-adds are explicit, so that both kernels round alike."""
    highest = tl.maximum(total[1], state[1])
    decay, weight = tl.exp2(total[1] - highest), tl.exp2(state[1] - highest)
    decays = tl.broadcast_to(decay[:, None], total[0].shape)
    acc = tl.fma(total[0], decays, state[0] * weight[:, None])
    return acc, highest, tl.fma(total[2], decay, state[2] * weight)


@triton.jit
def _normalize(total: tl.tuple) -> tl.tensor:
    """The division is correctly rounded, so no compiler's choice can change it."""
    row_sum = total[2]
    return total[0] * tl.div_rn(tl.full(row_sum.shape, 1.0, tl.float32), row_sum)[:, None]
