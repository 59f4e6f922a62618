"""A decoder with a draft head, whose cache it fills in every step, and the MTP head.

The head's input for a token is its embedding, and the decoder's hidden state of the token before.
So the head's keys depend on the same tokens as any layer's, and lie in the same pages. The latest
hidden states are kept as a recurrent state. Chunks, prefix hits, preemption, swaps and rejected
drafts then treat the head as they do the decoder, and know nothing of it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from exserve.engine.kv_cache.storage import LayerCache
from exserve.engine.layers.attention import Attention
from exserve.engine.layers.base import ForwardBatch, LinearConfig
from exserve.engine.models.architecture import DecoderConfig
from exserve.engine.models.base import Embeddings
from exserve.engine.models.decoder import Decoder
from exserve.engine.models.draft_heads import DraftHeadConfig, MtpConfig
from exserve.engine.models.loader import Loader
from exserve.kernels.linear import sum_partials

KEYS_LAYER, STATE_LAYER = -2, -1
"""The head's places among the cache's layers."""
NUM_COMMON_TOKENS = 2**16
"""A tokenizer numbers its tokens roughly by frequency, so the lowest ids make up most of a text."""


class DraftingDecoder(Decoder, ABC):
    def __init__(self, config: DecoderConfig, loader: Loader, head: DraftHeadConfig) -> None:
        super().__init__(config, loader)
        loader = loader.without_adapters()
        for weight in loader.weights.declared(config):
            if isinstance(weight, LinearConfig) and weight.modules[0].startswith(head.prefix):
                loader.weights.check_linear(weight)
        self.state_size, self._state_shape = head.hidden_norm.size, head.state_shape
        self._input_norms = loader.norm(head.embedding_norm), loader.norm(head.hidden_norm)
        self._projection = loader.linear(head.projection)
        self._attention = Attention(head.attention, loader)
        self._feed_forward_norm = loader.norm(head.feed_forward_norm)
        self._feed_forward = head.feed_forward.load(loader)
        self._output_norm = loader.norm(head.final_norm)
        self._lm_heads = []
        """Its own LM head, if it has one. A long one is cut after the common tokens."""
        if lm_head := head.lm_head:
            ids = torch.arange(lm_head.widths[0], device=self.device)
            if len(ids) >= config.vocab_size > 1.5 * NUM_COMMON_TOKENS:
                parts = ids[:NUM_COMMON_TOKENS], ids[NUM_COMMON_TOKENS:]
                self._lm_heads = [loader.linear(lm_head, [each]) for each in parts]
            else:
                self._lm_heads = [loader.linear(lm_head)]

    @property
    def num_common_tokens(self) -> int | None:
        """Unless it cannot predict those alone."""
        return NUM_COMMON_TOKENS if len(self._lm_heads) > 1 else None

    def state_pages(self, cache: Sequence[LayerCache]) -> Tensor:
        """As `shift_states` takes them."""
        pages = cache[STATE_LAYER].pages[:, : math.prod(self._state_shape)]
        return pages.view(len(pages), *self._state_shape)

    def __call__(
        self, batch: ForwardBatch, cache: Sequence[LayerCache], embeddings: Embeddings = ()
    ) -> Tensor:
        """Of the head only keys and values are computed. Its output would not be used.

        A prompt with images or embeddings gets no drafts, so the head need not see those.
        """
        keys, states = cache[KEYS_LAYER], cache[STATE_LAYER]
        hidden, own_states = self._hidden_and_states(batch, cache, embeddings)
        pages = self.state_pages(cache)
        previous = self.backend.shift_states(own_states, batch.groups[states.group], pages)
        _, x = self._enter(batch.token_ids, previous)
        self._attention.store(x, batch._replace(adapters=None), keys)
        return hidden

    def predict(
        self, batch: ForwardBatch, previous: Tensor, cache: LayerCache, only_common: bool
    ) -> tuple[Tensor, Tensor]:
        """The whole head. Returns the logits, and the next draft's `previous`.

        previous: [tokens, state size], the hidden state before each token. It may be overwritten.
        """
        ops, dtype, feed_forward = self.backend, self.dtype, self._feed_forward
        residual, x = self._enter(batch.token_ids, previous)
        delta = self._attention(x, batch, cache)
        x = ops.add_rms_norm(
            residual, delta, None, self._feed_forward_norm, feed_forward.order, dtype
        )
        delta = feed_forward(x, batch, None)
        normed = ops.add_rms_norm(residual, delta, None, self._output_norm, None, dtype)
        if lm_heads := self._lm_heads[: 1 if only_common else None]:
            parts = [sum_partials(each(ops.reorder(normed, each.order), None)) for each in lm_heads]
            logits = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        else:
            logits = self.logits(ops.reorder(normed, self._head.order))
        return self._leave(logits, residual, normed)

    @abstractmethod
    def _hidden_and_states(
        self, batch: ForwardBatch, cache: Sequence[LayerCache], embeddings: Embeddings
    ) -> tuple[Tensor, Tensor]:
        """The decoder's forward pass: its result, and each token's hidden state for the head."""

    @abstractmethod
    def _enter(self, token_ids: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The head's fp32 residual stream, and its attention's input."""

    def _leave(self, logits: Tensor, residual: Tensor, normed: Tensor) -> tuple[Tensor, Tensor]:
        return logits, normed


class MtpDecoder(DraftingDecoder):
    def __init__(self, config: DecoderConfig, loader: Loader, head: MtpConfig) -> None:
        super().__init__(config, loader, head)
        self._attention_norm = loader.norm(head.attention_norm)

    def _hidden_and_states(
        self, batch: ForwardBatch, cache: Sequence[LayerCache], embeddings: Embeddings
    ) -> tuple[Tensor, Tensor]:
        hidden, _ = self._forward(batch, cache, embeddings)
        return hidden, self.hidden_states(hidden)

    def _enter(self, token_ids: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        ops, residual = self.backend, torch.zeros_like(previous, dtype=torch.float32)
        x = ops.rms_norm_pair(self._embed(token_ids, ()), previous, self._input_norms, self.dtype)
        delta = self._projection(ops.reorder(x, self._projection.order), None)
        norm, order = self._attention_norm, self._attention.order
        return residual, ops.add_rms_norm(residual, delta, None, norm, order, self.dtype)
