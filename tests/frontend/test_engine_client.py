"""The engine's life and death, with real processes."""

import asyncio
import os
import pickle
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from exserve import ModelConfig, ModelLoadError, UnavailableError
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.frontend.engine_client import EngineCoreClient
from exserve.engine.frontend.model_files import read_files
from exserve.engine.frontend.service import ModelService
from exserve.engine.protocol import LoadModel
from tests.frontend.scripted import Reader, accepted

pytestmark = pytest.mark.anyio


@pytest.fixture
def config(tiny_folder):
    return ModelConfig(model=str(tiny_folder), device="cpu", cache_tokens=4096)


@pytest.fixture(autouse=True)
def _leaves_no_child():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


async def test_a_killed_engine_ends_its_requests(config):
    service = await ModelService.start(config)
    reader = Reader(await accepted(service, n=32, ignore_eos=True))
    os.kill(service.status().engine_pid, signal.SIGKILL)
    with pytest.raises(UnavailableError, match="was killed"):
        await reader.task
    with pytest.raises(UnavailableError):
        service.check_health()
    await service.close()


async def test_an_idle_engine_is_healthy_and_a_frozen_one_is_killed(config):
    service = await ModelService.start(config.model_copy(update={"stall_timeout_s": 1.5}))
    await asyncio.sleep(2.5)
    engine = psutil.Process(service.status().engine_pid)
    engine.suspend()
    with pytest.raises(UnavailableError, match="froze"):
        await service.generate({"prompt": "hi"})
    with pytest.raises(UnavailableError, match="froze"):
        service.check_health()
    await asyncio.to_thread(engine.wait, 60)
    await service.close()


async def test_a_missing_model_is_one_line(tmp_path):
    with pytest.raises(ModelLoadError, match=r"\A[^\n]*nothing-here[^\n]*\Z"):
        await ModelService.start(ModelConfig(model=str(tmp_path / "nothing-here")))


async def test_the_engine_s_own_load_error_is_passed_on(config, tiny_folder, tmp_path):
    checkpoint = Checkpoint.open(shutil.copytree(tiny_folder, tmp_path / "gone"))
    shutil.rmtree(checkpoint.folder)
    engine = await EngineCoreClient.spawn(hide_gpus=True)
    with pytest.raises(ModelLoadError, match="safetensors"):
        await engine.open(LoadModel(checkpoint, config, (b"a",)))
    await engine.close()


def test_the_native_runner_loads_without_the_slow_half_of_transformers(config):
    code = (
        "import pickle, sys; from exserve.engine import worker; worker.import_libraries(); "
        "worker.import_loader()(pickle.load(sys.stdin.buffer)); print(*sys.modules)"
    )
    message = pickle.dumps(read_files(config).message)
    modules = subprocess.check_output([sys.executable, "-c", code], input=message).decode().split()
    assert "exserve.engine.models.decoder" in modules
    assert not {"sympy", "torch._dynamo", "transformers.models.llama"} & set(modules)


async def test_the_engine_imports_from_this_process_s_path(config, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(42)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModelLoadError, match="exited with code 42 while loading"):
        await ModelService.start(config)


async def test_an_engine_that_cannot_start_is_a_load_error(config, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    with pytest.raises(ModelLoadError, match="cannot start"):
        await ModelService.start(config)


async def test_a_cancelled_start_takes_its_engine_along(config):
    starting = asyncio.create_task(ModelService.start(config))
    await asyncio.sleep(0.1)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
