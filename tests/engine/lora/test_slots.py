"""Who gets a slot, over the fake runner. `test_scheduling_fuzz.py` has random traffic."""

import itertools
from dataclasses import replace

from exserve.engine.core import EngineCore
from exserve.engine.types import EngineCoreRequest
from tests.engine.driving import run
from tests.engine.fakes import VOCAB_SIZE, FakeRunner
from tests.engine.test_scheduling import ROOMY


def open_core(num_adapters, max_loras):
    runner = FakeRunner(replace(ROOMY, max_loras=max_loras))
    return EngineCore(lambda: runner, [b""] * VOCAB_SIZE, adapters=[None] * num_adapters), runner


def request(request_id, adapter, max_tokens=6):
    return EngineCoreRequest(request_id, (1, 2), max_tokens, salt=b"%d" % adapter, adapter=adapter)


def test_a_hundred_adapters_share_two_slots_and_each_one_s_requests_go_together():
    core, runner = open_core(100, 2)
    results = run(core, *(request(i, 1 + i % 100, 1) for i in range(300)))
    assert {len(each.token_ids) for each in results} == {1}
    assert sum(len(step.lora_loads) for step in runner.steps) == 100


def test_a_request_that_waits_for_a_slot_holds_up_no_other():
    core, runner = open_core(2, 1)
    for request_id, adapter in enumerate([1, 2, 0]):
        core.add_request(request(request_id, adapter))
    core.step()
    assert [row.request_id for row in runner.steps[0].rows] == [0, 2]
    assert (core.stats.num_waiting, core.stats.num_running) == (1, 2)


def test_busy_adapters_starve_no_other_and_only_one_of_them_gives_way():
    core, runner = open_core(3, 2)
    ids, finished = itertools.count(1), {}
    for step in range(30):
        core.add_request(request(next(ids), 1 + step % 2))
        if step == 6:
            core.add_request(replace(request(0, 3), tenant="other", priority=9))
        finished |= {each.request_id: step for each in core.step() if each.finish_reason}
    assert finished[0] <= 6 + 2 * 8
    before = itertools.takewhile(lambda step: 3 not in {r.adapter for r in step.rows}, runner.steps)
    assert all(step.rows for step in before)


def test_the_least_recently_used_adapter_loses_its_slot():
    core, runner = open_core(3, 2)
    for request_id, adapter in enumerate([1, 2, 1, 3, 1]):
        run(core, request(request_id, adapter))
    assert [load for step in runner.steps for load in step.lora_loads] == [(0, 1), (1, 2), (1, 3)]


def test_a_removed_adapter_serves_the_requests_that_it_has_and_no_more():
    core, runner = open_core(2, 1)
    core.add_request(request(0, 1))
    core.add_request(request(1, 2))
    core.remove_adapter(2)
    core.step()
    assert runner.adapters == {1, 2}
    (late,) = run(core, request(2, 2))
    assert late.error == "there is no such adapter"
    assert sum(row.request_id == 1 for step in runner.steps for row in step.rows) == 6
    core.step()
    assert runner.adapters == {1}
