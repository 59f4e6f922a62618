"""A `Linear` over packed weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from exserve.kernels.exl2 import Exl2Matrix
from exserve.kernels.gemm.layout import MAX_SCRATCH_BYTES, TILE
from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS, Tiling, choose_tiling, dequantize, gemm
from exserve.kernels.gemm.packing import PackedMatrix, pack_exl2, pack_gptq
from exserve.kernels.gptq import GptqMatrix
from exserve.kernels.hopper import gemm as hopper
from exserve.kernels.linear import Linear, UnfusedLinear
from exserve.kernels.lora import shrink
from exserve.kernels.metadata import LoraStack
from exserve.kernels.norm import reorder


class PackedLinear:
    def __init__(self, matrix: PackedMatrix, bias: Tensor | None) -> None:
        self.order = None if matrix.is_in_plain_order else matrix.order
        self.matrix = matrix
        self._bias = bias
        self.is_on_hopper = hopper.can_multiply(matrix, matrix.num_outputs)
        self.can_gate = bias is None and hopper.can_gate(matrix, matrix.num_outputs // 2)
        # Slices of equal size, since cuBLAS would be slow on a narrow remainder.
        most_panels = max(MAX_SCRATCH_BYTES // (2 * TILE * len(matrix.order)), 1)
        num_slices = math.ceil(len(matrix.panels) / most_panels)
        self._slices = list(matrix.split(math.ceil(len(matrix.panels) / num_slices)))

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_on_hopper:
            return hopper.gemm(x, self.matrix, self._bias, self._splits_on_hopper(x))
        if len(x) > MAX_FUSED_TOKENS:
            return self._through_cublas(x)[None]
        tiling = choose_tiling(len(x), x.shape[1] // TILE, len(self.matrix.panels))
        return gemm(x, self.matrix, self._bias, tiling)

    def fused(
        self, x: Tensor, stack: LoraStack | None, adapters: Tensor | None, is_gated: bool
    ) -> Tensor | None:
        if not self.is_on_hopper:
            return None
        num_splits, lora = self._splits_on_hopper(x), None
        if is_gated and not (self.can_gate and num_splits == 1):
            return None
        if stack and adapters is not None:
            if len(stack.b) != self.num_outputs:  # The GEMM has one stride for both.
                return None
            if is_gated and hopper.can_add_deltas(x, stack):
                lora = hopper.Lora(stack, adapters, None)
            elif len(x) > MAX_FUSED_TOKENS and hopper.can_adapt(stack):
                lora = hopper.Lora(stack, adapters, shrink(x, stack, adapters))
            else:
                return None
        return hopper.gemm(x, self.matrix, self._bias, num_splits, lora, is_gated)

    def _splits_on_hopper(self, x: Tensor) -> int:
        return hopper.choose_splits(len(x), x.shape[1] // TILE, self.num_outputs)

    def _through_cublas(self, x: Tensor) -> Tensor:
        if len(self._slices) == 1:
            return functional.linear(x, dequantize(self.matrix), self._bias)
        output = x.new_empty(len(x), self.matrix.num_outputs)
        columns = output.split(self._slices[0].num_outputs, dim=1)
        for matrix, own in zip(self._slices, columns, strict=True):
            torch.mm(x, dequantize(matrix).T, out=own)
        return output if self._bias is None else output.add_(self._bias)

    @property
    def num_outputs(self) -> int:
        return self.matrix.num_outputs

    def multiply(self, x: Tensor, tiling: Tiling) -> Tensor:
        if self.is_on_hopper:
            dtype = x.dtype if tiling.num_splits == 1 else None  # That saves a launch to round it.
            return hopper.gemm(x, self.matrix, self._bias, tiling.num_splits, dtype=dtype)
        return gemm(x, self.matrix, self._bias, tiling)

    def operands(self, dtype: torch.dtype) -> Iterator[tuple[Tensor, float]]:
        for matrix in self._slices:
            yield dequantize(replace(matrix, gain=1.0)), matrix.gain


def _unfused(matrices: Sequence[PackedMatrix], bias: Tensor | None) -> Linear:
    return UnfusedLinear([PackedLinear(matrix, None) for matrix in matrices], bias, reorder)


def exl2_linear(
    matrices: Sequence[Exl2Matrix], bias: Tensor | None, is_compact: bool = False
) -> Linear:
    if all(torch.equal(matrix.q_invperm, matrices[0].q_invperm) for matrix in matrices):
        return PackedLinear(pack_exl2(matrices, is_compact), bias)
    return _unfused([pack_exl2([matrix], is_compact) for matrix in matrices], bias)


def gptq_linear(matrices: Sequence[GptqMatrix], bias: Tensor | None) -> Linear:
    if all(torch.equal(matrix.g_idx, matrices[0].g_idx) for matrix in matrices):
        return PackedLinear(pack_gptq(matrices), bias)
    return _unfused([pack_gptq([matrix]) for matrix in matrices], bias)
