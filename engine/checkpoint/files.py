"""Which of a model's files hold its weights. The same rules serve folders and the hub."""

import re
from collections.abc import Collection
from pathlib import Path

from exserve.engine.checkpoint.settings import read_json
from exserve.errors import ModelLoadError

INDEX_NAME = "model.safetensors.index.json"
USE_ANOTHER = "use an EXL2, GPTQ or plain safetensors model"

# Mistral's second copy of the weights, LoRA adapters, and the EXL2 converter's working files.
_NOT_WEIGHTS = ("consolidated", "adapter_", "cal_data", "hidden_states", "input_states", ".")
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.safetensors")
_OTHER_FORMATS = {
    (".gguf",): "GGUF, which exserve does not load; " + USE_ANOTHER,
    (".bin", ".pt", ".pth"): "pickles, which can run code; convert them to safetensors",
    (".onnx",): "ONNX, which exserve does not load; " + USE_ANOTHER,
    ("consolidated.safetensors",): "in Mistral's own layout; use the transformers layout",
}


def weight_names(names: Collection[str]) -> list[str]:
    return sorted(
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith(_NOT_WEIGHTS)
    )


def explain_no_weights(names: Collection[str]) -> str:
    if "adapter_config.json" in names:
        return "it is a LoRA adapter; serve its base model, and name this under adapters"
    for suffixes, description in _OTHER_FORMATS.items():
        if any(name.endswith(suffixes) for name in names):
            return f"its weights are {description}"
    return "it has no .safetensors weights"


def find_weight_files(folder: Path) -> list[Path]:
    """The folder's weight files, with no shard missing."""
    all_names = [path.name for path in folder.iterdir() if path.is_file()]
    names = weight_names(all_names)
    if not names:
        raise ModelLoadError(explain_no_weights(all_names))
    # Quantized models often keep the index of the model that they were made from.
    indexed = _indexed_names(folder / INDEX_NAME)
    if indexed and indexed <= set(names):
        return [folder / name for name in sorted(indexed)]
    for name in names:
        if missing := set(_sibling_shards(name)) - set(names):
            raise ModelLoadError(f"the shard {min(missing)} is missing; download it again")
    return [folder / name for name in names]


def _indexed_names(index: Path) -> set[str]:
    try:
        weight_map = read_json(index).get("weight_map")
    except (FileNotFoundError, ModelLoadError):
        return set()
    return set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()


def _sibling_shards(name: str) -> list[str]:
    shard = _SHARD.fullmatch(name)
    if shard is None:
        return []
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}.safetensors" for number in numbers]
