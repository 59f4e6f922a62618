"""What the decode and prefill kernels share: their arithmetic, and where a head's numbers lie."""

import triton
import triton.language as tl

from exserve.kernels.linear import MAX_SPLIT_K
from exserve.kernels.linear_attention import params, reference

L2_EPS = tl.constexpr(reference.L2_EPS)
NUM_COUNTS = tl.constexpr(params.NUM_COUNTS)
_MAX_SPLIT_K = tl.constexpr(MAX_SPLIT_K)


def block_size(size: int) -> int:
    """A tile's side: a power of two that the tensor cores take."""
    return max(16, int(triton.next_power_of_2(size)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Far below zero, `1 + exp(x)` would round away the slow decays, so a series is used there."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def sum_splits(
    first: tl.tensor, mask: tl.tensor, num_splits: tl.tensor, split_stride: tl.tensor
) -> tl.tensor:
    return add_up(load_splits(first, mask, num_splits, split_stride))


@triton.jit
def load_splits(
    first: tl.tensor, mask: tl.tensor, num_splits: tl.tensor, split_stride: tl.tensor
) -> tl.tuple:
    """Split-K partials. Nothing waits for the loads before `add_up`."""
    parts: tl.tuple = (tl.load(first, mask, 0.0),)
    if first.dtype.element_ty == tl.float32:
        for split in tl.static_range(1, _MAX_SPLIT_K):
            is_there = tl.where(split < num_splits, mask, False)
            parts += (tl.load(first + split * split_stride, is_there, 0.0),)
    return parts


@triton.jit
def add_up(parts: tl.tuple) -> tl.tensor:
    total = parts[0].to(tl.float32)
    for split in tl.static_range(1, len(parts)):
        total += parts[split]
    return total


@triton.jit
def head_state(
    cache: tl.tensor, page: tl.tensor, page_stride: tl.tensor, head: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    return cache + page.to(tl.int64) * page_stride + head * P.head_state_size


@triton.jit
def count_accepted(
    state: tl.tensor, copy: tl.tensor, position: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """How many of a head's drafts come before a row that starts at this position."""
    num_accepted = 0
    if P.max_drafts:
        length = tl.load(state + P.lengths_start + copy, position > 0, 0.0)
        num_accepted = position - length.to(tl.int32)
    return num_accepted


@triton.jit
def projected_columns(head: tl.tensor, channels: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The columns of a value head's channels: its query, key and value, and after those its z."""
    keys = head // P.group * P.key_stride
    values = head // P.group * P.value_stride + head % P.group * P.value_size
    start = tl.where(channels < P.key_size, keys + P.query_start, keys + P.key_start - P.key_size)
    start = tl.where(channels < 2 * P.key_size, start, values + P.value_start - 2 * P.key_size)
    start = tl.where(channels < P.head_channels, start, values + P.z_start - P.head_channels)
    return start + channels


@triton.jit
def conv_columns(head: tl.tensor, channels: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The columns of a value head's channels among the convolution's weights and outputs."""
    keys, values = head // P.group * P.key_size, 2 * P.key_width + head * P.value_size
    start = tl.where(channels < P.key_size, keys, keys + P.key_width - P.key_size)
    return tl.where(channels < 2 * P.key_size, start, values - 2 * P.key_size) + channels


@triton.jit
def gate_column(head: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return head // P.group * P.gate_stride + head % P.group
