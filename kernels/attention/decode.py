"""Flash-decoding: a row's keys are split among programs, in proportion to its share of the work.

The grid is fixed, and each program works out its own row and split from the lengths on the device.
So one CUDA graph serves an even batch, a lone long row, and a long row among short ones. A second
kernel merges the partial results of the rows that were split, or that share a prefix.

A sequence's token and its drafts are a *run* of rows. As many of them as fill a tile of queries are
attended to as one row, which is the last of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.attention import cascade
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

TILES = {128: Tiles(64, 64, 4, 2), 256: Tiles(16, 32, 4, 2), 512: Tiles(16, 32, 4, 2)}
"""By the size of a head."""

PROGRAMS_PER_MULTIPROCESSOR = 2
MERGED_SPLITS, MERGED_HEADS, MERGED_DIMS = 8, 4, 128
"""What a program merges at a time."""
MERGES_PER_MULTIPROCESSOR = 4
MAX_RUN = 4
"""Of rows in a tile. The room for partial results grows with it."""


def choose_tiles(dims: int, bits: int | None) -> tuple[Tiles, int]:
    """And the programs for each multiprocessor: with codes, more to keep the memory busy."""
    tiles = TILES[max(dims, 128)]
    if bits is None:
        return tiles, PROGRAMS_PER_MULTIPROCESSOR
    if dims * bits // 16 == 16:  # On planes of 16 codes, every warp would do all of the work.
        return Tiles(16, tiles.keys, 1, 2), 8
    return tiles._replace(num_stages=3 if bits == 4 else 2), 4


def attend_decodes(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    params: AttentionParams,
    bits: int | None,
    output: Tensor,
) -> None:
    _, num_heads, head_size = output.shape
    tiles, num_programs = choose_tiles(padded_dims(head_size, bits), bits)
    constants = kernel_constants(queries, cache, output, batch, params, bits, tiles)
    num_rows, num_kv_heads = batch.num_decodes, constants["KV_HEADS"]
    min_shares = max(num_programs * num_multiprocessors() // num_kv_heads, 1)
    # Rounding gives a row at most one split more than its shares.
    max_splits = num_rows + max(min_shares, num_rows // 2)
    num_queries = max(16, triton.next_power_of_2(constants["GROUP"]))
    nums_later = None if params.window else batch.nums_later_drafts
    run = 1 if nums_later is None else min(num_queries // constants["GROUP"], MAX_RUN)
    num_partials, prefixes, spans = run * max_splits, None, None
    tile = cascade.choose_tile(constants)
    if tile and batch.shared_prefixes is not None:
        prefixes, spans = batch.shared_prefixes, batch.seq_lens.new_empty(num_rows, 2)
        num_partials += cascade.most_partials(tile, constants["GROUP"], num_rows, min_shares)
        constants["maxnreg"] = tile.max_registers
    partials = output.new_empty(num_partials, num_heads, head_size, dtype=torch.float32)
    lse = partials.new_empty(num_partials, num_heads)
    rows = max(256, triton.next_power_of_2(num_rows))
    lengths = batch.cu_seqlens_q, batch.seq_lens, nums_later, prefixes, spans, num_rows, min_shares
    _decode[(num_kv_heads, max_splits)](
        queries,
        cache[0],
        cache[-1],
        params.sinks,
        batch.page_table,
        output,
        partials,
        lse,
        *lengths,
        ROWS=rows,
        RUN=run,
        QUERIES=num_queries,
        LINE=None if prefixes is None else prefixes.stride(0),
        SHARED_QUERIES=tile and tile.queries,
        SHARED_KEYS=tile and tile.keys,
        **constants,
    )
    num_pieces = triton.cdiv(num_heads, MERGED_HEADS) * triton.cdiv(head_size, MERGED_DIMS)
    num_lanes = triton.cdiv(MERGES_PER_MULTIPROCESSOR * num_multiprocessors(), num_pieces)
    _merge[(num_pieces, min(num_rows, num_lanes))](
        partials,
        lse,
        output,
        *lengths,
        rows,
        run,
        MERGED_SPLITS,
        MERGED_HEADS,
        num_heads,
        head_size,
        MERGED_DIMS,
        constants["KEYS"],
        params.window,
        launch_pdl=is_hopper(),
    )


@triton.jit(do_not_specialize=["num_rows", "min_shares"])
def _decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    page_table: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    nums_later: tl.tensor,
    prefixes: tl.tensor,
    spans: tl.tensor,
    num_rows: tl.tensor,
    min_shares: tl.tensor,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    QUERIES: tl.constexpr,
    LINE: tl.constexpr,
    SHARED_QUERIES: tl.constexpr,
    SHARED_KEYS: tl.constexpr,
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
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, index = tl.program_id(0), tl.program_id(1)
    keys, values = find_head(keys, values, kv_head // SHARING, KV_HEADS // SHARING, HEAD_SIZE, BITS)
    if prefixes is not None:
        has_groups = tl.load(prefixes + LINE) > 0
    nums_splits, is_last = _count_splits(
        cu_seqlens_q, seq_lens, nums_later, prefixes, num_rows, min_shares, ROWS, RUN, KEYS, WINDOW
    )
    if prefixes is not None:  # noqa: SIM102 (The first test is made as the kernel compiles.)
        if has_groups:
            num_pieces = cascade.attend_piece(
                (queries, keys, values, page_table),
                (partials, lse, spans),
                RUN * tl.num_programs(1),
                prefixes + LINE,
                num_rows,
                min_shares,
                ROWS,
                LINE,
                SHARED_QUERIES,
                SHARED_KEYS,
                KV_HEADS,
                GROUP,
                HEAD_SIZE,
                DIMS,
                PAGE,
                TABLE_WIDTH,
                SCALE,
                TANH_SCALE,
                ENTRY,
            )
            # The rows' own keys go first to the programs that had no piece.
            index = (index + tl.num_programs(1) - num_pieces) % tl.num_programs(1)
    # The batch's splits are numbered row by row. A program past the last gets no row.
    ends = tl.cumsum(tl.where(is_last, nums_splits, 0))
    row, first = tl.sum((ends <= index).to(tl.int32)), tl.max(tl.where(ends <= index, ends, 0))
    split, num_splits = index - first, tl.max(tl.where(tl.arange(0, ROWS) == row, nums_splits, 1))
    length = tl.load(seq_lens + row, row < num_rows, 0)
    num_shared = _num_shared(prefixes, row, num_rows)
    oldest, num_steps = _extent(length, num_shared, KEYS, WINDOW)
    start = tl.maximum((oldest // KEYS + split * num_steps // num_splits) * KEYS, oldest)
    end = tl.minimum((oldest // KEYS + (split + 1) * num_steps // num_splits) * KEYS, length)
    pages = page_table + row * TABLE_WIDTH
    page = tl.load(pages + start // PAGE, row < num_rows, 0)
    members, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
    heads, is_head, position = kv_head * GROUP + members, members < GROUP, length - 1
    of_output, of_partials = row * HEADS + heads, index * HEADS + heads
    if RUN > 1:
        back, heads = members // GROUP, kv_head * GROUP + members % GROUP
        is_near = tl.where(row < num_rows, (back < RUN) & (back <= row), False)
        later = tl.load(nums_later + row - back, is_near, -1)
        is_head = later == tl.load(nums_later + row, row < num_rows, 0) + back
        # Every row has partial results of its own, as if it had its own programs.
        results_end = tl.sum(tl.where(tl.arange(0, ROWS) <= row, nums_splits, 0))
        of_partials = (results_end - (back + 1) * num_splits + split) * HEADS + heads
        of_output, position = (row - back) * HEADS + heads, position - back[:, None]
    pdl_wait()
    if row >= num_rows:
        return

    acc, row_max, row_sum = online_softmax(
        initial_state(sinks, heads, tl.where(split == 0, is_head, False), DIMS),
        load_queries(queries, of_output, is_head, HEAD_SIZE, DIMS, TAIL, TAIL_DIMS),
        keys,
        values,
        pages,
        page,
        start,
        end,
        position,
        HEAD_SIZE,
        KEYS,
        PAGE,
        SCALE,
        TANH_SCALE,
        WINDOW,
        BITS,
        ENTRY,
    )
    if RUN > 1:  # A split may hold only keys that come after a row's own.
        row_sum = tl.where(row_sum == 0, 1, row_sum)
    acc /= row_sum[:, None]
    is_real = is_head[:, None] & (dims < HEAD_SIZE)
    if (num_splits == 1) & (num_shared == 0):
        store_saturated(output + of_output[:, None] * HEAD_SIZE + dims, acc, is_real)
    else:
        tl.store(partials + of_partials[:, None] * HEAD_SIZE + dims, acc, is_real)
        tl.store(lse + of_partials, row_max + tl.log2(row_sum), is_head)


@triton.jit
def _count_splits(
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    nums_later: tl.tensor,
    prefixes: tl.tensor,
    num_rows: tl.tensor,
    min_shares: tl.tensor,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Each row's splits, which is 0 for a prefill or for padding, and whether it ends its tile.

    The batch's keys are divided into equal shares: enough to fill the device, and none longer than
    twice the mean row. Both kernels must get the same counts, so they are made in whole numbers.
    """
    rows = tl.arange(0, ROWS)
    # Decodes come first, so a decode's row and its token have the same index.
    is_decode = tl.load(cu_seqlens_q + rows, rows < num_rows, -1) == rows
    is_decode &= tl.load(cu_seqlens_q + rows + 1, rows < num_rows, -1) == rows + 1
    lengths = tl.where(is_decode, tl.load(seq_lens + rows, rows < num_rows, 0), 0)
    is_last = is_decode
    if RUN > 1:
        to_last = tl.load(nums_later + rows, rows < num_rows, 0) % RUN
        lengths, is_last = lengths + to_last, is_decode & (to_last == 0)
    _, nums_steps = _extent(lengths, _num_shared(prefixes, rows, num_rows), KEYS, WINDOW)
    num_shares = tl.maximum(min_shares, tl.sum(is_last.to(tl.int32)) // 2)
    # Rows of under a quarter of a share end early, so the others must fill the device alone.
    is_long = 4 * num_shares * nums_steps >= tl.sum(tl.where(is_last, nums_steps, 0))
    total_steps = tl.maximum(tl.sum(tl.where(is_long & is_last, nums_steps, 0)), 1)
    rounded = (nums_steps * num_shares + total_steps // 2) // total_steps
    return tl.minimum(tl.maximum(tl.where(is_long, rounded, 1), 1), nums_steps), is_last


@triton.jit
def _num_shared(prefixes: tl.tensor, rows: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    """The keys that each of these rows reads with its group."""
    return tl.zeros_like(rows) if prefixes is None else tl.load(prefixes + rows, rows < num_rows, 0)


@triton.jit
def _extent(
    length: tl.tensor, num_shared: tl.tensor, KEYS: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tuple:
    """The oldest key that a row reads alone, and the steps of KEYS that hold those from there."""
    oldest = num_shared if WINDOW is None else tl.maximum(length - WINDOW, 0)
    return oldest, tl.cdiv(length, KEYS) - oldest // KEYS


@triton.jit(do_not_specialize=["num_rows", "min_shares"])
def _merge(
    partials: tl.tensor,
    lse: tl.tensor,
    output: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    nums_later: tl.tensor,
    prefixes: tl.tensor,
    spans: tl.tensor,
    num_rows: tl.tensor,
    min_shares: tl.tensor,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
    OWN_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Weigh splits by their log-sum-exps. A program takes a piece of a few heads, in some rows."""
    pdl_launch_next()  # An even batch has no split rows, and should hardly notice this kernel.
    PIECES: tl.constexpr = (HEAD_SIZE + DIMS - 1) // DIMS
    # Triton deals the first axis out to warps, so each sums its own head alone.
    head = tl.program_id(0) // PIECES * OWN_HEADS + tl.arange(0, OWN_HEADS)[:, None, None]
    dims = tl.program_id(0) % PIECES * DIMS + tl.arange(0, DIMS)[None, None, :]
    is_real = (head < HEADS) & (dims < HEAD_SIZE)
    nums_splits, _ = _count_splits(
        cu_seqlens_q, seq_lens, nums_later, prefixes, num_rows, min_shares, ROWS, RUN, KEYS, WINDOW
    )
    has_parts = (nums_splits > 1) | (_num_shared(prefixes, tl.arange(0, ROWS), num_rows) > 0)
    ends, ranks = tl.cumsum(nums_splits), tl.cumsum(has_parts.to(tl.int32))
    for rank in range(tl.program_id(1), tl.max(ranks), tl.num_programs(1)):
        row, first = tl.sum((ranks <= rank).to(tl.int32)), tl.max(tl.where(ranks <= rank, ends, 0))
        end = tl.max(tl.where(tl.arange(0, ROWS) == row, ends, 0))
        is_member = _num_shared(prefixes, row, num_rows) > 0
        pdl_wait()
        # The partial results of its prefix are numbered on from its own.
        own_end, gap = end, 0
        if prefixes is not None:
            gap = tl.load(spans + 2 * row, is_member, 0) - own_end
            end += tl.load(spans + 2 * row + 1, is_member, 0)
        acc = tl.zeros((OWN_HEADS, 1, DIMS), tl.float32)
        total = tl.zeros((OWN_HEADS, 1, 1), tl.float32)
        highest = total + LOWEST
        for start in range(first, end, SPLITS):
            splits = start + tl.arange(0, SPLITS)[None, :, None]
            heads = tl.where(splits < own_end, splits, splits + gap) * HEADS + head
            is_split = splits < end
            partial = tl.load(partials + heads * HEAD_SIZE + dims, is_split & is_real, 0.0)
            split_lse = tl.load(lse + heads, is_split & (head < HEADS), LOWEST)
            new_highest = tl.maximum(highest, tl.max(split_lse, 1, keep_dims=True))
            weights, decay = tl.exp2(split_lse - new_highest), tl.exp2(highest - new_highest)
            acc = acc * decay + tl.sum(partial * weights, 1, keep_dims=True)
            highest, total = new_highest, total * decay + tl.sum(weights, 1, keep_dims=True)
        places = (row * HEADS + head) * HEAD_SIZE + dims
        store_saturated(output + places, acc / total, is_real)
    if tl.program_id(0) + tl.program_id(1) == 0:
        pdl_wait()
