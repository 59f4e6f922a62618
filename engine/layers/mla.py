"""Multi-head latent attention (MLA), from DeepSeek-V2.

Keys and values are up-projections of one small latent, and only that is cached. They are never
built: with weight absorption, the keys' projection is applied to the queries instead, and the
values' to the attention's output. Tensor parallelism shards the heads, and every rank caches the
whole latent.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from exserve.engine.checkpoint.config import unsupported
from exserve.engine.kv_cache.latent import LatentSpec
from exserve.engine.kv_cache.spec import KVCacheSpec
from exserve.engine.layers.base import ForwardBatch, LinearConfig, ModuleConfig, NormConfig, Weight
from exserve.engine.layers.rope import Rope
from exserve.engine.parallel.splits import Heads
from exserve.kernels.metadata import AttentionParams

if TYPE_CHECKING:
    from torch import Tensor

    from exserve.engine.kv_cache.storage import LayerCache
    from exserve.engine.models.loader import Loader

_EPS = 1e-6
"""Of the two inner norms, whatever the model's others have."""


@dataclass(frozen=True)
class MLAConfig(ModuleConfig):
    module: str
    hidden_size: int
    num_heads: int
    q_rank: int | None
    """Without one, the queries come straight from the input."""
    kv_rank: int
    nope_size: int
    """The part of a query or a key that RoPE leaves alone."""
    value_size: int
    rope: Rope
    interleaved_rope: bool
    scale: float
    has_bias: bool = False

    def __post_init__(self) -> None:
        if self.kv_rank < 16 or self.kv_rank.bit_count() != 1:
            raise unsupported(f"kv_lora_rank {self.kv_rank}", "a power of two, from 16")
        if self.rope.size < 2 or self.rope.size % 2:
            raise unsupported(f"qk_rope_head_dim {self.rope.size}", "even sizes")

    @property
    def cache(self) -> KVCacheSpec:
        return LatentSpec(1, self.kv_rank + self.rope.size)

    @property
    def activation_width(self) -> int:
        return 4 * self.num_heads * (self.kv_rank + self.nope_size + self.value_size)

    @property
    def queries(self) -> list[LinearConfig]:
        """One matrix, or two with `q_norm` between them."""
        size = self.nope_size + self.rope.size
        if not self.q_rank:
            return [self._to_heads("q_proj", size, self.hidden_size)]
        return [
            self._linear("q_a_proj", self.q_rank, self.hidden_size, self.has_bias),
            self._to_heads("q_b_proj", size, self.q_rank),
        ]

    @property
    def q_norm(self) -> NormConfig | None:
        return (
            NormConfig(f"{self.module}.q_a_layernorm", self.q_rank, _EPS) if self.q_rank else None
        )

    @property
    def kv_down(self) -> LinearConfig:
        width = self.kv_rank + self.rope.size
        return self._linear("kv_a_proj_with_mqa", width, self.hidden_size, self.has_bias)

    @property
    def kv_norm(self) -> NormConfig:
        return NormConfig(f"{self.module}.kv_a_layernorm", self.kv_rank, _EPS)

    @property
    def kv_up(self) -> LinearConfig:
        linear = self._to_heads("kv_b_proj", self.nope_size + self.value_size, self.kv_rank)
        return replace(linear, is_raw=True, applies_adapters=True)

    @property
    def output(self) -> LinearConfig:
        width = self.num_heads * self.value_size
        linear = self._linear("o_proj", self.hidden_size, width, self.has_bias)
        return replace(linear, input_heads=self._heads(self.value_size))

    def per_rank(self, num_ranks: int) -> Self:
        return replace(self, num_heads=self.num_heads // num_ranks)

    def weights(self) -> Iterator[Weight]:
        yield from (*self.queries, self.kv_down, self.kv_up, self.output)
        yield self.kv_norm.weight
        if self.q_norm:
            yield self.q_norm.weight

    def load(self, loader: Loader) -> MLA:
        return MLA(self, loader)

    def _linear(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> LinearConfig:
        return LinearConfig.one(f"{self.module}.{name}", outputs, inputs, has_bias)

    def _to_heads(self, name: str, head_size: int, inputs: int) -> LinearConfig:
        linear = self._linear(name, self.num_heads * head_size, inputs)
        return replace(linear, output_heads=((self._heads(head_size),),))

    def _heads(self, size: int) -> Heads:
        return Heads("attention heads", self.num_heads, size)


class MLA:
    order = None
    """Two matrices read the input, and quantizers often treat them differently."""

    def __init__(self, config: MLAConfig, loader: Loader) -> None:
        self._config, self._backend = config.per_rank(loader.group.size), loader.backend
        self._queries = [loader.linear(each) for each in config.queries]
        self._q_norm = loader.norm(config.q_norm) if config.q_norm else None
        self._kv_down, self._kv_norm = loader.linear(config.kv_down), loader.norm(config.kv_norm)
        key_up, value_up = self._by_head(loader.matrix(config.kv_up))
        self._key_up, self._value_up = key_up.contiguous(), value_up.contiguous()
        self._lora = loader.lora_stack(config.kv_up)
        self._output = loader.linear(config.output)
        self._cos_sin_cache = loader.cos_sin_cache(config.rope)
        self._params = AttentionParams(config.scale)

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: LayerCache | None) -> Tensor:
        import torch

        assert cache is not None
        config, ops, adapters = self._config, self._backend, batch.adapters
        metadata, (first, *_), rank = batch.groups[cache.group], self._queries, config.kv_rank
        queries = first(ops.reorder(x, first.order), adapters)
        if self._q_norm:
            second = self._queries[1]
            queries = ops.rms_norm(
                queries[..., : config.q_rank], self._q_norm, second.order, x.dtype
            )
            queries = second(queries, adapters)
        kv = self._kv_down(ops.reorder(x, self._kv_down.order), adapters)
        absorbed = ops.rope_and_cache_latent(
            queries,
            kv[..., : rank + config.rope.size],
            self._kv_norm,
            self._key_up,
            self._cos_sin_cache,
            cache.pages,
            metadata,
            config.interleaved_rope,
        )
        # A token has the same adapter as those that it attends to, so that can be absorbed too.
        if adapters is not None and (lora := self._lora()):
            is_other = adapters[:, None] != lora.owners
            key_lora, value_lora = self._by_head(lora.b)
            heads = queries.sum(0).unflatten(1, (config.num_heads, -1))[..., : config.nope_size]
            ranks = (heads.to(x.dtype).transpose(0, 1) @ key_lora).masked_fill_(is_other, 0)
            absorbed[..., :rank] += (ranks @ lora.a).transpose(0, 1)
        latents = ops.attend_latent(absorbed, cache.pages, metadata, self._params, rank)
        latents = latents.transpose(0, 1)
        values = x.new_empty(len(x), config.num_heads, config.value_size)
        torch.bmm(latents, self._value_up.mT, out=values.transpose(0, 1))
        if adapters is not None and lora:
            ranks = (latents @ lora.a.T).masked_fill_(is_other, 0)
            values += (ranks @ value_lora.mT).transpose(0, 1)
        return self._output(ops.reorder(values.flatten(1), self._output.order), adapters)

    def _by_head(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the rows for keys and of those for values, each `[heads, size, columns]`."""
        heads, size = matrix.unflatten(0, (self._config.num_heads, -1)), self._config.nope_size
        return heads[:, :size], heads[:, size:]
