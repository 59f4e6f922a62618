"""compressed-tensors' integers, of 4 or 8 bits, and what its config may declare.

Its FP8, NVFP4 and MXFP4 weights are those formats', under other names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from exserve.engine.checkpoint.config import FileSchema, parse
from exserve.engine.checkpoint.files import other_format
from exserve.engine.quantization.base import FLOATS, ExpectedTensor, Tensors, require
from exserve.engine.quantization.config import (
    declared_block_sizes,
    declared_method,
    declared_settings,
    declared_weights,
    declares_fp8_activations,
)
from exserve.engine.quantization.scaled import (
    Matrix,
    ScaledFormat,
    by_row,
    expect_scales,
    scale_grid,
)
from exserve.errors import ModelLoadError

if TYPE_CHECKING:
    from torch import Tensor

_LAYOUTS = {
    "dense",
    "mixed-precision",
    "mxfp8-quantized",
    *(f"{each}-quantized" for each in ("int", "float", "naive", "pack")),
    *(f"{each}-pack-quantized" for each in ("nvfp4", "mxfp4")),
}
_INTEGERS = {"I32": "<i4", "I64": "<i8"}


class _Weights(FileSchema):
    num_bits: int = 8


class _Layout(FileSchema):
    format: str | None = None


class _Scheme(_Layout):
    weights: _Weights | None = None


class _Target(FileSchema):
    location: str = ""


class _Transform(FileSchema):
    apply: tuple[_Target, ...] = ()


class _Transforms(FileSchema):
    config_groups: dict[str, _Transform] | None = None


class _Settings(_Layout):
    config_groups: dict[str, _Scheme | list[str]] | None = None
    sparsity_config: _Layout | None = None
    transform_config: _Transforms | None = None


@dataclass(frozen=True)
class CompressedTensorsFormat(ScaledFormat):
    name = "compressed-tensors"

    block_sizes: tuple[int, ...]
    has_int4: bool
    has_fp8_activations: bool

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        schemes = declared_weights(config)
        has_int4 = any(
            each.get("num_bits") == 4 and each.get("type") != "float" for each in schemes
        )
        found = cls(declared_block_sizes(config), has_int4, declares_fp8_activations(config))
        return found.if_it_holds_any(".weight_scale", tensors)

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        if declared_method(config) not in ("compressed-tensors", "compressed_tensors", "sparseml"):
            return False
        settings = parse(_Settings, declared_settings(config), "quantization_config")
        schemes = [e for e in (settings.config_groups or {}).values() if isinstance(e, _Scheme)]
        for each in settings, settings.sparsity_config, *schemes:
            if each and each.format and each.format not in _LAYOUTS:
                raise other_format(f"compressed-tensors in the layout {each.format[:40]!r}")
        if others := {each.weights.num_bits for each in schemes if each.weights} - {4, 8, 16}:
            raise other_format(f"{min(others)}-bit compressed-tensors")
        transforms = (settings.transform_config or _Transforms()).config_groups or {}
        # A rotation of the weights alone was folded into them.
        targets = (target for each in transforms.values() for target in each.apply)
        if any(not target.location.startswith("weight_") for target in targets):
            raise other_format("compressed-tensors with transforms of the activations")
        return True

    def holds(self, module: str, tensors: Tensors) -> bool:
        if packed := tensors.get(f"{module}.weight_packed"):
            return packed.dtype == "I32"
        weight = tensors.get(f"{module}.weight")
        return bool(weight and weight.dtype == "I8" and f"{module}.weight_scale" in tensors)

    @property
    def prefers_float16(self) -> bool:
        return self.has_int4

    @property
    def prefers_fp8_activations(self) -> bool:
        return self.has_fp8_activations

    def placeholders(self, module: str, has_bias: bool, tensors: Tensors) -> list[str]:
        """A `g_idx` that was never filled in is all -1."""
        stored = tensors.get(name := f"{module}.weight_g_idx")
        unset = [name] if stored and not stored.read().strip(b"\xff") else []
        return super().placeholders(module, has_bias, tensors) + unset

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        sizes, bits = (num_outputs, num_inputs), 8
        if packed := tensors.get(f"{module}.weight_packed"):
            bits = 8 if packed.shape[1:] == (-(-num_inputs // 4),) else 4
            num_words = -(-num_inputs * bits // 32)
            yield ExpectedTensor(f"{module}.weight_packed", ("I32",), (num_outputs, num_words))
            yield ExpectedTensor(f"{module}.weight_shape", tuple(_INTEGERS), (2,))
            if (stored := _stored_shape(module, tensors)) != list(sizes):
                raise ModelLoadError(
                    f"{module}.weight_shape is {stored}, but config.json implies {list(sizes)}"
                )
        else:
            yield ExpectedTensor(f"{module}.weight", ("I8",), sizes)
        scales = expect_scales(f"{module}.weight_scale", FLOATS, sizes, self.block_sizes, tensors)
        yield scales
        if zeros := tensors.get(name := f"{module}.weight_zero_point"):
            num_rows, num_groups = scale_grid(scales.shape)
            if zeros.dtype == "I32":
                yield ExpectedTensor(name, ("I32",), (-(-num_rows * bits // 32), num_groups))
            else:
                yield ExpectedTensor(name, ("I8",), scales.shape)
        if f"{module}.weight_g_idx" in tensors:
            yield ExpectedTensor(f"{module}.weight_g_idx", ("I32",), (num_inputs,))

    def check_data(self, module: str, tensors: Tensors) -> None:
        _, num_groups = scale_grid(tensors[f"{module}.weight_scale"].shape)
        if g_idx := tensors.get(f"{module}.weight_g_idx"):
            groups = np.frombuffer(g_idx.read(), "<i4")
            if (groups != -1).any() and not 0 <= groups.min() <= groups.max() < num_groups:
                raise ModelLoadError(
                    f"{module}.weight_g_idx names a group without scales; download it again"
                )

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        """A group has a scale and a zero point of 3 bytes, and a row at most one more scale."""
        weight = tensors.get(f"{module}.weight_packed") or tensors[f"{module}.weight"]
        _, num_groups = scale_grid(require(tensors, f"{module}.weight_scale").shape)
        return weight.num_bytes + weight.shape[0] * (3 * num_groups + 4)

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Matrix:
        import torch

        from exserve.kernels.scaled import ScaledMatrix, integer_matrix, split_nibbles

        if f"{module}.weight_packed" in tensors:
            words = read(f"{module}.weight_packed")
            num_outputs, num_inputs = _stored_shape(module, tensors)
            bits = 8 if words.shape[1] == -(-num_inputs // 4) else 4
            values = words.view(torch.uint8)[:, : num_inputs * bits // 8]
            values = values if bits == 4 else values ^ 0x80  # Both are stored unsigned.
        else:
            values, bits = read(f"{module}.weight").view(torch.uint8), 8
            num_outputs, num_inputs = values.shape
        sizes, zero_points = (num_outputs, num_inputs), None
        grid = read(f"{module}.weight_scale")
        scales, g_idx = by_row(grid, sizes, self.block_sizes)
        if f"{module}.weight_zero_point" in tensors:
            zeros = read(f"{module}.weight_zero_point")
            if zeros.dtype == torch.int32:  # Their words run along the outputs.
                codes = zeros.T.flatten().view(torch.uint8).view(zeros.shape[1], -1)
                codes = split_nibbles(codes) if bits == 4 else codes
                zeros = (codes - 2 ** (bits - 1)).view(torch.int8).T[: len(grid)]
            zero_points, _ = by_row(zeros, sizes, self.block_sizes)
        if f"{module}.weight_g_idx" in tensors:
            stored = read(f"{module}.weight_g_idx").long()
            g_idx = g_idx if stored[0] < 0 else stored
        return integer_matrix(
            ScaledMatrix("int4" if bits == 4 else "int8", values, scales, g_idx, zero_points)
        )


def _stored_shape(module: str, tensors: Tensors) -> list[int]:
    """Words alone do not tell 4 bits from 8. It is empty if the tensor is not two integers."""
    stored = require(tensors, f"{module}.weight_shape")
    dtype = np.dtype(_INTEGERS.get(stored.dtype, "<i8"))
    if stored.num_bytes != 2 * dtype.itemsize:
        return []
    return [int(each) for each in np.frombuffer(stored.read(), dtype)]
