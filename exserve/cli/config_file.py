"""The part of Serve's config file that `exserve serve` honours. It refuses the rest."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from exserve.cli.settings import HttpOptions, RoutePrefix, Settings
from exserve.cli.yaml_file import read_yaml
from exserve.config import AppConfig, Config
from exserve.config.values import Name
from exserve.errors import ConfigError
from exserve.naming import DEFAULT_APP_NAME


class _Section(Config):
    serve_only: ClassVar[tuple[str, ...]]
    """Keys that Serve knows, so that "there is no such field" would mislead."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_serve_only_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in cls.serve_only:
            if data.get(key) not in (None, {}, []):
                raise ValueError(f"exserve serve does not apply {key}; remove it or use serve run")
        return {key: value for key, value in data.items() if key not in cls.serve_only}


class _Application(_Section):
    serve_only = (
        "autoscaling_policy",
        "deployments",
        "external_scaler_enabled",
        "logging_config",
        "runtime_env",
    )

    name: Name = DEFAULT_APP_NAME
    import_path: Literal["exserve.deployments.app:build", "exserve.deployments.app.build"]
    route_prefix: RoutePrefix = "/"
    args: AppConfig


class _File(_Section):
    serve_only = (
        "controller_options",
        "grpc_options",
        "logging_config",
        "target_capacity",
        "tracing_config",
    )

    proxy_location: Literal["EveryNode"] = "EveryNode"
    http_options: HttpOptions = HttpOptions()
    applications: Annotated[list[_Application], Field(min_length=1, max_length=1)]


def read_target(target: str) -> Settings:
    """The command's argument is a config file, or else a model."""
    is_file = target.lower().endswith((".yaml", ".yml"))
    return read_config_file(Path(target)) if is_file else Settings.for_model(target)


def read_config_file(path: Path) -> Settings:
    """Read a file, and make the paths in it absolute: they start at the file's own folder."""
    try:
        file = _File.parse(read_yaml(path), path.absolute().parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    (application,) = file.applications
    return Settings(
        app=application.args,
        app_name=application.name,
        route_prefix=application.route_prefix,
        http=file.http_options,
    )
