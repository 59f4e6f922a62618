"""How many slots a model has for LoRA adapters, and which adapters fit one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from exserve.config import ModelConfig
from exserve.engine.checkpoint.adapter import LoraAdapter
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.layers.base import LinearConfig
from exserve.errors import ModelLoadError

MAX_DEFAULT_SLOTS = 8
MIN_DEFAULT_RANK = 16
RANK_MULTIPLE = 8
"""Tensor cores want rows of whole 16 bytes."""
RANK_STEP = 16
"""What a tensor core sums at once. Slots that start at multiples of it all give the same bits."""


@dataclass(frozen=True)
class LoraLimits:
    num_slots: int = 0
    ranks: Mapping[str, int] = field(default_factory=dict)
    """By module, what a slot has room for."""

    @classmethod
    def choose(
        cls, checkpoint: Checkpoint, config: ModelConfig, adapters: Sequence[LoraAdapter]
    ) -> Self:
        """For a replica that starts with these adapters. Raises if one of them does not fit.

        Each stack costs a step two launches, so unless a setting asks for slots, only the modules
        that these adapters change get one.
        """
        decoder = checkpoint.architecture.decoder
        if decoder is None or not (adapters or config.has_lora_slots):
            return cls()
        ranks: dict[str, int] = {}
        for lora in (lora for adapter in adapters for lora in adapter.loras):
            ranks[lora.module] = max(ranks.get(lora.module, MIN_DEFAULT_RANK), lora.rank)
        if config.max_loras or config.max_lora_rank:
            rank = config.max_lora_rank or max(ranks.values(), default=MIN_DEFAULT_RANK)
            ranks = {module: rank for each in decoder.linears for module in each.modules}
        # The spare slot lets a replacement start while the old adapter's requests finish.
        num_adapters = max(len(adapters), len(config.adapters), 1)
        num_slots = config.max_loras or min(num_adapters + 1, MAX_DEFAULT_SLOTS)
        limits = cls(num_slots, ranks)
        for adapter in adapters:
            if not limits.fits(adapter):
                lora = max(adapter.loras, key=lambda each: each.rank)
                raise ModelLoadError(
                    f"cannot load the adapter {adapter.name!r}: it has rank {lora.rank} on "
                    f"{lora.module!r}, where the model's slots have room for "
                    f"{config.max_lora_rank}; set max_lora_rank to {lora.rank}"
                )
        if config.deterministic:
            return cls(num_slots, {name: rank + -rank % RANK_STEP for name, rank in ranks.items()})
        return limits

    def fits(self, adapter: LoraAdapter) -> bool:
        return all(lora.rank <= self.ranks.get(lora.module, 0) for lora in adapter.loras)

    def __or__(self, other: Self) -> Self:
        """Room for whatever fits either."""
        ranks = {name: max(rank, self.ranks.get(name, 0)) for name, rank in other.ranks.items()}
        return type(self)(max(self.num_slots, other.num_slots), {**self.ranks, **ranks})

    def stack_size(self, linear: LinearConfig) -> int:
        """The ranks of a linear layer's stack, with its padding."""
        num_ranks = self.num_slots * sum(self.ranks.get(module, 0) for module in linear.modules)
        return num_ranks + -num_ranks % RANK_MULTIPLE
