"""Reads a checkpoint's tensors onto a device, for the modules that are being loaded."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import accumulate
from os.path import samestat
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.checkpoint.lora_limits import LoraLimits
from exserve.engine.layers.base import ExpertsConfig, LinearConfig, NormConfig, TensorConfig
from exserve.engine.layers.lora import GetStack, LoraLinear, LoraStacks
from exserve.engine.layers.mlp import MLP, MLPConfig
from exserve.engine.layers.rope import Rope
from exserve.engine.parallel.collectives import ALONE, Group
from exserve.engine.quantization.base import QuantizedEmbedding, WeightFormat
from exserve.engine.runners.transfer import map_to_device
from exserve.errors import ModelLoadError
from exserve.kernels import reference
from exserve.kernels.backend import Backend
from exserve.kernels.linear import Linear, UnfusedLinear, tied_linear
from exserve.kernels.metadata import RMSNorm
from exserve.kernels.moe.interface import Expert

StoredMatrix = tuple[str, Any]
"""A module, and a matrix of it as its format reads it."""


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        device: torch.device,
        dtype: torch.dtype,
        context_len: int,
        lora_limits: LoraLimits | None = None,
        group: Group = ALONE,
    ) -> None:
        self.group = group
        self.backend, self.device, self.dtype = backend, device, dtype
        self.context_len = context_len
        self.offloads_embeddings = False
        self.weights = checkpoint.weights
        self.cos_sin_cache = cache(self._cos_sin_cache)
        self._files = {path: safe_open(path, "pt") for path in checkpoint.files}
        self._stats = {path: path.stat() for path in checkpoint.files}
        self.loras = LoraStacks(lora_limits or LoraLimits(), device, dtype)

    def without_adapters(self) -> Self:
        """For modules that no adapter may change."""
        plain = copy(self)
        plain.loras = LoraStacks(LoraLimits(), self.device, self.dtype)
        return plain

    def with_16_bit_activations(self) -> Self:
        """For the head and the last block, whose rounding would reach the logits undamped."""
        exact = copy(self)
        exact.backend = replace(self.backend, activation_bits=16)
        return exact

    def read(self, name: str) -> Tensor:
        """As it is stored."""
        return self._map(name).to(self.device, copy=True)

    def tensor(self, config: TensorConfig) -> Tensor:
        return self.read(config.name).to(self.dtype)

    def floats(self, config: TensorConfig) -> Tensor:
        """In fp32, whatever the model's dtype."""
        return self.read(config.name).float()

    def matrix(self, config: LinearConfig) -> Tensor:
        """Matrices in any formats, as one plain `[outputs, inputs]`."""
        parts = []
        for module, width in zip(config.modules, config.widths, strict=True):
            matrix = self._read_matrix(module, config, self.read)
            parts.append(self.weights.format_of(module).dequantize(matrix)[:width].to(self.dtype))
        return torch.cat(parts).contiguous()

    def bias(self, config: LinearConfig) -> Tensor:
        """That of `matrix`."""
        return self.read(f"{config.modules[0]}.bias")[: config.widths[0]].to(self.dtype)

    def lora_stack(self, config: LinearConfig) -> GetStack:
        """The adapters of `matrix`."""
        return self.loras.stack(config, None, None)

    def when_adapted(self, config: MLPConfig) -> Callable[[], MLP | None]:
        """It is loaded only once one of its matrices has a stack, which may be at any time."""

        def load() -> MLP:
            self._check_files()
            return config.load(self)

        return self.loras.when_adapted((config.gate_up, config.down), load)

    def embedding(self, config: TensorConfig) -> Tensor | QuantizedEmbedding:
        if self.weights.is_packed_embedding(config.name):
            module, size = config.name.removesuffix(".weight"), config.shape[1]
            format_ = self.weights.format_of(module)
            table = format_.read_embedding(module, size, self.read, self.dtype)
            return table.decode() if self.backend.matmul_name == "torch" else table
        if not self.offloads_embeddings:
            return self.tensor(config)
        return map_to_device(self._read_on_host(config.name).to(self.dtype), self.device)

    def norm(self, config: NormConfig) -> RMSNorm:
        weight = self.tensor(config.weight)
        # In fp32: added in 16 bits, the offset would round away most of a small weight.
        return RMSNorm(weight.float() + config.offset if config.offset else weight, config.eps)

    def linear(self, config: LinearConfig, outputs: Sequence[Tensor] | None = None) -> LoraLinear:
        """outputs: which to keep of each of the config's modules, and in what order."""
        linear = self._linear(config, outputs)
        stack = self.loras.stack(config, linear.order, outputs)
        return LoraLinear(linear, stack, self.backend.add_lora)

    def mlp(self, gate_up: LinearConfig, down: LinearConfig) -> tuple[LoraLinear, LoraLinear]:
        """The first's outputs are stored in the order that `down` wants, so none is reordered."""
        second = self.linear(down)
        outputs = None if second.order is None else [second.order] * len(gate_up.modules)
        return self.linear(gate_up, outputs), second

    def head(self, config: LinearConfig, embedding: Tensor | QuantizedEmbedding) -> LoraLinear:
        """Its adapters run in plain torch, which needs no warm-up, unless it is deterministic."""
        linear = self.with_16_bit_activations()._head_linear(config, embedding)
        add_lora = self.backend.add_lora if self.backend.is_deterministic else reference.add_lora
        return LoraLinear(linear, self.loras.stack(config, linear.order, None), add_lora)

    def experts(self, config: ExpertsConfig) -> list[Expert]:
        """They stay on the host, from where the backend uploads and packs them."""
        if not config.is_stacked(self.weights.modules):
            return [self.expert(*config.separate(index)) for index in range(config.num_experts)]
        width, stacks = config.intermediate_size, config.stacked
        gate, up = slice(width), slice(-width, None)
        if config.is_interleaved:
            gate, up = slice(0, None, 2), slice(1, None, 2)
        # One of the two may be square, so the other tells whether they are transposed.
        plain = (each for each in stacks if not self.weights.is_packed(each.name))
        is_transposed = any(self.weights.tensors[each.name].shape != each.shape for each in plain)
        fields: list[list[Any]] = []
        for first, down in zip(stacks[::2], stacks[1::2], strict=True):
            gates, ups = self._unstack(first, is_transposed, gate, up)
            fields += [gates, ups] if config.is_gated else [ups]
            fields += self._unstack(down, is_transposed, slice(None))
        modules = [stacks[0].name] * (1 + config.is_gated) + [stacks[1].name]
        return [
            self._expert(list(zip(modules, each, strict=False)), each[len(modules) :], width)
            for each in zip(*fields, strict=True)
        ]

    def expert(self, gate_up: LinearConfig, down: LinearConfig) -> Expert:
        """One that is stored as an MLP. It stays on the host too."""
        matrices: list[StoredMatrix] = []
        biases: list[Tensor] = []
        for config in gate_up, down:
            modules = self.weights.stored_widths(config)
            for module in modules:
                format_ = self.weights.format_of(module)
                parts = [self._read_matrix(module, config, self._read_on_host)]
                bias = [self._read_on_host(f"{module}.bias")] if config.has_bias else []
                if len(modules) < len(config.modules):
                    halves = torch.arange(modules[module]).chunk(2)
                    parts = [format_.shard(parts[0], half) for half in halves]
                    bias = [each[half] for each in bias for half in halves]
                matrices += [(module, part) for part in parts]
                biases += bias
        return self._expert(matrices, biases, down.num_inputs)

    def _expert(
        self, matrices: Sequence[StoredMatrix], biases: Sequence[Tensor], num_channels: int
    ) -> Expert:
        """From its gate if it has one, up and down, and any biases of those."""
        no_gate: list[Any] = [None] * (3 - len(matrices))
        own = (self.weights.format_of(module).expert_matrix(each) for module, each in matrices)
        return Expert(*no_gate, *own, *no_gate, *biases)

    def _head_linear(self, config: LinearConfig, embedding: Tensor | QuantizedEmbedding) -> Linear:
        if config.modules[0] in self.weights.modules:
            return self._linear(config, None)
        linear = tied_linear(embedding if isinstance(embedding, Tensor) else embedding.decode())
        return wrap(linear, None) if (wrap := self.backend.invariant_linear) else linear

    def _unstack(self, config: TensorConfig, is_transposed: bool, *sides: slice) -> list[list[Any]]:
        """For each of these slices of the outputs, every expert's matrix or bias."""
        if self.weights.is_packed(config.name):
            format_, (count, width, _) = self.weights.format_of(config.name), config.shape
            tall = format_.read(config.name, self.weights.tensors, self._read_on_host)
            outputs = torch.arange(count * width).view(count, width)
            return [[format_.shard(tall, own) for own in outputs[:, side]] for side in sides]
        stack = self._read_on_host(config.name)
        if is_transposed and stack.ndim == 3 and stack.mT.shape == config.shape:
            stack = stack.mT
        return [list(stack[:, side]) for side in sides]

    def _read_matrix(self, module: str, config: LinearConfig, read: Callable[[str], Tensor]) -> Any:
        """One of those that the file stores for `config`."""
        format_, widths = self.weights.format_of(module), self.weights.stored_widths(config)
        matrix = format_.read(module, self.weights.tensors, read)
        return format_.trim(matrix, widths[module], config.num_inputs)

    def _read_on_host(self, name: str) -> Tensor:
        # A copy for the CPU: a mapped file could be replaced while the model is being served.
        return self._map(name).clone() if self.device.type == "cpu" else self._map(name)

    def _check_files(self) -> None:
        """One that was removed or replaced is still mapped as it was, but not one overwritten."""
        for path, then in self._stats.items():
            now = path.stat() if path.exists() else then
            if samestat(now, then) and now.st_mtime_ns != then.st_mtime_ns:
                raise ModelLoadError(f"{path.name} has changed since the model was loaded")

    def _map(self, name: str) -> Tensor:
        stored = self.weights.tensors[name]
        tensor: Tensor = self._files[stored.file].get_tensor(stored.name)
        return tensor

    def _read_for_cutting(self, module: str, config: LinearConfig) -> Any:
        """A plain matrix stays in the mapped file, so that only the part that is kept is read."""
        read = self.read if self.weights.is_packed(module) else self._map
        return self._read_matrix(module, config, read)

    def _read_outputs(self, module: str, config: LinearConfig, outputs: Tensor | None) -> Any:
        if outputs is None:
            return self._read_matrix(module, config, self.read)
        format_, whole = self.weights.format_of(module), self._read_for_cutting(module, config)
        if format_.is_quantized:
            return format_.shard(whole, outputs)
        return format_.shard(whole, outputs.cpu()).to(self.device)

    def _read_bias(self, module: str, matrix: Any, outputs: Tensor | None = None) -> Tensor:
        """As wide as `matrix`, since a file may pad the two differently."""
        bias = self.read(f"{module}.bias").to(self.dtype)
        if outputs is not None:
            return bias[outputs]
        width = self.weights.format_of(module).num_outputs(matrix)
        return functional.pad(bias, (0, width - len(bias)))

    def _linear(self, config: LinearConfig, outputs: Sequence[Tensor] | None) -> Linear:
        modules = list(self.weights.stored_widths(config))
        if outputs and len(modules) < len(config.modules):
            starts = zip(outputs, accumulate(config.widths, initial=0), strict=False)
            outputs = [torch.cat([own + start for own, start in starts])]
        formats = [self.weights.format_of(module) for module in modules]
        matrices, biases = [], []
        for index, module in enumerate(modules):
            own = outputs[index] if outputs else None
            matrices.append(self._read_outputs(module, config, own))
            if config.has_bias:
                biases.append(self._read_bias(module, matrices[-1], own))
        bias = torch.cat(biases) if biases else None
        if wrap := self.backend.invariant_linear:
            return wrap(self._fuse(formats, matrices, None), bias)
        return self._fuse(formats, matrices, bias)

    def _fuse(
        self, formats: Sequence[WeightFormat[Any]], matrices: Sequence[Any], bias: Tensor | None
    ) -> Linear:
        if len({each.name if each.is_quantized else None for each in formats}) == 1:
            return formats[0].make_linear(matrices, bias, self.backend, self.dtype)
        linears = [
            format_.make_linear([matrix], None, self.backend, self.dtype)
            for format_, matrix in zip(formats, matrices, strict=True)
        ]
        return UnfusedLinear(linears, bias, self.backend.reorder)

    def _cos_sin_cache(self, rope: Rope) -> Tensor:
        return rope.cos_sin_cache(self.context_len).to(self.device)
