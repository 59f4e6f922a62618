import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from benchmarks import throughput
from benchmarks.clients import start_clients
from benchmarks.isolation import ChildError, isolated, unwind_on_sigterm
from benchmarks.workload import Trace, Workload
from exserve.cli.http_client import Endpoint


@pytest.mark.parametrize("traces", [[], [Trace(0, [1], 127, 0)], [Trace(0, [1], 128, 256)]])
def test_a_round_with_less_than_the_whole_work_is_refused(traces):
    with pytest.raises(RuntimeError, match="1 stream"):
        Workload(1).verify(traces)


def test_a_model_without_a_floor_is_refused_in_a_line(tmp_path, monkeypatch):
    from benchmarks.model_types import save_tiny_model  # The children below need no torch.

    save_tiny_model("gpt2", tmp_path)
    monkeypatch.setattr(sys, "argv", ["throughput", "--model", str(tmp_path)])
    monkeypatch.setattr(throughput, "unwind_on_sigterm", lambda: None)
    monkeypatch.setattr(throughput, "isolated", lambda produce, _: produce())
    with pytest.raises(SystemExit, match="error: A floor needs"):
        throughput.main()


def yield_pid_then(action):
    yield os.getpid()
    action()


@pytest.mark.parametrize(
    ("action", "reason"), [(partial(int, "x"), "ValueError"), (partial(os._exit, 3), "status 3")]
)
def test_a_failing_subject_keeps_its_results_and_leaves_no_process(action, reason):
    results = isolated(partial(yield_pid_then, action), timeout_s=120)
    pid = next(results)
    with pytest.raises(ChildError, match=reason):
        next(results)
    assert not psutil.pid_exists(pid)


def test_a_subject_that_hangs_is_given_up():
    with pytest.raises(ChildError, match="no result"):
        next(isolated(partial(time.sleep, 3600), timeout_s=0.1))


def idle_clients():
    try:
        with start_clients(Endpoint.parse("127.0.0.1:9", None), "m") as run:
            yield run([])
            time.sleep(3600)
    finally:
        time.sleep(0.5)  # As a server takes time to stop.
        print("stopped", flush=True)


def run_idle_clients():
    unwind_on_sigterm()
    for _ in isolated(idle_clients, timeout_s=3600):
        print("ready", flush=True)


def test_sigterms_to_the_command_and_to_its_group_stop_everything_in_order():
    """`timeout` sends both."""
    command = [sys.executable, "-c", f"import {__name__} as m; m.run_idle_clients()"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            time.sleep(0.2)
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.1)
            process.terminate()
            # The pipe closes only once every process that shares it has ended.
            assert process.communicate(timeout=40) == (b"stopped\n", None)
            assert process.returncode == 128 + signal.SIGTERM
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
