"""AWQ, in AutoAWQ's GEMM layout: GPTQ's tensors, but with words that run along the outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from exserve.engine.checkpoint.config import FileSchema, parse
from exserve.engine.checkpoint.files import other_format
from exserve.engine.quantization.base import FLOATS, ExpectedTensor, Tensors, length_of
from exserve.engine.quantization.config import declared_method, declared_settings
from exserve.engine.quantization.scaled import Matrix, ScaledFormat
from exserve.kernels.gemm.layout import packed_gptq_bytes

if TYPE_CHECKING:
    from torch import Tensor

_GEMM_LAYOUTS = ("gemm", "exllama", "exllama_v1", "exllama_v2", "ipex")
"""The others name kernels that repack the first as they load it."""


class _Settings(FileSchema):
    bits: int = 4
    version: str | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    backend: str | None = None


@dataclass(frozen=True)
class AwqFormat(ScaledFormat):
    name = "AWQ"

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        found = cls().if_it_holds_any(".qweight", tensors)
        if found and any(name.endswith(("act.scales", "act_fn.scales")) for name in tensors):
            raise other_format("AWQ with scaled activation functions")
        return found

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        if declared_method(config) != "awq":
            return False
        settings = parse(_Settings, declared_settings(config), "quantization_config")
        layout = (
            settings.version or settings.format or settings.checkpoint_format or "gemm"
        ).lower()
        if settings.backend == "llm-awq":
            layout = settings.backend
        if layout not in _GEMM_LAYOUTS:
            raise other_format(f"AWQ in the layout {layout[:40]!r}")
        if settings.bits != 4:
            raise other_format(f"{settings.bits}-bit AWQ")
        return True

    def holds(self, module: str, tensors: Tensors) -> bool:
        weight, scales = (tensors.get(f"{module}.{part}") for part in ("qweight", "scales"))
        return bool(weight and scales and weight.shape[1:] != scales.shape[1:])

    @property
    def prefers_float16(self) -> bool:
        return True

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        num_groups = length_of(tensors, f"{module}.scales")
        if not num_groups or num_inputs % num_groups:
            num_groups = -(-num_inputs // 128)
        yield ExpectedTensor(f"{module}.qweight", ("I32",), (num_inputs, num_outputs // 8))
        yield ExpectedTensor(f"{module}.qzeros", ("I32",), (num_groups, num_outputs // 8))
        yield ExpectedTensor(f"{module}.scales", FLOATS, (num_groups, num_outputs))

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        num_groups, num_outputs = tensors[f"{module}.scales"].shape
        return packed_gptq_bytes(length_of(tensors, f"{module}.qweight"), num_outputs, num_groups)

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Matrix:
        import torch

        from exserve.kernels.gptq import GptqMatrix
        from exserve.kernels.scaled import even_groups, split_nibbles

        def in_order(nibbles: Tensor) -> Tensor:
            """A word holds its even outputs, and then its odd ones."""
            return torch.unflatten(nibbles, -1, (-1, 2, 4)).mT.flatten(-3)

        stored, zeros, scales = (read(f"{module}.{p}") for p in ("qweight", "qzeros", "scales"))
        num_inputs, num_outputs = len(stored), scales.shape[1]
        # Eight inputs by eight outputs are transposed a byte at a time, with no wider temporary.
        qweight = stored.new_empty(num_inputs // 8, num_outputs, 4, dtype=torch.uint8)
        rows = stored.view(torch.uint8).view(num_inputs // 8, 4, 2, -1)
        for place in range(4):
            even, odd = rows[:, place].unbind(1)
            pairs = torch.stack([even & 0xF | odd << 4, even >> 4 | odd & 0xF0], dim=-1)
            qweight[..., place] = in_order(pairs.flatten(1))
        zero_points = in_order(split_nibbles(zeros.view(torch.uint8))).int()
        group_size = 128 if num_inputs % len(scales) else num_inputs // len(scales)
        g_idx = even_groups(num_inputs, group_size, stored.device)
        return GptqMatrix(qweight.view(torch.int32)[..., 0], zero_points, scales, g_idx)
