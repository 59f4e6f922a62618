"""How a GPU's memory is shared between the steps and the cache."""

from dataclasses import replace

import pytest
import torch

from exserve.config import ModelConfig
from exserve.engine.kv_cache.storage import KVCacheLayout
from exserve.engine.runners.cuda_graphs import graph_shapes
from exserve.engine.runners.memory import Memory, limits_within
from exserve.kernels.backend import Backend
from tests.checkpoint.support import refusal
from tests.support.families import llama_of_size

GIB = 2**30
LLAMA_8B = llama_of_size(4096, 14336, num_layers=32, num_heads=32)
LLAMA_70B = llama_of_size(8192, 28672, num_layers=80, num_heads=64)


def limits(architecture, held_gib, card_gib, num_gpus=1, settings=()):
    """The sizes are of each card."""
    config, backend = ModelConfig(model="m", **dict(settings)), Backend(page_size=64)
    backend = replace(backend, activation_bits=config.activation_bits or 16)
    specs, meta = architecture.kv_cache_specs, torch.device("meta")
    layout = KVCacheLayout(specs, [meta] * len(specs), backend, torch.half)
    held, total = int(held_gib * GIB), int(card_gib * GIB)
    devices = [(Memory(total - held, total, held), layout.page_bytes[meta] // num_gpus)] * num_gpus
    return limits_within(
        devices, architecture, layout.groups, config, backend, torch.half, on_cpu=False
    )


def test_a_roomy_card_takes_the_largest_steps():
    chosen = limits(LLAMA_8B, 5, 24)
    assert (chosen.max_batch_size, chosen.chunk_size) == (256, 4096)


@pytest.mark.parametrize(
    ("settings", "chunk_size"),
    [({}, 8192), ({"chunk_size": 2048}, 2048), ({"matmul": "exllamav2"}, 4096)],
    ids=str,
)
def test_a_large_card_takes_longer_steps_on_our_own_kernels(settings, chunk_size):
    assert limits(LLAMA_8B, 5, 80, 1, settings).chunk_size == chunk_size


@pytest.mark.parametrize(
    ("architecture", "held_gib", "settings"),
    [(LLAMA_8B, 5, {"ray_actor_options": {"num_gpus": 0.125}}), (LLAMA_70B, 38, {})],
    ids=["a share of the card", "70B"],
)
def test_longer_steps_never_cost_context(architecture, held_gib, settings):
    case = architecture, held_gib, 80, 1
    chosen, shorter = limits(*case, settings), limits(*case, settings | {"chunk_size": 4096})
    assert chosen.context_len == shorter.context_len > 8192


@pytest.mark.parametrize("case", [(LLAMA_8B, 5, 8), (LLAMA_70B, 18.3, 23.6, 2)], ids=["8B", "70B"])
def test_a_full_card_takes_smaller_steps_to_keep_a_cache(case):
    chosen = limits(*case)
    assert chosen.chunk_size < 4096
    assert chosen.context_len >= 4096


def test_a_card_that_is_full_is_used_further_unless_a_fraction_was_set():
    assert limits(LLAMA_70B, 19.3, 23.6).context_len >= 4096
    assert limits(LLAMA_70B, 19.3, 23.6, settings={"memory_fraction": 0.9}).context_len < 4096


def test_step_sizes_that_were_set_are_kept():
    assert limits(LLAMA_8B, 5, 8, settings={"max_batch_size": 100}).max_batch_size == 100
    message = refusal(limits, LLAMA_8B, 6, 8, 1, {"chunk_size": 4096})
    assert "leave no memory for a cache" in message


@pytest.mark.parametrize("settings", [{"adapters": {"a": "a"}}, {"max_batch_size": 1024}], ids=str)
def test_what_takes_more_memory_leaves_less_cache(settings):
    assert limits(LLAMA_8B, 5, 24, 1, settings).num_pages < limits(LLAMA_8B, 5, 24).num_pages


@pytest.mark.parametrize(
    ("card_gib", "bits", "most_tokens"),
    [(24, 16, 512), (24, 8, 512), (80, 16, 1024), (80, 8, 3072)],
)
def test_only_a_large_card_has_graphs_of_long_steps(card_gib, bits, most_tokens):
    own = limits(LLAMA_8B, 5, card_gib, 1, {"chunk_size": 8192, "activation_bits": bits})
    shapes = graph_shapes(own, True)
    assert max(shape.num_tokens for shape in shapes) == most_tokens
