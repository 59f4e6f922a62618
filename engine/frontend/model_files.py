"""What a replica reads before it has its engine load the weights. Raises `ModelLoadError`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter, locate_adapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate, with_folders
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.parallel.sharding import check_sharding
from exserve.engine.protocol import LoadModel
from exserve.engine.text.template_files import check_own_templates
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.engine.text.tokenizer_files import check_tokenizer_files
from exserve.errors import ModelLoadError


class ModelFiles(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: ModelTokenizer
    message: LoadModel


def download(config: ModelConfig, on_download: Callable[[], object]) -> ModelConfig:
    return with_folders(
        config,
        partial(locate, on_download=on_download),
        partial(locate_adapter, on_download=on_download),
    )


def read_files(config: ModelConfig) -> ModelFiles:
    stored = Checkpoint.open(locate(config.model))
    checkpoint, tokenizer = read_model(stored, config)
    draft, adapters = find_draft_model(config, tokenizer), read_adapters(config, checkpoint)
    message = LoadModel(stored, config, tokenizer.vocabulary, draft, adapters)
    return ModelFiles(checkpoint, tokenizer, message)


def read_model(stored: Checkpoint, config: ModelConfig) -> tuple[Checkpoint, ModelTokenizer]:
    checkpoint = stored.with_settings(config)
    check_sharding(checkpoint, config)
    tokenizer = ModelTokenizer(
        checkpoint.folder,
        chat_template=config.chat_template,
        allow_control_tokens=config.allow_control_tokens,
        tool_dialect=config.tool_dialect,
    )
    return checkpoint, tokenizer


def check_takes_adapters(config: ModelConfig, checkpoint: Checkpoint) -> None:
    if config.has_lora_slots and checkpoint.pooling_under(config):
        raise ModelLoadError(
            "A model that embeds or reranks takes no adapters: merge one into the weights, and "
            "leave adapters, max_loras and max_lora_rank out"
        )


def read_adapters(config: ModelConfig, checkpoint: Checkpoint) -> tuple[LoraAdapter, ...]:
    check_takes_adapters(config, checkpoint)
    sources = config.adapters.items()
    adapters = tuple(LoraAdapter.open(name, source, checkpoint) for name, source in sources)
    LoraLimits.choose(checkpoint, config, adapters)  # It refuses one above `max_lora_rank`.
    return adapters


def check_text_files(config: ModelConfig, folder: Path) -> None:
    """Name a damaged tokenizer or chat template, in less time than it takes to load them."""
    check_tokenizer_files(folder)
    if config.chat_template is None:
        check_own_templates(folder)


def find_draft_model(config: ModelConfig, tokenizer: ModelTokenizer) -> Checkpoint | None:
    if not (config.speculation and (name := config.speculation.draft_model)):
        return None
    draft = Checkpoint.open(locate(name))
    if not (draft.eagle3 or have_same_tokens(tokenizer, ModelTokenizer(draft.folder))):
        raise ModelLoadError(
            f"draft_model {name!r} has another tokenizer than the model: choose one of its family"
        )
    return draft


def have_same_tokens(first: ModelTokenizer, second: ModelTokenizer) -> bool:
    """Models of one family differ in their special tokens, which have no bytes."""
    pairs = zip(first.vocabulary, second.vocabulary, strict=False)
    return not any(ours and theirs and ours != theirs for ours, theirs in pairs)
