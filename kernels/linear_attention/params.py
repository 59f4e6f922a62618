"""The shape of a linear attention layer, and the layout of its inputs and its state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

MAX_CONV_SIZE = 5
MAX_HEAD_SIZE = 256
NUM_COUNTS = 16
"""Copies of each of a head's counters: one for each program of a prefill to write."""


class GateProjection(NamedTuple):
    """Gates that are still to be computed. For a few tokens that is not worth a launch."""

    x: Tensor  # [tokens, inputs]
    weight: Tensor  # [gates, inputs]

    def __call__(self) -> Tensor:
        return (self.x @ self.weight.T)[None]


@dataclass(frozen=True)
class LinearAttentionParams:
    """The Triton kernels take this whole, as a constant."""

    kind: Literal["gated_delta_net", "mamba2"]
    num_key_heads: int
    """Mamba2's groups. Queries have as many."""
    num_heads: int
    """Value heads. Each run of `group` of them shares a key head."""
    key_size: int
    value_size: int
    conv_size: int
    eps: float
    is_interleaved: bool = False
    """The projections give all that belongs to one key head, then the next, as Qwen3-Next's do."""
    max_pending: int = 3
    """A decode's time goes to moving the matrix. So this many in a row only store their update
    beside it, and the next one writes it with them all applied."""
    max_drafts: int = 0
    """A draft token only stores its update too. The next row's position tells how many count."""

    @property
    def is_delta_rule(self) -> bool:
        return self.kind == "gated_delta_net"

    @property
    def group(self) -> int:
        return self.num_heads // self.num_key_heads

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def conv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def norm_size(self) -> int:
        """The outputs that are normalized together."""
        return self.value_size * (1 if self.is_delta_rule else self.group)

    # The state. A page holds, for each value head:
    # - its matrix, [key size, value size];
    # - the convolution's last inputs, [conv size - 1, head channels], and then each draft's. Each
    #   head has its own copy of the queries' and keys', so one program can update a head in place
    #   without racing another;
    # - the count of pending updates and, with room for drafts, the sequence's length. Neither
    #   counts the drafts;
    # - the decay of each pending update, and then of each draft's;
    # - each one's key and then its values.

    @property
    def head_channels(self) -> int:
        return 2 * self.key_size + self.value_size

    @property
    def matrix_size(self) -> int:
        return self.key_size * self.value_size

    @property
    def counts_start(self) -> int:
        return self.matrix_size + (self.conv_size - 1 + self.max_drafts) * self.head_channels

    @property
    def lengths_start(self) -> int:
        return self.counts_start + NUM_COUNTS

    @property
    def decays_start(self) -> int:
        return self.lengths_start + NUM_COUNTS * bool(self.max_drafts)

    @property
    def max_updates(self) -> int:
        return self.max_pending + self.max_drafts

    @property
    def pending_start(self) -> int:
        return self.decays_start + self.max_updates + -self.max_updates % NUM_COUNTS

    @property
    def pending_size(self) -> int:
        return self.key_size + self.value_size

    @property
    def head_state_size(self) -> int:
        return self.pending_start + self.max_updates * self.pending_size

    @property
    def state_size(self) -> int:
        """The float32 numbers that one sequence needs in one layer."""
        return self.num_heads * self.head_state_size

    # The projection's columns, in the checkpoint's order: queries, keys, values and the output gate
    # z, or for Mamba2 z, values, keys and queries. Key head `i` is `i` strides past each start.

    @property
    def projected_width(self) -> int:
        return 2 * (self.key_width + self.value_width)

    @property
    def key_stride(self) -> int:
        return self.projected_width // self.num_key_heads if self.is_interleaved else self.key_size

    @property
    def value_stride(self) -> int:
        return self.key_stride if self.is_interleaved else self.group * self.value_size

    @property
    def query_start(self) -> int:
        return 0 if self.is_delta_rule else self.key_start + self.key_width

    @property
    def key_start(self) -> int:
        return self.key_size * self._heads_per_run if self.is_delta_rule else 2 * self.value_width

    @property
    def value_start(self) -> int:
        return 2 * self.key_start if self.is_delta_rule else self.value_width

    @property
    def z_start(self) -> int:
        values = self.group * self.value_size * self._heads_per_run
        return self.value_start + values if self.is_delta_rule else 0

    # The gates' columns: Gated DeltaNet's b, which sets beta, and then its a; or Mamba2's dt.

    @property
    def gates_width(self) -> int:
        return self.num_heads * (2 if self.is_delta_rule else 1)

    @property
    def gate_stride(self) -> int:
        return self.group * (2 if self.is_interleaved else 1)

    @property
    def dt_start(self) -> int:
        return self.group * self._heads_per_run if self.is_delta_rule else 0

    @property
    def _heads_per_run(self) -> int:
        return 1 if self.is_interleaved else self.num_key_heads
