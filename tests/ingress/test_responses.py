"""/v1/responses, as OpenAI's SDK reads it and as Codex and the Agents SDK write it."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from exserve.config import ModelConfig
from exserve.deployments.ingress.api.responses_request import MAX_LOGPROBS, parse_responses
from exserve.engine.frontend.defaults import Defaults
from exserve.engine.frontend.reply_limits import Delivery, limit_max_tokens
from exserve.errors import GenerationError, InvalidRequestError, OverloadedError
from exserve.outputs import Choice, Chunk, Logprob
from exserve.request import Request
from tests.ingress.conformance import named_events
from tests.ingress.harness import CHAT, END, RESPONSES, App, raising
from tests.ingress.sdks import CALLS, PICTURE, SCHEMA, TEXT, THOUGHT, damaged, openai_client, reply

pytestmark = pytest.mark.anyio

EVENT = TypeAdapter(ResponseStreamEvent)
WEATHER = {"name": "weather", "description": "Look.", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", **WEATHER}, {"type": "function", "name": "ping"}]
ASK = {"model": "org/model", "input": "Hi", "tools": TOOLS}
GRAMMAR = {"syntax": "lark", "definition": 'start: "a"'}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
FILES = {"type": "namespace", "name": "files", "description": "Files.", "tools": [TOOLS[1], PATCH]}
FULL = {
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "A"}]},
        {"role": "user", "content": "B"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "C"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "a"},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": ["Done"]},
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
    ],
    "tools": [TOOLS[0], PATCH],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [PATCH]},
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"format": {"type": "json_schema", "name": "w", "schema": SCHEMA}, "verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "max_output_tokens": 9,
    "truncation": "auto",
    "top_k": 5,
    "store": False,
    "prompt_cache_key": "k",
}


def without_ids(response):
    return [item.model_dump(exclude={"id"}, exclude_none=True) for item in response.output]


async def events_of(app, **fields):
    answer = await app.post(RESPONSES, {**ASK, **fields, "stream": True})
    events = named_events(b"".join(answer.bodies))
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


async def test_a_body_asks_for_the_same_as_its_chat():
    def call(call_id, name, arguments):
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    calls = [call("1", "weather", "{}"), call("2", "patch", '{"input": "a"}')]
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    patch = {"type": "custom", "custom": custom}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief.\nA"},
            {"role": "user", "content": "B"},
            {"role": "assistant", "content": "C", "reasoning_content": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
            {"role": "tool", "tool_call_id": "2", "content": "Done"},
        ],
        "tools": [patch],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}},
        "max_tokens": 9,
        "truncation": "auto",
        "top_k": 5,
    }
    app = App()
    await openai_client(app).post("/responses", body=FULL, cast_to=openai.types.responses.Response)
    await app.post(CHAT, chat)
    assert app.model.requests[0] == app.model.requests[1]


def test_only_what_was_sent_is_set_so_that_a_models_defaults_apply():
    assert parse_responses({"input": "Hi"}).params.model_fields_set == {"messages"}
    plain = parse_responses({"input": "Hi", "text": {"format": {"type": "text"}}}).params
    assert (plain.model_fields_set, plain.constraint) == ({"messages", "response_format"}, None)


def test_an_image_becomes_a_chats_part(monkeypatch):
    monkeypatch.setattr(Request, "parse", lambda fields: seen.append(fields) or Request(prompt=""))
    seen, image = [], {"type": "input_image", "image_url": PICTURE, "detail": "auto"}
    output = {"type": "function_call_output", "call_id": "1", "output": [image]}
    parse_responses({"input": [{"role": "user", "content": [image]}, output]})
    part = {"type": "image_url", "image_url": {"url": PICTURE}}
    assert [message["content"] for message in seen[0]["messages"]] == [[part], [part]]


@pytest.mark.parametrize("seed", range(8))
async def test_a_stream_adds_up_to_the_whole_reply_wherever_it_is_cut(seed):
    app = App(reply(seed))
    responses = openai_client(app).responses
    whole = await responses.create(**ASK)
    thought, _, *calls = whole.output
    assert (thought.content[0].text, whole.output_text, whole.status) == (
        THOUGHT,
        TEXT,
        "completed",
    )
    assert [(call.name, call.arguments) for call in calls] == CALLS
    assert (whole.usage.total_tokens, whole.usage.input_tokens_details.cached_tokens) == (7, 3)
    async with responses.stream(**ASK) as stream:
        assert (await stream.get_final_response()).output_text == TEXT

    *events, last = await events_of(app)
    assert without_ids(EVENT.validate_python(last).response) == without_ids(whole)
    items = last["response"]["output"]
    assert [each["item"] for each in events if each["type"].endswith("item.done")] == items
    for index, expected in enumerate([THOUGHT, TEXT, *dict(CALLS).values()]):
        own = [each for each in events if each.get("output_index") == index]
        assert "".join(each.get("delta", "") for each in own) == expected
        assert {each.get("item_id") or each["item"]["id"] for each in own} == {items[index]["id"]}
    indices = [each["output_index"] for each in events[2:]]
    assert indices == sorted(indices)


async def test_the_events_come_in_openais_order():
    app = App(lambda request: [Chunk((Choice(0, "a", finish_reason="stop"),), **END)])
    assert [event["type"].removeprefix("response.") for event in await events_of(app)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]


async def test_the_output_goes_back_as_the_message_that_it_came_from():
    app = App(script := reply())
    responses = openai_client(app).responses
    output = (await responses.create(**ASK)).output
    await responses.create(**{**ASK, "input": [{"role": "user", "content": "Hi"}, *output]})
    sent_back = app.model.requests[1].messages[1].model_dump(exclude_none=True)
    assert sent_back == Chunk.merge(script(None)).message


async def test_custom_and_namespaced_tools_are_called_by_their_own_names():
    text = 'a "b"\n🦉'
    app = App(
        reply(1, "", "", [("files__patch", json.dumps({"input": text})), ("files__ping", "{}")])
    )
    *events, last = await events_of(app, tools=[FILES])
    patch, ping = output = last["response"]["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", text)
    assert (ping["name"], ping["namespace"]) == ("ping", "files")
    assert [each["delta"] for each in events if each["type"].endswith("input.delta")] == [text]
    (message,) = parse_responses({"input": output}).params.messages
    offered = [tool["function"]["name"] for tool in app.model.requests[0].tools]
    assert [call["function"]["name"] for call in message.tool_calls] == offered[::-1]


async def test_a_reply_that_is_cut_short_is_incomplete():
    app = App(reply(calls=[("weather", '{"ci')], finish_reason="length"))
    last = EVENT.validate_python((await events_of(app))[-1])
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in last.response.output] == ["completed"] * 2 + ["incomplete"]


@pytest.mark.parametrize(("sent", "num_tools"), [({}, 1), ({"tools": None}, 1), ({"tools": []}, 0)])
def test_an_empty_list_replaces_a_models_default_tools(sent, num_tools, tmp_path):
    config = ModelConfig(model="m", defaults={"tools": [{"type": "function", "function": WEATHER}]})
    request = parse_responses({"input": "Hi", **sent}).params
    assert len(Defaults(config, tmp_path).apply(request).tools) == num_tools


async def test_logprobs_come_with_the_text_and_are_bounded(tmp_path):
    entry = Logprob(1, "a", b"a", -1.0, (Logprob(2, "b", b"b", float("-inf")),))
    app = App(lambda request: [Chunk((Choice(0, "a", (1,), (entry,), "stop"),), **END)])
    last = (await events_of(app, top_logprobs=1))[-1]
    (shown,) = last["response"]["output"][0]["content"][0]["logprobs"]
    assert (shown["bytes"], shown["top_logprobs"][0]["logprob"]) == ([97], -9999)
    (sent,) = app.model.requests
    for default, expected in (7, 7), (MAX_LOGPROBS, MAX_LOGPROBS // 2):
        config = ModelConfig(model="m", defaults={"max_tokens": default})
        request = Defaults(config, tmp_path).apply(sent)
        limited = limit_max_tokens(request, 1, request.max_tokens, Delivery.STREAMED, config.limits)
        assert limited == expected


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "stores no responses"),
        ({"background": True}, "background", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type", '"web_search" is not supported'),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools.0.name", "required"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "one of tools"),
        ({"input": None, "messages": []}, "input", "/v1/chat/completions"),
        ({"input": []}, "input", "at least 1"),
        ({"input": [{"role": "king"}]}, "input.0.role", "'user'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input.0.content.0.type",
            "input_text",
        ),
        ({"max_output_tokens": -5}, "max_output_tokens", "greater"),
        ({"n": 2}, "n", "not supported"),
    ],
)
async def test_a_refusal_names_the_field_as_it_was_sent(fields, param, words):
    answer = await App().post(RESPONSES, ASK | fields)
    assert (answer.status, answer.error["param"]) == (400, param)
    assert words in answer.error["message"]


async def test_a_replicas_refusal_names_the_item_that_a_message_came_from():
    answer = await App(raising(InvalidRequestError.of("messages.3.content", "no"))).post(
        RESPONSES, FULL
    )
    assert answer.error["message"] == "input.6.content: no"


async def test_a_full_context_has_its_code_in_the_text_of_the_sdks_exception():
    app = App(raising(InvalidRequestError("why", code="context_length_exceeded")))
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        await openai_client(app).responses.create(**ASK)


async def test_no_damaged_body_is_a_500():
    app = App()
    for body in damaged({**FULL, "tools": [*FULL["tools"], FILES]}):
        answer = await app.post(RESPONSES, body)
        assert answer.status == 200 or (answer.status == 400 and answer.error["param"]), body


async def test_a_failure_is_a_status_before_the_stream_and_two_events_within_it():
    with pytest.raises(openai.RateLimitError):
        await openai_client(App(raising(OverloadedError("full")))).responses.create(
            **ASK, stream=True
        )
    app = App(lambda request: [Chunk((Choice(0, "a"),)), GenerationError("broke")])
    *_, error, failed = await events_of(app)
    assert (error["message"], failed["response"]["error"]["message"]) == ("broke", "broke")
    with pytest.raises(openai.APIError, match="broke"):
        [event async for event in await openai_client(app).responses.create(**ASK, stream=True)]
