"""The Triton kernels of linear attention, against the torch reference."""

from dataclasses import replace
from functools import lru_cache

import pytest
import torch

pytest.importorskip("triton")

from exserve.kernels.linear_attention import fused, reference
from exserve.kernels.linear_attention.params import GateProjection, LinearAttentionParams
from tests.kernels.batches import noise
from tests.kernels.recurrent import NEMOTRON, QWEN3_5, Row, random_weights, state_batch
from tests.support.devices import HAS_GPU, needs_gpu, relative_error

# The interpreter has no bf16, and is too slow for real sizes.
SMALL = LinearAttentionParams("gated_delta_net", 2, 4, 24, 20, 4, 1e-6)
LAYERS = {
    "qwen3_5": (QWEN3_5, torch.float16),
    "qwen3_next": (replace(QWEN3_5, num_heads=48, is_interleaved=True), torch.bfloat16),
    "nemotron": (NEMOTRON, torch.float16),
    "nemotron-9b": (replace(NEMOTRON, num_heads=128, value_size=80), torch.bfloat16),
}
if not HAS_GPU:
    LAYERS = {
        "qwen3_5": (SMALL, torch.float16),
        "qwen3_next": (replace(SMALL, is_interleaved=True), torch.float32),
        "nemotron": (replace(SMALL, kind="mamba2"), torch.float32),
    }
TOLERANCES = {torch.float32: 2e-4, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
NUM_PAGES = 14

DECODES = [
    Row(9, 1, 1, 2, snapshot=3, offset=1),
    Row(10, 1, -1, 1),
    Row(11, 1, -1, 4, snapshot=5, offset=1),
    Row(0, 1, 13, 13),
    Row(70, 1, 6, 6),
]
PREFILLS = [
    Row(0, 135, 12, 12, snapshot=7, offset=66),
    Row(5, 2, 8, 8, snapshot=9, offset=1),
    Row(7, 64, 10, 11),
]

# Outputs of padding tokens are never written, and the interpreter computes on whatever is there.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")
each_layer = pytest.mark.parametrize(("params", "dtype"), LAYERS.values(), ids=LAYERS)


def tolerance(params, dtype):
    """Mamba2's prefill has TF32 operands in float16, which a tensor core truncates."""
    return TOLERANCES[dtype] * (2 if dtype == torch.float16 and not params.is_delta_rule else 1)


@lru_cache(1)
def _used_pages(params, device):
    """Earlier sequences' states, with a gap after each. The last two pages hold NaN."""
    pages = torch.full((NUM_PAGES, params.state_size + 16), 7.0, device=device)
    batch = state_batch([Row(0, 8, page, page) for page in range(NUM_PAGES)], device)
    projected = noise(1, 8 * NUM_PAGES, params.projected_width, device=device, seed=2)
    weights = random_weights(params, device)
    reference.linear_attention(
        projected, projected, weights, pages, batch, params, None, pages.dtype
    )
    pages[-2:] = torch.nan
    return pages


def stale_cache(params, device):
    return _used_pages(params, device).clone()


def state_error(actual, expected, params):
    pairs = zip(*(reference.read_state(page, params) for page in (actual, expected)), strict=True)
    return sum(relative_error(*pair) for pair in pairs)


def check(params, dtype, rows, device, num_splits=1, fuses_gates=False, has_order=False):
    batch, weights = state_batch(rows, device, num_padding=2), random_weights(params, device)
    num_tokens, width = len(batch.positions), params.projected_width + params.gates_width
    parts_dtype = torch.float32 if num_splits > 1 else dtype
    projected = noise(num_splits, num_tokens, width, device=device, dtype=parts_dtype)
    gates, order = projected[..., params.projected_width :], None
    if fuses_gates:
        x = noise(num_tokens, 100, device=device, dtype=dtype, seed=3)
        weight = noise(params.gates_width, 100, device=device, dtype=dtype, seed=4) / 10
        gates = GateProjection(x, weight)
    if has_order:
        order = (torch.arange(params.value_width + 16) * 7 % params.value_width).int().to(device)

    def run(module):
        cache = stale_cache(params, device)
        pages = cache[:, : params.state_size]
        output = module.linear_attention(
            projected, gates, weights, pages, batch, params, order, dtype
        )
        return output[:-2], cache

    (output, cache), (expected, expected_cache) = run(fused), run(reference)
    assert output.dtype == dtype
    assert max(map(relative_error, output, expected)) < 2 * tolerance(params, dtype)
    assert not output.isnan().any()
    written = {row.target for row in rows} | {row.snapshot for row in rows if row.offset}
    for page, (actual, wanted) in enumerate(zip(cache, expected_cache, strict=True)):
        size = params.state_size if page in written else 0
        assert not size or state_error(actual, wanted, params) < tolerance(params, dtype)
        torch.testing.assert_close(actual[size:], wanted[size:], atol=0, rtol=0, equal_nan=True)


@each_layer
def test_decodes_and_draft_tokens(params, dtype, device):
    check(params, dtype, DECODES, device, num_splits=3, fuses_gates=params.is_delta_rule)


@each_layer
def test_a_mixed_batch_with_snapshots(params, dtype, device):
    check(params, dtype, DECODES + PREFILLS, device)


@each_layer
def test_outputs_come_in_the_order_asked_for(params, dtype, device):
    check(params, dtype, DECODES[-1:], device, num_splits=2, has_order=True)


@each_layer
def test_pending_updates_reach_whatever_reads_the_state_next(params, dtype, device):
    weights, caches = random_weights(params, device), [stale_cache(params, device) for _ in "ab"]
    steps = [[Row(8 + step, 1, 1, 1)] for step in range(params.max_pending + 3)]
    steps += [[Row(14, 1, 1, 2)], [Row(14, 2, 1, 1)], [Row(16, 1, 1, 1)]]
    for seed, rows in enumerate(steps):
        batch, width = state_batch(rows, device), params.projected_width + params.gates_width
        projected = noise(1, len(batch.positions), width, device=device, dtype=dtype, seed=seed)
        gates = projected[..., params.projected_width :]
        output, expected = (
            module.linear_attention(projected, gates, weights, cache, batch, params, None, dtype)
            for module, cache in zip((fused, reference), caches, strict=True)
        )
        assert relative_error(output, expected) < tolerance(params, dtype)
        assert state_error(caches[0][1], caches[1][1], params) < tolerance(params, dtype)
    assert caches[0][1, params.counts_start] == 1


def test_a_snapshot_at_the_end_of_a_prefill(device):
    check(*LAYERS["qwen3_5"], [Row(3, 6, 1, 1, snapshot=2, offset=6)], device, num_splits=2)


def test_a_run_of_one_token_stays_accurate(device):
    """Equal keys, full updates and no decay make the chunk's triangular system its hardest."""
    params, dtype = LAYERS["qwen3_5"]
    batch, weights = state_batch([Row(0, 130, 0, 0)], device), random_weights(params, device)
    projected = noise(1, 1, params.projected_width, device=device).repeat(1, 130, 1)
    gates = torch.full((1, 130, params.gates_width), 6.0, device=device, dtype=dtype)
    gates[..., params.dt_start :] = -10
    cache = stale_cache(params, device)
    output, expected = (
        module.linear_attention(projected, gates, weights, cache, batch, params, None, dtype)
        for module in (fused, reference)
    )
    assert relative_error(output, expected) < 2 * tolerance(params, dtype)


@needs_gpu
@each_layer
def test_a_graph_replays_another_batch(params, dtype):
    rows = DECODES + PREFILLS
    batch, weights = state_batch(rows, "cuda", num_padding=2), random_weights(params, "cuda")
    width = params.projected_width + params.gates_width
    projected = noise(1, len(batch.positions), width, device="cuda", dtype=dtype)
    gates, cache = projected[..., params.projected_width :], stale_cache(params, "cuda")

    def run(module, cache):
        pages = cache[:, : params.state_size]
        return module.linear_attention(projected, gates, weights, pages, batch, params, None, dtype)

    run(fused, cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = run(fused, cache)
    others = [Row(4, 1, 1, 1), Row(20, 150, 2, 3, snapshot=4, offset=3)]
    other = state_batch(others, "cuda", num_padding=len(rows))
    for name in "cu_seqlens_q", "seq_lens", "page_table":
        getattr(batch, name).copy_(getattr(other, name))
    expected_cache = cache.clone()
    graph.replay()
    expected = run(reference, expected_cache)
    assert relative_error(output[:151], expected[:151]) < tolerance(params, dtype)
    for actual, wanted in zip(cache[:-2], expected_cache[:-2], strict=True):
        assert state_error(actual, wanted, params) < tolerance(params, dtype)
