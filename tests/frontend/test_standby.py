"""A standby engine and its claims, with both ends in this process and a runner with no model."""

import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest

from exserve.config import ModelConfig
from exserve.engine.frontend.engine_process import WORKER_VARIABLE
from exserve.engine.frontend.service import ModelService
from exserve.engine.frontend.standby import ADDRESS_VARIABLE, Claimed, Standby
from exserve.errors import UnavailableError
from tests.support.serving import wait_until

ASLEEP = {"autoscaling": {"min_replicas": 0, "max_replicas": 1}}


@pytest.fixture
def offer(tiny_folder, monkeypatch):
    monkeypatch.setenv(WORKER_VARIABLE, "benchmarks.paced")
    monkeypatch.setenv("EXSERVE_PACE", "0 0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv(ADDRESS_VARIABLE, "")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    standbys = []

    def offer(**settings):
        config = ModelConfig.parse({"model": str(tiny_folder), **settings})
        standbys.append(standby := Standby(["0"]))
        standby.offer(config, None)
        return standby, config, psutil.Process(standby._engine.pid.result())

    yield offer
    for standby in standbys:
        if engine := standby._engine:
            engine.pid.result()
            engine.kill()
            engine.exit_code.result()


async def count_tokens(service):
    reply = await service.generate({"prompt": "Hi", "max_tokens": 3, "ignore_eos": True})
    return reply.usage.completion_tokens


@pytest.mark.anyio
async def test_a_sleeping_model_finds_an_engine_each_time_that_it_wakes(offer):
    standby, config, engine = offer(**ASLEEP)
    for _ in range(2):
        service = await ModelService.start(config)
        assert (service.status().engine_pid, await count_tokens(service)) == (engine.pid, 3)
        engine.suspend()
        await service.close()
        assert not engine.is_running()
        engine = psutil.Process(wait_until(lambda: standby._engine).pid.result())


@pytest.mark.anyio
async def test_a_replica_learns_how_its_claimed_engine_died(offer):
    _, config, engine = offer()
    service = await ModelService.start(config)
    assert Claimed.claim(config) is None
    os.kill(engine.pid, signal.SIGTERM)
    await asyncio.wait_for(service._supervisor, 30)
    with pytest.raises(UnavailableError, match="the engine died of signal 15"):
        service.check_health()


def test_only_its_own_gpus_and_config_get_it_and_another_model_gets_the_gpu(offer, monkeypatch):
    _, config, engine = offer()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert Claimed.claim(config) is None
    assert engine.is_running()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert Claimed.claim(config.model_copy(update={"max_seq_len": 64})) is None
    assert not engine.is_running()
