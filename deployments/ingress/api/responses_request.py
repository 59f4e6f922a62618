"""The body of /v1/responses, read into a `Request`. Nothing is stored between requests."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from exserve.deployments.ingress.api.common import (
    ApiRequest,
    NeutralValues,
    ResponseOptions,
    errors_with_aliases,
    resolve_aliases,
    select_fields,
    take,
)
from exserve.deployments.ingress.api.custom_tools import InputGrammar, offer_as_function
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
from exserve.request.tools import Function, ToolName
from exserve.validation import AnyCase, Many, WholeNumber, lowered

MAX_LOGPROBS = 2**16
"""A stream repeats them all in its last events, so the ingress has to keep them."""

_STATELESS = "this server stores no responses; send the whole history as input, with store: false"


class Refusal(Item):
    text: str = Field(alias="refusal")


class InputImage(Item):
    image_url: str
    detail: str = "auto"


class MessageItem(Item):
    role: AnyCase[Literal["system", "developer", "user", "assistant"]]
    content: Parts = Field(default_factory=list)


class ReasoningItem(Item):
    content: Many[Text] = Field(default_factory=list)
    summary: Many[Text] = Field(default_factory=list)


class _Call(Item):
    call_id: str
    name: str
    namespace: str = ""


class FunctionCall(_Call):
    arguments: str


class CustomToolCall(_Call):
    input: str


class CallOutput(Item):
    call_id: str
    output: Parts


_PARTS: dict[str, type[Item]] = {
    "input_text": Text,
    "output_text": Text,
    "text": Text,
    "refusal": Refusal,
    "input_image": InputImage,
}
_ITEMS: dict[str, type[Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomToolCall,
    "custom_tool_call_output": CallOutput,
}


class FunctionTool(Function, Item):
    pass


class TextInput(Item):
    pass


class GrammarInput(InputGrammar, Item):
    pass


class FreeformTool(Item):
    name: ToolName
    description: str = ""
    format: dict[str, Any] = Field(default_factory=dict)


class Namespace(Item):
    name: ToolName
    tools: list[Any]


class NamedChoice(Item):
    name: str
    namespace: str = ""


class AllowedChoice(Item):
    mode: AnyCase[Literal["auto", "required"]] = "auto"
    tools: Many[NamedChoice]


_TOOLS: dict[str, type[Item]] = {"function": FunctionTool, "custom": FreeformTool}
_TOP_LEVEL_TOOLS: dict[str, type[Item]] = {**_TOOLS, "namespace": Namespace}
_INPUT_FORMATS: dict[str, type[Item]] = {"text": TextInput, "grammar": GrammarInput}
_CHOICES: dict[str, type[Item]] = {
    "function": NamedChoice,
    "custom": NamedChoice,
    "allowed_tools": AllowedChoice,
}


class TextFormat(Item):
    type: AnyCase[Literal["text", "json_object", "json_schema"]] = "text"
    name: str = ""
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    description: str | None = None
    strict: bool | None = None


class TextConfig(Item):
    format: TextFormat = TextFormat()


class ReasoningConfig(Item):
    effort: AnyCase[str] | None = None


def _text_as_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesFields(Item):
    """The fields whose form in this API differs from `Request`'s."""

    input: Annotated[
        list[Any], BeforeValidator(_text_as_message, json_schema_input_type=str | list[Json])
    ]
    """A user's text, or messages, reasoning, calls and their outputs."""
    instructions: str | None = None
    """A system message, which goes first."""
    tools: Many[Json] = Field(default_factory=list)
    """Of the types `function`, `custom` and `namespace`."""
    tool_choice: Annotated[Any, BeforeValidator(lowered, json_schema_input_type=str | Json)] = (
        "auto"
    )
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Many[str] = Field(default_factory=list)
    """Only `message.output_text.logprobs` adds anything."""
    top_logprobs: WholeNumber = 0
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Repeated in the reply."""


ALIASES = {"max_output_tokens": "max_tokens"}
HONOURED = EXTRA_FIELDS | {*ResponsesFields.model_fields, *ALIASES}
REFUSED: NeutralValues = {
    **NO_PLACE_IN_REPLY,
    "previous_response_id": ("",),
    "conversation": (),
    "background": (False,),
    "context_management": ([],),
    "messages": (),
    "moderation": (),
    "prompt": (),
}


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest(ApiRequest):
    echoed: Json
    """The settings that a response repeats."""
    namespaced: Mapping[str, Json]
    """By the name that the model sees, the `name` and `namespace` of a tool that has one."""


def parse_responses(body: Json) -> ResponsesRequest:
    for name in "previous_response_id", "conversation":
        if body.get(name):
            raise InvalidRequestError.of(name, _STATELESS, "unsupported_parameter")
    if body.get("input") is None:
        raise InvalidRequestError.of("input", "is required; messages go to /v1/chat/completions")
    fields = select_fields(body, HONOURED, REFUSED)
    options, own = take(ResponseOptions, fields), take(ResponsesFields, fields)
    history, tools = _read_input(own), _Tools(own.tools)
    aliases = {"messages": "input", **history.aliases(), **tools.aliases}
    aliases |= resolve_aliases(fields, ALIASES)

    fields["messages"] = history.messages()
    if "tools" in own.model_fields_set:
        fields["tools"] = tools.offered
    if "tool_choice" in own.model_fields_set:
        fields["tool_choice"] = _read_choice(own.tool_choice)
    if "format" in own.text.model_fields_set:
        fields["response_format"] = _response_format(own.text.format)
        aliases["response_format"] = "text.format"
    if own.reasoning.effort:
        fields["reasoning_effort"] = own.reasoning.effort
        aliases["reasoning_effort"] = "reasoning.effort"
    if own.top_logprobs or "message.output_text.logprobs" in own.include:
        fields["logprobs"], aliases["logprobs"] = own.top_logprobs, "top_logprobs"
        fields["max_reply_logprobs"] = MAX_LOGPROBS
    with errors_with_aliases(aliases):
        request = Request.parse(fields)
    return ResponsesRequest(
        options,
        (request,),
        aliases,
        frozenset(tools.custom),
        echoed=_echoed(own, request),
        namespaced=tools.namespaced,
    )


def _read_input(own: ResponsesFields) -> History:
    history = History()
    if own.instructions:
        history.add("system", "instructions", [own.instructions])
    for index, value in enumerate(own.input):
        path = f"input.{index}"
        if isinstance(value, dict) and value.get("type") == "item_reference":
            raise InvalidRequestError.of(path, _STATELESS, "unsupported_value")
        match item := read_typed(_ITEMS, value, path, "message"):
            case MessageItem(role="assistant"):
                history.assistant(path).parts += _read_parts(item.content, f"{path}.content")
            case MessageItem():
                history.add(item.role, path, _read_parts(item.content, f"{path}.content"))
            case ReasoningItem() if texts := item.content or item.summary:
                history.assistant(path).reasoning += [each.text for each in texts]
            case FunctionCall():
                history.assistant(path).add_call(item.call_id, _flat_name(item), item.arguments)
            case CustomToolCall():
                arguments = json.dumps({"input": item.input}, ensure_ascii=False)
                history.assistant(path).add_call(item.call_id, _flat_name(item), arguments)
            case CallOutput():
                history.add("tool", path, _read_parts(item.output, f"{path}.output"), item.call_id)
    return history


def _read_parts(content: list[Any], path: str) -> list[Part]:
    parts: list[Part] = []
    for _, part in read_each(_PARTS, content, path):
        match part:
            case Text() | Refusal():
                parts.append(part.text)
            case InputImage():
                parts.append(image_part(part.image_url, part.detail))
    return parts


def _flat_name(tool: _Call | NamedChoice) -> str:
    """Chat templates know no namespaces."""
    return f"{tool.namespace}__{tool.name}" if tool.namespace else tool.name


class _Tools:
    """A body's tools, as the functions that a chat template takes."""

    def __init__(self, tools: list[Json]) -> None:
        self.offered: list[Json] = []
        self.custom: set[str] = set()
        self.namespaced: dict[str, Json] = {}
        self.aliases: dict[str, str] = {}
        for index, value in enumerate(tools):
            path = f"tools.{index}"
            tool = read_typed(_TOP_LEVEL_TOOLS, value, path)
            if not isinstance(tool, Namespace):
                self._add(tool, path)
                continue
            for place, member in read_each(_TOOLS, tool.tools, f"{path}.tools"):
                self._add(member, place, tool.name)

    def _add(self, tool: Item, path: str, namespace: str = "") -> None:
        if not isinstance(tool, FunctionTool | FreeformTool):
            raise InvalidRequestError.of(path, "should be an object")
        name = _flat_name(NamedChoice(name=tool.name, namespace=namespace))
        if namespace:
            self.namespaced[name] = {"name": tool.name, "namespace": namespace}
        self.aliases[f"tools.{len(self.offered)}"] = path
        if isinstance(tool, FunctionTool):
            function = {**tool.model_dump(exclude_unset=True), "name": name}
            self.offered.append({"type": "function", "function": function})
            return
        text = read_typed(_INPUT_FORMATS, tool.format, f"{path}.format", "text")
        grammar = text if isinstance(text, GrammarInput) else None
        self.offered.append(offer_as_function(name, tool.description, grammar))
        self.custom.add(name)


def _read_choice(choice: Any) -> Any:
    def named(tool: NamedChoice) -> Json:
        return {"type": "function", "function": {"name": _flat_name(tool)}}

    if choice in ("auto", "none", "required"):
        return choice
    if not isinstance(choice, dict):
        raise InvalidRequestError.of(
            "tool_choice", 'should be "auto", "none", "required" or {"type": ..., "name": ...}'
        )
    match read := read_typed(_CHOICES, choice, "tool_choice"):
        case AllowedChoice():
            allowed = {"mode": read.mode, "tools": list(map(named, read.tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case NamedChoice():
            return named(read)


def _response_format(text_format: TextFormat) -> Json:
    if text_format.type != "json_schema":
        return {"type": text_format.type}
    named = text_format.model_dump(by_alias=True, exclude={"type"})
    return {"type": "json_schema", "json_schema": named}


def _echoed(own: ResponsesFields, request: Request) -> Json:
    """A sampler that was not sent is null: only the replica knows the model's default."""
    sent = request.model_dump(include={"temperature", "top_p"}, exclude_unset=True)
    text_format = own.text.format
    shown = None if text_format.type == "json_schema" else {"type"}
    return {
        "instructions": own.instructions,
        "max_output_tokens": request.max_tokens,
        "metadata": own.metadata,
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning": {"effort": own.reasoning.effort, "summary": None},
        "temperature": sent.get("temperature"),
        "text": {"format": text_format.model_dump(by_alias=True, include=shown)},
        "tool_choice": own.tool_choice,
        "tools": own.tools,
        "top_logprobs": own.top_logprobs,
        "top_p": sent.get("top_p"),
        "truncation": request.truncation,
    }
