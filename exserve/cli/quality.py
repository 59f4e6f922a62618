"""`exserve quality`: what a checkpoint or a setting changes in a model's predictions."""

import io
import json
import shutil
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

from exserve.cli.console import Progress, note, print_table, size, stderr, write
from exserve.cli.preflight import download
from exserve.cli.settings import Flags, read_one_model
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.frontend.model_files import have_same_tokens
from exserve.engine.quality import Passage, Quality, Subject, compare, scratch_bytes
from exserve.engine.runners.memory import choose_context_len
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.errors import ConfigError, InvalidRequestError
from exserve.request import Prompt

DEFAULT_TEXT = Path(__file__).with_name("quality.txt")

_CHARACTERS_PER_TOKEN = 16
"""How much of a file is read. Prose has about 4."""


def quality(
    model: str,
    reference: str | None,
    flags: Flags,
    source: Path | None,
    max_tokens: int,
    passage_tokens: int,
    *,
    as_json: bool,
) -> None:
    config = read_one_model(model, flags)
    reference_config = read_one_model(reference, Flags()) if reference else _plain(config)
    source = source or DEFAULT_TEXT
    text = read_text(source, max_tokens * _CHARACTERS_PER_TOKEN)
    with Progress(stderr) as progress:
        checkpoint, tokenizer = _open(config, progress)
        reference_checkpoint, reference_tokenizer = _open(reference_config, progress)
        bos, ids = _encode(tokenizer, text, source)
        is_alike = (bos, ids) == _encode(reference_tokenizer, text, source)
        if not (is_alike and have_same_tokens(tokenizer, reference_tokenizer)):
            raise ConfigError(
                f"{model} and {reference} have different tokens, so their predictions cannot be "
                "compared; choose a reference with the same tokenizer"
            )
        length = min(
            passage_tokens,
            choose_context_len(checkpoint.architecture, config),
            choose_context_len(reference_checkpoint.architecture, reference_config),
        )
        if not (passages := _split(bos, ids[:max_tokens], length)):
            raise ConfigError(f"{source}: has too little text to predict a token of it")
        total = sum(len(each) - 1 for each in passages)

        def show(title: str, num_scored: int) -> None:
            progress.enter(title, "scoring" if num_scored else "loading")
            progress.count(title, num_scored, num_scored and total)
            if num_scored == total:
                progress.finish(title, f"{title}: scored {total:,} tokens")

        measured = Subject(
            checkpoint, config, _vocab_size(checkpoint, tokenizer), partial(show, "Model")
        )
        baseline = Subject(
            reference_checkpoint,
            reference_config,
            _vocab_size(reference_checkpoint, reference_tokenizer),
            partial(show, "Reference"),
        )
        if max(ids) >= min(measured.vocab_size, baseline.vocab_size):
            token = tokenizer.decode([max(ids)])
            raise ConfigError(f"{source}: has {token!r}, which a model cannot predict; remove it")
        result = _compare(measured, baseline, passages, total)
    if as_json:
        names = {"model": model, "reference": reference or reference_config.model}
        write(json.dumps(names | {"passage_tokens": length} | asdict(result), indent=2) + "\n")
    else:
        _print(result, length)


def read_text(path: Path, num_characters: int) -> str:
    """The start of a file or a pipe, whatever its byte-order mark and its line ends."""
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
            return text.read(num_characters).strip()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path}: is not text in UTF-8; save it as that") from None


def _plain(config: ModelConfig) -> ModelConfig:
    """The same checkpoint, in the same place, with none of the settings that change numbers."""
    kept = config.model_dump(include={"model", "device", "gpus_per_replica"})
    return ModelConfig.parse(kept | {"activation_bits": 16})


def _open(config: ModelConfig, progress: Progress) -> tuple[Checkpoint, ModelTokenizer]:
    checkpoint = Checkpoint.open(download(config.model, progress))
    checkpoint.with_settings(config)  # A refusal should not wait until the reference is scored.
    if checkpoint.pooling:
        raise ConfigError(f"{config.model}: embeds or reranks, and so predicts no tokens")
    return checkpoint, ModelTokenizer(checkpoint.folder, chat_template=config.chat_template)


def _vocab_size(checkpoint: Checkpoint, tokenizer: ModelTokenizer) -> int:
    return min(len(tokenizer.vocabulary), checkpoint.architecture.vocab_size)


def _encode(tokenizer: ModelTokenizer, text: str, source: Path) -> tuple[list[int], list[int]]:
    """The BOS token, if the model begins a text with one, and the text's own ids."""
    encode = partial(Prompt, prompt=text or " ")
    try:
        ids = tokenizer.encode(encode(add_bos_token=False))
        return tokenizer.encode(encode())[: -len(ids)], ids
    except InvalidRequestError as error:
        raise ConfigError(f"{source}: {str(error).removeprefix('prompt: ')}") from None


def _split(bos: list[int], ids: list[int], length: int) -> list[Passage]:
    step = length - len(bos)
    passages = (bos + ids[start : start + step] for start in range(0, len(ids), step))
    return [each for each in passages if len(each) > 1]


def _compare(model: Subject, reference: Subject, passages: list[Passage], total: int) -> Quality:
    folder, needed = tempfile.gettempdir(), scratch_bytes(model, reference, total)
    cure = "lower --max-tokens, or name another folder in TMPDIR"
    if needed > shutil.disk_usage(folder).free:
        raise ConfigError(f"{folder} lacks {size(needed)} for the reference's logits; {cure}")
    with tempfile.TemporaryFile() as scratch:
        return compare(model, reference, passages, scratch)


def _print(result: Quality, length: int) -> None:
    change = result.perplexity / result.reference_perplexity - 1
    rows = [
        ["Perplexity", f"{result.perplexity:,.3f}"],
        ["Perplexity of the reference", f"{result.reference_perplexity:,.3f}"],
        ["Change in perplexity", f"{change:+.2%}"],
        ["KL divergence, mean", f"{result.kl_divergence:.5f}"],
        ["KL divergence, p99", f"{result.kl_divergence_p99:.5f}"],
        ["Same top token", f"{result.top_token_agreement:.1%}"],
    ]
    note(on=stderr)
    print_table([f"{result.num_tokens:,} tokens, in passages of {length:,}", ""], rows, 1)
