"""A chat as the text that the model was trained on. transformers renders it, in Jinja's sandbox."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from exserve.engine.text.history import Conventions, Turn, describe_tools, repairs, spell_calls
from exserve.engine.text.parsers import Dialect
from exserve.engine.text.parsers.dialects import find_mentioned, with_calls_of
from exserve.engine.text.parsers.probing import probe
from exserve.engine.text.template_files import read_template
from exserve.errors import InvalidRequestError
from exserve.request import Prompt, Request

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""The usual level, for a template that does not name the one that was asked for."""
_APPEND = re.compile(r"set _ = (\w+\.\w+)\.append\((\w+)\)")
_POP = re.compile(r"set (\w+) = (\w+\.\w+)\.pop\(0\)")

_Edit = Callable[[list[Turn]], list[Turn]]


class ChatTemplate:
    """The model's own template, or else `override`: Jinja text, or the path of a file of it."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        override: str | None,
        tool_dialect: str = "auto",
    ) -> None:
        self._tokenizer = tokenizer
        self._tool_dialect = tool_dialect
        found = tokenizer.chat_template if override is None else read_template(override)
        named = found if isinstance(found, dict) else {"default": found or ""}
        self._sources = {name: _without_mutation(source) for name, source in named.items()}
        # It describes what the model writes under its own template.
        self._response_template = None if override else tokenizer.response_template
        self._probed: dict[str, tuple[Dialect, Conventions]] = {}
        self._wants_parts = {each: self._drops_text(each) for each in self._sources.values()}
        self._reserved_names = {
            *inspect.signature(type(tokenizer).apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            "conversations",
            "messages",
        }

    @property
    def exists(self) -> bool:
        return any(self._sources.values())

    def source(self, has_tools: bool) -> str:
        """Some models keep another template for chats with tools."""
        return (has_tools and self._sources.get("tool_use")) or self._sources.get("default", "")

    def dialect(self, has_tools: bool) -> tuple[Dialect, Conventions]:
        """The template is probed on first use. Threads that race only repeat the work."""
        if (source := self.source(has_tools)) not in self._probed:
            dialect, conventions = probe(
                partial(self._apply, source), source, self._response_template
            )
            name: str | None = self._tool_dialect
            if name == "auto":
                is_untold = conventions.shows_tools and "tool_calls" not in source
                tokens = self._tokenizer.get_added_vocab()
                name = find_mentioned(source, tokens) if is_untold and not dialect.name else None
            self._probed[source] = with_calls_of(name, dialect) if name else dialect, conventions
        return self._probed[source]

    def render(self, turns: list[Turn], prompt: Prompt, finish: _Edit = list) -> str:
        """`turns` are the prompt's messages, which the caller has had a chance to edit.

        Their content is text until `finish`, the last edit before the template.
        """
        if not self.exists:
            raise InvalidRequestError.of(
                "messages",
                "this model has no chat template; send a raw prompt instead, or serve it with "
                "the chat_template setting (Jinja text, or the path of a file)",
            )
        if reserved := self._reserved_names.intersection(prompt.chat_template_kwargs):
            raise InvalidRequestError.of(
                "chat_template_kwargs", f"the server sets {min(reserved)}; leave it out"
            )
        text = self._render(turns, prompt, finish)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(
                "tools, tool_calls or chat_template_kwargs hold half of a surrogate pair; "
                "send valid Unicode"
            ) from None
        return text

    def _render(self, turns: list[Turn], prompt: Prompt, finish: _Edit) -> str:
        tools = offered_tools(prompt)
        source, (dialect, conventions) = self.source(bool(tools)), self.dialect(bool(tools))
        if tools and (dialect.calls or dialect.response_template) and not conventions.shows_tools:
            turns = describe_tools(turns, tools, dialect.calls)
        if dialect.calls and not conventions.shows_calls:
            turns = spell_calls(turns, dialect.calls)
        apply = partial(
            self._apply,
            source,
            add_generation_prompt=prompt.add_generation_prompt
            and not prompt.continue_final_message,
            continue_final_message=prompt.continue_final_message,
            **conventions.variables(tools)
            | _effort(prompt.reasoning_effort, conventions, source)
            | prompt.chat_template_kwargs,
        )
        try:
            return apply(finish(conventions.adapt(turns)), tools=tools)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).partition("Final message to continue")[0]
        for plainer_turns, plainer_tools in repairs(turns, tools):
            with suppress(Exception):
                return apply(finish(conventions.adapt(plainer_turns)), tools=plainer_tools)
        raise InvalidRequestError.of(
            "messages", f"the chat template cannot render this chat: {reason}"
        )

    def _drops_text(self, source: str) -> bool:
        """Some vision models' templates read only lists of parts, and make nothing of a string."""

        def shows(content: object) -> bool:
            with suppress(Exception):
                return "Aa" in self._apply_as_is(source, [{"role": "user", "content": content}])
            return False

        return "image" in source and not shows("Aa") and shows([{"type": "text", "text": "Aa"}])

    def _apply(self, source: str, turns: list[Turn], /, **arguments: Any) -> str:
        if self._wants_parts.get(source):
            turns = [
                turn | {"content": [{"type": "text", "text": turn["content"]}]}
                if isinstance(turn.get("content"), str)
                else turn
                for turn in turns
            ]
        return self._apply_as_is(source, turns, **arguments)

    def _apply_as_is(self, source: str, turns: list[Turn], /, **arguments: Any) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                turns, chat_template=source, tokenize=False, **arguments
            )
        )


def offered_tools(prompt: Prompt) -> list[dict[str, Any]] | None:
    """The tools that the model is told of. Told of one, it might call it, allowed or not."""
    is_forbidden = isinstance(prompt, Request) and prompt.tool_choice == "none"
    return None if is_forbidden else prompt.tools or None


def _effort(effort: str | None, conventions: Conventions, source: str) -> dict[str, Any]:
    """`reasoning_effort` in a template's own terms: its switch, and a level that it knows."""
    if effort is None:
        return {}
    is_named = re.search(f"[\"']{effort}[\"']", source)
    level = effort if is_named else _NEAREST_EFFORTS.get(effort, effort)
    return {**conventions.thinking(effort != "none"), "reasoning_effort": level}


def _without_mutation(source: str) -> str:
    """Templates written for llama.cpp may keep a queue in a list, which the sandbox forbids."""
    source = _APPEND.sub(r"set \1 = \1 + [\2]", source)
    return _POP.sub(r"set \1 = \2[0] %}{% set \2 = \2[1:]", source)
