"""EXL3 experts on the GPU: transform, grouped GEMM, activation and transform, grouped GEMM.

Each expert's matrices have scales of their own inside the transform, so it follows the routing.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from exserve.errors import ModelLoadError
from exserve.kernels.exl3.matmul import load_panel, multiply_panel, rotate
from exserve.kernels.exl3.packing import PackedTrellis, pack
from exserve.kernels.exl3.reference import Exl3Matrix
from exserve.kernels.exl3.tiles import tensor_core_run
from exserve.kernels.gemm.matmul import max_program_tokens, program_shared_bytes
from exserve.kernels.metadata import Activation
from exserve.kernels.moe.blocks import Blocks, choose_splits, load_block, sort_into_blocks
from exserve.kernels.moe.interface import Expert, Matrix
from exserve.kernels.triton_utils import is_hopper, pdl_wait, store_saturated


class Exl3Group:
    """Experts of one shape, with consecutive ids. Their rates and codebooks may differ."""

    def __init__(
        self, experts: Sequence[Expert], first_id: int, activation: Activation, device: torch.device
    ) -> None:
        gates = [(each.gate, each.gate_bias) for each in experts if each.gate is not None]
        self._gate_up = _stack([*gates, *((each.up, each.up_bias) for each in experts)], device)
        self._down = _stack([(each.down, each.down_bias) for each in experts], device)
        self._ids = range(first_id, first_id + len(experts))
        self._activation = activation

    def num_splits(self, num_choices: int, num_tokens: int) -> int:
        return self._num_splits(self._down, num_choices, num_tokens)

    def __call__(
        self, x: Tensor, weights: Tensor, expert_ids: Tensor, parts: Tensor, is_split: bool
    ) -> None:
        gate_up, down, ids, num_pairs = self._gate_up, self._down, self._ids, expert_ids.numel()
        # Each block decodes all of its expert's weights, so most experts' pairs should fit one.
        size = max(triton.next_power_of_2(2 * num_pairs // len(ids)), 16)
        blocks = sort_into_blocks(expert_ids, ids, min(size, max_program_tokens()))
        hidden = x.new_empty(
            self._num_splits(gate_up, *expert_ids.shape) if is_split else 1,
            num_pairs,
            len(gate_up.suh) // len(ids) * down.num_inputs,
            dtype=torch.float32 if is_split else x.dtype,
        )
        rotated = rotate(x.contiguous(), gate_up, None, expert_ids, ids)
        _grouped_gemm(rotated, gate_up, blocks, None, hidden)
        rotated = rotate(hidden, down, self._activation, expert_ids, ids)
        _grouped_gemm(rotated, down, blocks, weights, parts.view(-1, num_pairs, x.shape[1]))

    def _num_splits(self, packed: PackedTrellis, num_choices: int, num_tokens: int) -> int:
        sizes = len(self._ids), len(packed.panels) // len(self._ids), packed.num_tiles
        return choose_splits(num_choices, num_tokens, *sizes)


def _stack(pairs: Sequence[tuple[Matrix, Tensor | None]], device: torch.device) -> PackedTrellis:
    matrices = [matrix for matrix, _ in pairs if isinstance(matrix, Exl3Matrix)]
    if len(matrices) < len(pairs):
        raise ModelLoadError(
            "A layer's experts are only partly EXL3, and the GPU's kernels cannot mix formats"
        )
    return pack(matrices, [bias for _, bias in pairs], device)


def _grouped_gemm(
    x: Tensor, packed: PackedTrellis, blocks: Blocks, weights: Tensor | None, output: Tensor
) -> None:
    """Fill `output`, [splits, pairs, sides * outputs], with each row times its weight if given."""
    (num_choices, num_tokens), num_sides = blocks.expert_ids.shape, len(x)
    num_experts = len(packed.suh) // num_sides
    _grouped_trellis_gemm[(len(packed.panels) // num_experts, blocks.num_blocks, len(output))](
        x,
        packed.words,
        packed.panels,
        packed.svh,
        packed.bias,
        weights,
        blocks.expert_ids,
        blocks.table,
        blocks.pairs,
        output,
        num_tokens,
        FIRST=blocks.first_expert,
        CHOICES=num_choices,
        SIZE=blocks.size,
        EXPERTS=num_experts,
        SIDES=num_sides,
        TILES=packed.num_tiles,
        OUTPUTS=output.shape[2] // num_sides,
        KINDS=packed.kinds,
        RUN=tensor_core_run(),
        SHARED_BYTES=program_shared_bytes(),
        launch_pdl=is_hopper(),
    )


@triton.jit(do_not_specialize=["weights", "expert_ids", "num_tokens"])
def _grouped_trellis_gemm(
    x: tl.tensor,
    words: tl.tensor,
    panels: tl.tensor,
    svh: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    expert_ids: tl.tensor,
    table: tl.tensor,
    sorted_pairs: tl.tensor,
    output: tl.tensor,
    num_tokens: tl.tensor,
    FIRST: tl.constexpr,
    CHOICES: tl.constexpr,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    SIDES: tl.constexpr,
    TILES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KINDS: tl.constexpr,
    RUN: tl.constexpr,
    SHARED_BYTES: tl.constexpr,
) -> None:
    PANELS: tl.constexpr = (OUTPUTS + 127) // 128
    side, own, split = tl.program_id(0) // PANELS, tl.program_id(0) % PANELS, tl.program_id(2)
    outputs, num_pairs = own * 128 + tl.arange(0, 128)[:, None], CHOICES * num_tokens
    pdl_wait()
    expert, count, members = load_block(
        expert_ids, table, sorted_pairs, num_tokens, tl.program_id(1), FIRST, CHOICES, SIZE
    )
    if count > 0:
        pairs, panel = members[None, :], (side * EXPERTS + expert) * PANELS + own
        if weights is not None:
            weight = tl.load(weights + pairs, pairs >= 0, 0.0)
        start, kind, _ = load_panel(words, panels, panel)
        inputs = x + (side * num_pairs + pairs).to(tl.int64) * (TILES * 128)
        total = multiply_panel(
            start, kind, svh, bias, panel, inputs, pairs >= 0, TILES, KINDS, RUN, SHARED_BYTES
        )
        if weights is not None:
            total *= weight
        places = ((split * num_pairs + pairs).to(tl.int64) * SIDES + side) * OUTPUTS + outputs
        store_saturated(output + places, total, (pairs >= 0) & (outputs < OUTPUTS))
