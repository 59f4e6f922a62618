"""Authentication: API keys or, on a server that has none, a check of the browser's origin.

The middleware is plain ASGI, since `BaseHTTPMiddleware` hides disconnects.
"""

import logging
import re
import time
from base64 import b64decode
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from exserve.addresses import is_loopback
from exserve.config import IngressConfig
from exserve.config.values import has_variable
from exserve.deployments.ingress.access_log import AccessLogRecord
from exserve.deployments.ingress.api import refuse, route_path
from exserve.deployments.ingress.api.common import ApiRequest
from exserve.deployments.ingress.errors import ErrorResponse, WrongKeyError
from exserve.errors import ConfigError, ExserveError, UnavailableError

logger = logging.getLogger("ray.serve")

REREAD_S = 1.0
_NAMED = re.compile(r"([\w.-]{1,64}):(?:\s+(.+))?", re.ASCII)

SUBPROTOCOL = "exserve"
"""A browser can set no header on a WebSocket but its subprotocols. It offers this one, for the
server to pick, and the key as another."""
_KEY_PREFIX = f"{SUBPROTOCOL}.key."
OPEN_PATHS = ("/health",)

_WRONG_ORIGIN = ErrorResponse(
    403,
    "this server has no API key, so a page from another origin may not use it; "
    "list the origin in the server's ingress.cors_origins, or set a key",
    code="origin_not_allowed",
)


Names = dict[bytes, str]
"""By a key's digest, its name."""


class Keyring:
    """The keys of `api_key`, and those that `api_key_file` holds now. Only digests are kept.

    Making one raises `ConfigError` unless every source has a key, so no mistake opens a server.
    """

    def __init__(self, config: IngressConfig) -> None:
        self.requires_key = config.requires_key
        self._path = config.api_key_file
        self._fixed = configured_keys(config)
        self._from_file = _read(self._path) if self._path else {}
        self._read_at = time.monotonic()
        self._is_file_broken = False

    def replace_configured(self, keys: Names, *, requires_key: bool) -> None:
        """Only `requires_key` opens a server. An empty list of keys lets nobody in."""
        self._fixed, self.requires_key = keys, requires_key

    def name_of(self, key: bytes) -> str | None:
        """Constant time: it takes as long whichever key matches, and however nearly one does."""
        self._refresh()
        offered, found = sha256(key).digest(), None
        for digest, name in (*self._from_file.items(), *self._fixed.items()):
            if compare_digest(offered, digest):
                found = name
        if found is None and self._is_file_broken:
            raise UnavailableError("the server cannot read its API keys; its log says why")
        return found

    def _refresh(self) -> None:
        if not self._path or time.monotonic() - self._read_at < REREAD_S:
            return
        self._read_at = time.monotonic()
        try:
            self._from_file, self._is_file_broken = _read(self._path), False
        except ConfigError as error:
            if not self._is_file_broken:
                logger.error("%s. Its keys are refused until that is mended.", error)
            self._from_file, self._is_file_broken = {}, True


def configured_keys(config: IngressConfig) -> Names:
    if config.key_limits and not config.requires_key:
        raise ConfigError("ingress.key_limits: there are no keys; set api_key or api_key_file too")
    return _parse(config.api_key.get_secret_value(), "api_key") if config.api_key else {}


def _read(path: str) -> Names:
    # By path each time: Kubernetes updates a secret by swapping a link.
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"ingress.api_key_file: cannot be read: {error.strerror}") from None
    except ValueError:
        raise ConfigError("ingress.api_key_file: is not text in UTF-8") from None
    return _parse(text, "api_key_file")


def _parse(text: str, setting: str) -> Names:
    """Each line is KEY, or NAME: KEY, or a comment. No error quotes one."""
    lines = [line.strip() for line in text.rstrip().split("\n")]
    has_comments = setting != "api_key" or len(lines) > 1  # A lone key may start with anything.
    names: Names = {}
    for number, line in enumerate(lines, 1):
        if not line or (has_comments and line.startswith("#")):
            continue
        name, key = named.groups() if (named := _NAMED.fullmatch(line)) else (None, line)
        if not key:
            raise ConfigError(f"ingress.{setting}: line {number} has a name and no key")
        if has_variable(key):
            raise ConfigError(f"ingress.{setting}: line {number} names a variable; write the key")
        digest = sha256(key.encode()).digest()
        name = name or f"key-{digest.hex()[:12]}"
        if names.setdefault(digest, name) != name:
            raise ConfigError(f"ingress.{setting}: line {number} repeats a key under another name")
    if not names:
        raise ConfigError(f"ingress.{setting}: holds no key")
    return names


@dataclass(frozen=True)
class Caller:
    keyring: Keyring
    key: bytes | None = field(repr=False)
    """`None` for one who came while the server had no keys."""

    def name(self) -> str | None:
        """Asks again each time, since a session may outlive its key, or predate the first."""
        if self.key is None and not self.keyring.requires_key:
            return None
        if self.key is None or (name := self.keyring.name_of(self.key)) is None:
            raise WrongKeyError
        return name


def with_tenant(request: ApiRequest, scope: Scope, config: IngressConfig) -> ApiRequest:
    """The request, with its tenant and cache salt taken from the connection's key."""
    if not (stamp := tenant_fields(scope, config, request.params.cache_salt)):
        return request
    return replace(
        request, per_prompt=tuple(each.model_copy(update=stamp) for each in request.per_prompt)
    )


def tenant_fields(scope: Scope, config: IngressConfig, cache_salt: str) -> dict[str, str]:
    caller: Caller | None = scope.get("exserve.caller")
    if caller is None or (name := caller.name()) is None:
        return {}
    stamp = {"tenant": name}
    if config.cache_per_key:  # No name holds a colon, so no salt can pass for another key's.
        stamp["cache_salt"] = f"{name}:{cache_salt}"
    return stamp


class AuthMiddleware:
    """Checks the key or, while the server has none, the origin.

    A browser lets any page send a keyless server a POST, or open its WebSocket.
    """

    def __init__(self, app: ASGIApp, keyring: Keyring, origins: Collection[str]) -> None:
        self._app = app
        self._keyring = keyring
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if _is_open(scope) else self._check(scope)
        app = refuse(scope, refusal) if refusal else self._app
        await app(scope, receive, send)

    def _check(self, scope: Scope) -> ErrorResponse | None:
        key = _offered_key(scope) if self._keyring.requires_key else None
        caller = scope["exserve.caller"] = Caller(self._keyring, key)
        if key is None:
            return None if self._knows(scope) else _WRONG_ORIGIN
        try:
            AccessLogRecord.of(scope).key = caller.name()
        except ExserveError as error:
            return ErrorResponse.of(error)
        return None

    def _knows(self, scope: Scope) -> bool:
        origin = Headers(scope=scope).get("origin")  # Browsers send it with POSTs and handshakes.
        if origin is None or "*" in self._origins or origin in self._origins:
            return True
        return _is_same_origin(origin, scope)


def _is_open(scope: Scope) -> bool:
    if scope["type"] == "lifespan":
        return True
    return scope.get("method") in ("GET", "HEAD") and route_path(scope) in OPEN_PATHS


def _offered_key(scope: Scope) -> bytes:
    # Only the first counts, so that a handshake can try only one key.
    for offer in scope.get("subprotocols", ()):
        if offer.startswith(_KEY_PREFIX):
            encoded = offer.removeprefix(_KEY_PREFIX)
            try:
                return b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
            except ValueError:
                return b""
    headers = Headers(scope=scope)
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        key = headers.get("x-api-key", "")  # Anthropic's clients send this.
    return key.encode("latin-1").strip()


def _is_same_origin(origin: str, scope: Scope) -> bool:
    try:
        page = urlsplit(origin.lower())
    except ValueError:
        return False
    if not page.hostname or page.netloc != Headers(scope=scope).get("host", "").lower():
        return False
    # DNS rebinding: any site can point its own name at loopback, and so match the host.
    listening_on, _ = scope.get("server") or ("", None)
    return is_loopback(page.hostname) or not is_loopback(listening_on)
