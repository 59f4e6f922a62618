"""Batches over scattered pages, built as the runner builds them."""

import random
from dataclasses import replace

import torch

from exserve.engine.kv_cache.storage import KernelPages, LayerCache
from exserve.engine.layers.base import ForwardBatch
from exserve.engine.models.loader import Loader
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.input_batch import BatchShape, InputBatch
from exserve.engine.scheduling.output import ScheduledRequest


def scattered_batch(spans, page_size, device, num_padding=0):
    """`spans` gives each row's (start, number of tokens). Returns the batch and its page count."""
    needs = [-(-(start + count) // page_size) for start, count in spans]
    num_pages = sum(needs) + 1
    pages = iter(random.Random(0).sample(range(num_pages), num_pages))
    rows = [
        ScheduledRequest(0, start, [0] * count, (tuple(next(pages) for _ in range(need)),))
        for (start, count), need in zip(spans, needs, strict=True)
    ]
    return batch_of(rows, page_size, num_pages, device, num_padding), num_pages


def batch_of(rows, page_size, num_pages, device, num_padding=0):
    shape = BatchShape(*(count + num_padding for count in BatchShape.of(rows)))
    context_len = max(len(row.page_tables[0]) for row in rows) * page_size
    limits = EngineLimits(
        page_size, num_pages, context_len, shape.num_rows, shape.num_tokens, False
    )
    limits = replace(limits, verifies_drafts=any(row.draft_ids for row in rows))
    inputs = InputBatch(limits, [KernelPages(page_size, 1, 1, 1)], torch.device(device))
    return inputs.write(rows, shape).groups[0]


def decoder_logits(checkpoint, backend, dtype, spans, device):
    """One step over a cache of noise, in which all layers share a page table."""
    metadata, num_pages = scattered_batch(spans, backend.page_size, device)
    token_ids = torch.arange(len(metadata.positions), device=device) * 100 % 1000
    loader = Loader(checkpoint, backend, torch.device(device), dtype, context_len=192)
    cache = [
        LayerCache(
            noise(len(page), num_pages, *page.shape[1:], device=device, seed=seed).to(dtype), 0
        )
        for seed, spec in enumerate(checkpoint.architecture.kv_cache_specs)
        for page in [spec.meta_page(backend, dtype)]
    ]
    decoder = checkpoint.architecture.decoder.load(loader)
    return decoder.logits(decoder(ForwardBatch(token_ids, None, (metadata,)), cache))


def noise(*shape, device, dtype=torch.float16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
