"""`quantize_rows`, alone and for the kernels that hold a token's whole row of inputs anyway."""

import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.fp8.rows import FP8, FP8_MAX, LEAST_MAGNITUDE, new_rows
from exserve.kernels.triton_utils import is_hopper, pdl_wait

_FP8_MAX, _LEAST_MAGNITUDE = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_MAGNITUDE)


def quantize(x: Tensor, widens_runs: bool) -> Tensor:
    num_tokens, width = x.shape
    rows, block = new_rows(x, num_tokens, width, FP8), triton.next_power_of_2(width)
    num_warps = max(1, min(block // 512, 16))
    _quantize[(num_tokens,)](
        x, rows, width, block, widens_runs, num_warps=num_warps, launch_pdl=is_hopper()
    )
    return rows


@triton.jit
def _quantize(
    x: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDENS_RUNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    pdl_wait()
    row = tl.load(x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
    codes = quantize_row(row, rows, WIDTH)
    if WIDENS_RUNS:
        codes = widen_runs(codes)
    store_row(rows, codes, WIDTH)


@triton.jit
def quantize_row(row: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Store the scale of the token that the grid's first axis names, and return its codes.

    They are bytes, which `store_row` takes. Any padding of `row` must be zeros.
    """
    row = row.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), _LEAST_MAGNITUDE) / _FP8_MAX
    scales = (rows + tl.num_programs(0).to(tl.int64) * WIDTH).to(tl.pointer_type(tl.float32))
    tl.store(scales + tl.program_id(0), scale)
    return (row * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def store_row(rows: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> None:
    """A token's codes, or its values in the dtype of `rows`."""
    columns = tl.arange(0, row.shape[0])
    places = rows + tl.program_id(0).to(tl.int64) * WIDTH + columns
    tl.store(places, row.to(rows.dtype.element_ty, bitcast=True), columns < WIDTH)


@triton.jit
def widen_runs(row: tl.tensor) -> tl.tensor:
    """From inputs that four threads take two at a time, to the same taken four at a time."""
    SIZE: tl.constexpr = row.shape[0]
    return row.reshape(SIZE // 16, 2, 4, 2).permute(0, 2, 1, 3).reshape(SIZE)
