"""`exserve serve CONFIG --reload`: apply each edit of the file, or say why it changes nothing."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ray.exceptions import RayError

from exserve.cli.console import Progress, note, print_error
from exserve.cli.launch import Launch
from exserve.cli.preflight import fetch_adapters, prepare_app
from exserve.cli.settings import Flags, Settings, read_config_file
from exserve.client.cluster_status import Details
from exserve.config import AppConfig, ModelConfig
from exserve.deployments.replica.deployment import LIVE_SETTINGS
from exserve.errors import ConfigError, ExserveError

_POLL_S = 0.5
_FIXED_SETTINGS = {"http": "http_options", "app_name": "name", "route_prefix": "route_prefix"}


class _Model(NamedTuple):
    """The two differ on a private Ray, where a model is named by its folder and is given cores."""

    written: ModelConfig
    running: ModelConfig


class Reloader:
    """`written` is what the file and the flags said, and `running` is that as it was deployed."""

    def __init__(
        self,
        path: Path,
        flags: Flags,
        launch: Launch,
        progress: Progress,
        *,
        written: Settings,
        running: AppConfig,
        is_private: bool,
    ) -> None:
        self._path = path
        self._flags = flags
        self._launch = launch
        self._progress = progress
        self._is_private = is_private
        self._settings = written
        self._models = self._loaded = _pair(written.app, running)
        """`_loaded` is what a model goes back to if its edit cannot load."""
        self._started_ingress = written.app.ingress
        """What the ingress goes back to if its edit cannot start."""
        self._is_updating = self._has_ingress_failed = False
        self._last_read: bytes | None = None
        self._last_tried: bytes | None = None

    def watch(self) -> None:
        """Raises, as `Launch.watch` does, once the application is gone."""
        while True:
            with suppress(RayError):  # Ray restarts a controller that dies.
                self.poll()
            time.sleep(_POLL_S)

    def poll(self) -> None:
        """A file counts only if it reads the same twice, so that one being saved is not applied."""
        try:
            content = self._path.read_bytes()
        except OSError:
            content = b""  # Reading it as a config will say what is wrong.
        is_steady, self._last_read = content == self._last_read, content
        if is_steady and content != self._last_tried:
            self._last_tried = content
            try:
                self._apply(self._flags.override(read_config_file(self._path)))
            except ExserveError as error:
                print_error(f"not reloaded: {error}")
        deployments = self._launch.deployments()
        errors = self._launch.load_errors(deployments, self._changed())
        if self._is_updating and self._settle_ingress(deployments) and errors is not None:
            self._finish(errors)

    def _apply(self, settings: Settings) -> None:
        app, before = settings.app, self._settings
        written = {name: model.written for name, model in self._models.items()}
        if settings == before and app.models == written:
            return
        for field, name in _FIXED_SETTINGS.items():
            if getattr(settings, field) != getattr(before, field):
                raise ConfigError(f"{name}: changes only when the command is started again")
        if before.app.ingress.requires_key and not app.ingress.requires_key:
            raise ConfigError("it would leave the server with no API key; to do that, start again")
        if self._is_private:
            kept = {name: m for name in app.models if (m := self._keep(name, app.models[name]))}
            app = prepare_app(app, self._progress, kept)
        self._launch.update(app)
        if removed := sorted(self._models.keys() - app.models.keys()):
            note(f"Removing {', '.join(removed)}")
        for name in self._changed():  # An earlier edit may still have been loading.
            self._progress.finish(name)
        self._settings, self._models, self._is_updating = settings, _pair(settings.app, app), True
        self._has_ingress_failed = False
        for name in self._changed():
            self._progress.enter(name, "deploying")

    def _keep(self, name: str, model: ModelConfig) -> ModelConfig | None:
        """The model with the folders and cores that it has now, unless its edit restarts it.

        Finding them anew would restart it, if its hub branch has moved or a model has been added.
        """
        if (now := self._models.get(name)) is None:
            return None
        if any(v != getattr(model, k) for k, v in now.written if k not in LIVE_SETTINGS):
            return None
        found = {key: value for key, value in now.running if value != getattr(now.written, key)}
        new = {k: v for k, v in model.adapters.items() if v != now.written.adapters.get(k)}
        folders = now.running.adapters | fetch_adapters(now.running, new, self._progress)
        adapters = {adapter: folders[adapter] for adapter in model.adapters}
        return model.model_copy(update=found | {"adapters": adapters})

    def _changed(self) -> list[str]:
        return [name for name, model in self._models.items() if model != self._loaded.get(name)]

    def _settle_ingress(self, deployments: Details) -> bool:
        """Whether its outcome is known. It is undone before models settle, since it may be down."""
        if self._has_ingress_failed:
            return True
        if (error := self._launch.ingress_error(deployments)) is None:
            return False
        app, started = self._settings.app, self._started_ingress
        if not error:
            self._started_ingress = app.ingress
            return True
        self._has_ingress_failed = True
        if app.ingress == started:
            print_error(f"cannot start the ingress: {error}")
            return True
        if app.ingress.requires_key and not started.requires_key:
            error += "; the server still has no API key"
        undone = app.model_copy(update={"ingress": started})
        self._settings = self._settings.model_copy(update={"app": undone})
        self._run(self._models)
        print_error(f"the edit of the ingress is undone, since it cannot start: {error}")
        return True

    def _finish(self, errors: dict[str, str]) -> None:
        """A model that could not load goes back to what it was, or goes away if it is new."""
        models = {
            name: self._loaded[name] if name in errors else model
            for name, model in self._models.items()
            if name in self._loaded or name not in errors
        } or self._loaded
        if errors:
            self._run(models)
        elif not self._has_ingress_failed:
            note(f"Reloaded {self._path}")
        for name, error in errors.items():
            print_error(f"the edit of {name} is undone, since it cannot load: {error}")
        self._models, self._loaded, self._is_updating = models, models, False

    def _run(self, models: dict[str, _Model]) -> None:
        running = {name: model.running for name, model in models.items()}
        self._launch.update(self._settings.app.model_copy(update={"models": running}))


def _pair(written: AppConfig, running: AppConfig) -> dict[str, _Model]:
    return {name: _Model(model, running.models[name]) for name, model in written.models.items()}
