"""The facts of a model: its config, and the names, types and shapes of its tensors.

Of a model on the hub, only the settings and the heads of the weight files are fetched.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.config import read_json
from exserve.engine.checkpoint.eagle3 import is_eagle3
from exserve.engine.checkpoint.hub import check_has_tokenizer, explain, fetch_headers, list_files
from exserve.engine.checkpoint.locate import parse_model
from exserve.engine.checkpoint.vision import VISION_FILES, read_vision_files
from exserve.engine.checkpoint.weights import Weights
from exserve.engine.models.registry import parse_architecture
from exserve.engine.quantization.gptq import SETTINGS_NAME
from exserve.errors import ModelLoadError


class InspectedModel(NamedTuple):
    checkpoint: Checkpoint
    free_disk: int | None = None
    """Where it would be downloaded to, unless it is here."""


def inspect_weights(model: str) -> InspectedModel:
    """Raise `ModelLoadError` for a model that `exserve serve` would refuse."""
    source = parse_model(model)
    if isinstance(source, Path):
        return InspectedModel(Checkpoint.open(source))
    if cached := _in_cache(*source):
        return cached
    try:
        return _on_hub(*source)
    except ModelLoadError:
        raise
    except Exception as error:
        raise ModelLoadError(explain(error, source[0])) from None


def _in_cache(repo: str, revision: str) -> InspectedModel | None:
    try:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(config, str):
            return None
        return InspectedModel(Checkpoint.open(Path(config).parent))
    except (ModelLoadError, ValueError):  # It is half downloaded, or the name is none of the hub's.
        return None


def _on_hub(repo: str, revision: str) -> InspectedModel:
    commit, names = list_files(repo, revision)
    with TemporaryDirectory() as scratch:
        for name in {"config.json", SETTINGS_NAME, *VISION_FILES}.intersection(names):
            path = hf_hub_download(repo, name, revision=commit, cache_dir=scratch)
        folder = Path(path).parent
        config = read_json(folder / "config.json")
        if is_eagle3(config):
            checkpoint = Checkpoint.of_eagle3(folder, config, fetch_headers(repo, commit, names))
        else:
            check_has_tokenizer(names)
            architecture = parse_architecture(config)
            weights = Weights.detect(folder, config, fetch_headers(repo, commit, names))
            if architecture.decoder:
                weights = weights.renamed(architecture.decoder)
            vision = read_vision_files(folder, config)
            checkpoint = Checkpoint(folder, architecture, weights, frozenset(), b"", vision=vision)
    cache = Path(constants.HF_HUB_CACHE).absolute()
    disk = next(path for path in (cache, *cache.parents) if path.exists())
    return InspectedModel(checkpoint, shutil.disk_usage(disk).free)
