"""LoRA adapters beside a model's matrices, with a choice among them for each token.

The slots of one linear layer are stacked along the rank axis, and each rank names its owner, so
a launch has the same shape for any mix of adapters. A slot is overwritten in place, so CUDA graphs
stay valid until the slots are resized.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.lora_limits import RANK_MULTIPLE, LoraLimits
from exserve.engine.layers.base import LinearConfig
from exserve.errors import ModelLoadError
from exserve.kernels.backend import AddLora
from exserve.kernels.fp8.rows import FP8
from exserve.kernels.linear import ActivatingLinear, DenseLinear, Fp8Linear, FusingLinear, Linear
from exserve.kernels.metadata import LORA_PANEL, LoraLayout, LoraMatrix, LoraStack

_NO_OWNER = -1
_T = TypeVar("_T")

Factors = Mapping[str, tuple[Tensor, Tensor]]
"""An adapter on the host. By module, `[rank, inputs]` and the scaled `[outputs, rank]`."""
GetStack = Callable[[], LoraStack | None]
"""A linear layer's stack at present, if it has one."""


class LoraLinear:
    """A `Linear`, and the adapters that change it."""

    def __init__(self, linear: Linear, stack: GetStack, add_lora: AddLora) -> None:
        self.order = linear.order
        self.activating = linear if isinstance(linear, ActivatingLinear) else None
        self._fusing = linear if isinstance(linear, FusingLinear) else None
        self._fp8 = linear if isinstance(linear, Fp8Linear) else None
        self._linear, self._get_stack, self._add_lora = linear, stack, add_lora

    def wants(
        self, num_tokens: int, adapters: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor | None, torch.dtype]:
        """The order and the dtype that spare it a pass over a step's inputs.

        It also takes them in `order` and the model's `dtype`, which is what adapters need.
        """
        if self._fp8 and num_tokens >= self._fp8.min_fp8_tokens and not self._stack(adapters):
            return self._fp8.fp8_order, FP8
        return self.order, dtype

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """adapters: as in `ForwardBatch`."""
        if adapters is None or not (stack := self._stack(adapters)):
            return self._linear(x)
        partials = self._fusing.fused(x, stack, adapters, False) if self._fusing else None
        if partials is None:
            partials = self._linear(x)
            self._add_lora(partials[0], x, stack, adapters)
        return partials

    def swiglu(self, x: Tensor, adapters: Tensor | None) -> Tensor | None:
        """`act_and_mul` of its result, if its GEMM can do that as it stores."""
        if self._fusing is None:
            return None
        activated = self._fusing.fused(x, self._stack(adapters), adapters, True)
        return None if activated is None else activated[0]

    def _stack(self, adapters: Tensor | None) -> LoraStack | None:
        if adapters is None or not (stack := self._get_stack()):
            return None
        return stack._replace(runs_beside_gemm=not isinstance(self._linear, DenseLinear))


@runtime_checkable
class StartsWithLinear(Protocol):
    """A module whose input goes to one matrix alone, so that it may be whatever that `wants`."""

    first: LoraLinear


class _Target(NamedTuple):
    """A linear layer as it was loaded."""

    config: LinearConfig
    order: Tensor | None
    outputs: Sequence[Tensor] | None
    """Those that are kept of each of its modules."""


class Slots(NamedTuple):
    limits: LoraLimits
    layers: dict[int, "_Layer"]
    """By the order of loading, those that have a stack."""


class LoraStacks:
    """A model's stacks on its device, and on the host every adapter that may be loaded to them."""

    def __init__(self, limits: LoraLimits, device: torch.device, dtype: torch.dtype) -> None:
        self.slots = Slots(limits, {})
        self.device, self._dtype = device, dtype
        self._targets: list[_Target] = []
        self._lazy_modules: list[tuple[Sequence[LinearConfig], Callable[[], object]]] = []
        self._adapters: dict[int, Future[Factors]] = {}
        self._reader = ThreadPoolExecutor(1, "adapters")

    def adapts(self, *configs: LinearConfig) -> bool:
        return any(map(self.slots.limits.stack_size, configs))

    def stack(
        self, config: LinearConfig, order: Tensor | None, outputs: Sequence[Tensor] | None
    ) -> GetStack:
        self._targets.append(_Target(config, order, outputs))
        self._allocate(self.slots, index := len(self._targets) - 1)
        return lambda: layer.stack if (layer := self.slots.layers.get(index)) else None

    def when_adapted(
        self, configs: Sequence[LinearConfig], load: Callable[[], _T]
    ) -> Callable[[], _T | None]:
        """A module that is loaded only once one of these has a stack, and until then is `None`."""
        self._lazy_modules.append((configs, once := cache(load)))
        if self.adapts(*configs):
            once()
        return lambda: once() if self.adapts(*configs) else None

    def num_bytes(self, limits: LoraLimits) -> int:
        """Of such slots, on this rank."""
        num_values = 0
        for config, order, outputs in self._targets:
            num_inputs = config.num_inputs if order is None else len(order)
            num_outputs = sum(config.widths if outputs is None else map(len, outputs))
            num_values += limits.stack_size(config) * (num_inputs + num_outputs)
        return num_values * self._dtype.itemsize

    def fill(self, slots: Slots) -> Iterator[None]:
        """Give new slots their empty stacks, with a pause after each."""
        for configs, load in self._lazy_modules:
            if any(map(slots.limits.stack_size, configs)):
                load()
                yield
        for index in range(len(self._targets)):
            self._allocate(slots, index)
            yield

    def add(self, number: int, adapter: LoraAdapter) -> Future[Factors]:
        """Read its files in a thread. The future raises `ModelLoadError`."""
        self._adapters[number] = self._reader.submit(self._read, adapter)
        return self._adapters[number]

    def remove(self, number: int) -> None:
        del self._adapters[number]

    def load(self, slot: int, number: int) -> None:
        """Launch the copies that put an adapter in a slot. Number 0 empties it."""
        factors = self._adapters[number].result() if number else {}
        for layer in self.slots.layers.values():
            layer.load(slot, number, factors)

    def _allocate(self, slots: Slots, index: int) -> None:
        if slots.limits.stack_size((target := self._targets[index]).config):
            slots.layers[index] = _Layer(target, slots.limits, self.device, self._dtype)

    def _read(self, adapter: LoraAdapter) -> Factors:
        factors = {}
        for module, a, b, scale in adapter.read():
            pair = torch.from_numpy(a).to(self._dtype), torch.from_numpy(b * scale).to(self._dtype)
            if not all(each.isfinite().all() for each in pair):
                raise ModelLoadError(
                    f"cannot load the adapter {adapter.name!r}: its scaled weights for "
                    f"{module!r} overflow {self._dtype}; check its lora_alpha, or widen dtype"
                )
            factors[module] = pair
        return factors


class _Block(NamedTuple):
    """One matrix's part of a stack."""

    module: str
    outputs: Tensor | None
    rows: slice
    first_rank: int
    num_slot_ranks: int


class _Layer:
    """A stack's ranks are ordered by module and then by slot, so its `b` is block-diagonal."""

    def __init__(
        self, target: _Target, limits: LoraLimits, device: torch.device, dtype: torch.dtype
    ) -> None:
        (config, order, outputs), self._device = target, device
        self._inputs = None if order is None else (order.to(device), _is_first(order).to(device))
        self._blocks: list[_Block] = []
        num_rows = first = 0
        for index, (module, width) in enumerate(zip(config.modules, config.widths, strict=True)):
            kept = None if outputs is None else outputs[index].to(device)
            rows = slice(num_rows, num_rows + (width if kept is None else len(kept)))
            self._blocks.append(
                _Block(module, kept, rows, first, rank := limits.ranks.get(module, 0))
            )
            num_rows, first = rows.stop, first + limits.num_slots * rank
        size = limits.stack_size(config)
        num_inputs = config.num_inputs if order is None else len(order)
        self._owners = torch.full((size,), _NO_OWNER, dtype=torch.int32, device="cpu")
        bands = [self._band(row, limits.num_slots) for row in range(0, num_rows, LORA_PANEL)]
        matrices = tuple(
            LoraMatrix(rows.start, rows.stop - rows.start, first_rank, num_ranks)
            for _, _, rows, first_rank, num_ranks in self._blocks
            if num_ranks
        )
        self.stack = LoraStack(
            torch.zeros(size, num_inputs, dtype=dtype, device=device),
            torch.zeros(size, num_rows, dtype=dtype, device=device).T,
            self._owners.to(device, copy=True),
            torch.tensor([band.start for band in bands], dtype=torch.int32, device=device),
            max(map(len, bands)),
            layout=LoraLayout(limits.num_slots, matrices),
        )

    def _band(self, first_row: int, num_slots: int) -> range:
        """The ranks of the matrices that have rows in this panel."""
        met = [
            each
            for each in self._blocks
            if first_row < each.rows.stop and each.rows.start < first_row + LORA_PANEL
        ]
        stop = met[-1].first_rank + num_slots * met[-1].num_slot_ranks
        return range(met[0].first_rank // RANK_MULTIPLE * RANK_MULTIPLE, stop)

    def load(self, slot: int, number: int, factors: Factors) -> None:
        """Ranks that it leaves unused keep an earlier adapter's weights, but have no owner."""
        for module, kept, rows, first, rank in self._blocks:
            start = first + slot * rank
            self._owners[start : start + rank] = _NO_OWNER
            if module not in factors:
                continue
            a, b = map(self._upload, factors[module])
            if self._inputs:
                order, is_first = self._inputs
                a = a[:, order] * is_first
            ranks = slice(start, start + len(a))
            self.stack.a[ranks] = a
            self.stack.b[rows, ranks] = b if kept is None else b[kept]
            self._owners[ranks] = number
        self.stack.owners.copy_(self._upload(self._owners))

    def _upload(self, tensor: Tensor) -> Tensor:
        """Through a pinned copy, so that the host does not wait for the step in flight."""
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)


def _is_first(order: Tensor) -> Tensor:
    """An order that is padded to whole tiles names some inputs again. Each must count once."""
    places = torch.arange(len(order), device=order.device)
    firsts = places.new_empty(int(order.max()) + 1)
    firsts.scatter_reduce_(0, order.long(), places, "amin", include_self=False)
    return firsts[order] == places
