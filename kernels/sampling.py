"""Sampling without a sort, and token masks.

Min-p, top-k and top-p each keep the logits at or above some threshold. Two kernels, in which
several programs share a row, find a cheap lower bound for that threshold and gather the few logits
above it. Then one program per row finds the exact threshold among those by bisection, and samples
from what remains by the Gumbel-max trick. If they are very few, it compares every pair instead.

A row is strided over BLOCK lanes, and each lane keeps its own list of candidates, so that gathering
needs no exchange between programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.triton_utils import IS_INTERPRETED, is_hopper, pdl_launch_next, pdl_wait

INF = tl.constexpr(float("inf"))
MAX_LANES = 4096
LANES_PER_PROGRAM = 2048 if IS_INTERPRETED else 256
"""The interpreter runs programs one by one. It is the same for every batch, as the sums must be."""

# What the kernels hand on, for each lane. The threshold is the same in all of a row's.
_MAX, _MIN, _COUNT, _TAIL, _THRESHOLD, _NUM_STATS = map(tl.constexpr, range(6))
_MASK_BLOCK = 4096
MAX_PAIRED = tl.constexpr(128)


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    block = min(MAX_LANES, triton.next_power_of_2(vocab_size))
    lanes, depth = min(block, LANES_PER_PROGRAM), triton.cdiv(vocab_size, block)
    stats = logits.new_empty(num_rows, _NUM_STATS.value, block, dtype=torch.float32)
    kept = stats.new_empty(num_rows, depth, block)
    kept_ids = torch.empty_like(kept, dtype=torch.int32)
    token_ids = kept_ids.new_empty(num_rows)
    grid, pdl = (num_rows, block // lanes), is_hopper()
    sizes = logits.stride(0), vocab_size, block, lanes
    _scan_extremes[grid](logits, stats, *sizes, num_warps=8)
    _gather[grid](logits, settings, stats, kept, kept_ids, *sizes, num_warps=8, launch_pdl=pdl)
    _sample[(num_rows,)](
        settings, keys, stats, kept, kept_ids, token_ids, depth, block, num_warps=16, launch_pdl=pdl
    )
    return token_ids


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocab_size = logits.shape[1]
    grid = len(rows), triton.cdiv(vocab_size, _MASK_BLOCK)
    _apply_masks[grid](logits, rows, masks, vocab_size, masks.shape[1], _MASK_BLOCK)


@triton.jit
def _apply_masks(
    logits: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    VOCAB: tl.constexpr,
    MASK_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, bits = tl.program_id(0), tl.arange(0, 8)[None, :]
    places = tl.program_id(1) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[:, None]
    packed = tl.load(masks + index * MASK_BYTES + places, places < MASK_BYTES, 0).to(tl.int32)
    ids = places * 8 + bits
    row = logits + tl.load(rows + index) * VOCAB + ids
    x = tl.load(row, ids < VOCAB).to(tl.float32)
    tl.store(row, tl.where((packed >> bits) & 1 != 0, x, -INF), ids < VOCAB)


@triton.jit
def _load_lanes(
    logits: tl.tensor, lanes: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each lane's logits in turn. All are loaded before any is used, so that the loads overlap."""
    loaded = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, VOCAB, BLOCK):
        x = tl.load(logits + start + lanes, lanes < VOCAB - start, -INF)
        loaded += (x,)
    return loaded


@triton.jit
def _scan_extremes(
    logits: tl.tensor,
    stats: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each lane's greatest logit, NaN counting as infinite, and its least finite one."""
    pdl_launch_next()
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    loaded = _load_lanes(logits + row * ROW_STRIDE, lanes, VOCAB, BLOCK)
    lane_max = tl.full((LANES,), -INF, tl.float32)
    lane_min = tl.full((LANES,), INF, tl.float32)
    for index in tl.static_range(len(loaded)):
        x = loaded[index].to(tl.float32)
        lane_max = tl.maximum(lane_max, tl.where(x == x, x, INF))
        lane_min = tl.minimum(lane_min, tl.where(x > -INF, x, INF))
    stats += row * _NUM_STATS * BLOCK
    tl.store(stats + _MAX * BLOCK + lanes, lane_max)
    tl.store(stats + _MIN * BLOCK + lanes, lane_min)


@triton.jit
def _gather(
    logits: tl.tensor,
    settings: tl.tensor,
    stats: tl.tensor,
    kept: tl.tensor,
    kept_ids: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Keep the logits that reach a bound. Notes each lane's count, and the mass of its others."""
    pdl_wait()
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    loaded = _load_lanes(logits + row * ROW_STRIDE, lanes, VOCAB, BLOCK)
    stats += row * _NUM_STATS * BLOCK
    temperature, top_k, top_p, min_p = _load_settings(settings + row * 4)
    lane_max = tl.load(stats + _MAX * BLOCK + tl.arange(0, BLOCK))
    lane_min = tl.load(stats + _MIN * BLOCK + tl.arange(0, BLOCK))
    top = tl.max(lane_max)
    if not tl.abs(top) < INF:
        return

    # `counted` and above make up the distribution; `threshold` and above may be sampled.
    counted = tl.where(temperature == 0, top, tl.min(lane_min))
    if min_p > 0:
        counted = tl.maximum(counted, top + temperature * tl.log(min_p))
    if top_k > 0:
        counted = _top_k_bound(lane_max, counted, top, top_k)
    threshold = counted
    if (top_k == 0) & (top_p < 1):
        # Even a whole vocabulary of logits below this would not weigh 1 - p.
        threshold = tl.maximum(threshold, top + temperature * tl.log((1 - top_p) / VOCAB))

    places = row * len(loaded) * BLOCK + lanes
    kept, kept_ids = kept + places, kept_ids + places
    counts, tail = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float32)
    for index in tl.static_range(len(loaded)):
        x = loaded[index].to(tl.float32)
        is_kept = x >= threshold
        tl.store(kept + counts * BLOCK, x, is_kept)
        tl.store(kept_ids + counts * BLOCK, index * BLOCK + lanes, is_kept)
        counts += is_kept.to(tl.int32)
    if counted < threshold:
        inv_temperature = _inverse(temperature)
        for index in tl.static_range(len(loaded)):
            x = loaded[index].to(tl.float32)
            is_counted = (x >= counted) & (x < threshold)
            tail += tl.where(is_counted, tl.exp((x - top) * inv_temperature), 0.0)
    tl.store(stats + _COUNT * BLOCK + lanes, counts.to(tl.float32))
    tl.store(stats + _TAIL * BLOCK + lanes, tail)
    tl.store(stats + _THRESHOLD * BLOCK + lanes, threshold)


@triton.jit
def _sample(
    settings: tl.tensor,
    keys: tl.tensor,
    stats: tl.tensor,
    kept: tl.tensor,
    kept_ids: tl.tensor,
    token_ids: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait()
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    stats += row * _NUM_STATS * BLOCK
    temperature, top_k, top_p, _min_p = _load_settings(settings + row * 4)
    key = tl.load(keys + row)
    threshold = tl.load(stats + _THRESHOLD * BLOCK)
    counts = tl.load(stats + _COUNT * BLOCK + lanes).to(tl.int32)
    tail = tl.load(stats + _TAIL * BLOCK + lanes)
    top = tl.max(tl.load(stats + _MAX * BLOCK + lanes))
    if not tl.abs(top) < INF:
        tl.store(token_ids + row, -1)
        return

    places, inv_temperature = row * DEPTH * BLOCK + lanes, _inverse(temperature)
    candidates = (kept + places, counts, tl.max(counts))
    if tl.sum(counts) <= min(MAX_PAIRED, BLOCK // 2):
        x, ids = _compact(candidates, kept_ids + places, stats + _MIN * BLOCK)
        x = _filter_by_pairs(x, top, inv_temperature, top_k, top_p, tl.sum(tail))
        noise = tl.where(temperature == 0, 0.0, _gumbel(ids, key))
        noisy = tl.where(x > -INF, (x - top) * inv_temperature + noise, -INF)
        tl.store(token_ids + row, _argmax(noisy, ids))
        return

    if top_k > 0:
        # At an infinite temperature every token weighs 1, so mass is a count.
        threshold = _bisect_threshold(candidates, threshold, top, 0.0, top_k)
    if top_p < 1:
        mass, _, _ = _mass_above(candidates, threshold, top, inv_temperature, INCLUSIVE=True)
        threshold = _bisect_threshold(
            candidates, threshold, top, inv_temperature, top_p * (mass + tl.sum(tail))
        )
    token_id = _gumbel_argmax(
        candidates, kept_ids + places, threshold, top, inv_temperature, key, temperature == 0
    )
    tl.store(token_ids + row, token_id)


@triton.jit
def _load_settings(settings: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(settings), tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)


@triton.jit
def _inverse(temperature: tl.tensor) -> tl.tensor:
    return 1 / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _top_k_bound(
    lane_max: tl.tensor, low: tl.tensor, high: tl.tensor, top_k: tl.tensor
) -> tl.tensor:
    """If k lanes reach a value, so do k logits: the k-th greatest is no lower."""
    for _ in range(8):
        middle = (low + high) / 2
        is_reached = tl.sum((lane_max >= middle).to(tl.float32)) >= top_k
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return low


@triton.jit
def _compact(
    candidates: tl.tuple, kept_ids: tl.tensor, scratch: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """All lanes' logits in one short vector, and their ids. Its spare places hold -inf."""
    kept, counts, max_count = candidates
    SIZE: tl.constexpr = min(MAX_PAIRED, kept.shape[0] // 2)
    id_scratch, starts = (scratch + SIZE).to(kept_ids.dtype), tl.cumsum(counts) - counts
    for index in range(max_count):
        is_there, offset = index < counts, index * kept.shape[0]
        x, ids = tl.load(kept + offset, is_there), tl.load(kept_ids + offset, is_there)
        tl.store(scratch + starts + index, x, is_there)
        tl.store(id_scratch + starts + index, ids, is_there)
    places = tl.arange(0, SIZE)
    is_used = places < tl.sum(counts)
    tl.debug_barrier()
    return tl.load(scratch + places, is_used, -INF), tl.load(id_scratch + places, is_used, 0)


@triton.jit
def _filter_by_pairs(
    x: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    tail: tl.tensor,
) -> tl.tensor:
    """The logits that top-k and then top-p drop become -inf."""
    is_above = x[:, None] > x[None, :]
    if top_k > 0:
        x = tl.where(tl.sum(is_above.to(tl.float32), 0) < top_k, x, -INF)
    if top_p < 1:
        masses = tl.where(x > -INF, tl.exp((tl.where(x > -INF, x, top) - top) * inv_temperature), 0)
        mass_above = tl.sum(tl.where(is_above, masses[:, None], 0.0), 0)
        x = tl.where((mass_above < top_p * (tl.sum(masses) + tail)) | (x == top), x, -INF)
    return x


@triton.jit
def _mass_above(
    candidates: tl.tuple,
    pivot: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    INCLUSIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass above the pivot, the least logit in that mass, and the greatest outside it."""
    kept, counts, max_count = candidates
    mass = tl.zeros(kept.shape, tl.float32)
    least, greatest = mass + INF, mass - INF
    for index in range(max_count):
        x = tl.load(kept + index * kept.shape[0], index < counts, -INF)
        is_above = x >= pivot if INCLUSIVE else x > pivot
        mass += tl.where(is_above, tl.exp((tl.maximum(x, pivot) - top) * inv_temperature), 0.0)
        least = tl.minimum(least, tl.where(is_above, x, INF))
        greatest = tl.maximum(greatest, tl.where(is_above, -INF, x))
    return tl.sum(mass), tl.min(least), tl.max(greatest)


@triton.jit
def _bisect_threshold(
    candidates: tl.tuple,
    low: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    budget: tl.tensor,
) -> tl.tensor:
    """The threshold that keeps just those logits with less than `budget` of mass above them."""
    high = top
    while low < high:
        middle = (low + high) / 2
        pivot = tl.where(middle < high, middle, low)
        mass, least, greatest = _mass_above(
            candidates, pivot, top, inv_temperature, INCLUSIVE=False
        )
        low, high = tl.where(mass < budget, low, least), tl.where(mass < budget, greatest, high)
    return low


@triton.jit
def _gumbel_argmax(
    candidates: tl.tuple,
    kept_ids: tl.tensor,
    threshold: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    key: tl.tensor,
    is_greedy: tl.tensor,
) -> tl.tensor:
    kept, counts, max_count = candidates
    best, best_ids = tl.full(kept.shape, -INF, tl.float32), tl.zeros(kept.shape, tl.int32)
    for index in range(max_count):
        x = tl.load(kept + index * kept.shape[0], index < counts, -INF)
        ids = tl.load(kept_ids + index * kept.shape[0], index < counts, 0)
        noise = tl.where(is_greedy, 0.0, _gumbel(ids, key))
        noisy = tl.where(x >= threshold, (x - top) * inv_temperature + noise, -INF)
        best, best_ids = tl.maximum(best, noisy), tl.where(noisy > best, ids, best_ids)
    return _argmax(best, best_ids)


@triton.jit
def _argmax(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """A tie goes to the lowest id."""
    return tl.min(tl.where(values == tl.max(values), ids, 2**30))


@triton.jit
def _gumbel(token_ids: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = _hash(_hash(token_ids.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose u's precision.
    exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
