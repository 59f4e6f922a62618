"""Each template's own spelling of a reply is the reference for its parser and its grammar."""

import json
import random
import re
from functools import cache
from itertools import product, takewhile
from typing import get_args

import jsonschema
import pytest
from tokenizers import AddedToken

from exserve import Choice, InvalidRequestError, ModelConfig
from exserve.engine.frontend.tool_grammar import tool_grammar
from exserve.engine.text.history import to_turns
from exserve.engine.text.parsers import ToolConfig
from exserve.engine.text.parsers.dialects import DIALECTS, write_calls
from exserve.request import Request
from exserve.request.tools import read_functions
from tests.checkpoint.support import edit_json
from tests.frontend.tools.conftest import Replica
from tests.frontend.tools.formats import HI, THINKER, TOOLS, parts, tool
from tests.frontend.tools.test_enforcing import allowed, allows
from tests.frontend.tools.test_replies import history
from tests.support.models import SHARED
from tests.support.tiny import CHAT_TEMPLATE, write_tiny_model
from tests.text.folders import edit_tokenizer


def _chat(turn):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role != 'assistant' %}<|message|>{{ m.content }}{% else %}" + turn + "{% endif %}"
        "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )


def _calls(call, before="", between="", after=""):
    return _chat(
        "<|message|>{{ m.content }}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        "{{ '' if loop.first else " + repr(between) + " }}{% set f = c.function %}" + call
        + "{% endfor %}" + after + "{% endif %}"
    ).replace("assistant{% endif %}", "assistant<|message|>{% endif %}")  # fmt: skip


_EACH = "{% for k, v in f.arguments.items() %}"
_BARE = "{{ v if v is string else v | tojson }}"
INVENTED = {
    "recipients": _chat(
        "{% if m.reasoning %} to=self<|message|>{{ m.reasoning }}<|eom|><|start|>assistant"
        "{% endif %}{% for c in m.tool_calls %}{% set f = c.function %}"
        "{{ '' if loop.first else '<|eom|><|start|>assistant' }} to={{ f.name }}<|message|>"
        '<x:invoke name="{{ f.name }}">\n' + _EACH + '<x:arg name="{{ k }}">' + _BARE + "</x:arg>\n"
        "{% endfor %}</x:invoke>{% else %} to=user<|message|>{{ m.content }}{% endfor %}"
    ),
    "python": _calls(
        "{{ f.name }}(" + _EACH + "{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}"
        "{% endfor %})",
        "[",
        ", ",
        "]",
    ),
    "name-in-id": _calls("<|call_begin|>{{ c.id }}<|args|>{{ f.arguments | tojson }}<|call_end|>"),
    "name-last": _calls('<call>{"args": {{ f.arguments | tojson }}, "fn": "{{ f.name }}"}</call>'),
    "whole-call": _calls("{{ c | tojson }}", "<calls>[", ",", "]</calls>"),
    "react": _calls("Action: {{ f.name }}\nAction Input: {{ f.arguments | tojson }}", "", "\n"),
}
"""Shapes that none of the published templates has."""
PUBLISHED = {path.stem: path for path in sorted((SHARED / "chat-templates").glob("*.jinja"))}
WRITE_NO_CALL = [
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
]
NAMES = [*INVENTED, *(name for name in PUBLISHED if name not in WRITE_NO_CALL)]
ALSO_SPELT = [
    "recipients",
    "Qwen3.5-4B",
    "MiniMax-M3",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
]

MARKER = re.compile(
    r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?(?:TOOL_CALLS|ARGS|THINK)\]|</?(?:think|tool_call)>|\]<\]minimax\[>\["
)
TURN_END = re.compile(
    r"<\|(im_end|eot_id|end_of_text|END_OF_TURN_TOKEN|return)\|>|<turn\|>|\[e~\[|\n\n<sep>"
    r"|<｜end▁of▁sentence｜>|<\|START_OF_TURN_TOKEN\|><\|SYSTEM"  # noqa: RUF001
)
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any.", "maxLength": 40},
        "zip": {"type": "string", "description": "Digits.", "pattern": "^[0-9]{3}$"},
        "count": {"type": "integer", "description": "Few.", "minimum": 0, "maximum": 9},
        "is_on": {"type": "boolean", "description": "Either."},
        "rows": {
            "type": "array",
            "description": "Two.",
            "maxItems": 2,
            "items": {"$ref": "#/$defs/row"},
        },
    },
    "required": ["zip", "count"],
    "additionalProperties": False,
    "$defs": {
        "row": {
            "type": "object",
            "properties": {"id": {"enum": ["1", "b"]}, "x": {"enum": [0.5, 2]}},
            "required": ["id"],
            "additionalProperties": False,
        }
    },
}
ARGUMENTS = {
    "text": 'a "b" <c>, {d}\n  猫\\n',
    "zip": "007",
    "count": 5,
    "is_on": False,
    "rows": [{"id": "1", "x": 0.5}, {"id": "b"}],
}
FUNCTIONS = [tool("get.it", description="It.", parameters=SCHEMA), tool("get")]
STRICT = [tool("get.it", description="It.", parameters=SCHEMA, strict=True), tool("get")]
THINKING = {"reasoning_effort": "high"}


def source(name):
    if name not in INVENTED and name not in PUBLISHED:
        pytest.skip("needs the published chat templates")
    return INVENTED.get(name) or PUBLISHED[name].read_text()


@pytest.fixture(scope="module")
def replica_of(tmp_path_factory):
    """By template, and by whether the markers are special tokens or are spelt out."""

    @cache
    def folder(is_special):
        path = write_tiny_model(tmp_path_factory.mktemp("dialects"), vocab_size=2048)
        if is_special:
            found = {each for name in NAMES for each in MARKER.findall(source(name))}
            tokens = [AddedToken(each, normalized=False) for each in sorted(found)]
            edit_tokenizer(path, lambda tokenizer: tokenizer.add_special_tokens(tokens))
        return path

    return cache(lambda name, is_special=False: Replica(folder(is_special), source(name)))


def spelt(replica, content=None, calls=(), reasoning=None, **fields):
    """What the template writes for a turn, from the end of the prompt to the end of the turn."""
    calls = [
        {"id": f"id{rank}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for rank, (name, arguments) in enumerate(calls)
    ]
    turn = {
        "role": "assistant",
        "content": content,
        "tool_calls": calls,
        "reasoning_content": reasoning,
    }

    def render(*turns):
        request = Request.parse(
            {"messages": [*HI, *turns], "tools": FUNCTIONS, "add_generation_prompt": not turns}
            | fields
        )
        text = replica.tokenizer.template.render(to_turns(request.messages), request)
        return text[text.index("Hi<" if "Hi<" in text else "Hi") :]

    prompt, whole = render(), render(turn)
    common = "".join(
        a for a, _ in takewhile(lambda two: two[0] == two[1], zip(prompt, whole, strict=False))
    )
    reply = whole[len(re.sub(r"<[^<>]*$", "", common)) :].removeprefix("<|CHATBOT_TOKEN|>")
    return TURN_END.split(reply)[0].rstrip("\n")


def parsed(replica, text, **fields):
    choices = {Choice.join(replica.reply(text, step, **fields)) for step in (1, 9999)}
    (choice,) = choices
    calls = [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
    assert (choice.finish_reason == "tool_calls") == bool(calls)
    return choice.reasoning, choice.text.strip(), calls


@pytest.mark.parametrize(
    ("name", "is_special"), [*product(NAMES, [True]), *product(ALSO_SPELT, [False])]
)
def test_a_template_gets_its_own_reply_back(replica_of, name, is_special):
    replica = replica_of(name, is_special)
    dialect, conventions = replica.tokenizer.template.dialect(True)
    calls = [("get.it", ARGUMENTS), ("get", {})][: 1 + conventions.is_parallel]
    for content, each in ("It is 6.", []), (None, calls):
        text = spelt(replica, content, each, "I see.", **THINKING)
        thought = "I see." if "I see." in text else ""
        if not thought and dialect.reasoning:  # The template drops it, and may close it in history.
            tags = dialect.reasoning
            text = re.sub(rf"\A\s*({re.escape(tags.open)})?\s*{re.escape(tags.close)}", "", text)
            is_open = (
                replica.process(tools=FUNCTIONS, **THINKING).reply_format.phase.name == "THINKING"
            )
            text, thought = f"{'' if is_open else tags.open}I see.{tags.close}{text}", "I see."
        assert parsed(replica, text, tools=FUNCTIONS, **THINKING) == (thought, content or "", each)

    # A grammar has no spare line breaks or escapes, and writes lists as JSON and not as Python.
    good = text.replace(">\n\n<", ">\n<").replace("\\u732b", "猫").replace("\n<think>", "<think>")
    good = re.sub("'(id|x|1|b)'", r'"\1"', good)
    for fields in {"tools": FUNCTIONS, "tool_choice": "required"}, {"tools": STRICT}:
        assert allows(replica, good, **fields, **THINKING), good
    assert not allows(replica, good.replace("007", "07"), tools=STRICT, **THINKING)

    # What it is given back is rendered: several calls, foreign ids, a cut, and a user who cuts in.
    messages = [*history("call_first", "call_second"), *HI, *HI]
    messages[1] |= {"content": "So.", "reasoning_content": "Hm."}
    messages[1]["tool_calls"][1]["function"]["arguments"] = '{"k": "cut'
    assert replica.prompt(messages=messages, tools=TOOLS).count("Seven") == 2


@pytest.mark.parametrize("name", NAMES)
def test_whatever_a_grammar_allows_is_parsed_as_it_was_meant(replica_of, name):
    replica, rng = replica_of(name, True), random.Random(0)
    for fields in {"tools": STRICT, "tool_choice": tool("get.it")}, {"choice": ["6"]}:
        fields |= {"reasoning_effort": "none"}
        specs = replica.process(**fields).sequences[0].processors
        for _ in range(2):
            processors, ids = [spec.build(replica.tokenizer.vocabulary, ()) for spec in specs], []
            while not ids or ids[-1] != replica.eos_id:
                options = [set(allowed(each)) for each in processors if each.mask() is not None]
                ids.append(rng.choice(sorted(set.intersection(*options))))
                for each in processors:
                    each.accept(ids[-1])
            choice = Choice.join(replica.reply(ids[:-1], 9999, **fields))
            text = replica.tokenizer.decode(ids)
            assert (choice.reasoning, choice.text) == ("", "6" if "choice" in fields else ""), text
            assert len(choice.tool_calls) == ("tools" in fields), text
            for call in choice.tool_calls:
                jsonschema.validate(json.loads(call.arguments), SCHEMA)


@pytest.mark.parametrize("name", WRITE_NO_CALL)
def test_a_template_that_writes_no_call_refuses_tools(replica_of, name):
    with pytest.raises(InvalidRequestError, match="tool_dialect"):
        replica_of(name).process(tools=TOOLS)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}", ""),
        (
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
            " to=functions.get<|channel|>commentary json<|message|>{}<|call|>",
            "On it.",
        ),
    ],
)
def test_harmony_as_its_models_write_it(replica_of, text, content):
    replica = replica_of("openai-gpt-oss-120b", True)
    text = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{text}"
    assert parsed(replica, text, tools=FUNCTIONS) == ("Hm.", content, [("get", {})])


@pytest.mark.parametrize(
    ("name", "effort", "mark"),
    [
        ("Qwen-Qwen3-0.6B", "none", "</think>"),
        ("deepseek-ai-DeepSeek-V4", "medium", "｜><think>"),  # noqa: RUF001
        ("MiniMax-M3", "low", "ai\n<mm:think>"),
        ("google-gemma-4-31B-it", "minimal", "<|think|>"),
        ("openai-gpt-oss-120b", "minimal", "Reasoning: low"),
        ("openai-gpt-oss-120b", "high", "Reasoning: high"),
        ("upstage-Solar-Open-100B", "none", "<|think|><|end|>"),
    ],
)
def test_reasoning_effort_is_put_in_the_templates_terms(replica_of, name, effort, mark):
    assert mark in replica_of(name).prompt(reasoning_effort=effort)
    assert mark not in replica_of(name).prompt()


@pytest.mark.parametrize("name", DIALECTS)
def test_a_setting_names_the_dialect(tiny_folder, name):
    assert get_args(ModelConfig.model_fields["tool_dialect"].annotation) == ("auto", *DIALECTS)
    replica = Replica(tiny_folder, CHAT_TEMPLATE, tool_dialect=name)
    text = write_calls(DIALECTS[name].calls, [("add", {"k": 3})])
    prompt = replica.prompt(messages=history("a"), tools=TOOLS)
    assert text.strip() in prompt
    assert '"name": "ping"' in prompt
    assert parsed(replica, text, tools=TOOLS) == ("", "", [("add", {"k": 3})])


def test_a_template_that_only_asks_for_calls_has_the_dialect_that_it_names(tiny_folder):
    replica = Replica(tiny_folder, "{{ tools }} Use <tool_call> tags." + CHAT_TEMPLATE)
    text = '<tool_call>{"name": "ping"}</tool_call>'
    assert parsed(replica, text, tools=TOOLS) == ("", "", [("ping", {})])


def with_response_template(folder, chat_template, call_open, call_close):
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {"open": call_open, "close": call_close, "content": "json", "repeats": True},
        "content": {},
    }
    template = {"start_anchor": "assistant\n", "fields": fields}
    write_tiny_model(folder)
    (folder / "chat_template.jinja").write_text(chat_template)
    edit_json(folder / "tokenizer_config.json", response_template=template)
    return Replica(folder, None)


def test_a_response_template_stands_in_where_probing_differs(tmp_path):
    replica = with_response_template(tmp_path, THINKER, "@@", "##")
    text = '<hm>So</hm> Well.\n@@{"name": "add", "arguments": {"n": 5}}##'
    assert parsed(replica, text, tools=TOOLS) == ("So", "Well.", [("add", {"n": 5})])
    assert parts(Choice.join(replica.reply("@@{oops## ok", tools=TOOLS)))[2] == []
    with pytest.raises(InvalidRequestError, match="response_template"):
        replica.process(tools=TOOLS, tool_choice="required")


def test_a_response_template_that_agrees_leaves_calls_enforceable(tmp_path):
    replica = with_response_template(tmp_path, THINKER, "<tool_call>", "</tool_call>")
    text = '<hm>So</hm><tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    assert allows(replica, text, tools=TOOLS, tool_choice="required")
    assert parsed(replica, text, tools=TOOLS) == ("So", "", [("ping", {})])


def test_bare_values_keep_to_their_format_and_a_strict_tool_is_never_approximated(tiny_folder):
    replica = Replica(tiny_folder, CHAT_TEMPLATE, tool_dialect="glm")

    def forcing(schema, **function):
        parameters = {"properties": schema}
        return {"tools": [tool("f", parameters=parameters, **function)], "tool_choice": "required"}

    for name, good, bad in [
        ("date-time", "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        ("time", "23:59:00+01:00", "24:00:00Z"),
        ("duration", "P1DT2H", "P"),
        ("email", "a.b@c.de", "a@"),
        ("uri", "https://a.b/c?d=%20", "a b"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
    ]:
        fields = forcing({"k": {"type": "string", "format": name}}, strict=True)
        for value in good, bad:
            text = write_calls(DIALECTS["glm"].calls, [("f", {"k": value})])
            assert allows(replica, text, **fields) == (value is good), value

    # A keyword that can be rewritten is enforced after all.
    fields = forcing({"k": {"type": "string", "not": {"const": "a"}}}, strict=True)
    for value in "a", "b":
        text = write_calls(DIALECTS["glm"].calls, [("f", {"k": value})])
        assert allows(replica, text, **fields) == (value == "b")
    odd = {"k": {"type": "string", "allOf": [{"pattern": "a"}, {"pattern": "b"}]}}
    assert replica.process(**forcing(odd)).sequences[0].processors
    with pytest.raises(InvalidRequestError, match=r"in 'f': .* cannot be enforced"):
        replica.process(**forcing(odd, strict=True))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d+\$", "5$ each", "5"),
        (r"\$", "a$b", "ab"),
        (r"^a\\$", "a\\", "a\\b"),
        ("[^$]b", "aabb", "$b"),
        ("(^a$)|(^b$)", "b", "abc"),
        ("a$|b", "a", "ac"),
        ("^$", "", "a"),
    ],
)
def test_a_bare_value_keeps_to_the_anchors_of_its_pattern(tiny_folder, pattern, good, bad):
    replica = Replica(tiny_folder, CHAT_TEMPLATE, tool_dialect="glm")
    parameters = {"properties": {"k": {"type": "string", "pattern": pattern}}}
    fields = {"tools": [tool("f", parameters=parameters, strict=True)], "tool_choice": "required"}
    for value in good, bad:
        text = write_calls(DIALECTS["glm"].calls, [("f", {"k": value})])
        assert allows(replica, text, **fields) == (value is good), value


def test_a_grammar_that_would_repeat_a_schema_without_end_is_refused():
    properties = {f"k{n}": {"type": "array", "items": {"$ref": "#"}} for n in range(2000)}
    tools = ToolConfig(read_functions([tool("f", parameters={"properties": properties})]))
    with pytest.raises(InvalidRequestError, match="too large"):
        tool_grammar(DIALECTS["glm"], tools, {}, (), is_forced=True)
