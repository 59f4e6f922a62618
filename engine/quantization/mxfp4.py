"""MXFP4: weights in E2M1, with a power of two for every 32 of them.

gpt-oss stacks its experts in it. compressed-tensors has the same bytes under other names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exserve.engine.quantization.base import ExpectedTensor, Tensors, length_of, require
from exserve.engine.quantization.config import declared_method
from exserve.engine.quantization.scaled import Matrix, ScaledFormat

if TYPE_CHECKING:
    from torch import Tensor

_GROUP_SIZE = 32


@dataclass(frozen=True)
class Mxfp4Format(ScaledFormat):
    name = "MXFP4"

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        if any(name.endswith("_proj_blocks") for name in tensors):
            return cls()
        return cls().if_it_holds_any(".weight_packed", tensors)

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        return declared_method(config) == "mxfp4"

    def holds(self, module: str, tensors: Tensors) -> bool:
        weight, scale = map(tensors.get, _names(module, tensors))
        is_packed = bool(weight and scale and weight.dtype == scale.dtype == "U8")
        return is_packed or f"{module}_blocks" in tensors

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        (weight, scale), num_groups = _names(module, tensors), -(-num_inputs // _GROUP_SIZE)
        if weight.endswith("_blocks"):
            count = max(length_of(tensors, weight), 1)
            shape = count, num_outputs // count, num_groups
            yield ExpectedTensor(weight, ("U8",), (*shape, _GROUP_SIZE // 2))
            yield ExpectedTensor(scale, ("U8",), shape)
        else:
            yield ExpectedTensor(weight, ("U8",), (num_outputs, -(-num_inputs // 2)))
            yield ExpectedTensor(scale, ("U8",), (num_outputs, num_groups))

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        weight, scale = (require(tensors, name) for name in _names(module, tensors))
        return weight.num_bytes + scale.num_bytes + 4 * scale.num_elements // scale.shape[-1]

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Matrix:
        from exserve.kernels.scaled import ScaledMatrix, even_groups

        values, scales = map(read, _names(module, tensors))
        scales = scales.flatten(0, -2)
        values = values.view(len(scales), -1)
        g_idx = even_groups(2 * values.shape[1], _GROUP_SIZE, values.device)
        return ScaledMatrix("e2m1", values, scales, g_idx, scale_type="e8m0")


def _names(module: str, tensors: Tensors) -> tuple[str, str]:
    """Of the weight and its scales."""
    if f"{module}_blocks" in tensors:
        return f"{module}_blocks", f"{module}_scales"
    return f"{module}.weight_packed", f"{module}.weight_scale"
