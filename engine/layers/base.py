"""What every module of a layer declares, and what it is called with.

A module is two classes. Its config is plain data, from which a checkpoint is checked and sized
without torch. `load` turns that into the module itself. Its weights are declared whole, and say
how tensor parallelism shards them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from exserve.engine.kv_cache.spec import KVCacheSpec
from exserve.engine.parallel.splits import Heads
from exserve.kernels.metadata import AttentionMetadata

if TYPE_CHECKING:
    from torch import Tensor

    from exserve.engine.kv_cache.storage import LayerCache
    from exserve.engine.models.loader import Loader


class ImageBlock(NamedTuple):
    """A run of a step's tokens that attend to each other both ways."""

    row: int
    tokens: slice
    end: int
    """The position in its sequence that follows it."""


class ForwardBatch(NamedTuple):
    """A step's tokens. The runner's tensors are int32."""

    token_ids: Tensor  # [tokens]
    adapters: Tensor | None
    """[tokens]: each one's `ScheduledRequest.adapter`, or `None` if all are 0."""
    groups: tuple[AttentionMetadata, ...]
    """For each cache group. They differ only in their page tables and slots."""
    residual: Tensor | None = None
    """fp32 [tokens, hidden], which the decoder sets, for a module that has norms of its own."""
    per_layer_inputs: Tensor | None = None
    """fp32 [tokens, layers, size], which the decoder sets if it has per-layer embeddings."""
    rope_positions: Tensor | None = None
    """M-RoPE: [tokens, frequencies], in a step that holds some of an image."""
    cos_sin: Tensor | None = None
    """From those the decoder makes RoPE's table for this step, with one row for each token."""
    image_blocks: tuple[ImageBlock, ...] = ()


@dataclass(frozen=True)
class TensorConfig:
    """A tensor of floats that is never quantized."""

    name: str
    shape: tuple[int, ...]
    other_shape: tuple[int, ...] | None = None
    """One in which some files store it."""
    heads: tuple[Heads, ...] = ()
    """What its first axis holds, if that is sharded."""
    channels: int = 0
    """Of each expert, if it is a stack of experts."""


@dataclass(frozen=True)
class LinearConfig:
    """Matrices that share an input, and are multiplied as one. They may be in any weight format."""

    modules: tuple[str, ...]
    widths: tuple[int, ...]
    num_inputs: int
    has_bias: bool = False
    fused: str | None = None
    """The name under which a file may store them as one matrix."""
    is_raw: bool = False
    """Whether a module takes it as a plain tensor, as a router does."""
    applies_adapters: bool = False
    """Whether that module then applies LoRA by itself. If not, the matrix takes no adapter."""
    output_heads: tuple[tuple[Heads, ...], ...] = ()
    """If its outputs are sharded by heads: what those of each module hold."""
    input_heads: Heads | None = None
    """If its inputs are."""
    channels: int = 0
    """If it is sharded by an MLP's inner channels or by the vocabulary, how many those are."""

    @classmethod
    def one(cls, module: str, num_outputs: int, num_inputs: int, has_bias: bool = False) -> Self:
        return cls((module,), (num_outputs,), num_inputs, has_bias)


@dataclass(frozen=True)
class ExpertsConfig:
    """A layer's routed experts, which a file stores in one of two layouts.

    Separate, each is an MLP under its number. Stacked, they are two tensors, with gate and up as
    one: `[experts, outputs, inputs]` or its transpose. A quantized format sees such a tensor as one
    tall matrix, of all the experts' outputs in turn.
    """

    module: str
    num_experts: int
    hidden_size: int
    intermediate_size: int
    is_gated: bool = True
    has_bias: bool = False
    is_interleaved: bool = False

    def separate(self, index: int) -> tuple[LinearConfig, LinearConfig]:
        sizes = self.hidden_size, self.intermediate_size
        return mlp_linears(f"{self.module}.{index}", *sizes, self.is_gated, self.has_bias)

    @property
    def stacked(self) -> list[TensorConfig]:
        """Gate and up, down, and then any biases of those."""
        count, hidden, inner = self.num_experts, self.hidden_size, self.intermediate_size
        first = ("gate_up_proj", 2 * inner) if self.is_gated else ("up_proj", inner)
        sizes = (*first, hidden), ("down_proj", hidden, inner)
        matrices = [
            TensorConfig(
                f"{self.module}.{name}",
                (count, outputs, inputs),
                (count, inputs, outputs),
                channels=inner,
            )
            for name, outputs, inputs in sizes
        ]
        biases = [TensorConfig(f"{each.name}_bias", each.shape[:2]) for each in matrices]
        return matrices + biases if self.has_bias else matrices

    def is_stacked(self, modules: Collection[str]) -> bool:
        return self.module in modules or f"{self.module}.down_proj" in modules

    def as_stored(self, modules: Collection[str]) -> Iterator[TensorConfig | LinearConfig]:
        if self.is_stacked(modules):
            yield from self.stacked
        else:
            for index in range(self.num_experts):
                yield from self.separate(index)


Weight = TensorConfig | LinearConfig | ExpertsConfig


def mlp_linears(
    module: str, hidden_size: int, inner_size: int, is_gated: bool, has_bias: bool
) -> tuple[LinearConfig, LinearConfig]:
    """Gate and up, and then down."""
    up, down = f"{module}.up_proj", f"{module}.down_proj"
    if is_gated:
        modules, fused = (f"{module}.gate_proj", up), f"{module}.gate_up_proj"
        first = LinearConfig(modules, (inner_size, inner_size), hidden_size, has_bias, fused)
    else:
        first = LinearConfig.one(up, inner_size, hidden_size, has_bias)
    second = LinearConfig.one(down, hidden_size, inner_size, has_bias)
    return replace(first, channels=inner_size), replace(second, channels=inner_size)


@dataclass(frozen=True)
class NormConfig:
    """An RMSNorm."""

    module: str
    size: int
    eps: float
    offset: float = 0
    """What is added to the stored weight."""

    @property
    def weight(self) -> TensorConfig:
        return TensorConfig(f"{self.module}.weight", (self.size,))


class Module(Protocol):
    """A mixer, such as attention, or a feed-forward module.

    The norms on either side touch every value anyway, so they do two chores for it: they put its
    input in the order that its first matrix wants, and they add up its split-K partial sums.
    """

    @property
    def order(self) -> Tensor | None: ...

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: LayerCache | None) -> Tensor:
        """From `[tokens, hidden]` to `[splits, tokens, hidden]`."""


class ModuleConfig(ABC):
    @property
    def cache(self) -> KVCacheSpec | None:
        return None

    @property
    def cache_owner(self) -> ModuleConfig:
        """Another module, if it reads that one's cache and has none of its own."""
        return self

    @property
    @abstractmethod
    def activation_width(self) -> int:
        """A generous count of the temporary 16-bit numbers that it holds for each token."""

    @property
    def gives_partial_sums(self) -> bool:
        """Whether under tensor parallelism its output is the sum of every rank's."""
        return True

    def with_room_for_drafts(self, count: int) -> Self:
        """In its cache, if that cannot be rewound."""
        return self

    @abstractmethod
    def per_rank(self, num_ranks: int) -> Self:
        """With the sizes that a rank computes and caches. Its `weights` mean nothing."""

    @abstractmethod
    def weights(self) -> Iterator[Weight]: ...

    @abstractmethod
    def load(self, loader: Loader) -> Module: ...


@dataclass(frozen=True)
class BlockConfig:
    """A residual block: `x + post_norm(module(norm(x)))`."""

    norm: NormConfig | None
    module: ModuleConfig
    post_norm: NormConfig | None = None
    residual_scale: TensorConfig | None = None
    """A number that multiplies that whole sum. It needs a `post_norm`, as does the block before one
    that has no `norm`."""

    def weights(self) -> Iterator[Weight]:
        if self.norm:
            yield self.norm.weight
        yield from self.module.weights()
        if self.post_norm:
            yield self.post_norm.weight
        if self.residual_scale:
            yield self.residual_scale


class LayerConfig(NamedTuple):
    mixer: BlockConfig | None
    feed_forward: BlockConfig | None
    extra: BlockConfig | None = None
