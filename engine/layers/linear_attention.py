"""The recurrent mixers, Gated DeltaNet and Mamba2. The kernels' package describes both.

Tensor parallelism shards them by key heads, each with its value heads and their states.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from exserve.engine.checkpoint.config import unsupported
from exserve.engine.kv_cache.recurrent_state import RecurrentStateSpec
from exserve.engine.kv_cache.spec import KVCacheSpec
from exserve.engine.layers.base import (
    ForwardBatch,
    LinearConfig,
    ModuleConfig,
    TensorConfig,
    Weight,
)
from exserve.engine.parallel.splits import Heads
from exserve.errors import ModelLoadError
from exserve.kernels.linear_attention.params import (
    MAX_CONV_SIZE,
    MAX_HEAD_SIZE,
    GateProjection,
    LinearAttentionParams,
)

if TYPE_CHECKING:
    from torch import Tensor

    from exserve.engine.kv_cache.storage import LayerCache
    from exserve.engine.models.loader import Loader


@dataclass(frozen=True)
class LinearAttentionConfig(ModuleConfig):
    module: str
    hidden_size: int
    params: LinearAttentionParams
    conv_bias: bool = False
    linear_bias: bool = False

    def __post_init__(self) -> None:
        p = self.params
        if min(p.num_key_heads, p.num_heads, p.key_size, p.value_size) < 1:
            raise ModelLoadError("config.json's recurrent layers have a size that is not positive")
        if p.num_heads % p.num_key_heads:
            raise ModelLoadError(
                f"config.json's recurrent layers have {p.num_heads} heads, which is not a multiple "
                f"of their {p.num_key_heads} groups or key heads"
            )
        if (size := max(p.key_size, p.value_size)) > MAX_HEAD_SIZE:
            raise unsupported(f"recurrent heads of size {size}", f"up to {MAX_HEAD_SIZE}")
        if not 2 <= p.conv_size <= MAX_CONV_SIZE:
            raise unsupported(f"a convolution over {p.conv_size} tokens", f"2 to {MAX_CONV_SIZE}")

    @property
    def cache(self) -> KVCacheSpec:
        return RecurrentStateSpec(self.params.state_size, self.params.max_drafts)

    @property
    def activation_width(self) -> int:
        return 4 * self.params.projected_width + 128 * self.params.num_heads

    @property
    def inputs(self) -> tuple[LinearConfig, LinearConfig | None]:
        """The projection, and that of the gates. Mamba2's gates are the first one's last rows."""
        p = self.params
        keys, values = p.key_size, p.group * p.value_size
        if not p.is_delta_rule:
            return self._input({"": [values, values, keys, keys, p.group]}), None
        if p.is_interleaved:
            main, gates = {"_qkvz": [2 * (keys + values)]}, {"_ba": [2 * p.group]}
        else:
            main = {"_qkv": [keys, keys, values], "_z": [values]}
            gates = {"_b": [p.group], "_a": [p.group]}
        # The gates are a few rows, which quantizers mostly leave plain.
        return self._input(main), replace(self._input(gates), is_raw=True, applies_adapters=True)

    @property
    def output(self) -> LinearConfig:
        p = self.params
        sizes, (heads,) = (self.hidden_size, p.value_width), self._heads([p.group * p.value_size])
        linear = LinearConfig.one(f"{self.module}.out_proj", *sizes, self.linear_bias)
        return replace(linear, input_heads=heads)

    @property
    def tensors(self) -> dict[str, TensorConfig]:
        """By their names within the module."""
        p = self.params
        keys, values = p.key_size, p.group * p.value_size
        channels = [keys, keys, values] if p.is_delta_rule else [values, keys, keys]
        each_head = (p.num_heads,), [p.group]
        layouts: dict[str, tuple[tuple[int, ...], list[int]]] = {
            "conv1d.weight": ((p.conv_width, 1, p.conv_size), channels),
            "A_log": each_head,
            "dt_bias": each_head,
            "norm.weight": ((p.value_size,), [])
            if p.is_delta_rule
            else ((p.value_width,), [values]),
        }
        if self.conv_bias:
            layouts["conv1d.bias"] = (p.conv_width,), channels
        if not p.is_delta_rule:
            layouts["D"] = each_head
        return {
            name: TensorConfig(f"{self.module}.{name}", shape, heads=self._heads(sizes))
            for name, (shape, sizes) in layouts.items()
        }

    def with_room_for_drafts(self, count: int) -> Self:
        return replace(self, params=replace(self.params, max_drafts=count))

    def per_rank(self, num_ranks: int) -> Self:
        p = self.params
        num_key_heads, num_heads = p.num_key_heads // num_ranks, p.num_heads // num_ranks
        return replace(self, params=replace(p, num_key_heads=num_key_heads, num_heads=num_heads))

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, self.inputs)
        yield from self.tensors.values()
        yield self.output

    def load(self, loader: Loader) -> LinearAttention:
        return LinearAttention(self, loader)

    def _input(self, sizes: dict[str, list[int]]) -> LinearConfig:
        """sizes: for each matrix, as for `_heads`."""
        modules = tuple(f"{self.module}.in_proj{suffix}" for suffix in sizes)
        widths = tuple(self.params.num_key_heads * sum(each) for each in sizes.values())
        linear = LinearConfig(modules, widths, self.hidden_size, self.linear_bias)
        return replace(linear, output_heads=tuple(map(self._heads, sizes.values())))

    def _heads(self, sizes: list[int]) -> tuple[Heads, ...]:
        """An axis of several runs, each of which has this size for every key head."""
        name = "recurrent key heads" if self.params.is_delta_rule else "Mamba2 groups"
        return tuple(Heads(name, self.params.num_key_heads, size) for size in sizes)


class LinearAttention:
    order = None
    """The gates want the input as it is, so it reorders for its projection itself."""

    def __init__(self, config: LinearAttentionConfig, loader: Loader) -> None:
        from exserve.kernels.linear import tied_linear
        from exserve.kernels.linear_attention import reference

        self._backend, self._dtype = loader.backend, loader.dtype
        self._params = config.per_rank(loader.group.size).params
        tensors = {name: loader.floats(each) for name, each in config.tensors.items()}
        self._weights = reference.LinearAttentionWeights.of(tensors, self._params)

        projection, gates = config.inputs
        self._gate_weight, self._gate_loras = None, None
        if gates:
            modules, widths = projection.modules + gates.modules, projection.widths + gates.widths
            if any(loader.weights.format_of(module).is_quantized for module in modules):
                self._gate_weight, self._gate_loras = loader.matrix(gates), loader.lora_stack(gates)
            else:
                heads = projection.output_heads + gates.output_heads
                projection = replace(projection, modules=modules, widths=widths, output_heads=heads)
        self._gate_linear = None
        if self._gate_weight is not None and (wrap := loader.backend.invariant_linear):
            self._gate_linear = wrap(tied_linear(self._gate_weight), None)
        self._projection, self._output = loader.linear(projection), loader.linear(config.output)
        self._input_order = _unless_identity(self._projection.order, config.hidden_size)
        self._output_order = _unless_identity(self._output.order, self._params.value_width)

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: LayerCache | None) -> Tensor:
        assert cache is not None
        projected = self._projection(self._backend.reorder(x, self._input_order), batch.adapters)
        x = self._backend.linear_attention(
            projected,
            self._gates(x, projected, batch.adapters),
            self._weights,
            cache.pages,
            batch.groups[cache.group],
            self._params,
            self._output_order,
            self._dtype,
        )
        return self._output(x, batch.adapters)

    def _gates(
        self, x: Tensor, projected: Tensor, adapters: Tensor | None
    ) -> Tensor | GateProjection:
        if self._gate_weight is None:
            return projected[..., self._params.projected_width :]
        gates = self._gate_linear(x) if self._gate_linear else GateProjection(x, self._gate_weight)
        if adapters is None or not (stack := self._gate_loras and self._gate_loras()):
            return gates
        gates = gates() if isinstance(gates, GateProjection) else gates
        self._backend.add_lora(gates[0], x, stack, adapters)
        return gates


def _unless_identity(order: Tensor | None, size: int) -> Tensor | None:
    """Reordering costs a launch here, and only act-order weights need it."""
    return None if order is None or order.tolist() == [*range(size)] else order
