"""Who may call: whoever has an API key or, where there is none, anyone but a foreign web page.

The guards are plain ASGI, since `BaseHTTPMiddleware` hides disconnects.
"""

from base64 import b64decode
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from exserve.addresses import is_loopback
from exserve.config import IngressConfig
from exserve.deployments.ingress.calls import Call
from exserve.deployments.ingress.errors import Failure, WrongKeyError
from exserve.deployments.ingress.keys import Keyring
from exserve.deployments.ingress.log import Entry
from exserve.errors import ExserveError

SUBPROTOCOL = "exserve"
"""A browser can set no header on a WebSocket but its subprotocols. It offers this one, for the
server to pick, and the key as another."""
_KEY_PREFIX = f"{SUBPROTOCOL}.key."
OPEN_PATHS = ("/health",)

_WRONG_ORIGIN = Failure(
    403,
    "this server has no API key, so a page from another origin may not use it; "
    "list the origin in the server's ingress.cors_origins, or set a key",
    code="origin_not_allowed",
)


@dataclass(frozen=True)
class Caller:
    """The holder of a key."""

    keyring: Keyring
    key: bytes = field(repr=False)

    def name(self) -> str:
        """Asks again each time, since a session may outlive its key."""
        if (name := self.keyring.name_of(self.key)) is None:
            raise WrongKeyError
        return name


def as_caller(call: Call, scope: Scope, config: IngressConfig) -> Call:
    """The call, with its tenant and its cache's salt taken from the connection's key."""
    caller: Caller | None = scope.get("exserve.caller")
    if caller is None:
        return call
    stamp = {"tenant": caller.name()}
    if config.cache_per_key:  # No name holds a colon, so no salt can pass for another key's.
        stamp["cache_salt"] = f"{stamp['tenant']}:{call.requests[0].cache_salt}"
    return replace(call, requests=tuple(each.model_copy(update=stamp) for each in call.requests))


class RequireApiKey:
    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not _is_open(scope):
            caller = scope["exserve.caller"] = Caller(self._keyring, _offered_key(scope))
            try:
                Entry.of(scope).key = caller.name()
            except ExserveError as error:
                app = Entry.of(scope).refuse(Failure.of(error))
        await app(scope, receive, send)


class RequireKnownOrigin:
    """Guards a keyless server. A browser lets any page send it a POST, or open its WebSocket."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_let_in = _is_open(scope) or self._knows(scope)
        app = self._app if is_let_in else Entry.of(scope).refuse(_WRONG_ORIGIN)
        await app(scope, receive, send)

    def _knows(self, scope: Scope) -> bool:
        origin = Headers(scope=scope).get("origin")  # A browser sends one with both of those.
        if origin is None or "*" in self._origins or origin in self._origins:
            return True
        return _is_own(origin, scope)


def _is_open(scope: Scope) -> bool:
    if scope["type"] == "lifespan":
        return True
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return scope.get("method") in ("GET", "HEAD") and path in OPEN_PATHS


def _offered_key(scope: Scope) -> bytes:
    # Only the first counts, so that a handshake is one guess.
    for offer in scope.get("subprotocols", ()):
        if offer.startswith(_KEY_PREFIX):
            encoded = offer.removeprefix(_KEY_PREFIX)
            try:
                return b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
            except ValueError:
                return b""
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return key.encode("latin-1").strip() if scheme.lower() == "bearer" else b""


def _is_own(origin: str, scope: Scope) -> bool:
    try:
        page = urlsplit(origin.lower())
    except ValueError:
        return False
    if not page.hostname or page.netloc != Headers(scope=scope).get("host", "").lower():
        return False
    # Any site can point its own name at loopback, and then its origin matches the host.
    listening_on, _ = scope.get("server") or ("", None)
    return is_loopback(page.hostname) or not is_loopback(listening_on)
