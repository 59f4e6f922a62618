"""A GPU's linear layers, made batch-invariant. Each gives one split, in the dtype of its input."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
import triton
from torch import Tensor

from exserve.errors import ModelLoadError
from exserve.kernels.gemm.layout import TILE
from exserve.kernels.gemm.matmul import (
    MAX_FUSED_TOKENS,
    PROGRAMS_PER_MULTIPROCESSOR,
    Tiling,
    choose_tiling,
)
from exserve.kernels.invariant.matmul import gemm, sum_in_order
from exserve.kernels.linear import MAX_SPLIT_K, DenseLinear, Linear, UnfusedLinear
from exserve.kernels.triton_utils import num_multiprocessors

MAX_SEGMENTS = MAX_SPLIT_K


@runtime_checkable
class SplitLinear(Linear, Protocol):
    @property
    def num_outputs(self) -> int: ...

    def multiply(self, x: Tensor, tiling: Tiling) -> Tensor:
        """Its fused GEMM, with this tiling."""


@runtime_checkable
class DequantizingLinear(Protocol):
    def operands(self, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor | float | None]]:
        """For each slice of the outputs, the very values that `multiply` gives the tensor cores,
        and what it multiplies their sums by."""


def invariant_linear(linear: Linear, bias: Tensor | None) -> Linear:
    """`linear` has no bias of its own."""
    if isinstance(linear, UnfusedLinear):
        return linear.with_each(lambda each: invariant_linear(each, None), bias)
    if isinstance(linear, DenseLinear):
        return InvariantLinear(_PlainLinear(linear.weight), bias)
    if isinstance(linear, SplitLinear):
        return InvariantLinear(linear, bias)
    raise ModelLoadError("deterministic has no kernel for this model's weights; leave it out")


class InvariantLinear:
    """A short step has a program for each segment, and a long one sums them within a program."""

    def __init__(self, linear: SplitLinear, bias: Tensor | None) -> None:
        self.order = linear.order
        self._linear, self._bias = linear, bias
        self._num_panels = triton.cdiv(linear.num_outputs, TILE)
        self._dequantizing = linear if isinstance(linear, DequantizingLinear) else None

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) <= MAX_FUSED_TOKENS:
            output = self._fused(x)
        elif self._dequantizing is None or not _is_aligned(x):
            output = torch.cat([self._fused(each) for each in x.split(MAX_FUSED_TOKENS)], dim=1)
        else:
            output, start = x.new_empty(1, len(x), self._linear.num_outputs), 0
            for weight, scale in self._dequantizing.operands(x.dtype):
                own, start = output[..., start : start + len(weight)], start + len(weight)
                gemm(x, weight, scale, self._num_segments(x), own)
                del weight  # Before the next slice is made.
        return output if self._bias is None else output.add_(self._bias)

    def _fused(self, x: Tensor) -> Tensor:
        tiling = choose_tiling(len(x), triton.cdiv(x.shape[1], TILE), self._num_panels)
        tiling = replace(tiling, num_splits=self._num_segments(x))
        return sum_in_order(self._linear.multiply(x, tiling), x.dtype)

    def _num_segments(self, x: Tensor) -> int:
        """Enough for one token to fill the device."""
        wanted = PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors() // self._num_panels
        return max(min(wanted, MAX_SEGMENTS, int(triton.cdiv(x.shape[1], TILE))), 1)


class _PlainLinear(DenseLinear):
    def __init__(self, weight: Tensor) -> None:
        if not _is_aligned(weight):
            raise ModelLoadError(
                f"deterministic needs each matrix's inputs to be a multiple of 8, and one has "
                f"{weight.shape[1]}; leave it out"
            )
        super().__init__(weight, None)
        self.num_outputs = len(weight)

    def multiply(self, x: Tensor, tiling: Tiling) -> Tensor:
        dtype = torch.float32 if tiling.num_splits > 1 else x.dtype
        partials = x.new_empty(tiling.num_splits, len(x), self.num_outputs, dtype=dtype)
        gemm(x, self.weight, None, tiling.num_splits, partials)
        return partials

    def operands(self, dtype: torch.dtype) -> Iterator[tuple[Tensor, None]]:
        yield self.weight, None


def _is_aligned(matrix: Tensor) -> bool:
    """A tensor descriptor takes rows of whole 16 bytes."""
    return matrix.shape[1] % 8 == 0
