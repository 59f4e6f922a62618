"""What to serve: a model or a Serve config file, with the flags laid over it.

Errors take one line and quote no value, which could be an API key.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import yaml
from pydantic import Field, SecretStr, ValidationError, model_validator

from exserve.cli.console import UsageError
from exserve.config import AppConfig, Config, ModelConfig
from exserve.config.base import given_settings
from exserve.config.messages import format_error
from exserve.config.values import (
    AS_INTEGER,
    AS_SECONDS,
    File,
    Name,
    Seconds,
    anchor_model,
    anchor_template,
    refuse_variables,
)
from exserve.errors import ConfigError
from exserve.naming import DEFAULT_APP_NAME

RoutePrefix = Annotated[str, Field(pattern=r"^(/|(/[\w.~-]+)+)$")]
ConfigT = TypeVar("ConfigT", bound=Config)

_TAG = "tag:yaml.org,2002:"
_NOT_JSON_TAGS = {_TAG + "timestamp", _TAG + "value"}
_IMPLICIT_TAGS = {_TAG + "bool", _TAG + "float", _TAG + "int"}
_FREE_FORM_DEFAULTS = {
    ("defaults", field)
    for field in (
        "chat_template_kwargs",
        "tools",
        "json_schema",
        "response_format",
        "structured_outputs",
    )
}


class HttpOptions(Config):
    """Serve's `http_options`, except that the host defaults to loopback."""

    host: Name = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535), AS_INTEGER] = 8000
    root_path: str = ""
    request_timeout_s: Seconds | None = None
    keep_alive_timeout_s: Annotated[int, Field(gt=0), AS_SECONDS] | None = None
    ssl_certfile: File | None = None
    ssl_keyfile: File | None = None
    ssl_keyfile_password: (
        Annotated[SecretStr, refuse_variables("write the password itself")] | None
    ) = None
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
    direct_ingress: bool = False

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
    chat_template: str | None = None
    generation_config: bool | str | None = None
    host_cache: int | str | None = None
    quantize: str | None = None
    dtype: str | None = None
    max_loras: int | str | None = None
    max_lora_rank: int | str | None = None
    vision: bool | str | None = None
    allowed_media_domains: str | None = None
    tensor_parallel: int | str | None = None
    activation_bits: int | str | None = None
    deterministic: bool | None = None
    direct_ingress: bool | None = None

    def override(self, settings: Settings) -> Settings:
        flags = {field: field for field in vars(self) if field in ModelConfig.model_fields}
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
        settings = self._set(settings, app_name="app_name", direct_ingress="direct_ingress")
        return settings.model_copy(update={"app": app, "http": http})

    def _set(self, config: ConfigT, **flags_by_field: str) -> ConfigT:
        """An error about one field names its flag."""
        flags = {k: flag for k, flag in flags_by_field.items() if getattr(self, flag) is not None}
        given = given_settings(config)
        if "replicas" in flags:
            given.pop("autoscaling", None)
        given |= {field: getattr(self, flag) for field, flag in flags.items()}
        if "chat_template" in flags:
            given["chat_template"] = anchor_template(given["chat_template"], Path.cwd())
        try:
            return config.model_validate(given)
        except ValidationError as error:
            problem, line = error.errors()[0], format_error(error, type(config))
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
    """The part of Serve's config file that `exserve serve` honours."""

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


def is_config_file(target: str) -> bool:
    return target.lower().endswith((".yaml", ".yml"))


def read_target(target: str) -> Settings:
    """The command's argument is a config file, or else a model."""
    return read_config_file(Path(target)) if is_config_file(target) else Settings.for_model(target)


def read_one_model(target: str, flags: Flags) -> ModelConfig:
    config, *others = flags.override(read_target(target)).app.models.values()
    if others:
        raise ConfigError(
            f"{target}: has several models; give a file with one, or the model itself"
        )
    return config


def read_config_file(path: Path) -> Settings:
    """Read a file, and make the paths in it absolute: they start at the file's own folder."""
    try:
        file = _File.parse(_read_yaml(path), path.absolute().parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    (application,) = file.applications
    return Settings(
        app=application.args,
        app_name=application.name,
        route_prefix=application.route_prefix,
        http=file.http_options,
    )


class _Loader(yaml.SafeLoader):
    """Leaves values as text for the schema to read: to YAML, 0512 is 330 and `no` is false.

    It also refuses a repeated key, of which PyYAML would keep the last.
    """

    _keys: tuple[str, ...] = ()
    """The path to the node that is being read."""

    @property
    def _is_free_form(self) -> bool:
        """Such a value reaches Ray, a template or llguidance with no schema of ours between."""
        is_section = "runtime_env" in self._keys or "mm_processor_kwargs" in self._keys
        return is_section or not _FREE_FORM_DEFAULTS.isdisjoint(pairwise(self._keys))

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_text = tag in _NOT_JSON_TAGS or (tag in _IMPLICIT_TAGS and not self._is_free_form)
        return _TAG + "str" if is_text else tag

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        outer_keys = self._keys
        self._keys += (index.value,) if isinstance(index, yaml.ScalarNode) else ()
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and self._is_free_form and isinstance(node, yaml.ScalarNode) and not node.style:
            # Its anchor may lie outside, where it was left as text.
            node = yaml.ScalarNode(self.resolve(type(node), node.value, (True, False)), node.value)
        self._keys = outer_keys
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem="the key is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


def _read_yaml(path: Path) -> Any:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except UnicodeDecodeError:
        raise ConfigError("the file is not UTF-8 text; save it as UTF-8") from None
    # Pasted from a web page, such a space silently becomes part of a key.
    if pasted := re.search(r"(?m)^[ -]*(?:[\w./@-]+:)? *\xa0", text):
        line = text.count("\n", 0, pasted.start()) + 1
        raise ConfigError(f"line {line}: replace the no-break space with a plain one")
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_format_yaml_error(error, text)) from None
    except yaml.YAMLError:
        raise ConfigError("the file holds control characters; save it as UTF-8 text") from None
    except (ValueError, RecursionError):
        raise ConfigError("a value cannot be read as YAML; put it in quotes") from None
    if len(documents) > 1:
        raise ConfigError("the file has several documents, with --- between them; keep one")
    if not documents:
        raise ConfigError("the file is empty")
    return documents[0]


def _format_yaml_error(error: yaml.MarkedYAMLError, text: str) -> str:
    # An unclosed quote or a missing colon is noticed only further down.
    began_earlier = isinstance(error, yaml.scanner.ScannerError) and error.context_mark
    mark = error.context_mark if began_earlier else error.problem_mark
    assert mark is not None
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    key = re.match(r"[\s-]*([\w./@-]+):", line)
    problem = re.sub(r"(alias|tag|handle) .*", r"\1; put the value in quotes", error.problem or "")
    if "'\\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    elif line.startswith("```"):
        problem = "remove the code fence that was copied with the text"
    return f"line {mark.line + 1}{f', at {key[1]}' if key else ''}: {problem}"
