"""NVFP4: weights in E2M1, a scale in E4M3 for every 16 of them, and one more for the tensor.

ModelOpt multiplies by that last one, and compressed-tensors stores its reciprocal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exserve.engine.checkpoint.files import other_format
from exserve.engine.quantization.base import FLOATS, ExpectedTensor, Tensors, require
from exserve.engine.quantization.config import declared_method, declared_settings
from exserve.engine.quantization.scaled import Matrix, ScaledFormat

if TYPE_CHECKING:
    from torch import Tensor

_GROUP_SIZE = 16
_OTHER_ALGORITHMS = ("AWQ", "INT", "SQ", "SVD", "MXFP4")
"""Parts of the names of ModelOpt's schemes that store more than FP8 or NVFP4 weights."""


@dataclass(frozen=True)
class Nvfp4Format(ScaledFormat):
    name = "NVFP4"

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        return cls().if_it_holds_any(".weight_scale", tensors)

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        """ModelOpt's FP8 is declared in the same way."""
        if not declared_method(config).startswith("modelopt"):
            return False
        algorithm = str(declared_settings(config).get("quant_algo")).upper()
        if any(part in algorithm for part in _OTHER_ALGORITHMS):
            raise other_format(f"ModelOpt's {repr(algorithm)[1:-1][:40]}")
        return True

    def holds(self, module: str, tensors: Tensors) -> bool:
        weight, scale, _ = map(tensors.get, _names(module, tensors))
        return bool(weight and scale and (weight.dtype, scale.dtype) == ("U8", "F8_E4M3"))

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        weight, scale, global_scale = _names(module, tensors)
        yield ExpectedTensor(weight, ("U8",), (num_outputs, -(-num_inputs // 2)))
        yield ExpectedTensor(scale, ("F8_E4M3",), (num_outputs, -(-num_inputs // _GROUP_SIZE)))
        yield ExpectedTensor(global_scale, FLOATS, (1,) * len(require(tensors, global_scale).shape))

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        weight, scale = (tensors[name] for name in _names(module, tensors)[:2])
        return weight.num_bytes + scale.num_bytes + 4 * weight.shape[0]

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Matrix:
        import torch

        from exserve.kernels.scaled import ScaledMatrix, even_groups

        values, scales, global_scale = map(read, _names(module, tensors))
        factor = global_scale.float().flatten()
        if f"{module}.weight_packed" in tensors:
            factor = 1 / factor
        return ScaledMatrix(
            "e2m1",
            values,
            scales.view(torch.uint8),
            even_groups(2 * values.shape[1], _GROUP_SIZE, values.device),
            row_scales=factor.expand(len(values)),
            scale_type="e4m3",
        )


def _names(module: str, tensors: Tensors) -> list[str]:
    """Of the weight, its groups' scales and its own."""
    parts = "weight", "weight_scale", "weight_scale_2"
    if f"{module}.weight_packed" in tensors:
        parts = "weight_packed", "weight_scale", "weight_global_scale"
    return [f"{module}.{part}" for part in parts]
