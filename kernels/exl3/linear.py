"""A `Linear` over EXL3 weights, which stay quantized."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from exserve.kernels.activation import act_and_mul
from exserve.kernels.exl3 import gemv
from exserve.kernels.exl3.layout import BLOCK
from exserve.kernels.exl3.matmul import dequantize, gemm, rotate
from exserve.kernels.exl3.packing import pack
from exserve.kernels.exl3.reference import Exl3Matrix
from exserve.kernels.gemm.layout import MAX_SCRATCH_BYTES
from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS, Tiling, choose_tiling
from exserve.kernels.metadata import Activation


class Exl3Linear:
    order = None

    def __init__(self, matrices: Sequence[Exl3Matrix], bias: Tensor | None) -> None:
        device, widths = matrices[0].trellis.device, [matrix.shape[1] for matrix in matrices]
        self.packed = pack(matrices, [None] if bias is None else bias.split(widths), device)
        self._is_mul1 = all(matrix.codebook == "mul1" for matrix in matrices)
        # Padding at the end is never stored. That between two matrices is dropped afterwards.
        columns = torch.cat([torch.arange(len(each.svh)) < each.shape[1] for each in matrices])
        columns = columns.nonzero().flatten()
        self.width = int(columns[-1]) + 1
        self._columns = None if len(columns) == self.width else columns.to(device)
        # Slices of equal size, since cuBLAS would be slow on a narrow remainder.
        panels = range(len(self.packed.panels))
        most_panels = max(MAX_SCRATCH_BYTES // (2 * BLOCK * BLOCK * self.packed.num_tiles), 1)
        step = math.ceil(len(panels) / math.ceil(len(panels) / most_panels))
        self._slices = [panels[start : start + step] for start in panels[::step]]

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) > MAX_FUSED_TOKENS:
            return self.without_padding(self._through_cublas(x)[None])
        return self._multiply(x.contiguous(), None, x.dtype)

    def after_activation(
        self, gate_up: Tensor, activation: Activation, dtype: torch.dtype
    ) -> Tensor:
        if gate_up.shape[1] > MAX_FUSED_TOKENS:
            return self(act_and_mul(gate_up, activation, dtype))
        return self._multiply(gate_up, activation, dtype)

    def _multiply(self, x: Tensor, activation: Activation | None, dtype: torch.dtype) -> Tensor:
        packed, num_tokens, sums = self.packed, x.shape[-2], None
        if self._is_mul1 and num_tokens <= gemv.MAX_TOKENS:
            sums = x.new_empty(
                len(packed.suh), num_tokens, packed.num_tiles, 2, dtype=torch.float32
            )
        rotated = rotate(x, packed, activation, sums=sums)
        tiling = choose_tiling(num_tokens, packed.num_tiles, len(packed.panels))
        return self.without_padding(gemm(rotated, packed, self.width, dtype, tiling, sums))

    @property
    def num_outputs(self) -> int:
        return self.width if self._columns is None else len(self._columns)

    def multiply(self, x: Tensor, tiling: Tiling) -> Tensor:
        rotated = rotate(x.contiguous(), self.packed)
        return self.without_padding(gemm(rotated, self.packed, self.width, x.dtype, tiling))

    def without_padding(self, partials: Tensor) -> Tensor:
        if self._columns is None:
            return partials[..., : self.width].contiguous()
        return partials.index_select(2, self._columns)

    def _through_cublas(self, x: Tensor) -> Tensor:
        output, bias = x.new_empty(len(x), self.width), self.packed.bias
        parts = output.split(len(self._slices[0]) * BLOCK, dim=1)
        for panels, own in zip(self._slices, parts, strict=True):
            torch.mm(x, dequantize(self.packed, panels, x.dtype)[: own.shape[1]].T, out=own)
        return output if bias is None else output.add_(bias.view(-1)[: self.width])
