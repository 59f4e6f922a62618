"""`--address` and `--detach`, on a cluster that runs someone else's application."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from ray import serve

from benchmarks.paced import paced_model
from exserve.naming import INGRESS_NAME
from tests.cli.commands import exserve_serve, write_config
from tests.slow.scaling.support import engine_pids, look, stream, traffic

APP = "guest"


@pytest.fixture(scope="module")
def cluster(ray_cluster):
    @serve.deployment(name="Ingress", ray_actor_options={"num_cpus": 0})
    def neighbour():
        return serve.get_replica_context().replica_id.unique_id

    def ask():
        return httpx.get(f"{ray_cluster.url}/neighbour", timeout=120).raise_for_status().text

    serve.run(neighbour.bind(), name="neighbour", route_prefix="/neighbour")
    before = ask()
    yield ray_cluster
    assert ask() == before
    serve.delete("neighbour")


@pytest.fixture
def command(cluster, tmp_path):
    def start(models, *flags, **settings):
        path = tmp_path / "c.yaml"
        config = write_config(path, models, name=APP, route_prefix=f"/{APP}", **settings)
        return exserve_serve(tmp_path, config, "--address", cluster.ray_address, *flags)

    yield start
    serve.delete(APP)


def test_detach_deploys_and_updates_and_retries_a_model_that_failed(
    cluster, command, tiny_folder, tmp_path
):
    late = tmp_path / "late"
    models = {
        "steady": paced_model(tiny_folder),
        "late": paced_model(late),
        "sleepy": paced_model(tiny_folder, autoscaling={"min_replicas": 0, "max_replicas": 2}),
    }
    with command(models, "--detach") as first:
        assert first.failure() == "exserve: late failed to load; the others run"
        assert "late: failed: there is no folder" in first.stdout
        assert "sleepy: asleep: the next request wakes it; 0 to 2 replicas" in first.stdout
    steady = engine_pids(APP, "steady")

    shutil.copytree(tiny_folder, late)
    url = f"{cluster.url}/{APP}"
    with traffic(url, "steady", 2, num_tokens=50), command(models, "--detach") as second:
        assert (second.finish(), second.errors) == (0, [])
    assert stream(url, "late", 3)
    assert engine_pids(APP, "steady") == steady
    assert look(APP, "sleepy").state == "asleep"


def test_an_update_cannot_leave_a_keyed_server_open(command, tiny_folder):
    models = {"m": paced_model(tiny_folder, autoscaling={"min_replicas": 0, "max_replicas": 1})}
    with command(models, "--detach", "--api-key", "secret") as first:
        assert first.finish() == 0
    with command(models, "--detach") as second:
        assert "give a key again" in second.failure()


def test_the_first_key_is_in_force_on_every_ingress_when_detach_returns(
    cluster, command, tiny_folder
):
    def ingress_pids():
        application = serve.context._get_global_client().get_serve_details()["applications"][APP]
        return {replica["pid"] for replica in application["deployments"][INGRESS_NAME]["replicas"]}

    def statuses():
        url = f"{cluster.url}/{APP}/v1/models"
        with httpx.Client(timeout=120) as client:
            return {client.get(url).status_code for _ in range(30)}

    models = {"m": paced_model(tiny_folder, autoscaling={"min_replicas": 0, "max_replicas": 1})}
    with command(models, "--detach", ingress={"replicas": 2}) as keyless:
        assert keyless.finish() == 0
    before = ingress_pids()
    assert (len(before), statuses()) == (2, {200})
    with command(models, "--detach", "--api-key", "secret", ingress={"replicas": 2}) as keyed:
        assert keyed.finish() == 0
    assert statuses() == {401}
    assert ingress_pids() == before
    with command(models, "--detach", ingress={"replicas": 2}) as keyless:
        assert "give a key again" in keyless.failure()


def test_sigterm_lets_streams_finish_and_removes_the_application(cluster, command, tiny_folder):
    has_started = threading.Event()
    with command({"m": paced_model(tiny_folder)}) as guest, ThreadPoolExecutor() as pool:
        guest.url()
        text = pool.submit(stream, f"{cluster.url}/{APP}", "m", 200, has_started.set)
        assert has_started.wait(120)
        guest.process.terminate()
        assert text.result()
        assert (guest.finish(), guest.errors) == (0, [])
    assert APP not in serve.status().applications


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "neighbour"}, "exserve did not build"),
        ({"route_prefix": "/neighbour"}, "/neighbour"),
    ],
)
def test_another_application_is_never_replaced(cluster, tmp_path, changes, message):
    config = write_config(tmp_path / "c.yaml", {"m": {"model": "/m"}}, **{"name": APP} | changes)
    with exserve_serve(tmp_path, config, "--address", cluster.ray_address, "--detach") as guest:
        assert message in guest.failure()


def test_detach_needs_a_cluster(tmp_path):
    with exserve_serve(tmp_path, "/m", "--detach") as alone:
        assert "--detach needs --address" in alone.failure()
