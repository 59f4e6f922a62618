// Dealing a GEMM out to the thread blocks, in turn. One warp of each describes its block's share.
//
// A piece of work is up to TOKENS rows, two panels, and one split's tiles. The panels are adjacent
// or, if IS_GATED, the same one of the gate and of the up projection.
#pragma once
#include "gemm_tile.cuh"

// In EXL2 a gate's tile and an up's may differ in width, so no thread can take a half of each. Each
// warpgroup takes one panel, and afterwards they exchange half of their sums.
constexpr bool EXCHANGES = IS_GATED && !HAS_ZERO_POINTS;

// gemm.py says what these hold.
struct Arguments {
    TensorMap inputs;
    const uint4* x;
    const char *words, *headers;
    const int* panels;
    const u16* bias;
    char* output;
    const float* weights;
    const int *expert_ids, *table, *pairs;
    const u32 *shrunk, *lora_b;
    const int *owners, *first_ranks, *adapters;
    float* deltas;
    const float *token_scales, *output_scales;
    int num_tokens, num_tiles, num_outputs, num_splits, num_groups, reciprocal;
    int num_stages, slot_bytes, is_fp32;
    int num_choices, first_expert, num_experts, num_sides, num_blocks, is_per_pair, is_per_side;
    int num_ranks, band;
    float gain;

    INLINE u32 num_panels() const { return (num_outputs + TILE - 1) / TILE; }
    INLINE u32 pieces_per_side() const { return IS_GATED ? num_panels() : (num_panels() + 1) / 2; }
    INLINE u32 pieces_per_block() const { return num_sides * pieces_per_side() * num_splits; }
    INLINE u32 group_of(u32 block) const { return __umulhi(4 * block, reciprocal); }
};

struct Work {
    int num_rows;  // None ends the kernel.
    int first_tile, end_tile, first_output, is_read_once;
    int panels[2];
    int entries[2][2 + NUM_WIDTHS];  // Their rows of `PackedMatrix.panels`, for EXL2.
    int first_ranks[2];
    u32 lora_steps[2];  // A bit for each 16 ranks from there on, if a row may need them.
    const u16* bias;
    i64 output_offset;
    u32 input_offsets[TOKENS];  // In units of 16 bytes.
    int output_rows[TOKENS];
    alignas(16) float weights[TOKENS];  // The router's or, if IS_FP8, the tokens' scales.
    float output_scales[IS_FP8 ? 2 * TILE : 1];

    // For one of the 256 threads that multiply, and one of its four outputs.
    INLINE float output_scale(u32 thread, int output) const {
        if constexpr (!IS_GATED || EXCHANGES) return output_scales[thread / 4 * 4 + output];
        return output_scales[output / 2 * TILE + thread / 4 * 2 + output % 2];
    }

    // A panel's tiles of the width at `index` lie between this bound and the next.
    INLINE int bound(u32 which, int index) const {
        if constexpr (HAS_ZERO_POINTS) return index && width(index - 1) <= 4 ? end_tile : 0;
        return min(entries[which][1 + index], end_tile);
    }
};

constexpr int NUM_WORKS = 4, NUM_INPUT_THREADS = USES_TMA ? 1 : 64;

// A ring of works, from the warp that writes them to each of those that read them.
struct Queue {
    u64 full[NUM_WORKS], empty[NUM_WORKS];
    Work works[NUM_WORKS];

    INLINE Work& claim(const Ring& ring) {
        mbarrier_wait(shared_address(empty + ring.index), ring.parity ^ 1);
        return works[ring.index];
    }

    INLINE void publish(Ring& ring) {
        mbarrier_arrive(shared_address(full + ring.index));
        ring.advance(NUM_WORKS);
    }

    template <typename Use>
    INLINE void for_each(Use use) {
        for (Ring ring;; ring.advance(NUM_WORKS)) {
            mbarrier_wait(shared_address(full + ring.index), ring.parity);
            if (!works[ring.index].num_rows) return;
            use(works[ring.index]);
            mbarrier_arrive(shared_address(empty + ring.index));
        }
    }
};

// All but the rows, for one of an expert's pieces. Returns the side.
INLINE u32 describe_piece(const Arguments& a, Work& work, u32 expert, u32 piece, u32 lane) {
    const u32 split = piece % a.num_splits, which = lane / 8 % 2;
    const u32 side = piece / a.num_splits / a.pieces_per_side();
    const u32 first = piece / a.num_splits % a.pieces_per_side() * (IS_GATED ? 1 : 2);
    const u32 matrix = side * a.num_experts + expert;
    // An odd panel is multiplied twice, and stored once.
    const u32 adjacent = min(first + which, a.num_panels() - 1);
    const u32 own = IS_GATED ? first + which * a.num_experts * a.num_panels() : adjacent;
    const u32 panel = work.panels[which] = matrix * a.num_panels() + own;
    if (!HAS_ZERO_POINTS) work.entries[which][lane % 8] = a.panels[panel * 8 + lane % 8];
    work.first_tile = split * a.num_tiles / a.num_splits;
    work.end_tile = (split + 1) * a.num_tiles / a.num_splits;
    work.first_output = first * TILE;
    work.bias = a.bias && !split ? a.bias + matrix * a.num_outputs : nullptr;
    const i64 first_row = split * a.num_choices * a.num_tokens;
    work.output_offset = (first_row * a.num_sides + side) * a.num_outputs;
    return side;
}

// Adapters are told apart by five bits. One that is taken for another only adds its zeros.
INLINE void describe_adapters(const Arguments& a, Work& work, u32 first_token, u32 lane) {
    u32 used = 0;
    for (u32 token = first_token + lane; token < first_token + work.num_rows; token += 32)
        used |= 1 << a.adapters[token] % 32;
    used = __reduce_or_sync(ALL_LANES, work.first_tile ? 0 : used);
    const u32 which = lane / 16, first = a.first_ranks[work.panels[which]];
    u32 steps = 0;
    for (u32 rank = first + lane % 16; rank < min(first + a.band, a.num_ranks); rank += 16)
        steps |= (a.owners[rank] > 0 && used >> a.owners[rank] % 32 & 1) << (rank - first) / 16;
    work.first_ranks[which] = first;
    work.lora_steps[which] = __reduce_or_sync(0xFFFF << 16 * which, steps);
}

INLINE void describe_scales(const Arguments& a, Work& work, u32 lane) {
    const u32 last = (IS_GATED ? 2 : 1) * a.num_outputs - 1;
#pragma unroll
    for (u32 first = 0; first < 2 * TILE; first += 32) {
        const u32 output = work.panels[first / TILE] * TILE + first % TILE + lane;
        work.output_scales[first + lane] = __ldg(a.output_scales + min(output, last));
    }
}

// Thread blocks that run at once share a few blocks of tokens, which then stay in the L2 cache.
INLINE void deal_dense(const Arguments& a, Queue& queue, Ring& ring, u32 lane) {
    constexpr u32 GROUP = 8;
    const u32 num_blocks = (a.num_tokens + TOKENS - 1) / TOKENS, per_block = a.pieces_per_block();
    for (u32 item = blockIdx.x; item < num_blocks * per_block; item += gridDim.x) {
        const u32 first_block = item / (GROUP * per_block) * GROUP;
        const u32 size = min(GROUP, num_blocks - first_block), rest = item % (GROUP * per_block);
        const u32 first_token = (first_block + rest % size) * TOKENS;
        Work& work = queue.claim(ring);
        describe_piece(a, work, 0, rest / size, lane);
        work.num_rows = min(TOKENS, a.num_tokens - first_token);
        work.is_read_once = num_blocks == 1;
        for (u32 row = lane; row < TOKENS; row += 32) {
            if (!USES_TMA) work.input_offsets[row] = (first_token + row) * a.num_tiles * (TILE / 8);
            work.output_rows[row] = first_token + row;
        }
        if constexpr (HAS_LORA) __syncwarp(), describe_adapters(a, work, first_token, lane);
        if constexpr (IS_FP8) __syncwarp(), describe_scales(a, work, lane);
        queue.publish(ring);
    }
}

// A block of `moe/blocks.py`: its expert, and its number of pairs, or any number if unsorted.
INLINE int2 find_block(const Arguments& a, int block) {
    if (block >= a.num_blocks) return {};
    if (a.table) return reinterpret_cast<const int2*>(a.table)[block];
    const int id = a.expert_ids[block];
    bool is_first = id >= a.first_expert;
#pragma unroll 8
    for (int earlier = 0; earlier < block; ++earlier) is_first &= a.expert_ids[earlier] != id;
    return {id - a.first_expert, is_first};
}

INLINE void describe_pairs(
    const Arguments& a, Work& work, int block, int2 found, u32 side, u32 lane
) {
    const auto put = [&](u32 row, u32 pair) {
        const u32 first = a.is_per_side ? side * a.num_choices * a.num_tokens : 0;
        const u32 source = first + (a.is_per_pair ? pair : pair % a.num_tokens);
        work.input_offsets[row] = source * a.num_tiles * (TILE / 8);
        work.output_rows[row] = pair;
        work.weights[row] = a.weights ? a.weights[pair] : 1.0f;
    };
    if (a.table) {
        for (int row = lane; row < found.y; row += 32) put(row, a.pairs[block * TOKENS + row]);
        work.num_rows = found.y;
    } else {
        int own = -1;
        for (int pair = lane; lane < a.num_tokens && pair < a.num_blocks; pair += a.num_tokens)
            if (a.expert_ids[pair] == found.x + a.first_expert) own = pair;
        const u32 members = __ballot_sync(ALL_LANES, own >= 0);
        if (own >= 0) put(__popc(members & (1 << lane) - 1), own);
        work.num_rows = __popc(members);
    }
    work.is_read_once = TOKENS <= 16;
}

// Only the blocks that have pairs are counted, so that all thread blocks get as many.
INLINE void deal_grouped(const Arguments& a, Queue& queue, Ring& ring, u32 lane) {
    // Only the down projection has weights, and by then the routing is several kernels old.
    if (!a.weights) pdl_wait();
    const u32 per_block = a.pieces_per_block();
    u32 item = blockIdx.x;
    for (int first = 0; first < a.num_blocks; first += 32) {
        const int2 own = find_block(a, first + lane);
        const u32 filled = __ballot_sync(ALL_LANES, own.y), num_items = __popc(filled) * per_block;
        const u32 rank = __popc(filled & (1 << lane) - 1);
        for (; item < num_items; item += gridDim.x) {
            const u32 holders = __ballot_sync(ALL_LANES, own.y && rank == item / per_block);
            const int holder = __ffs(holders) - 1;
            const int2 found = {__shfl_sync(ALL_LANES, own.x, holder),
                                __shfl_sync(ALL_LANES, own.y, holder)};
            Work& work = queue.claim(ring);
            const u32 side = describe_piece(a, work, found.x, item % per_block, lane);
            describe_pairs(a, work, first + holder, found, side, lane);
            queue.publish(ring);
        }
        item -= num_items;
    }
}

INLINE void deal(const Arguments& a, Queue& queue, u32 lane) {
    Ring ring;
    if constexpr (IS_GROUPED) deal_grouped(a, queue, ring, lane);
    else deal_dense(a, queue, ring, lane);
    queue.claim(ring).num_rows = 0;
    queue.publish(ring);
}
