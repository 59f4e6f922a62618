"""Ray's private names. Those that need a cluster are in `tests/e2e/test_ray_compat.py`."""

import ast
import asyncio
import errno
import inspect
import pickle
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from ray import serve
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.core.generated.common_pb2 import ActorDiedErrorContext
from ray.exceptions import ActorDiedError
from ray.serve._private.common import RequestMetadata
from ray.serve._private.deployment_state import DeploymentState
from ray.serve._private.replica import Replica
from ray.serve.generated.serve_pb2 import ASGIRequest
from ray.serve.request_router import RequestRouter
from ray.serve.schema import DeploymentStatus

from exserve import ray_compat
from tests.support.serving import free_port, wait_until

ROOT = Path(__file__).parents[2]
COMPAT = ROOT / "exserve" / "ray_compat.py"


def is_private(name):
    return name == "__ray_call__" or (name.startswith("_") and not name.endswith("__"))


def private_names(source):
    """What a module imports from Ray in private, and its private attributes of other objects."""
    imported, attributes = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                imported |= {each.name for each in names}
            case ast.ImportFrom(module, names):
                imported |= {f"{module}.{each.name}" for each in names}
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) if is_private(name):
                attributes.add(name)
    from_ray = (name.split(".") for name in imported if name.startswith("ray."))
    return {part for parts in from_ray for part in parts if is_private(part)}, attributes


def test_no_other_module_uses_a_private_name_of_ray():
    imported, attributes = private_names(COMPAT.read_text())
    assert {"_private", "_raylet", "_get_global_client"} <= imported
    assert {"_bound_deployment", "_blocking", "__ray_call__"} <= attributes
    folders = ("exserve", "deployments", "engine", "kernels")
    for path in {path for each in folders for path in (ROOT / each).rglob("*.py")} - {COMPAT}:
        source = path.read_text()
        own_imports, own_attributes = private_names(source)
        assert not own_imports, path
        of_others = {name for name in own_attributes if f"self.{name}" not in source}
        assert not of_others & (attributes | imported), path


def test_each_function_has_a_test():
    tests = Path(__file__).read_text() + (ROOT / "tests/e2e/test_ray_compat.py").read_text()
    functions = dict(inspect.getmembers(ray_compat, inspect.isfunction))
    assert functions.keys() <= set(re.findall(r"ray_compat\.(\w+)", tests))


def test_importing_the_module_does_not_import_ray():
    code = "import sys, exserve.ray_compat; assert 'ray' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_cpus_are_counted():
    assert 1 <= ray_compat.count_cpus() <= psutil.cpu_count()


@pytest.mark.parametrize(("visible", "count"), [(None, 4), ("1,3", 2), ("", 0)])
def test_visible_gpus_are_counted(monkeypatch, visible, count):
    monkeypatch.setattr(NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ray_compat.count_gpus() == count


def test_the_cluster_s_address_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6380")
    assert ray_compat.find_cluster_address() == "127.0.0.1:6380"


def test_the_process_title_replaces_the_command_line():
    code = (
        "import psutil; from exserve import ray_compat; ray_compat.set_process_title('title');"
        "print(*psutil.Process().cmdline())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "secret"], cwd=ROOT, text=True)
    assert output.strip() == "title"


def test_a_set_version_outlasts_the_one_that_serve_assigns():
    deployment = serve.deployment(name="named", num_replicas=3)(Path)
    ray_compat.set_version(deployment, "ours")
    bound = ray_compat.bound_deployment(deployment.bind("argument"))
    assert (bound.name, bound.init_args) == ("named", ("argument",))
    bound._deployment_config.version = "Serve's"
    proto = bound._deployment_config.to_proto()
    assert (proto.version, proto.num_replicas) == ("ours", 3)


def test_a_failure_to_start_is_recognized_in_serve_s_words():
    source = inspect.getsource(DeploymentState.record_replica_startup_failure)
    (message,) = re.findall(r'f"(A replica [^"]*)"', source)
    assert ray_compat.has_failed_to_start(DeploymentStatus.UPSCALING, message)
    assert ray_compat.has_failed_to_start(DeploymentStatus.DEPLOY_FAILED, "")
    assert not ray_compat.has_failed_to_start(DeploymentStatus.UPSCALING, "Upscaling from 1 to 2")
    lost = ActorDiedError(ActorDiedErrorContext(actor_id=bytes(16), never_started=True))
    assert not ray_compat.has_failed_to_start(DeploymentStatus.UPDATING, f"{message}{lost}")


@pytest.mark.parametrize(
    ("origin", "is_logged"), [("PollerCompletionQueue._handle_events", False), ("other", True)]
)
def test_only_the_errors_of_grpc_s_poller_are_silenced(caplog, origin, is_logged):
    loop = asyncio.new_event_loop()
    ray_compat.silence_grpc_poller(loop)
    error = BlockingIOError(errno.EAGAIN, "try again")
    loop.call_exception_handler({"message": f"Exception in callback {origin}", "exception": error})
    loop.close()
    assert bool(caplog.records) == is_logged


def test_the_router_s_mixin_overrides_a_method_of_serve_s():
    """The tests of routing run it under Serve's own loop."""
    ours = inspect.signature(ray_compat.MatchByIdentity._fulfill_next_pending_request)
    serves = inspect.signature(RequestRouter._fulfill_next_pending_request)
    assert list(ours.parameters) == list(serves.parameters)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["", "Streaming", "WithRejection", "WithRejectionStreaming"])
async def test_a_cancelled_call_gets_no_answer_for_grpc_to_leak(kind, monkeypatch):
    async def cancel_own_call(*_):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async def stream(*_):
        yield await cancel_own_call()

    async def first_answer():
        replica = SimpleNamespace(
            handle_request=cancel_own_call,
            handle_request_streaming=stream,
            handle_request_with_rejection=stream,
        )
        request = ASGIRequest(
            pickled_request_metadata=pickle.dumps(RequestMetadata("a", "b")),
            request_args=pickle.dumps(()),
            request_kwargs=pickle.dumps({}),
        )
        answer = getattr(Replica, f"HandleRequest{kind}")(replica, request, None)
        return await (anext(answer) if inspect.isasyncgen(answer) else answer)

    assert (await asyncio.create_task(first_answer())).is_error, "Serve no longer needs the patch"
    for name, handler in list(vars(Replica).items()):
        if name.startswith("HandleRequest"):
            monkeypatch.setattr(Replica, name, handler)  # So that it is restored.
    ray_compat.stop_answering_cancelled_calls.__wrapped__()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(first_answer())


@pytest.mark.anyio
async def test_direct_ingresses_share_one_port_whatever_serve_gives_them(monkeypatch):
    from ray.serve._private import replica
    from ray.serve.config import HTTPOptions

    monkeypatch.setattr(replica, "start_asgi_http_server", replica.start_asgi_http_server)
    ray_compat.share_direct_port("127.0.0.1", port := free_port())
    options = {"event_loop": asyncio.get_running_loop(), "enable_so_reuseport": False}
    start = replica.start_asgi_http_server
    for task, server in [await start(None, HTTPOptions(port=0), **options) for _ in range(2)]:
        await asyncio.to_thread(wait_until, partial(getattr, server, "started"))
        assert server.servers[0].sockets[0].getsockname() == ("127.0.0.1", port)
        server.should_exit = True
        await task
