"""QK-norm, RoPE and the write to the KV cache, fused into one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.metadata import AttentionMetadata, QkvLayout, RMSNorm
from exserve.kernels.triton_utils import (
    is_hopper,
    load_partials,
    pdl_launch_next,
    pdl_wait,
    row_stride,
    store_saturated,
)

HEADS_PER_PROGRAM = 8


def rope_and_cache(
    qkv: Tensor,
    norm: RMSNorm | None,
    cos_sin_cache: Tensor | None,
    cache: Tensor,
    batch: AttentionMetadata,
    layout: QkvLayout | None = None,
) -> Tensor:
    num_kv_heads, head_size = cache.shape[-2:]
    constants = layout_constants(qkv, cos_sin_cache, layout or QkvLayout(head_size), num_kv_heads)
    num_splits, num_tokens, _ = qkv.shape
    queries = cache.new_empty(num_tokens, constants["HEADS"], head_size)
    num_heads = constants["HEADS"] + 2 * num_kv_heads * constants["WRITES"]
    _rope_and_cache[(num_tokens, triton.cdiv(num_heads, HEADS_PER_PROGRAM))](
        qkv,
        num_splits,
        *(norm or (None, None)),
        cos_sin_cache,
        batch.positions,
        batch.slot_mapping,
        queries,
        cache[0],
        cache[1],
        HEADS_PER_PROGRAM,
        triton.next_power_of_2(head_size // 2),
        **constants,
        launch_pdl=is_hopper(),
    )
    return queries


def layout_constants(
    qkv: Tensor, cos_sin_cache: Tensor | None, layout: QkvLayout, num_kv_heads: int
) -> dict[str, int]:
    """Where a kernel finds each head in `qkv`, counted in heads, and what it does with it."""
    num_heads, spacing = layout.num_heads(qkv.shape[2], num_kv_heads), 1 + layout.has_gate
    return {
        "WIDTH": row_stride(qkv),
        "HEADS": num_heads,
        "KV_HEADS": num_kv_heads,
        "HEAD_SIZE": layout.head_size,
        "QUERY_SPACING": spacing,
        "FIRST_VALUE": num_heads * spacing + num_kv_heads * (layout.kv == "both"),
        "ROTARY": 0 if cos_sin_cache is None else cos_sin_cache.shape[1],
        "INTERLEAVED": layout.interleaved,
        "NORMS_VALUES": layout.norms_values,
        "WRITES": int(layout.kv != "none"),
    }


@triton.jit(do_not_specialize=["num_splits"])
def _rope_and_cache(
    qkv: tl.tensor,
    num_splits: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    QUERY_SPACING: tl.constexpr,
    FIRST_VALUE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    pdl_launch_next()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    low, high = _pair_dims(pair, HEAD_SIZE, ROTARY, INTERLEAVED)
    inside = (head < HEADS + 2 * KV_HEADS * WRITES) & (pair < HEAD_SIZE // 2)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    key_head, value_head = head - HEADS, head - HEADS - KV_HEADS

    place = tl.where(is_query, head * QUERY_SPACING, HEADS * QUERY_SPACING + key_head)
    source = qkv + token * WIDTH + tl.where(is_value, FIRST_VALUE + value_head, place) * HEAD_SIZE
    if cos_sin_cache is not None:
        cos, sin = _cos_sin(cos_sin_cache, tl.load(positions + token), pair, ROTARY)
        cos, sin = tl.where(is_value, 1.0, cos), tl.where(is_value, 0.0, sin)
    slot = tl.load(slot_mapping + token).to(tl.int64)
    if weights is not None:
        first_weight = tl.load(weights + head * HEAD_SIZE + low, inside & ~is_value, 1.0)
        second_weight = tl.load(weights + head * HEAD_SIZE + high, inside & ~is_value, 1.0)
    pdl_wait()
    first = load_partials(source + low, inside, num_splits, WIDTH)
    second = load_partials(source + high, inside, num_splits, WIDTH)
    if weights is not None:
        mean_square = tl.sum(first * first + second * second, 1)[:, None] / HEAD_SIZE
        scale = tl.rsqrt(mean_square + eps)
        if not NORMS_VALUES:
            scale = tl.where(is_value, 1.0, scale)
        first, second = first * scale * first_weight, second * scale * second_weight
    if cos_sin_cache is not None:
        first, second = first * cos - second * sin, second * cos + first * sin

    target = queries + (token * HEADS + head) * HEAD_SIZE
    _store_pairs(target, low, high, first, second, inside & is_query)
    if WRITES:
        is_cached = tl.where(slot >= 0, inside & ~is_query, False)
        target = keys + (slot * KV_HEADS + key_head) * HEAD_SIZE
        _store_pairs(target, low, high, first, second, is_cached & ~is_value)
        target = values + (slot * KV_HEADS + value_head) * HEAD_SIZE
        _store_pairs(target, low, high, first, second, is_cached & is_value)


def rope_and_cache_latent(
    queries: Tensor,
    kv: Tensor,
    norm: RMSNorm,
    key_up: Tensor,
    cos_sin_cache: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    interleaved: bool,
) -> Tensor:
    (num_heads, plain_size, rank), rotary_size = key_up.shape, cos_sin_cache.shape[1]
    num_tokens = queries.shape[1]
    plain = cache.new_empty(num_tokens, num_heads, plain_size)
    absorbed = cache.new_empty(num_tokens, num_heads, rank + rotary_size)
    _rope_and_cache_latent[(num_tokens, 1 + triton.cdiv(num_heads, HEADS_PER_PROGRAM))](
        queries,
        len(queries),
        kv,
        len(kv),
        *norm,
        cos_sin_cache,
        batch.positions,
        batch.slot_mapping,
        plain,
        absorbed,
        cache,
        row_stride(queries),
        row_stride(kv),
        num_heads,
        plain_size,
        rotary_size,
        rank,
        interleaved,
        HEADS_PER_PROGRAM,
        *map(triton.next_power_of_2, (plain_size, rotary_size // 2, rank)),
        launch_pdl=is_hopper(),
    )
    torch.bmm(plain.transpose(0, 1), key_up, out=absorbed[..., :rank].transpose(0, 1))
    return absorbed


@triton.jit(do_not_specialize=["num_query_splits", "num_kv_splits"])
def _rope_and_cache_latent(
    queries: tl.tensor,
    num_query_splits: tl.tensor,
    kv: tl.tensor,
    num_kv_splits: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    plain: tl.tensor,
    absorbed: tl.tensor,
    cache: tl.tensor,
    QUERY_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    ROTARY: tl.constexpr,
    RANK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PLAIN: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """A token's first program takes its latent and its key, and the others take its queries."""
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    dims = _pair_dims(pair, ROTARY, ROTARY, INTERLEAVED)
    cos_sin = _cos_sin(cos_sin_cache, tl.load(positions + token), pair, ROTARY)
    slot, is_pair = tl.load(slot_mapping + token).to(tl.int64), pair < ROTARY // 2
    pdl_wait()
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        dim = tl.arange(0, BLOCK_PLAIN)[None, :]
        inside = (head < HEADS) & (dim < PLAIN)
        source = queries + token * QUERY_WIDTH + head * (PLAIN + ROTARY)
        q = load_partials(source + dim, inside, num_query_splits, QUERY_WIDTH)
        store_saturated(plain + (token * HEADS + head) * PLAIN + dim, q, inside)
        target = absorbed + (token * HEADS + head) * (RANK + ROTARY) + RANK
        is_real = (head < HEADS) & is_pair
        _rotate(source + PLAIN, target, dims, cos_sin, is_real, num_query_splits, QUERY_WIDTH)
    elif slot >= 0:
        ranks = tl.arange(0, BLOCK_RANK)
        row, entry = kv + token * KV_WIDTH, cache + slot * (RANK + ROTARY)
        latent = load_partials(row + ranks, ranks < RANK, num_kv_splits, KV_WIDTH)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps)
        latent *= tl.load(weights + ranks, ranks < RANK)
        store_saturated(entry + ranks, latent, ranks < RANK)
        _rotate(row + RANK, entry + RANK, dims, cos_sin, is_pair, num_kv_splits, KV_WIDTH)


@triton.jit
def _pair_dims(
    pair: tl.tensor, SIZE: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    """The two dimensions that rotate together. Those past ROTARY pair up too, and stay still."""
    if INTERLEAVED:
        low, high = 2 * pair, 2 * pair + 1
    elif ROTARY == SIZE or ROTARY == 0:
        low, high = pair, pair + SIZE // 2
    else:
        low = pair + tl.where(pair < ROTARY // 2, 0, ROTARY // 2)
        high = pair + tl.where(pair < ROTARY // 2, ROTARY // 2, SIZE // 2)
    return low, high


@triton.jit
def _cos_sin(
    cos_sin_cache: tl.tensor, position: tl.tensor, pair: tl.tensor, ROTARY: tl.constexpr
) -> tl.tuple:
    places, turns = cos_sin_cache + position * ROTARY + pair, pair < ROTARY // 2
    return tl.load(places, turns, 1.0), tl.load(places + ROTARY // 2, turns, 0.0)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    dims: tl.tuple,
    cos_sin: tl.tuple,
    mask: tl.tensor,
    num_splits: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    low, high = dims
    cos, sin = cos_sin
    first = load_partials(source + low, mask, num_splits, WIDTH)
    second = load_partials(source + high, mask, num_splits, WIDTH)
    _store_pairs(target, low, high, first * cos - second * sin, second * cos + first * sin, mask)


@triton.jit
def _store_pairs(
    head: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    mask: tl.tensor,
) -> None:
    store_saturated(head + low, first, mask)
    store_saturated(head + high, second, mask)
