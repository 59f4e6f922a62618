"""EXL2, ExLlamaV2's format: groups of rows at 2 to 8 bits, in activation order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exserve.engine.quantization.base import ExpectedTensor, Tensors, WeightFormat, length_of
from exserve.engine.quantization.config import declared_method
from exserve.errors import ModelLoadError
from exserve.kernels.gemm.layout import packed_exl2_bytes

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from exserve.config import ModelConfig
    from exserve.kernels.backend import Backend
    from exserve.kernels.exl2 import Exl2Matrix
    from exserve.kernels.linear import Linear


@dataclass(frozen=True)
class Exl2Format(WeightFormat["Exl2Matrix"]):
    name = "EXL2"

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        return cls() if any(name.endswith((".q_weight", ".q_groups")) for name in tensors) else None

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        return declared_method(config) == "exl2"

    def holds(self, module: str, tensors: Tensors) -> bool:
        return f"{module}.q_weight" in tensors or f"{module}.q_groups" in tensors

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        num_outputs = self.padded_outputs(num_outputs)
        num_words = length_of(tensors, f"{module}.q_weight")
        num_groups = length_of(tensors, f"{module}.q_scale_max")
        yield ExpectedTensor(f"{module}.q_invperm", ("I32",), (num_inputs,))
        yield ExpectedTensor(f"{module}.q_weight", ("I32",), (num_words, num_outputs))
        yield ExpectedTensor(f"{module}.q_scale", ("I32",), (num_groups, num_outputs // 8))
        yield ExpectedTensor(f"{module}.q_scale_max", ("F16",), (num_groups,))
        yield ExpectedTensor(f"{module}.q_groups", ("I16",), (2 * num_groups,))

    def padded_outputs(self, num_outputs: int) -> int:
        return num_outputs + -num_outputs % 32

    def check_settings(self, config: ModelConfig, dtype_name: str) -> None:
        if dtype_name != "float16":
            raise ModelLoadError("The EXL2 kernels compute in float16; set dtype to auto")

    def shard_multiple(self, module: str, tensors: Tensors) -> int:
        return 32

    def num_scattered_groups(self, module: str, tensors: Tensors) -> int:
        return length_of(tensors, f"{module}.q_scale_max")

    def device_bytes(self, module: str, tensors: Tensors, is_compact: bool = False) -> int:
        (num_words, num_outputs), (num_groups,), (num_inputs,) = (
            tensors[f"{module}.{part}"].shape for part in ("q_weight", "q_scale_max", "q_invperm")
        )
        return packed_exl2_bytes(num_inputs, num_outputs, num_groups, num_words, is_compact)

    def compact_bytes(self, module: str, tensors: Tensors) -> int:
        return self.device_bytes(module, tensors, is_compact=True)

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Exl2Matrix:
        from exserve.kernels.exl2 import Exl2Matrix

        return Exl2Matrix(*(read(f"{module}.{field.name}") for field in fields(Exl2Matrix)))

    def num_outputs(self, matrix: Exl2Matrix) -> int:
        return matrix.shape[1]

    def dequantize(self, matrix: Exl2Matrix) -> Tensor:
        return matrix.decode().T

    def shard(self, matrix: Exl2Matrix, outputs: Tensor) -> Exl2Matrix:
        return matrix.select_outputs(outputs)

    def shard_inputs(self, matrix: Exl2Matrix, inputs: slice) -> Exl2Matrix:
        return matrix.select_inputs(inputs)

    def sort_inputs(self, matrix: Exl2Matrix) -> tuple[Exl2Matrix, Tensor]:
        stored_rows, order = matrix.q_invperm.sort()
        return replace(matrix, q_invperm=stored_rows), order

    def expert_matrix(self, matrix: Exl2Matrix) -> Exl2Matrix:
        return matrix

    def kernel_linear(
        self,
        matrices: Sequence[Exl2Matrix],
        bias: Tensor | None,
        backend: Backend,
        dtype: torch.dtype,
    ) -> Linear:
        if backend.matmul_name == "exllamav2":
            from exserve.kernels.exllama import ExllamaLinear

            return ExllamaLinear(matrices, bias)
        from exserve.kernels.gemm.linear import exl2_linear

        return exl2_linear(matrices, bias, backend.is_compact)
