"""The flags that override settings, each declared once for all the commands that take it.

Values arrive as text, so that a setting's schema reads a flag just as it reads a file.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from exserve.naming import API_KEY_VARIABLE

Command = Callable[..., None]


def option(metavar: str, text: str, default: str | bool = True, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default, **limits)


def _text(metavar: str, text: str, default: str | bool = True, **limits: Any) -> object:
    return Annotated[str | None, option(metavar, text, default, **limits)]


APP = {"app_name": _text("A", "The Serve application.", "exserve")}
SERVER = {
    "name": _text("N", "The name that clients ask for.", "MODEL"),
    "host": _text("H", "The address to listen on.", "127.0.0.1"),
    "port": _text("P", "The HTTP port.", "8000"),
    "replicas": _text("N", "Replicas of each model.", "1"),
    "ingress_replicas": _text("N", "HTTP replicas.", "2"),
    "direct_ingress": Annotated[
        bool | None,
        typer.Option("--direct-ingress", help="Let those listen on the port, with no proxy."),
    ],
    "api_key": _text("K", "The key that HTTP clients need.", envvar=API_KEY_VARIABLE),
}
PRECISION = {
    "quantize": _text("fp8|int8|int4", "Quantize plain weights as they load.", "off"),
    "activation_bits": _text("8|16", "What quantized weights multiply by.", "the checkpoint's"),
    "cache_bits": _text("4|8", "Quantize the cache, to hold more.", "off"),
    "dtype": _text("TYPE", "float32, float16 or bfloat16.", "auto"),
}
MODEL = PRECISION | {
    "deterministic": Annotated[
        bool | None,
        typer.Option(
            "--deterministic/--no-deterministic",
            help="Make logits independent of the batch.",
            show_default=False,
        ),
    ],
    "cache_tokens": _text("N", "Each replica's cache.", "from free memory"),
    "host_cache": _text("SIZE", "Host memory for evicted pages: 32GiB.", "off"),
    "max_seq_len": _text("N", "The longest context.", "the model's"),
    "gpus_per_replica": _text("N", "Split the layers over several GPUs.", "1"),
    "tensor_parallel": _text("N", "Shard every layer over N GPUs.", "1"),
    "adapter": Annotated[
        list[str] | None, option("NAME=PATH", "A LoRA adapter to serve too. Repeat it for more.")
    ],
    "max_loras": _text("N", "Adapters on the device at once.", "up to 8"),
    "max_lora_rank": _text("N", "An adapter's highest rank.", "the adapters'"),
    "chat_template": _text("FILE", "A Jinja file, or Jinja text.", "the model's"),
    "vision": _text("on|off", "Load the vision tower, and take images.", "on"),
}
REQUESTS = {
    "generation_config": _text(
        "on|off", "Take sampling defaults from generation_config.json.", "on"
    ),
    "allowed_media_domains": _text("HOST,...", "Fetch images by URL from these hosts.", "none"),
}


def with_flags(declared: dict[str, object]) -> Callable[[Command], Command]:
    """Give a command these flags. It gets them as one `Flags`, in its first parameter."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**values: Any) -> None:
            from exserve.cli.settings import Flags  # Its schemas are slow to build.

            command(Flags(**{name: values.pop(name) for name in declared}), **values)

        _, *own = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in declared.items()
        ]
        gather.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        gather.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return gather

    return decorate
