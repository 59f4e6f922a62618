"""Every operation in plain torch: what the CPU runs, and what the fast kernels must match."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from exserve.kernels.fp8.rows import FP8, quantize_rows
from exserve.kernels.linear import saturate, sum_partials
from exserve.kernels.metadata import (
    PADDING_SLOT,
    Activation,
    AttentionMetadata,
    AttentionParams,
    ClampedSwiglu,
    LoraStack,
    QkvLayout,
    RMSNorm,
)


def reorder(x: Tensor, order: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """The columns of `x` as a `Linear` wants them. Any `dtype` is its own, or FP8."""
    x = x if order is None else x[:, order]
    return quantize_rows(x) if dtype == FP8 else x


def add_rms_norm(
    residual: Tensor,
    delta: Tensor,
    delta_norm: RMSNorm | None,
    norm: RMSNorm,
    order: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Add the partials of `delta` to the fp32 `residual` in place. Returns its norm, in order."""
    residual += _normalize(sum_partials(delta), delta_norm) if delta_norm else sum_partials(delta)
    return _as_inputs(_normalize(residual, norm), order, dtype)


def rms_norm(parts: Tensor, norm: RMSNorm, order: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The norm of a sum of partials, in order. They may be a slice of a `Linear`'s outputs."""
    return _as_inputs(_normalize(sum_partials(parts), norm), order, dtype)


def rms_norm_pair(
    first: Tensor, second: Tensor, norms: tuple[RMSNorm, RMSNorm], dtype: torch.dtype
) -> Tensor:
    """Two tensors of `[tokens, size]`, each under its own norm, side by side."""
    pairs = zip((first, second), norms, strict=True)
    return torch.cat([rms_norm(x[None], norm, None, dtype) for x, norm in pairs], 1)


def _as_inputs(x: Tensor, order: Tensor | None, dtype: torch.dtype) -> Tensor:
    return reorder(x if dtype == FP8 else saturate(x, dtype), order, dtype)


def _normalize(x: Tensor, norm: RMSNorm) -> Tensor:
    return _unit_rms(x, norm.eps) * norm.weight


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def act_and_mul(gate_up: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    if activation == "relu2":
        return saturate(sum_partials(gate_up).relu().square(), dtype)
    gate, up = sum_partials(gate_up).chunk(2, dim=-1)
    if isinstance(activation, ClampedSwiglu):
        alpha, limit = activation
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return saturate(gate * torch.sigmoid(alpha * gate) * (up + 1), dtype)
    if activation == "silu":
        return saturate(functional.silu(gate) * up, dtype)
    return saturate(functional.gelu(gate.float(), approximate="tanh") * up, dtype)


def shift_states(hidden: Tensor, batch: AttentionMetadata, pages: Tensor) -> Tensor:
    """The hidden state before each token. A row's state gives it the first, and takes its last.

    pages: fp32 [pages, slots, size], which `batch.page_table` names as for linear attention. The
    state after `n` tokens is in slot `n % slots`, so that those of a token's drafts lie beside its
    own. The last page is scratch: it takes what a padding row would write.
    """
    num_tokens, (num_pages, num_slots, _) = len(hidden), pages.shape
    page, is_draft, snapshot, offset = batch.page_table.long().unbind(1)
    bounds, lengths = batch.cu_seqlens_q.long(), batch.seq_lens.long()
    starts, ends = bounds[:-1], bounds[1:]
    is_real, positions = ends > starts, lengths - (ends - starts)
    before = functional.pad(hidden, (0, 0, 1, 0))

    carried = pages[page, positions % num_slots].to(hidden.dtype)
    carried = torch.where((is_draft > 0)[:, None], before[starts], carried)
    carried = torch.where((positions > 0)[:, None], carried, 0)
    pages[torch.where(is_real, page, num_pages - 1), lengths % num_slots] = before[ends].float()
    snapshot = torch.where(is_real & (offset > 0), snapshot, num_pages - 1)
    at_snapshots = before[(starts + offset).clamp(max=num_tokens)].float()
    pages[snapshot, (positions + offset) % num_slots] = at_snapshots
    before[torch.where(is_real, starts, num_tokens)] = carried
    return before[:num_tokens]


def add_lora(output: Tensor, x: Tensor, stack: LoraStack, adapters: Tensor) -> None:
    """Add each token's own adapter to `output`, in place. adapters: int32 [tokens]."""
    ranks = saturate(functional.linear(x, stack.a), x.dtype)
    # Filled and not multiplied: zero times another adapter's NaN would be NaN.
    ranks.masked_fill_(adapters[:, None] != stack.owners, 0)
    output = output[:, : len(stack.b)]  # A quantized GEMM's output may be padded.
    if output.dtype == ranks.dtype:
        output.addmm_(ranks, stack.b.T)
    else:
        output += saturate(functional.linear(ranks, stack.b), x.dtype)


def soft_cap(partials: Tensor, cap: float) -> Tensor:
    """Sum a GEMM's partials in fp32, and soft-cap them to between `-cap` and `cap`."""
    return torch.tanh(sum_partials(partials).float() / cap) * cap


def new_cache(
    slots: tuple[int, ...], heads: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Room for the keys or the values of one token in each slot. heads: (kv heads, head size)."""
    return torch.empty(*slots, *heads, dtype=dtype, device=device)


def rope_and_cache(
    qkv: Tensor,
    norm: RMSNorm | None,
    cos_sin_cache: Tensor | None,
    cache: Tensor,
    batch: AttentionMetadata,
    layout: QkvLayout | None = None,
) -> Tensor:
    """Apply QK-norm and RoPE, write keys and values to the KV cache, and return the queries.

    qkv: [splits, tokens, width], as `layout` says. Without one, RoPE must cover whole heads.
    norm: its weight is fp32 [query heads + key heads, head size].
    cos_sin_cache: fp32 [positions, rotary size], the cosines and then the sines. It rotates the
    start of each head, and `None` is for a layer without RoPE.
    cache: [2, pages, page size, kv heads, head size].
    """
    layout = layout or QkvLayout(cache.shape[-1])
    queries, entries = apply_rope(qkv, norm, cos_sin_cache, batch, layout, cache.shape[-2])
    if entries is not None:
        store(entries, cache, batch)
    return saturate(queries, cache.dtype).contiguous()


def apply_rope(
    qkv: Tensor,
    norm: RMSNorm | None,
    cos_sin_cache: Tensor | None,
    batch: AttentionMetadata,
    layout: QkvLayout,
    num_kv_heads: int,
) -> tuple[Tensor, Tensor | None]:
    """The queries, and then any keys and values: [2, tokens, kv heads, head size]."""
    num_heads = layout.num_heads(qkv.shape[2], num_kv_heads)
    heads = sum_partials(qkv).unflatten(-1, (-1, layout.head_size))
    if layout.has_gate:
        heads = torch.cat([heads[:, : 2 * num_heads : 2], heads[:, 2 * num_heads :]], dim=1)
    qk, values = heads[:, : num_heads + num_kv_heads], heads[:, -num_kv_heads:]
    if norm:
        qk = _normalize(qk, norm)
        values = _unit_rms(values, norm.eps) if layout.norms_values else values
    if cos_sin_cache is not None:
        qk = _rotate(qk, cos_sin_cache[batch.positions, None], layout.interleaved)
    entries = None if layout.kv == "none" else torch.stack([qk[:, num_heads:], values])
    return qk[:, :num_heads], entries


def _rotate(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    turned, rest = heads.tensor_split([cos_sin.shape[-1]], dim=-1)
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat(
        [*([torch.stack(halves, -1).flatten(-2)] if interleaved else halves), rest], -1
    )


def gate_output(
    attended: Tensor, qkv: Tensor, order: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    """Attention's [tokens, heads, head size] times the sigmoid of its gates, flat and in order."""
    _, num_heads, head_size = attended.shape
    heads = sum_partials(qkv[..., : 2 * num_heads * head_size]).unflatten(-1, (-1, head_size))
    return reorder(
        (attended * heads[:, 1::2].float().sigmoid()).to(attended.dtype).flatten(1), order, dtype
    )


def rope_and_cache_latent(
    queries: Tensor,
    kv: Tensor,
    norm: RMSNorm,
    key_up: Tensor,
    cos_sin_cache: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    interleaved: bool,
) -> Tensor:
    """MLA: cache each token's normed latent and its rotated key, and return the absorbed queries.

    queries: [splits, tokens, heads * (plain size + rotary size)], or `qk_nope_head_dim` and
    `qk_rope_head_dim` in DeepSeek's config.
    kv: [splits, tokens, rank + rotary size]. Either may be a slice of a `Linear`'s outputs.
    key_up: [heads, plain size, rank], the keys' half of the up-projection.
    cache: [1, pages, page size, 1, rank + rotary size].
    Returns [tokens, heads, rank + rotary size].
    """
    num_heads, plain_size, rank = key_up.shape
    cos_sin = cos_sin_cache[batch.positions, None]
    latent, key = sum_partials(kv)[:, None].tensor_split([rank], dim=-1)
    entries = torch.cat([_normalize(latent, norm), _rotate(key, cos_sin, interleaved)], -1)
    store(entries[None], cache, batch)
    heads = sum_partials(queries).unflatten(-1, (num_heads, -1))
    absorbed = saturate(heads[..., :plain_size], key_up.dtype).transpose(0, 1) @ key_up
    rotated = _rotate(heads[..., plain_size:], cos_sin, interleaved)
    return saturate(torch.cat([absorbed.transpose(0, 1), rotated], -1), cache.dtype)


def attend_latent(
    queries: Tensor, cache: Tensor, batch: AttentionMetadata, params: AttentionParams, rank: int
) -> Tensor:
    """MLA: all heads share one key, whose first `rank` numbers are the value too.

    Returns [tokens, heads, rank], for the values' half of the up-projection.
    """
    heads = attend(queries, cache, batch, params, lambda entries: entries.expand(2, -1, -1, -1))
    return heads[..., :rank].contiguous()


def store(entries: Tensor, cache: Tensor, batch: AttentionMetadata) -> None:
    is_real = batch.slot_mapping != PADDING_SLOT
    cache.flatten(1, 2)[:, batch.slot_mapping[is_real]] = saturate(entries[:, is_real], cache.dtype)


def attend(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    params: AttentionParams,
    read: Callable[[Tensor], Tensor] = lambda entries: entries,
) -> Tensor:
    """Causal attention over each row's pages: [tokens, heads, head size], in and out."""
    page_size = cache.shape[2]
    starts = batch.cu_seqlens_q.tolist()
    outputs = []
    for row, length in enumerate(batch.seq_lens.tolist()):
        tokens = slice(starts[row], starts[row + 1])
        window = params.window or length
        oldest = max(length - (tokens.stop - tokens.start) - window + 1, 0)
        pages = batch.page_table[row, oldest // page_size : -(-length // page_size)]
        entries = torch.stack([plane.index_select(0, pages) for plane in cache]).flatten(1, 2)
        heads = read(entries.narrow(1, oldest % page_size, length - oldest))
        keys, values = heads[:, None].transpose(2, 3)
        is_visible = None  # A lone token sees all that was read.
        if tokens.stop - tokens.start > 1:
            places = torch.arange(oldest, length, device=cache.device)
            ages = places[tokens.start - tokens.stop :, None] - places
            is_visible = (ages >= 0) & (ages < window)
        output = _attention(queries[None, tokens].transpose(1, 2), keys, values, is_visible, params)
        outputs.append(output[0].transpose(0, 1))
    return saturate(torch.cat(outputs), queries.dtype)


def attend_by_token(
    attend: Callable[..., Tensor],
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    *arguments: Any,
) -> Tensor:
    """Any of the references' attention, made batch-invariant: each token is a batch of its own."""
    starts, outputs = batch.cu_seqlens_q.tolist(), []
    one_token = batch.cu_seqlens_q.new_tensor([0, 1])
    for row, end in enumerate(starts[1:]):
        for token in range(starts[row], end):
            alone = replace(
                batch,
                cu_seqlens_q=one_token,
                seq_lens=batch.seq_lens[row, None] - (end - 1 - token),
                page_table=batch.page_table[row, None],
            )
            # A copy, since the order of a BLAS library's sums may depend on alignment.
            outputs.append(attend(queries[token, None].clone(), cache, alone, *arguments))
    return torch.cat(outputs)


def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    is_visible: Tensor | None,
    params: AttentionParams,
) -> Tensor:
    """[1, heads, tokens, head size], in and out."""
    if params.cap is None and params.sinks is None:
        return functional.scaled_dot_product_attention(
            queries, keys, values, is_visible, scale=params.scale, enable_gqa=True
        )
    groups = queries[0].unflatten(0, (keys.shape[1], -1)).transpose(0, 1)
    scores = groups.float() @ keys.float().mT * params.scale
    if params.cap is not None:
        scores = soft_cap(scores[None], params.cap)
    if is_visible is not None:
        scores = scores.masked_fill(~is_visible, -torch.inf)
    weights = scores.softmax(-1)
    if params.sinks is not None:
        sinks = params.sinks.view(keys.shape[1], -1).T[..., None, None]
        weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    heads: Tensor = weights.to(values.dtype) @ values
    return heads.transpose(0, 1).flatten(0, 1)[None]


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """In these rows of contiguous logits, a token whose bit is clear gets minus infinity.

    rows: int64. masks: uint8 [rows, bytes], where token `i` is bit `i % 8` of byte `i // 8`.
    """
    logits[rows] = logits[rows].masked_fill_(disallowed(masks, logits.shape[1]), -torch.inf)


def disallowed(masks: Tensor, vocab_size: int) -> Tensor:
    """Bool [masks, vocabulary]: true where a token's bit is clear."""
    bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
    return bits.logical_not().flatten(1)[:, :vocab_size]


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """One token id a row, as int32; -1 where the row has a NaN or no finite maximum.

    settings: fp32 [rows, 4] of temperature (0 is greedy), top-k (0 is off), top-p and min-p. Min-p
    filters first, then top-k, then top-p; equal logits are kept or dropped together.
    keys: int64 [rows]. Sampling is Gumbel-max, with noise hashed from this key and the token's id.
    """
    token_ids = [
        _sample_row(row.float(), key, *row_settings)
        for row, row_settings, key in zip(logits, settings.tolist(), keys.tolist(), strict=True)
    ]
    return torch.tensor(token_ids, dtype=torch.int32, device=logits.device)


def _sample_row(
    logits: Tensor, key: int, temperature: float, top_k: float, top_p: float, min_p: float
) -> int:
    if not logits.max().isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    scaled = (logits - logits.max()) / temperature
    ids = torch.nonzero(scaled.exp() >= min_p)[:, 0]
    if 0 < top_k < len(ids):
        ids = ids[logits[ids] >= logits[ids].topk(int(top_k)).values[-1]]
    if top_p < 1:
        ranked = ids[logits[ids].argsort(descending=True)]
        mass = scaled[ranked].exp().cumsum(0)
        last = ranked[(mass < top_p * mass[-1]).sum()]
        ids = ids[logits[ids] >= logits[last]]
    return int(ids[(scaled[ids] + _gumbel(ids, key)).argmax()])


def _gumbel(token_ids: Tensor, key: int) -> Tensor:
    bits = _hash(_hash(token_ids ^ (key & 0xFFFFFFFF)) ^ (key >> 32 & 0xFFFFFFFF))
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    # Through 1 - u, so that the winning tail lies near zero, where fp32 is precise.
    return -torch.log(-torch.log1p(-uniform))


def _hash(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int64."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)
