"""What a replica reads before it has its engine load the weights. Raises `ModelLoadError`."""

from collections.abc import Callable
from pathlib import Path

from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import Adapter, locate_adapter
from exserve.engine.checkpoint.folder import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.text.codec import Codec
from exserve.errors import ModelLoadError


def download(config: ModelConfig, on_download: Callable[[], object]) -> ModelConfig:
    """The same config, with its model, draft model and adapters named by folders on this node."""
    model = str(locate(config.model, on_download))
    speculation = config.speculation
    if speculation and speculation.draft_model:
        draft = str(locate(speculation.draft_model, on_download))
        speculation = speculation.model_copy(update={"draft_model": draft})
    adapters = {
        name: str(locate_adapter(name, source, on_download))
        for name, source in config.adapters.items()
    }
    folders = {"model": model, "speculation": speculation, "adapters": adapters}
    return config.model_copy(update=folders)


def read_model(config: ModelConfig) -> tuple[Checkpoint, Codec]:
    checkpoint = Checkpoint.open(locate(config.model))
    codec = Codec.load(
        checkpoint.folder,
        chat_template=config.chat_template,
        allow_control_tokens=config.allow_control_tokens,
    )
    return checkpoint, codec


def read_adapters(config: ModelConfig, checkpoint: Checkpoint) -> tuple[Adapter, ...]:
    return tuple(Adapter.open(name, source, checkpoint) for name, source in config.adapters.items())


def find_draft_model(config: ModelConfig, codec: Codec) -> Path | None:
    if not (config.speculation and (name := config.speculation.draft_model)):
        return None
    folder = Checkpoint.open(locate(name)).folder
    # Models of one family differ in their control tokens, which have no bytes.
    pairs = zip(codec.vocabulary, Codec.load(folder).vocabulary, strict=False)
    if any(ours and theirs and ours != theirs for ours, theirs in pairs):
        raise ModelLoadError(
            f"draft_model {name!r} has another tokenizer than the model: choose one of its family"
        )
    return folder
