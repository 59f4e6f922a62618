// The GEMM's ring of stages in shared memory, and the warps that fill it.
#pragma once
#include "gemm_work.cuh"

static_assert(USES_TMA || !IS_FP8);

constexpr int MAX_STAGES = 16, INPUT_BYTES = TOKENS * ROW_BYTES;

// A dense matrix's first stages are filled while the kernel before it runs. More would delay that
// kernel's own loads.
constexpr int EARLY_STAGES = HAS_ZERO_POINTS ? 2 : 4;

struct Control {
    u64 full[MAX_STAGES], empty[MAX_STAGES];
    Queue queue;
    float4 exchanged[EXCHANGES ? 256 : 1];
};
static_assert(sizeof(Control) <= CONTROL_BYTES);

// Each stage's inputs, then each stage's two slots for weights, and then the `Control`.
extern __shared__ __align__(1024) char memory[];

struct Stages {
    const Arguments& a;
    Ring ring;

    INLINE char* slots(u32 stage) const {
        return memory + a.num_stages * INPUT_BYTES + stage * 2 * a.slot_bytes;
    }
    INLINE Control& control() const { return *reinterpret_cast<Control*>(slots(a.num_stages)); }
    INLINE u32 full() const { return shared_address(control().full + ring.index); }
    INLINE u32 empty() const { return shared_address(control().empty + ring.index); }
    INLINE u32 inputs() const { return shared_address(memory) + ring.index * INPUT_BYTES; }
    INLINE u32* slot(u32 which) const {
        return reinterpret_cast<u32*>(slots(ring.index) + which * a.slot_bytes);
    }
    INLINE void advance() { ring.advance(a.num_stages); }
};

// With HAS_DELTAS the kernel before is LoRA's, which lets this one start once it has the inputs.
INLINE void wait_for_inputs() {
    if constexpr (HAS_DELTAS) pdl_launch_next();
    else pdl_wait();
}

// One thread for each of the two panels.
INLINE void copy_weights(const Arguments& a, u32 which) {
    Stages stages{a};
    int num_early = EARLY_STAGES;
    stages.control().queue.for_each([&](const Work& work) {
        const i64 panel = work.panels[which];
        const i64 first_plane = HAS_ZERO_POINTS ? 4 * panel * a.num_tiles : work.entries[which][0];
        const char* words = a.words + first_plane * PLANE_BYTES;
        words += (panel * a.num_tiles + work.first_tile) * INLINE_HEADER_BYTES;
        const char* headers = a.headers + panel * a.num_groups * (4 * HEADER_WORDS);
        const u64 policy = cache_policy(work.is_read_once);
        int tile = work.first_tile;
        for (int index = 0; index < NUM_WIDTHS; ++index) {
            const u32 plane_bytes = width(index) * PLANE_BYTES;
            const u32 num_bytes = plane_bytes + INLINE_HEADER_BYTES;
            const int low = work.bound(which, index), high = work.bound(which, index + 1);
            words += (min(high, work.first_tile) - min(low, work.first_tile)) * plane_bytes;
            for (; tile < high; ++tile, words += num_bytes, stages.advance()) {
                const u32 group = a.group_of(4 * tile), slot = shared_address(stages.slot(which));
                const u32 header_bytes = (a.group_of(4 * tile + 3) - group + 1) * 4 * HEADER_WORDS;
                if (num_early-- == 0) wait_for_inputs();
                mbarrier_wait(stages.empty(), stages.ring.parity ^ 1);
                mbarrier_expect(stages.full(), num_bytes + header_bytes);
                copy_bulk(slot, words, num_bytes, stages.full(), policy);
                if constexpr (HEADER_WORDS) {
                    const char* own = headers + group * 4 * HEADER_WORDS;
                    copy_bulk(slot + num_bytes, own, header_bytes, stages.full(), policy);
                }
            }
        }
    });
}

// One thread. A stage holds the first 128 bytes of all rows, and then any more.
INLINE void copy_inputs(const Arguments& a) {
    Stages stages{a};
    prefetch_map(a.inputs);
    wait_for_inputs();
    stages.control().queue.for_each([&](const Work& work) {
        const int first_token = work.output_rows[0], end = work.end_tile;
        u32 scale_bytes = IS_FP8 ? (work.num_rows + 3) / 4 * 16 : 0;
        for (int tile = work.first_tile; tile < end; ++tile, stages.advance(), scale_bytes = 0) {
            const u32 full = stages.full();
            mbarrier_wait(stages.empty(), stages.ring.parity ^ 1);
            mbarrier_expect(full, INPUT_BYTES + scale_bytes);
            copy_box(stages.inputs(), a.inputs, {0, first_token, tile * ROW_BYTES / 128, 0}, full);
            if (!scale_bytes) continue;
            const float* scales = a.token_scales + first_token;
            copy_bulk(shared_address(work.weights), scales, scale_bytes, full, cache_policy(false));
        }
    });
}

// The same for rows that lie anywhere. Spare rows keep what they held, which reaches no other row's
// sums.
INLINE void gather_inputs(const Arguments& a, u32 thread) {
    constexpr int STEP = NUM_INPUT_THREADS / 16, UNROLLED = TOKENS < 16 ? 2 : TOKENS < 128 ? 4 : 8;
    const u32 column = thread % 16;
    Stages stages{a};
    wait_for_inputs();
    stages.control().queue.for_each([&](const Work& work) {
        const int num_rows = work.num_rows, end = work.end_tile;
        for (int tile = work.first_tile; tile < end; ++tile, stages.advance()) {
            const uint4* source = a.x + tile * 16 + column;
            const u32 half = stages.inputs() + column / 8 * (INPUT_BYTES / 2);
            mbarrier_wait(stages.empty(), stages.ring.parity ^ 1);
#pragma unroll 1
            for (int first = thread / 16; first < num_rows; first += UNROLLED * STEP) {
                u32 offsets[UNROLLED];
#pragma unroll
                for (int i = 0; i < UNROLLED; ++i)
                    offsets[i] = work.input_offsets[first + i * STEP];
#pragma unroll
                for (int i = 0; i < UNROLLED; ++i) {
                    const u32 place = swizzled(first + i % 2 * STEP, column % 8) + i / 2 * 1024;
                    if (first + i * STEP < num_rows) copy_async(half + place, source + offsets[i]);
                }
            }
            mbarrier_arrive_after_copies(stages.full());
        }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}
