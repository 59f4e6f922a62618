"""What the Triton kernels share: facts about the device, and a few inlined helpers."""

import os
from collections.abc import Callable
from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from exserve.kernels.linear import MAX_SPLIT_K

# The kernels are tuned and checked with fused multiply-adds, which are opt-in from Triton 3.10.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MAX_SPLIT_K = tl.constexpr(MAX_SPLIT_K)
_FLOAT16_MAX = tl.constexpr(torch.finfo(torch.float16).max)


@cache
def num_multiprocessors() -> int:
    """Without a GPU, a few: enough for the interpreter to split work as a GPU would."""
    if not torch.cuda.is_available():
        return 8
    return int(torch.cuda.get_device_properties().multi_processor_count)


@cache
def shared_memory_bytes() -> int:
    """Of one multiprocessor. Without a GPU, that of the smallest cards."""
    if not torch.cuda.is_available():
        return 100 * 1024
    return int(torch.cuda.get_device_properties().shared_memory_per_multiprocessor)


@cache
def is_hopper() -> bool:
    return not IS_INTERPRETED and triton.runtime.driver.active.get_current_target().arch == 90


def side_by_side(first: Callable[[], object], second: Callable[[], object]) -> None:
    """Launch both. In a CUDA graph they become two branches, which the device runs at once."""
    if not (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
        first()
        second()
        return
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    first()
    with torch.cuda.stream(side):
        second()
    main.wait_stream(side)


@cache
def _side_stream() -> torch.cuda.Stream:
    """Streams come from a pool in turn. With this priority, it is never the one that captures."""
    return torch.cuda.Stream(priority=-1)


def row_stride(parts: torch.Tensor) -> int:
    """Of [splits, tokens, columns], which may be a slice of a contiguous tensor's columns."""
    num_splits, num_tokens, _ = parts.shape
    # An axis of one element may have any stride.
    return parts.stride(0) // num_tokens if num_splits > 1 else parts.stride(1)


@triton.jit
def pdl_wait() -> None:
    """Programmatic dependent launch (PDL): on Hopper a kernel starts before the last one ends.

    Until this call it may read weights, the `AttentionMetadata` and recurrent states. To touch
    anything else, it must know that an earlier kernel has already waited for that.
    """
    if not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_launch_next() -> None:
    """Let the next kernel start even before `pdl_wait`. Some program must still call that.

    A kernel that is shorter than a launch does so, or the next one's start would not be hidden.
    """
    if not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def prefetch(first: tl.tensor, num_bytes: tl.tensor) -> None:
    """Have Hopper's TMA bring them into the L2 cache. Both are rounded down to 16."""
    if not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            """{
            .reg .pred is_first, is_wanted;
            .reg .b64 aligned;
            and.b64 aligned, $1, -16;
            mov.u32 $0, %tid.x;
            setp.eq.u32 is_first, $0, 0;
            setp.gt.and.s32 is_wanted, $2, 0, is_first;
            @is_wanted cp.async.bulk.prefetch.L2.global [aligned], $2;
            }""",
            "=&r,l,r",
            [first, num_bytes & -16],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def saturate(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The reference's `saturate`: `x` as DTYPE, with an fp16 overflow clamped and a NaN kept."""
    if tl.float16 == DTYPE:
        x = tl.clamp(x.to(tl.float32), -_FLOAT16_MAX, _FLOAT16_MAX, tl.PropagateNan.ALL)
    return x.to(DTYPE)


@triton.jit
def store_saturated(places: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(places, saturate(x, places.dtype.element_ty), mask)


@triton.jit
def load_saturated(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A matmul's result in fp32. cuBLAS does not saturate what it stores, so its readers do."""
    return saturate(tl.load(places, mask, 0.0), places.dtype.element_ty).to(tl.float32)


@triton.jit
def load_partials(
    first: tl.tensor,
    mask: tl.tensor,
    num_splits: tl.tensor,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr = None,
) -> tl.tensor:
    """Sum at most MOST partials, by default a `Linear`'s, in a grid whose first axis is the tokens.

    The loop is unrolled, so that the loads overlap.
    """
    SPLIT_K: tl.constexpr = _MAX_SPLIT_K if first.dtype.element_ty == tl.float32 else 1
    total = load_saturated(first, mask)
    for split in tl.static_range(1, SPLIT_K if MOST is None else MOST):
        is_there = tl.where(split < num_splits, mask, False)
        total += tl.load(first + split * tl.num_programs(0) * WIDTH, is_there, 0.0)
    return total


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To within 1e-6. The device's own is good to 5e-4, and a cap of 50 would magnify that."""
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
