"""A step's tokens, as the kernels see them."""

from dataclasses import dataclass

from torch import Tensor

PADDING_SLOT = -1
"""The slot of a token that only fills out a CUDA graph. Nothing is written for it."""


@dataclass(frozen=True)
class Batch:
    """All rows' tokens on one axis, the rows of one token first. Tensors are int32.

    In a CUDA graph, padding tokens and empty rows follow the real ones, and the counts of decodes
    and prefills are upper bounds.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: page * page_size + offset in the page
    row_starts: Tensor  # [rows + 1]: where each row's tokens begin
    lengths: Tensor  # [rows]: each row's tokens in the cache, once this step's are written
    page_table: Tensor  # [rows, most pages]
    num_decodes: int
    """Rows of one token."""
    num_prefills: int
    """Longer rows."""
    max_row_tokens: int
    max_length: int
    adapters: Tensor | None = None  # [tokens]: each one's `Row.adapter`; `None` if all are 0
