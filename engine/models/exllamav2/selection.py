"""When ExLlamaV2's modules run a model, what they refuse, and how they are spread over GPUs."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch

from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.files import StoredTensor
from exserve.engine.quantization.gptq import values_per_word
from exserve.errors import ModelLoadError

if TYPE_CHECKING:
    from exserve.engine.models.exllamav2.model import ExllamaModel

_FORMATS = ("EXL2", "GPTQ", "plain")
_PLAIN_ONLY = ("qkv_proj", "gate_up_proj", "c_attn", "wqkv", "Wqkv", "gate")
"""Fused matrices, and the router of a mixture of experts."""
_LEAST_GROUP_SIZE = 32


def needs_exllamav2(checkpoint: Checkpoint, config: ModelConfig, on_cpu: bool) -> bool:
    """A model that both fallbacks know goes to ExLlamaV2's modules wherever they can run it."""
    architecture = checkpoint.architecture
    if config.runner == "exllamav2" or config.gpus_per_replica > 1:
        return True
    if config.runner != "auto" or architecture.decoder or "exllamav2" not in architecture.fallbacks:
        return False
    can_read = not config.quantize and not _unreadable_format(checkpoint)
    can_run = can_read and not on_cpu and find_spec("exllamav2") is not None
    return can_run or "transformers" not in architecture.fallbacks


def check_settings(config: ModelConfig) -> None:
    if config.has_lora_slots:
        raise refusal("which take no adapters: merge one into the weights, and leave adapters out")
    if config.dtype not in ("auto", "float16"):
        raise refusal("which compute in float16: set dtype to auto")
    if config.activation_bits == 8:
        raise refusal("which have no 8-bit activations: leave activation_bits out")
    if config.matmul == "triton":
        raise refusal("which multiply with their own kernels: set matmul to auto")


def load_exllama_model(checkpoint: Checkpoint, config: ModelConfig) -> "ExllamaModel":
    check_settings(config)
    if find_spec("exllamav2") is None:
        raise refusal(
            "which are not installed: on a machine with an NVIDIA GPU, run "
            "`pip install exllamav2==0.3.2`"
        )
    num_gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if not num_gpus:
        raise refusal("which need an NVIDIA GPU: serve it where there is one")
    if num_gpus < (num_wanted := config.gpus_per_replica):
        raise refusal(f"over {num_wanted} GPUs, but sees {num_gpus}: lower gpus_per_replica")
    from exserve.engine.models.exllamav2.model import ExllamaModel

    return ExllamaModel(checkpoint, config, [torch.device("cuda", i) for i in range(num_wanted)])


def refusal(reason: str) -> ModelLoadError:
    return ModelLoadError(f"This model runs on ExLlamaV2's modules, {reason}")


def check_checkpoint(checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
    """`settings` are respelt."""
    if settings["architectures"] == ["Qwen3MoeForCausalLM"] and not settings.get("norm_topk_prob"):
        raise refusal("which make the experts' weights sum to 1: use a model with norm_topk_prob")
    if name := _unreadable_format(checkpoint):
        raise refusal(f"which cannot read weights that are {name}: use EXL2 or 4-bit GPTQ")
    weights, decoder = checkpoint.weights, checkpoint.architecture.decoder
    for linear in decoder.linears if decoder else ():
        if len({weights.format_of(module).name for module in weights.stored_widths(linear)}) > 1:
            raise refusal(f"which need one format for {' and '.join(linear.modules)}")
    _check_gptq(weights.tensors)


def _unreadable_format(checkpoint: Checkpoint) -> str | None:
    weights = checkpoint.weights
    if any(values_per_word(module, weights.tensors) == 4 for module in weights.modules):
        return "8-bit GPTQ"
    return next((each.name for each in weights.formats if each.name not in _FORMATS), None)


def _check_gptq(tensors: Mapping[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part != "qweight":
            continue
        if module.rpartition(".")[2] in _PLAIN_ONLY:
            raise refusal(f"which cannot read {module} as GPTQ: use an EXL2 or a plain model")
        scales = tensors.get(f"{module}.scales")
        if scales and not _has_usual_groups(8 * tensor.shape[0], scales.shape[0]):
            raise refusal(
                "whose GPTQ groups must be 32, 64, 128 or a larger power of two: use a model with "
                "such a group_size"
            )


def _has_usual_groups(num_inputs: int, num_groups: int) -> bool:
    """ExLlamaV2 takes a group to be the least power of two that lets them cover the inputs."""
    size = 1 << (-(-num_inputs // max(num_groups, 1)) - 1).bit_length()
    return size >= _LEAST_GROUP_SIZE and -(-num_inputs // size) == num_groups


def split_layers(num_layers: int, rooms: Sequence[float]) -> list[range]:
    """A run of at least one layer for each device, in proportion to the bytes that it has left.

    A layer's weights and its part of the cache stay together, so all devices fill up at once.
    """
    if num_layers < len(rooms):
        raise ModelLoadError(f"The model has only {num_layers} layers: lower gpus_per_replica")
    counts = [1] * len(rooms)
    for _ in range(num_layers - len(rooms)):
        counts[max(range(len(rooms)), key=lambda index: rooms[index] / (counts[index] + 1))] += 1
    bounds = (sum(counts[:index]) for index in range(len(rooms) + 1))
    return [range(*pair) for pair in pairwise(bounds)]
