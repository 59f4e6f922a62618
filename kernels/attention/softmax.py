"""The loop that the kernels share: FlashAttention's online softmax over a row's pages."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.kv_quant import read
from exserve.kernels.kv_quant.layout import EntryLayout
from exserve.kernels.metadata import AttentionMetadata, AttentionParams
from exserve.kernels.triton_utils import is_hopper, saturate, tanh

LOWEST = tl.constexpr(-1e30)
"""Below any attention logit, yet finite: a query that has seen no key yet must not make a NaN."""
_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiles(NamedTuple):
    queries: int
    """The most query rows in a program."""
    keys: int
    """The keys in each step of its loop."""
    num_warps: int
    num_stages: int


def padded_dims(head_size: int, bits: int | None) -> int:
    """A `tl.dot` is at least 16 wide, and each plane of codes has its own."""
    return max(16 * (16 // bits if bits else 1), triton.next_power_of_2(head_size))


def kernel_constants(
    queries: Tensor,
    cache: Tensor,
    output: Tensor,
    batch: AttentionMetadata,
    params: AttentionParams,
    bits: int | None,
    tiles: Tiles,
) -> dict[str, Any]:
    """The constants that all the kernels take.

    A group of query heads that is too large for a tile is cut up. The kernels take each piece for
    a KV head, and SHARING of them read the same one. With MLA, a key is its value and then a TAIL.
    """
    page_size, entry_size, (_, num_heads, head_size) = cache.shape[2], cache.stride(2), output.shape
    num_kv_heads = (
        EntryLayout.of_entry(bits, entry_size, head_size).num_heads if bits else cache.shape[3]
    )
    whole = num_heads // num_kv_heads
    group = next(size for size in range(min(whole, tiles.queries), 0, -1) if whole % size == 0)
    tail = queries.shape[2] - head_size
    return {
        "KV_HEADS": num_heads // group,
        "SHARING": whole // group,
        "GROUP": group,
        "HEAD_SIZE": head_size,
        "DIMS": padded_dims(head_size, bits),
        "TAIL": tail,
        "TAIL_DIMS": padded_dims(tail, None),
        "KEYS": min(tiles.keys, page_size),
        "PAGE": page_size,
        "TABLE_WIDTH": batch.page_table.stride(0),
        "SCALE": math.log2(math.e) * (params.cap or params.scale),
        "TANH_SCALE": params.scale / params.cap if params.cap else None,
        "WINDOW": params.window,
        "BITS": bits,
        "ENTRY": entry_size,
        "num_warps": tiles.num_warps,
        "num_stages": tiles.num_stages,
        "launch_pdl": is_hopper(),
    }


@triton.jit
def load_queries(
    queries: tl.tensor,
    heads: tl.tensor,
    is_head: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_DIMS: tl.constexpr,
) -> tl.tuple:
    """The heads, counted over all tokens, and then their tails if they have any."""
    queries += heads[:, None] * (HEAD_SIZE + TAIL)
    dims, tail = tl.arange(0, DIMS)[None, :], tl.arange(0, TAIL_DIMS)[None, :]
    parts: tl.tuple = (tl.load(queries + dims, is_head[:, None] & (dims < HEAD_SIZE), 0.0),)
    if TAIL > 0:
        parts += (tl.load(queries + HEAD_SIZE + tail, is_head[:, None] & (tail < TAIL), 0.0),)
    return parts


@triton.jit
def find_head(
    keys: tl.tensor,
    values: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """Its key and its value in the first slot. With BITS, each is its codes and its scale."""
    if BITS is None:
        found = keys + kv_head * HEAD_SIZE, values + kv_head * HEAD_SIZE
    else:
        found = (
            read.locate_head(keys, kv_head, KV_HEADS, HEAD_SIZE, BITS),
            read.locate_head(values, kv_head, KV_HEADS, HEAD_SIZE, BITS),
        )
    return found


@triton.jit
def initial_state(
    sinks: tl.tensor, heads: tl.tensor, has_sink: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """For each query: the weighted sum of values, the greatest logit, and the weights' sum."""
    row_max, row_sum = tl.full(heads.shape, LOWEST, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        row_max = tl.maximum(tl.load(sinks + heads, has_sink, LOWEST) * _LOG2_E, LOWEST)
        row_sum = has_sink.to(tl.float32)
    return tl.zeros((heads.shape[0], DIMS), tl.float32), row_max, row_sum


@triton.jit
def online_softmax(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    page: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
    TANH_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BITS: tl.constexpr,
    ENTRY: tl.constexpr,
) -> tl.tuple:
    """Fold in the keys from `start`, which lies in `page`, up to `end`.

    With no `positions`, every query sees every key, and the range is whole steps of KEYS.
    Only with a WINDOW may `start` lie within a step.
    """
    acc, row_max, row_sum = state
    q = queries[0]
    IS_LATENT: tl.constexpr = len(queries) > 1
    PER_WORD: tl.constexpr = 1 if BITS is None else 16 // BITS
    words, steps = tl.arange(0, q.shape[1] // PER_WORD)[None, :], tl.arange(0, KEYS)
    if BITS is not None:
        # One load for both scales: a smaller one would be repeated by every thread that needs it.
        scales = tl.where(tl.arange(0, 2) == 0, keys[1], values[1])[None, :]
        keys, values = keys[0], values[0]
        if q.dtype != tl.float16:
            q = saturate(q, tl.float16)
        q, acc = read.split_planes(q, BITS), read.split_planes(acc, BITS)
    oldest = start
    if WINDOW is not None:
        start = start // KEYS * KEYS
    for first in range(start, end, KEYS):
        slot = page.to(tl.int64) * PAGE + first % PAGE
        page = tl.load(pages + (first + KEYS) // PAGE, first + KEYS < end, 0)
        places = slot * ENTRY + (steps[:, None] * ENTRY + words)
        is_real = words < HEAD_SIZE // PER_WORD
        if positions is not None:
            is_real &= first + steps[:, None] < end
        if WINDOW is not None:
            is_real &= first + steps[:, None] >= oldest
        k = tl.load(keys + places, is_real, 0.0)
        if BITS is None:
            scores = tl.dot(q, k.T)
        else:
            is_key = (first + steps[:, None] >= oldest) & (first + steps[:, None] < end)
            scale_places = slot * (ENTRY // 2) + steps[:, None] * (ENTRY // 2)
            k_scales, v_scales = tl.load(scales + scale_places, is_key, 0.0).split()
            scores = read.qk_dot(q, k, BITS) * k_scales
        if IS_LATENT:
            tail = HEAD_SIZE + tl.arange(0, queries[1].shape[1])[None, :]
            is_tail = (first + steps[:, None] >= oldest) & (first + steps[:, None] < end)
            tails = keys + slot * ENTRY + (steps[:, None] * ENTRY + tail)
            scores = tl.dot(queries[1], tl.load(tails, is_tail & (tail < ENTRY), 0.0).T, scores)
        if TANH_SCALE is not None:
            scores = tanh(scores * TANH_SCALE)
        if positions is not None:
            scores = tl.where(first + steps[None, :] <= positions, scores, -float("inf"))
        if WINDOW is not None:
            scores = tl.where(first + steps[None, :] > positions - WINDOW, scores, -float("inf"))
        if BITS is None:
            new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        else:
            # The maximum is of the scaled weights, which then fit fp16 whatever the values' size.
            new_max = tl.maximum(row_max, tl.max(scores * SCALE + read.rough_log2(v_scales), 1))
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        v = k if IS_LATENT else tl.load(values + places, is_real, 0.0)
        if BITS is None:
            acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
        else:
            acc = read.pv_dot(acc, decay[:, None], weights * v_scales, v, BITS)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
    if BITS is not None:
        acc = read.join_planes(acc, BITS)
    return acc, row_max, row_sum
