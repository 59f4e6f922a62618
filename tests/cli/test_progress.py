import asyncio
import io

import pytest
from rich.console import Console

from exserve.cli.console import Progress, size
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.frontend.engine_client import EngineCoreClient
from exserve.engine.frontend.engine_process import WORKER_VARIABLE
from exserve.engine.protocol import LoadModel
from exserve.errors import ModelLoadError
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.test_locate import files, hub  # noqa: F401
from tests.cli.foreign import HOSTILE, HOSTILE_SPELT
from tests.support.serving import wait_until


def test_a_pipe_gets_a_line_for_each_phase_and_few_for_a_download():
    console, now = Console(file=io.StringIO(), force_terminal=False), 0
    with Progress(console, clock=lambda: now) as progress:
        progress.enter(HOSTILE, "downloading")
        for now in range(13):
            progress.count(HOSTILE, now * 2**27, 2**31, size)
        for phase in ["loading", "loading", "warming up"]:
            progress.enter(HOSTILE, phase)
        for _ in range(2):
            progress.finish(HOSTILE, "Loaded")
    assert console.file.getvalue().replace(HOSTILE_SPELT, "m").splitlines() == [
        "m: downloading",
        "m: downloading, 640 MiB of 2.0 GiB",
        "m: downloading, 1.2 GiB of 2.0 GiB",
        "m: loading",
        "m: warming up",
        "Loaded in 12.0 s",
    ]


def test_a_terminal_gets_a_row_that_moves_and_its_cursor_back():
    console = Console(
        file=io.StringIO(), force_terminal=True, _environ={"TERM": "xterm"}, width=120
    )
    with Progress(console) as progress:
        progress.enter(HOSTILE, "downloading")
        progress.count(HOSTILE, 2**20, 2**22, size)
        wait_until(lambda: "1 MiB of 4 MiB" in console.file.getvalue())
    output = console.file.getvalue()
    assert f"{HOSTILE_SPELT}: downloading" in output
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")


def test_a_download_counts_its_bytes_and_draws_nothing_itself(hub, files, capfd):  # noqa: F811
    from exserve.engine.checkpoint.locate import locate

    hub.branches["main"], counts = files, []
    locate(REPO, on_bytes=lambda *count: counts.append(count))
    checked_first = {"config.json", "tokenizer.json"}
    num_bytes = sum(len(content) for name, content in files.items() if name not in checked_first)
    assert counts == sorted(counts)
    assert counts[-1] == (num_bytes, num_bytes)
    assert "Fetching" not in capfd.readouterr().err


WARMING_WORKER = """
from exserve.engine import loading, worker
from exserve.errors import ModelLoadError

def load_engine_core(checkpoint, config, vocabulary, draft, on_warm_up, *others):
    on_warm_up()
    raise ModelLoadError("there is no GPU")

loading.load_engine_core = load_engine_core
worker.main()
"""


def test_an_engine_tells_its_replica_of_the_warm_up(tmp_path, tiny_folder, monkeypatch):
    (tmp_path / "warming.py").write_text(WARMING_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(WORKER_VARIABLE, "warming")
    phases = []

    async def load():
        engine = await EngineCoreClient.spawn(hide_gpus=True)
        try:
            order = LoadModel(Checkpoint.open(tiny_folder), ModelConfig(model="m"), ())
            await engine.open(order, lambda: phases.append("warming up"))
        finally:
            await engine.close()

    with pytest.raises(ModelLoadError, match="there is no GPU"):
        asyncio.run(load())
    assert phases == ["warming up"]
