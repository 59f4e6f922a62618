"""Slots that are made, and made larger, while a model generates."""

import threading
from collections import defaultdict

import pytest
import torch

from exserve.engine import lora_resizing
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.layers import lora
from exserve.engine.runners import new_slots
from exserve.engine.runners.input_batch import BatchShape
from exserve.errors import ModelLoadError
from tests.engine.driving import Result, run
from tests.engine.lora.test_numbers import PROMPT, gap, request, score_together
from tests.engine.lora.writing import (
    add_later,
    open_adapted,
    write_adapter,
    write_base,
    write_merged,
)
from tests.engine.test_decoder import load_reference
from tests.support.devices import needs_gpu, on_each_device


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, its plain twin, a small adapter, and one with more modules and a higher rank."""
    folder = tmp_path_factory.mktemp("resizing")
    base, plain = write_base(folder, "gptq")
    small = write_adapter(folder / "small", plain, ("q_proj", "up_proj"))
    return base, plain, small, write_adapter(folder / "large", plain, ("_proj", "lm_head"), 24, 1)


@on_each_device
def test_streams_go_on_unchanged_while_slots_are_made_and_enlarged(folders, device, monkeypatch):
    base, plain, *adapters = folders
    monkeypatch.setattr(lora_resizing, "TURN_S", 1e-4)
    monkeypatch.setattr(lora_resizing, "PAUSE_RATIO", 0)
    settings = {"device": device, "chunk_size": 48, "max_batch_size": 4, "deterministic": True}
    core, results, given = open_adapted(base, [], **settings), defaultdict(Result), []

    def step():
        if core.is_idle:
            for adapter in range(number):
                given.append(request(len(given), adapter, PROMPT[:20], 30, num_top_logprobs=0))
                core.add_request(given[-1])
        for output in core.step():
            results[output.request_id].add(output)

    for number in 1, 2:
        add_later(core, base, adapters[:number], step, **settings)
        assert not core.is_idle or len(given) > number
        while not core.is_idle:
            step()

    for each in given:
        (expected,) = run(core, request(10**6 + each.id, each.adapter, PROMPT[:20], 30))
        assert results[each.id].token_ids == expected.token_ids
    merged = [write_merged(each / f"merged-{device}", plain, each) for each in adapters]
    for folder, scores in zip([plain, *merged], score_together(core, 2), strict=True):
        assert gap(load_reference(folder), *scores) < (1e-3 if device == "cpu" else 0.15)


def test_slots_that_find_no_memory_leave_the_old_ones(folders, monkeypatch):
    base, _, small, large = folders
    core = open_adapted(base, [small])
    (before,) = run(core, request(0, 1))

    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(lora, "_Layer", fail)
        with pytest.raises(ModelLoadError, match=r"too little memory.*set max_lora_rank to 24"):
            add_later(core, base, [small, large])
    core.remove_adapter(2)
    assert run(core, request(1, 1))[0].token_ids == before.token_ids
    add_later(core, base, [small, small, large])
    kept, new = run(core, request(2, 1), request(3, 3))
    assert new.token_ids != kept.token_ids == before.token_ids


def test_slots_are_made_only_in_memory_that_steps_do_not_need(folders, monkeypatch):
    base, _, _, large = folders
    layers = open_adapted(base, [large])._runner.model.loras.slots.layers.values()
    needed = sum(each.stack.a.nbytes + each.stack.b.nbytes for each in layers)
    monkeypatch.setattr(new_slots, "spare_bytes", lambda _: needed - 1)
    with pytest.raises(ModelLoadError, match="too little memory"):
        add_later(open_adapted(base, []), base, [large])
    monkeypatch.setattr(new_slots, "spare_bytes", lambda _: needed)
    add_later(open_adapted(base, []), base, [large])


def test_ranks_that_lack_different_kernels_launch_in_the_same_pieces():
    def events(num_missing):
        def launch(_):
            seen.append("launch")
            nvrtc.Kernel.deferred.update(dict.fromkeys(range(num_missing), list))

        seen, shapes = [], [BatchShape(size, 1, 1, 0) for size in (1, 8)]
        stacks = lora.LoraStacks(LoraLimits(), torch.device("cpu"), torch.float32)
        slots = new_slots.NewSlots(stacks, LoraLimits(), shapes, launch, seen.append, True)
        while not slots.advance().result():
            seen.append("step")
        return seen

    nvrtc = pytest.importorskip("exserve.kernels.hopper.nvrtc")
    assert events(0) == events(1) == events(3)


@needs_gpu
def test_the_engine_s_thread_compiles_nothing_for_new_slots(folders, tmp_path, monkeypatch):
    from triton.compiler import ASTSource

    from exserve.kernels.hopper import nvrtc

    def note():
        threads.append(threading.current_thread())

    base, plain, *_ = folders
    core, threads = open_adapted(base, [], device="cuda"), []
    make_ir, compile_cubin = ASTSource.make_ir, nvrtc.compile_cubin
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(ASTSource, "make_ir", lambda *each: note() or make_ir(*each))
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *each: note() or compile_cubin(*each))
    add_later(core, base, [write_adapter(tmp_path / "adapter", plain, rank=40)])
    lengths = 1, 20, 70, 300, 700, 1500
    run(core, *(request(size, 1, (PROMPT * 30)[:size]) for size in lengths))
    assert threads
    assert threading.current_thread() not in threads
