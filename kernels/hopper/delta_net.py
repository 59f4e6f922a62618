"""Launching `delta_net.cu`."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from exserve.kernels.hopper.nvrtc import address, kernel, runs_on
from exserve.kernels.linear_attention.params import LinearAttentionParams
from exserve.kernels.linear_attention.reference import LinearAttentionWeights
from exserve.kernels.metadata import AttentionMetadata

HEAD_SIZE, CONV_SIZE, MAX_DRAFTS = 128, 4, 7
REGISTERS = 200
_PROPERTIES = (
    "num_heads group key_width conv_width key_stride value_stride query_start key_start "
    "value_start z_start gate_stride dt_start matrix_size counts_start lengths_start decays_start "
    "pending_start head_state_size max_pending max_drafts max_updates"
)


class _Partials(ctypes.Structure):
    _fields_ = (
        ("numbers", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("num_splits", "split_stride", "width")),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, _Partials) for name in ("projected", "gates")),
        *((name, ctypes.c_void_p) for name in ("gate_weight", "conv", "norm", "rate", "dt_bias")),
        *((name, ctypes.c_void_p) for name in ("cache", "starts", "seq_lens", "table", "output")),
        *((name, ctypes.c_int) for name in ("page_stride", "num_rows", "rows_ahead")),
        ("eps", ctypes.c_float),
    )


def takes(
    projected: Tensor,
    gate_weight: Tensor | None,
    weights: LinearAttentionWeights,
    params: LinearAttentionParams,
    output: Tensor,
) -> bool:
    return (
        runs_on(projected)
        and params.is_delta_rule
        and (params.key_size, params.value_size) == (HEAD_SIZE, HEAD_SIZE)
        and (params.conv_size, weights.conv_bias) == (CONV_SIZE, None)
        and params.max_drafts <= MAX_DRAFTS
        and output.itemsize == 2
        and projected.stride(1) % 4 == 0
        and (gate_weight is None or gate_weight.shape[1] % (4 * HEAD_SIZE) == 0)
    )


def decode(
    projected: Tensor,
    gates: Tensor,
    gate_weight: Tensor | None,
    weights: LinearAttentionWeights,
    cache: Tensor,
    batch: AttentionMetadata,
    params: LinearAttentionParams,
    output: Tensor,
    applies_norm: bool,
    rows_ahead: int,
) -> None:
    norm = weights.norm if applies_norm else None
    arguments = _Arguments(
        *(_Partials(address(x), len(x), *x.stride()[:2]) for x in (projected, gates)),
        *map(address, (gate_weight, weights.conv, norm, weights.decay_rate, weights.dt_bias)),
        *map(address, (cache, batch.cu_seqlens_q, batch.seq_lens, batch.page_table, output)),
        cache.stride(0),
        batch.num_decodes,
        rows_ahead,
        params.eps,
    )
    num_inputs = 0 if gate_weight is None else gate_weight.shape[1]
    variant = macros(params, num_inputs, projected.dtype, gates.dtype, output.dtype)
    kernel("delta_net", output.device, **variant).launch(
        batch.num_decodes * params.num_heads, HEAD_SIZE, variant["SHARED_BYTES"], arguments
    )


@cache
def macros(
    params: LinearAttentionParams,
    num_gate_inputs: int,
    projected: torch.dtype,
    gates: torch.dtype,
    output: torch.dtype,
) -> dict[str, int]:
    return {name.upper(): getattr(params, name) for name in _PROPERTIES.split()} | {
        "NUM_GATE_INPUTS": num_gate_inputs,
        "IS_FP32_INPUT": projected == torch.float32,
        "IS_FP32_GATES": gates == torch.float32,
        "IS_BFLOAT16": output == torch.bfloat16,
        "REGISTERS": REGISTERS,
        "SHARED_BYTES": 1024 * (14 + params.max_updates + 3 * params.max_drafts),
    }
