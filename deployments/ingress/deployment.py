"""The ingress as a Serve deployment."""

from collections.abc import Mapping
from typing import Any, TypedDict

from ray import serve
from starlette.applications import Starlette

from exserve.client.cluster_status import cluster_status
from exserve.client.failover import RetryPolicy
from exserve.client.remote import RemoteModel
from exserve.client.transport import Handle
from exserve.config import IngressConfig, ModelConfig
from exserve.config.ingress import KeyLimits
from exserve.deployments.ingress.auth import configured_keys
from exserve.deployments.ingress.routes import build_app
from exserve.deployments.local import listen_if_direct
from exserve.deployments.options import pin_version, scaling_options, with_transport
from exserve.engine.frontend.allocator import RELAY_ALLOCATOR_ENV, tune_interpreter
from exserve.naming import INGRESS_NAME
from exserve.ray_compat import bound_deployment, stop_answering_cancelled_calls


class UserConfig(TypedDict):
    """What Serve hands to a running ingress, with no restart. Its dashboard shows all of it."""

    models: dict[str, tuple[str, str | None]]
    """By served name, a deployment's name and its application, which is `None` for our own."""
    parents: dict[str, str]
    """By adapter, its model."""
    keys: dict[str, str]
    """By the digest of each key in `api_key`, in hex, its name."""
    requires_key: bool
    key_limits: dict[str, dict[str, Any]]


def bind_ingress(
    models: Mapping[str, serve.Application | Handle], config: IngressConfig
) -> serve.Application:
    """The HTTP API for `models`, which maps each served name to its `ModelReplica`."""
    parents = {adapter: name for name, model in models.items() for adapter in _adapters(model)}
    user_config = UserConfig(
        models={name: _target(model) for name, model in models.items()},
        parents=parents,
        keys={digest.hex(): name for digest, name in configured_keys(config).items()},
        requires_key=config.requires_key,
        key_limits={name: limits.model_dump() for name, limits in config.key_limits.items()},
    )
    deployment = serve.deployment(
        name=INGRESS_NAME,
        # Requests wait in the engine, which answers 429 when its queue is full, and never in Serve.
        max_ongoing_requests=100_000,
        ray_actor_options=with_transport({"num_cpus": 0.25}, RELAY_ALLOCATOR_ENV),
        user_config=user_config,
        **scaling_options(config),
    )(Ingress)
    # The version leaves out the values in `user_config`, but has its names. A replica that runs
    # other code under the same release number would ignore one it lacks, such as `requires_key`.
    fixed = config.model_copy(update={"api_key": None, "key_limits": {}})
    return pin_version(deployment, fixed, sorted(user_config)).bind(models, config, parents)


def _adapters(model: serve.Application | Handle) -> list[str]:
    arguments = bound_deployment(model).init_args if isinstance(model, serve.Application) else ()
    return [name for each in arguments if isinstance(each, ModelConfig) for name in each.adapters]


def _target(model: serve.Application | Handle) -> tuple[str, str | None]:
    if isinstance(model, serve.Application):
        return bound_deployment(model).name, None
    return model.deployment_name, model.app_name


@serve.ingress()
class Ingress:
    def __init__(
        self, models: Mapping[str, Handle], config: IngressConfig, parents: Mapping[str, str]
    ) -> None:
        stop_answering_cancelled_calls()
        listen_if_direct()
        self._retries = RetryPolicy(wait_s=config.wake_timeout_s)
        self._remotes: dict[tuple[str, str], RemoteModel] = {}
        """By deployment and application. A model that is removed and added again reuses its own."""
        self._handles = models
        self._app = build_app(
            self._connect(), lambda: cluster_status(self._handles), config, parents
        )

    def __serve_build_asgi_app__(self) -> Starlette:
        tune_interpreter()
        return self._app

    async def reconfigure(self, user_config: UserConfig) -> None:
        """Requests and sessions that are open go on, and see the change at their next step."""
        own_app = serve.get_replica_context().app_name
        self._handles = {
            name: Handle(deployment, app or own_app)
            for name, (deployment, app) in user_config["models"].items()
        }
        self._app.state.registry.replace(self._connect(), user_config["parents"])
        keys = {bytes.fromhex(digest): name for digest, name in user_config["keys"].items()}
        self._app.state.keyring.replace_configured(keys, requires_key=user_config["requires_key"])
        limits = user_config["key_limits"].items()
        self._app.state.quotas.limits = {name: KeyLimits.parse(each) for name, each in limits}
        self._app.state.quotas.warn_of_unserved(self._app.state.registry.models)

    def _connect(self) -> dict[str, RemoteModel]:
        return {
            name: self._remotes.setdefault(
                (handle.deployment_name, handle.app_name), RemoteModel(handle, self._retries)
            )
            for name, handle in self._handles.items()
        }
