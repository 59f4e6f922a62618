"""The `exserve` command. Heavy imports wait until the arguments are known to be good."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from exserve.cli.console import (
    INTERRUPTED,
    UNHEALTHY,
    exit_status,
    note,
    print_error,
    tolerate_any_text,
)
from exserve.cli.flags import APP, MODEL, PRECISION, REQUESTS, SERVER, option, with_flags
from exserve.errors import ExserveError
from exserve.naming import API_KEY_VARIABLE

if TYPE_CHECKING:
    from exserve.cli.settings import Flags

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_URL = "http://127.0.0.1:8000"

# A rich traceback could show the API key among the locals.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


_TARGET = typer.Argument(
    metavar="MODEL|CONFIG.yaml",
    help="A folder, a hub id with an optional @revision, or a Serve config file.",
)
Url = Annotated[str, typer.Argument(metavar="URL", help="With or without http:// and /v1.")]
Key = Annotated[str | None, option("K", "The server's key.", envvar=API_KEY_VARIABLE)]
Model = Annotated[str | None, option("N", "The served name.", "the only one")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        try:
            note(f"exserve {metadata.version('exserve')}")
        except metadata.PackageNotFoundError:
            note("exserve, from a checkout that is not installed")
        raise typer.Exit


@app.callback()
def describe(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """An LLM server on Ray Serve for EXL3, EXL2, GPTQ, AWQ, FP8 and plain models."""


@app.command()
@with_flags(SERVER | APP | MODEL | REQUESTS)
def serve(
    flags: "Flags",
    model: Annotated[str, _TARGET] = DEFAULT_MODEL,
    address: Annotated[
        str | None, option("RAY_ADDRESS", "Deploy to this Ray cluster.", "a private Ray")
    ] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", help="With --address: deploy or update, and leave it running."),
    ] = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="Watch the config file, and apply each edit.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print Ray's log, and keep no log file.")
    ] = False,
) -> None:
    """Serve models over HTTP until interrupted. Flags override a config file."""
    from exserve.cli.serve import run

    run(model, flags, address, detach=detach, verbose=verbose, reload=reload)


@app.command()
@with_flags(APP | MODEL | REQUESTS)
def batch(
    flags: "Flags",
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="As for serve; with --address, a served name."),
    ],
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="In OpenAI's batch format.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="A row for each request.")],
    address: Annotated[
        str | None, option("RAY_ADDRESS", "Use the model on this cluster.", "in this process")
    ] = None,
    concurrency: Annotated[
        int | None, option("N", "Requests that are open at once.", "to fill the batch", min=1)
    ] = None,
) -> None:
    """Answer a file of requests. After an interruption, the same command resumes."""
    with _handle_errors():
        from exserve.cli.batch import batch

        batch(model, source, target, flags, address, concurrency)


@app.command()
def chat(
    url: Url = DEFAULT_URL,
    model: Model = None,
    system: Annotated[str | None, option("TEXT", "The system prompt.")] = None,
    temperature: Annotated[float | None, option("T", "0 always takes the likeliest token.")] = None,
    top_p: Annotated[float | None, option("P", "Keep the likeliest tokens up to this sum.")] = None,
    top_k: Annotated[int | None, option("K", "Keep this many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, option("P", "Drop tokens below this share of the best.")] = None,
    repetition_penalty: Annotated[float | None, option("R", "Above 1, repeat less.")] = None,
    max_tokens: Annotated[int | None, option("N", "The longest reply.")] = None,
    seed: Annotated[int | None, option("N", "Makes the replies repeatable.")] = None,
    api_key: Key = None,
    image: Annotated[
        list[str] | None, option("FILE|URL", "Attach to the first message. Repeat it for more.")
    ] = None,
) -> None:
    """Chat with a running server. Piped input is one message, and gets one reply."""
    with _handle_errors():
        from exserve.cli.chat import chat
        from exserve.cli.http_client import Endpoint

        sampling = {
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "max_tokens": max_tokens,
            "seed": seed,
        }
        chat(Endpoint.parse(url, api_key), model, system, sampling, image or ())


@app.command()
def status(url: Url = DEFAULT_URL, as_json: Json = False, api_key: Key = None) -> None:
    """Show a running server's models, replicas, queues and caches.

    The exit status is 0 if every model can serve, 3 if one cannot, and 1 without an answer.
    """
    with _handle_errors():
        from exserve.cli.http_client import Endpoint
        from exserve.cli.status import show_status

        if not show_status(Endpoint.parse(url, api_key), as_json=as_json):
            raise typer.Exit(UNHEALTHY)


@app.command()
def bench(
    url: Url = DEFAULT_URL,
    model: Model = None,
    concurrency: Annotated[str, option("N,N", "How many clients send at once.")] = "1,4,16",
    requests: Annotated[
        int | None, option("N", "Requests at each concurrency.", "4 a client, 8 at least")
    ] = None,
    prompt_tokens: Annotated[int, option("N", "A prompt's rough length.", min=16, max=2**22)] = 256,
    max_tokens: Annotated[int, option("N", "A reply's length.", min=1)] = 128,
    completions: Annotated[
        bool, typer.Option("--completions", help="Use /completions, as a base model needs.")
    ] = False,
    timeout: Annotated[int, option("S", "A request fails after this much silence.", min=1)] = 300,
    json: Annotated[Path | None, option("FILE", "Write the figures here; - is stdout.")] = None,
    plot: Annotated[Path | None, option("FILE", "Draw them, as .png, .svg or .pdf.")] = None,
    api_key: Key = None,
) -> None:
    """Measure any OpenAI-compatible server.

    It gives throughput and percentiles of latency for each concurrency. The exit status is 3 if
    any request failed.
    """
    with _handle_errors():
        from exserve.cli.bench.command import Outputs, bench, plan_levels
        from exserve.cli.bench.load import Workload
        from exserve.cli.http_client import Endpoint

        workload = Workload(prompt_tokens, max_tokens, is_chat=not completions, timeout_s=timeout)
        plan = plan_levels(concurrency, requests)
        if not bench(Endpoint.parse(url, api_key), model, workload, plan, Outputs(json, plot)):
            raise typer.Exit(UNHEALTHY)


@app.command()
@with_flags(PRECISION)
def quality(
    flags: "Flags",
    model: Annotated[str, _TARGET],
    reference: Annotated[
        str | None, option("MODEL", "What to compare it with.", "MODEL without its settings")
    ] = None,
    text: Annotated[Path | None, option("FILE", "The text to predict.", "a short sample")] = None,
    max_tokens: Annotated[int, option("N", "How much of it.", min=2, max=2**22)] = 8192,
    passage_tokens: Annotated[int, option("N", "The context of each passage.", min=2)] = 1024,
    as_json: Json = False,
) -> None:
    """Measure perplexity, KL divergence and top-token agreement against a reference.

    The settings apply to MODEL alone, so the figures show what they cost.
    """
    with _handle_errors():
        from exserve.cli.quality import quality

        quality(model, reference, flags, text, max_tokens, passage_tokens, as_json=as_json)


@app.command()
@with_flags(MODEL)
def doctor(
    flags: "Flags",
    model: Annotated[str | None, _TARGET] = None,
    as_json: Json = False,
) -> None:
    """Check this machine, and whether a model fits. The model is not loaded or downloaded.

    The exit status is 3 if something would stop `exserve serve`.
    """
    with _handle_errors():
        from exserve.cli.doctor.command import examine

        if not examine(model, flags, as_json=as_json):
            raise typer.Exit(UNHEALTHY)


@contextmanager
def _handle_errors() -> Iterator[None]:
    try:
        yield
    except ExserveError as error:
        print_error(error)
        raise typer.Exit(exit_status(error)) from None
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def main() -> None:
    tolerate_any_text()
    app(prog_name="exserve")
