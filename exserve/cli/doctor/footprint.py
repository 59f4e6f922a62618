"""The limits that an engine would choose, by its own arithmetic, with nothing loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from exserve.cli.doctor.weights import InspectedModel
from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.kv_cache.full_attention import FullAttentionSpec
from exserve.engine.kv_cache.storage import KVCacheLayout
from exserve.engine.layers.base import LinearConfig, TensorConfig
from exserve.engine.loading import (
    choose_backend,
    choose_dtype,
    choose_runner,
    choose_vision,
    draft_config,
)
from exserve.engine.models.architecture import Architecture
from exserve.engine.models.exllamav2.selection import needs_exllamav2, split_layers
from exserve.engine.parallel.sharding import rank_share
from exserve.engine.quantization.base import FLOATS
from exserve.engine.runners.base import EngineLimits
from exserve.engine.runners.memory import (
    Memory,
    Savings,
    choose_context_len,
    limits_within,
)
from exserve.engine.vision.base import NoVisionError, Vision
from exserve.engine.vision.tower import activation_bytes
from exserve.kernels.backend import Backend


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    model: InspectedModel
    on_cpu: bool
    draft: InspectedModel | None = None
    adapters: Sequence[LoraAdapter] = ()

    def __post_init__(self) -> None:
        draft = self.draft.checkpoint if self.draft else None
        checkpoint = self.model.checkpoint.with_draft(draft, self.config).with_settings(self.config)
        object.__setattr__(self, "model", self.model._replace(checkpoint=checkpoint))

    @property
    def dtype(self) -> torch.dtype:
        checkpoint = self.model.checkpoint
        if needs_exllamav2(checkpoint, self.config, self.on_cpu):
            return torch.float16
        return choose_dtype(checkpoint, self.config, self._device)

    @cached_property
    def vision(self) -> Vision | None:
        """Present if the engine would load a vision tower."""
        try:
            return choose_vision(self.model.checkpoint, self.config, self.on_cpu)
        except NoVisionError:
            return None

    @property
    def tower_bytes(self) -> int:
        """Its weights and, on a GPU, the room that is kept for the largest image."""
        if self.vision is None:
            return 0
        room = 0 if self.on_cpu else activation_bytes(self.vision, self.config, self.dtype)
        return self.vision.num_weights * self.dtype.itemsize + room

    @property
    def weight_bytes(self) -> int:
        """Of one rank, with LoRA slots. In float32, and on the CPU, matrices are dequantized."""
        checkpoint, itemsize = self.model.checkpoint, self.dtype.itemsize
        weights, decoder = checkpoint.weights, checkpoint.architecture.decoder
        if decoder is None:
            rounded = online.stored_names if (online := weights.online_format) else frozenset()
            stays_plain = self.on_cpu or self.dtype == torch.float32
            return sum(
                each.num_elements * itemsize
                if each.dtype in FLOATS and (stays_plain or each.name not in rounded)
                else weights.loaded_bytes(name)
                for name, each in weights.tensors.items()
            )
        slots = LoraLimits.choose(checkpoint, self.config, self.adapters)
        total = itemsize * sum(
            slots.stack_size(each) * (each.num_inputs + sum(each.widths))
            for each in decoder.linears
        )
        for weight in weights.declared(decoder):
            total += self._own(weight, self._whole_bytes(weight, itemsize))
        ropes = {getattr(block.module, "rope", None) for block in decoder.blocks}
        if decoder.draft_head:
            ropes.add(decoder.draft_head.attention.rope)
        context_len = choose_context_len(checkpoint.architecture, self.config)
        return total + sum(4 * rope.size * context_len for rope in ropes if rope)

    def savings(self, memory: Memory) -> Savings:
        checkpoint = self.model.checkpoint
        is_native = choose_runner(checkpoint, self.config, self.on_cpu) == "native"
        is_packed = is_native and not self.on_cpu and checkpoint.architecture.decoder
        return Savings.choose(checkpoint, self.config, memory) if is_packed else Savings()

    def device_bytes(self, memory: Memory) -> int:
        """`weight_bytes`, less what the engine would save on a device with this memory."""
        checkpoint, savings = self.model.checkpoint, self.savings(memory)
        weights, decoder = checkpoint.weights, checkpoint.architecture.decoder
        total = self.weight_bytes
        if decoder and savings.offloads_embeddings:
            total -= math.prod(decoder.embedding.shape) * self.dtype.itemsize
        if decoder and savings.is_compact and self.dtype != torch.float32:
            for linear in decoder.linears:
                for module in weights.modules.intersection(weights.stored_widths(linear)):
                    format_ = weights.format_of(module)
                    total -= self._own(linear, format_.device_bytes(module, weights.tensors))
                    total += self._own(linear, format_.compact_bytes(module, weights.tensors))
        return total

    def page_bytes(self) -> int:
        return sum(self._layout().page_bytes.values())

    def limits(self, memories: Sequence[Memory]) -> EngineLimits:
        """Of each device before the load. Raise the `ModelLoadError` that the engine would."""
        architecture = self._architecture
        first, *others = memories
        memories = [_after(first, self._draft_bytes(first) + self.tower_bytes), *others]
        num_layers = len(architecture.kv_cache_specs)
        runs = [range(num_layers)] * len(memories)
        if self.config.tensor_parallel == 1:
            runs = split_layers(num_layers, [memory.free for memory in memories])
        weight_bytes, page_bytes = (
            self.device_bytes(memories[0]),
            self.page_bytes(),
        )
        devices = [
            (
                _after(memory, weight_bytes * len(run) // num_layers),
                page_bytes * len(run) // num_layers,
            )
            for memory, run in zip(memories, runs, strict=True)
        ]
        groups = self._layout().groups
        kernels = self._backend(), self.dtype
        block_size = self.vision.block_size if self.vision else 0
        return limits_within(
            devices, architecture, groups, self.config, *kernels, self.on_cpu, block_size
        )

    def _whole_bytes(self, weight: TensorConfig | LinearConfig, itemsize: int) -> int:
        if isinstance(weight, TensorConfig):
            return math.prod(weight.shape) * itemsize
        weights, biases = self.model.checkpoint.weights, weight.has_bias * sum(weight.widths)
        if weight.is_raw or self.on_cpu or itemsize == 4:
            return (biases + sum(weight.widths) * weight.num_inputs) * itemsize
        return biases * itemsize + sum(
            weights.format_of(module).device_bytes(module, weights.tensors)
            for module in weights.stored_widths(weight)
        )

    def _own(self, weight: TensorConfig | LinearConfig, num_bytes: int) -> int:
        weights = self.model.checkpoint.weights
        return round(num_bytes * rank_share(weights, weight, self.config.tensor_parallel))

    @property
    def _architecture(self) -> Architecture:
        return self.model.checkpoint.architecture.per_rank(self.config.tensor_parallel)

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu" if self.on_cpu else "cuda")

    def _backend(self) -> Backend:
        config = self.config
        if not self.on_cpu:  # Choosing others would import their libraries.
            config = config.model_copy(update={"matmul": "auto", "attention": "auto"})
        return choose_backend(self.model.checkpoint, config, self._device, self.dtype)

    def _layout(self) -> KVCacheLayout:
        specs = self._architecture.kv_cache_specs
        if needs_exllamav2(self.model.checkpoint, self.config, self.on_cpu):
            # Its windows free no pages.
            heads = (each for each in specs if isinstance(each, FullAttentionSpec))
            specs = [FullAttentionSpec(each.num_kv_heads, each.head_size) for each in heads]
        return KVCacheLayout(specs, [self._device] * len(specs), self._backend(), self.dtype)

    def _draft_bytes(self, memory: Memory) -> int:
        if self.draft is None or self.draft.checkpoint.eagle3 or self.config.speculation is None:
            return 0
        config = draft_config(self.draft.checkpoint, self.config, self.config.speculation)
        draft = Footprint(config, self.draft, self.on_cpu)
        return draft.weight_bytes + draft.limits([memory]).num_pages * draft.page_bytes()


def _after(memory: Memory, num_bytes: int) -> Memory:
    return Memory(memory.free - num_bytes, memory.total, memory.held + num_bytes)
