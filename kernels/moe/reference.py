"""A mixture of experts in plain torch: what the CPU runs, and what the fast kernels must match."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from exserve.kernels.linear import InvariantWrapper, Linear, dense_linear, sum_partials
from exserve.kernels.metadata import PADDING_SLOT, Activation
from exserve.kernels.moe.interface import NO_EXPERT, Expert, Matrix, Router, shape_of
from exserve.kernels.reference import act_and_mul


def route(x: Tensor, router: Router, slot_mapping: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's fp32 weights and int32 expert ids, both [choices, tokens].

    The shared expert's id follows the routed ones'. `slot_mapping` tells which tokens are padding.
    """
    routing = router.routing
    logits = functional.linear(x.float(), router.weight.float())
    if router.bias is not None:
        logits += router.bias
    logits, gate = logits.tensor_split([routing.num_experts], dim=1)
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    ranked = logits if router.correction_bias is None else scores + router.correction_bias
    if routing.top_groups < routing.num_groups:
        groups = scores if router.correction_bias is None else ranked
        best = groups.unflatten(1, (routing.num_groups, -1)).topk(2).values.sum(2)
        is_out = torch.ones_like(best, dtype=torch.bool)
        is_out.scatter_(1, best.topk(routing.top_groups).indices, False)
        ranked = ranked.masked_fill(
            is_out.repeat_interleave(groups.shape[1] // best.shape[1], 1), -torch.inf
        )
    expert_ids = ranked.topk(routing.top_k).indices
    weights = scores.gather(1, expert_ids)
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= routing.scale
    if router.expert_scales is not None:
        weights *= router.expert_scales[expert_ids]
    if routing.shared_expert:
        expert_ids = functional.pad(expert_ids, (0, 1), value=routing.num_experts)
        weights = functional.pad(weights, (0, 1), value=1)
    if routing.shared_expert == "gated":
        weights[:, -1:] = gate.sigmoid()
    expert_ids[slot_mapping == PADDING_SLOT] = NO_EXPERT
    return weights.T.contiguous(), expert_ids.T.int().contiguous()


class Experts:
    """It decodes quantized weights, and runs one expert at a time."""

    def __init__(
        self,
        routed: Sequence[Expert],
        shared: Expert | None,
        activation: Activation,
        dtype: torch.dtype,
        device: torch.device,
        invariant_linear: InvariantWrapper | None = None,
        activate: Callable[[Tensor, Activation, torch.dtype], Tensor] = act_and_mul,
    ) -> None:
        def linear(size: int, *pairs: tuple[Matrix | None, Tensor | None]) -> Linear:
            weights = [_decode(m)[:size].to(device, dtype) for m, _ in pairs if m is not None]
            biases = [bias[:size].to(device, dtype) for _, bias in pairs if bias is not None]
            bias = torch.cat(biases) if biases else None
            weights = [weight.contiguous() for weight in weights]
            if invariant_linear:
                return invariant_linear(dense_linear(weights, None), bias)
            return dense_linear(weights, bias)

        self._activate, self._activation = activate, activation
        self._linears = [
            (
                linear(
                    shape_of(each.down)[0], (each.gate, each.gate_bias), (each.up, each.up_bias)
                ),
                linear(shape_of(each.up)[0], (each.down, each.down_bias)),
            )
            for each in ([*routed, shared] if shared else routed)
        ]

    def __call__(self, x: Tensor, weights: Tensor, expert_ids: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        sorted_ids, pairs = expert_ids.flatten().sort(stable=True)
        experts, counts = (
            part.tolist() for part in sorted_ids.unique_consecutive(return_counts=True)
        )
        tokens, weights = (pairs % len(x)).split(counts), weights.flatten()[pairs, None]
        for expert, own, weight in zip(experts, tokens, weights.split(counts), strict=True):
            if expert != NO_EXPERT:
                gate_up, down = self._linears[expert]
                hidden = self._activate(gate_up(x[own]), self._activation, x.dtype)
                total.index_add_(0, own, sum_partials(down(hidden)) * weight)
        return total[None]


def _decode(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.decode().T
