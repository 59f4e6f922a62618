"""/v1/completions."""

import codecs
import pickle
from collections import defaultdict
from functools import partial
from typing import Any

from exserve.config import IngressConfig
from exserve.deployments.ingress.api.common import (
    ApiRequest,
    NeutralValues,
    errors_with_aliases,
)
from exserve.deployments.ingress.api.openai import (
    COMPLETION_ALIASES,
    GENERATION_FIELDS,
    UNSUPPORTED,
    OpenAIDialect,
    finite,
    read_fields,
)
from exserve.deployments.ingress.body import Json, count_values
from exserve.errors import InvalidRequestError
from exserve.outputs import Choice, Chunk, Completion, Logprob
from exserve.request import Prompt, Request
from exserve.request.tensors import Tensor

HONOURED = GENERATION_FIELDS - {"thinking_token_budget"} | {
    "prompt",
    "suffix",
    "prompt_embeds",
    "add_bos_token",
    *COMPLETION_ALIASES,
}
REFUSED: NeutralValues = {
    **UNSUPPORTED,
    "messages": (),
    "add_generation_prompt": (False,),
    "chat_template_kwargs": ({},),
    "thinking_token_budget": (-1,),
    "top_logprobs": (0,),
}

_MAX_REPEATED_BYTES = 64 * 2**20
"""Each prompt of a list travels to the model with its own copy of the other fields."""
_VALUE_BYTES = 64
"""About what a JSON value takes in memory, apart from its text."""


def _prompts(prompt: Any, max_prompts: int) -> list[Any]:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [prompt]
    if len(prompt) > max_prompts:
        raise InvalidRequestError.of("prompt", f"send at most {max_prompts} prompts at once")
    if None in prompt:
        raise InvalidRequestError.of("prompt", "a list of prompts cannot hold null")
    return prompt


def _check_repeats(request: Request, num_copies: int) -> None:
    shared = request.model_dump(include=request.model_fields_set - {"prompt", "prompt_embeds"})
    sizes = {
        name: len(pickle.dumps(value)) + _VALUE_BYTES * count_values(name, value)
        for name, value in shared.items()
    }
    if isinstance(embeds := request.prompt_embeds, Tensor):
        sizes["prompt_embeds"] = len(embeds.data)
    if num_copies * sum(sizes.values()) > _MAX_REPEATED_BYTES:
        raise InvalidRequestError.of(
            max(sizes, key=sizes.__getitem__),
            f"a list of prompts may repeat at most {_MAX_REPEATED_BYTES:,} bytes of its other "
            "fields; send fewer prompts at once",
        )


class _TextOffsets:
    """Tracks `text_offset`, in characters, token by token. A token may end inside one."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_whole = 0

    def advance(self, piece: bytes) -> int:
        """The offset of the character in which the piece starts."""
        num_begun = self._feed(piece[:1])
        self._feed(piece[1:])
        return num_begun - 1 if piece else num_begun

    def _feed(self, data: bytes) -> int:
        self._num_whole += len(self._decoder.decode(data))
        partial, _ = self._decoder.getstate()
        return self._num_whole + bool(partial)


class CompletionsDialect(OpenAIDialect):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, request: ApiRequest, model_name: str) -> None:
        super().__init__(request, model_name)
        self._offsets: defaultdict[int, _TextOffsets] = defaultdict(_TextOffsets)

    @staticmethod
    def parse(body: Json, config: IngressConfig) -> ApiRequest:
        if body.get("prompt") is None and body.get("prompt_embeds") is None:
            raise InvalidRequestError.of(
                "prompt", "is required; messages go to /v1/chat/completions"
            )
        fields, options, aliases = read_fields(body, HONOURED, REFUSED, COMPLETION_ALIASES)
        if isinstance(switch := fields.get("logprobs"), bool):  # As a chat spells it.
            fields["logprobs"] = 0 if switch else None
        first, *others = _prompts(fields.pop("prompt", None), config.max_prompts)
        with errors_with_aliases(aliases):
            request = Request.parse({**fields, "prompt": first, "num_prompts": 1 + len(others)})
            if others:
                _check_repeats(request, len(others))
        prompts = (Prompt.parse({"prompt": prompt}).prompt for prompt in others)
        copies = (request.model_copy(update={"prompt": prompt}) for prompt in prompts)
        return ApiRequest(options, (request, *copies), aliases)

    def _whole_choices(self, first_index: int, completion: Completion) -> list[Json]:
        return self._streamed_choices(first_index, completion)

    def _streamed_choices(self, first_index: int, chunk: Chunk) -> list[Json]:
        params, about_prompt = self.request.params, {}
        if echo := chunk.echo:
            about_prompt = self._prompt_fields(echo)
            text, logprobs = (echo.text, echo.logprobs) if params.echo else ("", ())
            prompts = tuple(Choice(i, text, logprobs=logprobs) for i in range(params.n))
            chunk = Chunk.merge([Chunk(prompts), chunk])
        return [
            self._choice(first_index + choice.index, choice) | about_prompt
            for choice in chunk.choices
            if about_prompt or choice.text or self._has_details(choice)
        ]

    def _choice(self, index: int, choice: Choice) -> Json:
        wants_logprobs = self.request.params.logprobs is not None
        return {
            "index": index,
            "text": choice.text,
            "logprobs": self._logprobs(choice, self._offsets[index]) if wants_logprobs else None,
            "finish_reason": choice.finish_reason,
            **self._token_ids(choice),
        }

    def _logprobs(self, choice: Choice, offsets: _TextOffsets) -> Json:
        """Every token has an entry, an end token too: evaluation tools slice these by position."""
        return {
            "tokens": list(map(self._label, choice.logprobs)),
            "token_logprobs": [finite(entry.logprob) for entry in choice.logprobs],
            "top_logprobs": [partial(self._top, entry) for entry in choice.logprobs],
            "text_offset": [offsets.advance(entry.bytes) for entry in choice.logprobs],
        }

    def _top(self, entry: Logprob) -> Json | None:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        if entry.logprob is None:
            return None
        top: Json = {}
        for candidate in (*entry.top, entry):
            top.setdefault(self._label(candidate), finite(candidate.logprob))
        return top
