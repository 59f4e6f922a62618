"""What a GPTQ checkpoint's tensors mean. It depends on the tool that wrote them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exserve.engine.checkpoint.headers import StoredTensor
from exserve.engine.checkpoint.names import FUSED
from exserve.engine.checkpoint.settings import Settings, parse, read_json
from exserve.errors import ModelLoadError

SETTINGS_NAME = "quantize_config.json"

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


@dataclass(frozen=True)
class GptqFormat:
    zero_offset: int
    """What was subtracted from each zero point before it was stored."""
    group_size: int | None
    """How many neighbouring inputs form a group, if the settings say that neighbours do."""


class _Settings(Settings):
    bits: int = 4
    group_size: int | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = None


def is_awq(tensors: Mapping[str, StoredTensor]) -> bool:
    """AWQ has GPTQ's tensor names, but packs its weights along the outputs."""
    return any(
        name.endswith(".qweight")
        and (scales := tensors.get(name.removesuffix("qweight") + "scales")) is not None
        and tensor.shape[1:] != scales.shape[1:]
        for name, tensor in tensors.items()
    )


def read_gptq_format(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> GptqFormat | None:
    """`None` unless the tensors are GPTQ's. `config.json` outranks the quantizer's own file."""
    if not any(name.endswith(".qweight") for name in tensors):
        return None
    content = read_json(folder / SETTINGS_NAME) if (folder / SETTINGS_NAME).exists() else {}
    if isinstance(declared := config.get("quantization_config"), dict):
        content |= declared
    settings = parse(_Settings, content, f"quantization_config or {SETTINGS_NAME}")

    layout = (settings.checkpoint_format or settings.format or "gptq").lower()
    if settings.is_marlin_format:
        layout = "marlin"
    if layout not in _ZERO_OFFSETS:
        raise ModelLoadError(
            f"its weights are repacked for {layout!r}, which exserve does not load; "
            "use the GPTQ model that they were made from"
        )
    check_widths({settings.bits} | _stored_widths(tensors))
    is_scattered = settings.desc_act and not settings.static_groups
    is_known = not is_scattered and (settings.group_size or 0) > 0
    return GptqFormat(_ZERO_OFFSETS[layout], settings.group_size if is_known else None)


def check_widths(widths: set[int]) -> None:
    if others := widths - {4}:
        raise ModelLoadError(
            f"its weights are {max(others)}-bit GPTQ, and exserve loads only 4-bit; "
            "use a 4-bit version, or EXL2 for other widths"
        )


def without_placeholders(
    tensors: Mapping[str, StoredTensor], biased: Collection[str]
) -> dict[str, StoredTensor]:
    """AutoGPTQ writes zeros for a bias that a matrix lacks, and older tools for its `g_idx`."""

    def is_placeholder(name: str) -> bool:
        module, _, part = name.rpartition(".")
        is_extra_bias = part == "bias" and module.rpartition(".")[2] not in biased
        is_optional = f"{module}.qweight" in tensors and (is_extra_bias or part == "g_idx")
        return is_optional and not any(tensors[name].read())

    return {name: tensor for name, tensor in tensors.items() if not is_placeholder(name)}


def check_matrices(tensors: Mapping[str, StoredTensor], format_: GptqFormat) -> None:
    """Call this once the shapes are known to be right."""
    modules = {name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")}
    for module in sorted(modules):
        _check_groups(tensors, module, format_.group_size)
        layer = module.rsplit(".", 2)[0]
        for group in FUSED:
            product = {f"{layer}.{name}" for name in group}
            if module in product and (plain := product - modules):
                raise ModelLoadError(
                    f"{module} is quantized and {min(plain)} is not, but exserve multiplies them "
                    "as one; use a model that treats them alike"
                )


def _check_groups(tensors: Mapping[str, StoredTensor], module: str, group_size: int | None) -> None:
    num_inputs = 8 * tensors[f"{module}.qweight"].shape[0]
    num_groups = tensors[f"{module}.scales"].shape[0]
    if g_idx := tensors.get(f"{module}.g_idx"):
        if not set(memoryview(g_idx.read()).cast("i")).issubset(range(num_groups)):
            raise ModelLoadError(f"{module}.g_idx names a group without scales; download it again")
    elif num_groups not in (1, -(-num_inputs // (group_size or num_inputs))):
        raise ModelLoadError(
            f"{module} has no g_idx, so {SETTINGS_NAME} must give its group_size, with desc_act "
            "false; restore that file, or use another copy of the model"
        )


def _stored_widths(tensors: Mapping[str, StoredTensor]) -> set[int]:
    """Settings may be absent or have exceptions, but there is a zero point for each scale."""
    widths = set()
    for name, zeros in tensors.items():
        scales = tensors.get(name.removesuffix("qzeros") + "scales")
        if name.endswith(".qzeros") and scales and scales.shape[:1] == zeros.shape[:1]:
            widths.add(round(8 * zeros.num_bytes / max(scales.num_elements, 1)))
    return widths
