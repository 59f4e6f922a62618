"""How large the cache, the context and a step may be."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import psutil
import torch

from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.kv_cache.manager import pages_for_sequence
from exserve.engine.kv_cache.sliding_window import SlidingWindowSpec
from exserve.engine.kv_cache.spec import CacheGroup
from exserve.engine.models.architecture import Architecture
from exserve.engine.models.base import Model
from exserve.engine.parallel.collectives import ALONE, Group
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.host_cache import num_staging_pages
from exserve.engine.runners.new_slots import ADAPTER_SLACK_BYTES
from exserve.engine.sampling.sampler import MAX_LOGPROB_ROWS
from exserve.engine.speculation.head import scratch_tokens
from exserve.errors import ModelLoadError
from exserve.kernels.backend import Backend
from exserve.kernels.gemm.layout import MAX_SCRATCH_BYTES

GPU_MEMORY_FRACTION = 0.9
FULL_GPU_MEMORY_FRACTION = 0.96
"""For a card that would otherwise be short of cache even with the smallest steps."""
CPU_CACHE_FRACTION = 0.1
GPU_SLACK_BYTES = 384 * 2**20
"""For CUDA graphs, cuBLAS's workspaces and kernels that load on first use."""
GPU_STEP_SIZES = ((256, 4096), (64, 1024), (16, 256))
"""Rows and prompt tokens. The first is the default, and the rest are for a card that is full."""
LARGE_GPU_BYTES, LARGE_GPU_STEP_SIZE = 64 * 2**30, (256, 8192)
"""A longer step reads each expert, or expands each matrix, half as often. With sliding windows it
would also hold more pages, so those models keep the default, as do any that would lose context."""
LONG_GRAPH_SIZES: tuple[int, ...] = (640, 768, 896, 1024)
"""A longer step keeps the device busy for longer than its launches take."""
FP8_GRAPH_SIZES = tuple(range(1280, 3073, 256))
"""With 8-bit activations that takes more tokens, since there are more launches and less work."""
CPU_STEP_SIZES = ((32, 256),)
_AMPLE_TOKENS = 8192
"""Steps shrink only to win a cache of this size, or of `cache_tokens`."""
_STATES_PER_ROW = 3
"""Where memory allows, recurrent states get this much beside the tokens, snapshots included."""


class Memory(NamedTuple):
    """A device's bytes."""

    free: int
    total: int
    held: int
    """By this process, weights included."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type == "cpu":
            memory = psutil.virtual_memory()
            return cls(memory.available, memory.total, psutil.Process().memory_info().rss)
        torch.cuda.empty_cache()
        # The gaps that loading left in the allocator's blocks will serve a step's temporaries.
        (free, total), held = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
        return cls(free + torch.cuda.memory_reserved(device) - held, total, held)


def choose_limits(
    model: Model, config: ModelConfig, min_chunk_size: int = 0, group: Group = ALONE
) -> EngineLimits:
    """Call this with the weights loaded: the cache gets the memory that they leave."""
    layout = model.cache_layout
    devices = [(Memory.of(device), num_bytes) for device, num_bytes in layout.page_bytes.items()]
    check_host_memory(config, psutil.virtual_memory().available)
    # Every rank chooses from all the ranks' devices, and so they choose alike.
    devices = [device for each in group.all_gather_object(devices) for device in each]
    on_cpu = model.device.type == "cpu"
    kernels = model.backend, model.dtype
    limits = limits_within(
        devices, model.architecture, layout.groups, config, *kernels, on_cpu, min_chunk_size
    )
    return replace(limits, max_loras=model.loras.slots.limits.num_slots if model.loras else 0)


def check_host_memory(config: ModelConfig, num_free_bytes: int) -> None:
    if config.host_cache and config.host_cache > num_free_bytes:
        raise ModelLoadError(
            f"host_cache is {config.host_cache / 2**30:.1f} GiB, but the host has "
            f"{num_free_bytes / 2**30:.1f} GiB free: lower it"
        )


def limits_within(
    devices: Sequence[tuple[Memory, int]],
    architecture: Architecture,
    groups: tuple[CacheGroup, ...],
    config: ModelConfig,
    backend: Backend,
    dtype: torch.dtype,
    on_cpu: bool,
    min_chunk_size: int = 0,
) -> EngineLimits:
    """devices: the memory of each, and the bytes that it holds of a page.

    min_chunk_size: the tokens of an image that has to be prefilled in one step.
    """
    context_len = choose_context_len(architecture, config)
    state_pages = sum(not group.spec.is_per_token for group in groups)
    wanted_tokens = config.cache_tokens or min(context_len, _AMPLE_TOKENS)
    wanted_pages = _pages_for(groups, wanted_tokens) + state_pages
    is_large = (
        not on_cpu
        and devices[0][0].total >= LARGE_GPU_BYTES
        and _is_native(architecture, config)
        and not any(isinstance(group.spec, SlidingWindowSpec) for group in groups)
    )
    choices = [
        (num_rows, max(num_tokens, min_chunk_size), GPU_MEMORY_FRACTION)
        for num_rows, num_tokens in step_sizes(config, on_cpu, is_large)
    ]
    if wanted_tokens <= _AMPLE_TOKENS:
        choices.append((*choices[-1][:2], FULL_GPU_MEMORY_FRACTION))
    for number, (max_batch_size, chunk_size, fraction) in enumerate(choices):
        step_bytes = _step_bytes(architecture, config, dtype, max_batch_size, chunk_size)
        graph_sizes = LONG_GRAPH_SIZES if is_large and chunk_size >= LARGE_GPU_STEP_SIZE[1] else ()
        if graph_sizes and backend.activation_bits == 8:  # Graphs have their own memory.
            graph_sizes += FP8_GRAPH_SIZES
            step_bytes += graph_sizes[-1] * architecture.activation_width * dtype.itemsize
            step_bytes += MAX_SCRATCH_BYTES
        rooms = [
            _cpu_room(memory, config)
            if on_cpu
            else _gpu_room(memory, config, fraction) - step_bytes - _staging_bytes(config, size)
            for memory, size in devices
        ]
        most_pages = min(int(room // size) for room, (_, size) in zip(rooms, devices, strict=True))
        num_scratch_pages = 0
        if architecture.draft_head:
            num_scratch_pages = _pages_for(groups, _scratch_tokens(config, backend, max_batch_size))
        most_pages -= num_scratch_pages
        if not config.cache_tokens:  # Sliding windows need less for one long sequence.
            num_tokens = context_len if is_large and number == 0 else wanted_tokens
            wanted_pages = pages_for_sequence(groups, num_tokens, chunk_size)
        if most_pages >= wanted_pages:
            break

    def pages_for_one(num_tokens: int) -> int:
        return pages_for_sequence(groups, num_tokens, chunk_size)

    if most_pages < pages_for_one(1):
        raise ModelLoadError(
            "The weights leave no memory for a cache: raise memory_fraction or tensor_parallel, "
            "lower max_batch_size and chunk_size if you set them, or use a smaller model"
        )
    pages_for = partial(_pages_for, groups)
    if config.cache_tokens is None:
        token_pages = max_batch_size * pages_for(context_len)
    elif wanted_pages > most_pages:
        most_tokens = _most_tokens(pages_for, most_pages - state_pages, config.cache_tokens)
        raise ModelLoadError(
            f"cache_tokens is {config.cache_tokens:,}, but the memory has room for "
            f"{most_tokens:,}: lower it, or leave it out"
        )
    else:
        token_pages = pages_for(config.cache_tokens)
        context_len = _most_tokens(pages_for, token_pages, context_len)
    num_pages = min(most_pages, token_pages + _STATES_PER_ROW * max_batch_size * state_pages)
    cache_tokens = _most_tokens(pages_for, min(token_pages, num_pages), 2**40)
    return EngineLimits(
        page_size=max(cache_tokens // num_pages, 1),
        num_pages=num_pages,
        context_len=_most_tokens(pages_for_one, num_pages, context_len),
        max_batch_size=max_batch_size,
        chunk_size=chunk_size,
        overlaps=backend.is_async,
        long_graph_sizes=graph_sizes,
        verifies_drafts=config.speculation is not None,
        groups=groups,
        num_host_pages=_num_host_pages(config, sum(size for _, size in devices)),
        num_scratch_pages=num_scratch_pages,
    )


def _scratch_tokens(config: ModelConfig, backend: Backend, max_batch_size: int) -> int:
    assert config.speculation
    num_rows = min(config.speculation.max_batch_size, max_batch_size)
    return num_rows * scratch_tokens(backend.page_size)


def _num_host_pages(config: ModelConfig, page_bytes: int) -> int:
    if config.host_cache and config.host_cache < page_bytes:
        raise ModelLoadError(
            f"host_cache is less than one page of the cache, which takes {page_bytes / 2**20:.1f} "
            "MiB: raise it, or leave it out"
        )
    return (config.host_cache or 0) // page_bytes


def _staging_bytes(config: ModelConfig, page_bytes: int) -> int:
    return 2 * num_staging_pages(page_bytes) * page_bytes if config.host_cache else 0


class Savings(NamedTuple):
    """Ways to leave more of a GPU for the cache, each taken only where room is short."""

    offloads_embeddings: bool = False
    """They stay in host memory. A step reads only its own tokens' rows, so that costs little."""
    is_compact: bool = False
    """Quantized weights take a smaller layout, whose GEMMs are slower."""

    @classmethod
    def choose(cls, checkpoint: Checkpoint, config: ModelConfig, memory: Memory) -> Self:
        """`memory` is the GPU's before the load."""
        weights, architecture = checkpoint.weights, checkpoint.architecture
        head = architecture.draft_head
        names = ("model.layers.", "lm_head.", *([head.prefix] if head else []))
        taken = sum(
            weights.loaded_bytes(name) for name in weights.tensors if name.startswith(names)
        )
        taken //= config.tensor_parallel
        left = _gpu_room(memory, config, GPU_MEMORY_FRACTION) - taken
        embeddings = 2 * architecture.vocab_size * architecture.hidden_size
        is_packed = weights.is_packed_embedding("model.embed_tokens.weight")
        can_offload = "lm_head" in weights.modules and not is_packed
        return cls(can_offload and embeddings > left / 4, left < taken / 4)


def choose_context_len(architecture: Architecture, config: ModelConfig) -> int:
    """A small cache may cut it further."""
    return min(architecture.context_len, config.max_seq_len or architecture.context_len)


def step_sizes(config: ModelConfig, on_cpu: bool, is_large: bool = False) -> list[tuple[int, int]]:
    """The choices, largest first, of the most rows in a step and the most prompt tokens."""
    on_gpu = (LARGE_GPU_STEP_SIZE, *GPU_STEP_SIZES) if is_large else GPU_STEP_SIZES
    return [
        (config.max_batch_size or max_batch_size, config.chunk_size or chunk_size)
        for max_batch_size, chunk_size in (CPU_STEP_SIZES if on_cpu else on_gpu)
    ]


def _is_native(architecture: Architecture, config: ModelConfig) -> bool:
    """Whether our own kernels do the matmuls."""
    is_ours = "exllamav2" not in (config.matmul, config.runner) and config.gpus_per_replica == 1
    return is_ours and architecture.decoder is not None


def _cpu_room(memory: Memory, config: ModelConfig) -> float:
    if config.memory_fraction:
        return min(memory.free, memory.total * config.memory_fraction - memory.held)
    return memory.free * (1 if config.cache_tokens else CPU_CACHE_FRACTION)


def _gpu_room(memory: Memory, config: ModelConfig, default_fraction: float) -> float:
    share: float = min(1, config.ray_actor_options.get("num_gpus") or 1)
    fraction = config.memory_fraction or (
        default_fraction if share == 1 else GPU_MEMORY_FRACTION * share
    )
    slack = GPU_SLACK_BYTES + (ADAPTER_SLACK_BYTES if config.has_lora_slots else 0)
    return min(memory.free, memory.total * fraction - memory.held) - slack


def _pages_for(groups: Sequence[CacheGroup], num_tokens: int) -> int:
    """Enough for this many tokens, however they are divided among sequences. States are apart."""
    return sum(-(-num_tokens // size) for spec, size in groups if spec.is_per_token)


def _most_tokens(pages_for: Callable[[int], int], num_pages: int, limit: int) -> int:
    return bisect_right(range(1, limit + 1), num_pages, key=pages_for)


def _step_bytes(
    architecture: Architecture,
    config: ModelConfig,
    dtype: torch.dtype,
    max_batch_size: int,
    chunk_size: int,
) -> int:
    """A generous bound on the temporaries of the largest step."""
    activations = (max_batch_size + chunk_size) * architecture.activation_width * dtype.itemsize
    logits = max(max_batch_size, MAX_LOGPROB_ROWS) * architecture.vocab_size * 20
    # A long step dequantizes a matrix for cuBLAS. Our kernels do so in slices.
    scratch = 2 * architecture.largest_matrix
    if config.matmul == "exllamav2" or max_batch_size > MAX_LOGPROB_ROWS:
        scratch += 2 * architecture.vocab_size * architecture.hidden_size
    if _is_native(architecture, config):
        scratch = min(scratch, MAX_SCRATCH_BYTES)
    return activations + logits + scratch
