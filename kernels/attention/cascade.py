"""Cascade attention: decodes whose first keys are in the same pages read those keys together.

The queries of a group's rows fill a tile, and the tile's keys are cut into *pieces*. The decode
kernel's programs each take one before their own split, so there is no other launch or CUDA graph.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from exserve.kernels.attention.softmax import initial_state, load_queries, online_softmax
from exserve.kernels.triton_utils import is_hopper, pdl_wait


class Tile(NamedTuple):
    queries: int
    keys: int
    max_registers: int = 128
    """For the whole decode kernel, so that four of its programs still share a multiprocessor."""


TILES = {128: Tile(32, 32), 256: Tile(32, 32)}
"""By the size of a head. They are small, since any batch pays for their shared memory."""
HOPPER_TILES = TILES | {128: Tile(64, 32)}
MAX_GROUP = 16
"""Of query heads. A larger one nearly fills a tile by itself."""
PIECES_PER_SHARE = tl.constexpr(2)
"""For each of the least number of shares that fill the device."""


def choose_tile(constants: dict[str, Any]) -> Tile | None:
    """With `None`, every row reads all of its keys."""
    tile = (HOPPER_TILES if is_hopper() else TILES).get(max(constants["DIMS"], 128))
    if tile is None or constants["WINDOW"] or constants["BITS"] or constants["TAIL"]:
        return None
    return tile if constants["GROUP"] <= MAX_GROUP else None


def most_partials(tile: Tile, group: int, num_rows: int, min_shares: int) -> int:
    """A piece leaves one for each of its rows. Rounding gives a tile at most one piece more."""
    num_pieces: int = PIECES_PER_SHARE.value * min_shares
    return num_pieces * min(tile.queries // group, num_rows) + num_rows


@triton.jit
def attend_piece(
    inputs: tl.tuple,
    outputs: tl.tuple,
    first_partial: tl.tensor,
    members: tl.tensor,
    num_rows: tl.tensor,
    min_shares: tl.tensor,
    ROWS: tl.constexpr,
    LINE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    TANH_SCALE: tl.constexpr,
    ENTRY: tl.constexpr,
) -> tl.tensor:
    """Attend to this program's piece, if it has one. Returns the number of pieces.

    members: the last three lines of `shared_prefixes`.
    The partial results are numbered from `first_partial`, and `spans` gets the first one and the
    count for each member's row.
    """
    queries, keys, values, page_table = inputs
    partials, lse, spans = outputs
    MEMBERS: tl.constexpr = QUERIES // GROUP
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, index, places = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)
    nums_pages = tl.load(members + places, places < num_rows, 0) // PAGE
    ranks = tl.load(members + 2 * LINE + places, places < num_rows, 0)
    is_leader = (ranks % MEMBERS == 0) & (nums_pages > 0)
    # There are never more pieces than programs. All the members of a group get the same count.
    num_spare = tl.num_programs(1) - tl.sum(is_leader.to(tl.int32))
    num_shares = tl.minimum(PIECES_PER_SHARE * min_shares, num_spare)
    counts = nums_pages * num_shares // tl.sum(tl.where(is_leader, nums_pages, 0))
    counts = tl.minimum(tl.maximum(counts, 1), nums_pages)
    ends = tl.cumsum(tl.where(is_leader, counts, 0))
    num_pieces = tl.max(ends)
    if index < num_pieces:
        leader = tl.sum((ends <= index).to(tl.int32))
        piece = index - tl.max(tl.where(ends <= index, ends, 0))
        count = tl.sum(tl.where(places == leader, counts, 0))
        own_partials = first_partial + tl.sum(tl.where(places < leader, counts, 0))
        num_pages, rank = tl.load(members + leader) // PAGE, tl.load(members + 2 * LINE + leader)
        start, end = piece * num_pages // count, (piece + 1) * num_pages // count
        pages = page_table + tl.load(members + LINE + leader) * TABLE_WIDTH
        page = tl.load(pages + start)

        member = tl.arange(0, QUERIES) // GROUP
        heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
        is_head = (member < MEMBERS) & (leader + member < num_rows)
        is_head &= tl.load(members + 2 * LINE + leader + member, is_head, 0) == rank + member
        rows = tl.load(members + LINE + leader + member, is_head, 0)
        pdl_wait()
        acc, row_max, row_sum = online_softmax(
            initial_state(None, heads, is_head, DIMS),
            load_queries(queries, rows * HEADS + heads, is_head, HEAD_SIZE, DIMS, 0, 16),
            keys,
            values,
            pages,
            page,
            start * PAGE,
            end * PAGE,
            None,
            HEAD_SIZE,
            KEYS,
            PAGE,
            SCALE,
            TANH_SCALE,
            None,
            None,
            ENTRY,
        )
        firsts, dims = own_partials + member * count, tl.arange(0, DIMS)[None, :]
        results = (firsts + piece) * HEADS + heads
        is_real = is_head[:, None] & (dims < HEAD_SIZE)
        tl.store(partials + results[:, None] * HEAD_SIZE + dims, acc / row_sum[:, None], is_real)
        tl.store(lse + results, row_max + tl.log2(row_sum), is_head)
        is_first = is_head & (heads + piece == 0)
        tl.store(spans + 2 * rows, firsts, is_first)
        tl.store(spans + 2 * rows + 1, count, is_first)
    return num_pieces
