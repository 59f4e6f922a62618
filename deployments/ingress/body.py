"""JSON bodies: reading a request's within the limits, and writing a response's."""

import asyncio
import json
import math
import operator
import re
from collections.abc import Callable
from io import BytesIO
from itertools import islice
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from exserve.config import IngressConfig
from exserve.errors import InvalidRequestError

T = TypeVar("T")
Json = dict[str, Any]

# ASCII only: some clients split an event stream at U+0085 and U+2028 as well as at newlines.
to_json = json.JSONEncoder(
    allow_nan=False, check_circular=False, separators=(",", ":"), default=operator.call
).encode
"""A function in the value stands for its result. So a large reply is never built whole, and the
encoder, which is C, lets go of the GIL at each such call."""

_MAX_QUOTED_LEN = 100
MAX_INLINE_BYTES = 2**16
"""More JSON than this is read or written in a thread."""
_TOKEN_FIELDS = ("prompt", "tokens")
"""Their ids cost little to check and to send on, and have a limit of their own."""

_GZIP_START = b"\x1f\x8b"
_NUM_SHOWN_BYTES = 16
_HINTS = {
    r"\s*\Z": "it is empty, so send a JSON object",
    r"\s*```": "leave out the code fence around it",
    r"@": "to send a file, give curl -d @FILE, and not --data-raw",
    r"'|\s*\{\s*(\w|\\)": "check how the shell quotes it, or put it in a file for curl -d @FILE",
    r"\s*\{\s*['\u201c]": 'JSON has only straight double quotes, as in {"n": 1}',
    r"\w+=|--\S+\r\n": "send a JSON object, and not a form",
}
"""Hints for common mistakes, by a pattern for the start of the body."""


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Json) -> bytes:
        return to_json(content).encode()


def quoted(text: str) -> str:
    """A user's text, escaped and cut, for a message or a log line."""
    return to_json(text if len(text) <= _MAX_QUOTED_LEN else text[:_MAX_QUOTED_LEN] + "...")


async def read_body(http: HttpRequest, config: IngressConfig, parse: Callable[[Json], T]) -> T:
    if (declared := http.headers.get("content-length", "")).isdecimal():
        check_size(float(declared), config)  # int() refuses very long numerals.
    raw = bytearray()
    async for part in http.stream():
        raw += part
        check_size(len(raw), config)
    return await parse_body(raw, config, parse)


def check_size(num_bytes: float, config: IngressConfig) -> None:
    if num_bytes > config.max_body_bytes:
        raise HTTPException(
            413,
            f"the body is over the limit of {config.max_body_bytes:,} bytes; send less "
            "(prompt_embeds take half as much in float16), or raise the server's "
            "ingress.max_body_bytes",
        )


async def parse_body(
    raw: bytes | bytearray, config: IngressConfig, parse: Callable[[Json], T]
) -> T:
    return await run_by_size(len(raw), lambda: parse(_load(raw, config)))


async def run_by_size(num_bytes: int, work: Callable[[], T]) -> T:
    """In a thread if the work is large, so that streams keep flowing."""
    return work() if num_bytes <= MAX_INLINE_BYTES else await asyncio.to_thread(work)


def _load(raw: bytes | bytearray, config: IngressConfig) -> Json:
    try:
        # Kept as UTF-8: one emoji would make a `str` take four bytes for every character.
        data = raw.decode(json.detect_encoding(raw)).encode()
    except UnicodeDecodeError as error:
        cure = "send it without gzip" if raw.startswith(_GZIP_START) else "send JSON in UTF-8"
        raise InvalidRequestError(
            f"the body is not valid text at byte {error.start}; {cure}"
        ) from None
    if _has_too_many_values(data, config):
        raise InvalidRequestError(
            f"the body has more than {config.max_json_values:,} JSON values, or more than "
            f"{config.max_token_ids:,} token ids; send less, or raise the server's "
            "ingress.max_json_values or ingress.max_token_ids"
        )
    try:
        # Unlike `json.loads`, this refuses lone surrogates and bounds its own recursion.
        body = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        reason = _explain(data, str(error))
        raise InvalidRequestError(f"the body is not valid JSON: {reason}") from None
    if not isinstance(body, dict):
        raise InvalidRequestError("the body should be a JSON object")

    num_values = num_ids = 0
    for name, value in body.items():
        size = count_values(name, value, config.max_json_depth)
        num_values += 1 if name in _TOKEN_FIELDS else size
        num_ids += size - 1 if name in _TOKEN_FIELDS else 0
        if num_values > config.max_json_values:
            raise _field_error(name, f"takes the body past {config.max_json_values:,} JSON values")
        if num_ids > config.max_token_ids:
            raise _field_error(name, f"takes the body past {config.max_token_ids:,} token ids")
    return body


def _has_too_many_values(data: bytes, config: IngressConfig) -> bool:
    """Counts punctuation, since the parser would hold the GIL while it built them all."""
    if len(data) <= MAX_INLINE_BYTES:
        return False
    max_values = config.max_json_values + config.max_prompts
    max_quotes = 4 * max_values  # A value and its key have two each.
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', max_quotes + 1)
    outside_strings = b"".join(pieces[::2])
    # Brackets that never close meet the parser's limit on depth.
    return (
        len(pieces) > max_quotes + 1
        or outside_strings.count(b"]") + outside_strings.count(b"}") > max_values
        or outside_strings.count(b",") > max_values + config.max_token_ids
    )


def _explain(data: bytes, complaint: str) -> str:
    """The parser's error, with the text at fault and a hint if the mistake is a common one."""
    if place := re.search(r"at line (\d+) column (\d+)$", complaint):
        row, column = map(int, place.groups())
        line = next(islice(BytesIO(data), row - 1, None), b"")
        near = line[max(column - _NUM_SHOWN_BYTES, 0) : column + _NUM_SHOWN_BYTES]
        if shown := near.decode(errors="ignore").strip():
            complaint += f", near {quoted(shown)}"
    if complaint.startswith("control character"):
        return rf"{complaint}; in a string, write a line break as \n and a tab as \t"
    opening = data[:100].decode(errors="ignore")
    hints = (hint for start, hint in _HINTS.items() if re.match(start, opening))
    return "; ".join([complaint, *hints])


def count_values(name: str, value: Any, max_depth: float = math.inf) -> int:
    """Count the values in a field, level by level, checking its depth and its numbers."""
    level, depth, size = [value], 1, 0
    while level:
        size += len(level)
        if set(map(type, level)) == {int}:  # Of a prompt's many ids, only the extremes can be bad.
            level = [min(level), max(level)]
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is list or kind is dict:
                if depth >= max_depth:
                    raise _field_error(name, f"is nested more than {max_depth} levels deep")
                below += item if kind is list else item.values()
            elif (kind is int and item.bit_length() > 64) or (kind is float and math.isinf(item)):
                raise _field_error(name, "holds a number that does not fit in 64 bits")
        level, depth = below, depth + 1
    return size


def _field_error(name: str, reason: str) -> InvalidRequestError:
    shown = quoted(name)[1:-1]
    return InvalidRequestError.of(shown, reason)
