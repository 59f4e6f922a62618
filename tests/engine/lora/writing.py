"""Random adapters in PEFT's format, and the models that they stand for. Neither needs peft."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.loading import load_engine_core
from tests.support.gptq_packer import quantize_folder
from tests.support.tiny import write_decoded_twin, write_tiny_model

PREFIX = "base_model.model."
WEIGHTS = "adapter_model.safetensors"


def write_base(folder, format_, **options):
    """A model's folder, and that of a plain one with the weights that it stands for."""
    base, twin = (
        write_tiny_model(folder / "base", exl2=format_ == "exl2", **options),
        folder / "twin",
    )
    if format_ == "exl2":
        return base, write_decoded_twin(twin, **options)
    if format_ == "gptq":
        # Groups of 48 are filled up on a GPU, so that an order names some inputs twice.
        return quantize_folder(base, twin, act_order="shared", group_size=48), twin
    return base, base


def write_adapter(folder, plain, targets="_proj", rank=4, seed=0, dtype=torch.float32, **config):
    """For the matrices of the model `plain` whose names end in `targets`."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(load_file(plain / "model.safetensors").items()):
        if name.endswith(".weight") and (module := name.removesuffix(".weight")).endswith(targets):
            num_outputs, num_inputs = weight.shape
            a = torch.randn(rank, num_inputs, generator=generator) / num_inputs**0.5
            b = torch.randn(num_outputs, rank, generator=generator) * 0.15 / rank**0.5
            tensors[f"{PREFIX}{module}.lora_A.weight"] = a.to(dtype)
            tensors[f"{PREFIX}{module}.lora_B.weight"] = b.to(dtype)
    folder.mkdir(parents=True)
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def edit_adapter(folder, changes):
    """Replace or add tensors, named without PEFT's prefix. `None` removes one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    tensors |= {PREFIX + name: tensor for name, tensor in changes.items()}
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS)


def write_merged(folder, plain, adapter):
    """`plain`, with an adapter of `write_adapter`'s default scale added to its weights."""
    shutil.copytree(plain, folder)
    weights = {name: each.float() for name, each in load_file(plain / "model.safetensors").items()}
    factors = load_file(adapter / WEIGHTS)
    for name, a in factors.items():
        if ".lora_A." in name:
            change = 2 * factors[name.replace("lora_A", "lora_B")].float() @ a.float()
            merged = name.removeprefix(PREFIX).replace(".lora_A", "")
            weights[merged] = weights[merged] + change
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def open_adapted(folder, adapter_folders, draft=None, ranks=None, **settings):
    """A core, in which the adapters are numbered from 1."""
    checkpoint = Checkpoint.open(folder)
    sources = {f"a{index}": str(each) for index, each in enumerate(adapter_folders)}
    adapters = [LoraAdapter.open(name, source, checkpoint) for name, source in sources.items()]
    settings = {"device": "cpu", "cache_tokens": 4096, "max_batch_size": 8} | settings
    settings.setdefault("activation_bits", 16)  # As in `open_engine_core`.
    config = ModelConfig(model=str(folder), adapters=sources, **settings)
    vocabulary = [b""] * checkpoint.architecture.vocab_size
    draft = draft and Checkpoint.open(draft)
    return load_engine_core(checkpoint, config, vocabulary, draft, adapters=adapters, ranks=ranks)


def add_later(core, folder, adapter_folders, step=None, **settings):
    """Add the last of these to a running core, with slots that have room for them all."""
    checkpoint = Checkpoint.open(folder)
    adapters = [LoraAdapter.open("a", each, checkpoint) for each in adapter_folders]
    slots = LoraLimits.choose(checkpoint, ModelConfig(model="m", **settings), adapters)
    outcome = core.add_adapter(len(adapters), adapters[-1], slots)
    while not outcome.done():
        (step or core.step)()
    outcome.result()
