"""Starts that are cut short, and a start under plain Ray Serve."""

import json
import signal
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from websockets.sync.client import connect

from tests.cli.commands import (
    ROOT,
    SMALL,
    Command,
    assert_only_replicas_are_exposed,
    complete,
    exserve_serve,
    write_config,
)
from tests.support.serving import free_port


def test_a_failure_inside_a_replica_ends_in_one_line(tmp_path, tiny_folder):
    """Only a replica tries a request with the defaults."""
    model = {"model": str(tiny_folder), **SMALL, "defaults": {"banned_tokens": [10**6]}}
    config = write_config(tmp_path / "c.yaml", {"m": model}, port=free_port())
    with exserve_serve(tmp_path, config) as command:
        assert command.failure().startswith("exserve: m: defaults: ")
        assert "Started Ray" in command.stdout


@pytest.mark.parametrize(
    ("signal_number", "stage"),
    [(signal.SIGINT, "gcs_server"), (signal.SIGTERM, "raylet"), (signal.SIGHUP, "ServeController")],
)
def test_a_signal_during_start_up_leaves_nothing(tmp_path, tiny_folder, signal_number, stage):
    with exserve_serve(tmp_path, tiny_folder, "--port", free_port()) as command:
        command.wait_for(lambda: command.find(stage))
        command.process.send_signal(signal_number)
        assert (command.finish(), command.errors, command.family()) == (0, [], [])


@pytest.mark.parametrize(
    ("program", "name", "stage"),
    [("raylet/raylet", "raylet", r"(curl) "), ("gcs/gcs_server", "GCS", r"(Started) Ray")],
)
def test_losing_the_private_ray_ends_in_one_line(tmp_path, tiny_folder, program, name, stage):
    flags = ["--port", free_port(), "--ingress-replicas", 1, "--cache-tokens", 512]
    with exserve_serve(tmp_path, tiny_folder, *flags) as command:
        command.printed(stage)
        (victim,) = (each for each in command.find(program) if each.exe().endswith(program))
        victim.kill()
        assert command.failure().startswith(f"exserve: Ray's {name} was killed by signal 9; see ")
        assert "Stopping" not in command.stdout


def test_a_direct_ingress_owns_the_port_and_outlives_the_standby_engine(tmp_path, tiny_folder):
    port = free_port()
    flags = ["--name", "m", "--port", port, "--cache-tokens", 512, "--direct-ingress"]
    with exserve_serve(tmp_path, tiny_folder, *flags) as command:
        url = command.url()
        assert url == f"http://127.0.0.1:{port}/v1"
        listeners = [
            each
            for each in command.find("ray::")
            if any(s.laddr.port == port and not s.raddr for s in each.net_connections())
        ]
        assert len(listeners) == 2
        assert set(listeners) < set(command.find("ServeReplica"))
        assert httpx.get(url.replace("/v1", "/health"), timeout=60).is_success
        with connect(f"ws://127.0.0.1:{port}/v1/session") as session:
            assert session.ping().wait(60)

        (engine,) = command.find("exserve.engine.worker")
        assert engine.ppid() == command.process.pid
        body = {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with httpx.stream("POST", f"{url}/completions", json=body, timeout=240) as reply:
            engine.kill()
            *_, last, done = filter(None, reply.iter_lines())
        assert done == "data: [DONE]"
        assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 300
        assert complete(url, "m").status_code == 200
        command.press(signal.SIGINT)
        assert (command.finish(), command.errors, command.family()) == (0, [], [])


def test_the_example_config_works_under_serve_run(tmp_path, tiny_folder):
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    models = config["applications"][0]["args"]["models"]
    for model in models.values():
        model["model"] = str(tiny_folder)
    path = tmp_path / "c.yaml"
    path.write_text(yaml.safe_dump(config))
    url = f"http://127.0.0.1:{port}"

    def is_healthy():
        try:
            return httpx.get(f"{url}/health", timeout=60).is_success
        except httpx.TransportError:
            return False

    # The loopback settings are inherited from this process.
    argv = [Path(sys.executable).with_name("serve"), "run", "--address", "local", path]
    with Command(tmp_path, *argv, env={"EXSERVE_API_KEY": "key"}) as command:
        command.wait_for(is_healthy)
        for name in models:
            assert complete(f"{url}/v1", name, "key").json()["model"] == name
            assert complete(f"{url}/v1", name).status_code == 401
        assert_only_replicas_are_exposed(command, num_replicas=4)
