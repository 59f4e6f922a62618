"""The same measure of quality, on ExLlamaV2's own model and caches."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.caching.quality import Passage, Predict, compare

_BLOCK = 512
"""It quantizes whole blocks of numbers, which may reach past the last token."""


def measure(folder: Path, passages: Sequence[Passage]) -> Iterator[list[str]]:
    import exllamav2 as stock

    config = stock.ExLlamaV2Config(str(folder))
    config.no_sdpa = True  # Its fallback without flash-attn, which in 0.3.2 is not causal.
    model = stock.ExLlamaV2(config)
    model.load()
    size = -(-max(map(len, passages)) // _BLOCK) * _BLOCK
    caches = {
        "ExLlamaV2 FP16": stock.ExLlamaV2Cache(model, max_seq_len=size),
        "ExLlamaV2 Q8": _reading_back(stock.ExLlamaV2Cache_Q8(model, max_seq_len=size)),
        "ExLlamaV2 Q4": _reading_back(stock.ExLlamaV2Cache_Q4(model, max_seq_len=size)),
    }
    torch.cuda.synchronize()  # The model runs on a stream of its own.
    yield from compare({name: _predictor(model, each) for name, each in caches.items()}, passages)


def _reading_back(cache: Any) -> Any:
    """Attention reads a 16-bit scratch copy, just after the store. Refill that from the codes."""
    store = cache.store_kv_state

    def store_and_read(layer: int, batch_size: int, offset: int, width: int) -> None:
        store(layer, batch_size, offset, width)
        cache.get_kv_state(layer, batch_size, 0, offset + width)

    cache.store_kv_state = store_and_read
    return cache


def _predictor(model: Any, cache: Any) -> Predict:
    def predict(passage: Passage) -> Tensor:
        cache.reset()
        logits: Tensor = model.forward(torch.tensor([passage]), cache)
        return logits[0, :, : model.config.vocab_size]

    return predict
