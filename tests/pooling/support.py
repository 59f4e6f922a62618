from functools import cache
from pathlib import Path

from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.locate import locate
from exserve.engine.frontend.pooling_inputs import PoolingInputs
from exserve.engine.protocol import LoadModel
from exserve.engine.types import EngineCoreRequest
from exserve.engine.worker import import_loader
from exserve.request.pooling import EmbedRequest
from tests.engine.driving import run

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Owls hunt at night.",
    "",
    "  Ünïcode, 猫 and\nline breaks ",
    "A barn owl finds a mouse by its sound alone, even under snow. " * 5,
    "Bread rises because of yeast.",
]


@cache
def folder_of(repo) -> Path:
    return locate(repo)


def pooled_here(folder, texts, device="cpu"):
    """The engine's rows, before any normalizing, with no second process."""
    checkpoint, config = Checkpoint.open(folder), ModelConfig(model=str(folder), device=device)
    vocabulary = (b"",) * checkpoint.architecture.vocab_size
    core = import_loader()(LoadModel(checkpoint, config, vocabulary))
    inputs = PoolingInputs(checkpoint, checkpoint.pooling, config, core.limits.context_len)
    requests = [
        EngineCoreRequest(i, tokens.ids, 0, wants_hidden_state=True)
        for i, tokens in enumerate(inputs.of_embed(EmbedRequest(input=texts)))
    ]
    return [result.start.hidden_state for result in run(core, *requests)]
