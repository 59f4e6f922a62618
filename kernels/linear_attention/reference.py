"""Linear attention in plain torch: what the CPU runs, and what the Triton kernels must match."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from exserve.kernels.linear import sum_partials
from exserve.kernels.linear_attention.params import GateProjection, LinearAttentionParams
from exserve.kernels.metadata import AttentionMetadata

CHUNK = 64
L2_EPS = 1e-6


class LinearAttentionWeights(NamedTuple):
    """All are fp32 and contiguous. The channels are the queries', the keys' and the values'."""

    conv: Tensor  # [conv size, channels], the oldest token's first
    conv_bias: Tensor | None  # [channels]
    decay_rate: Tensor  # [heads]: -exp(A_log)
    dt_bias: Tensor  # [heads]
    skip: Tensor | None  # [heads]: Mamba2's D
    norm: Tensor  # [heads * value size]

    @classmethod
    def of(cls, stored: Mapping[str, Tensor], p: LinearAttentionParams) -> Self:
        """From a mixer's tensors, by their names in transformers."""

        def by_channel(name: str) -> Tensor:
            if p.is_delta_rule:
                return stored[name].float()
            values, keys, queries = stored[name].split([p.value_width, p.key_width, p.key_width])
            return torch.cat([queries, keys, values]).float()

        return cls(
            conv=by_channel("conv1d.weight").flatten(1).T.contiguous(),
            conv_bias=by_channel("conv1d.bias") if "conv1d.bias" in stored else None,
            decay_rate=-stored["A_log"].float().exp(),
            dt_bias=stored["dt_bias"].float(),
            skip=None if p.is_delta_rule else stored["D"].float(),
            norm=stored["norm.weight"].float().repeat(p.num_heads if p.is_delta_rule else 1),
        )


class _Update(NamedTuple):
    """What a chunk's tokens do to the matrices."""

    decay: Tensor  # [heads, 1, 1]
    keys: Tensor  # [heads, tokens, key size]
    values: Tensor  # [heads, tokens, value size]

    def apply(self, matrices: Tensor) -> Tensor:
        """One token's is applied without BLAS, whose bits would depend on where it is stored."""
        if self.keys.shape[1] == 1:
            return (self.decay * matrices).addcmul_(self.keys.mT, self.values)
        return (self.decay * matrices).baddbmm_(self.keys.mT, self.values)


def linear_attention(
    projected: Tensor,
    gates: Tensor | GateProjection,
    weights: LinearAttentionWeights,
    cache: Tensor,
    batch: AttentionMetadata,
    params: LinearAttentionParams,
    order: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """All between a layer's input and output projections. Returns [tokens, value width], in order.

    projected, gates: [splits, tokens, columns], with the columns that `params` describes.
    cache: fp32 [pages, state size]. Pages are never zeroed: a row at position 0 ignores its own.
    batch.page_table: [rows, 4] of page, whether it is a draft, snapshot page and snapshot offset.
    The state after `offset` tokens, unless that is 0, is also written to the snapshot page. A draft
    continues from the row of one token before it, and a later row may start after any of them.
    """
    p = params
    gates = gates() if isinstance(gates, GateProjection) else gates
    projected, gates = sum_partials(projected).float(), sum_partials(gates).float()
    value_run = p.group * p.value_size
    inputs = torch.cat(
        [
            _columns(projected, p.query_start, p.key_stride, p.key_size, p),
            _columns(projected, p.key_start, p.key_stride, p.key_size, p),
            _columns(projected, p.value_start, p.value_stride, value_run, p),
        ],
        dim=1,
    )
    dt = _columns(gates, p.dt_start, p.gate_stride, p.group, p)
    dt = functional.softplus(dt + weights.dt_bias)
    beta = _columns(gates, 0, p.gate_stride, p.group, p).sigmoid() if p.is_delta_rule else dt
    log_decay = dt * weights.decay_rate

    output = inputs.new_zeros(len(inputs), p.num_heads, p.value_size)
    starts, lengths = batch.cu_seqlens_q.tolist(), batch.seq_lens.tolist()
    for row, (page, is_draft, snapshot, offset) in enumerate(batch.page_table.tolist()):
        first, end = starts[row], starts[row + 1]
        if first == end:
            break
        shift = lengths[row] - end  # From a token's index to its position.
        if not (is_draft and row):
            matrices, history = read_state(cache[page], first + shift, p)
        stops = [(first + offset, snapshot)] if offset else []
        for stop, target in [*stops, (end, page)]:
            for start in range(first, stop, CHUNK):
                tokens = slice(start, min(start + CHUNK, stop))
                window = torch.cat([history, inputs[tokens]])
                history = window[tokens.stop - start :]
                q, k, v = _convolve(window, weights, p)
                own_gates = beta[tokens].T, log_decay[tokens].T
                mixed, update = _chunk(q, k, v, *own_gates, matrices, p)
                matrices = update.apply(matrices)
                if weights.skip is not None:
                    mixed += weights.skip[:, None, None] * v
                output[tokens] = mixed.transpose(0, 1)
            if is_draft:
                _note_draft(cache[target], update, history[-1:], first + shift, p)
            else:
                _write(cache[target], matrices, history, stop + shift, p)
            first = stop

    z = _columns(projected, p.z_start, p.value_stride, value_run, p)
    normed = _gated_norm(output.flatten(1), z, weights.norm, p).to(dtype)
    return normed if order is None else normed[:, order]


def _columns(x: Tensor, start: int, stride: int, size: int, p: LinearAttentionParams) -> Tensor:
    """`size` columns for each key head, side by side."""
    return x[:, start:].unfold(1, size, stride)[:, : p.num_key_heads].flatten(1)


def read_state(page: Tensor, position: int, p: LinearAttentionParams) -> tuple[Tensor, Tensor]:
    """The matrices [heads, key size, value size], and the last inputs [conv size - 1, channels]."""
    heads = _heads(page if position else page.new_zeros(p.state_size), p)
    num_accepted = position - int(heads[0, p.lengths_start]) if p.max_drafts else 0
    matrices = _matrices(heads, p)
    for index in range(int(heads[0, p.counts_start]) + num_accepted):
        matrices = _pending(heads, index, p).apply(matrices)
    q, k, v = _inputs(heads, num_accepted, p.conv_size - 1, p)
    return matrices, torch.cat([part.flatten(1) for part in (q[:, :, 0], k[:, :, 0], v)], dim=1)


def _write(
    page: Tensor, matrices: Tensor, history: Tensor, length: int, p: LinearAttentionParams
) -> None:
    heads = _heads(page, p)
    heads[:, p.counts_start : p.lengths_start] = 0
    heads[:, p.lengths_start : p.decays_start] = length
    _matrices(heads, p).copy_(matrices)
    _write_inputs(heads, 0, history, p)


def _note_draft(
    page: Tensor, update: _Update, inputs: Tensor, position: int, p: LinearAttentionParams
) -> None:
    heads = _heads(page, p)
    index = position - int(heads[0, p.lengths_start])
    for stored, part in zip(_pending(heads, index, p), update, strict=True):
        stored.copy_(part)
    _write_inputs(heads, p.conv_size - 1 + index, inputs, p)


def _write_inputs(heads: Tensor, first: int, inputs: Tensor, p: LinearAttentionParams) -> None:
    parts = inputs.split([p.key_width, p.key_width, p.value_width], dim=1)
    for stored, part in zip(_inputs(heads, first, len(inputs), p), parts, strict=True):
        stored.copy_(part.unflatten(1, (p.num_key_heads, -1, stored.shape[-1])))


def _heads(page: Tensor, p: LinearAttentionParams) -> Tensor:
    return page[: p.state_size].view(p.num_heads, -1)


def _matrices(heads: Tensor, p: LinearAttentionParams) -> Tensor:
    return heads[:, : p.matrix_size].view(-1, p.key_size, p.value_size)


def _pending(heads: Tensor, index: int, p: LinearAttentionParams) -> _Update:
    record = heads[:, None].narrow(2, p.pending_start + index * p.pending_size, p.pending_size)
    decay = heads[:, p.decays_start + index, None, None]
    return _Update(decay, *record.split([p.key_size, p.value_size], dim=2))


def _inputs(heads: Tensor, first: int, count: int, p: LinearAttentionParams) -> tuple[Tensor, ...]:
    """The convolution's, of q, k and v: [count, key heads, group, size] each."""
    stored = heads[:, p.matrix_size : p.counts_start]
    stored = stored.view(p.num_key_heads, p.group, -1, p.head_channels).narrow(2, first, count)
    return tuple(stored.movedim(2, 0).split([p.key_size, p.key_size, p.value_size], dim=-1))


def _convolve(
    window: Tensor, weights: LinearAttentionWeights, p: LinearAttentionParams
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [heads, tokens, size]."""
    count = len(window) - p.conv_size + 1
    total = window[:count] * weights.conv[0]
    for tap in range(1, p.conv_size):
        total.addcmul_(window[tap : tap + count], weights.conv[tap])
    if weights.conv_bias is not None:
        total += weights.conv_bias
    qk, v = functional.silu(total).split([2 * p.key_width, p.value_width], dim=1)
    qk = qk.unflatten(1, (-1, p.key_size)).transpose(0, 1)
    if p.is_delta_rule:
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
        qk[: p.num_key_heads] *= p.key_size**-0.5
    q, k = qk.repeat_interleave(p.group, dim=0).chunk(2)
    return q, k, v.unflatten(1, (-1, p.value_size)).transpose(0, 1)


def _chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor,
    matrices: Tensor,
    p: LinearAttentionParams,
) -> tuple[Tensor, _Update]:
    """The chunked form of the recurrence."""
    # Summed in float64, since a small difference of two large sums is what counts.
    total = log_decay.double().cumsum(1)[:, :, None]
    decay = (total - total.mT).float().clamp(max=0).exp().tril()  # From token j to token i.
    from_start, beta = total.float().exp(), beta[:, :, None]
    updates = beta * (v - from_start * (k @ matrices) if p.is_delta_rule else v)
    if p.is_delta_rule and k.shape[1] > 1:
        # Each update also corrects the earlier ones of its chunk: a triangular system.
        system = beta * decay * (k @ k.mT)
        updates = torch.linalg.solve_triangular(system, updates, upper=False, unitriangular=True)
    output = torch.baddbmm(from_start * (q @ matrices), decay * (q @ k.mT), updates)
    return output, _Update(from_start[:, -1:], k * decay[:, -1:].mT, updates)


def _gated_norm(x: Tensor, z: Tensor, weight: Tensor, p: LinearAttentionParams) -> Tensor:
    """Gated DeltaNet normalizes before its gate, and Mamba2 after."""
    gated = x * functional.silu(z)
    measured = (x if p.is_delta_rule else gated).unflatten(1, (-1, p.norm_size))
    scale = torch.rsqrt(measured.square().mean(-1, keepdim=True) + p.eps)
    return (gated.view_as(measured) * scale).flatten(1) * weight
