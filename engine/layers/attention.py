"""Grouped-query attention over the paged KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from exserve.engine.checkpoint.config import unsupported
from exserve.engine.kv_cache.full_attention import FullAttentionSpec
from exserve.engine.kv_cache.sliding_window import SlidingWindowSpec
from exserve.engine.kv_cache.spec import KVCacheSpec
from exserve.engine.layers.base import (
    ForwardBatch,
    LinearConfig,
    ModuleConfig,
    NormConfig,
    TensorConfig,
    Weight,
)
from exserve.engine.layers.rope import Rope
from exserve.engine.parallel.splits import Heads
from exserve.errors import ModelLoadError
from exserve.kernels.metadata import AttentionParams, QkvLayout, RMSNorm

if TYPE_CHECKING:
    from torch import Tensor

    from exserve.engine.kv_cache.storage import LayerCache
    from exserve.engine.models.loader import Loader


class QueryScaling(NamedTuple):
    """Llama 4's temperature: queries are scaled by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True)
class AttentionConfig(ModuleConfig):
    module: str
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope | None
    """It may rotate only the start of each head."""
    scale: float
    window: int | None = None
    """With a sliding window a token sees only this many, itself included."""
    soft_cap: float | None = None
    qk_norm: NormConfig | None = None
    """For each head of queries and of keys, before RoPE. Its `module` is that of the queries."""
    qkv_bias: bool = False
    output_bias: bool = False
    interleaved_rope: bool = False
    """RoPE rotates neighbouring pairs, and not the two halves."""
    has_output_gate: bool = False
    """`q_proj` gives each head's queries and then a gate, whose sigmoid scales its output."""
    has_sinks: bool = False
    norms_values: bool = False
    """Values get the QK-norm too, without its weight."""
    values_are_keys: bool = False
    """There is no `v_proj`. The values are the keys, before their norm and RoPE."""
    kv_source: AttentionConfig | None = None
    """KV sharing: it makes no keys or values, and attends to those of this earlier layer."""
    query_scaling: QueryScaling | None = None
    sees_whole_images: bool = False
    """An image's token attends to the later tokens of its image too."""

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelLoadError(
                "config.json's num_attention_heads is not a multiple of its num_key_value_heads"
            )
        if self.head_size % 2 or not self.head_size:
            raise unsupported(f"a head size of {self.head_size}", "even sizes")
        if self.rope and (self.rope.size % 2 or not 0 < self.rope.size <= self.head_size):
            raise unsupported(
                f"a partial_rotary_factor that rotates {self.rope.size} of {self.head_size}",
                "an even part of each head",
            )
        if self.window is not None and self.window < 2:
            raise unsupported(f"sliding_window {self.window}", "null, or 2 and more")

    @property
    def cache_owner(self) -> ModuleConfig:
        return self.kv_source or self

    @property
    def cache(self) -> KVCacheSpec | None:
        if self.kv_source:
            return None
        if self.window:
            return SlidingWindowSpec(self.num_kv_heads, self.head_size, self.window)
        return FullAttentionSpec(self.num_kv_heads, self.head_size)

    @property
    def activation_width(self) -> int:
        size = self.num_heads * self.head_size
        return 12 * max(size - self.hidden_size, 0) + 4 * size * self.has_output_gate

    @property
    def layout(self) -> QkvLayout:
        kv: Literal["both", "keys"] = "keys" if self.values_are_keys else "both"
        options = self.interleaved_rope, self.has_output_gate, self.norms_values
        return QkvLayout(self.head_size, *options, "none" if self.kv_source else kv)

    @property
    def heads(self) -> tuple[Heads, Heads]:
        """Of the queries, and of the keys."""
        queries = Heads("attention heads", self.num_heads, self.head_size)
        return queries, Heads("KV heads", self.num_kv_heads, self.head_size, may_replicate=True)

    @property
    def qkv(self) -> LinearConfig:
        queries, keys = self.heads
        queries = queries.of_size(self.head_size * (1 + self.has_output_gate))
        parts = {"both": "qkv", "keys": "qk", "none": "q"}[self.layout.kv]
        modules = tuple(f"{self.module}.{part}_proj" for part in parts)
        heads, fused = (queries, keys, keys)[: len(parts)], f"{self.module}.qkv_proj"
        widths = tuple(each.number * each.size for each in heads)
        linear = LinearConfig(modules, widths, self.hidden_size, self.qkv_bias, fused)
        return replace(linear, output_heads=tuple((each,) for each in heads))

    @property
    def output(self) -> LinearConfig:
        sizes = self.hidden_size, self.num_heads * self.head_size
        linear = LinearConfig.one(f"{self.module}.o_proj", *sizes, self.output_bias)
        return replace(linear, input_heads=self.heads[0])

    @property
    def head_norms(self) -> list[tuple[NormConfig, int]]:
        """Of the queries and of the keys, each with its number of heads."""
        if self.qk_norm is None:
            return []
        if self.kv_source:
            return [(self.qk_norm, self.num_heads)]
        k_norm = replace(self.qk_norm, module=f"{self.module}.k_norm")
        return [(self.qk_norm, self.num_heads), (k_norm, self.num_kv_heads)]

    @property
    def sinks(self) -> TensorConfig:
        heads = (self.heads[0].of_size(1),)
        return TensorConfig(f"{self.module}.sinks", (self.num_heads,), heads=heads)

    def per_rank(self, num_ranks: int) -> Self:
        num_heads, num_kv_heads = (each.per_rank(num_ranks) for each in self.heads)
        return replace(self, num_heads=num_heads, num_kv_heads=num_kv_heads)

    def weights(self) -> Iterator[Weight]:
        yield from (self.qkv, self.output)
        if self.has_sinks:
            yield self.sinks
        for norm, num_heads in self.head_norms:
            # ExLlamaV2's converter repeats the weight for each head.
            yield replace(norm.weight, other_shape=(num_heads, self.head_size))

    def load(self, loader: Loader) -> Attention:
        return Attention(self, loader)


class Attention:
    def __init__(self, config: AttentionConfig, loader: Loader) -> None:
        import torch

        self._backend = loader.backend
        self._qkv, self._output = loader.linear(config.qkv), loader.linear(config.output)
        self.order, self.first = self._qkv.order, self._qkv
        self._qk_norm = None
        if config.qk_norm:
            rows = [loader.norm(norm).weight.expand(count, -1) for norm, count in config.head_norms]
            place = loader.group.rank, loader.group.size
            pairs = zip(rows, config.heads, strict=False)
            rows = [each[heads.of_size(1).own(*place)] for each, heads in pairs]
            self._qk_norm = RMSNorm(torch.cat(rows).float(), config.qk_norm.eps)
        self._cos_sin_cache = loader.cos_sin_cache(config.rope) if config.rope else None
        self._layout, self._sees_whole_images = config.layout, config.sees_whole_images
        self._query_scales = None
        if (scaling := config.query_scaling) and scaling.period < loader.context_len:
            periods = torch.arange(loader.context_len, device=loader.device) // scaling.period
            self._query_scales = (1 + scaling.beta * periods.log1p())[:, None, None]
        window = config.window if config.window and config.window < loader.context_len else None
        sinks = loader.floats(config.sinks) if config.has_sinks else None
        self._params = AttentionParams(config.scale, config.soft_cap, window, sinks)

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: LayerCache | None) -> Tensor:
        assert cache is not None
        ops, metadata = self._backend, batch.groups[cache.group]
        qkv, x = self.store(x, batch, cache)
        if self._query_scales is not None:
            x *= self._query_scales.index_select(0, metadata.positions)
        if self._sees_whole_images and batch.image_blocks:
            x = self._attend_with_images(x, batch, cache)
        else:
            x = ops.attend(x, cache.pages, metadata, self._params)
        wanted = self._output.wants(len(x), batch.adapters, x.dtype)
        if self._layout.has_gate:
            x = ops.gate_output(x, qkv, *wanted)
        else:
            x = ops.reorder(x.flatten(1), *wanted)
        return self._output(x, batch.adapters)

    def store(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> tuple[Tensor, Tensor]:
        """Cache the keys and values. Returns the projection, and the queries."""
        ops, metadata = self._backend, batch.groups[cache.group]
        qkv = self._qkv(x, batch.adapters)
        cos_sin = self._cos_sin_cache if batch.cos_sin is None else batch.cos_sin
        x = ops.rope_and_cache(qkv, self._qk_norm, cos_sin, cache.pages, metadata, self._layout)
        return qkv, x

    def _attend_with_images(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        """The causal kernel takes the whole step, and the images' outputs are then replaced."""
        ops, metadata = self._backend, batch.groups[cache.group]
        output = ops.attend(x, cache.pages, metadata, self._params)
        for row, tokens, end in batch.image_blocks:
            pages = metadata.page_table[row]
            output[tokens] = ops.attend_block(x[tokens], cache.pages, pages, end, self._params)
        return output
