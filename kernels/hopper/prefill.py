"""Launching `prefill.cu`: plain causal attention for rows of several tokens."""

import ctypes
import math
from functools import cache, lru_cache

import torch
from torch import Tensor

from exserve.kernels.hopper import nvrtc
from exserve.kernels.hopper.tma import TensorMap, tensor_map
from exserve.kernels.metadata import AttentionMetadata, AttentionParams
from exserve.kernels.triton_utils import num_multiprocessors

_HEAD_SIZES = 128, 256
_QUERIES, _PAGE, _PANEL = 128, 64, 64
_NUM_THREADS, _NUM_CONSUMER_WARPS = 384, 8
_AXIS_SLOTS = 2**30


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("queries", "keys", "values")),
        *((name, ctypes.c_void_p) for name in ("cu_seqlens_q", "seq_lens", "page_table")),
        *((name, ctypes.c_int) for name in ("num_rows", "table_width")),
        *((name, ctypes.c_void_p) for name in ("output", "partials", "flags")),
        ("scale", ctypes.c_float),
    )


def takes(queries: Tensor, cache: Tensor, params: AttentionParams) -> bool:
    """A quantized cache has another type than the queries, and a latent one has one plane."""
    _, num_heads, head_size = queries.shape
    return (
        head_size in _HEAD_SIZES
        and params.window is None
        and not params.cap
        and params.sinks is None
        and cache.dtype == queries.dtype
        and queries.dtype in (torch.float16, torch.bfloat16)
        and cache.shape[::2] == (2, _PAGE, head_size)
        and num_heads <= _QUERIES * cache.shape[3]
    )


def attend_prefills(
    queries: Tensor, cache: Tensor, batch: AttentionMetadata, scale: float, output: Tensor
) -> None:
    num_tokens, num_heads, head_size = queries.shape
    _, num_pages, _, num_kv_heads, _ = cache.shape
    kernel, partials, flags = _prepare(
        head_size, num_heads, num_kv_heads, queries.dtype, queries.device
    )
    keys, (plane_size, _, entry_size, _, _) = cache.data_ptr(), cache.stride()
    arguments = _Arguments(
        _query_map(queries.data_ptr(), num_tokens, num_heads, head_size, num_heads // num_kv_heads),
        _page_map(keys, num_pages, entry_size),
        _page_map(keys + 2 * plane_size, num_pages, entry_size),
        batch.cu_seqlens_q.data_ptr(),
        batch.seq_lens.data_ptr(),
        batch.page_table.data_ptr(),
        batch.seq_lens.shape[0],
        batch.page_table.stride(0),
        output.data_ptr(),
        partials.data_ptr(),
        flags.data_ptr(),
        math.log2(math.e) * scale,
    )
    kernel.launch(num_multiprocessors(), _NUM_THREADS, nvrtc.MAX_SHARED_BYTES, arguments)


def macros(head_size: int, num_heads: int, num_kv_heads: int, dtype: torch.dtype) -> dict[str, int]:
    return {
        "HEAD_SIZE": head_size,
        "KV_HEADS": num_kv_heads,
        "GROUP": num_heads // num_kv_heads,
        "IS_BFLOAT16": dtype == torch.bfloat16,
        "AXIS_SLOTS": _AXIS_SLOTS,
        "SHARED_BYTES": nvrtc.MAX_SHARED_BYTES,
    }


@cache
def _prepare(
    head_size: int, num_heads: int, num_kv_heads: int, dtype: torch.dtype, device: torch.device
) -> tuple[nvrtc.Kernel, Tensor, Tensor]:
    """The kernel, and where its blocks pass on partial results. So launches must not overlap."""
    shape = num_multiprocessors(), _NUM_CONSUMER_WARPS
    return (
        nvrtc.kernel("prefill", device, **macros(head_size, num_heads, num_kv_heads, dtype)),
        torch.empty(*shape, head_size // 8 + 1, 32, 4, dtype=torch.float32, device=device),
        torch.zeros(shape, dtype=torch.int32, device=device),
    )


@lru_cache(1024)
def _query_map(
    address: int, num_tokens: int, num_heads: int, head_size: int, group: int
) -> ctypes.Array[ctypes.c_uint64]:
    sizes = head_size, num_heads, num_tokens, 1
    strides = 2 * head_size, 2 * math.prod(sizes[:2]), 2 * math.prod(sizes)
    return tensor_map(address, sizes, strides, (_PANEL, group, _QUERIES // group, 1))


@lru_cache(1024)
def _page_map(address: int, num_pages: int, entry_size: int) -> ctypes.Array[ctypes.c_uint64]:
    """For `page_box`. A stride cannot be negative, but an address wraps around at 2**64."""
    sizes = entry_size, _AXIS_SLOTS, num_pages * _PAGE + 1, _AXIS_SLOTS + 1
    stride = 2 * entry_size
    strides = stride, stride, 2**64 // _AXIS_SLOTS - stride
    return tensor_map(address, sizes, strides, (_PANEL, _PAGE, 1, 1))
