"""Linear attention in Triton. The kernels find their rows on the device, so graphs can replay them.

A decode step of Gated DeltaNet is one launch, unless its output is reordered. Otherwise the gated
norm is a kernel of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.kernels.linear_attention.common import silu, sum_splits
from exserve.kernels.linear_attention.decode import decode
from exserve.kernels.linear_attention.params import GateProjection, LinearAttentionParams
from exserve.kernels.linear_attention.prefill import prefill
from exserve.kernels.linear_attention.reference import LinearAttentionWeights
from exserve.kernels.metadata import AttentionMetadata
from exserve.kernels.triton_utils import is_hopper, pdl_wait

MAX_FUSED_GATE_TOKENS = 32
"""Past this, each token reading the gates' weights for itself costs as much as a GEMM."""


def linear_attention(
    projected: Tensor,
    gates: Tensor | GateProjection,
    weights: LinearAttentionWeights,
    cache: Tensor,
    batch: AttentionMetadata,
    params: LinearAttentionParams,
    order: Tensor | None,
    dtype: torch.dtype,
    is_invariant: bool = False,
) -> Tensor:
    """To be batch-invariant, it runs the recurrent form on every row, and takes summed inputs."""
    num_tokens = projected.shape[1]
    is_few = not batch.num_prefills and num_tokens <= MAX_FUSED_GATE_TOKENS
    if isinstance(gates, GateProjection) and not is_few:
        gates = gates()
    inner = dtype
    if dtype == torch.float16 and not params.is_delta_rule:
        # Mamba2's keys and state are not normalized, and could overflow fp16. TF32 is as precise,
        # but its wider tiles do not fit in shared memory.
        inner = torch.float32 if params.key_size <= 128 else torch.bfloat16
    mixed = projected.new_empty(num_tokens, params.value_width, dtype=inner)
    is_chunked = batch.num_prefills > 0 and not is_invariant
    is_one_launch = params.is_delta_rule and order is None and not is_chunked
    if is_chunked:
        assert isinstance(gates, Tensor)
        # Each input is read once for each tap, so its partials are summed first.
        projected, gates = (x if len(x) == 1 else x.sum(0, True) for x in (projected, gates))
        prefill(projected[0], gates[0], weights, cache, batch, params, mixed)
    if batch.num_decodes or is_invariant:
        decode(projected, gates, weights, cache, batch, params, mixed, is_one_launch, is_invariant)
    if is_one_launch:
        return mixed

    width = params.value_width if order is None else len(order)
    normed = mixed.new_empty(num_tokens, width, dtype=dtype)
    groups = triton.next_power_of_2(params.value_width // params.norm_size)
    size = triton.next_power_of_2(params.norm_size)
    _gated_norm[(num_tokens,)](
        mixed,
        projected,
        len(projected),
        projected.stride(0),
        weights.norm,
        order,
        normed,
        params,
        projected.stride(1),
        groups,
        size,
        width,
        triton.next_power_of_2(width),
        num_warps=min(max(groups * size // 512, 1), 16),
        launch_pdl=is_hopper(),
    )
    return normed


@triton.jit(do_not_specialize=["num_splits"])
def _gated_norm(
    mixed: tl.tensor,
    projected: tl.tensor,
    num_splits: tl.tensor,
    split_stride: tl.tensor,
    norm: tl.tensor,
    order: tl.tensor,
    normed: tl.tensor,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUPS)[:, None], tl.arange(0, SIZE)[None, :]
    columns = groups * P.norm_size + members
    inside = (groups < P.value_width // P.norm_size) & (members < P.norm_size)
    PER_KEY_HEAD: tl.constexpr = P.group * P.value_size // P.norm_size
    z_columns = groups // PER_KEY_HEAD * P.value_stride + groups % PER_KEY_HEAD * P.norm_size
    projected += token * WIDTH + P.z_start + z_columns + members
    weight = tl.load(norm + columns, inside, 0.0)
    if order is not None:
        outputs = tl.arange(0, OUTPUTS)
        sources = tl.load(order + outputs, outputs < NUM_OUTPUTS, 0)
    pdl_wait()
    x = tl.load(mixed + token * P.value_width + columns, inside, 0.0).to(tl.float32)
    gated = x * silu(sum_splits(projected, inside, num_splits, split_stride))
    measured = x if P.is_delta_rule else gated
    scale = tl.rsqrt(tl.sum(measured * measured, 1)[:, None] / P.norm_size + P.eps)
    result = (gated * scale * weight).to(normed.dtype.element_ty)
    normed += token * NUM_OUTPUTS
    if order is None:
        tl.store(normed + columns, result, inside)
    else:
        sources = sources // P.norm_size * SIZE + sources % P.norm_size
        ordered = tl.gather(tl.reshape(result, GROUPS * SIZE), sources, 0)
        tl.store(normed + outputs, ordered, outputs < NUM_OUTPUTS)
