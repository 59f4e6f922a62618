"""How large the cache, the context and a step may be."""

import psutil
import torch

from exserve.config import ModelConfig
from exserve.engine.model.decoder import Decoder
from exserve.engine.runners.base import Capacity
from exserve.engine.runners.native import MAX_SCORED_ROWS
from exserve.errors import ModelLoadError

GPU_MEMORY_FRACTION = 0.9
CPU_CACHE_FRACTION = 0.1
GPU_SLACK_BYTES = 384 * 2**20
"""For CUDA graphs, cuBLAS's workspaces and kernels that load on first use."""


def choose_capacity(decoder: Decoder, config: ModelConfig, context_len: int) -> Capacity:
    """Call this with the weights loaded: the cache gets the memory that they leave."""
    on_cpu, page_size = decoder.device.type == "cpu", decoder.kernels.page_size
    max_batch_size = config.max_batch_size or (32 if on_cpu else 256)
    chunk_size = config.chunk_size or (256 if on_cpu else 4096)

    step_bytes = _step_bytes(decoder, max_batch_size, chunk_size)
    room = _cpu_room(config) if on_cpu else _gpu_room(decoder.device, config) - step_bytes
    page_bytes = decoder.new_cache(1, torch.device("meta")).nbytes
    most_pages = int(room // page_bytes)
    if most_pages < 1:
        raise ModelLoadError(
            "The weights leave no memory for a cache: raise memory_fraction, lower max_batch_size "
            "and chunk_size, or use a smaller model"
        )
    if config.cache_tokens is None:
        num_pages = min(most_pages, max_batch_size * -(-context_len // page_size))
    elif (num_pages := -(-config.cache_tokens // page_size)) > most_pages:
        raise ModelLoadError(
            f"cache_tokens is {config.cache_tokens:,}, but the memory has room for "
            f"{most_pages * page_size:,}: lower it, or leave it out"
        )
    return Capacity(
        page_size=page_size,
        num_pages=num_pages,
        context_len=min(context_len, num_pages * page_size),
        max_batch_size=max_batch_size,
        chunk_size=chunk_size,
        overlaps=decoder.kernels.is_async,
    )


def _cpu_room(config: ModelConfig) -> float:
    memory = psutil.virtual_memory()
    if config.memory_fraction:
        allowed = memory.total * config.memory_fraction - psutil.Process().memory_info().rss
        return min(memory.available, allowed)
    return memory.available * (1 if config.cache_tokens else CPU_CACHE_FRACTION)


def _gpu_room(device: torch.device, config: ModelConfig) -> float:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share: float = min(1, config.ray_actor_options.get("num_gpus") or 1)
    fraction = config.memory_fraction or GPU_MEMORY_FRACTION * share
    return min(free, total * fraction - torch.cuda.memory_reserved(device)) - GPU_SLACK_BYTES


def _step_bytes(decoder: Decoder, max_batch_size: int, chunk_size: int) -> int:
    """A generous bound on the temporaries of the largest step."""
    shape = decoder.architecture
    token_width = (
        12 * max(shape.hidden_size, shape.num_heads * shape.head_size) + 4 * shape.mlp_size
    )
    activations = (max_batch_size + chunk_size) * token_width * decoder.dtype.itemsize
    logits = max(max_batch_size, MAX_SCORED_ROWS) * shape.vocab_size * 20
    decoded_matrices = (shape.vocab_size + 2 * shape.mlp_size) * shape.hidden_size * 2
    return activations + logits + decoded_matrices
