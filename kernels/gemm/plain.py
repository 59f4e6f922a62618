"""A `Linear` over 16-bit weights, on a GPU."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from exserve.kernels.gemm.layout import TILE
from exserve.kernels.gemm.matmul import choose_tiling
from exserve.kernels.invariant.matmul import gemm
from exserve.kernels.linear import DenseLinear, Linear
from exserve.kernels.triton_utils import is_hopper

MAX_SPLIT_TOKENS = 16


class SplitDenseLinear(DenseLinear):
    """A narrow matrix takes a split-K GEMM in short steps, where cuBLAS would break the chain of
    PDL launches, and need a second kernel to add its splits."""

    def __call__(self, x: Tensor) -> Tensor:
        num_outputs, num_inputs = self.weight.shape
        if len(x) <= MAX_SPLIT_TOKENS and self._bias is None and num_inputs % TILE == 0:
            sizes = len(x), num_inputs // TILE, triton.cdiv(num_outputs, TILE)
            if (num_splits := choose_tiling(*sizes).num_splits) > 1:
                partials = x.new_empty(num_splits, len(x), num_outputs, dtype=torch.float32)
                gemm(x, self.weight, None, num_splits, partials)
                return partials
        return super().__call__(x)


def plain_linear(weights: Sequence[Tensor], bias: Tensor | None) -> Linear:
    """weights: [outputs, inputs] each."""
    weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    return (SplitDenseLinear if weight.is_cuda and is_hopper() else DenseLinear)(weight, bias)
