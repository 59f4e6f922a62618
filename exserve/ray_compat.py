"""Every private name of Ray that exserve uses. They are why Ray's minor version is pinned.

Ray reads its environment variables when it is imported, so each function imports what it needs.
"""

from __future__ import annotations

import asyncio
import functools
from contextlib import AbstractContextManager, aclosing
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable

    from ray.actor import ActorHandle
    from ray.serve import Application, Deployment
    from ray.serve.config import HTTPOptions
    from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator
    from ray.serve.request_router import PendingRequest, RequestRouter

    Response = DeploymentResponse[Any] | DeploymentResponseGenerator[Any]

MAX_MESSAGE_BYTES = 2**30

# This machine and this process


def count_cpus() -> int:
    """The logical CPUs, or a container's limit."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True))


def count_gpus() -> int:
    """The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` does not hide."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    installed = Nvidia.get_current_node_num_accelerators()
    visible = Nvidia.get_current_process_visible_accelerator_ids()
    return installed if visible is None else min(installed, len(visible))


def find_cluster_address() -> str:
    """The address that "auto" stands for. Raises `ConnectionError` if no Ray runs."""
    from ray._private.services import get_ray_address_from_environment

    return str(get_ray_address_from_environment("auto", None))


def minimal_agent() -> AbstractContextManager[object]:
    """A node that is started under this has an agent with no metrics, logs or jobs to serve.

    The full one takes seconds to import, and on busy cores the raylet gives up on it after 15.
    """
    from unittest import mock

    return mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError)


def no_dashboard() -> AbstractContextManager[object]:
    """Even without a dashboard, a head waits seconds for a process that only reports its usage."""
    from unittest import mock

    return mock.patch("ray._private.services.start_api_server", return_value=(None, None))


def log_folder() -> str:
    from ray._private.worker import global_worker

    assert global_worker.node is not None
    return str(global_worker.node.get_logs_dir_path())


def dead_processes() -> dict[str, int]:
    """By name, the exit codes of the processes that this one's `ray.init` started and has lost."""
    from ray._private.worker import global_worker

    assert global_worker.node is not None
    return {name: process.returncode for name, process in global_worker.node.dead_processes()}


def set_process_title(title: str) -> None:
    from ray._raylet import setproctitle  # type: ignore[attr-defined]

    setproctitle(title)


@functools.cache
def stop_answering_cancelled_calls() -> None:
    """Call this in a replica's constructor, before Serve registers its gRPC handlers.

    Those catch a call's cancellation and send it to the caller as an error. The caller has gone,
    so the send fails, and gRPC never frees the buffers of a send that fails.
    """
    from ray.serve._private.replica import Replica

    def unless_cancelled(response: Any) -> Any:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
        return response

    def unary(handler: Any) -> Any:
        async def handle(*arguments: Any) -> Any:
            return unless_cancelled(await handler(*arguments))

        return handle

    def streaming(handler: Any) -> Any:
        async def handle(*arguments: Any) -> AsyncIterator[Any]:
            async with aclosing(handler(*arguments)) as responses:
                async for response in responses:
                    yield unless_cancelled(response)

        return handle

    for name in ("HandleRequest", "HandleRequestWithRejection"):
        setattr(Replica, name, unary(getattr(Replica, name)))
        setattr(Replica, f"{name}Streaming", streaming(getattr(Replica, f"{name}Streaming")))


def share_direct_port(host: str, port: int) -> None:
    """Call this in the constructor of a direct ingress, which Serve gives a port of its own.

    Its replicas then all listen on this one, and the kernel deals the connections among them.
    """
    from ray.serve._private import replica

    start = replica.start_asgi_http_server  # type: ignore[attr-defined]

    async def start_shared(app: Any, options: HTTPOptions, **others: Any) -> Any:
        options = options.model_copy(update={"host": host, "port": port})
        others["enable_so_reuseport"] = True
        return await start(app, options, **others)

    replica.start_asgi_http_server = start_shared  # type: ignore[attr-defined, assignment]


# Deployments, before they run


def bound_deployment(application: Application) -> Deployment:
    return application._bound_deployment


def set_version(deployment: Deployment, version: str) -> None:
    """Serve assigns its own version just before it serializes the config; this one overrides it."""
    from ray.serve._private.config import DeploymentConfig

    class PinnedConfig(DeploymentConfig):
        def to_proto(self) -> Any:
            proto = super().to_proto()  # type: ignore[no-untyped-call]
            proto.version = version
            return proto

    fields = dict(deployment._deployment_config)
    deployment._deployment_config = PinnedConfig.model_construct(**fields)


# Serve's controller. Ray must be connected, or these would start a cluster.


def find_controller() -> ActorHandle[Any] | None:
    """`None` where Serve does not run."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client._controller if client else None


def request_serve_details(controller: ActorHandle[Any]) -> Any:
    """An object ref of `ray.serve.schema.ServeInstanceDetails`, as a dict."""
    return controller.get_serve_instance_details.remote()


async def list_deployments(controller: ActorHandle[Any]) -> list[tuple[str, str]]:
    """Each one's application and name. Far lighter on the controller than `serve.status`."""
    return [(each.app_name, each.name) for each in await controller.list_deployment_ids.remote()]


def deployed_version(name: str, app_name: str) -> str:
    """Empty where there is no such deployment."""
    import ray
    from ray.serve._private.common import DeploymentID

    if (controller := find_controller()) is None:
        return ""
    config: Any = ray.get(controller.get_deployment_config.remote(DeploymentID(name, app_name)))
    return str(config.version) if config else ""


async def deployed_args(name: str, app_name: str) -> tuple[Any, ...]:
    """What a deployment's next replica will be constructed with."""
    from ray import cloudpickle
    from ray.serve.generated.serve_pb2 import DeploymentRoute  # type: ignore[attr-defined]

    controller = await asyncio.to_thread(find_controller)
    assert controller is not None
    route = DeploymentRoute.FromString(await controller.get_deployment_info.remote(name, app_name))
    return tuple(cloudpickle.loads(route.deployment_info.replica_config.init_args))


async def on_each_deploy(callback: Callable[[], object]) -> Callable[[], None]:
    """In a replica: call back now, and when its deployment's config changes. Returns `stop`.

    After SIGTERM, Ray lets a worker's calls end before it exits, and the controller holds a long
    poll for up to a minute. So SIGTERM cancels the poll.
    """
    import ray
    from ray import serve
    from ray._private import worker
    from ray.serve._private.long_poll import LongPollClient, LongPollNamespace

    class Poller(LongPollClient):
        def _process_update(self, updates: Any) -> None:
            if self.is_running:  # Serve would take the cancellation for an update.
                super()._process_update(updates)

    replica = serve.get_replica_context().replica_id
    key: Any = LongPollNamespace.DEPLOYMENT_CONFIG, replica.deployment_id
    listeners: Any = {key: lambda _: callback()}
    controller, loop = await asyncio.to_thread(find_controller), asyncio.get_running_loop()
    poller = Poller(controller, listeners, loop, replica.unique_id)
    # Ray's signal handler calls this. Only the main thread, which is Ray's, could replace that.
    hook = "raise_sys_exit_with_custom_error_message"
    exit_worker = getattr(worker, hook)

    def stop() -> None:
        setattr(worker, hook, exit_worker)
        poller.stop()
        if poll := getattr(poller, "_current_ref", None):
            ray.cancel(poll)

    def stop_and_exit(*arguments: Any, **options: Any) -> None:
        loop.call_soon_threadsafe(stop)
        exit_worker(*arguments, **options)

    setattr(worker, hook, stop_and_exit)
    return stop


def http_options() -> HTTPOptions:
    """Those in force on the cluster."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client is not None
    options: HTTPOptions = client.http_config
    return options


def begin_deleting(app_name: str) -> None:
    """`serve.delete` would give up waiting after a minute, and streams may take longer to drain."""
    from ray import serve

    serve.delete(app_name, _blocking=False)


def has_failed_to_start(status: str, message: str) -> bool:
    """Only a deploy gets the status. A replica that fails later leaves nothing but these words.

    One that lost its node is not at fault, and Serve starts it again on another.
    """
    is_lost = "its node has died" in message or "The actor never ran" in message
    return status == "DEPLOY_FAILED" or ("failed to start" in message and not is_lost)


# Replicas' actors. `ValueError` means that the actor has gone.


def replica_actor(actor_name: str) -> ActorHandle[Any]:
    import ray
    from ray.serve._private.constants import SERVE_NAMESPACE

    actor: ActorHandle[Any] = ray.get_actor(actor_name, SERVE_NAMESPACE)
    return actor


def has_process(actor: ActorHandle[Any]) -> bool:
    from ray._private.state import actors

    return bool(actors(actor._actor_id.hex()).get("Pid"))


async def run_in_actor(actor: ActorHandle[Any], function: Callable[[object], Any]) -> Any:
    """Unlike a call through a handle, it needs no running replica and does not count as load."""
    return await actor.__ray_call__.remote(function)


# Handles and routers


def bind_to_running_loop(handle: DeploymentHandle[Any]) -> DeploymentHandle[Any]:
    """A copy that routes on this loop and speaks gRPC, whatever Serve's flags say here.

    Together the two cut a message's cost to about a quarter.
    """
    from ray.serve._private.request_router import replica_wrapper
    from ray.serve.handle import DeploymentHandle

    # Logprobs outgrow the default of 4 MiB, which Serve reads once, at import.
    cap = "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH"
    setattr(replica_wrapper, cap, max(getattr(replica_wrapper, cap), MAX_MESSAGE_BYTES))

    copy: DeploymentHandle[Any] = DeploymentHandle(
        handle.deployment_name, handle.app_name, handle_options=handle.handle_options
    )
    copy._init(_run_router_in_separate_loop=False)  # type: ignore[no-untyped-call]
    return copy.options(stream=False, _by_reference=False, response_serialization="pickle")


def silence_grpc_poller(loop: asyncio.AbstractEventLoop) -> None:
    """gRPC raises harmless errors in a process where it serves more than one loop."""
    from ray.serve._private.utils import asyncio_grpc_exception_handler

    loop.set_exception_handler(asyncio_grpc_exception_handler)


def request_router(handle: DeploymentHandle[Any]) -> RequestRouter | None:
    """That of a handle from `bind_to_running_loop`, once it has heard from the controller."""
    router: RequestRouter | None = handle._router._asyncio_router.request_router  # type: ignore[union-attr]
    return router


def cancel_call(response: Response) -> None:
    """Serve's `cancel` misses a call that has reached a replica but whose caller is yet to wake."""

    def cancel_assigned(assignment: Any) -> None:
        if not assignment.cancelled() and assignment.exception() is None:
            assignment.result().cancel()

    response.cancel()  # type: ignore[no-untyped-call]
    response._replica_result_future.add_done_callback(cancel_assigned)


def is_assigned(response: Response) -> bool:
    """Whether a replica has the call. For a unary call, Serve learns that only with the answer."""
    return response._replica_result is not None


def assigned_actor_id(response: Response) -> object | None:
    return getattr(response._replica_result, "_actor_id", None)


class MatchByIdentity:
    """A mixin for a `RequestRouter`, which gives a chosen replica to the call it was chosen for.

    Serve looks the call up by an id that all calls for one HTTP request share. It finds only the
    first of those, and spins on the event loop over the second.
    """

    def on_replica_chosen(self, pending: PendingRequest, replica: Any) -> None:
        """Called before the call is sent."""

    def _fulfill_next_pending_request(
        self: Any, replica: Any, request_metadata: object = None
    ) -> None:
        for pending in self._pending_requests_to_fulfill:
            if pending.metadata is request_metadata and not pending.future.done():
                self._record_queue_wait_time(pending)
                self._remove_pending_request_from_indices(pending)
                self.on_replica_chosen(pending, replica)
                pending.future.set_result(replica)
                return
