"""A mixture of experts (MoE): a router sends each token to a few of many MLPs.

Routing and the grouped GEMMs run on the device with no wait for the host, so a CUDA graph holds
them. Each of a token's experts gives one partial sum, and the next norm adds them up.

Under tensor parallelism every rank routes alike, and holds some channels of every expert.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from exserve.engine.checkpoint.config import unsupported
from exserve.engine.layers.base import (
    ExpertsConfig,
    ForwardBatch,
    LinearConfig,
    ModuleConfig,
    TensorConfig,
    Weight,
)
from exserve.engine.layers.mlp import MLPConfig
from exserve.kernels.metadata import Activation
from exserve.kernels.moe.routing import Routing

if TYPE_CHECKING:
    from torch import Tensor

    from exserve.engine.kv_cache.storage import LayerCache
    from exserve.engine.models.loader import Loader


@dataclass(frozen=True)
class MoEConfig(ModuleConfig):
    module: str
    hidden_size: int
    intermediate_size: int
    activation: Activation
    routing: Routing
    shared_expert: MLPConfig | None = None
    """Present if `routing` has one."""
    router_name: str = "gate"
    has_bias: bool = False
    """Of the router and the routed experts."""
    has_correction_bias: bool = False
    """DeepSeek's, which changes the choice of experts and not their weights."""
    expert_scales: TensorConfig | None = None
    """Gemma's, which multiply the weights of the chosen experts."""
    is_interleaved: bool = False
    """Whether the outputs of gate and up alternate in a stacked tensor."""
    latent_size: int | None = None
    """Nemotron's latent MoE: the routed experts work on a projection of the token, of this size."""

    def __post_init__(self) -> None:
        assert bool(self.shared_expert) == bool(self.routing.shared_expert)
        count, top_k = self.routing.num_experts, self.routing.top_k
        groups, top_groups = self.routing.num_groups, self.routing.top_groups
        if not 0 < top_groups <= groups or count % groups or (groups > 1 and count < 2 * groups):
            raise unsupported(
                f"topk_group {top_groups} of n_group {groups} for {count} experts",
                "equal groups of two or more",
            )
        most = count // groups * top_groups
        if not 0 < top_k <= most:
            raise unsupported(f"{top_k} experts for each token", f"from 1 to {most}")

    @property
    def activation_width(self) -> int:
        routed = self.routing.num_choices * (4 * self.hidden_size + 4 * self.intermediate_size)
        shared = self.shared_expert.activation_width if self.shared_expert else 0
        return routed + shared + 2 * self.routing.num_experts

    @property
    def router(self) -> list[LinearConfig]:
        """Its rows: one for each routed expert, and then the shared expert's gate if it has one."""
        rows = {self.router_name: self.routing.num_experts}
        if self.routing.shared_expert == "gated":
            rows["shared_expert_gate"] = 1
        return [
            LinearConfig(
                (f"{self.module}.{name}",), (count,), self.hidden_size, self.has_bias, is_raw=True
            )
            for name, count in rows.items()
        ]

    @property
    def correction_bias(self) -> TensorConfig:
        name = f"{self.module}.{self.router_name}.e_score_correction_bias"
        return TensorConfig(name, (self.routing.num_experts,))

    @property
    def experts(self) -> ExpertsConfig:
        return ExpertsConfig(
            f"{self.module}.experts",
            self.routing.num_experts,
            self.latent_size or self.hidden_size,
            self.intermediate_size,
            self.activation != "relu2",
            self.has_bias,
            self.is_interleaved,
        )

    @property
    def latent_projections(self) -> list[LinearConfig]:
        """Into the experts' space, and back."""
        if not self.latent_size:
            return []
        return [
            LinearConfig.one(f"{self.module}.fc1_latent_proj", self.latent_size, self.hidden_size),
            LinearConfig.one(f"{self.module}.fc2_latent_proj", self.hidden_size, self.latent_size),
        ]

    def per_rank(self, num_ranks: int) -> Self:
        size = -(-self.intermediate_size // num_ranks)
        shared = self.shared_expert.per_rank(num_ranks) if self.shared_expert else None
        return replace(self, intermediate_size=size, shared_expert=shared)

    def weights(self) -> Iterator[Weight]:
        yield from self.router + self.latent_projections
        yield self.experts
        if self.has_correction_bias:
            yield self.correction_bias
        if self.expert_scales:
            yield self.expert_scales
        if self.shared_expert:
            yield from self.shared_expert.weights()

    def load(self, loader: Loader) -> MoE:
        return MoE(self, loader)


class MoE:
    order = None

    def __init__(self, config: MoEConfig, loader: Loader) -> None:
        import torch

        from exserve.kernels.moe.interface import Router

        self._backend = loader.backend
        self._router = Router(
            config.routing,
            torch.cat([loader.matrix(rows) for rows in config.router]),
            torch.cat([loader.bias(rows) for rows in config.router]) if config.has_bias else None,
            loader.floats(config.correction_bias) if config.has_correction_bias else None,
            loader.floats(config.expert_scales) if config.expert_scales else None,
        )
        self._latent = [loader.linear(each) for each in config.latent_projections]
        # The grouped GEMM takes the shared expert too, unless that has an adapter or another input.
        self._shared, self._adapted_copy, grouped = None, None, None
        if shared := config.shared_expert:
            is_adapted = loader.loras.adapts(shared.gate_up, shared.down)
            # Deterministic replicas must agree, whether or not they started with that adapter.
            if self._latent or (is_adapted and not loader.backend.is_deterministic):
                self._shared = shared.load(loader)
            else:
                grouped = loader.expert(shared.gate_up, shared.down)
                self._adapted_copy = loader.when_adapted(shared)
        self._experts = loader.backend.experts(
            loader.experts(config.experts), grouped, config.activation, loader.dtype, loader.device
        )

    def __call__(
        self,
        x: Tensor,
        batch: ForwardBatch,
        cache: LayerCache | None = None,
        router_input: Tensor | None = None,
    ) -> Tensor:
        import torch

        ops, slots = self._backend, batch.groups[0].slot_mapping
        weights, ids = ops.route(x if router_input is None else router_input, self._router, slots)
        if mlp := self._shared:
            shared = mlp(ops.reorder(x, mlp.order), batch) * weights[-1, :, None]
            weights, ids = weights[:-1], ids[:-1]
        elif batch.adapters is not None and (mlp := self._adapted_copy and self._adapted_copy()):
            shared = mlp(ops.reorder(x, mlp.order), batch) * weights[-1, :, None]
            shared.masked_fill_(batch.adapters[:, None] == 0, 0)
            weights[-1].masked_fill_(batch.adapters != 0, 0)
        else:
            return self._routed(x, weights, ids, batch)
        return torch.cat([self._routed(x, weights, ids, batch), shared])

    def _routed(self, x: Tensor, weights: Tensor, ids: Tensor, batch: ForwardBatch) -> Tensor:
        if not self._latent:
            return self._experts(x, weights, ids)
        reorder, (project, restore) = self._backend.reorder, self._latent
        x = project(reorder(x, project.order), batch.adapters).sum(0).to(x.dtype)
        x = self._experts(x, weights, ids).sum(0).to(x.dtype)
        return restore(reorder(x, restore.order), batch.adapters)
