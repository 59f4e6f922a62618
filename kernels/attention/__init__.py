"""Paged attention in Triton: one kernel for decodes, and one for prefills.

GQA packing: the query heads that share a KV head go into one tile, so that each key is read once.
The kernels find their rows from tensors on the device, so a CUDA graph can replay any batch.
"""

import torch
from torch import Tensor

from exserve.errors import ModelLoadError
from exserve.kernels.attention.decode import attend_decodes
from exserve.kernels.attention.invariant import attend_invariantly
from exserve.kernels.attention.prefill import attend_prefills
from exserve.kernels.kv_quant.write import transform_back
from exserve.kernels.metadata import AttentionMetadata, AttentionParams

PAGE_SIZE = 64
MAX_HEAD_SIZE = 512


def attend(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    params: AttentionParams,
    bits: int | None = None,
    is_invariant: bool = False,
) -> Tensor:
    """With `bits`, the KV cache is quantized and the queries are Hadamard-transformed."""
    output = _attend(queries, cache, batch, params, bits, queries.shape[2], is_invariant)
    return transform_back(output, queries.dtype) if bits else output


def attend_latent(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    params: AttentionParams,
    rank: int,
    is_invariant: bool = False,
) -> Tensor:
    return _attend(queries, cache, batch, params, None, rank, is_invariant)


def _attend(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionMetadata,
    params: AttentionParams,
    bits: int | None,
    value_size: int,
    is_invariant: bool,
) -> Tensor:
    if value_size > MAX_HEAD_SIZE:
        raise ModelLoadError(
            f"The GPU's attention takes heads of up to {MAX_HEAD_SIZE}, and this model's are "
            f"{value_size}: set dtype to float32"
        )
    # A transformed head can overflow fp16 where the head itself does not.
    dtype = torch.float32 if bits else queries.dtype
    output = queries.new_empty(*queries.shape[:2], value_size, dtype=dtype)
    if is_invariant:
        attend_invariantly(queries, cache, batch, params, bits, output)
        return output
    if batch.num_decodes:
        attend_decodes(queries, cache, batch, params, bits, output)
    if batch.num_prefills:
        attend_prefills(queries, cache, batch, params, bits, output)
    return output
