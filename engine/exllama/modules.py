"""Building ExLlamaV2's modules for a checkpoint, and loading them onto their GPUs."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from exllamav2 import ExLlamaV2, ExLlamaV2Config
from exllamav2.device import ExLlamaV2DeviceContext
from exllamav2.linear import ExLlamaV2Linear
from exllamav2.stloader import STFile, cleanup_stfiles

from exserve.engine.checkpoint.folder import Checkpoint
from exserve.engine.exllama.corrections import correct_biases, correct_head_norms, correct_yarn
from exserve.errors import ModelLoadError
from exserve.kernels.exllama import tune

Module = Any
"""One of ExLlamaV2's, which carry no types."""


def build(
    checkpoint: Checkpoint, settings: dict[str, Any], context_len: int, max_tokens: int
) -> ExLlamaV2:
    """The modules, not yet loaded, with scratch space for `max_tokens` at once."""
    config = _read_config(settings)
    config.max_seq_len, config.max_input_len = context_len, max_tokens
    config.no_graphs = True  # The runner captures whole steps.
    config.checkpoint_fused_mlp = False
    config.checkpoint_offset_qzeros = bool(checkpoint.gptq and not checkpoint.gptq.zero_offset)
    correct_head_norms(config)
    # Only the checkpoint's own files: ExLlamaV2 would take every one in the folder.
    config.tensor_file_map = {
        name: path
        for path in map(str, set(checkpoint.files.values()))
        for name in STFile.open(path, config.arch.keymap).get_dict()
    }
    model = ExLlamaV2(config)
    _check_stored(model.modules_dict.values(), config.tensor_file_map)
    return model


def load(
    model: ExLlamaV2, settings: dict[str, Any], places: Sequence[tuple[Module, torch.device]]
) -> None:
    scratch_bytes = max(module.scratch_space_fixed() for module, _ in places)
    model.device_context = {
        index: ExLlamaV2DeviceContext(model, index, scratch_bytes)
        for index in {device.index for _, device in places}
    }
    try:
        for module, device in places:
            with torch.cuda.device(device):
                module.set_device_idx(device.index)
                module.load()
                torch.cuda.synchronize()  # It copies on streams of its own.
        correct_biases(model)
        correct_yarn(model, settings["rope_scaling"])
    except AssertionError as error:
        raise ModelLoadError(f"ExLlamaV2 cannot load {module.key}: {error}") from None
    finally:
        cleanup_stfiles()
    for module in model.modules_dict.values():
        if isinstance(module, ExLlamaV2Linear) and module.is_quant():
            tune(module.q_handle, module.matrix_shape(), torch.device(module.device()))


def _read_config(settings: dict[str, Any]) -> ExLlamaV2Config:
    config = ExLlamaV2Config()
    with TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(settings))
        config.model_dir = scratch
        try:
            config.prepare(no_tensors=True)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ModelLoadError(f"ExLlamaV2 cannot read config.json: {error}") from None
    return config


def _check_stored(modules: Iterable[Module], tensor_names: Iterable[str]) -> None:
    stored = {key for name in tensor_names for key in (name, name.rpartition(".")[0])}
    for module in modules:
        if stored.isdisjoint((module.key, module.alt_key, getattr(module, "f_key", None))):
            raise ModelLoadError(f"The weights lack {module.key}, which config.json calls for")
