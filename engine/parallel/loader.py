"""Reads one rank's shard of a checkpoint.

Plain weights are cut in the mapped file, so only the shard is read. A quantized matrix is cut where
it is repacked: on the device, or for experts on the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from exserve.engine.layers.base import LinearConfig, TensorConfig
from exserve.engine.layers.lora import GetStack, LoraLinear
from exserve.engine.models.loader import Loader, StoredMatrix
from exserve.engine.parallel.collectives import Group
from exserve.engine.parallel.sharding import channel_multiple
from exserve.engine.parallel.splits import Heads, own_indices, split_evenly
from exserve.engine.quantization.base import QuantizedEmbedding
from exserve.kernels.linear import Linear, tied_linear
from exserve.kernels.moe.interface import Expert


class ShardLoader(Loader):
    """Cuts each weight as its config says. One whose config says nothing is replicated.

    A matrix is column-parallel if its outputs are sharded, and row-parallel if its inputs are. The
    second kind gives partial sums, and only rank 0 adds its bias.
    """

    def floats(self, config: TensorConfig) -> Tensor:
        whole = super().floats(config)
        return whole[self._own(config.heads)] if config.heads else whole

    def matrix(self, config: LinearConfig) -> Tensor:
        whole = super().matrix(config)
        axis = [heads for own in config.output_heads for heads in own]
        return whole[self._own(axis)] if axis else whole

    def lora_stack(self, config: LinearConfig) -> GetStack:
        return self.loras.stack(config, None, self._own_outputs(config))

    def linear(self, config: LinearConfig, outputs: Sequence[Tensor] | None = None) -> LoraLinear:
        if config.input_heads:
            run = config.input_heads.own(self.group.rank, self.group.size)
            return self._row_parallel(config, run, may_sort=False)[0]
        return super().linear(config, outputs or self._own_outputs(config))

    def mlp(self, gate_up: LinearConfig, down: LinearConfig) -> tuple[LoraLinear, LoraLinear]:
        """Any channels would do, so under act-order a rank takes whole groups of `down`."""
        modules = [*self.weights.stored_widths(gate_up), *down.modules]
        run = self._runs(modules, down.num_inputs)[self.group.rank]
        second, channels = self._row_parallel(down, run, may_sort=True)
        return self.linear(gate_up, [channels] * len(gate_up.modules)), second

    def _head_linear(self, config: LinearConfig, embedding: Tensor | QuantizedEmbedding) -> Linear:
        (module,), (width,) = config.modules, config.widths
        runs = self._runs(config.modules, width)
        own = runs[self.group.rank]
        if module in self.weights.modules:
            stop = own.stop
            if stop == width:
                stop = self.weights.format_of(module).padded_outputs(width)
            linear = self._linear(config, [self._indices(slice(own.start, stop))])
        elif isinstance(embedding, Tensor):
            linear = tied_linear(embedding[own])
        else:
            linear = tied_linear(embedding.decode()[own].clone())  # A view would keep it all.
        widths = [run.stop - run.start for run in runs]
        return _GatheredLinear(linear, widths, self.group)

    def _expert(
        self, matrices: Sequence[StoredMatrix], biases: Sequence[Tensor], num_channels: int
    ) -> Expert:
        *firsts, (down_module, down) = matrices
        run = self._runs([module for module, _ in matrices], num_channels)[self.group.rank]
        format_ = self.weights.format_of(down_module)
        down, order = format_.sort_inputs(down)
        channels = torch.arange(run.start, run.stop) if order is None else order[run]
        own = [
            (module, self.weights.format_of(module).shard(matrix, channels))
            for module, matrix in firsts
        ]
        own.append((down_module, format_.shard_inputs(down, run)))
        own_biases = [bias[channels] for bias in biases[:-1]]
        if biases and self.group.rank == 0:
            own_biases.append(biases[-1].clone())
        return super()._expert(own, own_biases, len(channels))

    def _read_on_host(self, name: str) -> Tensor:
        """Not a copy, so whatever keeps a part of it must make one."""
        return self._map(name)

    def _row_parallel(
        self, config: LinearConfig, run: slice, may_sort: bool
    ) -> tuple[LoraLinear, Tensor]:
        """And which of the whole matrix's inputs it wants in each column."""
        (module,) = config.modules
        format_, order, bias = self.weights.format_of(module), None, None
        matrix = self._read_for_cutting(module, config)
        if may_sort:
            matrix, order = format_.sort_inputs(matrix)
        matrix = format_.shard_inputs(matrix, run)
        if isinstance(matrix, Tensor):
            matrix = matrix.contiguous().to(self.device)
        if config.has_bias and self.group.rank == 0:
            bias = self._read_bias(module, matrix)
        linear = format_.make_linear([matrix], bias, self.backend, self.dtype)
        inputs = self._indices(run) if order is None else order[run]
        if linear.order is not None:
            inputs = inputs[linear.order]
        stack = self.loras.stack(config, inputs, None)
        return LoraLinear(linear, stack, self.backend.add_lora), inputs

    def _runs(self, modules: Sequence[str], size: int) -> list[slice]:
        return split_evenly(size, channel_multiple(self.weights, modules), self.group.size)

    def _own_outputs(self, config: LinearConfig) -> list[Tensor] | None:
        return [self._own(axis) for axis in config.output_heads] or None

    def _own(self, axis: Sequence[Heads]) -> Tensor:
        return torch.tensor(own_indices(axis, self.group.rank, self.group.size), device=self.device)

    def _indices(self, run: slice) -> Tensor:
        return torch.arange(run.start, run.stop, device=self.device)


class _GatheredLinear:
    """Each rank computes a run of the outputs, and every rank gets them all."""

    def __init__(self, linear: Linear, widths: Sequence[int], group: Group) -> None:
        self.order = linear.order
        self._linear, self._widths, self._group = linear, widths, group

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_gather(self._linear(x), self._widths, x.dtype)
