"""What to serve: a model or a config file, with the flags laid over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, SecretStr, ValidationError, model_validator

from exserve.cli.exits import UsageError
from exserve.config import AppConfig, Config, ModelConfig
from exserve.config.base import given_settings
from exserve.config.paths import File, anchor_model
from exserve.config.problems import describe
from exserve.config.values import AS_INTEGER, AS_SECONDS, Name, Seconds
from exserve.errors import ConfigError
from exserve.naming import DEFAULT_APP_NAME

RoutePrefix = Annotated[str, Field(pattern=r"^(/|(/[\w.~-]+)+)$")]
ConfigT = TypeVar("ConfigT", bound=Config)

_MODEL_FLAGS = ("replicas", "cache_tokens", "max_seq_len", "cache_bits", "gpus_per_replica")


class HttpOptions(Config):
    """Serve's `http_options`, except that the host defaults to loopback."""

    host: Name = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535), AS_INTEGER] = 8000
    root_path: str = ""
    request_timeout_s: Seconds | None = None
    keep_alive_timeout_s: Annotated[int, Field(gt=0), AS_SECONDS] | None = None
    ssl_certfile: File | None = None
    ssl_keyfile: File | None = None
    ssl_keyfile_password: SecretStr | None = None
    ssl_ca_certs: File | None = None

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        wants_tls = self.ssl_certfile or self.ssl_keyfile or self.ssl_ca_certs
        if wants_tls and not (self.ssl_certfile and self.ssl_keyfile):
            raise ValueError("HTTPS needs both ssl_certfile and ssl_keyfile")
        return self

    def for_serve(self) -> dict[str, Any]:
        """The options that the user gave, and no others."""
        options = self.model_dump(exclude_unset=True)
        if self.ssl_keyfile_password:
            options["ssl_keyfile_password"] = self.ssl_keyfile_password.get_secret_value()
        return options


class Settings(Config):
    app: AppConfig
    app_name: Name = DEFAULT_APP_NAME
    route_prefix: RoutePrefix = "/"
    http: HttpOptions = HttpOptions()

    @classmethod
    def for_model(cls, model: str) -> Self:
        """Serve one model under the name that was typed."""
        if not model.strip():
            raise ConfigError("MODEL is empty: give a folder, a hub id or a .yaml file")
        return cls.parse({"app": {"models": {model: {"model": model}}}}, Path.cwd())


@dataclass(frozen=True, repr=False)
class Flags:
    """The command's flags, spelt as in a file. `None` keeps the file's value or the default."""

    name: str | None = None
    host: str | None = None
    port: int | str | None = None
    replicas: int | str | None = None
    ingress_replicas: int | str | None = None
    cache_tokens: int | str | None = None
    max_seq_len: int | str | None = None
    api_key: str | None = None
    app_name: str | None = None
    cache_bits: int | str | None = None
    gpus_per_replica: int | str | None = None
    adapter: Sequence[str] | None = None
    """Each is NAME=FOLDER or NAME=HUB_ID. They join the file's."""

    def override(self, settings: Settings) -> Settings:
        flags = {field: field for field in _MODEL_FLAGS}
        models = {name: self._set(model, **flags) for name, model in settings.app.models.items()}
        if self.name is not None:
            if not self.name.strip():
                raise ConfigError("--name: the name is empty")
            if len(models) > 1:
                raise ConfigError("--name: the file has several models; name them there")
            models = {self.name: models.popitem()[1]}
        if self.adapter:
            if len(models) > 1:
                raise ConfigError("--adapter: the file has several models; list adapters there")
            models = {name: _with_adapters(model, self.adapter) for name, model in models.items()}
        ingress = self._set(settings.app.ingress, replicas="ingress_replicas", api_key="api_key")
        app = AppConfig.parse({"models": models, "ingress": ingress})
        http = self._set(settings.http, host="host", port="port")
        return self._set(settings, app_name="app_name").model_copy(
            update={"app": app, "http": http}
        )

    def _set(self, config: ConfigT, **flags_by_field: str) -> ConfigT:
        """An error about one field names its flag."""
        flags = {k: flag for k, flag in flags_by_field.items() if getattr(self, flag) is not None}
        given = given_settings(config)
        if "replicas" in flags:
            given.pop("autoscaling", None)
        given |= {field: getattr(self, flag) for field, flag in flags.items()}
        try:
            return config.model_validate(given)
        except ValidationError as error:
            problem, line = error.errors()[0], describe(error, type(config))
            if not problem["loc"]:
                raise ConfigError(line) from None
            field = str(problem["loc"][0])
            kind = UsageError if problem["type"] == "value_error" else ConfigError
            raise kind(f"--{flags[field].replace('_', '-')}{line.removeprefix(field)}") from None


def _with_adapters(model: ModelConfig, pairs: Sequence[str]) -> ModelConfig:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, source = map(str.strip, pair.partition("="))
        if not (name and source):
            raise ConfigError("--adapter: expected NAME=FOLDER or NAME=HUB_ID")
        if name in adapters:
            raise ConfigError(f"--adapter: {name!r} is given twice; rename one")
        adapters[name] = anchor_model(source, Path.cwd())
    return model.parse(given_settings(model) | {"adapters": model.adapters | adapters})
