"""What `config.json` declares of a model, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from exserve.engine.kv_cache.spec import KVCacheSpec
from exserve.engine.layers.base import (
    BlockConfig,
    ExpertsConfig,
    LayerConfig,
    LinearConfig,
    ModuleConfig,
    NormConfig,
    TensorConfig,
    Weight,
)
from exserve.engine.layers.per_layer_embedding import PerLayerEmbeddingConfig
from exserve.engine.models.draft_heads import DraftHeadConfig, MtpConfig

if TYPE_CHECKING:
    from exserve.engine.models.decoder import Decoder
    from exserve.engine.models.loader import Loader


@dataclass(frozen=True)
class DecoderConfig:
    """A decoder-only model that the native runner runs."""

    vocab_size: int
    hidden_size: int
    context_len: int
    layers: tuple[LayerConfig, ...]
    final_norm: NormConfig
    has_tied_head: bool
    """Whether the embeddings serve as the head, in a file that has no head of its own."""
    embedding_scale: float = 1
    input_scale: float = 1
    """Unlike `embedding_scale`, it applies to a prompt's own embeddings too."""
    per_layer_embedding: PerLayerEmbeddingConfig | None = None
    logit_scale: float = 1
    logit_cap: float | None = None
    prefers_bfloat16: bool = False
    """Whether its activations are known to outgrow float16."""
    renames: tuple[tuple[str, str], ...] = ()
    """Parts of tensor names as some files spell them, each with the spelling that is declared."""
    unused: tuple[str, ...] = ()
    """How the names begin of tensors in the layers that a file may hold, and that are not read."""
    mtp: MtpConfig | None = None
    """The head that checkpoints of its family may hold."""
    draft_head: DraftHeadConfig | None = None
    """The one that is loaded with it: that head, or an EAGLE-3 head."""

    @property
    def blocks(self) -> list[BlockConfig]:
        return [block for layer in self.layers for block in layer if block]

    @property
    def embedding(self) -> TensorConfig:
        return TensorConfig("model.embed_tokens.weight", (self.vocab_size, self.hidden_size))

    @property
    def head(self) -> LinearConfig:
        linear = LinearConfig.one("lm_head", self.vocab_size, self.hidden_size)
        return replace(linear, channels=self.vocab_size)

    @cached_property
    def linears(self) -> list[LinearConfig]:
        """Those that an adapter may change: not the routers, the routed experts or a draft head."""
        stacked = {each.module for each in self.experts}
        weights = replace(self, draft_head=None).weights({"lm_head", *stacked})
        linears = (each for each in weights if isinstance(each, LinearConfig))
        return [each for each in linears if each.applies_adapters or not each.is_raw]

    @property
    def experts(self) -> list[ExpertsConfig]:
        return [each for each in self._layer_weights() if isinstance(each, ExpertsConfig)]

    @property
    def cache_specs(self) -> tuple[KVCacheSpec, ...]:
        specs = [spec for block in self.blocks if (spec := block.module.cache)]
        return (*specs, *(self.draft_head.cache_specs(specs) if self.draft_head else ()))

    def with_modules(self, change: Callable[[ModuleConfig], ModuleConfig]) -> Self:
        def changed(block: BlockConfig | None) -> BlockConfig | None:
            return replace(block, module=change(block.module)) if block else None

        return replace(self, layers=tuple(LayerConfig(*map(changed, each)) for each in self.layers))

    def with_room_for_drafts(self, count: int) -> Self:
        head = self.draft_head and replace(self.draft_head, max_drafts=count)
        decoder = self.with_modules(lambda module: module.with_room_for_drafts(count))
        return replace(decoder, draft_head=head)

    def declared_name(self, name: str) -> str:
        for stored, declared in self.renames:
            name = name.replace(stored, declared)
        return name

    def weights(self, stored_modules: Collection[str]) -> Iterator[TensorConfig | LinearConfig]:
        """All that a checkpoint with these modules must hold."""
        yield self.embedding
        if self.per_layer_embedding:
            yield from self.per_layer_embedding.weights()
        for weight in self._layer_weights():
            if isinstance(weight, ExpertsConfig):
                yield from weight.as_stored(stored_modules)
            else:
                yield weight
        yield self.final_norm.weight
        # An EXL2 file has a head of its own even where its config says that the head is tied.
        if not self.has_tied_head or "lm_head" in stored_modules:
            yield self.head

    def load(self, loader: Loader) -> Decoder:
        from exserve.engine.models.decoder import Decoder

        return self.draft_head.load(self, loader) if self.draft_head else Decoder(self, loader)

    def _layer_weights(self) -> Iterator[Weight]:
        for block in self.blocks:
            yield from block.weights()
        if self.draft_head:
            yield from self.draft_head.weights()


@dataclass(frozen=True)
class Architecture:
    """What the engine and `doctor` size any model by, whichever runner it is for."""

    vocab_size: int
    hidden_size: int
    context_len: int
    kv_cache_specs: Sequence[KVCacheSpec]
    """One for each layer that has a cache."""
    activation_width: int
    """A generous count of the temporary 16-bit numbers that a layer holds for each token."""
    largest_matrix: int
    """The elements of a layer's largest matrix, which a long step may dequantize."""
    decoder: DecoderConfig | None = None
    """Present if the native runner can run the model."""
    fallbacks: tuple[str, ...] = field(default=("transformers",), compare=False)
    """The runners that know a model which the native runner does not."""

    @property
    def draft_head(self) -> DraftHeadConfig | None:
        return self.decoder.draft_head if self.decoder else None

    @classmethod
    def of(cls, decoder: DecoderConfig) -> Self:
        widths = (
            sum(block.module.activation_width for block in layer if block)
            for layer in decoder.layers
        )
        linears = (each for each in decoder.linears if each != decoder.head)
        inputs = decoder.per_layer_embedding.width if decoder.per_layer_embedding else 0
        return cls(
            decoder.vocab_size,
            decoder.hidden_size,
            decoder.context_len,
            decoder.cache_specs,
            12 * decoder.hidden_size + max(widths) + 6 * inputs,
            max(sum(each.widths) * each.num_inputs for each in linears),
            decoder,
        )

    def per_rank(self, num_ranks: int) -> Self:
        """With the cache and the activations of one rank. Its `decoder` is still the whole."""
        if num_ranks == 1 or self.decoder is None:
            return self
        shard = self.decoder.with_modules(lambda module: module.per_rank(num_ranks))
        return replace(self.of(shard), decoder=self.decoder)
