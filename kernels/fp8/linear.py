"""`Linear`s that multiply in FP8. Each wraps a weight-only one, which keeps the short steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from exserve.kernels.activation import act_and_mul, act_and_quantize
from exserve.kernels.exl3 import matmul as exl3
from exserve.kernels.exl3.linear import Exl3Linear
from exserve.kernels.fp8 import blocks, packed
from exserve.kernels.fp8.rows import FP8, MIN_FP8_TOKENS, choose_scales, split_rows, suits_fp8
from exserve.kernels.fp8.write import quantize
from exserve.kernels.gemm.layout import MAX_SCRATCH_BYTES, TILE
from exserve.kernels.gemm.linear import PackedLinear
from exserve.kernels.gemm.matmul import MAX_FUSED_TOKENS, choose_tiling, dequantize
from exserve.kernels.gemm.scaled import ScaledLinear
from exserve.kernels.hopper import gemm as hopper
from exserve.kernels.linear import ActivatingLinear, Linear, UnfusedLinear
from exserve.kernels.metadata import Activation, LoraStack

_PANELS_AT_LOAD = 16
"""So many are dequantized at a time, to choose their scales."""
MIN_TOKENS_ON_HOPPER, MAX_TOKENS_ON_HOPPER = 129, 640
"""For the CUDA GEMM in FP8. It is as fast in 16 bits below, and cuBLAS is faster above."""


def fp8_linear(linear: Linear, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    """The same product, with 8-bit activations. `bias` is the one that `linear` was given."""
    match linear:
        case UnfusedLinear():
            return linear.with_each(lambda each: fp8_linear(each, None, dtype), bias)
        case PackedLinear(matrix=matrix) if suits_fp8(matrix.num_outputs, len(matrix.order)):
            return _Packed(linear, bias, dtype)
        case Exl3Linear(packed=trellis) if suits_fp8(linear.num_outputs, trellis.num_inputs):
            return _Trellis(linear, bias, dtype)
        case ScaledLinear(weights=weights) if suits_fp8(len(weights.values), weights.num_inputs):
            is_by_tile = weights.group_size % TILE == 0 and weights.scale_type == "float"
            is_fp8 = weights.element == "e4m3" and (weights.scales is None or is_by_tile)
            return (_Stored if is_fp8 else _Scaled)(linear, bias, dtype)
    return linear


class _Fp8Linear(ABC):
    min_fp8_tokens = MIN_FP8_TOKENS

    def __init__(self, short: Linear, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.order = self.fp8_order = short.order
        self._short, self._bias, self._dtype = short, bias, dtype
        self._activating = short if isinstance(short, ActivatingLinear) else None
        self._widens_runs = False
        """Whether `widen_runs` is what takes `order` to `fp8_order`."""

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) < self.min_fp8_tokens:
            return self._short(x)
        return self._multiply(*self._rounded(x))

    def after_activation(
        self, gate_up: Tensor, activation: Activation, dtype: torch.dtype
    ) -> Tensor:
        if gate_up.shape[1] >= self.min_fp8_tokens:
            return self(act_and_quantize(gate_up, activation, dtype, self._widens_runs))
        if self._activating:
            return self._activating.after_activation(gate_up, activation, dtype)
        return self._short(act_and_mul(gate_up, activation, dtype))

    def _rounded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return split_rows(x if x.dtype == FP8 else quantize(x.contiguous(), self._widens_runs))

    @abstractmethod
    def _multiply(self, codes: Tensor, token_scales: Tensor) -> Tensor: ...

    def _through_cublas(
        self,
        codes: Tensor,
        token_scales: Tensor,
        expand: Callable[[int], Tensor],
        scales: Sequence[Tensor],
    ) -> Tensor:
        """`expand` gives the FP8 weights of the slice of outputs that has each of `scales`."""
        outputs = [
            torch._scaled_mm(
                codes,
                expand(index).T,
                token_scales,
                own[None],
                out_dtype=self._dtype,
                use_fast_accum=True,
            )
            for index, own in enumerate(scales)
        ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return (output if self._bias is None else output.add_(self._bias))[None]


class _Packed(_Fp8Linear):
    def __init__(self, short: PackedLinear, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(short, bias, dtype)
        self._matrix = matrix = short.matrix
        self._fusing = short
        if short.is_on_hopper:
            self.min_fp8_tokens = MIN_TOKENS_ON_HOPPER
        if matrix.run == 2:
            self._widens_runs = True
            self.fp8_order = matrix.order.view(-1, 2, 4, 2).transpose(1, 2).flatten()
        least = matrix.gain / packed.MAX_FACTOR
        parts = matrix.split(_PANELS_AT_LOAD)
        self._scales = torch.cat([choose_scales(dequantize(each), least) for each in parts])
        step = _slice_outputs(matrix.num_outputs, len(matrix.order))
        self._slices = list(matrix.split(step // TILE))
        self._slice_scales = self._scales.split(step)

    def fused(
        self, x: Tensor, stack: LoraStack | None, adapters: Tensor | None, is_gated: bool
    ) -> Tensor | None:
        if len(x) < self.min_fp8_tokens:
            return self._fusing.fused(x, stack, adapters, is_gated)
        is_plain = not (stack and adapters is not None)
        if is_plain and is_gated and self._fusing.can_gate and self._splits_on_hopper(x) == 1:
            return self._on_hopper(*self._rounded(x), num_splits=1, is_gated=True)
        return None

    def _splits_on_hopper(self, x: Tensor) -> int | None:
        if not self._fusing.is_on_hopper or len(x) > MAX_TOKENS_ON_HOPPER:
            return None
        return hopper.choose_splits(len(x), x.shape[1] // TILE, self._matrix.num_outputs, True)

    def _on_hopper(
        self, codes: Tensor, token_scales: Tensor, num_splits: int, is_gated: bool = False
    ) -> Tensor:
        scales = hopper.Fp8Scales(token_scales, self._scales)
        return hopper.gemm(codes, self._matrix, self._bias, num_splits, None, is_gated, scales)

    def _multiply(self, codes: Tensor, token_scales: Tensor) -> Tensor:
        if num_splits := self._splits_on_hopper(codes):
            return self._on_hopper(codes, token_scales, num_splits)
        if len(codes) > MAX_FUSED_TOKENS:
            return self._through_cublas(codes, token_scales, self._expand, self._slice_scales)
        tiling = choose_tiling(len(codes), codes.shape[1] // TILE, len(self._matrix.panels))
        return packed.gemm(codes, token_scales, self._matrix, self._scales, self._bias, tiling)

    def _expand(self, index: int) -> Tensor:
        return packed.expand(self._slices[index], self._slice_scales[index])


class _Stored(_Fp8Linear):
    """FP8 weights, which are neither copied nor rounded again."""

    def __init__(self, short: ScaledLinear, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(short, bias, dtype)
        self._weights = short.weights

    def _multiply(self, codes: Tensor, token_scales: Tensor) -> Tensor:
        weights = self._weights
        if weights.scales is not None:
            return blocks.gemm(codes, token_scales, weights, self._bias, self._dtype)
        return self._through_cublas(
            codes, token_scales, lambda _: weights.values.view(FP8), [weights.row_scales]
        )


class _Expanded(_Fp8Linear):
    """A format with no fused FP8 GEMM. Its own kernel expands it, under scales divided by ours."""

    min_fp8_tokens = MAX_FUSED_TOKENS + 1

    def _set_scales(self, scales: Tensor, num_inputs: int) -> None:
        step = _slice_outputs(len(scales), num_inputs)
        self._slices, self._slice_scales = _runs(len(scales), step), scales.split(step)

    def _multiply(self, codes: Tensor, token_scales: Tensor) -> Tensor:
        return self._through_cublas(
            codes, token_scales, lambda index: self._expand(self._slices[index]), self._slice_scales
        )

    @abstractmethod
    def _expand(self, outputs: range) -> Tensor: ...


class _Scaled(_Expanded):
    def __init__(self, short: ScaledLinear, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(short, bias, dtype)
        weights = short.weights
        parts = _runs(len(weights.values), _PANELS_AT_LOAD * TILE)
        scales = torch.cat([choose_scales(short.dequantize(each, torch.float32)) for each in parts])
        self._divided = ScaledLinear(replace(weights, row_scales=weights.row_scales / scales), None)
        self._set_scales(scales, weights.num_inputs)

    def _expand(self, outputs: range) -> Tensor:
        return self._divided.dequantize(outputs, FP8)


class _Trellis(_Expanded):
    """It multiplies by whole panels, and drops their padding afterwards."""

    def __init__(self, short: Exl3Linear, bias: Tensor | None, dtype: torch.dtype) -> None:
        trellis = short.packed
        super().__init__(short, None if trellis.bias is None else trellis.bias.view(-1), dtype)
        parts = _runs(len(trellis.panels), _PANELS_AT_LOAD)
        scales = torch.cat([choose_scales(exl3.dequantize(trellis, each, dtype)) for each in parts])
        self._divided = replace(trellis, svh=trellis.svh / scales.view_as(trellis.svh))
        self._without_padding = short.without_padding
        self._set_scales(scales, trellis.num_tiles * TILE)

    def _multiply(self, codes: Tensor, token_scales: Tensor) -> Tensor:
        return self._without_padding(super()._multiply(codes, token_scales))

    def _expand(self, outputs: range) -> Tensor:
        panels = range(outputs.start // TILE, outputs.stop // TILE)
        return exl3.dequantize(self._divided, panels, FP8).contiguous()


def _slice_outputs(num_outputs: int, num_inputs: int) -> int:
    """Whole panels, in slices of equal size, since cuBLAS would be slow on a narrow remainder."""
    num_panels = math.ceil(num_outputs / TILE)
    num_slices = math.ceil(num_panels / max(MAX_SCRATCH_BYTES // (TILE * num_inputs), 1))
    return TILE * math.ceil(num_panels / num_slices)


def _runs(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]
