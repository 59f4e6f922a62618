"""EXL3, ExLlamaV3's format: trellis codes at 1 to 8 bits, between two Hadamard transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exserve.engine.quantization.base import (
    FLOATS,
    ExpectedTensor,
    Tensors,
    WeightFormat,
    require,
)
from exserve.engine.quantization.config import declared_method
from exserve.engine.quantization.dense import DenseFormat
from exserve.errors import ModelLoadError
from exserve.kernels.exl3.layout import (
    BLOCK,
    EMBEDDING_GROUP,
    HALF_RATES,
    MULTIPLIERS,
    RING,
    WHOLE_RATES,
    padded,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from exserve.config import ModelConfig
    from exserve.kernels.backend import Backend
    from exserve.kernels.exl3.reference import Exl3Embedding, Exl3Matrix
    from exserve.kernels.linear import Linear

_MARKERS = ("mcg", "mul1")
"""A tensor of one of these names gives a matrix's codebook, and holds its multiplier."""
_HIDDEN_FACTORS = ("laguna", "mistral4", "mimo_v2")
"""How the model types begin whose weights the converter rescales, without recording it."""


@dataclass(frozen=True)
class Exl3Format(WeightFormat["Exl3Matrix"]):
    name = "EXL3"

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        if not _has_trellis(tensors):
            return None
        _refuse_hidden_factors(config)
        return cls()

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        if declared_method(config) != "exl3":
            return False
        _refuse_hidden_factors(config)
        return True

    def holds(self, module: str, tensors: Tensors) -> bool:
        return f"{module}.trellis" in tensors or f"{module}.suh" in tensors

    def holds_embedding(self, module: str, tensors: Tensors) -> bool:
        return f"{module}.signs" in tensors

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        trellis = require(tensors, f"{module}.trellis")
        num_words = trellis.shape[-1] if trellis.shape else 0
        if self.holds_embedding(module, tensors):
            num_groups = -(-num_inputs // EMBEDDING_GROUP)
            _check_rate(module, (num_words / num_groups - 1) / 16, WHOLE_RATES)
            yield ExpectedTensor(f"{module}.trellis", ("I16",), (num_outputs, num_words))
            yield ExpectedTensor(f"{module}.signs", FLOATS, (num_groups, EMBEDDING_GROUP))
            return
        codebook = _codebook(module, tensors)
        _check_rate(module, num_words / 16, WHOLE_RATES + HALF_RATES * (codebook == "mul1"))
        sizes = {"su": padded(num_inputs), "sv": padded(num_outputs)}
        shape = sizes["su"] // RING, sizes["sv"] // RING, num_words
        yield ExpectedTensor(f"{module}.trellis", ("I16",), shape)
        for part, size in sizes.items():
            has_signs = f"{module}.{part}" in tensors
            if has_signs:
                yield ExpectedTensor(f"{module}.{part}", ("I16",), (size // 16,))
            if f"{module}.{part}h" in tensors or not has_signs:
                yield ExpectedTensor(f"{module}.{part}h", FLOATS, (size,))
        if marker := tensors.get(f"{module}.{codebook}"):
            yield ExpectedTensor(f"{module}.{codebook}", ("I32", "U32"), (1,) * len(marker.shape))

    def padded_outputs(self, num_outputs: int) -> int:
        return padded(num_outputs)

    def check_data(self, module: str, tensors: Tensors) -> None:
        codebook = _codebook(module, tensors)
        marker = tensors.get(f"{module}.{codebook}")
        if marker and int.from_bytes(marker.read(), "little") != MULTIPLIERS[codebook]:
            raise ModelLoadError(
                f"{module} has an experimental multiplier in its {codebook} codebook; use a model "
                "from a released version of ExLlamaV3's converter"
            )

    def check_settings(self, config: ModelConfig, dtype_name: str) -> None:
        if config.matmul == "exllamav2":
            raise ModelLoadError("matmul is exllamav2, which serves only EXL2; for EXL3, use auto")

    def shard_multiple(self, module: str, tensors: Tensors) -> int:
        return BLOCK

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        trellis = tensors[f"{module}.trellis"]
        if self.holds_embedding(module, tensors):
            return trellis.num_bytes
        return trellis.num_bytes + 2 * RING * sum(trellis.shape[:2])

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Exl3Matrix:
        from exserve.kernels.exl3.reference import Exl3Matrix, unpack_signs

        suh, svh = (
            read(f"{name}h") if f"{name}h" in tensors else unpack_signs(read(name))
            for name in (f"{module}.su", f"{module}.sv")
        )
        codebook = _codebook(module, tensors)
        return Exl3Matrix(read(f"{module}.trellis"), suh, svh, codebook, (len(suh), len(svh)))

    def read_embedding(
        self, module: str, size: int, read: Callable[[str], Tensor], dtype: torch.dtype
    ) -> Exl3Embedding:
        from exserve.kernels.exl3.reference import Exl3Embedding

        return Exl3Embedding(read(f"{module}.trellis"), read(f"{module}.signs"), size, dtype)

    def trim(self, matrix: Exl3Matrix, num_outputs: int, num_inputs: int) -> Exl3Matrix:
        return replace(matrix, shape=(num_inputs, num_outputs))

    def num_outputs(self, matrix: Exl3Matrix) -> int:
        return matrix.shape[1]

    def dequantize(self, matrix: Exl3Matrix) -> Tensor:
        return matrix.decode().T

    def shard(self, matrix: Exl3Matrix, outputs: Tensor) -> Exl3Matrix:
        return matrix.select_outputs(outputs)

    def shard_inputs(self, matrix: Exl3Matrix, inputs: slice) -> Exl3Matrix:
        return matrix.select_inputs(inputs)

    def kernel_linear(
        self,
        matrices: Sequence[Exl3Matrix],
        bias: Tensor | None,
        backend: Backend,
        dtype: torch.dtype,
    ) -> Linear:
        from exserve.kernels.exl3.linear import Exl3Linear

        return Exl3Linear(matrices, bias)

    def expert_matrix(self, matrix: Exl3Matrix) -> Exl3Matrix:
        return matrix


@dataclass(frozen=True)
class PaddedFormat(DenseFormat):
    """Plain weights among EXL3's. The converter pads those that it could have quantized."""

    name = "padded plain"

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        return cls() if _has_trellis(tensors) else None

    def holds(self, module: str, tensors: Tensors) -> bool:
        shape = weight.shape if (weight := tensors.get(f"{module}.weight")) else ()
        return len(shape) == 2 and shape == tuple(map(padded, shape))

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        return super().expected_tensors(module, padded(num_outputs), padded(num_inputs), tensors)

    def padded_outputs(self, num_outputs: int) -> int:
        return padded(num_outputs)

    def trim(self, matrix: Tensor, num_outputs: int, num_inputs: int) -> Tensor:
        return matrix[:num_outputs, :num_inputs]

    def shard(self, matrix: Tensor, outputs: Tensor) -> Tensor:
        """A head's last shard reaches into the padding, which `trim` has dropped."""
        is_padding = outputs >= len(matrix)
        return matrix[outputs.masked_fill(is_padding, 0)].masked_fill_(is_padding[:, None], 0)


def _has_trellis(tensors: Tensors) -> bool:
    return any(name.endswith(".trellis") for name in tensors)


def _codebook(module: str, tensors: Tensors) -> str:
    return next((name for name in _MARKERS if f"{module}.{name}" in tensors), "3inst")


def _check_rate(module: str, bits: float, rates: Sequence[float]) -> None:
    if bits not in rates:
        raise ModelLoadError(
            f"{module}.trellis has {bits:g} bits a weight, but EXL3 has only "
            f"{', '.join(f'{rate:g}' for rate in sorted(rates))} with its codebook"
        )


def _refuse_hidden_factors(config: Mapping[str, Any]) -> None:
    for settings in config, config.get("text_config"):
        model_type = settings.get("model_type") if isinstance(settings, Mapping) else None
        if str(model_type).startswith(_HIDDEN_FACTORS):
            raise ModelLoadError(
                f"its weights are EXL3 of model_type {model_type!r}, which the converter rescales "
                "by factors that no file records; use this model in another format"
            )
