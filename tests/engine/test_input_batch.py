import random
from array import array
from itertools import count

import numpy as np
import pytest
import torch

from exserve.engine.kv_cache.full_attention import FullPageTable
from exserve.engine.kv_cache.pool import PagePool
from exserve.engine.kv_cache.sliding_window import WindowPageTable
from exserve.engine.kv_cache.spec import PrefixHit
from exserve.engine.kv_cache.storage import KernelPages
from exserve.engine.runners import input_batch
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.input_batch import InputBatch
from exserve.engine.runners.page_tables import PageTables
from exserve.engine.scheduling.output import ScheduledRequest, UnverifiedDrafts
from tests.support.devices import on_each_device

PLAIN = KernelPages(64, 1, 1, 1)


def new_inputs(groups, context_len, device="cpu", max_rows=64):
    limits = EngineLimits(64, 10**6, context_len, max_rows, 64, False)
    return InputBatch(limits, groups, torch.device(device))


@on_each_device
@pytest.mark.parametrize("extra_words", [8, 2**15])
def test_the_devices_tables_follow_rows_that_come_move_grow_and_go(
    extra_words, device, monkeypatch
):
    monkeypatch.setattr(input_batch, "_EXTRA_WORDS", extra_words)
    groups = [KernelPages(4, 1, 1, 1), None, KernelPages(4, 3, 2, 13)]
    inputs, rng, pages = new_inputs(groups, 150, device), random.Random(0), count()
    sequences = {}
    for _ in range(150):
        rows = []
        for request_id in (
            rng.sample(range(6), rng.randrange(7)) if rng.random() < 0.5 else range(6)
        ):
            start, tables = sequences.get(request_id, (150, None))
            if start > 140 or rng.random() < 0.05:  # It is new, or was preempted.
                start, tables = rng.randrange(100), ((), ())
            num_tokens, num_drafts = rng.choice([(1, 0), (1, 0), (1, 2), (7, 0)])
            end = start + num_tokens + num_drafts
            first, second = tables = tuple(
                table + tuple(next(pages) for _ in range(len(table) * size, end, size))
                for table, size in zip(tables, (4, 12), strict=True)
            )
            sequences[request_id] = start + num_tokens, tables
            rows += [
                ScheduledRequest(
                    request_id, start + i, [1] * num_tokens, (first, (i, 1, 2, 3), second)
                )
                for i in range(1 + num_drafts)
            ]
        rows.sort(key=lambda row: len(row.token_ids) > 1)
        batch = inputs.write(rows)
        for index, (group, metadata) in enumerate(zip(groups, batch.groups, strict=True)):
            slots = []
            for row, actual in zip(rows, metadata.page_table.tolist(), strict=True):
                expected = list(row.page_tables[index])
                if group:
                    expected = group.of(np.array([expected]))[0, : len(actual)].tolist()
                    slots += [expected[p // 4] * 4 + p % 4 for p in range(row.start, row.end)]
                assert actual[: len(expected)] == expected
            assert not group or metadata.slot_mapping.tolist() == slots


def test_only_new_entries_are_uploaded():
    tables = PageTables([PLAIN], 4, 64 * 2000, torch.device("cpu"))

    def num_entries(*lengths):
        rows = [ScheduledRequest(i, 0, [0], (array("i", range(i, i + n)),)) for i, n in lengths]
        changes = tables.compare(rows)
        tables.apply(changes, *(torch.from_numpy(a) if len(a) else None for a in changes.arrays))
        return len(changes.arrays[-1])

    assert num_entries((0, 1000), (1, 1500)) == 2500
    assert num_entries((0, 1000), (1, 1501)) == 1
    assert num_entries((1, 1501), (1, 1501), (2, 3)) == 3


@pytest.mark.parametrize("window", [(), (8,)])
def test_a_sequences_entries_are_one_object_until_they_grow(window):
    table = (WindowPageTable if window else FullPageTable)(PagePool(20), 4, b"", *window)
    table.start(PrefixHit(0), 1, [])
    seen = []
    for position in range(40):
        assert table.allocate(position, position + 1)
        seen.append(table.entries(position, position + 1))
        assert list(seen[-1][-len(table.pages) :]) == table.pages
    assert [len(entries) for entries in seen] == [1 + position // 4 for position in range(40)]
    assert len(set(map(id, seen))) == 10


@on_each_device
def test_tokens_take_the_samples_that_they_stand_for(device):
    inputs = new_inputs([PLAIN], 64, device)
    inputs.sampled_ids[:4] = torch.tensor([11, -1, 13, 14])
    rows = [ScheduledRequest(0, 0, ids, ((0,),)) for ids in ([~2], [5], [~1], [6, ~0])]
    assert inputs.write(rows).token_ids.tolist() == [13, 5, 0, 6, 11]


@on_each_device
@pytest.mark.parametrize("nums_accepted", [(0, 0), (1, 0), (3, 1)])
def test_the_device_moves_rows_on_by_the_accepted_drafts(nums_accepted, device):
    """They end up as those of a host that had waited, and the rows between them stay."""
    groups = [KernelPages(4, 2, 1, 3), None]

    def fields(counts, are_known):
        rows = []
        for run, (taken, num_drafts, start) in enumerate(zip(counts, (3, 1), (6, 15), strict=True)):
            unverified = None if are_known else UnverifiedDrafts(run, num_drafts)
            for i in range(2):
                tables = (5 + run, 2 + run, 8 + run), (20 + run, i, 0, 0)
                rows.append(ScheduledRequest(run, start + taken + i, [1], tables))
                rows[-1] = rows[-1]._replace(unverified=unverified)
        rows.insert(2, ScheduledRequest(2, 3, [1], ((1,), (50, 0, 0, 0))))
        inputs = new_inputs(groups, 24, device)
        inputs.nums_accepted[:2] = torch.tensor(nums_accepted)
        return [
            [each.tolist() for each in (g.positions, g.slot_mapping, g.seq_lens, g.page_table)]
            for g in inputs.write(rows).groups
        ]

    assert fields((0, 0), are_known=False) == fields(nums_accepted, are_known=True)


@on_each_device
def test_rows_move_on_in_the_rope_positions_of_a_step_with_an_image(device):
    """The third row is an image's last token, which keeps its own."""
    image = {"embeddings": ((0, np.zeros((1, 4))),), "rope_positions": np.array([[4, 2]], np.int32)}
    rows = [
        ScheduledRequest(0, 6, [1], ((0,),), unverified=UnverifiedDrafts(1, 3)),
        ScheduledRequest(1, 9, [1], ((1,),), rope_shift=-2),
        ScheduledRequest(2, 5, [0], ((2,),), **image),
    ]
    inputs = new_inputs([PLAIN], 64, device)
    inputs.nums_accepted[1] = 2
    assert inputs.write(rows).rope_positions.tolist() == [[8, 8], [7, 7], [4, 2]]


def shared_keys(*rows):
    """Each row is its runs of pages, and its token is the first of the last page."""
    tables = [[page for run in runs for page in run] for runs in rows]
    rows = [ScheduledRequest(i, 64 * len(t) - 64, [0], (t,)) for i, t in enumerate(tables)]
    lines = new_inputs([PLAIN], 64 * 1000).write(rows).groups[0].shared_prefixes.tolist()
    for length, row, rank, place in zip(*lines[1:], count(), strict=False):
        if length:
            assert length == lines[0][row] <= rows[row].start
            assert tables[row][: length // 64] == tables[lines[2][place - rank]][: length // 64]
    assert sum(lines[0]) == sum(lines[1])
    return [length // 64 for length in lines[0][: len(rows)]]


def test_rows_join_the_groups_that_save_the_most():
    system, chat, other = range(64), range(100, 600), range(700, 800)
    agents = [(system, [1000 + i]) for i in range(3)]
    assert shared_keys(agents[0], (other,), *agents[1:]) == [64, 0, 64, 64]
    assert shared_keys(*agents, *[(system, chat)] * 3) == [64] * 3 + [563] * 3
    assert shared_keys(*agents, *[(system, chat[:5])] * 2) == [64] * 5
    assert shared_keys((other, [1]), *agents, (other, [2])) == [100, 64, 64, 64, 100]


def test_groups_in_random_trees_hold_only_pages_that_their_rows_share():
    rng = random.Random(0)
    for _ in range(50):
        rows = [()]
        for first in range(0, 60_000, 1000):
            parent = rng.choice(rows)
            rows.append((*parent[:8], range(first, first + rng.choice([1, 3, 100]))))
        rng.shuffle(rows)
        assert any(shared_keys(*filter(None, rows)))


def test_a_group_begins_where_it_saves_enough():
    """Of eight rows, seven are spared the keys, and each pays for a merge."""
    assert shared_keys(*[(range(20), [1000 + i]) for i in range(8)]) == [0] * 8
    assert shared_keys(*[(range(21), [1000 + i]) for i in range(8)]) == [21] * 8


def test_a_small_saving_makes_no_group():
    assert shared_keys(*[([0], [1000 + i]) for i in range(60)]) == [0] * 60
    assert shared_keys((range(9), [20]), (range(9), [21])) == [0, 0]
