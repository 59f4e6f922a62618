"""Adapters that change in a running service, with a real engine."""

import asyncio
import shutil
import threading
from contextlib import asynccontextmanager

import pytest

from exserve import Completion, InvalidRequestError
from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.frontend.model_files import read_adapters
from exserve.engine.frontend.service import ModelService
from exserve.errors import DeadlineError, ModelLoadError
from exserve.status import adapters_version
from tests.engine.lora.writing import write_adapter

pytestmark = pytest.mark.anyio

GREEDY = {"prompt": "once upon", "temperature": 0, "ignore_eos": True, "max_tokens": 8}


@asynccontextmanager
async def closed(service):
    try:
        yield service
    finally:
        await service.close()


async def test_adapters_are_added_replaced_refused_and_removed(tiny_folder, tmp_path, monkeypatch):
    def write(name, *arguments, **options):
        return str(write_adapter(tmp_path / name, tiny_folder, *arguments, **options))

    async def answer(adapter, **fields):
        return (await service.generate(GREEDY | {"adapter": adapter} | fields)).token_ids

    def open_b_slowly(name, *arguments):
        assert name != "b" or has_answered.wait(30)
        return open_adapter(name, *arguments)

    open_adapter, has_answered = LoraAdapter.open, threading.Event()
    monkeypatch.setattr(LoraAdapter, "open", open_b_slowly)
    old, new = write("old"), write("new", ("q_proj", "lm_head"), rank=16, seed=1)
    sizes = {"cache_tokens": 1024, "max_loras": 1, "max_lora_rank": 16, "dtype": "float16"}
    service = await ModelService.start(ModelConfig(model=str(tiny_folder), device="cpu", **sizes))
    try:
        pid, plain = service.status().engine_pid, await answer("")
        adding = asyncio.create_task(service.adapters.update({"a": old, "b": new}))
        await asyncio.sleep(0)
        of_old = await answer("a", max_tokens=100)  # It waits for its adapter, and not for b.
        with pytest.raises(DeadlineError):
            await asyncio.wait_for(answer("b", deadline_s=0.05), 10)
        has_answered.set()
        of_new = await answer("b")
        await adding
        assert len({plain, of_new, of_old[:8]}) == 3

        stream = service.stream(GREEDY | {"adapter": "a", "max_tokens": 100})
        chunks = [await anext(stream)]
        shutil.rmtree(old)
        await service.adapters.update({"a": new})
        assert await answer("a") == of_new
        assert Completion.merge(chunks + [each async for each in stream]).token_ids == of_old
        with pytest.raises(InvalidRequestError, match="no adapter 'b'"):
            await answer("b")

        bad = {"a": write("wild", lora_alpha=1e8), "c": write("wide", rank=17), "d": "/no/such"}
        await service.adapters.update(bad)
        status = service.status()
        assert (status.adapters, status.adapters_version) == (("a",), adapters_version(bad))
        reasons = "overflow torch.float16", "set max_lora_rank to 17", "there is no folder"
        assert all(map(str.__contains__, status.adapter_errors, reasons))
        assert len(status.adapter_errors) == 3
        assert await answer("a") == of_new
        with pytest.raises(InvalidRequestError, match="'c' could not be loaded"):
            await answer("c")

        await service.adapters.update({})
        status = service.status()
        assert (status.adapters, status.adapter_errors, status.engine_pid) == ((), (), pid)
        assert await answer("") == plain
    finally:
        await service.close()


async def test_a_model_without_slots_gets_them_and_then_larger_ones(tiny_folder, tmp_path):
    async def answers(service):
        given = (GREEDY | {"adapter": name} for name in ("", *adapters))
        return [each.token_ids for each in await asyncio.gather(*map(service.generate, given))]

    adapters = {
        "small": str(write_adapter(tmp_path / "small", tiny_folder, "q_proj")),
        "large": str(write_adapter(tmp_path / "large", tiny_folder, rank=40, seed=1)),
    }
    settings = {"model": str(tiny_folder), "device": "cpu", "cache_tokens": 1024}
    async with (
        closed(await ModelService.start(ModelConfig(**settings))) as late,
        closed(await ModelService.start(ModelConfig(adapters=adapters, **settings))) as early,
    ):
        await late.adapters.update(adapters)
        assert not late.status().adapter_errors
        assert await answers(late) == (expected := await answers(early))
        assert len(set(expected)) == 3


async def test_a_running_model_that_embeds_refuses_its_first_adapter(tiny_folder, tmp_path):
    config = ModelConfig(model=str(tiny_folder), device="cpu", task="embed", cache_tokens=1024)
    async with closed(await ModelService.start(config)) as service:
        await service.adapters.update({"a": str(write_adapter(tmp_path / "a", tiny_folder))})
        (error,) = service.status().adapter_errors
        assert "embeds or reranks takes no adapters" in error


@pytest.mark.parametrize("settings", [{"adapters": {"a": "/unread"}}, {"max_loras": 2}])
def test_a_model_that_embeds_refuses_adapters(checkpoint, settings):
    config = ModelConfig(model="m", task="embed", **settings)
    with pytest.raises(ModelLoadError, match="embeds or reranks takes no adapters"):
        read_adapters(config, checkpoint)
