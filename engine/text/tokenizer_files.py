"""Reading a model's tokenizer files: the tokenizer, its BOS and EOS, and each token's bytes."""

import json
import logging
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tokenizers import Regex, Tokenizer, pre_tokenizers

from exserve.engine.text.sentencepiece_model import convert, read_proto
from exserve.errors import ModelLoadError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

LFS_POINTER = "version https://git-lfs"
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Byte-level BPE writes a visible Latin-1 byte as itself, and the rest as U+0100 onwards.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = {0x100 + rank: byte for rank, byte in enumerate(_INVISIBLE_BYTES)}

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def import_transformers_without_torch() -> None:
    """Saves seconds and 200 MB, but leaves this process's transformers unable to load a model."""
    if "torch" in sys.modules:
        return
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_not_about_torch)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers

        transformers.is_torch_available()  # It keeps the first answer.
    finally:
        del sys.modules["torch"]
        logger.removeFilter(_is_not_about_torch)


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    """transformers would tell the user that torch is missing and that no model can run."""
    return "PyTorch was not found" not in record.getMessage()


def check_tokenizer_files(folder: Path) -> None:
    """Name a file that is missing or damaged. It takes no transformers, so it is quick."""
    for name in _SETTINGS_FILES:
        read_settings(folder / name)
    if (path := folder / "tokenizer.json").is_file():
        try:
            Tokenizer.from_file(str(path))
        except Exception as error:  # The Rust side raises plain `Exception`.
            raise _damaged(path, str(error)) from None
    elif (folder / "tokenizer.model").is_file():
        read_proto(folder / "tokenizer.model")
    elif not all((folder / name).is_file() for name in ("vocab.json", "merges.txt")):
        raise ModelLoadError(f"{folder} has no tokenizer; copy the model's tokenizer.json there")


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerFast":
    """The tokenizer that the folder's files define.

    transformers' model-specific classes keep only a file's vocabulary, and rebuild the rest as
    they believe it to be. So they are used only for `vocab.json`, which holds nothing else.
    """
    # Imported late, because it takes seconds and brings torch with it.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    options: dict[str, Any] = {"local_files_only": True, "fix_mistral_regex": False}
    loader: Any = PreTrainedTokenizerFast
    if not (folder / "tokenizer.json").is_file():
        check_tokenizer_files(folder)  # Given no file, transformers may make up three tokens.
        if (folder / "tokenizer.model").is_file():
            options |= _from_sentencepiece(folder)
        else:
            loader = AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:
        check_tokenizer_files(folder)
        reason = " ".join(str(error).split())
        raise ModelLoadError(f"cannot load the tokenizer in {folder}: {reason}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise ModelLoadError(f"{folder} needs a tokenizer.json for its {type(tokenizer).__name__}")

    if not tokenizer.chat_template:  # A model that also takes images may keep it here alone.
        tokenizer.chat_template = read_settings(folder / "chat_template.json").get("chat_template")
    backend, config = tokenizer.backend_tokenizer, read_settings(folder / "config.json")
    for key in "bos_token", "eos_token":  # Some settings leave these to the tokenizer's class.
        token_id = config.get(f"{key}_id")
        is_named = getattr(tokenizer, key) or key in read_settings(folder / _SETTINGS_FILES[0])
        if not is_named and isinstance(token_id, int) and token_id >= 0:
            setattr(tokenizer, key, backend.id_to_token(token_id))
    _mend_tekken(backend)

    # Some files keep these from training. Nothing changes them later, so threads can share it.
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = False
    # Each thread would keep 10,000 words for good, which can be tens of MiB, to save 1 µs a token.
    if hasattr(backend.model, "_resize_cache"):
        backend.model._resize_cache(0)
    return tokenizer


def _mend_tekken(tokenizer: Tokenizer) -> None:
    """Some `tokenizer.json` of Mistral's Tekken vocabulary were exported with GPT-4's regex."""
    steps = tokenizer.pre_tokenizer
    if tokenizer.id_to_token(3) != "[INST]" or not isinstance(steps, pre_tokenizers.Sequence):
        return
    first = json.loads(steps.__getstate__())["pretokenizers"][0]
    if first.get("pattern", {}).get("Regex", "").startswith("(?i:'s|"):
        steps[0] = pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated")


def find_bos_id(tokenizer: Tokenizer) -> int | None:
    """The token that the tokenizer puts before every text, if it does."""
    sample = tokenizer.encode("a", add_special_tokens=True)
    return int(sample.ids[0]) if sample.special_tokens_mask[:1] == [1] else None


def find_eos_ids(tokenizer: "PreTrainedTokenizerFast", folder: Path) -> frozenset[int]:
    """Every end token that the files name. Where they disagree, transformers keeps only one."""
    tokens = [tokenizer.eos_token]
    tokens += [_token(read_settings(folder / name), "eos_token") for name in _SETTINGS_FILES]
    ids = (tokenizer.backend_tokenizer.token_to_id(token) for token in tokens if token)
    return frozenset(token_id for token_id in ids if token_id is not None)


def _from_sentencepiece(folder: Path) -> dict[str, Any]:
    """transformers' options for a lone `tokenizer.model`, which its settings may not describe."""
    proto = read_proto(folder / "tokenizer.model")
    settings = read_settings(folder / "tokenizer_config.json")
    listed = read_settings(folder / "added_tokens.json")
    added = {token_id: {"content": name} for name, token_id in listed.items()}
    added |= {int(key): token for key, token in settings.get("added_tokens_decoder", {}).items()}
    backend = convert(proto, added, is_legacy=settings.get("legacy") is not False)
    spec = proto.trainer_spec
    ids = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "unk_token": spec.unk_id}
    # The first Llama folders name these as empty strings, on which transformers recurses for ever.
    options = {
        key: _token(settings, key) or backend.id_to_token(token_id)
        for key, token_id in ids.items()
        if token_id >= 0
    }
    if "added_tokens_decoder" in settings:
        options["added_tokens_decoder"] = {}
    # Such folders date from when transformers added the BOS unless it was told not to.
    options["add_bos_token"] = settings.get("add_bos_token", spec.bos_id >= 0)
    return options | {"tokenizer_object": backend, "vocab_file": ""}


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, reason: str) -> ModelLoadError:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
            return ModelLoadError(f"{path} is a Git LFS pointer; run git lfs pull in its folder")
    return ModelLoadError(f"{path} is damaged or cut short ({reason[:120]}); download it again")


def _token(settings: dict[str, Any], key: str) -> Any:
    """A special token is written as its text, or as an object that holds it."""
    token = settings.get(key)
    return token.get("content") if isinstance(token, dict) else token


@dataclass(frozen=True)
class Vocabulary:
    pieces: tuple[bytes, ...]
    """By id, the bytes that a token adds to a reply: none for a special token or an unused id."""
    special_tokens: Mapping[int, str]
    """The tokens that the tokenizer marks as special, and how they are written."""
    has_prefix_space: bool
    """Whether a text's first token carries SentencePiece's dummy prefix, a space."""

    @classmethod
    def read(cls, tokenizer: Tokenizer) -> Self:
        steps = _decoder_steps(tokenizer)
        to_bytes, added_to_bytes = _spelling(steps)
        ids = tokenizer.get_vocab(with_added_tokens=False)
        added = tokenizer.get_added_tokens_decoder()

        pieces = [b""] * (max([*ids.values(), *added], default=-1) + 1)
        for spelling, token_id in ids.items():
            pieces[token_id] = to_bytes(spelling)
        for token_id, token in added.items():
            pieces[token_id] = b"" if token.special else added_to_bytes(token.content)
        special_tokens = {
            token_id: token.content for token_id, token in added.items() if token.special
        }
        return cls(tuple(pieces), special_tokens, any(map(_strips_start, steps)))

    def piece(self, token_id: int) -> bytes:
        """Also takes the ids that pad a model's output layer, which top logprobs may name."""
        return self.pieces[token_id] if token_id < len(self.pieces) else b""

    def label(self, token_id: int) -> str:
        """A token on its own, for display."""
        return self.special_tokens.get(token_id) or self.piece(token_id).decode(errors="replace")


def _decoder_steps(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    if tokenizer.decoder is None:
        return []
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))


def _spelling(steps: list[dict[str, Any]]) -> tuple[Callable[[str], bytes], Callable[[str], bytes]]:
    """How to read an ordinary token, and how to read an added one."""
    kinds = {step["type"] for step in steps}
    if "ByteLevel" in kinds:
        return _byte_level, str.encode
    if kinds & {"Metaspace", "Replace", "ByteFallback"}:
        return _sentencepiece, _sentencepiece
    if "WordPiece" in kinds:
        return _word_piece, _word_piece
    raise ModelLoadError(
        "the tokenizer is not byte-level BPE, SentencePiece or WordPiece, the kinds that are "
        f"supported (its decoder: {', '.join(sorted(kinds)) or 'none'})"
    )


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # Not in the alphabet, so it stands for itself.
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    if byte := _BYTE_FALLBACK.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").encode()


def _word_piece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()


def _strips_start(step: dict[str, Any]) -> bool:
    if step["type"] == "WordPiece":
        return True
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["content"] == " " and step["start"])
