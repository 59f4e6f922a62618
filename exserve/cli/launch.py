"""Everything that the command asks of Ray and Serve."""

import asyncio
import math
import socket
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import ray
from ray import serve
from ray.exceptions import RayError

from exserve import ray_compat
from exserve.addresses import pin_loopback, resolve
from exserve.cli.console import Progress, note
from exserve.cli.settings import Settings
from exserve.cli.summary import Summary
from exserve.client.cluster_status import Details, explain, last_line, serving_status, start_error
from exserve.config import AppConfig, IngressConfig, ModelConfig
from exserve.deployments.app import build, requested
from exserve.deployments.local import DirectIngress, start_local_ray
from exserve.deployments.options import VERSION_PREFIX
from exserve.engine.stopwatch import startup
from exserve.errors import ConfigError, ExserveError, ModelLoadError, UnavailableError
from exserve.naming import INGRESS_NAME, deployment_name, served_name
from exserve.status import adapters_version

_START_POLL_S = 0.2
_WATCH_POLL_S = 5
_CONTROLLER_POLL_S = 0.1
_STATUS_TIMEOUT_S = 60
_MAX_SILENT_CHECKS = 45
"""At 60 s without its GCS, Ray ends the driver and says nothing."""
_LOOPBACK = "127.0.0.1"
_VITAL_PROCESSES = {"gcs_server": "GCS", "raylet": "raylet"}


class Launch:
    """One application on one cluster: a private Ray, unless there is an `address`."""

    def __init__(
        self, settings: Settings, address: str | None, progress: Progress, *, may_update: bool
    ) -> None:
        self._progress = progress
        self._settings = settings
        self._address = address
        self._may_update = may_update
        self._direct = None
        if settings.direct_ingress:
            self._direct = DirectIngress(settings.app_name, settings.http.host, settings.http.port)
        self.is_update = False
        self._is_submitted = False
        # Orders submitting against deleting, so that an early Ctrl-C leaves nothing deployed.
        self._lock = threading.Lock()
        self._is_stopping = False
        self._loss: str | None = None
        self._num_silent_checks = 0

    def join_ray(self, *, verbose: bool) -> None:
        # Ray records its driver's command line, which may hold the API key.
        ray_compat.set_process_title("exserve serve")
        num_cpus = self._count_cpus()
        try:
            if self._address is None:
                start_local_ray(reserved_cpus=num_cpus, log_to_driver=True, direct=self._direct)
            else:
                ray.init(address=resolve(self._address), log_to_driver=verbose)
        except Exception as error:
            action = "start Ray" if self._address is None else f"join Ray at {self._address}"
            raise UnavailableError(f"cannot {action}: {last_line(str(error))}") from None
        threading.Thread(target=self._watch_node, name="exserve-watch", daemon=True).start()

    def check_ray(self) -> None:
        """Raise if Ray is lost. It never blocks, as Ray's own calls then do. Call it each second.

        Silence is counted in calls, so that the time for which Ctrl-Z stops us does not count.
        """
        self._num_silent_checks += 1
        codes = ray_compat.dead_processes() if self._address is None else {}
        for process, name in _VITAL_PROCESSES.items():
            if process in codes and not self._loss:
                code = codes[process]
                fate = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                log = f"{ray_compat.log_folder()}/{process}.out"
                self._loss = f"Ray's {name} {fate}; see {log}, and start the command again"
        if self._num_silent_checks > _MAX_SILENT_CHECKS and not self._loss:
            self._loss = f"Ray's GCS has not answered for {_MAX_SILENT_CHECKS} s"
        if self._loss:
            raise UnavailableError(self._loss)

    @property
    def is_ray_lost(self) -> bool:
        return self._loss is not None

    def deploy(self) -> Summary:
        """Return once every model answers, sleeps or has failed. Raise if all have failed."""
        try:
            self._check_name()
            proxy = self._start_serve()
            startup.lap("Serve")
            self._progress.finish("Ray", "Joined Ray" if self._address else "Started Ray")
            before = self._deployed_adapters() if self.is_update else {}
            self._submit()
            for name in self._settings.app.models:
                self._progress.enter(name, "updating" if self.is_update else "deploying")
            proxy.result()
            models = self._wait_until_settled()
            self._undo_refused_adapters(before)
            return self._summarize(models)
        except ExserveError:
            raise
        except Exception as error:
            raise UnavailableError(f"cannot deploy: {last_line(str(error))}") from None

    def watch(self) -> None:
        """Raise once the application is gone. Serve itself replaces replicas that fail."""
        while True:
            # Ray restarts a controller that dies, and the replicas serve on meanwhile.
            with suppress(RayError):
                self.deployments()
            time.sleep(_WATCH_POLL_S)

    def update(self, app: AppConfig) -> None:
        """Change what `deploy` started. `ingress_error` and `load_errors` say how that ends."""
        before, self._settings = self._settings, self._settings.model_copy(update={"app": app})
        try:
            self._submit()
        except Exception as error:
            self._settings = before
            raise UnavailableError(f"cannot deploy: {last_line(str(error))}") from None

    def deployments(self) -> Details:
        """Serve's status of each deployment, by name. Raise if the application is gone."""
        application = _application(self._settings.app_name)
        if application is None:
            self._is_submitted = False
            raise UnavailableError(f"the application {self._settings.app_name!r} was deleted")
        deployments: Details = application["deployments"]
        return deployments

    def ingress_error(self, deployments: Details) -> str | None:
        """Why the ingress failed to start. Empty if it has started, and `None` until it settles."""
        ingress = deployments[INGRESS_NAME]
        return start_error(ingress) or ("" if _is_complete(ingress) else None)

    def load_errors(self, deployments: Details, names: Collection[str]) -> dict[str, str] | None:
        """Why any of these models failed to load, or `None` until they and the ingress settle."""
        models = {name: deployments[deployment_name(name)] for name in names}
        for name, model in models.items():
            self._report(name, model)
        if not all(map(_is_settled, [deployments[INGRESS_NAME], *models.values()])):
            return None
        errors = {
            name: start_error(model) or self._adapter_error(name, model)
            for name, model in models.items()
        }
        return None if None in errors.values() else {k: v for k, v in errors.items() if v}

    def delete(self) -> None:
        """Delete the application, if this command deployed it, and wait for its streams."""
        with self._lock:
            self._is_stopping = True
        if self._is_submitted and not self.is_update:
            ray_compat.begin_deleting(self._settings.app_name)
            while _application(self._settings.app_name):
                time.sleep(_CONTROLLER_POLL_S)

    def _deployed_adapters(self) -> dict[str, dict[str, str]]:
        """Of each model that runs already."""
        deployed, settings = self.deployments(), self._settings
        return {
            name: config.adapters
            for name in settings.app.models
            if (own := deployment_name(name)) in deployed
            for config in asyncio.run(ray_compat.deployed_args(own, settings.app_name))
            if isinstance(config, ModelConfig)
        }

    def _adapter_error(self, name: str, deployment: Details) -> str | None:
        """Why a replica has refused an adapter. Empty if none has, and `None` until all know."""
        model = self._settings.app.models[name]
        replicas = (status := asyncio.run(serving_status(deployment))).replicas.values()
        if model.adapters and status.state == "unknown":  # None of them has answered.
            return None
        if any(each.adapters_version != adapters_version(model.adapters) for each in replicas):
            return None
        return next((error for each in replicas for error in each.adapter_errors), "")

    def _undo_refused_adapters(self, before: dict[str, dict[str, str]]) -> None:
        """Running replicas go on without a bad adapter, but no new one could start with it."""
        if not before:
            return
        while (errors := self.load_errors(deployments := self.deployments(), before)) is None:
            time.sleep(_START_POLL_S)
        app = self._settings.app
        refused = {
            k: v for k, v in errors.items() if not start_error(deployments[deployment_name(k)])
        }
        if refused:
            undone = {k: app.models[k].model_copy(update={"adapters": before[k]}) for k in refused}
            self.update(app.model_copy(update={"models": app.models | undone}))
            reasons = (f"{name} keeps its adapters: {error}" for name, error in refused.items())
            raise ModelLoadError("; ".join(reasons))

    def _watch_node(self) -> None:
        """A raylet that is frozen, or that we did not start, is known to be lost by the GCS."""
        node_id = ray.get_runtime_context().get_node_id()
        while not self._loss:
            with suppress(RayError):
                nodes = ray.nodes()  # type: ignore[no-untyped-call]
                self._num_silent_checks = 0
                if not any(node["Alive"] for node in nodes if node["NodeID"] == node_id):
                    self._loss = self._loss or "Ray's raylet on this machine stopped answering"
            time.sleep(_WATCH_POLL_S)

    def _count_cpus(self) -> int:
        app = self._settings.app
        return app.ingress.max_replicas + sum(
            model.max_replicas * math.ceil(requested(model, "num_cpus"))
            for model in app.models.values()
        )

    def _check_name(self) -> None:
        name = self._settings.app_name
        if (application := _application(name)) is None:
            return
        taken = f"the cluster already runs {name!r}"
        if not ray_compat.deployed_version(INGRESS_NAME, name).startswith(VERSION_PREFIX):
            raise ConfigError(f"{taken}, which exserve did not build; use another --app-name")
        if application["source"] == "declarative":
            raise ConfigError(f"{taken} from a Serve config; update that, or use --app-name")
        if not self._may_update:
            raise ConfigError(f"{taken}; update it with --detach, or use another --app-name")
        if not self._settings.app.ingress.requires_key and _requires_key(name):
            raise ConfigError(f"{taken} with an API key; give a key again, or delete it first")
        self.is_update = True
        kept = {INGRESS_NAME, *map(deployment_name, self._settings.app.models)}
        if removed := sorted(application["deployments"].keys() - kept):
            note(f"Removing {', '.join(map(served_name, removed))}")

    def _start_serve(self) -> Future[None]:
        """A private Ray's proxy may still be starting, so that replicas start beside it."""
        http = self._settings.http
        self._progress.enter("Ray", "starting Serve")
        given = http.for_serve()
        if self._direct:  # Serve cannot do without its proxy, which goes to a spare port.
            with socket.create_server((_LOOPBACK, 0)) as spare:
                given |= {"host": _LOOPBACK, "port": spare.getsockname()[1]}
        options = {"host": http.host} | given
        proxy = ThreadPoolExecutor(1).submit(serve.start, http_options=options)
        while not wait([proxy], _CONTROLLER_POLL_S).done:
            if self._address is None and ray_compat.find_controller():
                return proxy
        proxy.result()
        # A Serve that was running already keeps its own options.
        for key, value in given.items():
            if getattr(ray_compat.http_options(), key) != value:
                raise ConfigError(f"Serve already runs on this cluster with another {key}; omit it")
        return proxy

    def _submit(self) -> None:
        settings = self._settings
        target = serve.RunTarget(build(settings.app), settings.app_name, settings.route_prefix)
        with self._lock:
            if not self._is_stopping:
                self._is_submitted = True
                serve.run_many([target], wait_for_applications_running=False)
        _wait_until_applied()

    def _wait_until_settled(self) -> dict[str, Details]:
        """Return each model's deployment. Old replicas may still be finishing their streams."""
        while True:
            deployments = self.deployments()
            models = {
                name: deployments[deployment_name(name)] for name in self._settings.app.models
            }
            errors = {
                name: error for name, model in models.items() if (error := start_error(model))
            }
            if len(errors) == len(models):
                raise ModelLoadError("; ".join(map(": ".join, errors.items())))
            if error := start_error(deployments[INGRESS_NAME]):
                raise UnavailableError(f"cannot start the ingress: {error}")
            pending = {name: each for name, each in deployments.items() if not _is_settled(each)}
            for name, model in models.items():
                self._report(name, model)
            if not pending:
                return models
            if pending.keys() == {INGRESS_NAME}:
                self._progress.enter(
                    "HTTP", asyncio.run(explain(pending[INGRESS_NAME])) or "starting"
                )
            time.sleep(_START_POLL_S)

    def _report(self, name: str, model: Details) -> None:
        if start_error(model) or not model["target_num_replicas"]:
            self._progress.finish(name)
        elif _is_complete(model):
            self._progress.finish(name, f"{'Updated' if self.is_update else 'Loaded'} {name}")
        elif phase := asyncio.run(explain(model)):
            self._progress.enter(name, phase)

    def _summarize(self, models: dict[str, Details]) -> Summary:
        settings = self._settings
        http = settings.http if self._direct else ray_compat.http_options()
        return Summary(
            scheme="https" if http.ssl_certfile else "http",
            host=http.host or settings.http.host,
            port=http.port,
            route_prefix=settings.route_prefix,
            ray_address=pin_loopback(ray.get_runtime_context().gcs_address),
            log_folder=None if self._address else ray_compat.log_folder(),
            app=settings.app,
            models={
                name: asyncio.run(serving_status(model, _STATUS_TIMEOUT_S))
                for name, model in models.items()
            },
            errors={name: error for name, model in models.items() if (error := start_error(model))},
        )


def _requires_key(app_name: str) -> bool:
    arguments = asyncio.run(ray_compat.deployed_args(INGRESS_NAME, app_name))
    return any(isinstance(each, IngressConfig) and each.requires_key for each in arguments)


def _is_settled(deployment: Details) -> bool:
    return bool(start_error(deployment)) or _is_complete(deployment)


def _is_complete(deployment: Details) -> bool:
    return bool(
        deployment["num_running_replicas_at_target_version"] >= deployment["target_num_replicas"]
    )


def _application(name: str) -> Details | None:
    details: Details | None = _serve_details()["applications"].get(name)
    return details


def _wait_until_applied() -> None:
    """Until its loop has gone round, the controller describes the deployments as they were."""

    def count_loops() -> int:
        return int(_serve_details()["controller_health_metrics"]["num_control_loops"])

    goal = count_loops() + 2
    while count_loops() < goal:
        time.sleep(_CONTROLLER_POLL_S)


def _serve_details() -> Details:
    if (controller := ray_compat.find_controller()) is None:
        return {"applications": {}}
    details: Details = ray.get(ray_compat.request_serve_details(controller))
    return details
