"""Updates by config, as `serve deploy` and KubeRay make them, under traffic."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from ray import serve
from ray.serve.schema import ServeDeploySchema

from benchmarks.paced import paced_model
from exserve import ray_compat
from exserve.naming import INGRESS_NAME
from tests.engine.lora.writing import write_adapter
from tests.slow.scaling.support import engine_pids, look, replica_states, statuses, stream, traffic
from tests.support.serving import wait_until

APP = "updated"
# A node has one of these, so it stands for a GPU with no room for a second replica.
SCARCE = {"resources": {"node:__internal_head__": 0.6}}


def deploy(ingress=None, **models):
    application = {
        "name": APP,
        "route_prefix": f"/{APP}",
        "import_path": "exserve.deployments.app:build",
        "args": {"models": models, "ingress": {"replicas": 1, **(ingress or {})}},
    }
    serve.context._get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))


def ingress_pids():
    application = serve.context._get_global_client().get_serve_details()["applications"][APP]
    return [replica["pid"] for replica in application["deployments"][INGRESS_NAME]["replicas"]]


def wait_for(condition):
    return wait_until(condition, timeout_s=240, interval_s=0.2)


def wait_until_applied():
    """While Serve builds an update, it lists none of the application's deployments."""
    wait_for(lambda: serve.status().applications[APP].status == "RUNNING")


@pytest.fixture(scope="module")
def models(tiny_folder):
    return {
        "steady": paced_model(tiny_folder),
        "rolled": paced_model(tiny_folder, ray_actor_options=SCARCE, drain_timeout_s=1),
    }


@pytest.fixture(scope="module")
def url(ray_cluster, models):
    deploy(**models)
    wait_until_applied()
    yield f"{ray_cluster.url}/{APP}"
    serve.delete(APP)


def test_an_adapter_comes_and_goes_and_restarts_nothing(url, models, tiny_folder, tmp_path):
    def served():
        return [card["id"] for card in httpx.get(f"{url}/v1/models", timeout=60).json()["data"]]

    base = paced_model(tiny_folder, drain_timeout_s=1)
    deploy(**models, base=base)
    wait_for(lambda: "base" in served())
    before = engine_pids(APP, "base"), ingress_pids()
    adapters = {"sql": str(write_adapter(tmp_path / "sql", tiny_folder))}
    with traffic(url, "base", num_clients=2, num_tokens=20):
        deploy(**models, base=base | {"adapters": adapters})
        wait_for(lambda: "sql" in served())
        assert stream(url, "sql", 3)
        deploy(**models, base=base)
        wait_for(lambda: "sql" not in served() and not statuses(APP, "base")[0].adapters)
    assert (engine_pids(APP, "base"), ingress_pids()) == before
    deploy(**models)
    wait_until_applied()
    wait_for(lambda: not replica_states(APP, "base"))


def test_the_first_key_comes_and_the_last_goes_and_restarts_nothing(url, models):
    def status(**headers):
        return httpx.get(f"{url}/v1/models", headers=headers, timeout=60).status_code

    before = ingress_pids()
    deploy({"api_key": "secret"}, **models)
    wait_until_applied()
    assert (status(), status(authorization="Bearer secret")) == (401, 200)
    deploy(**models)
    wait_until_applied()
    assert status() == 200
    assert ingress_pids() == before


def test_the_ingress_logs_a_warning_for_a_key_s_model_that_is_not_served(url, models):
    limits = {"web": {"models": ["steady", "stedy"]}}
    for ingress in {"api_key": "web: secret", "key_limits": limits}, None:
        deploy(ingress, **models)
        wait_until_applied()
    (log,) = Path(ray_compat.log_folder(), "serve").glob(f"replica_{APP}_{INGRESS_NAME}_*.log")
    (line,) = (line for line in log.read_text().splitlines() if "key_limits" in line)
    assert line.startswith("WARNING")
    assert "key_limits.web.models: 'stedy' is not a served model" in line


def test_an_update_with_no_spare_room_hands_streams_over_and_restarts_nothing_else(url, models):
    steady, old = engine_pids(APP, "steady"), engine_pids(APP, "rolled")
    ingress = ingress_pids()
    with (
        traffic(url, "steady", num_clients=2, num_tokens=50),
        traffic(url, "rolled", num_clients=1, num_tokens=400) as first_texts,
    ):
        # Streams that ran in step could all end within the second that the replica drains for.
        wait_for(lambda: statuses(APP, "rolled")[0].totals.num_output_tokens > 150)
        with traffic(url, "rolled", num_clients=2, num_tokens=400) as later_texts:
            deploy(**models | {"rolled": models["rolled"] | {"max_seq_len": 999}})
            wait_for(lambda: engine_pids(APP, "rolled") - old)
    assert first_texts[0] == later_texts[0]
    (status,) = statuses(APP, "rolled")
    assert status.context_len == 999
    assert status.totals.num_failovers > 0
    assert engine_pids(APP, "steady") == steady
    assert ingress_pids() == ingress


def test_adding_a_broken_model_and_removing_another_leaves_the_rest_streaming(url, models):
    steady, ingress = engine_pids(APP, "steady"), ingress_pids()
    with traffic(url, "steady", num_clients=2, num_tokens=100):
        deploy(steady=models["steady"], lost=paced_model("/no/such/folder"))
        wait_for(lambda: look(APP, "lost").state == "failed")
        wait_for(lambda: replica_states(APP, INGRESS_NAME) == {"RUNNING": 1})
        wait_for(lambda: not replica_states(APP, "rolled"))
    assert look(APP, "lost").reason == "there is no folder '/no/such/folder'"
    assert look(APP, "rolled").state == "unknown"
    assert engine_pids(APP, "steady") == steady
    assert ingress_pids() == ingress
    assert list(httpx.get(f"{url}/status", timeout=60).json()["models"]) == ["steady", "lost"]
    assert stream(url, "steady", 3)


def test_a_replica_that_gets_sigterm_hands_its_stream_over(url):
    (engine,) = engine_pids(APP, "steady")
    has_started = threading.Event()
    with ThreadPoolExecutor() as pool:
        text = pool.submit(stream, url, "steady", 200, has_started.set)
        assert has_started.wait(120)
        os.kill(psutil.Process(engine).ppid(), signal.SIGTERM)
        assert text.result().startswith(stream(url, "steady", 20))
    wait_for(lambda: engine_pids(APP, "steady") - {engine})


def test_a_replica_with_slots_exits_soon_after_sigterm(url, models, tiny_folder, tmp_path):
    base = paced_model(tiny_folder, max_loras=2, drain_timeout_s=1)
    deploy(steady=models["steady"], base=base)
    (engine,) = engine_pids(APP, "base")
    replica = psutil.Process(engine).parent()
    # An update makes the replica open a new long poll, which the controller holds for 30 to 60 s.
    adapters = {"sql": str(write_adapter(tmp_path / "sql", tiny_folder))}
    deploy(steady=models["steady"], base=base | {"adapters": adapters})
    wait_for(lambda: statuses(APP, "base")[0].adapters)
    replica.terminate()
    wait_until(lambda: not replica.is_running(), timeout_s=20)
    wait_until(lambda: not psutil.pid_exists(engine), timeout_s=20)
    wait_for(lambda: engine_pids(APP, "base") - {engine})
    assert stream(url, "sql", 3)


def test_a_frozen_replica_does_not_hold_up_the_overview(url):
    (engine,) = engine_pids(APP, "steady")
    replica = psutil.Process(engine).parent()
    replica.suspend()
    try:
        model = look(APP, "steady")
    finally:
        replica.resume()
    assert (model.state, model.replicas) == ("unknown", {})
