"""The HTTP application."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from exserve.client.remote import RemoteModel
from exserve.config import IngressConfig
from exserve.deployments.ingress.access_log import REQUEST_ID, AccessLogMiddleware, AccessLogRecord
from exserve.deployments.ingress.api import DIALECTS, refuse, speaks_anthropic
from exserve.deployments.ingress.api.common import (
    Dialect,
    errors_with_aliases,
)
from exserve.deployments.ingress.api.messages import model_info, model_page
from exserve.deployments.ingress.api.messages_request import parse_messages
from exserve.deployments.ingress.api.pooling import POOLING_CALLS, PoolingCall
from exserve.deployments.ingress.api.session import Session
from exserve.deployments.ingress.api.tokenize import parse_detokenize, parse_tokenize
from exserve.deployments.ingress.auth import AuthMiddleware, Keyring, tenant_fields, with_tenant
from exserve.deployments.ingress.body import Json, JsonResponse, read_body, run_by_size
from exserve.deployments.ingress.errors import ErrorResponse
from exserve.deployments.ingress.metrics import CONTENT_TYPE, exposition
from exserve.deployments.ingress.models import (
    ClusterStatus,
    FetchStatus,
    ModelRegistry,
    status_body,
)
from exserve.deployments.ingress.page import PageMiddleware
from exserve.deployments.ingress.rate_limits import HEADERS, Quota, Quotas, RateLimitMiddleware
from exserve.deployments.ingress.streaming import (
    FREE_BYTES,
    BackPressure,
    BoundedJsonResponse,
    EventStream,
    ListResponse,
    gather_or_cancel,
    open_streams,
    whole_response,
)
from exserve.errors import ExserveError, UnavailableError


def build_app(
    models: Mapping[str, RemoteModel],
    fetch_status: FetchStatus,
    config: IngressConfig,
    parents: Mapping[str, str] | None = None,
) -> Starlette:
    """`parents` gives each adapter's model. `state` has the parts that can be updated."""
    registry, keyring = ModelRegistry(models, fetch_status, parents), Keyring(config)
    api, quotas = _Api(registry, keyring, config), Quotas(config.key_limits)
    routes = [
        *(
            Route(path, partial(api.generate, dialect), methods=["POST"])
            for path, dialect in DIALECTS.items()
        ),
        Route("/v1/messages/count_tokens", api.count_tokens, methods=["POST"]),
        *(
            Route(path, partial(api.pool, call), methods=["POST"])
            for path, call in POOLING_CALLS.items()
        ),
        WebSocketRoute("/v1/session", api.session),
        Route("/v1/session", api.session_without_upgrade),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{id:path}", api.show_model),
        Route("/tokenize", api.tokenize, methods=["POST"]),
        Route("/detokenize", api.detokenize, methods=["POST"]),
        Route("/health", api.health),
        Route("/status", api.status),
        Route("/metrics", api.metrics),
        Route("/openapi.json", api.openapi),
    ]
    # Starlette raises an error again, for Serve to log, only after the handler for `Exception`.
    handlers = dict.fromkeys(
        (ExserveError, HTTPException, ClientDisconnect, Exception), _handle_error
    )
    app = Starlette(
        routes=routes,
        middleware=list(_middleware(config, keyring, quotas)),
        exception_handlers={404: _no_such_route, 405: _wrong_method, **handlers},
    )
    app.router.redirect_slashes = False
    app.state.registry, app.state.keyring, app.state.quotas = registry, keyring, quotas
    return app


def _middleware(config: IngressConfig, keyring: Keyring, quotas: Quotas) -> Iterator[Middleware]:
    """Outermost first. A browser's preflight has no key, and its page must be able to see a 401."""
    trace = None
    if config.otlp_traces_endpoint:
        from exserve.deployments.ingress.tracing import Tracer  # Slow to import, and seldom on.

        trace = Tracer(config.otlp_traces_endpoint).trace
    yield Middleware(AccessLogMiddleware, trace)
    yield Middleware(PageMiddleware)
    if config.cors_origins:
        yield Middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[REQUEST_ID, "retry-after", "x-should-retry", *HEADERS],
        )
    yield Middleware(AuthMiddleware, keyring, config.cors_origins)
    yield Middleware(RateLimitMiddleware, quotas)


async def _handle_error(http: HttpRequest, error: Exception) -> Response:
    return refuse(http.scope, ErrorResponse.of(error))


async def _no_such_route(http: HttpRequest, error: Exception) -> Response:
    paths = ", ".join(dict.fromkeys(route.path_format for route in http.app.routes))
    return refuse(http.scope, ErrorResponse(404, f"there is no such route; the routes are {paths}"))


async def _wrong_method(http: HttpRequest, error: Exception) -> Response:
    error_response = ErrorResponse.of(error)
    return refuse(
        http.scope,
        replace(error_response, message=f"this route takes only {error_response.headers['Allow']}"),
    )


class _Api:
    def __init__(self, registry: ModelRegistry, keyring: Keyring, config: IngressConfig) -> None:
        self._registry = registry
        self._keyring = keyring
        self._config = config
        self._back_pressure = BackPressure(config.max_unread_bytes)
        self._created = int(time.time())

    async def generate(self, dialect_type: type[Dialect], http: HttpRequest) -> Response:
        parse = partial(dialect_type.parse, config=self._config)
        request = with_tenant(await read_body(http, self._config, parse), http.scope, self._config)
        dialect = dialect_type(request, self._choose(http, request.options.model))
        async with self._registry.using(dialect.model_name) as model:
            with errors_with_aliases(request.aliases):
                if request.options.stream:
                    streams = await open_streams(model, request.per_prompt)
                    keep_alive_s = self._config.keep_alive_s
                    return EventStream(dialect, streams, self._back_pressure, keep_alive_s)
                completions = await gather_or_cancel(map(model.generate, request.per_prompt))
        record = AccessLogRecord.of(http.scope)
        record.count_tokens([each.usage for each in completions])
        record.note_timings(completions)
        return await whole_response(dialect, completions, self._back_pressure)

    async def count_tokens(self, http: HttpRequest) -> Response:
        request = await read_body(http, self._config, parse_messages)
        async with self._registry.using(self._choose(http, request.options.model)) as model:
            with errors_with_aliases(request.aliases):
                return JsonResponse({"input_tokens": len(await model.tokenize(request.params))})

    async def pool(self, call_type: type[PoolingCall], http: HttpRequest) -> Response:
        call = await read_body(http, self._config, call_type)
        stamp = tenant_fields(http.scope, self._config, call.request.cache_salt)
        call.request = call.request.model_copy(update=stamp)
        async with self._registry.using(name := self._choose(http, call.options.model)) as model:
            pooled = await call.send(model)
        record = AccessLogRecord.of(http.scope)
        record.count_tokens([pooled.usage])
        record.note_timings([pooled])
        if (row_bytes := call.max_row_bytes(pooled)) * len(pooled.values) > FREE_BYTES:
            return ListResponse(call.reply(pooled, name), row_bytes, self._back_pressure)
        return await run_by_size(
            pooled.values.nbytes,
            lambda: BoundedJsonResponse(call.reply(pooled, name), self._back_pressure),
        )

    async def session(self, socket: WebSocket) -> None:
        await Session(socket, self._registry, self._config).run()

    async def session_without_upgrade(self, http: HttpRequest) -> Response:
        message = "this route is a WebSocket; a proxy on the way must pass on the Upgrade header"
        return refuse(http.scope, ErrorResponse(426, message, headers={"Upgrade": "websocket"}))

    async def tokenize(self, http: HttpRequest) -> Response:
        target, prompt = await read_body(http, self._config, parse_tokenize)
        async with self._registry.using(self._choose(http, target.model)) as model:
            tokens = await model.tokenize(prompt)
        return BoundedJsonResponse({"tokens": tokens, "count": len(tokens)}, self._back_pressure)

    async def detokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http, self._config, parse_detokenize)
        async with self._registry.using(self._choose(http, body.model)) as model:
            return BoundedJsonResponse(
                {"prompt": await model.detokenize(body.tokens)}, self._back_pressure
            )

    async def list_models(self, http: HttpRequest) -> Response:
        await self._registry.refresh_if_stale()
        cards = list(map(self._card, filter(Quota.of(http.scope).allows, self._registry.models)))
        is_anthropic = speaks_anthropic(http.scope)
        return JsonResponse(
            model_page(cards) if is_anthropic else {"object": "list", "data": cards}
        )

    async def show_model(self, http: HttpRequest) -> Response:
        await self._registry.refresh_if_stale()
        card = self._card(self._choose(http, http.path_params["id"]))
        return JsonResponse(model_info(card) if speaks_anthropic(http.scope) else card)

    async def health(self, http: HttpRequest) -> Response:
        if not await self._registry.can_serve():
            # This route needs no key, so it names no model.
            raise UnavailableError("no model can serve; /status says why")
        return JsonResponse({"status": "ok"})

    async def status(self, http: HttpRequest) -> Response:
        return JsonResponse(status_body(await self._statuses(http)))

    async def metrics(self, http: HttpRequest) -> Response:
        text = await asyncio.to_thread(exposition, await self._statuses(http))
        return Response(text, media_type=CONTENT_TYPE)

    async def openapi(self, http: HttpRequest) -> Response:
        def describe() -> Json:
            # Building its models takes a tenth of a replica's start, and few are ever asked.
            from exserve.deployments.ingress.openapi import document

            example = next(filter(Quota.of(http.scope).allows, self._registry.models), "")
            return document(example, http.scope.get("root_path", ""), self._keyring.requires_key)

        return JsonResponse(await asyncio.to_thread(describe))

    def _choose(self, http: HttpRequest, asked: str | None) -> str:
        name = self._registry.served_name(asked, Quota.of(http.scope).allows)
        AccessLogRecord.of(http.scope).model = name
        return name

    async def _statuses(self, http: HttpRequest) -> ClusterStatus:
        return await self._registry.statuses_for(Quota.of(http.scope).allows)

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "exserve"}
        parent = self._registry.parents.get(name)
        if context_len := self._registry.context_lens.get(parent or name):
            card["max_model_len"] = context_len
        return card if parent is None else {**card, "parent": parent}
