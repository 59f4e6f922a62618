"""Write a draft head with random weights, of the published shapes, for an existing model."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.config import read_json
from exserve.engine.checkpoint.eagle3 import read_eagle3
from exserve.engine.checkpoint.files import INDEX_NAME, read_header
from exserve.engine.layers.base import ExpertsConfig, LinearConfig, Weight
from exserve.engine.models.draft_heads import Eagle3Config
from exserve.engine.models.registry import text_settings

DRAFT_VOCAB_SIZE = 32_000
_LAYER_KEYS = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"


def write_eagle3_head(model: Path, folder: Path) -> None:
    """One layer of the model's sizes, with a reduced vocabulary."""
    settings = text_settings(read_json(model / "config.json"))
    config = {key: settings[key] for key in (*_LAYER_KEYS.split(), "head_dim") if key in settings}
    config["draft_vocab_size"] = size = min(DRAFT_VOCAB_SIZE, config["vocab_size"] // 4)
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "model.safetensors"
    save_file(offsets := {"d2t": 3 * torch.arange(size)}, path)
    head, _ = read_eagle3(config, read_header(path))
    tensors = {n.removeprefix(Eagle3Config.prefix): t for n, t in _random(head.weights()).items()}
    save_file(tensors | offsets, path)


def write_with_mtp_head(model: Path, folder: Path) -> None:
    """Links to the model's files, and a plain head beside them, as quantizers leave it."""
    checkpoint = Checkpoint.open(model)
    decoder = checkpoint.architecture.decoder
    assert decoder is not None
    assert decoder.mtp is not None
    for path in model.iterdir():
        if path.name != INDEX_NAME:
            (folder / path.name).symlink_to(path.resolve())
    if "mtp.fc" not in checkpoint.weights.modules:
        save_file(_random(decoder.mtp.weights()), folder / "mtp.safetensors")


def _random(weights: Iterable[Weight]) -> dict[str, torch.Tensor]:
    rng = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    shapes: dict[str, tuple[int, ...]] = {}
    for weight in weights:
        if isinstance(weight, LinearConfig):
            for module, width in zip(weight.modules, weight.widths, strict=True):
                shapes[f"{module}.weight"] = width, weight.num_inputs
        else:
            parts = weight.stacked if isinstance(weight, ExpertsConfig) else [weight]
            shapes |= {each.name: each.shape for each in parts}
    noise = (torch.randn(shape, generator=rng, device=rng.device) for shape in shapes.values())
    return {
        name: (each * 0.02 + 0.5 * (each.ndim == 1)).half().cpu()
        for name, each in zip(shapes, noise, strict=True)
    }
