"""Working out a model's dialect, by having its chat template render probe turns.

Each probe has a unique word for a name, a key, a value or a thought. What surrounds that word is a
pattern, and what two calls or two arguments have in common tells a pattern's parts apart.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import astuple, replace
from itertools import product, takewhile
from typing import Any

from exserve.engine.text.history import Conventions, Turn
from exserve.engine.text.parsers import (
    ID,
    INDEX,
    KEY,
    NAME,
    TAG,
    CallSyntax,
    Dialect,
    Pairs,
    Tags,
    ToolConfig,
    atoms,
)
from exserve.engine.text.parsers.dialects import UNPAIRED_REASONING, complete
from exserve.engine.text.parsers.response_template import (
    REASONING_FIELDS,
    ResponseTemplateParser,
    reasoning_tags,
)
from exserve.engine.text.parsers.tools import ToolParser
from exserve.request.tools import read_functions

Render = Callable[..., str]
"""Takes turns, and the template's variables by name. It raises whatever the template does."""

_USER, _CONTENT, _THOUGHT = "Zuser", "Zcontent", "Zthought"
_NAMES, _KEYS, _IDS = ("zfuna", "zfunb"), ("zkeya", "zkeyb"), ("zidentitya", "zidentityb")
_STRINGS, _NUMBERS = ("Zvala", "Zvalb"), (70017, 80018)
_JSON = re.compile(rf'\{{\s*"{_KEYS[0]}"\s*:\s*"{_STRINGS[0]}"\s*\}}')
_TYPES = {"zkeya": "string", "zkeyb": "integer", "zkeyc": "array", "zkeyd": "boolean"}
_SAMPLE = {"zkeya": 'a "b" <c>', "zkeyb": 7, "zkeyc": ["d", "e"], "zkeyd": True}
_PROPERTIES = {key: {"type": kind, "description": "It."} for key, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [_KEYS[0]]}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "It.", "parameters": _PARAMETERS},
    }
    for name in _NAMES
]
_TOOL_CONFIG = ToolConfig(read_functions(_TOOLS))
THINKING_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
)
_THINK_TAG = re.compile(r"([<\[◁])/?((?:\w+:)?(?:think|thinking|thought))([>\]▷])", re.IGNORECASE)


def probe(
    render: Render, source: str, response_template: Mapping[str, Any] | None = None
) -> tuple[Dialect, Conventions]:
    """`source` is the Jinja that `render` runs."""
    prober = _Prober(render)
    reasoning = prober.find_reasoning() or _mentioned_reasoning(source)
    answer = prober.find_answer(reasoning)
    calls = prober.find_calls(reasoning, answer)
    # Where the reasoning ends with a new message's header, so may the content before a call.
    has_header = reasoning and answer.open and not TAG.fullmatch(reasoning.close)
    skipped = (reasoning.close,) if reasoning and has_header else ()
    dialect = complete(Dialect("", calls, reasoning, answer, skipped))
    if response_template:
        dialect = prober.reconcile(dialect, response_template)
    return dialect, prober.conventions


class _Prober:
    def __init__(self, render: Render) -> None:
        self._render = render
        self.conventions = Conventions()
        if self._whole([]) is None:
            self.conventions = Conventions(reads_functions=True)
            if self._whole([]) is None:
                self.conventions = Conventions()
        switch = next(filter(self._is_switch, THINKING_SWITCHES), None)
        shows_tools = _NAMES[0] in (self._whole([]) or "")
        self.conventions = replace(self.conventions, switch=switch, shows_tools=shows_tools)
        self._prompt = self._tail([]) or ""
        self._sample = ""
        """The template's own spelling of one call."""

        for is_text, id_style in product((False, True), ("any", "short", "named")):
            tried = replace(self.conventions, has_text_arguments=is_text, id_style=id_style)
            text = self._tail([_call_turn({_KEYS[0]: _STRINGS[0]})], tried) or ""
            # A template that pastes the arguments in as they are wants them as JSON text.
            if _NAMES[0] in text and _STRINGS[0] in text and f"{{'{_KEYS[0]}'" not in text:
                both = self._tail([_call_turn({}, {})], tried) or ""
                self.conventions = replace(tried, shows_calls=True, is_parallel=_NAMES[1] in both)
                break

    def find_reasoning(self) -> Tags | None:
        plain = {"role": "assistant", "content": _CONTENT}
        keys = ("reasoning_content", "reasoning", "thinking", "tool_plan", "content")
        for key, turn in product(keys, (plain, _call_turn({}))):
            tried = replace(self.conventions, reasoning_key=key)
            on = tried.thinking(True)
            text = self._tail([{**turn, "reasoning_content": _THOUGHT}], tried, **on) or ""
            before, found, after = text.partition(_THOUGHT)
            # A template that knows no such parts would show them as a list of Python's.
            if not found or before.endswith(("'", '"')):
                continue
            prompt = self._tail([], **on) or ""
            header = _common_start(before, prompt)
            opening = before[len(header) :].strip() or prompt[len(header) :].strip()
            between = re.split(f"{_CONTENT}|{_NAMES[0]}", after)[0]
            if (opening := opening or _from_last_tag(before)) and between.strip():
                self.conventions = tried
                return Tags(opening, _reasoning_end(between, _from_last_tag(prompt)))
        return None

    def find_answer(self, reasoning: Tags | None) -> Tags:
        before, found, after = self._reply({"content": _CONTENT}, reasoning).partition(_CONTENT)
        if not (found and before.strip()):
            return Tags("", "")
        close = TAG.match(after) if TAG.search(before) else None
        return Tags(before, close[0] if close else "")

    def find_calls(self, reasoning: Tags | None, answer: Tags) -> CallSyntax | None:
        if not self.conventions.shows_calls:
            return None
        ending = self._reply({"content": _CONTENT}, reasoning).partition(_CONTENT)[2]

        def written(*arguments: Mapping[str, Any]) -> str:
            text = self._reply(_call_turn(*arguments), reasoning)
            return _without_turn_end(text, ending, is_wrapped=bool(answer.close))

        try:
            syntax = self._find_syntax(written)
        except ValueError:
            return None
        self._sample = written(_SAMPLE)
        return syntax if _finds_sample(ToolParser(syntax, _TOOL_CONFIG, 0), self._sample) else None

    def reconcile(self, probed: Dialect, template: Mapping[str, Any]) -> Dialect:
        """The publisher's word stands. Where probing agrees, calls stream and have a grammar."""
        try:
            parser = ResponseTemplateParser(template, _TOOL_CONFIG, 0)
        except Exception:  # This version of transformers cannot read it.
            return probed
        fields, reasoning = template["fields"], probed.reasoning
        own = reasoning_tags(template)
        if own and not (reasoning and reasoning.close.startswith(own.close)):
            reasoning = own
        has_reasoning = reasoning or fields.keys().isdisjoint(REASONING_FIELDS)
        has_calls = "tool_calls" not in fields or (
            probed.calls and parser.feed(self._sample, True)[2]
        )
        if has_reasoning and has_calls:
            return replace(probed, reasoning=reasoning)
        return Dialect("response_template", None, reasoning, response_template=template)

    def _find_syntax(self, written: Callable[..., str]) -> CallSyntax:
        one = {_KEYS[0]: _STRINGS[0]}
        found, pairs = _JSON.search(text := written(one)), None
        if not found:
            pairs = _find_pairs(written)
            start, end = (each.replace(KEY, _KEYS[0]) for each in astuple(pairs.string))
            found = re.search(f"{re.escape(start)}.?{_STRINGS[0]}{re.escape(end) or '.'}", text)
        if not found:
            raise ValueError("one argument is not written as two are")
        body = found[0]

        if self.conventions.is_parallel:
            first, between, last = _with_slots(written(one, one).replace(body, "\0")).split("\0")
            head = _common_end(first, between)
            between = between[: len(between) - len(head)]
            close = _common_start(between, last)
        else:
            first, last = head, close = _with_slots(text.replace(body, "\0")).split("\0")
            between = close
        # White space between two patterns goes to the one that is written only between calls.
        space, head, close = head[: len(head) - len(head.lstrip())], head.lstrip(), close.rstrip()
        syntax = CallSyntax(
            (head,),
            close,
            pairs,
            Tags(first[: len(first) - len(head)], last[len(close) :].rstrip()),
            between[len(close) :] + space,
            self.conventions.is_parallel,
        )
        if not self.conventions.is_parallel:  # Its other heads may have other space before them.
            syntax = replace(syntax, heads=(syntax.section.open + head,), section=Tags("", ""))
        if NAME not in head + close or (NAME not in head and not head.lstrip("[ ").count("{")):
            raise ValueError("the name is where no parser would look for it")
        is_marked = not syntax.trigger(head) and syntax.separator.strip(" \n,;")
        return replace(syntax, opener=syntax.separator.strip()) if is_marked else syntax

    def _reply(self, turn: Turn, reasoning: Tags | None) -> str:
        """What the model would have to write for this turn, but for any empty reasoning."""
        text = self._tail([{"role": "assistant", **turn}]) or ""
        text = text[len(_common_start(text, self._prompt)) :]
        if not reasoning:  # The prompt may have had instructions before its header.
            return text.removeprefix(_from_last_tag(self._prompt))
        opening, closing = re.escape(reasoning.open), re.escape(reasoning.close)
        return re.sub(rf"\A\s*(?:{opening})?\s*{closing}\n*", "", text)

    def _is_switch(self, switch: tuple[str, Any, Any]) -> bool:
        name, on, off = switch
        texts = {self._whole([], **{name: on}), self._whole([], **{name: off})}
        return len(texts) == 2 and None not in texts

    def _tail(
        self, turns: list[Turn], conventions: Conventions | None = None, **variables: Any
    ) -> str | None:
        """What follows the user's message."""
        text = self._whole(turns, conventions, **variables)
        return text and text.rpartition(_USER)[2]

    def _whole(
        self, turns: list[Turn], conventions: Conventions | None = None, **variables: Any
    ) -> str | None:
        """A user's message, and then `turns` or else the generation prompt."""
        conventions = conventions or self.conventions
        try:
            return self._render(
                conventions.adapt([{"role": "user", "content": _USER}, *turns]),
                tools=_TOOLS,
                add_generation_prompt=not turns,
                **conventions.variables(_TOOLS) | variables,
            )
        except Exception:  # A template is a program, and can fail in any way.
            return None


def _call_turn(*arguments: Mapping[str, Any]) -> Turn:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
        for call_id, name, each in zip(_IDS, _NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _find_pairs(written: Callable[..., str]) -> Pairs:
    """Raises `ValueError` if the arguments are not written as pairs."""

    def around(values: tuple[Any, Any]) -> tuple[Tags, str]:
        text = written(dict(zip(_KEYS, values, strict=True)))
        before, between, after = re.split(f"{values[0]}|{values[1]}", text)
        lead, _, assign = before.rpartition(_KEYS[0])
        between, found, _ = between.replace(_KEYS[0], KEY).partition(_KEYS[1])
        if not (lead and found):
            raise ValueError("a value does not follow its key")
        prefix = _common_end(lead, between)
        between = between[: len(between) - len(prefix)]
        close = _common_start(between, after.replace(_KEYS[1], KEY)).rstrip()
        return Tags(prefix + KEY + assign, close), between[len(close) :]

    (string, separator), (other, _) = around(_STRINGS), around(_NUMBERS)
    if not string.close:
        raise ValueError("nothing ends a string")
    if not other.close and "a\nb" not in written({_KEYS[0]: "a\nb"}):
        string = other  # Its strings are escaped, and so are literals like the rest.
    listed = written({_KEYS[0]: [_STRINGS[0]]}).partition(_KEYS[0])[2]
    item = re.search(re.escape(string.open).replace(re.escape(KEY), r"(\w+)") + _STRINGS[0], listed)
    return Pairs(string, other, separator, item[1] if item and other.close else "")


def _with_slots(text: str) -> str:
    text = re.sub("|".join(_NAMES), NAME, text)
    for call_id in _IDS:
        text = text.replace(call_id, ID).replace(Conventions.short_id(call_id), ID)
    return re.sub(r"(?<![\w.])[012](?![\w.])", INDEX, text)


def _without_turn_end(calls: str, ending: str, *, is_wrapped: bool) -> str:
    """`ending` is what follows a reply's content. If that is wrapped, its first tag is its own."""
    start = max(calls.rfind(word) for word in (*_NAMES, *_STRINGS, *_TYPES))
    ends = TAG.findall(ending)[is_wrapped:]
    if tag := next((each for each in TAG.finditer(calls, start) if each[0] in ends), None):
        return calls[: tag.start()].rstrip()
    return calls[: len(calls) - len(_common_end(calls, ending))].rstrip()


def _reasoning_end(between: str, header: str) -> str:
    """Of the text between reasoning and answer: up to a new message's header, or its first tag."""
    if header and header in between:
        return between[: between.index(header) + len(header)].strip()
    tag = TAG.match(between.strip())
    return tag[0] if tag else between.strip().partition("\n")[0]


def _mentioned_reasoning(source: str) -> Tags | None:
    """Many templates leave past reasoning out, and only name its tags."""
    if tag := _THINK_TAG.search(source):
        return Tags(tag.expand(r"\1\2\3"), tag.expand(r"\1/\2\3"))
    return next((tags for tags in UNPAIRED_REASONING if tags.open in source), None)


def _finds_sample(parser: ToolParser, text: str) -> bool:
    _, content, calls = parser.feed(text, is_last=True)
    try:
        return not content and [json.loads(call.arguments) for call in calls] == [_SAMPLE]
    except ValueError:
        return False


def _from_last_tag(text: str) -> str:
    return text[max((tag.start() for tag in TAG.finditer(text)), default=len(text)) :].strip()


def _common_start(one: str, other: str) -> str:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(atoms(one), atoms(other), strict=False))
    return "".join(atom for atom, _ in same)


def _common_end(one: str, other: str) -> str:
    backwards = zip(reversed(atoms(one)), reversed(atoms(other)), strict=False)
    same = list(takewhile(lambda pair: pair[0] == pair[1], backwards))
    return "".join(atom for atom, _ in reversed(same))
