"""Online quantization: the `quantize` setting, which rounds plain weights as they are read."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from exserve.engine.layers.base import LinearConfig
from exserve.engine.models.architecture import DecoderConfig
from exserve.engine.quantization.base import FLOATS, ExpectedTensor, Tensors
from exserve.engine.quantization.scaled import (
    Matrix,
    ScaledFormat,
    is_transposed_stack,
    stored_weight,
)
from exserve.kernels.gemm.layout import packed_gptq_bytes

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Scheme = Literal["fp8", "int8", "int4"]

INT4_GROUP_SIZE = 64
_STACKS = r"\.experts\.(gate_up|up|down)_proj$|\.(input|output)_linear\.weight$"
_IN_A_LAYER = re.compile(rf"\.\d+\..*(\.weight$|{_STACKS})")
_LEFT_PLAIN = re.compile(r"\.(gate|shared_expert_gate|wg)\.weight$|router|embed|vis(ion|ual)|audio")
"""Routers, tables and towers, in a model that no native family describes."""


@dataclass(frozen=True)
class OnlineFormat(ScaledFormat):
    """Round-to-nearest, with no calibration. The embeddings, the head and routers stay plain."""

    name = "rounded at load"

    scheme: Scheme
    stored_names: frozenset[str] = field(repr=False)
    """The tensors that it takes, as the files name them."""
    device: torch.device | None = field(default=None, repr=False)
    """Where it computes. Experts are read on the host, which would take minutes."""

    @classmethod
    def detect(cls, folder: Path, config: Mapping[str, Any], tensors: Tensors) -> None:
        """No file is in it."""

    @classmethod
    def choose(
        cls,
        scheme: Scheme,
        tensors: Tensors,
        decoder: DecoderConfig | None,
        device: torch.device | None,
    ) -> Self:
        if decoder:
            modules = {name.rpartition(".")[0] for name in tensors}
            names = [each.name for experts in decoder.experts for each in experts.stacked[:2]]
            for linear in decoder.weights(modules):
                if (
                    isinstance(linear, LinearConfig)
                    and not linear.is_raw
                    and linear != decoder.head
                ):
                    names += [f"{module}.weight" for module in (*linear.modules, linear.fused)]
        else:
            names = [n for n in tensors if _IN_A_LAYER.search(n) and not _LEFT_PLAIN.search(n)]
        chosen = (
            each.name
            for name in names
            if (each := tensors.get(name)) and each.dtype in FLOATS
            if len(each.shape) == (3 if re.search(_STACKS, name) else 2)
            if not any(size % 8 for size in each.shape[-2:])
        )
        return cls(scheme, frozenset(chosen), device)

    def holds(self, module: str, tensors: Tensors) -> bool:
        _, weight = stored_weight(module, tensors)
        return weight is not None and weight.name in self.stored_names

    @property
    def prefers_float16(self) -> bool:
        return self.scheme == "int4"

    def expected_tensors(
        self, module: str, num_outputs: int, num_inputs: int, tensors: Tensors
    ) -> Iterator[ExpectedTensor]:
        name, _ = stored_weight(module, tensors)
        shape: tuple[int, ...] = num_outputs, num_inputs
        if name == module:
            count = tensors[name].shape[0]
            step = -1 if is_transposed_stack(name, tensors) else 1
            shape = count, *(num_outputs // count, num_inputs)[::step]
        yield ExpectedTensor(name, FLOATS, shape)

    def device_bytes(self, module: str, tensors: Tensors) -> int:
        weight = tensors[stored_weight(module, tensors)[0]]
        is_transposed = module in tensors and is_transposed_stack(module, tensors)
        num_inputs = weight.shape[-2 if is_transposed else -1]
        num_outputs = weight.num_elements // num_inputs
        if self.scheme == "int4":
            return packed_gptq_bytes(num_inputs, num_outputs, -(-num_inputs // INT4_GROUP_SIZE))
        return weight.num_elements + 4 * num_outputs

    def read(self, module: str, tensors: Tensors, read: Callable[[str], Tensor]) -> Matrix:
        """A slice at a time, so that only the one plain matrix is ever held."""
        import torch

        from exserve.kernels.scaled import (
            MAX_WEIGHTS_AT_ONCE,
            ScaledMatrix,
            even_groups,
            integer_matrix,
        )

        weight = read(stored_weight(module, tensors)[0])
        if weight.ndim == 2:
            weight = weight[None]
        elif is_transposed_stack(module, tensors):
            weight = weight.mT
        num_inputs, home = weight.shape[2], weight.device
        round_rows = {"fp8": _to_fp8, "int8": _to_int8, "int4": _to_int4}[self.scheme]
        pieces = [
            [
                part.to(home)
                for part in round_rows(rows.to(self.device or home).float().contiguous())
            ]
            for matrix in weight
            for rows in matrix.split(max(MAX_WEIGHTS_AT_ONCE // num_inputs, 1))
        ]
        values, scales, *zero_points = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        if self.scheme == "int4":
            g_idx = even_groups(num_inputs, INT4_GROUP_SIZE, home)
            return integer_matrix(ScaledMatrix("int4", values, scales, g_idx, zero_points[0]))
        g_idx = even_groups(num_inputs, num_inputs, home)
        return ScaledMatrix("e4m3" if self.scheme == "fp8" else "int8", values, scales, g_idx)


def _divide(x: Tensor, divisor: float) -> Tensor:
    """A GPU would multiply by a plain number's reciprocal, and so break ties unlike the CPU."""
    return x / x.new_full((), divisor)


def _row_scales(rows: Tensor, largest: float) -> Tensor:
    return _divide(rows.abs().amax(1, keepdim=True), largest).clamp(min=2.0**-126)


def _to_fp8(rows: Tensor) -> list[Tensor]:
    import torch

    scales = _row_scales(rows, torch.finfo(torch.float8_e4m3fn).max)
    return [(rows / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales]


def _to_int8(rows: Tensor) -> list[Tensor]:
    import torch

    scales = _row_scales(rows, 127)
    return [(rows / scales).round_().to(torch.int8).view(torch.uint8), scales]


def _to_int4(rows: Tensor) -> list[Tensor]:
    """Each group's sixteen steps span its weights and zero. Scales are fp16, as on a GPU."""
    import torch

    from exserve.kernels.scaled import join_nibbles

    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % INT4_GROUP_SIZE))
    groups = padded.view(len(rows), -1, INT4_GROUP_SIZE)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = _divide(high - low, 15).clamp(min=2.0**-24).half()
    zero_points = (-low / scales).round().clamp(max=15)
    codes = (groups / scales[..., None]).round_().add_(zero_points[..., None]).clamp_(0, 15)
    values = join_nibbles(codes.to(torch.uint8).flatten(1)[:, : rows.shape[1]])
    return [values, scales, (zero_points - 8).to(torch.int8)]
