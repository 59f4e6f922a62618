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
from exserve.deployments.ingress.auth import RequireApiKey, RequireKnownOrigin, as_caller
from exserve.deployments.ingress.backlog import Backlog, CountedJson
from exserve.deployments.ingress.body import read_body
from exserve.deployments.ingress.calls import Call, spelt_as
from exserve.deployments.ingress.catalog import Catalog, Survey
from exserve.deployments.ingress.chat import ChatReply, parse_chat
from exserve.deployments.ingress.completions import CompletionsReply, parse_completions
from exserve.deployments.ingress.errors import Failure
from exserve.deployments.ingress.fanout import all_or_none, open_all
from exserve.deployments.ingress.keys import Keyring
from exserve.deployments.ingress.log import REQUEST_ID, Entry, LogRequests
from exserve.deployments.ingress.metrics import CONTENT_TYPE, exposition
from exserve.deployments.ingress.page import ServePage
from exserve.deployments.ingress.replies import Reply
from exserve.deployments.ingress.responses import Json, JsonResponse
from exserve.deployments.ingress.session import Session
from exserve.deployments.ingress.sse import EventStream
from exserve.deployments.ingress.status import status_body
from exserve.deployments.ingress.tokens import parse_detokenize, parse_tokenize
from exserve.errors import ExserveError, UnavailableError


def build_app(
    models: Mapping[str, RemoteModel],
    survey: Survey,
    config: IngressConfig,
    parents: Mapping[str, str] | None = None,
) -> Starlette:
    """`parents` gives each adapter's model."""
    api = _Api(Catalog(models, survey, parents), config)
    routes = [
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/completions", api.completions, methods=["POST"]),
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
    handlers = dict.fromkeys((ExserveError, HTTPException, ClientDisconnect, Exception), _refuse)
    app = Starlette(
        routes=routes,
        middleware=list(_middleware(config)),
        exception_handlers={404: _no_such_route, 405: _wrong_method, **handlers},
    )
    app.router.redirect_slashes = False
    return app


def _middleware(config: IngressConfig) -> Iterator[Middleware]:
    """Outermost first. A browser's preflight has no key, and its page must be able to see a 401."""
    yield Middleware(LogRequests)
    yield Middleware(ServePage)
    if config.cors_origins:
        yield Middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[REQUEST_ID, "retry-after", "x-should-retry"],
        )
    if config.requires_key:
        yield Middleware(RequireApiKey, Keyring(config))
    else:
        yield Middleware(RequireKnownOrigin, config.cors_origins)


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    return Entry.of(http.scope).refuse(Failure.of(error))


async def _no_such_route(http: HttpRequest, error: Exception) -> Response:
    paths = ", ".join(dict.fromkeys(route.path_format for route in http.app.routes))
    return Failure(404, f"there is no such route; the routes are {paths}").response()


async def _wrong_method(http: HttpRequest, error: Exception) -> Response:
    failure = Failure.of(error)
    return replace(failure, message=f"this route takes only {failure.headers['Allow']}").response()


class _Api:
    def __init__(self, catalog: Catalog, config: IngressConfig) -> None:
        self._catalog = catalog
        self._config = config
        self._backlog = Backlog(config.max_unread_bytes)
        self._created = int(time.time())

    async def chat(self, http: HttpRequest) -> Response:
        call = await read_body(http, self._config, parse_chat)
        return await self._generate(http, call, ChatReply)

    async def completions(self, http: HttpRequest) -> Response:
        parse = partial(parse_completions, max_prompts=self._config.max_prompts)
        call = await read_body(http, self._config, parse)
        return await self._generate(http, call, CompletionsReply)

    async def session(self, socket: WebSocket) -> None:
        await Session(socket, self._catalog, self._config).run()

    async def session_without_upgrade(self, http: HttpRequest) -> Response:
        message = "this route is a WebSocket; a proxy on the way must pass on the Upgrade header"
        return Failure(426, message, headers={"Upgrade": "websocket"}).response()

    async def tokenize(self, http: HttpRequest) -> Response:
        target, prompt = await read_body(http, self._config, parse_tokenize)
        async with self._catalog.using(self._choose(http, target.model)) as model:
            tokens = await model.tokenize(prompt)
        return CountedJson({"tokens": tokens, "count": len(tokens)}, self._backlog)

    async def detokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http, self._config, parse_detokenize)
        async with self._catalog.using(self._choose(http, body.model)) as model:
            return CountedJson({"prompt": await model.detokenize(body.tokens)}, self._backlog)

    async def list_models(self, http: HttpRequest) -> Response:
        return JsonResponse({"object": "list", "data": list(map(self._card, self._catalog.models))})

    async def show_model(self, http: HttpRequest) -> Response:
        return JsonResponse(self._card(self._choose(http, http.path_params["id"])))

    async def health(self, http: HttpRequest) -> Response:
        if not await self._catalog.can_serve():
            # This route needs no key, so it names no model.
            raise UnavailableError("no model can serve; /status says why")
        return JsonResponse({"status": "ok"})

    async def status(self, http: HttpRequest) -> Response:
        return JsonResponse(status_body(await self._catalog.overviews()))

    async def metrics(self, http: HttpRequest) -> Response:
        text = await asyncio.to_thread(exposition, await self._catalog.overviews())
        return Response(text, media_type=CONTENT_TYPE)

    async def openapi(self, http: HttpRequest) -> Response:
        def describe() -> Json:
            # Building its models takes a tenth of a replica's start, and few are ever asked.
            from exserve.deployments.ingress.openapi import document

            example = next(iter(self._catalog.models))
            return document(example, http.scope.get("root_path", ""), self._config.requires_key)

        return JsonResponse(await asyncio.to_thread(describe))

    async def _generate(self, http: HttpRequest, call: Call, shape: type[Reply]) -> Response:
        call = as_caller(call, http.scope, self._config)
        name = self._choose(http, call.delivery.model)
        reply = shape(call, name)
        async with self._catalog.using(name) as model:
            with spelt_as(call.spellings):
                if call.delivery.stream:
                    streams = await open_all(model, call.requests)
                    return EventStream(reply, streams, self._backlog, self._config.keep_alive_s)
                completions = await all_or_none(map(model.generate, call.requests))
        Entry.of(http.scope).count(completions)
        return CountedJson(reply.whole(completions), self._backlog)

    def _choose(self, http: HttpRequest, asked: str | None) -> str:
        Entry.of(http.scope).model = name = self._catalog.served_name(asked)
        return name

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "exserve"}
        parent = self._catalog.parents.get(name)
        return card if parent is None else {**card, "parent": parent}
