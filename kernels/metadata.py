"""A step's tokens, as the kernels see them. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PADDING_SLOT = -1
"""The slot of a token that only fills out a CUDA graph. Nothing is written for it."""


@dataclass(frozen=True)
class AttentionMetadata:
    """All rows' tokens on one axis, the rows of one token first. Tensors are int32.

    In a CUDA graph, padding tokens and empty rows follow the real ones, and the counts of decodes
    and prefills are upper bounds.
    """

    positions: Tensor  # [tokens], for RoPE: after an image they may lag the places in the cache
    slot_mapping: Tensor  # [tokens]: page * page_size + offset in the page
    cu_seqlens_q: Tensor  # [rows + 1]: where each row's tokens begin
    seq_lens: Tensor  # [rows]: each row's tokens in the cache, once this step's are written
    page_table: Tensor  # [rows, most pages]
    num_decodes: int
    """Rows of one token."""
    num_prefills: int
    """Longer rows."""
    max_row_tokens: int
    max_length: int
    shared_prefixes: Tensor | None = None
    """[4, most rows]: the groups of decodes whose first keys are in the same pages.

    A *member* is a row of a group, and the members are listed group by group. The four lines hold
    each row's shared keys, and then each member's shared keys, its row, and its rank in its group.
    The rest is 0. Shared keys are whole pages, and never include a row's own token.
    """
    nums_later_drafts: Tensor | None = None
    """[most rows]: how many of the rows after each are its sequence's drafts, with as many shared
    keys. It is `None` in an engine without speculation."""


class ClampedSwiglu(NamedTuple):
    """gpt-oss's `gate * sigmoid(alpha * gate) * (up + 1)`, with both inputs clamped."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "relu2"] | ClampedSwiglu
"""GELU is its tanh approximation. ReLU squared has no gate, and the others have one."""


class RMSNorm(NamedTuple):
    """An RMS norm along the last axis, computed in fp32."""

    weight: Tensor
    eps: float


class QkvLayout(NamedTuple):
    """The heads that a QKV projection gives, side by side: queries, then keys, then values."""

    head_size: int
    interleaved: bool = False
    """RoPE rotates neighbouring pairs, and not the two halves."""
    has_gate: bool = False
    """Each query head is followed by its output gate, of the same size."""
    norms_values: bool = False
    """Values get the QK-norm too, without a weight."""
    kv: Literal["both", "keys", "none"] = "both"
    """With only keys, the values are those keys before their norm and RoPE. With none, the layer
    reads another layer's cache, and writes nothing."""

    def num_heads(self, width: int, num_kv_heads: int) -> int:
        """The query heads in a projection of this width."""
        num_others = {"both": 2, "keys": 1, "none": 0}[self.kv] * num_kv_heads
        return (width // self.head_size - num_others) // (1 + self.has_gate)


class AttentionParams(NamedTuple):
    """The parameters of causal attention."""

    scale: float
    cap: float | None = None
    """Soft-capping: a scaled attention logit `s` becomes `cap * tanh(s / cap)`."""
    window: int | None = None
    """The sliding window: a query sees only this many keys, its own included."""
    sinks: Tensor | None = None
    """Attention sinks, fp32 [heads]: one more logit in each softmax, with no value."""


LORA_PANEL = 128
"""The outputs that one program of the expand GEMM takes."""


class LoraMatrix(NamedTuple):
    """One matrix's part of a stack. Its slots follow one another."""

    first_output: int
    num_outputs: int
    first_rank: int
    num_slot_ranks: int


class LoraLayout(NamedTuple):
    num_slots: int
    matrices: tuple[LoraMatrix, ...]
    """Those that have ranks."""


class LoraStack(NamedTuple):
    """All adapters of one linear layer, one after another along the rank axis."""

    a: Tensor  # [ranks, inputs]
    b: Tensor  # [outputs, ranks], scaled
    owners: Tensor  # int32 [ranks]: the number of each one's adapter
    first_ranks: Tensor | None = None  # int32 [panels], multiples of 8
    band: int | None = None
    """A panel's rows of `b` are zero but for this many ranks, from its first one on."""
    runs_beside_gemm: bool = False
    """The launch before it is of a GEMM that starts the next only once it has `x`."""
    layout: LoraLayout | None = None
    """With one, `b` is stored rank by rank, so that a slot's weights lie together."""
