"""Checks made before Ray starts, while a mistake still costs seconds and one line."""

import errno
import math
import socket
import ssl
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from exserve.cli.console import Progress, size
from exserve.cli.settings import HttpOptions, Settings
from exserve.config import AppConfig, ModelConfig
from exserve.deployments.ingress.auth import Keyring
from exserve.deployments.local import count_local_cores, count_local_gpus
from exserve.engine.checkpoint.adapter import locate_adapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate, with_folders
from exserve.engine.frontend.model_files import check_text_files, read_adapters
from exserve.engine.parallel.sharding import check_sharding
from exserve.engine.text.template_files import read_template
from exserve.engine.text.tokenizer_files import import_transformers_without_torch
from exserve.errors import ConfigError

_CONNECT_TIMEOUT_S = 10
_ENGINE_SHARE_OF_CORES = 0.75


def preflight(settings: Settings, progress: Progress) -> Settings:
    """Return the settings with every model downloaded, checked and named by its folder."""
    _check_port(settings.http)
    _check_tls(settings.http)
    return settings.model_copy(update={"app": prepare_app(settings.app, progress, {})})


def prepare_app(app: AppConfig, progress: Progress, kept: Mapping[str, ModelConfig]) -> AppConfig:
    """The part that a reload repeats. The models in `kept` have been prepared already."""
    _check_keys_and_templates(app)
    # Downloads come first: counting GPUs imports Ray, whose environment changes the proxies.
    models = {name: kept.get(name) or _fetch(model, progress) for name, model in app.models.items()}
    app = app.model_copy(update={"models": models})
    num_gpus = count_local_gpus()
    check_gpus(app, num_gpus)
    return share_cores(app, num_gpus)


def check_address(address: str) -> None:
    """Ray would retry a wrong address for minutes."""
    if address == "auto" or "://" in address:
        return
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError("--address: expected HOST:PORT or auto; omit it for a private Ray")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--address: no Ray answers at {address}: {error}") from None


def _check_port(http: HttpOptions) -> None:
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(http.host, http.port, family)[0][-1]
        socket.create_server(address, family=family).close()
        _reserve_port(address)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code in (errno.EADDRINUSE, errno.EACCES):
            state = "in use" if code == errno.EADDRINUSE else "reserved for root"
            raise ConfigError(f"port {http.port} is {state}; choose another with --port") from None
        raise ConfigError(
            f"cannot listen on {http.host!r}; give --host an address of this machine"
        ) from None


def _reserve_port(address: tuple[object, ...]) -> None:
    """Hold an abstract socket named after the address until this process ends.

    Serve binds with SO_REUSEPORT, so two commands started together would both pass the check
    above, and then each get half of the connections.
    """
    if sys.platform == "linux":
        with socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0exserve {address}")
            claim.detach()


def _check_tls(http: HttpOptions) -> None:
    if not http.ssl_certfile:
        return
    password = http.for_serve().get("ssl_keyfile_password", "")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(http.ssl_certfile, http.ssl_keyfile, password)
        if http.ssl_ca_certs:
            context.load_verify_locations(http.ssl_ca_certs)
    except OSError as error:
        raise ConfigError(f"http_options: cannot load the ssl_* files: {error.strerror}") from None


def _check_keys_and_templates(app: AppConfig) -> None:
    Keyring(app.ingress)
    for model in app.models.values():
        if model.chat_template is not None:
            read_template(model.chat_template)


def _fetch(model: ModelConfig, progress: Progress) -> ModelConfig:
    model = with_folders(model, partial(_fetch_model, progress), partial(_fetch_adapter, progress))
    checkpoint, draft = Checkpoint.open(model.model), None
    if model.speculation and model.speculation.draft_model:
        draft = Checkpoint.open(model.speculation.draft_model)
    check_sharding(checkpoint.with_draft(draft, model).with_settings(model), model)
    check_text_files(model, checkpoint.folder)
    if model.adapters:
        read_adapters(model, checkpoint)
    return model


def fetch_adapters(
    model: ModelConfig, sources: Mapping[str, str], progress: Progress
) -> dict[str, str]:
    """The folders of more adapters for a model that has been prepared, once they are checked."""
    folders = {name: str(_fetch_adapter(progress, name, each)) for name, each in sources.items()}
    if folders:
        only_these = model.model_copy(update={"adapters": folders})
        read_adapters(only_these, Checkpoint.open(Path(model.model)))
    return folders


def _fetch_model(progress: Progress, model: str) -> Path:
    folder = download(model, progress)
    import_transformers_without_torch()
    return Checkpoint.open(folder.absolute()).folder


def download(model: str, progress: Progress) -> Path:
    """Progress is shown only if the model has to be downloaded."""
    folder = locate(
        model,
        on_download=partial(progress.enter, model, "downloading"),
        on_bytes=partial(progress.count, model, format_amount=size),
    )
    progress.finish(model, f"Downloaded {model}")
    return folder


def _fetch_adapter(progress: Progress, name: str, source: str) -> Path:
    folder = locate_adapter(name, source, partial(progress.enter, source, "downloading"))
    progress.finish(source, f"Downloaded {source}")
    return folder.absolute()


def check_gpus(app: AppConfig, num_gpus: int) -> None:
    """Refuse replicas that would wait for ever for a GPU. Sleeping models can take turns."""
    from exserve.deployments.app import gpu_share
    from exserve.deployments.replica.deployment import check_memory_fraction

    on_gpu = []
    for model in app.models.values():
        if share := gpu_share(model, has_gpus=num_gpus > 0):
            if not num_gpus:
                raise ConfigError(_why_a_gpu(model))
            if model.tensor_parallel > num_gpus:
                raise ConfigError(
                    f"tensor_parallel is {model.tensor_parallel}, and this machine has "
                    f"{num_gpus} of that many GPUs; lower it"
                )
            check_memory_fraction(model, share)
            on_gpu.append((share, model.min_replicas))
    awake = [share for share, count in on_gpu for _ in range(count)]
    waking = [[], *([share] for share, count in on_gpu if count == 0)]
    if (needed := max(_gpus_needed(awake + extra) for extra in waking)) > num_gpus:
        raise ConfigError(
            f"the replicas need {needed} GPUs and this machine has {num_gpus}; lower --replicas, "
            "or let them share one with ray_actor_options.num_gpus in a config file"
        )


def _why_a_gpu(model: ModelConfig) -> str:
    if model.gpus_per_replica > 1:
        return f"gpus_per_replica is {model.gpus_per_replica}, but no GPU was found; remove it"
    if model.runner == "exllamav2":
        return "runner is exllamav2, but no GPU was found; set runner to auto"
    if model.device == "auto":
        return "accelerator_type is set, but no GPU was found; remove it, or set device to cpu"
    return "device is cuda, but no GPU was found; set device to auto or cpu"


def share_cores(app: AppConfig, num_gpus: int) -> AppConfig:
    """Divide the cores among the CPU replicas: Ray gives torch one thread for each `num_cpus`.

    Some stay free for Serve and for the user. Torch's threads wait for each other at every
    operation, so one that has to share its core slows the whole step several times over.
    """
    from exserve.deployments.app import gpu_share

    on_cpu = {name: m for name, m in app.models.items() if not gpu_share(m, num_gpus > 0)}
    num_replicas = sum(model.max_replicas for model in on_cpu.values())
    num_cores = int(count_local_cores() * _ENGINE_SHARE_OF_CORES)
    models = dict(app.models)
    for name, model in on_cpu.items():
        options = {"num_cpus": max(1, num_cores // num_replicas)} | model.ray_actor_options
        models[name] = model.model_copy(update={"ray_actor_options": options})
    return app.model_copy(update={"models": models})


def _gpus_needed(shares: list[float]) -> int:
    """First-fit decreasing bin packing: a fractional share cannot straddle two GPUs."""
    room: list[float] = []
    for share in sorted(shares, reverse=True):
        fit = next((index for index, free in enumerate(room) if share <= free + 1e-9), None)
        if fit is None:
            room += [0] * (math.ceil(share) - 1) + [math.ceil(share) - share]
        else:
            room[fit] -= share
    return len(room)
