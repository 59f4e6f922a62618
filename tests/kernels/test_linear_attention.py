"""The GPU kernels of linear attention, against the torch reference."""

import re
from dataclasses import replace
from functools import lru_cache

import pytest
import torch

pytest.importorskip("triton")

from exserve.kernels.hopper import delta_net
from exserve.kernels.linear_attention import fused, reference
from exserve.kernels.linear_attention.params import GateProjection, LinearAttentionParams
from tests.kernels.batches import noise
from tests.kernels.recurrent import NEMOTRON, QWEN3_5, Row, random_weights, state_batch, with_drafts
from tests.support.devices import HAS_GPU, needs_gpu, relative_error
from tests.support.nvrtc import compiler_report

# The interpreter has no bf16, and is too slow for real sizes.
SMALL = LinearAttentionParams("gated_delta_net", 2, 4, 24, 20, 4, 1e-6)
LAYERS = {
    "qwen3_5": (QWEN3_5, torch.float16),
    "qwen3_next": (replace(QWEN3_5, num_heads=48, is_interleaved=True), torch.bfloat16),
    "always-triton": (replace(QWEN3_5, conv_size=3), torch.float16),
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
NUM_PAGES, USED = 14, 8
HIDDEN = 1024 if HAS_GPU else 100

DECODES = [*with_drafts(USED, 1, 2, snapshot=3, offset=1), Row(0, 1, 13), Row(USED, 1, 6)]
PREFILLS = [
    Row(0, 135, 12, snapshot=7, offset=66),
    Row(USED, 2, 8, snapshot=9, offset=1),
    Row(USED, 64, 10),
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
    batch = state_batch([Row(0, USED, page) for page in range(NUM_PAGES)], device)
    projected = noise(1, USED * NUM_PAGES, params.projected_width, device=device, seed=2)
    weights = random_weights(params, device)
    reference.linear_attention(
        projected, projected, weights, pages, batch, params, None, pages.dtype
    )
    pages[-2:] = torch.nan
    return pages


def stale_cache(params, device):
    return _used_pages(params, device).clone()


def state_error(actual, expected, position, params):
    states = (reference.read_state(page, position, params) for page in (actual, expected))
    return sum(relative_error(*pair) for pair in zip(*states, strict=True))


def written_states(rows):
    """Each one's page and position."""
    snapshots = [(row.snapshot, row.start + row.offset) for row in rows if row.offset]
    return [(row.page, row.start + row.count) for row in rows] + snapshots


def gate_weight(params, dtype, device):
    return noise(params.gates_width, HIDDEN, device=device, dtype=dtype, seed=4) / HIDDEN**0.5


def check(params, dtype, rows, device, num_splits=1, fuses_gates=False, has_order=False):
    params = replace(params, max_drafts=sum(row.is_draft for row in rows))
    batch, weights = state_batch(rows, device, num_padding=2), random_weights(params, device)
    num_tokens, width = len(batch.positions), params.projected_width + params.gates_width
    parts_dtype = torch.float32 if num_splits > 1 else dtype
    projected = noise(num_splits, num_tokens, width, device=device, dtype=parts_dtype)
    gates, order = projected[..., params.projected_width :], None
    if fuses_gates:
        x = noise(num_tokens, HIDDEN, device=device, dtype=dtype, seed=3)
        gates = GateProjection(x, gate_weight(params, dtype, device))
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
    for page, position in (written := written_states(rows)):
        error = state_error(cache[page], expected_cache[page], position, params)
        assert error < tolerance(params, dtype)
    for page, (actual, wanted) in enumerate(zip(cache, expected_cache, strict=True)):
        size = params.state_size if page in dict(written) else 0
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


def check_steps(params, dtype, steps, device, fuses_gates=False):
    """All of one sequence, in page 1. Returns that page."""
    weights, caches = random_weights(params, device), [stale_cache(params, device) for _ in "ab"]
    for seed, rows in enumerate(steps):
        batch, width = state_batch(rows, device), params.projected_width + params.gates_width
        projected = noise(1, len(batch.positions), width, device=device, dtype=dtype, seed=seed)
        gates = projected[..., params.projected_width :]
        if fuses_gates:
            gates = GateProjection(projected[0, :, :HIDDEN], gate_weight(params, dtype, device))
        output, expected = (
            module.linear_attention(projected, gates, weights, cache, batch, params, None, dtype)
            for module, cache in zip((fused, reference), caches, strict=True)
        )
        assert relative_error(output, expected) < tolerance(params, dtype)
        for page, position in written_states(rows):
            error = state_error(caches[0][page], caches[1][page], position, params)
            assert error < tolerance(params, dtype)
    return caches[0][1]


@each_layer
def test_pending_updates_reach_whatever_reads_the_state_next(params, dtype, device):
    steps = [[Row(USED + step, 1, 1)] for step in range(params.max_pending + 3)]
    steps += [[Row(14, 2, 1)], [Row(16, 1, 1)]]
    assert check_steps(params, dtype, steps, device)[params.counts_start] == 1


@each_layer
def test_accepted_drafts_reach_whatever_reads_the_state_next(params, dtype, device):
    """Some, all and none are accepted, before more drafts, plain decodes and a prefill."""
    steps = [[Row(8, 1, 1)], with_drafts(9, 1, 5), with_drafts(14, 1, 2), [Row(17, 1, 1)]]
    steps += [with_drafts(18, 1, 1), [Row(19, 1, 1)], with_drafts(20, 1, 5)]
    steps += [[Row(25, 2, 1, snapshot=2, offset=1)], [Row(27, 1, 1)]]
    check_steps(replace(params, max_drafts=5), dtype, steps, device, params.is_delta_rule)


def test_a_snapshot_at_the_end_of_a_prefill(device):
    check(*LAYERS["qwen3_5"], [Row(USED, 6, 1, snapshot=2, offset=6)], device, num_splits=2)


def test_a_run_of_one_token_stays_accurate(device):
    """Equal keys, full updates and no decay make the chunk's triangular system its hardest."""
    params, dtype = LAYERS["qwen3_5"]
    batch, weights = state_batch([Row(0, 130, 0)], device), random_weights(params, device)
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
    rows, params = DECODES + PREFILLS, replace(params, max_drafts=2)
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
    others = [Row(USED + 2, 1, 1), Row(USED, 150, 2, snapshot=4, offset=3)]
    other = state_batch(others, "cuda", num_padding=len(rows))
    for name in "cu_seqlens_q", "seq_lens", "page_table":
        getattr(batch, name).copy_(getattr(other, name))
    expected_cache = cache.clone()
    graph.replay()
    expected = run(reference, expected_cache)
    assert relative_error(output[:151], expected[:151]) < tolerance(params, dtype)
    for page, position in (written := written_states(others)):
        error = state_error(cache[page], expected_cache[page], position, params)
        assert error < tolerance(params, dtype)
    others = [page for page in range(NUM_PAGES) if page not in dict(written)]
    torch.testing.assert_close(
        cache[others], expected_cache[others], atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("max_drafts", [0, 3])
@pytest.mark.parametrize(("num_gate_inputs", "dtype"), [(4096, torch.float32), (0, torch.bfloat16)])
def test_the_cuda_kernel_compiles_without_spills(max_drafts, num_gate_inputs, dtype):
    params = replace(QWEN3_5, max_drafts=max_drafts)
    macros = delta_net.macros(params, num_gate_inputs, dtype, torch.bfloat16, torch.bfloat16)
    report = compiler_report("delta_net", macros)
    assert " 0 bytes spill stores" in report
    assert not re.search(r"ignored|warning", report)
