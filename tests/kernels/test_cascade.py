from itertools import count

import pytest
import torch

from exserve.engine.runners import shared_prefixes
from exserve.engine.scheduling.output import ScheduledRequest
from exserve.kernels import reference
from exserve.kernels.metadata import AttentionParams
from tests.kernels.batches import batch_of, noise
from tests.support.devices import HAS_GPU, needs_gpu, relative_error

attention = pytest.importorskip("exserve.kernels.attention", exc_type=ImportError)
PAGE = attention.PAGE_SIZE


@pytest.fixture(autouse=True)
def _any_saving_counts(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_SAVING", 0)
    monkeypatch.setattr(shared_prefixes, "ROW_COST", 0)


def mixed_rows(num_sharing, num_shared_pages):
    """Two groups and a sequence with drafts across a page's end, among rows that share nothing."""
    pages = count()
    long, short = ([next(pages) for _ in range(size)] for size in (num_shared_pages, 1))

    def row(prefix, num_own, num_tokens=1):
        own = [next(pages) for _ in range(-(-(num_own + num_tokens) // PAGE))]
        return ScheduledRequest(0, len(prefix) * PAGE + num_own, [0] * num_tokens, (prefix + own,))

    last_draft = row([], 3 * PAGE + 1)
    rows = [row(short, 0), row([], 100), *(row(long, 31 * i % 90) for i in range(num_sharing))]
    rows += [last_draft._replace(start=last_draft.start - i) for i in (3, 2, 1, 0)]
    rows += [row(short, 400), row([], 0), row(long, 5, num_tokens=3)]
    return rows, next(pages)


def inputs(rows, num_pages, heads, kv_heads, size, device):
    batch = batch_of(rows, PAGE, num_pages, device, num_padding=2)
    queries = noise(len(batch.positions), heads, size, device=device)
    return queries, noise(2, num_pages, PAGE, kv_heads, size, device=device, seed=1), batch


def expected_output(queries, cache, rows, params):
    batch = batch_of(rows, PAGE, cache.shape[1], queries.device)
    return reference.attend(queries.float(), cache.float(), batch, params)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "cap", "num_sharing"),
    [
        (14, 2, 48, 3.0, 6),
        (8, 1, 256, None, 5),
        *([(32, 8, 128, None, 240), (32, 8, 128, None, 33), (3, 3, 64, 3.0, 70)] * HAS_GPU),
    ],
)
def test_groups_read_their_prefixes_together(heads, kv_heads, size, cap, num_sharing, device):
    num_shared_pages = 100 if HAS_GPU else 5
    rows, num_pages = mixed_rows(num_sharing, num_shared_pages)
    queries, cache, batch = inputs(rows, num_pages, heads, kv_heads, size, device)
    sinks = 4 + noise(heads, device=device, dtype=torch.float32, seed=2) if cap else None
    params = AttentionParams(0.2, cap, sinks=sinks)
    expected = expected_output(queries, cache, rows, params)
    nums_shared = [1, 0, *[num_shared_pages] * num_sharing, 2, 2, 2, 2, 1, 0, 0]
    assert (batch.shared_prefixes[0, : len(rows)] // PAGE).tolist() == nums_shared
    # The second member of a tile must not look its prefix up.
    batch.page_table[batch.shared_prefixes[2, 1], 0] = num_pages - 1
    actual = attention.attend(queries, cache, batch, params)
    assert max(map(relative_error, actual, expected)) < 2e-3


def with_drafts(row, num_drafts):
    return [
        row._replace(start=row.start - num_drafts + i, draft_ids=(0,) * i)
        for i in range(1 + num_drafts)
    ]


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "nums_drafts"),
    [
        (8, 2, 32, None, [3]),
        (3, 1, 48, None, [0, 6, 0, 1, 3]),
        (2, 1, 32, 70, [3, 1]),
        *([(32, 8, 128, None, [3] * 8), (16, 4, 256, None, [3, 2, 0, 16] * 9)] * HAS_GPU),
    ],
)
def test_a_token_and_its_drafts_read_their_keys_together(
    heads, kv_heads, size, window, nums_drafts, has_groups, device, monkeypatch
):
    """The drafts cross the end of a page, which may be that of a split too."""
    monkeypatch.setattr(shared_prefixes, "MIN_SAVING", 0 if has_groups else 2**30)
    pages, rows = count(2), []
    for number, num_drafts in enumerate(nums_drafts):
        table = [0, 1, *(next(pages) for _ in range(2 + number % 3))]
        last = ScheduledRequest(number, (len(table) - 1) * PAGE + number % 2, [0], (table,))
        rows += with_drafts(last, num_drafts)
    rows.append(ScheduledRequest(99, 0, [0] * 3, ([next(pages)],)))
    queries, cache, batch = inputs(rows, next(pages), heads, kv_heads, size, device)
    sinks = noise(heads, device=device, dtype=torch.float32, seed=2) if heads == 3 else None
    params = AttentionParams(0.2, window=window, sinks=sinks)
    expected = expected_output(queries, cache, rows, params)
    assert bool(batch.shared_prefixes.any()) == has_groups
    if not (window or has_groups):  # Only a tile's last row may look its keys up.
        is_read = batch.nums_later_drafts % attention.decode.MAX_RUN == 0
        assert not is_read.all()
        batch.page_table[~is_read, 0] = 1
    actual = attention.attend(queries, cache, batch, params)
    assert max(map(relative_error, actual, expected)) < 2e-3


def test_a_sliding_window_reads_no_shared_prefix(device):
    rows, num_pages = mixed_rows(2, 3)
    queries, cache, batch = inputs(rows, num_pages, 2, 1, 32, device)
    params = AttentionParams(0.2, window=70)
    actual = attention.attend(queries, cache, batch, params)
    assert max(map(relative_error, actual, expected_output(queries, cache, rows, params))) < 2e-3


@needs_gpu
def test_one_cuda_graph_serves_batches_with_and_without_groups():
    rows, num_pages = mixed_rows(40, 30)
    queries, cache, batch = inputs(rows, num_pages, 32, 8, 128, "cuda")
    params, groups = AttentionParams(0.2), batch.shared_prefixes.clone()
    expected = expected_output(queries, cache, rows, params)
    attention.attend(queries, cache, batch, params)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [attention.attend(queries, cache, batch, params) for _ in range(10)]
    for has_groups in 0, 1, 0, 1:
        batch.shared_prefixes.copy_(groups * has_groups)
        graph.replay()
        assert max(map(relative_error, outputs[0], expected)) < 2e-3
        real = slice(len(expected))
        assert all(torch.equal(output[real], outputs[0][real]) for output in outputs)
