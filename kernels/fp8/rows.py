"""Rounding to FP8, in plain torch: a step's inputs as it runs, and a matrix's weights at load.

Inputs in FP8 are one tensor of `[tokens, width + 4]` bytes, which only `split_rows` can take apart:
all its codes come first, and then an fp32 scale for each token.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_MAGNITUDE = 2.0**-60
"""A row of zeros gets the scale of one that reaches this."""
MIN_FP8_TOKENS = 33
"""A shorter step waits for its weights and not for arithmetic, so it stays in 16 bits."""

_NUM_CANDIDATES = 64
_NUM_MANTISSAS = 1024
_WEIGHTS_AT_ONCE = 2**22


def new_rows(like: Tensor, num_tokens: int, width: int, dtype: torch.dtype) -> Tensor:
    """Room for a `Linear`'s inputs, in any dtype."""
    return like.new_empty(num_tokens, width + 4 * (dtype == FP8), dtype=dtype)


def split_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes, [tokens, width], and of the scales, [tokens, 1]."""
    flat, num_codes = rows.view(-1), rows.numel() - 4 * len(rows)
    return flat[:num_codes].view(len(rows), -1), flat[num_codes:].view(torch.float32)[:, None]


def quantize_rows(x: Tensor) -> Tensor:
    """Each token's largest input becomes FP8's largest number."""
    rows, x = new_rows(x, len(x), x.shape[1], FP8), x.float()
    codes, scales = split_rows(rows)
    scales.copy_(x.abs().amax(1, keepdim=True).clamp(min=LEAST_MAGNITUDE) / FP8_MAX)
    codes.copy_(x * scales.reciprocal())
    return rows


def decode_rows(rows: Tensor) -> Tensor:
    codes, scales = split_rows(rows)
    return codes.float() * scales


def choose_scales(weights: Tensor, least: float = 0) -> Tensor:
    """fp32 [outputs]: for each row, the scale under which FP8 rounds it with least squared error.

    Quantized weights take few distinct values, so some scales suit a row far better than others.
    A weight's error is a function of its mantissa, times its power of two. So one histogram of a
    row's mantissas gives its error under every candidate. `least` is a power of two.
    """
    factors = 1 - torch.arange(_NUM_CANDIDATES, device=weights.device) / (2 * _NUM_CANDIDATES)
    mantissas = 1 + torch.arange(_NUM_MANTISSAS, device=weights.device)[:, None] / _NUM_MANTISSAS
    errors = ((mantissas * factors).to(FP8).float() / factors - mantissas).double().square()
    scales = []
    for rows in weights.split(max(_WEIGHTS_AT_ONCE // weights.shape[1], 1)):
        sizes = rows.abs().float()
        largest = sizes.amax(1).clamp(min=LEAST_MAGNITUDE)
        units = (largest / FP8_MAX).log2().ceil().exp2().clamp(min=least)
        bits = (sizes / units[:, None]).half().view(torch.int16).long()
        # In integers, so that the order of a GPU's atomic additions cannot change the choice.
        histograms = bits.new_zeros(len(rows), _NUM_MANTISSAS)
        histograms.scatter_add_(1, bits & _NUM_MANTISSAS - 1, 1 << 2 * (bits >> 10))
        scales.append(units / factors[(histograms.double() @ errors).argmin(1)])
    return torch.cat(scales)


def round_weights(weights: Tensor, scales: Tensor) -> Tensor:
    """fp32 [outputs, inputs]: what the tensor cores multiply by."""
    return (weights.float() / scales[:, None]).to(FP8).float() * scales[:, None]


def suits_fp8(num_outputs: int, num_inputs: int) -> bool:
    """cuBLAS takes no other sizes, so such a matrix keeps 16-bit activations."""
    return num_outputs % 16 == num_inputs % 16 == 0
