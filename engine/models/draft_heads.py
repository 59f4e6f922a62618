"""What draft heads declare, as plain data: multi-token prediction (MTP) and EAGLE-3.

A head is one more layer. From a token's embedding and the decoder's hidden state before it, it
predicts the next token.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from exserve.engine.kv_cache.full_attention import FullAttentionSpec
from exserve.engine.kv_cache.recurrent_state import RecurrentStateSpec
from exserve.engine.kv_cache.spec import KVCacheSpec
from exserve.engine.layers.attention import AttentionConfig
from exserve.engine.layers.base import LinearConfig, ModuleConfig, NormConfig, TensorConfig, Weight
from exserve.engine.layers.mlp import MLPConfig

if TYPE_CHECKING:
    from exserve.engine.models.architecture import DecoderConfig
    from exserve.engine.models.decoder import Decoder
    from exserve.engine.models.loader import Loader


class _LoneKeysSpec(FullAttentionSpec):
    sets_group_size = False


class _LoneStateSpec(RecurrentStateSpec):
    sets_group_size = False


@dataclass(frozen=True, kw_only=True)
class DraftHeadConfig(ABC):
    name: ClassVar[str]
    prefix: ClassVar[str]
    """How the names of its tensors begin, among the decoder's."""

    embedding_norm: NormConfig
    hidden_norm: NormConfig
    projection: LinearConfig
    attention: AttentionConfig
    feed_forward_norm: NormConfig
    feed_forward: ModuleConfig
    final_norm: NormConfig
    lm_head: LinearConfig | None = None
    """Without one it uses the decoder's."""
    max_drafts: int = 0

    @property
    def state_shape(self) -> tuple[int, int]:
        """The hidden states before a token, after it, and after each of its drafts."""
        return 2 + self.max_drafts, self.hidden_norm.size

    def weights(self) -> Iterator[Weight]:
        yield self.projection
        norms = self.embedding_norm, self.hidden_norm, self.feed_forward_norm, self.final_norm
        yield from (each.weight for each in norms)
        yield from self.attention.weights()
        yield from self.feed_forward.weights()
        if self.lm_head:
            yield self.lm_head

    def roundable(self) -> list[LinearConfig]:
        """The matrices that `quantize_head` rounds: not experts, of which a draft reads few."""
        linears = [self.attention.qkv, self.attention.output]
        if isinstance(self.feed_forward, MLPConfig):
            linears += [self.feed_forward.gate_up, self.feed_forward.down]
        return [*linears, self.lm_head] if self.lm_head else linears

    def cache_specs(self, others: Sequence[KVCacheSpec]) -> tuple[KVCacheSpec, KVCacheSpec]:
        """Of its keys and of its hidden states. Each joins the decoder's cache groups if it can."""
        heads = self.attention.num_kv_heads, self.attention.head_size
        keys = FullAttentionSpec(*heads)
        own = _LoneStateSpec(math.prod(self.state_shape), self.max_drafts)
        states = (e for e in others if isinstance(e, RecurrentStateSpec) and e.size >= own.size)
        return keys if keys in others else _LoneKeysSpec(*heads), next(states, own)

    @abstractmethod
    def load(self, decoder: DecoderConfig, loader: Loader) -> Decoder:
        """The decoder, with this head."""


@dataclass(frozen=True, kw_only=True)
class MtpConfig(DraftHeadConfig):
    """Its projection takes the two norms' outputs, the embedding's first, to an ordinary layer."""

    name = "MTP"
    prefix = "mtp."

    attention_norm: NormConfig

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield self.attention_norm.weight

    def roundable(self) -> list[LinearConfig]:
        return [self.projection, *super().roundable()]

    def load(self, decoder: DecoderConfig, loader: Loader) -> Decoder:
        from exserve.engine.models.mtp import MtpDecoder

        return MtpDecoder(decoder, loader, self)


class Eagle3AttentionConfig(AttentionConfig):
    """It reads the two norms' outputs side by side, the embedding's first."""

    @property
    def qkv(self) -> LinearConfig:
        return replace(super().qkv, num_inputs=2 * self.hidden_size)


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(DraftHeadConfig):
    """Its projection makes one hidden state of several of the decoder's.

    Those are not normed, and have outliers, so the projection is never rounded.
    """

    name = "EAGLE-3"
    prefix = "eagle3."

    layer_ids: tuple[int, ...]
    """It reads the residual stream as that enters these layers. If empty, the usual three."""
    projection_norms: tuple[NormConfig, ...]
    """If it has any: one for all of the projection's input, or one for each layer's part."""
    embedding: TensorConfig | None
    """Without one it uses the decoder's."""
    id_offsets: str | None
    """With a reduced vocabulary, the tensor of what is added to its ids to give the decoder's."""
    norms_residual: bool
    """Its residual stream starts from the normed hidden state."""
    norms_output: bool
    """The hidden state for its next draft is taken after the final norm."""

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield from (each.weight for each in self.projection_norms)
        if self.embedding:
            yield self.embedding

    def load(self, decoder: DecoderConfig, loader: Loader) -> Decoder:
        from exserve.engine.models.eagle3 import Eagle3Decoder

        return Eagle3Decoder(decoder, loader, self)
