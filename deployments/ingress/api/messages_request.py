"""The body of Anthropic's /v1/messages, read into a `Request`."""

import json
from base64 import b64decode, b64encode
from typing import Annotated, Any, Literal

from pydantic import Field

from exserve.deployments.ingress.api.common import (
    ApiRequest,
    NeutralValues,
    ResponseOptions,
    errors_with_aliases,
    resolve_aliases,
    select_fields,
    take,
)
from exserve.deployments.ingress.api.translation import (
    EXTRA_FIELDS,
    NO_PLACE_IN_REPLY,
    History,
    Item,
    Part,
    Parts,
    Text,
    image_part,
    read_each,
    read_typed,
)
from exserve.deployments.ingress.body import Json
from exserve.errors import InvalidRequestError
from exserve.request import Request
from exserve.request.tools import Function
from exserve.validation import AnyCase, Many, WholeNumber

_SIGNATURE_PREFIX = "exserve:"
_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code's first system block. It changes with each request, and would defeat the cache."""


class Image(Item):
    source: Json


class Base64Source(Item):
    media_type: str
    data: str


class UrlSource(Item):
    url: str


class Document(Item):
    source: Json
    title: str = ""
    context: str = ""


class TextSource(Item):
    text: str = Field(alias="data")


class ContentSource(Item):
    content: Parts


class SearchResult(Item):
    title: str = ""
    source: str = ""
    content: Many[Text]


class ToolReference(Item):
    """Every tool is in the prompt from the start, so its name is enough."""

    text: str = Field(alias="tool_name")


class Thinking(Item):
    thinking: str = ""
    signature: str = ""


class ToolUse(Item):
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class ToolResult(Item):
    tool_use_id: str
    content: Parts = Field(default_factory=list)
    is_error: bool = False


Kinds = dict[str, type[Item]]

_TEXT: Kinds = {"text": Text}
_MEDIA: Kinds = {**_TEXT, "image": Image}
_CONTENT: Kinds = {**_MEDIA, "document": Document, "search_result": SearchResult}
_RESULT: Kinds = {**_CONTENT, "tool_reference": ToolReference}
_BY_ROLE: dict[str, Kinds] = {
    "system": _TEXT,
    "user": {**_CONTENT, "tool_result": ToolResult},
    "assistant": {**_TEXT, "thinking": Thinking, "redacted_thinking": Item, "tool_use": ToolUse},
}
_IMAGE_SOURCES: Kinds = {"base64": Base64Source, "url": UrlSource}
_DOCUMENT_SOURCES: Kinds = {"text": TextSource, "content": ContentSource}


class InputMessage(Item):
    role: AnyCase[Literal["user", "assistant", "system"]]
    content: Parts


class ClientTool(Function):
    parameters: Json = Field(alias="input_schema")


class ToolChoice(Item):
    type: AnyCase[Literal["auto", "any", "tool", "none"]]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Item):
    type: AnyCase[Literal["enabled", "disabled", "adaptive", "between_tools"]]
    budget_tokens: WholeNumber | None = None
    display: str = "summarized"


class OutputFormat(Item):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")


class OutputConfig(Item):
    effort: AnyCase[str] | None = None
    format: OutputFormat | None = None


class ContextEdit(Item):
    type: str


class ContextManagement(Item):
    edits: Many[ContextEdit] = Field(default_factory=list)


class MessagesFields(Item):
    """The fields whose form in this API differs from `Request`'s."""

    messages: Annotated[Many[InputMessage], Field(min_length=1)]
    """A last message from the assistant is continued."""
    system: Parts = Field(default_factory=list)
    tools: Many[Json] = Field(default_factory=list)
    """Each with a `name` and an `input_schema`."""
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    """Left out, the model reasons if its chat template does by default."""
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""
    context_management: ContextManagement = ContextManagement()
    """Only edits that clear thinking are accepted, and the chat template decides what is kept."""


ALIASES = {"stop_sequences": "stop"}
HONOURED = EXTRA_FIELDS | {*MessagesFields.model_fields, *ALIASES}
REFUSED: NeutralValues = {
    **NO_PLACE_IN_REPLY,
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "prompt": (),
    "thread": (),
}


def parse_messages(body: Json) -> ApiRequest:
    fields = select_fields(body, HONOURED, REFUSED)
    options, own = take(ResponseOptions, fields), take(MessagesFields, fields)
    for index, edit in enumerate(own.context_management.edits):
        if not edit.type.startswith("clear_thinking"):
            raise InvalidRequestError.of(
                f"context_management.edits.{index}", "is not supported here; leave it out"
            )
    history = _read_history(own)
    aliases = history.aliases() | resolve_aliases(fields, ALIASES)

    if (last := history.turns[-1]).role == "assistant" and not last.tool_calls:
        if any(last.parts):
            fields.setdefault("continue_final_message", True)
        else:
            history.turns.pop()
    fields["messages"] = history.messages()
    fields |= _tool_fields(own)
    for name, alias, value in _settings(own):
        if value is not None:
            fields[name], aliases[name] = value, alias
    if own.thinking and own.thinking.display == "omitted":
        options = options.model_copy(update={"include_reasoning": False})
    with errors_with_aliases(aliases):
        return ApiRequest(options, (Request.parse(fields),), aliases)


def sign(hidden_thinking: str) -> str:
    """A thinking block's signature. It proves nothing, but carries back what was not shown."""
    return _SIGNATURE_PREFIX + b64encode(hidden_thinking.encode()).decode()


def _thinking_text(block: Thinking, path: str) -> str:
    if block.thinking or not block.signature.startswith(_SIGNATURE_PREFIX):
        return block.thinking
    try:
        return b64decode(block.signature.removeprefix(_SIGNATURE_PREFIX)).decode()
    except ValueError:
        raise InvalidRequestError.of(f"{path}.signature", "send it back unchanged") from None


def _read_history(own: MessagesFields) -> History:
    history = History()
    system = _read_content(_TEXT, own.system, "system")
    if system := [text for text in system if text and not str(text).startswith(_BILLING_HEADER)]:
        history.add("system", "system", system)
    for index, message in enumerate(own.messages):
        path = f"messages.{index}"
        parts: list[Part] = []
        num_turns = len(history.turns)
        for place, block in read_each(_BY_ROLE[message.role], message.content, f"{path}.content"):
            match block:
                case Thinking():
                    history.assistant(path).reasoning.append(_thinking_text(block, place))
                case ToolUse():
                    arguments = json.dumps(block.input, ensure_ascii=False)
                    history.assistant(path).add_call(block.id, block.name, arguments)
                case ToolResult():
                    result = _read_content(_RESULT, block.content, f"{place}.content")
                    # Chat templates have no place for the flag but the text.
                    result = ["Error:", *result] if block.is_error else result
                    history.add("tool", place, result, block.tool_use_id)
                case _:
                    parts += _as_parts(block, place)
        if message.role == "assistant":
            history.assistant(path).parts += parts
        elif parts or len(history.turns) == num_turns:
            history.add(message.role, path, parts)
    return history


def _read_content(kinds: Kinds, content: list[Any], path: str) -> list[Part]:
    blocks = read_each(kinds, content, path)
    return [part for place, block in blocks for part in _as_parts(block, place)]


def _as_parts(block: Item, path: str) -> list[Part]:
    match block:
        case Text() | TextSource() | ToolReference():
            return [block.text]
        case Image():
            return _as_parts(read_typed(_IMAGE_SOURCES, block.source, f"{path}.source"), path)
        case Base64Source():
            return [image_part(f"data:{block.media_type};base64,{block.data}")]
        case UrlSource():
            return [image_part(block.url)]
        case Document():
            source = read_typed(_DOCUMENT_SOURCES, block.source, f"{path}.source")
            return [*filter(None, (block.title, block.context)), *_as_parts(source, path)]
        case ContentSource():
            return _read_content(_MEDIA, block.content, f"{path}.source.content")
        case SearchResult():
            return [*filter(None, (block.title, block.source)), *(b.text for b in block.content)]
    return []  # Redacted thinking, which only Anthropic can read.


def _tool_fields(own: MessagesFields) -> Json:
    fields: Json = {"tools": []} if "tools" in own.model_fields_set else {}
    for index, value in enumerate(own.tools):
        tool = read_typed({"custom": ClientTool}, value, f"tools.{index}", "custom")
        offered = {"type": "function", "function": tool.model_dump(exclude_unset=True)}
        fields["tools"].append(offered)
    if choice := own.tool_choice:
        if choice.type == "tool" and not choice.name:
            raise InvalidRequestError.of("tool_choice.name", "is required")
        named = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
        if choice.disable_parallel_tool_use:
            fields["parallel_tool_calls"] = False
    return fields


def _settings(own: MessagesFields) -> list[tuple[str, str, Any]]:
    """Fields of `Request`, each with the path that it comes from and its value, if it has one."""
    thinking, effort = own.thinking, own.output_config.effort
    output = own.output_config.format or own.output_format
    response_format = output and {"type": "json_schema", "json_schema": {"schema": output.schema_}}
    if thinking:
        effort = "none" if thinking.type == "disabled" else effort or "medium"
    return [
        ("reasoning_effort", "output_config.effort", effort),
        ("thinking_token_budget", "thinking.budget_tokens", thinking and thinking.budget_tokens),
        ("response_format", "output_config.format", response_format),
    ]
