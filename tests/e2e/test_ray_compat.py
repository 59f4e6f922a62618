"""Those of Ray's private names that need a cluster."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from ray import serve
from ray.serve._private.request_router import replica_wrapper

from exserve import Request, ray_compat
from exserve.client import streams
from exserve.config import ModelConfig
from exserve.deployments.options import VERSION_PREFIX
from exserve.naming import DEFAULT_APP_NAME as APP
from tests.support.serving import wait_until

pytestmark = pytest.mark.usefixtures("server")


@pytest.fixture
def replica():
    details = ray.get(ray_compat.request_serve_details(ray_compat.find_controller()))
    (replica,) = details["applications"][APP]["deployments"]["tiny"]["replicas"]
    return replica


def test_the_log_folder_has_serve_s_logs():
    assert any(Path(ray_compat.log_folder(), "serve").glob("controller*.log"))


def test_the_node_s_agent_is_minimal():
    """`start_local_ray` starts it under ray_compat.minimal_agent."""
    (node,) = (each for each in ray.nodes() if "node:__internal_head__" in each["Resources"])
    assert node["MetricsExportPort"] == -1


def test_the_head_has_no_dashboard_process():
    """`start_local_ray` starts it under ray_compat.no_dashboard."""
    logs = {each.name for each in Path(ray_compat.log_folder()).iterdir()}
    assert "raylet.out" in logs
    assert "dashboard.log" not in logs


def test_a_running_ray_has_lost_neither_its_raylet_nor_its_gcs():
    """tests/slow/startup kills each of them."""
    assert not {"raylet", "gcs_server"} & ray_compat.dead_processes().keys()


def test_the_http_options_are_those_in_force(server):
    options = ray_compat.http_options()
    assert f"http://{options.host}:{options.port}" == server.url


def test_the_controller_lists_deployments_and_their_versions():
    assert (APP, "tiny") in asyncio.run(ray_compat.list_deployments(ray_compat.find_controller()))
    assert ray_compat.deployed_version("tiny", APP).startswith(VERSION_PREFIX)
    assert ray_compat.deployed_version("absent", APP) == ""


def test_an_application_is_deleted():
    sleeper = serve.deployment(name="sleeper", autoscaling_config={"min_replicas": 0})(lambda: None)
    serve.run(sleeper.bind(), name="doomed", route_prefix=None)
    ray_compat.begin_deleting("doomed")
    assert wait_until(lambda: "doomed" not in serve.status().applications)


def test_a_function_runs_in_a_replica_s_process(replica):
    actor = ray_compat.replica_actor(replica["actor_name"])
    assert ray_compat.has_process(actor)
    assert asyncio.run(ray_compat.run_in_actor(actor, lambda _: os.getpid())) == replica["pid"]
    with pytest.raises(ValueError, match="absent"):
        ray_compat.replica_actor("absent")


def test_the_controller_has_the_arguments_of_the_next_replica():
    (config,) = asyncio.run(ray_compat.deployed_args("tiny", APP))
    assert isinstance(config, ModelConfig)


def test_a_replica_hears_from_the_controller_of_its_own_deployment(replica):
    def listen(_):
        async def wait():
            heard = asyncio.Event()
            stop = await ray_compat.on_each_deploy(heard.set)
            try:
                return await asyncio.wait_for(heard.wait(), 60)
            finally:
                stop()

        with ThreadPoolExecutor() as pool:
            return pool.submit(asyncio.run, wait()).result()

    actor = ray_compat.replica_actor(replica["actor_name"])
    assert asyncio.run(ray_compat.run_in_actor(actor, listen))


def test_a_bound_handle_says_which_replica_has_a_call_and_cancels_it(replica):
    async def call():
        handle = ray_compat.bind_to_running_loop(serve.get_deployment_handle("tiny", APP))
        request = Request(prompt="Once", n=16, ignore_eos=True)
        response = handle.options(method_name="stream", stream=True).remote(request)
        assert not ray_compat.is_assigned(response)
        await anext(response)
        assert ray_compat.is_assigned(response)
        assert type(response._replica_result).__name__ == "gRPCReplicaResult"

        (running,) = ray_compat.request_router(handle).curr_replicas.values()
        assert running.replica_id.unique_id == replica["replica_id"]
        assert ray_compat.assigned_actor_id(response) == running.actor_id

        ray_compat.cancel_call(response)
        await asyncio.sleep(0)
        assert response._replica_result._call.cancelled()

    streams.run(call())
    assert replica_wrapper.RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH >= ray_compat.MAX_MESSAGE_BYTES
