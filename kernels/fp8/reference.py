"""A `Linear` that rounds as the FP8 GEMMs do, and multiplies plain weights."""

import torch
from torch import Tensor

from exserve.kernels.fp8.rows import (
    FP8,
    MIN_FP8_TOKENS,
    choose_scales,
    decode_rows,
    quantize_rows,
    round_weights,
)
from exserve.kernels.linear import dense_linear


class EmulatedFp8Linear:
    order = fp8_order = None
    min_fp8_tokens = MIN_FP8_TOKENS

    def __init__(self, weight: Tensor, bias: Tensor | None, is_fp8: bool) -> None:
        """weight: [outputs, inputs]. `is_fp8` if the tensor cores take it as it is stored."""
        self._dtype: torch.dtype = weight.dtype
        self._short = self._long = dense_linear([weight], bias)
        if not is_fp8:
            rounded = round_weights(weight, choose_scales(weight))
            self._long = dense_linear([rounded.to(weight.dtype)], bias)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) < self.min_fp8_tokens:
            return self._short(x)
        return self._long(decode_rows(x if x.dtype == FP8 else quantize_rows(x)).to(self._dtype))
