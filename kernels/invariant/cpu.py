"""The CPU's operations, made batch-invariant by never changing the shapes that torch is given.

BLAS chooses its kernel by the number of rows. A function such as `exp` has other code for the last
few numbers of a tensor, or of a thread's share of it, than for the rest.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from exserve.kernels import reference
from exserve.kernels.linear import Linear
from exserve.kernels.linear_attention import reference as recurrent
from exserve.kernels.linear_attention.params import GateProjection, LinearAttentionParams
from exserve.kernels.metadata import Activation, AttentionMetadata, LoraStack, QkvLayout, RMSNorm
from exserve.kernels.moe import reference as moe
from exserve.kernels.moe.interface import Router

BLOCK_TOKENS = 16


class BlockedLinear:
    """It multiplies padded blocks of tokens. `linear` has no bias of its own."""

    def __init__(self, linear: Linear, bias: Tensor | None) -> None:
        self.order = linear.order
        self._linear, self._bias = linear, bias
        self._size = 0

    def __call__(self, x: Tensor) -> Tensor:
        size = self._size = self._size or self._choose_size(x)
        blocks = (functional.pad(each, (0, 0, 0, size - len(each))) for each in x.split(size))
        output = torch.cat([self._linear(block) for block in blocks], dim=1)[:, : len(x)]
        return output if self._bias is None else output.add_(self._bias)

    def _choose_size(self, x: Tensor) -> int:
        """A library may treat a block's last rows otherwise. Then blocks are halved."""
        row, size = torch.arange(x.shape[1]).sin().to(x.dtype), BLOCK_TOKENS
        while size > 1 and not _has_equal_rows(self._linear(row.repeat(size, 1))[0]):
            size //= 2
        return size


def _has_equal_rows(x: Tensor) -> bool:
    return torch.equal(x[1:], x[:-1])


def _by_token(function: Callable[[Tensor], Tensor], partials: Tensor) -> Tensor:
    return torch.cat([function(each) for each in partials.split(1, dim=1)])


def act_and_mul(gate_up: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    return _by_token(lambda each: reference.act_and_mul(each, activation, dtype), gate_up)


def soft_cap(partials: Tensor, cap: float) -> Tensor:
    return _by_token(lambda each: reference.soft_cap(each, cap), partials)


def gate_output(
    attended: Tensor, qkv: Tensor, order: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    tokens = zip(attended.split(1), qkv.split(1, dim=1), strict=True)
    return torch.cat([reference.gate_output(*token, order, dtype) for token in tokens])


def rope_and_cache(
    function: Callable[..., Tensor],
    qkv: Tensor,
    norm: RMSNorm | None,
    cos_sin_cache: Tensor | None,
    cache: Tensor,
    batch: AttentionMetadata,
    layout: QkvLayout | None = None,
) -> Tensor:
    """`function`, a token at a time. A quantized cache's Hadamard transform is a matmul."""
    queries = []
    for token, own in enumerate(qkv.split(1, dim=1)):
        place = batch.positions[token, None], batch.slot_mapping[token, None]
        alone = replace(batch, positions=place[0], slot_mapping=place[1])
        queries.append(function(own, norm, cos_sin_cache, cache, alone, layout))
    return torch.cat(queries)


def route(x: Tensor, router: Router, slot_mapping: Tensor) -> tuple[Tensor, Tensor]:
    tokens = zip(x.split(1), slot_mapping.split(1), strict=True)
    # Copied, since BLAS also goes by how a row is aligned.
    weights, ids = zip(*(moe.route(row.clone(), router, slot) for row, slot in tokens), strict=True)
    return torch.cat(weights, dim=1), torch.cat(ids, dim=1)


def add_lora(output: Tensor, x: Tensor, stack: LoraStack, adapters: Tensor) -> None:
    """Each adapter is taken out of the stack, so that its slot does not matter."""
    for number in adapters.unique().tolist():
        if (ranks := stack.owners == number).any():
            a, b = stack.a[ranks], stack.b[:, ranks].contiguous()
            for token in (adapters == number).nonzero()[:, 0].tolist():
                output[token, : len(b)] += b @ (a @ x[token].clone())


def linear_attention(
    projected: Tensor,
    gates: Tensor | GateProjection,
    weights: recurrent.LinearAttentionWeights,
    cache: Tensor,
    batch: AttentionMetadata,
    params: LinearAttentionParams,
    order: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Each token is a decode of its own."""
    assert isinstance(gates, Tensor)
    starts, lengths, outputs = batch.cu_seqlens_q.tolist(), batch.seq_lens.tolist(), []
    for row, (*entries, offset) in enumerate(batch.page_table.tolist()):
        tokens = range(starts[row], starts[row + 1])
        for count, token in enumerate(tokens, 1):
            decode = replace(
                batch,
                cu_seqlens_q=torch.tensor([0, 1]),
                seq_lens=torch.tensor([lengths[row] - len(tokens) + count]),
                page_table=torch.tensor([[*entries, int(count == offset)]]),
            )
            inputs = projected[:, token, None], gates[:, token, None]
            outputs.append(
                recurrent.linear_attention(*inputs, weights, cache, decode, params, order, dtype)
            )
    return torch.cat(outputs)
