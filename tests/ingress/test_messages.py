"""/v1/messages, as Anthropic's SDK reads it and as coding agents write it."""

import json

import anthropic
import pytest

from exserve.deployments.ingress.api.messages_request import parse_messages
from exserve.errors import (
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from exserve.outputs import Choice, Chunk
from exserve.request import Request
from tests.ingress.conformance import named_events
from tests.ingress.harness import CHAT, HELLO, MESSAGES, App, raising
from tests.ingress.sdks import (
    CALLS,
    PICTURE,
    SCHEMA,
    TEXT,
    THOUGHT,
    anthropic_client,
    damaged,
    reply,
)

pytestmark = pytest.mark.anyio

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "weather", "description": "Look.", "input_schema": SCHEMA, **CACHED}]
ASK = {"model": "org/model", "max_tokens": 9, **HELLO, "tools": TOOLS}


def text(words):
    return {"type": "text", "text": words}


FULL = {
    "system": [text("x-anthropic-billing-header: cch=1;"), text("Be"), text("brief.") | CACHED],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "document", "title": "T", "source": {"type": "text", "data": "A"}},
                {"type": "document", "source": {"type": "content", "content": [text("B")]}},
                {"type": "search_result", "title": "S", "source": "U", "content": [text("C")]},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "theirs"},
                {"type": "redacted_thinking", "data": "opaque"},
                text("D"),
                {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Köln"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": "Down", "is_error": True},
                text("E"),
            ],
        },
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 4},
    "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "metadata": {"user_id": "u"},
    "stop_sequences": ["END"],
    "max_tokens": 9,
    "top_k": 5,
}


def blocks(message):
    return [block.model_dump(exclude_none=True) for block in message.content]


async def both_ways(app, **fields):
    """The reply, which is the same whole and as the SDK puts it together from a stream."""
    messages = anthropic_client(app).messages
    whole = await messages.create(**ASK | fields)
    async with messages.stream(**ASK | fields) as stream:
        streamed = await stream.get_final_message()
    assert blocks(streamed) == blocks(whole)
    for name in "stop_reason", "stop_sequence", "usage":
        assert getattr(streamed, name) == getattr(whole, name)
    return whole


async def test_a_body_asks_for_the_same_as_its_chat():
    call = {"name": "weather", "arguments": '{"city": "Köln"}'}
    weather = {"name": "weather", "description": "Look.", "parameters": SCHEMA}
    calls = [{"id": "1", "type": "function", "function": call}]
    chat = {
        "messages": [
            {"role": "system", "content": "Be\nbrief."},
            {"role": "user", "content": "T\nA\nB\nS\nU\nC"},
            {"role": "assistant", "content": "D", "reasoning_content": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": "Error:\nDown"},
            {"role": "user", "content": "E"},
        ],
        "tools": [{"type": "function", "function": weather}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
        "reasoning_effort": "high",
        "thinking_token_budget": 4,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "stop": "END",
        "max_tokens": 9,
        "top_k": 5,
    }
    app = App()
    assert (await app.post(MESSAGES, FULL)).status == (await app.post(CHAT, chat)).status == 200
    assert app.model.requests[0] == app.model.requests[1]


@pytest.mark.parametrize(
    ("sent", "clean"),
    [
        ({}, {}),
        ({"system": "", "tools": None}, {}),
        ({"tools": []}, {"tools": []}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "adaptive"}}, {"reasoning_effort": "medium"}),
        ({"messages": [*HELLO["messages"], {"role": "assistant", "content": ""}]}, {}),
    ],
)
def test_only_what_was_asked_for_is_set_so_that_a_models_defaults_apply(sent, clean):
    request = parse_messages(HELLO | sent).params
    assert (request, request.model_fields_set) == (Request(**HELLO, **clean), {*HELLO, *clean})


def test_a_last_message_from_the_assistant_is_continued():
    messages = [*HELLO["messages"], {"role": "assistant", "content": "The owl"}]
    assert parse_messages({"messages": messages}).params.continue_final_message


def test_an_image_becomes_a_chats_part(monkeypatch):
    monkeypatch.setattr(Request, "parse", lambda fields: seen.append(fields))
    seen, source = [], {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "image", "source": source}],
    }
    by_url = {"type": "image", "source": {"type": "url", "url": PICTURE}}
    parse_messages({"messages": [{"role": "user", "content": [result, by_url]}]})
    part = {"type": "image_url", "image_url": {"url": PICTURE}}
    assert [message["content"] for message in seen[0]["messages"]] == [[part], [part]]


@pytest.mark.parametrize("seed", range(8))
async def test_a_stream_adds_up_to_the_whole_reply_wherever_it_is_cut(seed):
    whole = await both_ways(App(reply(seed)))
    thought, answer, *calls = whole.content
    assert (thought.thinking, answer.text, whole.stop_reason) == (THOUGHT, TEXT, "tool_use")
    assert [(call.name, json.dumps(call.input)) for call in calls] == CALLS
    usage = whole.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (2, 3, 2)


async def test_the_events_come_in_anthropics_order_and_the_first_counts_the_prompt():
    answer = await App(reply(0, "", "a", [])).post(MESSAGES, {**ASK, "stream": True})
    events = named_events(b"".join(answer.bodies))
    assert [event["type"] for event in events] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    start = events[0]["message"]
    assert (start["content"], start["stop_reason"], start["usage"]["input_tokens"]) == ([], None, 2)


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ({}, ("end_turn", None)),
        ({"stop_string": "END"}, ("stop_sequence", "END")),
        ({"finish_reason": "length"}, ("max_tokens", None)),
    ],
)
async def test_why_a_reply_stopped(end, expected):
    whole = await both_ways(App(reply(0, "", "", [], **end)))
    assert ((whole.stop_reason, whole.stop_sequence), blocks(whole)) == (expected, [text("")])


async def test_a_call_that_is_cut_short_or_is_not_json_still_has_an_object():
    cut = await both_ways(App(reply(calls=[("f", '{"a": 1, "b": "c')], finish_reason="length")))
    assert cut.content[-1].input == {"a": 1}
    for arguments in '{"a": 1e999}', '{"a": "\\ud800"}', "[1]", "no":
        answer = await App(reply(calls=[("f", arguments)])).post(MESSAGES, ASK)
        assert answer.json["content"][-1]["input"] == {}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_the_content_goes_back_as_the_message_that_it_came_from(display):
    app = App(script := reply(calls=CALLS[1:]))
    whole = await both_ways(app, thinking={"type": "adaptive", "display": display})
    assert whole.content[0].thinking == ("" if display == "omitted" else THOUGHT)
    history = [*HELLO["messages"], {"role": "assistant", "content": whole.content}]
    await anthropic_client(app).messages.create(**{**ASK, "messages": history})
    sent_back = app.model.requests[-1].messages[1].model_dump(exclude_none=True)
    assert sent_back == Chunk.merge(script(None)).message


async def test_tokens_are_counted_for_the_same_prompt_and_models_are_listed():
    client = anthropic_client(app := App())
    count = await client.messages.count_tokens(model="org/model", **HELLO, system="A", tools=TOOLS)
    await client.messages.create(**ASK, system="A")
    counted, generated = app.model.requests
    assert (count.input_tokens, counted) == (3, generated.model_copy(update={"max_tokens": None}))
    assert [model.display_name async for model in client.models.list()] == ["org/model"]


async def test_the_key_comes_in_its_own_header_and_names_the_tenant():
    app = App(api_key="team: key")
    await anthropic_client(app).messages.create(**ASK)
    assert app.model.requests[0].tenant == "team"
    stranger = anthropic_client(app, "wrong")
    for call in stranger.messages.create(**ASK), stranger.models.retrieve("org/model"):
        with pytest.raises(anthropic.AuthenticationError) as caught:
            await call
        assert caught.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (InvalidRequestError("why"), 400, "invalid_request_error"),
        (OverloadedError("why"), 429, "rate_limit_error"),
        (GenerationError("why"), 500, "api_error"),
        (UnavailableError("why"), 503, "overloaded_error"),
        (DeadlineError("why"), 504, "timeout_error"),
    ],
)
async def test_a_failure_has_anthropics_shape_as_a_status_and_as_an_event(error, status, kind):
    body = {"type": "error", "error": {"type": kind, "message": "why"}}
    for script, expected in (
        (raising(error), status),
        (lambda request: [Chunk((Choice(0, "a"),)), error], 200),
    ):
        with pytest.raises(anthropic.APIStatusError) as caught:
            async with anthropic_client(App(script)).messages.stream(**ASK) as stream:
                await stream.until_done()
        assert (caught.value.status_code, caught.value.body) == (expected, body)


async def test_so_have_the_ingresss_own_refusals():
    full = InvalidRequestError("why", code="context_length_exceeded")
    app = App(raising(full), max_body_bytes=1000)
    for path, body, kind, words in [
        (MESSAGES, b"{", "invalid_request_error", "not valid JSON"),
        (MESSAGES, b" " * 1001, "request_too_large", "limit"),
        (MESSAGES, {**ASK, "model": "claude"}, "not_found_error", "org/model"),
        (MESSAGES, ASK, "invalid_request_error", "prompt is too long"),
        (MESSAGES, HELLO, "invalid_request_error", "max_tokens: is required"),
        (MESSAGES, {**ASK, "stop_sequences": [""]}, "invalid_request_error", "stop_sequences.0"),
        (MESSAGES, {**ASK, "tools": [{"type": "bash_1"}]}, "invalid_request_error", "tools.0.type"),
        (f"{MESSAGES}/count_tokens", {}, "invalid_request_error", "messages"),
        (f"/v1{MESSAGES}", ASK, "not_found_error", "no such route"),
    ]:
        error = (await app.post(path, body)).json["error"]
        assert (error["type"], words in error["message"]) == (kind, True), error


async def test_no_damaged_body_is_a_500():
    app = App()
    for body in damaged(FULL):
        answer = await app.post(MESSAGES, body)
        assert (answer.status, answer.json["type"]) in ((200, "message"), (400, "error")), body
