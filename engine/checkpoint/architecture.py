"""A decoder's shape, as `config.json` gives it."""

from dataclasses import dataclass
from typing import Literal

from exserve.engine.checkpoint.rope import Rope


@dataclass(frozen=True)
class Sliding:
    """The layers in which a token sees only the latest `window` tokens, itself included."""

    window: int
    layers: tuple[int, ...]
    rope: Rope


@dataclass(frozen=True)
class Outline:
    """What every model has. No more is known here of one that only ExLlamaV2's modules run."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    context_len: int


@dataclass(frozen=True)
class Architecture(Outline):
    """All that our own decoder needs."""

    activation: Literal["silu", "gelu"]
    embedding_scale: float

    norm_eps: float
    norm_offset: float
    """What a norm adds to its stored weight."""
    has_head_norms: bool
    """Whether each head's queries and keys are normed before they are rotated."""
    has_output_norms: bool
    """Whether the attention's and the MLP's outputs are normed before they join the residual."""

    rope: Rope
    sliding: Sliding | None
    score_scale: float
    score_cap: float | None
    logit_cap: float | None

    biased: frozenset[str]
    """The projections, such as `q_proj`, that add a bias."""
    has_tied_head: bool
    """Whether the embeddings serve as the head, in a file that has no head of its own."""
    prefers_bfloat16: bool
    """Whether its activations are known to outgrow float16."""

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each matrix in a layer."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
