"""`--reload`, beside a session that must notice none of the edits."""

import json
import shutil

import httpx
import pytest
from ray import serve
from websockets.sync.client import connect

from benchmarks.paced import paced_model
from exserve.naming import INGRESS_NAME
from tests.cli.commands import complete, exserve_serve, write_config
from tests.engine.lora.writing import write_adapter
from tests.slow.scaling.support import engine_pids

APP = "reloaded"
TURN = json.dumps(
    {
        "type": "chat",
        "model": "steady",
        "max_tokens": 2,
        "messages": [{"role": "user", "content": "Hi"}],
    }
)
STEADY_KEY = {"Authorization": "Bearer one"}


def test_edits_touch_only_what_they_name_and_a_bad_one_changes_nothing(
    ray_cluster, tiny_folder, tmp_path, request
):
    model = paced_model(tiny_folder, drain_timeout_s=1)
    sql, poet = (
        str(write_adapter(tmp_path / n, tiny_folder, seed=len(n))) for n in ("sql", "poet")
    )
    path, num_reloads = tmp_path / "c.yaml", 0
    request.addfinalizer(lambda: serve.delete(APP))

    def write(keys="one\ntwo", route=f"/{APP}", limits=None, adapters=None, **models):
        steady = model | {"max_loras": 2, "adapters": adapters}
        models, ingress = {"steady": steady, **models}, {"api_key": keys, "key_limits": limits}
        write_config(path, models, ingress=ingress, name=APP, route_prefix=route)

    def processes():
        deployments = serve.context._get_global_client().get_serve_details()["applications"][APP]
        (ingress,) = deployments["deployments"][INGRESS_NAME]["replicas"]
        return ingress["pid"], engine_pids(APP, "steady")

    def reload(**changes):
        nonlocal num_reloads
        write(**changes)
        num_reloads += 1
        command.wait_for(lambda: command.stdout.count("Reloaded") == num_reloads)

    def refusal(edit):
        count = len(command.errors)
        edit()
        return command.wait_for(lambda: command.errors[count:])[0]

    def served():
        cards = httpx.get(f"{url}/models", headers=STEADY_KEY, timeout=60).json()["data"]
        return [card["id"] for card in cards]

    def adapters():
        status = httpx.get(f"{url.removesuffix('/v1')}/status", headers=STEADY_KEY, timeout=60)
        (replica,) = status.json()["models"]["steady"]["replicas"]
        return replica["adapters"]

    def record(adapter):
        request = {"prompt": "Hi", "max_tokens": 1, "adapter": adapter}
        handle = serve.get_deployment_handle("steady", APP)
        return handle.generate.remote(request).result().choices[0].record

    def take_turn():
        session.send(TURN)
        while (event := json.loads(session.recv(120)))["type"] == "delta":
            pass
        return event["num_messages"]

    write()
    with exserve_serve(tmp_path, path, "--reload", "--address", ray_cluster.ray_address) as command:
        url = command.url()
        before = processes()
        address = f"{url.replace('http', 'ws')}/session"
        with connect(address, additional_headers=STEADY_KEY, ping_interval=None) as session:
            assert take_turn() == 2

            reload(keys="one\nnew: three", limits={"new": {"models": ["added"]}}, added=model)
            assert complete(url, "added", "three").status_code == 200
            assert complete(url, "steady", "three").status_code == 403
            assert complete(url, "added", "two").status_code == 401

            assert "not reloaded" in refusal(lambda: path.write_text("applications: ["))
            assert "no API key" in refusal(lambda: write(keys=None))
            assert "route_prefix" in refusal(lambda: write(route="/other"))
            assert served() == ["steady", "added"]

            lost = paced_model("/no/such/folder", drain_timeout_s=1)
            assert "the edit of new is undone" in refusal(lambda: write(new=lost))
            command.wait_for(lambda: served() == ["steady"])
            assert complete(url, "added", "two").status_code == 404

            reload(adapters={"a": sql, "b": poet})
            assert (served(), adapters()) == (["steady", "a", "b"], ["a", "b"])
            assert complete(url, "b", "one").status_code == 200
            of_poet = record("b")
            assert record("a") != of_poet
            reload(adapters={"a": poet})
            assert (served(), adapters(), record("a")) == (["steady", "a"], ["a"], of_poet)
            bad = {"a": str(tmp_path), "c": sql}
            assert "cannot load the adapter 'a'" in refusal(lambda: write(adapters=bad))
            command.wait_for(lambda: (served(), adapters()) == (["steady", "a"], ["a"]))

            (tmp_path / "other").mkdir()
            shutil.copy(path, copy := tmp_path / "other/c.yaml")
            flags = "--detach", "--address", ray_cluster.ray_address
            with exserve_serve(tmp_path / "other", copy, *flags) as other:
                assert "steady keeps its adapters: cannot load the adapter 'a'" in other.failure()
            command.wait_for(lambda: (served(), adapters()) == (["steady", "a"], ["a"]))
            assert record("a") == of_poet

            assert take_turn() == 4
        assert processes() == before


def test_an_edit_whose_ingress_cannot_start_is_reported_and_undone(
    ray_cluster, tiny_folder, tmp_path, request
):
    models = {"m": paced_model(tiny_folder, autoscaling={"min_replicas": 0, "max_replicas": 1})}
    path, keys = tmp_path / "c.yaml", tmp_path / "keys"
    request.addfinalizer(lambda: serve.delete(APP))

    def write(**ingress):
        ingress["replicas"] = 2
        write_config(path, models, ingress=ingress, name=APP, route_prefix=f"/{APP}")

    def status(**headers):
        return httpx.get(f"{url}/models", headers=headers, timeout=120).status_code

    write()
    with exserve_serve(tmp_path, path, "--reload", "--address", ray_cluster.ray_address) as command:
        url = command.url()
        write(api_key_file=str(keys))
        command.wait_for(lambda: command.errors or "Reloaded" in command.stdout)
        assert "Reloaded" not in command.stdout, status()
        (error,) = command.errors
        assert "the edit of the ingress is undone" in error
        assert "api_key_file: cannot be read" in error
        assert "the server still has no API key" in error
        command.wait_for(lambda: serve.status().applications[APP].status == "RUNNING")
        assert (status(), "Reloaded" in command.stdout) == (200, False)

        keys.write_text("one")
        path.write_text(path.read_text() + "\n")
        command.wait_for(lambda: "Reloaded" in command.stdout)
        assert (status(), status(**STEADY_KEY)) == (401, 200)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["/m"], "--reload needs a config file"),
        (["c.yaml", "--address", "auto", "--detach"], "--reload and --detach"),
    ],
)
def test_reload_needs_a_file_and_a_command_that_stays(tmp_path, arguments, message):
    with exserve_serve(tmp_path, *arguments, "--reload") as command:
        assert message in command.failure()
