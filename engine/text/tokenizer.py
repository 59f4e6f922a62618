"""Prompts to ids, and ids back to text."""

import re
import threading
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

from exserve.engine.text.chat_template import ChatTemplate
from exserve.engine.text.encoding import TextTooLongError, UnbrokenTextError, tokenize
from exserve.engine.text.fill_in_the_middle import FimTokens
from exserve.engine.text.history import count_argument_characters, to_turns
from exserve.engine.text.image_tokens import ChatImages, checked_images
from exserve.engine.text.special_tokens import SpecialTokenEscaper, secret_digits
from exserve.engine.text.template_files import check_own_templates
from exserve.engine.text.tokenizer_files import (
    Vocabulary,
    find_bos_id,
    find_eos_ids,
    load_tokenizer,
)
from exserve.engine.types import TokenLogprobs
from exserve.errors import InvalidRequestError
from exserve.outputs import Echo, Logprob, lazy_echo
from exserve.request import Message, Prompt
from exserve.request.content import Embeds, Part

Segments = list[list[int] | Embeds]
"""A prompt in order: runs of token ids, and the embeddings between them."""

MAX_TOKENIZED = 2**18
"""The most tokens that are counted, or decoded at once, unless the context is longer."""
TOO_LONG = "context_length_exceeded"

_MAX_CHARACTERS = 2**22
"""In a prompt, unless that is fewer than 8 for each token of the context."""
_LARGE_PROMPT = 2**20
"""Escaping and rendering copy a text several times, so prompts of more characters take turns."""
_UNTRUSTED_ROLES = ("user", "tool")
_SENTINEL = "\U0010fffd"
"""A private-use character, which merges with nothing that follows it."""


class ModelTokenizer:
    """One model's tokenizer and chat template. Threads can share it."""

    def __init__(
        self,
        folder: Path,
        *,
        chat_template: str | None = None,
        allow_control_tokens: bool = False,
        tool_dialect: str = "auto",
    ) -> None:
        """Read a model's folder, or raise `ModelLoadError`."""
        if chat_template is None:
            check_own_templates(folder)
        loaded = load_tokenizer(folder)
        backend = loaded.backend_tokenizer
        self.template = ChatTemplate(loaded, chat_template, tool_dialect)
        self.fim_tokens = FimTokens.find(backend)
        self.eos_ids = find_eos_ids(loaded, folder)
        self._vocabulary = Vocabulary.read(backend)
        self.vocabulary = self._vocabulary.pieces
        """By id, the bytes that a token adds to a reply: none for a special token."""
        self.special_tokens = self._vocabulary.special_tokens
        """By id, their names."""
        self._bos_id = find_bos_id(backend)
        self._named_bos_id: int | None = loaded.bos_token_id
        self._tokenize = partial(tokenize, backend)
        self.token_id: Callable[[str], int | None] = backend.token_to_id
        self._escaper = None if allow_control_tokens else SpecialTokenEscaper(backend)
        spellings = (*self.vocabulary, *self.special_tokens.values())
        self._max_token_len = max(map(len, spellings), default=0)
        self._one_large_prompt = threading.Lock()

    def encode(self, prompt: Prompt, max_len: int | None = None) -> list[int]:
        """The ids of a prompt that has no embeddings."""
        segments = self.encode_segments(prompt, max_len)
        return [token_id for each in segments if isinstance(each, list) for token_id in each]

    def encode_segments(self, prompt: Prompt, max_len: int | None = None) -> Segments:
        """Raises `InvalidRequestError`.

        Text that is far beyond `max_len` tokens is refused before all of it is tokenized.
        The caller still has to check the length of what comes back.
        """
        field = "prompt" if prompt.messages is None else "messages"
        size = len(prompt.prompt or "") + len(prompt.suffix)
        size += sum(len(each.text) for each in prompt.messages or ())
        try:
            with self._one_large_prompt if size > _LARGE_PROMPT else nullcontext():
                if prompt.messages is not None:
                    return self._encode_chat(prompt.messages, prompt, max_len)
                if isinstance(prompt.prompt, str):
                    return self._encode_text(prompt.prompt, prompt, max_len)
        except TextTooLongError as error:
            reason = f"the prompt has {error}; send less text"
            if max_len is None or (isinstance(error, UnbrokenTextError) and size <= max_len):
                raise InvalidRequestError.of(field, reason) from None
            raise context_error(field, max_len, reason) from None
        ids = list(prompt.prompt or ())
        self._check_ids(ids, "prompt")
        return [prompt.prompt_embeds, ids] if prompt.prompt_embeds else [ids]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with special tokens shown."""
        self._check_ids(ids, "tokens")
        return b"".join(self._spell(ids)).decode(errors="replace")

    def echo(self, ids: Sequence[int], logprobs: Sequence[TokenLogprobs] | None) -> Echo:
        """A prompt as text. `logprobs` has one for each id but the first."""
        # The caller did not write the BOS that `encode` adds, so it adds no text here.
        has_bos = bool(ids) and ids[0] == self._bos_id
        pieces = [b"", *self._spell(ids[1:])] if has_bos else self._spell(ids)
        entries = () if logprobs is None else map(self.logprob, ids, pieces, (None, *logprobs))
        return lazy_echo(b"".join(pieces).decode(errors="replace"), tuple(ids), entries)

    def logprob(
        self,
        token_id: int,
        piece: bytes,
        logprobs: TokenLogprobs | None,
        stop_ids: Container[int] = (),
    ) -> Logprob:
        """The entry for a token that added `piece` to a text."""
        label, piece_of = self._vocabulary.label, self._vocabulary.piece
        if logprobs is None:
            return Logprob(token_id, label(token_id), piece, None)
        top = tuple(
            Logprob(other, label(other), b"" if other in stop_ids else piece_of(other), logprob)
            for other, logprob in logprobs.top
        )
        return Logprob(token_id, label(token_id), piece, logprobs.logprob, top)

    def expects_prefix_space(self, ids: Sequence[int]) -> bool:
        """Whether a space after `ids` is only SentencePiece's dummy prefix, and not text."""
        return self._vocabulary.has_prefix_space and not any(map(self._vocabulary.piece, ids))

    def _encode_text(self, text: str, prompt: Prompt, max_len: int | None) -> Segments:
        self._check_length(len(text) + len(prompt.suffix), max_len)
        embeds = prompt.prompt_embeds
        if embeds and not text:  # OpenAI's clients insist on a prompt, so this stands for none.
            return [embeds]
        to_ids = partial(self._tokenize, max_tokens=_max_tokenized(max_len))
        ids = self._continuation(to_ids, text) if embeds else to_ids(text)
        bos, ids = _split_bos(ids, self._bos_id)
        if prompt.add_bos_token and self._bos_id is not None:
            bos = [self._bos_id]
        if prompt.suffix:
            if not self.fim_tokens:
                reason = "this model's tokenizer has no fill-in-the-middle tokens; leave it out"
                raise InvalidRequestError.of("suffix", reason, "unsupported_parameter")
            ids = self.fim_tokens.arrange(ids, self._continuation(to_ids, prompt.suffix))
        return [bos, embeds, ids] if embeds else [bos, ids]

    def _encode_chat(
        self, messages: list[Message], prompt: Prompt, max_len: int | None
    ) -> Segments:
        """No BOS is added here: the template writes one if the model wants it."""
        ids, rest = self._render(messages, prompt, max_len)
        embeds = prompt.prompt_embeds
        if prompt.add_bos_token and not embeds:
            return [ids, *rest]
        bos, ids = _split_bos(ids, self._chat_bos_id)
        return [bos if prompt.add_bos_token else [], embeds or [], ids, *rest]

    def _render(
        self, messages: list[Message], prompt: Prompt, max_len: int | None
    ) -> tuple[list[int], Segments]:
        """The ids before the first of the messages' embeddings, and all that follows them."""
        self._check_length(sum(map(count_argument_characters, messages)), max_len)
        images = ChatImages(found) if (found := checked_images(messages)) else None
        if images:
            messages = list(map(images.mark, messages))
        placeholders = _Placeholders() if any(message.embeds for message in messages) else None
        turns = to_turns(list(map(placeholders.insert, messages)) if placeholders else messages)
        typed = (message.text for message in messages if message.role in _UNTRUSTED_ROLES)
        self._check_length(sum(map(len, typed)), max_len)

        if escaper := self._escaper:
            turns = [escaper.escape(t) if t["role"] in _UNTRUSTED_ROLES else t for t in turns]
        if images:
            rendered = images.render(turns, lambda t, last: self.template.render(t, prompt, last))
        else:
            rendered = self.template.render(turns, prompt)
        escaped, embeds = placeholders.split(rendered) if placeholders else ([rendered], [])
        texts = list(map(escaper.unescape, escaped)) if escaper else escaped
        self._check_length(sum(map(len, texts)), max_len)

        encode = escaper.tokenize if escaper and texts != escaped else self._tokenize
        to_ids = partial(encode, max_tokens=_max_tokenized(max_len))
        rest: Segments = []
        for each, text in zip(embeds, escaped[1:], strict=True):
            rest += each, self._continuation(to_ids, text)
        ids = to_ids(escaped[0])
        if images:
            images.expand([ids, *(each for each in rest if isinstance(each, list))])
        return ids, rest

    def _continuation(self, to_ids: Callable[[str], list[int]], text: str) -> list[int]:
        """The ids of a suffix, or of text that follows embeddings: neither gets a dummy prefix."""
        if not self._vocabulary.has_prefix_space:
            return to_ids(text)
        return to_ids(_SENTINEL + text)[len(to_ids(_SENTINEL)) :]

    @cached_property
    def _chat_bos_id(self) -> int | None:
        """Some tokenizers leave the BOS to the template. Others give that name to a turn marker."""
        if self._bos_id is not None or self._named_bos_id is None:
            return self._bos_id
        messages = [Message(role="user", content="Hi")]
        try:
            ids, _ = self._render(messages, Prompt(messages=messages), None)
        except InvalidRequestError:
            return None
        return self._named_bos_id if ids.count(self._named_bos_id) == 1 else None

    def _spell(self, ids: Sequence[int]) -> list[bytes]:
        vocabulary = self._vocabulary
        pieces = [vocabulary.pieces[each] or vocabulary.label(each).encode() for each in ids]
        if pieces and vocabulary.has_prefix_space:
            pieces[0] = pieces[0].removeprefix(b" ")
        return pieces

    def _check_ids(self, ids: Sequence[int], field: str) -> None:
        size = len(self.vocabulary)
        if not all(type(token_id) is int and 0 <= token_id < size for token_id in ids):
            raise InvalidRequestError.of(field, f"token ids should be from 0 to {size - 1}")

    def _check_length(self, num_chars: int, max_len: int | None) -> None:
        if max_len is None:
            return
        if num_chars > min(max_len * self._max_token_len, max(_MAX_CHARACTERS, 8 * max_len)):
            raise TextTooLongError(f"{num_chars} characters, which cannot fit")


def context_error(field: str, context_len: int, reason: str) -> InvalidRequestError:
    """In OpenAI's words, by which LiteLLM and LangChain know to shorten a prompt or fall back."""
    message = f"This model's maximum context length is {context_len} tokens. However, {reason}"
    return InvalidRequestError.of(field, message, TOO_LONG)


def _max_tokenized(max_len: int | None) -> int | None:
    return None if max_len is None else max(max_len, MAX_TOKENIZED)


def _split_bos(ids: list[int], bos_id: int | None) -> tuple[list[int], list[int]]:
    return (ids[:1], ids[1:]) if ids[:1] == [bos_id] else ([], ids)


class _Placeholders:
    """Carries a chat's embeddings through its template, which takes only text.

    The placeholders are random and new for each rendering, so nobody can have typed one.
    """

    def __init__(self) -> None:
        self._secret = secret_digits()
        self._embeds: list[Embeds] = []

    def insert(self, message: Message) -> Message:
        """The message as plain text, with a placeholder for each of its embeddings."""
        if isinstance(message.content, str):
            return message
        return message.model_copy(update={"content": "".join(map(self._spell, message.content))})

    def split(self, text: str) -> tuple[list[str], list[Embeds]]:
        """The texts of a rendered chat, and the embeddings that go between them."""
        pieces = re.split(self._secret + "([0-9]{7})", text)
        ranks = list(map(int, pieces[1::2]))
        if set(ranks) != set(range(len(self._embeds))):
            raise InvalidRequestError.of(
                "messages",
                "the chat template leaves out a part that holds prompt_embeds; move it to a "
                "message that the template shows",
            )
        return pieces[::2], [self._embeds[rank] for rank in ranks]

    def _spell(self, part: Part) -> str:
        if isinstance(part, str):
            return part
        assert isinstance(part, Embeds)
        self._embeds.append(part)
        return f"{self._secret}{len(self._embeds) - 1:07}"
