"""GPTQ at 4 or 8 bits. What its tensors mean depends on the tool that wrote them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from exserve.engine.checkpoint.config import FileSchema, parse, read_json
from exserve.engine.quantization.awq import AwqFormat
from exserve.engine.quantization.base import (
    FLOATS,
    ExpectedTensor,
    Tensors,
    length_of,
)
from exserve.engine.quantization.config import declared_method, declared_settings
from exserve.engine.quantization.scaled import Matrix, ScaledFormat
from exserve.errors import ModelLoadError
from exserve.kernels.gemm.layout import packed_gptq_bytes

if TYPE_CHECKING:
    from torch import Tensor

SETTINGS_NAME = "quantize_config.json"

_PARTS = ("qweight", "qzeros", "scales")
_AUTO_ROUND = ("auto-round", "auto_round", "intel/auto-round")
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


class _Settings(FileSchema):
    bits: int = 4
    group_size: int | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = None
    rotation: str | None = None

    quant_method: str = "gptq"
    packing_format: str | None = None
    backend: str | None = None
    """What AutoRound called `packing_format` at first."""

    @property
    def layout(self) -> str:
        if self.is_marlin_format:
            return "marlin"
        if self.quant_method.lower() not in _AUTO_ROUND:
            return (self.checkpoint_format or self.format or "gptq").lower()
        packing = (self.packing_format or self.backend or "auto_round:auto_gptq").lower()
        parts = set(packing.split(":"))
        if parts & {"auto_gptq", "gptq"}:
            return "gptq"
        is_plain = parts <= {"auto_round", "gptqmodel", "exllamav2", "tritonv2"}
        return "gptq_v2" if is_plain else packing


@dataclass(frozen=True)
class GptqFormat(ScaledFormat):
    name = "GPTQ"
    heeds_config = False

    zero_offset: int
    """What was subtracted from each zero point before it was stored."""
    group_size: int | None
    """How many neighbouring inputs form a group, if the settings say that neighbours do."""

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Self | None:
        """`config.json` outranks the quantizer's own file."""
        names = (name for name in tensors if name.endswith((".qweight", ".qzeros")))
        if all(AwqFormat().holds(name.rpartition(".")[0], tensors) for name in names):
            return None
        content = read_json(folder / SETTINGS_NAME) if (folder / SETTINGS_NAME).exists() else {}
        return cls._from_settings(content | declared_settings(config), _stored_widths(tensors))

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> bool:
        if declared_method(config) not in ("gptq", *_AUTO_ROUND):
            return False
        content = declared_settings(config)
        settings = parse(_Settings, content, "quantization_config")
        if "awq" not in settings.layout or settings.bits != 4:  # AutoRound writes both.
            cls._from_settings(content, set())
        return True

    @classmethod
    def _from_settings(cls, content: Mapping[str, Any], stored_widths: set[int]) -> Self:
        settings = parse(_Settings, content, f"quantization_config or {SETTINGS_NAME}")
        layout = settings.layout
        if settings.rotation:
            raise ModelLoadError(
                f"its weights were quantized under the rotation {settings.rotation!r}, which needs "
                "a transform that exserve lacks; use a GPTQ model without one"
            )
        if layout not in _ZERO_OFFSETS:
            raise ModelLoadError(
                f"its weights are repacked for {layout!r}, which exserve does not load; "
                "use the GPTQ model that they were made from"
            )
        if others := {settings.bits, *stored_widths} - {4, 8}:
            raise ModelLoadError(
                f"its weights are {max(others)}-bit GPTQ, and exserve loads only 4 and 8 bits; "
                "use such a version, or EXL2 for other widths"
            )
        is_scattered = settings.desc_act and not settings.static_groups
        is_known = not is_scattered and (settings.group_size or 0) > 0
        return cls(_ZERO_OFFSETS[layout], settings.group_size if is_known else None)

    def holds(self, module: str, tensors: Tensors) -> bool:
        return f"{module}.qweight" in tensors or f"{module}.qzeros" in tensors

    @property
    def prefers_float16(self) -> bool:
        return True

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        num_groups = length_of(tensors, f"{module}.scales")
        per_word = values_per_word(module, tensors)
        num_outputs += -num_outputs % per_word
        yield ExpectedTensor(f"{module}.qweight", ("I32",), (num_inputs // per_word, num_outputs))
        yield ExpectedTensor(f"{module}.qzeros", ("I32",), (num_groups, num_outputs // per_word))
        yield ExpectedTensor(f"{module}.scales", FLOATS, (num_groups, num_outputs))
        if f"{module}.g_idx" in tensors:
            yield ExpectedTensor(f"{module}.g_idx", ("I32",), (num_inputs,))

    def padded_outputs(self, num_outputs: int) -> int:
        return num_outputs + -num_outputs % 8

    def placeholders(self, module: str, has_bias: bool, tensors: Tensors) -> list[str]:
        """AutoGPTQ writes zeros for a bias that a matrix lacks, and older tools for its `g_idx`."""
        names = [f"{module}.g_idx"] if has_bias else [f"{module}.g_idx", f"{module}.bias"]
        return [name for name in names if name in tensors and not any(tensors[name].read())]

    def check_data(self, module: str, tensors: Tensors) -> None:
        num_inputs = values_per_word(module, tensors) * tensors[f"{module}.qweight"].shape[0]
        num_groups = tensors[f"{module}.scales"].shape[0]
        if g_idx := tensors.get(f"{module}.g_idx"):
            if np.frombuffer(g_idx.read(), "<u4").max() >= num_groups:
                raise ModelLoadError(
                    f"{module}.g_idx names a group without scales; download it again"
                )
        elif num_groups not in (1, -(-num_inputs // (self.group_size or num_inputs))):
            raise ModelLoadError(
                f"{module} has no g_idx, so {SETTINGS_NAME} must give its group_size, with "
                "desc_act false; restore that file, or use another copy of the model"
            )

    def num_scattered_groups(self, module: str, tensors: Tensors) -> int:
        return 0 if self.group_size else length_of(tensors, f"{module}.scales")

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        weight, num_groups = tensors[f"{module}.qweight"], length_of(tensors, f"{module}.scales")
        num_words, num_outputs = weight.shape
        if values_per_word(module, tensors) == 4:
            return weight.num_bytes + num_outputs * (3 * num_groups + 4)
        return packed_gptq_bytes(8 * num_words, num_outputs, num_groups)

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Matrix:
        import torch

        from exserve.kernels.gptq import GptqMatrix
        from exserve.kernels.scaled import ScaledMatrix

        qweight, qzeros, scales = (read(f"{module}.{part}") for part in _PARTS)
        per_word = values_per_word(module, tensors)
        if f"{module}.g_idx" in tensors:
            g_idx = read(f"{module}.g_idx")
        else:
            inputs = torch.arange(per_word * len(qweight), device=qweight.device)
            g_idx = inputs // ((self.group_size if len(scales) > 1 else None) or len(inputs))
        if per_word == 8:
            return GptqMatrix.from_stored(qweight, qzeros, scales, g_idx, self.zero_offset)
        # Both are stored unsigned. As at 4 bits, the offset was taken from whole words.
        values = qweight.T.flatten().view(torch.uint8).view(qweight.shape[1], -1) ^ 0x80
        zeros = (qzeros + self.zero_offset * 0x01010101).view(torch.uint8) ^ 0x80
        return ScaledMatrix("int8", values, scales.T, g_idx.long(), zeros.view(torch.int8).T)


def values_per_word(module: str, tensors: Tensors) -> int:
    """8 at 4 bits and 4 at 8, which may differ from one matrix to the next."""
    zeros, scales = (tensors.get(f"{module}.{part}") for part in ("qzeros", "scales"))
    return 4 if zeros and scales and zeros.num_bytes == scales.num_elements else 8


def _stored_widths(tensors: Tensors) -> set[int]:
    """Settings may be absent or have exceptions, but there is a zero point for each scale."""
    widths = set()
    for name, zeros in tensors.items():
        scales = tensors.get(name.removesuffix("qzeros") + "scales")
        if name.endswith(".qzeros") and scales and scales.shape[:1] == zeros.shape[:1]:
            widths.add(round(8 * zeros.num_bytes / max(scales.num_elements, 1)))
    return widths
