"""What the formats share whose weights are values of 4 or 8 bits with scales.

Each reads its own tensors into a `ScaledMatrix`, or into a `GptqMatrix` for integers of 4 bits.
The tensors tell which modules a file left plain, and which scheme each of the others has.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias

from exserve.engine.checkpoint.files import StoredTensor
from exserve.engine.quantization.base import ExpectedTensor, Tensors, WeightFormat, require
from exserve.errors import ModelLoadError
from exserve.kernels.gemm.layout import TILE

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from exserve.config import ModelConfig
    from exserve.kernels.backend import Backend
    from exserve.kernels.gptq import GptqMatrix
    from exserve.kernels.linear import Linear
    from exserve.kernels.scaled import ScaledMatrix

Matrix: TypeAlias = "ScaledMatrix | GptqMatrix"


class ScaledFormat(WeightFormat[Matrix]):
    heeds_config = True

    @property
    def prefers_float16(self) -> bool:
        return False

    def if_it_holds_any(self, suffix: str, tensors: Tensors) -> Self | None:
        """Among the modules that have a tensor whose name ends so."""
        modules = (name.removesuffix(suffix) for name in tensors if name.endswith(suffix))
        return self if any(self.holds(module, tensors) for module in modules) else None

    def placeholders(self, module: str, has_bias: bool, tensors: Tensors) -> list[str]:
        """Early versions of compressed-tensors gave symmetric weights zero points of 0."""
        stored = tensors.get(name := f"{module}.weight_zero_point")
        return [name] if stored and stored.dtype != "I32" and not any(stored.read()) else []

    def check_settings(self, config: ModelConfig, dtype_name: str) -> None:
        if config.matmul == "exllamav2":
            raise ModelLoadError(
                f"matmul is exllamav2, which serves only EXL2; for {self.name}, use auto"
            )

    def shard_multiple(self, module: str, tensors: Tensors) -> int:
        return 8

    def num_outputs(self, matrix: Matrix) -> int:
        return matrix.shape[1]

    def dequantize(self, matrix: Matrix) -> Tensor:
        return matrix.decode().T

    def shard(self, matrix: Matrix, outputs: Tensor) -> Matrix:
        return matrix.select_outputs(outputs)

    def shard_inputs(self, matrix: Matrix, inputs: slice) -> Matrix:
        return matrix.select_inputs(inputs)

    def sort_inputs(self, matrix: Matrix) -> tuple[Matrix, Tensor | None]:
        return matrix.sort_inputs()

    def expert_matrix(self, matrix: Matrix) -> Matrix:
        return matrix

    def is_fp8(self, matrix: Matrix) -> bool:
        from exserve.kernels.scaled import ScaledMatrix

        if not isinstance(matrix, ScaledMatrix) or matrix.element != "e4m3":
            return False
        return not (matrix.g_idx.bincount()[:-1] % TILE).any()

    def kernel_linear(
        self, matrices: Sequence[Matrix], bias: Tensor | None, backend: Backend, dtype: torch.dtype
    ) -> Linear:
        import torch

        from exserve.kernels.gemm.linear import gptq_linear
        from exserve.kernels.gemm.scaled import scaled_linear
        from exserve.kernels.gptq import GptqMatrix
        from exserve.kernels.scaled import ScaledMatrix

        packed = [each for each in matrices if isinstance(each, GptqMatrix)]
        if len(packed) == len(matrices) and dtype == torch.float16:
            return gptq_linear(packed, bias)
        return scaled_linear([ScaledMatrix.of(each) for each in matrices], bias)


def block_size(size: int, count: int, declared: Collection[int]) -> int | None:
    """How many of `size` rows or columns share each of `count` scales, if any number fits."""
    fitting = [each for each in declared if -(-size // each) == count]
    is_even = count > 0 and size % count == 0
    if is_even and (not fitting or size // count in fitting):
        return size // count
    return next(iter(fitting), None)


def scale_grid(shape: Sequence[int]) -> tuple[int, int]:
    """The scales along a matrix's outputs and inputs. ModelOpt puts an axis of 1 after each."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


def expect_scales(
    name: str,
    dtypes: tuple[str, ...],
    sizes: tuple[int, int],
    declared: Collection[int],
    tensors: Tensors,
) -> ExpectedTensor:
    """One for the tensor, or for each row, group or block. `sizes` are outputs and inputs."""
    shape = require(tensors, name).shape
    pairs = zip(sizes, scale_grid(shape), strict=True)
    fits = all(block_size(size, count, declared) for size, count in pairs)
    return ExpectedTensor(name, dtypes, shape if fits else (sizes[0], 1))


def by_row(
    grid: Tensor, sizes: tuple[int, int], declared: Collection[int]
) -> tuple[Tensor, Tensor]:
    """Scales or zero points as [outputs, groups], and the `g_idx` that goes with them."""
    from exserve.kernels.scaled import even_groups

    grid = grid.reshape(scale_grid(grid.shape))
    rows, g_idx = (
        even_groups(size, block_size(size, count, declared) or size, grid.device)
        for size, count in zip(sizes, grid.shape, strict=True)
    )
    return grid if len(grid) == len(rows) else grid[rows], g_idx


def stored_weight(module: str, tensors: Tensors) -> tuple[str, StoredTensor | None]:
    """Its name, and the tensor if there is one. Stacked experts are a tensor, and not a module."""
    name = module if module in tensors else f"{module}.weight"
    return name, tensors.get(name)


def is_transposed_stack(module: str, tensors: Tensors) -> bool:
    """Whether stacked experts are [experts, inputs, outputs]. One of the two may be square."""
    experts = module.rpartition(".")[0]
    first, down = (tensors.get(f"{experts}.{name}") for name in ("gate_up_proj", "down_proj"))
    return first is not None and down is not None and first.shape[1:2] == down.shape[2:]
