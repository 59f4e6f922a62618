"""The router in two kernels: a split-K GEMM to fp32 logits, and then scoring and top-k."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.linear import MAX_SPLIT_K
from exserve.kernels.moe.interface import NO_EXPERT, Router
from exserve.kernels.triton_utils import is_hopper, load_partials, num_multiprocessors, pdl_wait

MAX_FEW_TOKENS = 64

_NO_EXPERT, _MAX_SPLIT_K = tl.constexpr(NO_EXPERT), tl.constexpr(MAX_SPLIT_K)
_TAKEN = tl.constexpr(-(2**31) + 1)
"""The lowest key. Experts in a group that lost come next, and then every score."""


def route(
    x: Tensor, router: Router, slot_mapping: Tensor, is_invariant: bool = False
) -> tuple[Tensor, Tensor]:
    routing, (num_tokens, hidden_size), num_logits = router.routing, x.shape, len(router.weight)
    tiled_for = 1 if is_invariant else num_tokens
    tokens, outputs, inputs = (16, 32, 256) if tiled_for <= MAX_FEW_TOKENS else (64, 64, 64)
    grid = triton.cdiv(num_logits, outputs), triton.cdiv(num_tokens, tokens)
    num_splits = max(2 * num_multiprocessors() // (grid[0] * triton.cdiv(tiled_for, tokens)), 1)
    num_splits = min(num_splits, MAX_SPLIT_K, triton.cdiv(hidden_size, inputs))
    logits = x.new_empty(num_splits, num_tokens, num_logits, dtype=torch.float32)
    _router_logits[(*grid, num_splits)](
        x,
        router.weight,
        logits,
        num_tokens,
        hidden_size,
        num_logits,
        tokens,
        outputs,
        inputs,
        launch_pdl=is_hopper(),
    )

    weights = logits.new_empty(routing.num_choices, num_tokens)
    expert_ids = torch.empty_like(weights, dtype=torch.int32)
    num_groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    group_size = routing.num_experts // num_groups
    _top_k[(num_tokens,)](
        logits,
        num_splits,
        router.bias,
        router.correction_bias,
        router.expert_scales,
        slot_mapping,
        weights,
        expert_ids,
        float(routing.scale),
        num_logits,
        num_groups,
        group_size,
        routing.top_groups,
        routing.top_k,
        routing.scoring,
        routing.renormalize,
        routing.shared_expert,
        triton.next_power_of_2(num_groups),
        triton.next_power_of_2(group_size),
        num_warps=1,
        launch_pdl=is_hopper(),
    )
    return weights, expert_ids


@triton.jit(do_not_specialize=["num_tokens"])
def _router_logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    num_tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    outputs, split = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :], tl.program_id(2)
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    is_output, is_token = outputs < LOGITS, tokens < num_tokens
    pdl_wait()
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for step in range(split, tl.cdiv(HIDDEN, INPUTS), tl.num_programs(2)):
        inputs = step * INPUTS + tl.arange(0, INPUTS)
        rows, columns = inputs[:, None], inputs[None, :]
        values = tl.load(x + tokens * HIDDEN + columns, is_token & (columns < HIDDEN), 0.0)
        weights = tl.load(weight + outputs * HIDDEN + rows, is_output & (rows < HIDDEN), 0.0)
        total = tl.dot(values, weights, total)
    tl.store(logits + (split * num_tokens + tokens) * LOGITS + outputs, total, is_token & is_output)


@triton.jit(do_not_specialize=["num_splits"])
def _top_k(
    logits: tl.tensor,
    num_splits: tl.tensor,
    bias: tl.tensor,
    correction_bias: tl.tensor,
    expert_scales: tl.tensor,
    slot_mapping: tl.tensor,
    weights: tl.tensor,
    expert_ids: tl.tensor,
    scale: tl.tensor,
    LOGITS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One warp for each token, which holds its scores as [groups, experts]."""
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    token, num_tokens = tl.program_id(0), tl.num_programs(0)
    groups, members = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    experts, inside = groups * GROUP_SIZE + members, (groups < GROUPS) & (members < GROUP_SIZE)
    is_padding = tl.load(slot_mapping + token) < 0
    logits += token * LOGITS
    pdl_wait()
    ranked = load_partials(logits + experts, inside, num_splits, LOGITS)
    shared_weight = 1.0
    if SHARED == "gated":
        splits = tl.arange(0, _MAX_SPLIT_K)
        gate = tl.sum(
            tl.load(logits + splits * num_tokens * LOGITS + EXPERTS, splits < num_splits, 0.0)
        )
        shared_weight = tl.sigmoid(gate if bias is None else gate + tl.load(bias + EXPERTS))
    if bias is not None:
        ranked += tl.load(bias + experts, inside, 0.0)
    ranked = tl.where(inside, ranked, -float("inf"))
    if SCORING == "softmax":
        scores = tl.exp(ranked - tl.max(ranked))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(ranked)
    if correction_bias is not None:
        ranked = scores + tl.load(correction_bias + experts, inside, -float("inf"))
    keys = tl.where(inside, _sort_key(ranked), _TAKEN)
    if GROUPS > 1:
        others = scores if correction_bias is None else ranked
        best, place = tl.max(others, 1, return_indices=True, keep_dims=True)
        best += tl.max(tl.where(members == place, -float("inf"), others), 1, keep_dims=True)
        group_keys = tl.where(groups < GROUPS, _sort_key(best), _TAKEN)
        is_in = _ranks(group_keys, groups, TOP_GROUPS) < TOP_GROUPS
        keys = tl.where(is_in, keys, tl.minimum(keys, _TAKEN + 1))

    ranks = _ranks(keys, groups * BLOCK_SIZE + members, TOP_K)
    is_chosen = ranks < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + experts, inside, 0.0)
    places = ranks * num_tokens + token
    tl.store(weights + places, scores * scale, is_chosen)
    tl.store(expert_ids + places, tl.where(is_padding, _NO_EXPERT, experts), is_chosen)
    if SHARED is not None:
        tl.store(weights + TOP_K * num_tokens + token, shared_weight)
        tl.store(expert_ids + TOP_K * num_tokens + token, tl.where(is_padding, _NO_EXPERT, EXPERTS))


@triton.jit
def _sort_key(x: tl.tensor) -> tl.tensor:
    """An int32 in the same order. Even NaNs have one, so a token always gets distinct experts."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 2)


@triton.jit
def _ranks(keys: tl.tensor, places: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """The rank of each of the TOP greatest keys, and TOP for the rest. A tie goes to the first."""
    ranks = tl.full(keys.shape, TOP, tl.int32)
    for rank in tl.static_range(TOP):
        is_best = places == tl.min(tl.where(keys == tl.max(keys), places, keys.numel))
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, _TAKEN, keys)
    return ranks
