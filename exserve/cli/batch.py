"""`exserve batch`: answer a file in OpenAI's batch format, in this process or on a cluster."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

from exserve.cli.batch_files import MAX_LINE_LENGTH, Line, Output, encode_row, read_lines
from exserve.cli.console import Progress, note, stderr
from exserve.cli.preflight import check_address
from exserve.cli.settings import Flags, read_one_model
from exserve.client.base import MAX_CONCURRENCY, BaseClient
from exserve.client.streams import arun
from exserve.config import IngressConfig
from exserve.config.base import given_settings
from exserve.deployments.ingress.api import DIALECTS
from exserve.deployments.ingress.api.chat import ChatDialect
from exserve.deployments.ingress.api.common import errors_with_aliases
from exserve.deployments.ingress.api.pooling import POOLING_CALLS
from exserve.deployments.ingress.body import Json, parse_body, quoted
from exserve.deployments.ingress.errors import ErrorResponse
from exserve.errors import (
    ConfigError,
    ExserveError,
    InvalidRequestError,
    ModelNotFoundError,
    UnavailableError,
)
from exserve.naming import DEFAULT_APP_NAME

_TENANT = "batch"
_MAX_HELD_BYTES = 128 * 2**20
"""For the requests that are open, and for the rows that wait for an earlier one."""
_BYTES_PER_OPEN_BYTE = 8
"""An open request's text is also held as objects and as token ids."""
_BYTES_PER_TASK = 1024
# A line's token ids are not at its top level, so they count as values.
_LIMITS = IngressConfig(max_json_values=2**21)


def batch(
    model: str,
    source: Path,
    target: Path,
    flags: Flags,
    address: str | None = None,
    concurrency: int | None = None,
) -> None:
    total = sum(1 for _ in read_lines(source)) if source.is_file() else 0
    lines = read_lines(source)
    first = next(lines, None)  # A missing input is found before the output is made.
    if first and first.data == b"[":
        raise ConfigError(f"{source}: is one JSON array; make it JSON Lines, as `jq -c '.[]'` does")
    if target.is_file() and target.samefile(source):
        raise ConfigError(f"{target}: is the input too; name another file for the output")
    with closing(Output(target)) as output:
        rest: Iterator[Line] = chain([first] if first else [], lines)
        rest = chain(output.resume(rest), rest)
        if first := next(rest, None):
            if output.num_rows:
                note(f"Resuming after row {output.num_rows:,}", on=stderr)
            with _open_model(model, flags, address) as client, Progress(stderr) as progress:
                status = client.status()
                answer = _Answerer(client, model, status.adapters).answer
                progress.enter(str(source), "answering")

                def write(row: bytes) -> None:
                    output.write(row)
                    progress.count(str(source), output.num_rows, total)

                default = MAX_CONCURRENCY if address else 2 * status.max_batch_size
                asyncio.run(_in_order(chain([first], rest), answer, write, concurrency or default))
    if output.first_error:
        note(f"The first error is in row {output.first_error}", on=stderr)
    note(f"{target} has {output.num_rows:,} rows, {output.num_errors:,} with errors", on=stderr)


@contextmanager
def _open_model(model: str, flags: Flags, address: str | None) -> Iterator[BaseClient]:
    if address is not None:
        yield _connect(model, flags, address)
        return
    from exserve.engine.text.tokenizer_files import import_transformers_without_torch
    from exserve.llm import LLM, SERVE_SETTINGS

    if flags.app_name:
        raise ConfigError("--app-name needs --address")
    config = read_one_model(model, flags)
    settings = {k: v for k, v in given_settings(config).items() if k not in SERVE_SETTINGS}
    # The concurrency bounds the queue.
    settings["limits"] = given_settings(config.limits) | {"max_waiting_requests": None}
    with Progress(stderr) as progress:
        progress.enter(model, "loading")
        import_transformers_without_torch()
        llm = LLM(**settings)
    with llm:
        yield llm


def _connect(name: str, flags: Flags, address: str) -> BaseClient:
    for key, value in vars(flags).items():
        if value is not None and key != "app_name":
            flag = ("--no-" if value is False else "--") + key.replace("_", "-")
            raise ConfigError(f"{flag}: with --address, the model runs as it was deployed; omit it")
    check_address(address)
    import ray

    from exserve.addresses import resolve
    from exserve.client.client import connect
    from exserve.client.cluster_status import last_line

    try:
        ray.init(address=resolve(address), log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise UnavailableError(f"cannot join Ray at {address}: {last_line(str(error))}") from None
    app_name = flags.app_name or DEFAULT_APP_NAME
    return connect(name, app_name=app_name, tenant=_TENANT, wait_for_room=True)


async def _in_order(
    lines: Iterable[Line],
    answer: Callable[[Line], Awaitable[bytes]],
    write: Callable[[bytes], None],
    concurrency: int,
) -> None:
    """A reorder buffer: later lines go on past a long answer, until their rows fill it."""
    tasks: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
    has_changed = asyncio.Event()
    num_open = num_held_bytes = 0

    async def hold(line: Line, size: int) -> bytes:
        nonlocal num_open, num_held_bytes
        row = await answer(line)
        num_open -= 1
        num_held_bytes += _BYTES_PER_TASK + len(row) - size
        has_changed.set()
        return row

    async def write_rows() -> None:
        nonlocal num_held_bytes
        while task := await tasks.get():
            write(row := await task)
            num_held_bytes -= _BYTES_PER_TASK + len(row)
            has_changed.set()

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(write_rows())
            for line in lines:
                size = _BYTES_PER_OPEN_BYTE * len(line.data)
                num_open += 1
                num_held_bytes += size
                tasks.put_nowait(group.create_task(hold(line, size)))
                while num_open >= concurrency or num_held_bytes >= _MAX_HELD_BYTES:
                    has_changed.clear()
                    await has_changed.wait()
            tasks.put_nowait(None)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class _Answerer:
    """Gives a line the reply that the HTTP route of its `url` would."""

    def __init__(self, client: BaseClient, name: str, adapters: tuple[str, ...]) -> None:
        self._client = client
        self._name = name
        self._adapters = adapters

    async def answer(self, line: Line) -> bytes:
        """Raises only if the model is lost, which is no fault of the line."""
        custom_id = None
        try:
            if len(line.data) > MAX_LINE_LENGTH:
                raise InvalidRequestError(f"is longer than {MAX_LINE_LENGTH:,} bytes")
            entry = await parse_body(line.data, _LIMITS, dict)
            custom_id = entry.get("custom_id")
            url, body = _read_entry(entry)
        except InvalidRequestError as error:
            message = f"line {line.number}: {str(error).removeprefix('the body ')}"
            return encode_row(line, custom_id, None, {"code": "invalid_line", "message": message})
        status, error_fields = 200, None
        try:
            reply = await self._reply_despite_deaths(url, body)
        except _ModelLostError:
            raise
        except ExserveError as error:
            refusal = ErrorResponse.of(error)
            status, reply = refusal.status, DIALECTS.get(url, ChatDialect).error_body(refusal)
            error_fields = {"code": refusal.code or str(status), "message": refusal.message}
        response = {"status_code": status, "request_id": line.id, "body": reply}
        return encode_row(line, custom_id, response, error_fields)

    async def _reply_despite_deaths(self, url: str, body: Json) -> Json:
        """A line is at fault only if it fails twice while the model still answers."""
        with suppress(UnavailableError):
            return await self._reply(url, body)
        await self._require_model()
        try:
            return await self._reply(url, body)
        except UnavailableError:
            await self._require_model()
            raise

    async def _require_model(self) -> None:
        try:
            await self._client.astatus()
        except ExserveError as error:
            raise _ModelLostError(f"{error}; run the same command to resume") from None

    async def _reply(self, url: str, body: Json) -> Json:
        if url in POOLING_CALLS:
            call = POOLING_CALLS[url](body)
            call.request = call.request.model_copy(update={"tenant": self._client.tenant})
            # The client's own `embed` and `rerank` leave out the usage, which a row reports.
            return call.reply(await arun(call.send(self._client._bulk_model)), self._name)
        dialect_type = DIALECTS[url]
        request = dialect_type.parse({**body, "stream": False}, _LIMITS)
        adapter = self._choose_adapter(request.options.model)
        chosen = {"adapter": adapter} if adapter else {}  # Left out, it is the model's default.
        each_prompt = [each.model_copy(update=chosen) for each in request.per_prompt]
        with errors_with_aliases(request.aliases):
            completions = await self._client.agenerate(each_prompt, use_tqdm=False)
        return dialect_type(request, adapter or self._name).whole(completions)

    def _choose_adapter(self, name: str | None) -> str | None:
        """The command names the model, so a file that was written for another one works too."""
        if name in self._adapters:
            return name
        if self._adapters and name and name != self._name:  # It may be a misspelt adapter.
            names = ", ".join([self._name, *self._adapters])
            raise ModelNotFoundError(f"model: {quoted(name)} is not served; choose from {names}")
        return None


class _ModelLostError(UnavailableError):
    """It ends the run, where any other error makes a row."""


def _read_entry(entry: Json) -> tuple[str, Json]:
    if not isinstance(entry.get("custom_id"), str | int):
        raise InvalidRequestError("custom_id: should be a string that names the request")
    if str(entry.get("method") or "POST").strip().upper() != "POST":
        raise InvalidRequestError('method: should be "POST"')
    # Azure's files leave out the version.
    url = "/v1/" + str(entry.get("url")).strip("/ ").removeprefix("v1/")
    if url not in (routes := [*DIALECTS, *POOLING_CALLS]):
        raise InvalidRequestError(f"url: should be one of {', '.join(routes)}")
    if not isinstance(body := entry.get("body"), dict):
        raise InvalidRequestError("body: should be a JSON object")
    return url, body
