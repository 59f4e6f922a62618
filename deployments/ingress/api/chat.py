"""/v1/chat/completions."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict

from exserve.config import IngressConfig
from exserve.deployments.ingress.api.common import (
    ApiRequest,
    NeutralValues,
    errors_with_aliases,
    take,
)
from exserve.deployments.ingress.api.custom_tools import CustomCallBuffer, as_functions, custom_call
from exserve.deployments.ingress.api.openai import (
    CHAT_ALIASES,
    GENERATION_FIELDS,
    UNSUPPORTED,
    OpenAIDialect,
    finite,
    read_fields,
)
from exserve.deployments.ingress.body import Json
from exserve.errors import InvalidRequestError
from exserve.outputs import Choice, Chunk, Completion, Logprob, ToolCall
from exserve.request import Request
from exserve.validation import Schema, WholeNumber

_OR_OFF = BeforeValidator(lambda count: 0 if count is False else count)
_OR_AUTO = BeforeValidator(lambda switch: None if switch in ("auto", "") else switch)


class ChatFields(Schema):
    """The fields whose form in a chat differs from `Request`'s."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    logprobs: bool = False
    """Whether to report each token's log-probability."""
    top_logprobs: Annotated[WholeNumber, _OR_OFF] = 0
    """How many of the likeliest tokens to add to each."""
    enable_thinking: Annotated[bool | None, _OR_AUTO] = None
    """Passed to the chat template, unless `chat_template_kwargs` has it too."""


HONOURED = GENERATION_FIELDS - {"echo"} | {
    "messages",
    "tools",
    "prompt_embeds",
    "add_bos_token",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
    "reasoning_effort",
    *ChatFields.model_fields,
    *CHAT_ALIASES,
}
# A chat's special tokens all come from its template, so vLLM's default here is false.
REFUSED: NeutralValues = {
    **UNSUPPORTED,
    "add_special_tokens": (False,),
    "echo": (False,),
    "prompt": (),
}


class ChatDialect(OpenAIDialect):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, request: ApiRequest, model_name: str) -> None:
        super().__init__(request, model_name)
        self._custom_calls = CustomCallBuffer(request.custom_tools)

    @staticmethod
    def parse(body: Json, config: IngressConfig) -> ApiRequest:
        if body.get("messages") is None:
            raise InvalidRequestError.of(
                "messages", "is required; a raw prompt goes to /v1/completions"
            )
        fields, options, aliases = read_fields(body, HONOURED, REFUSED, CHAT_ALIASES)
        custom_tools = as_functions(fields)

        if type(count := fields.get("logprobs")) is int and (count > 1 or "logprobs" in aliases):
            fields = {"top_logprobs": count, **fields, "logprobs": True}  # As in a completion.
        asked = take(ChatFields, fields)
        if asked.logprobs:
            fields["logprobs"] = asked.top_logprobs
            aliases.setdefault("logprobs", "top_logprobs")
        elif asked.top_logprobs:
            raise InvalidRequestError.of("top_logprobs", "needs logprobs to be true")
        variables = fields.get("chat_template_kwargs", {})
        if asked.enable_thinking is not None and isinstance(variables, dict):
            fields["chat_template_kwargs"] = {"enable_thinking": asked.enable_thinking, **variables}

        with errors_with_aliases(aliases):
            return ApiRequest(options, (Request.parse(fields),), aliases, custom_tools)

    def opening_events(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._event(_delta_alone(index, delta)) for index in range(self.request.params.n)]

    def message(self, choice: Choice) -> Json:
        message = choice.message
        if not self.request.options.include_reasoning:
            message.pop("reasoning_content", None)
        for index, call in enumerate(choice.tool_calls):
            if call.name in self.request.custom_tools:
                message["tool_calls"][index] = custom_call(call)
        return message

    def _note_prompt(self, chunk: Chunk) -> None:
        super()._note_prompt(chunk)
        if chunk.echo:
            self._preface |= self._prompt_fields(chunk.echo)

    def _whole_choices(self, first_index: int, completion: Completion) -> list[Json]:
        return [
            self._choice(choice, "message", {**self.message(choice), "refusal": None})
            for choice in completion.choices
        ]

    def _streamed_choices(self, first_index: int, chunk: Chunk) -> list[Json]:
        streamed = []
        for choice in chunk.choices:
            *earlier, last = self._deltas(choice) or [{}]
            streamed += [_delta_alone(choice.index, delta) for delta in earlier]
            if last or self._has_details(choice):
                streamed.append(self._choice(choice, "delta", last))
        return streamed

    def _choice(self, choice: Choice, key: str, message: Json) -> Json:
        wants_logprobs = self.request.params.logprobs is not None
        return {
            "index": choice.index,
            key: message,
            "logprobs": self._logprobs(choice.logprobs) if wants_logprobs else None,
            "finish_reason": choice.finish_reason,
            **self._token_ids(choice),
        }

    def _deltas(self, choice: Choice) -> list[Json]:
        """One for each part, since many clients read only one part of a delta."""
        if self.request.custom_tools:
            choice = self._custom_calls.release(choice)
        deltas: list[Json] = []
        if choice.reasoning and self.request.options.include_reasoning:
            deltas.append({"reasoning_content": choice.reasoning})
        if choice.text:
            deltas.append({"content": choice.text})
        deltas += [{"tool_calls": [self._call_delta(piece)]} for piece in choice.tool_calls]
        if choice.tool_calls and choice.finish_reason:
            # OpenAI's client never reports as done a call that begins in the choice's last event.
            deltas.append({})
        return deltas

    def _call_delta(self, piece: ToolCall) -> Json:
        if piece.name in self.request.custom_tools:
            return {"index": piece.index, **custom_call(piece)}
        if not piece.id:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return {"index": piece.index, "id": piece.id, "type": "function", "function": function}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        """An end token or a stop string adds no bytes to the reply, and gets no entry."""
        content = [partial(self._chosen, entry) for entry in entries if entry.bytes]
        return {"content": content, "refusal": None}

    def _chosen(self, entry: Logprob) -> Json:
        return {**self._entry(entry), "top_logprobs": list(map(self._entry, entry.top))}

    def _entry(self, entry: Logprob) -> Json:
        logprob = finite(entry.logprob)
        return {"token": self._label(entry), "logprob": logprob, "bytes": list(entry.bytes)}


def _delta_alone(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
