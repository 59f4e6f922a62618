"""FP8 weights in E4M3, with a scale for the tensor, or for each row, group or block.

Qwen, DeepSeek, Mistral, Meta, compressed-tensors and ModelOpt differ only in what they call it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exserve.engine.checkpoint.files import other_format
from exserve.engine.quantization.base import FLOATS, ExpectedTensor, Tensors, require
from exserve.engine.quantization.config import (
    declared_block_sizes,
    declared_method,
    declared_settings,
    declares_fp8_activations,
)
from exserve.engine.quantization.scaled import (
    Matrix,
    ScaledFormat,
    block_size,
    by_row,
    expect_scales,
    is_transposed_stack,
    scale_grid,
    stored_weight,
)

if TYPE_CHECKING:
    from torch import Tensor

_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale")
"""After the weight's name. All of them multiply it, despite one's name."""
_SCALE_DTYPES = (*FLOATS, "U8", "F8_E8M0")
"""The last two are powers of two, as in MXFP8."""


@dataclass(frozen=True)
class Fp8Format(ScaledFormat):
    name = "FP8"

    block_sizes: tuple[int, ...]
    has_fp8_activations: bool

    @property
    def prefers_fp8_activations(self) -> bool:
        return self.has_fp8_activations

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        names = (name for name, each in tensors.items() if each.dtype == "F8_E4M3")
        if not any(name.endswith((".weight", "_proj")) for name in names):
            return None
        return cls(declared_block_sizes(config), declares_fp8_activations(config))

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        if declared_method(config) not in ("fp8", "fbgemm_fp8", "mxfp8"):
            return False
        if declared_settings(config).get("fmt") == "e5m2":
            raise other_format("FP8 in E5M2")
        return True

    def holds(self, module: str, tensors: Tensors) -> bool:
        _, weight = stored_weight(module, tensors)
        return weight is not None and weight.dtype == "F8_E4M3"

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        name, scale = _names(module, tensors)
        if name != module:
            yield ExpectedTensor(name, ("F8_E4M3",), (num_outputs, num_inputs))
            yield expect_scales(
                scale, _SCALE_DTYPES, (num_outputs, num_inputs), self.block_sizes, tensors
            )
            return
        count = max((*tensors[name].shape, 1)[0], 1)
        sizes = (num_outputs // count, num_inputs)[
            :: -1 if is_transposed_stack(name, tensors) else 1
        ]
        yield ExpectedTensor(name, ("F8_E4M3",), (count, *sizes))
        shape = require(tensors, scale).shape
        pairs = zip(sizes, scale_grid(shape[1:]), strict=True)
        fits = shape[:1] in ((), (1,), (count,))
        fits &= all(block_size(*pair, self.block_sizes) for pair in pairs)
        yield ExpectedTensor(scale, _SCALE_DTYPES, shape if fits else (count, 1, 1))

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        weight, scale = (require(tensors, name) for name in _names(module, tensors))
        is_transposed = module in tensors and is_transposed_stack(module, tensors)
        num_rows = weight.num_elements // weight.shape[-2 if is_transposed else -1]
        grid = scale_grid(scale.shape[len(weight.shape) - 2 :])
        num_groups = grid[0 if is_transposed else 1]
        group_bytes = num_groups * scale.num_bytes // scale.num_elements if num_groups > 1 else 0
        return weight.num_bytes + num_rows * (4 + group_bytes)

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Matrix:
        import torch

        from exserve.kernels.scaled import ScaledMatrix

        weight, grids = map(read, _names(module, tensors))
        values, is_e8m0 = weight.view(torch.uint8), grids.itemsize == 1
        grids = grids.view(torch.uint8) if is_e8m0 else grids
        if values.ndim == 2:
            values, grids = values[None], grids[None]
        grid = scale_grid(grids.shape[1:])
        grids = grids.reshape(grids.numel() // math.prod(grid), *grid).expand(len(values), -1, -1)
        if module in tensors and is_transposed_stack(module, tensors):
            values, grids = values.mT, grids.mT
        sizes = values.shape[1], values.shape[2]
        scales, g_idx = zip(*(by_row(each, sizes, self.block_sizes) for each in grids), strict=True)
        return ScaledMatrix(
            "e4m3",
            values.flatten(0, 1),
            torch.cat(scales),
            g_idx[0],
            scale_type="e8m0" if is_e8m0 else "float",
        )


def _names(module: str, tensors: Tensors) -> tuple[str, str]:
    """Of the weight and its scales."""
    weight, _ = stored_weight(module, tensors)
    scales = [weight + suffix for suffix in _SCALE_SUFFIXES]
    return weight, next(filter(tensors.__contains__, scales), scales[0])
