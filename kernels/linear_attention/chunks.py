"""How prefill kernels find their tokens, on the device.

A row is cut at its snapshot, and each of the two segments into chunks, so that a snapshot always
follows a chunk. Rows of one token have no chunks.
"""

from typing import Any

import triton
import triton.language as tl

from exserve.kernels.metadata import AttentionMetadata

CHUNK = tl.constexpr(64)


def most_chunks(num_tokens: int, batch: AttentionMetadata) -> int:
    return int(num_tokens // CHUNK.value + 2 * batch.num_prefills)


def row_arguments(batch: AttentionMetadata) -> dict[str, Any]:
    num_rows = len(batch.seq_lens)
    return {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "page_table": batch.page_table,
        "num_rows": num_rows,
        "ROWS": max(1024, triton.next_power_of_2(num_rows)),
    }


@triton.jit
def row_counts(cu_seqlens_q: tl.tensor, num_rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, ROWS)
    ends = tl.load(cu_seqlens_q + rows + 1, rows < num_rows, 0)
    return ends - tl.load(cu_seqlens_q + rows, rows < num_rows, 0)


@triton.jit
def locate_chunk(
    cu_seqlens_q: tl.tensor,
    page_table: tl.tensor,
    num_rows: tl.tensor,
    chunk: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's row, and the range of its tokens in the batch. Past the last, that is empty."""
    rows, counts = tl.arange(0, ROWS), row_counts(cu_seqlens_q, num_rows, ROWS)
    cuts = tl.load(page_table + 4 * rows + 3, rows < num_rows, 0)
    num_chunks = tl.where(counts > 1, tl.cdiv(cuts, CHUNK) + tl.cdiv(counts - cuts, CHUNK), 0)
    is_earlier = tl.cumsum(num_chunks) <= chunk
    row = tl.sum(is_earlier.to(tl.int32), 0)
    index = chunk - tl.sum(tl.where(is_earlier, num_chunks, 0), 0)

    first = tl.load(cu_seqlens_q + row, row < num_rows, 0)
    last = tl.load(cu_seqlens_q + row + 1, row < num_rows, 0)
    cut = tl.load(page_table + 4 * row + 3, row < num_rows, 0)
    past_cut = index - tl.cdiv(cut, CHUNK)
    start = first + tl.where(past_cut < 0, index * CHUNK, cut + past_cut * CHUNK)
    return row, start, tl.minimum(tl.where(past_cut < 0, first + cut, last), start + CHUNK)
