import asyncio
import json

import pytest

from exserve.deployments.ingress.api import conversation
from exserve.errors import InvalidRequestError, OverloadedError, UnavailableError
from exserve.outputs import Choice, Chunk, Logprob, ToolCall
from exserve.request import content
from tests.ingress.harness import END, HANG, App, two_words
from tests.ingress.sockets import session

pytestmark = pytest.mark.anyio

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = "chat/0 end"
CANCEL = {"type": "cancel"}


def chat(text, **fields):
    return {"type": "chat", "messages": [{"role": "user", "content": text}], **fields}


def last_seen(app):
    return [message.content for message in app.model.requests[-1].messages]


def on(text, steps):
    """A script that answers `text` with `steps`, and anything else as usual."""
    return lambda request: steps if request.messages[-1].content == text else two_words(request)


async def test_each_turn_is_a_chat_request_with_the_history():
    app = App()
    async with session(app) as socket:
        ok = await socket.ask({"type": "configure", "messages": [SYSTEM], "id": "a"})
        assert ok == {"type": "ok", "num_messages": 1, "id": "a"}
        done = await socket.ask(chat("one", id="b"))
        assert socket.deltas == [
            {"type": "delta", "content": text, "id": "b"} for text in ("chat/0", " end")
        ]
        assert done["message"] == {"role": "assistant", "content": ANSWER}
        assert (done["id"], done["finish_reason"], done["num_messages"]) == ("b", "stop", 3)
        assert (done["usage"]["total_tokens"], done["timings"]["queue_s"]) == (7, 0.25)
        await socket.ask(chat("two"))
    assert last_seen(app) == ["Be brief.", "one", ANSWER, "two"]
    assert app.model.requests[-1].truncation == "auto"


async def test_configured_fields_last_and_a_chats_own_do_not():
    app = App(names=["one", "two"])
    async with session(app) as socket:
        await socket.ask({"type": "configure", "temperature": 0.5, "max_tokens": 9})
        assert (await socket.ask(chat("a")))["error"]["param"] == "model"
        await socket.ask({"type": "configure", "model": "two"})
        await socket.ask(chat("a", temperature=0, truncation="disabled"))
        await socket.ask(chat("b"))
        await socket.ask({"type": "configure", "temperature": None})
        await socket.ask(chat("c"))
    assert [(r.temperature, r.max_tokens, r.truncation) for r in app.model.requests] == [
        (0, 9, "disabled"),
        (0.5, 9, "auto"),
        (1, 9, "auto"),
    ]


async def test_configure_replaces_the_history_and_append_adds_to_it():
    app = App()
    async with session(app) as socket:
        await socket.ask(chat("forgotten"))
        await socket.ask({"type": "configure", "messages": [SYSTEM]})
        await socket.ask(json.dumps(chat("é😀", type="append"), ensure_ascii=False).encode())
        await socket.ask({"type": "chat"})
    assert last_seen(app) == ["Be brief.", "é😀"]


async def test_logprobs_come_with_their_delta():
    choice = Choice(0, "a", (1,), (Logprob(1, "a", b"a", -0.5),), "length")
    async with session(App(lambda request: [Chunk((choice,), **END)])) as socket:
        assert (await socket.ask(chat("x", logprobs=True)))["finish_reason"] == "length"
        assert socket.deltas[0]["logprobs"]["content"][0]["logprob"] == -0.5


async def test_dropped_messages_leave_the_history_and_are_reported():
    first = Chunk((Choice(0, "a"),), dropped_messages=(1, 2))
    app = App(on("two", [first, Chunk((Choice(0, "b", finish_reason="stop"),), **END)]))
    async with session(app) as socket:
        await socket.ask({"type": "configure", "messages": [SYSTEM]})
        assert (await socket.ask(chat("one")))["dropped_messages"] == []
        assert (await socket.ask(chat("two")))["dropped_messages"] == [1, 2]
        await socket.ask(chat("three"))
    assert last_seen(app) == ["Be brief.", "two", "ab", "three"]


async def test_calls_and_reasoning_stay_in_the_history_unless_a_call_is_cut_short():
    pieces = [
        Choice(0, reasoning="Hm.", tool_calls=(ToolCall(0, "a1", "add", '{"x":'),)),
        Choice(0, tool_calls=(ToolCall(0, arguments="1}"), ToolCall(1, "b2", "add", '{"x"'))),
    ]
    end = Chunk((Choice(0, finish_reason="length"),), **END)
    app = App(on("Add.", [*(Chunk((piece,)) for piece in pieces), end]))
    tools = [{"type": "function", "function": {"name": "add"}}]
    result = {"role": "tool", "tool_call_id": "a1", "content": "2"}
    async with session(app) as socket:
        await socket.ask({"type": "configure", "tools": tools})
        done = await socket.ask(chat("Add."))
        assert socket.deltas[0] == {"type": "delta", "reasoning_content": "Hm."}
        assert [delta["tool_calls"][0]["index"] for delta in socket.deltas[1:]] == [0, 0, 1]
        await socket.ask({"type": "chat", "messages": [result]})
    call = {"id": "a1", "type": "function", "function": {"name": "add", "arguments": '{"x":1}'}}
    _, assistant, tool = app.model.requests[-1].messages
    assert done["message"]["tool_calls"] == assistant.tool_calls == [call]
    assert (assistant.reasoning_content, tool.tool_call_id) == ("Hm.", "a1")


async def test_a_cancelled_reply_makes_no_calls():
    choice = Choice(0, "Let me see.", tool_calls=(ToolCall(0, "a1", "add", "{}"),))
    async with session(App(lambda request: [Chunk((choice,)), HANG])) as socket:
        socket.send(chat("Add."))
        await socket.event()
        done = await socket.ask(CANCEL)
    assert done["message"] == {"role": "assistant", "content": "Let me see."}


async def test_a_cancel_keeps_what_was_sent_and_other_frames_mid_reply_are_refused():
    app = App(on("long", [Chunk((Choice(0, "Once"),)), HANG]))
    async with session(app) as socket:
        socket.send(chat("long", id="first"))
        assert (await socket.event())["content"] == "Once"
        for kind in ("chat", "append", "configure"):
            error = await socket.ask(chat("early", type=kind, id="second"))
            assert (error["id"], error["error"]["code"]) == ("second", "session_busy")
        assert (await socket.ask("{"))["status"] == 400
        assert not app.model.streams[0].is_closed

        socket.send(CANCEL)
        done = await socket.ask(chat("next"))  # Without waiting for the cancel's answer.
        assert (done["id"], done["finish_reason"], done["usage"]) == ("first", "cancelled", None)
        assert app.model.streams[0].is_closed
        assert (await socket.ask(CANCEL))["type"] == "done"
    assert last_seen(app) == ["long", "Once", "next"]


async def test_a_cancel_at_any_moment_gives_one_done_that_agrees_with_the_history():
    seen = set()
    for num_steps in range(12):
        app = App()
        async with session(app) as socket:
            socket.send(chat("one"))
            for _ in range(num_steps):
                await asyncio.sleep(0)
            done = await socket.ask(CANCEL)
            text = "".join(delta["content"] for delta in socket.deltas)
            assert done["message"] == ({"role": "assistant", "content": text} if text else None)
            assert (await socket.ask(chat("two", id="next")))["id"] == "next"
        assert last_seen(app) == (["one", text, "two"] if text else ["two"])
        assert all(stream.is_closed for stream in app.model.streams)
        seen.add(text)
    assert seen == {"", "chat/0", ANSWER}


@pytest.mark.parametrize("by_serve", [False, True])
async def test_a_socket_that_ends_at_any_moment_leaves_no_stream_and_no_task(by_serve):
    tasks_before = asyncio.all_tasks()
    for num_steps in range(8):
        app = App(lambda request: [Chunk((Choice(0, "a"),)), HANG])
        async with session(app) as socket:
            socket.send(chat("one"))
            for _ in range(num_steps):
                await asyncio.sleep(0)
            if by_serve:
                socket.task.cancel()
                socket.task = asyncio.create_task(asyncio.wait([socket.task]))
        assert all(stream.is_closed for stream in app.model.streams)
    assert app.model.streams
    assert asyncio.all_tasks() == tasks_before


@pytest.mark.parametrize("is_mid_reply", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (InvalidRequestError("why"), 400),
        (OverloadedError("why"), 429),
        (UnavailableError("why"), 503),
        (KeyError("secret"), 500),
    ],
)
async def test_a_failed_turn_leaves_the_history_as_it_was(error, status, is_mid_reply):
    def fail(request):
        if is_mid_reply:
            return [Chunk((Choice(0, "a"),), dropped_messages=(0, 1)), error]
        raise error

    app = App()
    async with session(app) as socket:
        await socket.ask(chat("one"))
        app.model.script = fail
        event = await socket.ask(chat("two"))
        assert (event["type"], event["status"]) == ("error", status)
        assert "secret" not in event["error"]["message"]
        app.model.script = two_words
        await socket.ask(chat("three"))
    assert last_seen(app) == ["one", ANSWER, "three"]


@pytest.mark.parametrize(
    ("frame", "status", "param"),
    [
        ("", 400, None),
        ("[]", 400, None),
        (b"\xff{", 400, None),
        ('{"type": "chat", "temperature": NaN}', 400, None),
        (chat("\ud800"), 400, None),
        ({}, 400, "type"),
        ({"type": "talk"}, 400, "type"),
        ({"type": "chat", "id": 1}, 400, "id"),
        ({"type": "chat", "messages": "Hi"}, 400, "messages"),
        ({"type": "append", "messages": [{"role": "king"}]}, 400, "messages.2.role"),
        ({"type": "append", "temperature": 0}, 400, "type"),
        ({"type": "configure", "messages": [], "top_p": 2}, 400, "top_p"),
        ({"type": "configure", "messages": [], "model": "absent"}, 404, "model"),
        (chat("a", n=2), 400, "n"),
        (chat("a", stream=False), 400, "stream"),
        (chat("a", best_of=2), 400, "best_of"),
        (chat("a", max_completion_tokens=-2), 400, "max_completion_tokens"),
        (chat("a", metadata=json.loads("[" * 70 + "]" * 70)), 400, "metadata"),
        (chat("a" * 1000), 413, None),
    ],
)
async def test_a_bad_frame_gets_an_error_and_changes_nothing(frame, status, param):
    app = App(max_body_bytes=1000)
    async with session(app) as socket:
        await socket.ask(chat("one"))
        event = await socket.ask(frame)
        assert (event["type"], event["status"], event["error"]["param"]) == ("error", status, param)
        await socket.ask(chat("two"))
    assert last_seen(app) == ["one", ANSWER, "two"]


async def test_the_history_may_outgrow_a_frame_but_not_its_own_limit():
    app = App(max_body_bytes=100_000, max_session_bytes=250_000)
    text = "a" * 90_000
    async with session(app) as socket:
        await socket.ask(chat(text, type="append"))
        assert (await socket.ask(chat(text)))["num_messages"] == 3
        for frame in [chat(text), chat(text, type="append"), {"type": "configure", "user": text}]:
            assert (await socket.ask(frame))["error"]["code"] == "session_too_large"
        assert (await socket.ask(chat("short")))["num_messages"] == 5


async def test_the_history_is_held_to_a_bodys_number_of_values():
    async with session(App(max_json_values=100)) as socket:
        frame = {"type": "append", "messages": [SYSTEM] * 20}
        assert (await socket.ask(frame))["type"] == "ok"
        assert "100 JSON values" in (await socket.ask(frame))["error"]["message"]


async def test_an_append_reads_only_its_own_messages(monkeypatch):
    async with session(app := App()) as socket:
        await socket.ask({"type": "configure", "messages": [SYSTEM] * 50})
        read = []
        monkeypatch.setattr(content, "encodable", lambda text: read.append(text) or text)
        await socket.ask(chat("one", type="append"))
        await socket.ask(chat("two"))
    assert read == ["one", "two", ANSWER]
    assert last_seen(app) == ["Be brief."] * 50 + ["one", "two"]


async def test_dropped_messages_make_room_in_the_session():
    end = Chunk((Choice(0, "b", finish_reason="stop"),), dropped_messages=(0,), **END)
    async with session(App(lambda request: [end], max_session_bytes=25_000)) as socket:
        await socket.ask(chat("a" * 20_000, type="append"))
        await socket.ask(chat("short"))
        assert (await socket.ask(chat("a" * 20_000, type="append")))["num_messages"] == 3


async def test_turns_that_no_context_could_hold_are_not_sent(monkeypatch):
    monkeypatch.setattr(conversation, "MAX_TURN_CHARACTERS", 30)
    end = Chunk((Choice(0, "b", finish_reason="stop"),), dropped_messages=(1,), **END)
    app = App(on("last", [end]))
    async with session(app) as socket:
        await socket.ask({"type": "configure", "messages": [SYSTEM]})
        for letter in "wxyz":
            await socket.ask(chat(letter * 8, type="append"))
        refusal = await socket.ask(chat("last", truncation="disabled"))
        assert (refusal["error"]["code"], app.model.requests) == ("context_length_exceeded", [])
        done = await socket.ask(chat("last"))
    assert last_seen(app) == ["Be brief.", "y" * 8, "z" * 8, "last"]
    assert (done["dropped_messages"], done["num_messages"]) == ([1, 2, 3], 4)


async def test_plain_http_is_told_to_upgrade():
    answer = await App().get("/v1/session")
    assert (answer.status, answer.headers["upgrade"]) == (426, "websocket")
