"""LoRA adapters beside a model's matrices, with a choice among them for each token.

The adapters of one product are stacked along the rank axis, so any mix of them is two small
products of a fixed shape. Between the two, a token's ranks of other adapters are set to zero.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from exserve.engine.checkpoint.adapter import Adapter, StoredLora, module_shapes
from exserve.engine.checkpoint.architecture import Architecture
from exserve.errors import ModelLoadError
from exserve.kernels.linear import Linear

RANK_MULTIPLE = 8
"""Tensor cores want rows of whole 16 bytes."""
_NO_OWNER = -1


class Stack(NamedTuple):
    a: Tensor  # [ranks, inputs]
    b: Tensor  # [outputs, ranks], scaled
    owners: Tensor  # int32 [ranks]: the number of each one's adapter


class Selection:
    """The adapter of each token in one pass: int32 [tokens], numbered as `Row.adapter` is."""

    def __init__(self, adapters: Tensor) -> None:
        self._adapters = adapters
        self._masks: dict[Tensor, Tensor] = {}

    def add(self, stack: Stack, x: Tensor, output: Tensor) -> None:
        """Add each token's own adapter to `output`, in place."""
        if stack.owners not in self._masks:
            self._masks[stack.owners] = self._adapters[:, None] != stack.owners
        # Filled and not multiplied: zero times another adapter's overflow would be NaN.
        ranks = functional.linear(x, stack.a).masked_fill_(self._masks[stack.owners], 0)
        output = output[:, : len(stack.b)]  # A quantized head is padded.
        if output.dtype == ranks.dtype:
            output.addmm_(ranks, stack.b.T)
        else:
            output += functional.linear(ranks, stack.b)


class Projection:
    """A `Linear`, and the adapters that change it."""

    def __init__(self, linear: Linear, stack: Stack | None) -> None:
        self.order = linear.order
        self._linear = linear
        self._stack = stack

    def __call__(self, x: Tensor, selection: Selection | None) -> Tensor:
        parts = self._linear(x)
        if selection and self._stack:
            selection.add(self._stack, x, parts[0])
        return parts


class Loras:
    """Stacks a model's adapters on its device, one product at a time."""

    def __init__(
        self,
        adapters: Sequence[Adapter],
        architecture: Architecture,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._names = [adapter.name for adapter in adapters]
        self._shapes, self._device, self._dtype = module_shapes(architecture), device, dtype
        self._by_module: dict[str, list[tuple[int, StoredLora]]] = defaultdict(list)
        for number, adapter in enumerate(adapters, 1):
            for lora in adapter.loras:
                self._by_module[lora.module].append((number, lora))
        self._owners: dict[tuple[int, ...], Tensor] = {}
        """Stacks of one layout share a tensor, and so a pass makes few masks."""

    def attach(self, linear: Linear, *modules: str, outputs: Tensor | None = None) -> Projection:
        """`modules` and `outputs` are as for `Weights.linear`, but no module is fused."""
        return Projection(linear, self._stack(modules, linear.order, outputs))

    def _stack(
        self, modules: Sequence[str], order: Tensor | None, outputs: Tensor | None
    ) -> Stack | None:
        """For modules with their outputs side by side, unless no adapter changes any of them."""
        if not any(module in self._by_module for module in modules):
            return None
        chosen = slice(None) if outputs is None else outputs
        a_parts, b_parts, numbers = zip(*map(self._join, modules), strict=True)
        a, b = torch.cat(a_parts), torch.block_diag(*(part[chosen] for part in b_parts))
        if order is not None:
            a = a[:, order] * _is_first(order)
        padding = -len(a) % RANK_MULTIPLE
        layout = (*(number for part in numbers for number in part), *[_NO_OWNER] * padding)
        owners = torch.tensor(layout, dtype=torch.int32, device=self._device)
        return Stack(
            functional.pad(a, (0, 0, 0, padding)).contiguous(),
            functional.pad(b, (0, padding)).contiguous(),
            self._owners.setdefault(layout, owners),
        )

    def _join(self, module: str) -> tuple[Tensor, Tensor, list[int]]:
        """All adapters' factors for one module, and the owner of each rank."""
        num_outputs, num_inputs = self._shapes[module]
        a_parts = [self._upload(torch.empty(0, num_inputs))]
        b_parts = [self._upload(torch.empty(num_outputs, 0))]
        owners: list[int] = []
        for number, stored in self._by_module.get(module, ()):
            lora = stored.read()
            a_parts.append(self._upload(torch.from_numpy(lora.a)))
            b_parts.append(self._upload(torch.from_numpy(lora.b) * lora.scale))
            owners += [number] * len(lora.a)
            if not (a_parts[-1].isfinite().all() and b_parts[-1].isfinite().all()):
                raise ModelLoadError(
                    f"cannot load the adapter {self._names[number - 1]!r}: its scaled weights for "
                    f"{module!r} overflow {self._dtype}; check its lora_alpha, or widen dtype"
                )
        return torch.cat(a_parts), torch.cat(b_parts, dim=1), owners

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device).to(self._dtype)


def _is_first(order: Tensor) -> Tensor:
    """An order that is filled up to whole tiles names some inputs again. Each must count once."""
    places = torch.arange(len(order), device=order.device)
    firsts = places.scatter_reduce(0, order.long(), places, "amin", include_self=False)
    return firsts[order] == places
