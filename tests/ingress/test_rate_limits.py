"""A key's models, concurrent requests and tokens a minute."""

import asyncio
from types import SimpleNamespace

import pytest

from exserve.config.ingress import KeyLimits
from exserve.deployments.ingress import rate_limits
from exserve.errors import ConfigError, GenerationError
from exserve.outputs import Choice, Chunk
from tests.ingress.harness import (
    CHAT,
    COMPLETIONS,
    END,
    HANG,
    HELLO,
    MESSAGES,
    RESPONSES,
    App,
    raising,
    two_words,
    until,
)
from tests.ingress.sockets import Socket

pytestmark = pytest.mark.anyio

KEYS = "web: w1\nweb: w2\nbatch: b\nadmin: a"
ASK = {**HELLO, "model": "small", "max_tokens": 2}
"""Its reply's usage is 7 tokens."""
BODIES = {
    CHAT: ASK,
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: ASK,
    f"{MESSAGES}/count_tokens": HELLO,
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
    "/tokenize": HELLO,
    "/detokenize": {"tokens": [1]},
}


def limited(**key_limits):
    return App(names=["small", "large"], api_key=KEYS, key_limits=key_limits)


def by(key):
    return {"authorization": f"Bearer {key}"}


async def ask(app, key, path=CHAT, **fields):
    return await app.post(path, ASK | fields, headers=by(key))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rate_limits, "time", clock)
    return clock


async def test_a_key_sees_only_its_models_and_need_not_name_its_only_one():
    app = limited(**{"*": {"models": "small"}, "admin": {}})
    for path in "/v1/models", "/status", "/metrics":
        for key, sees_large in ("w1", False), ("a", True):
            page = b"".join((await app.get(path, headers=by(key))).bodies)
            assert (b'"small"' in page, b'"large"' in page) == (True, sees_large)
    assert (await app.get("/v1/models/large", headers=by("w1"))).status == 403
    assert (await ask(app, "w1", model="other")).error["message"].endswith("choose from small")
    assert (await ask(app, "w1", model=None)).json["model"] == "small"
    assert (await ask(app, "a", model=None)).status == 400


async def test_every_route_that_calls_a_model_keeps_to_the_limits(clock):
    routes = limited().asgi.routes
    assert BODIES.keys() == {r.path for r in routes if "POST" in getattr(r, "methods", ())}
    for path, body in BODIES.items():
        app = limited(web={"models": ["small"], "tokens_per_minute": 7})
        statuses = [
            (await app.post(path, {**body, "model": model}, headers=by("w1"))).status
            for model in ("large", "small", "small")
        ]
        assert statuses == [403, 200, 200 if "token" in path else 429], path


async def test_a_place_is_free_once_a_large_reply_is_sent_though_its_connection_is_open():
    app = limited(web={"max_concurrent_requests": 1})
    app.model.script = lambda request: [Chunk((Choice(0, "a" * 2**21),), **END)]
    app.is_reading.clear()
    first = asyncio.create_task(ask(app, "w1"))
    await until(lambda: len(app.sent) == 3)
    app.model.script = two_words
    assert (await ask(app, "w1")).status == 200
    app.is_reading.set()
    await first


@pytest.mark.parametrize("stream", [False, True])
async def test_keys_of_one_name_share_their_places_and_every_ending_frees_one(stream):
    app = limited(web={"max_concurrent_requests": 2})
    app.model.script = lambda request: [HANG]
    calls = [asyncio.create_task(ask(app, key, stream=stream)) for key in ("w1", "w2")]
    await until(lambda: len(app.model.requests) == 2)
    app.model.script = two_words
    refused = await ask(app, "w1")
    assert (refused.status, refused.error["code"]) == (429, "rate_limit_exceeded")
    assert refused.headers["x-ratelimit-remaining-requests"] == "0"
    assert (
        (await ask(app, "b")).status == (await app.get("/status", headers=by("w1"))).status == 200
    )

    calls[0].cancel()
    await asyncio.wait(calls[:1])
    for script, status in (raising(GenerationError("no")), 500), (two_words, 200), (two_words, 200):
        app.model.script = script
        assert (await ask(app, "w1", stream=stream)).status == status
    calls[1].cancel()
    await asyncio.wait(calls)


@pytest.mark.parametrize("stream", [False, True])
async def test_tokens_run_out_and_are_back_when_retry_after_says(clock, stream):
    app = limited(web={"tokens_per_minute": 10})
    first, second, third = [await ask(app, "w1", stream=stream) for _ in range(3)]
    assert (first.status, second.status, third.status) == (200, 200, 429)
    assert first.headers["x-ratelimit-remaining-tokens"] == ("10" if stream else "3")
    assert (third.headers["retry-after"], third.headers["x-ratelimit-reset-tokens"]) == (
        "25",
        "84s",
    )
    clock.now += 23
    refused = await ask(app, "w2", MESSAGES)
    assert refused.json["error"]["type"] == "rate_limit_error"
    assert refused.headers["anthropic-ratelimit-tokens-limit"] == "10"
    clock.now += 2
    assert (await ask(app, "w1", stream=stream)).status == 200


async def test_a_greedy_key_gets_its_rate_and_one_minute_more(clock):
    app, num_tokens = limited(web={"tokens_per_minute": 70}), 0
    for _ in range(300):
        num_tokens += 7 * ((await ask(app, "w1")).status == 200)
        clock.now += 2
    assert 10 * 70 <= num_tokens <= 11 * 70 + 7


async def test_each_turn_of_a_session_is_held_to_the_limits_of_the_moment(clock):
    app = limited(web={"tokens_per_minute": 7, "models": ["small"]})
    socket = Socket(app, by("w1"))
    await socket.message()
    frame = {"type": "chat", **ASK}
    for type_ in "chat", "configure":
        assert (await socket.ask({**frame, "type": type_, "model": "large"}))["status"] == 403
    assert [(await socket.ask(frame)).get("status") for _ in range(2)] == [None, 429]
    app.asgi.state.quotas.limits = {"web": KeyLimits(tokens_per_minute=8)}
    assert [(await socket.ask(frame)).get("status") for _ in range(2)] == [None, 429]
    await socket.close()


def test_limits_with_no_keys_are_refused_and_not_ignored():
    with pytest.raises(ConfigError, match="key_limits"):
        App(key_limits={"web": {"tokens_per_minute": 1}})


def test_a_name_that_is_not_served_gets_one_warning_each_time_that_it_goes_missing(logged):
    limits = {"web": KeyLimits(models=["small", "smal"]), "admin": KeyLimits()}
    quotas = rate_limits.Quotas(limits)
    for _ in range(2):
        quotas.warn_of_unserved(["small", "large"])
    (warning,) = logged
    assert warning.startswith("ingress.key_limits.web.models: 'smal' is not a served model")
    assert warning.endswith("small, large")
    quotas.warn_of_unserved(["small", "smal"])
    assert logged == [warning]
    quotas.warn_of_unserved(["small", "large"])
    assert logged == [warning, warning]
