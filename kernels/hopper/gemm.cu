// The GEMM of packed weights, dense or grouped, as a persistent and warp-specialized kernel.
//
// In the producer warpgroup, one warp deals out work, one copies weights, and two gather inputs,
// unless USES_TMA, when one thread copies those. The two consumer warpgroups each take a panel, and
// read the same inputs. They dequantize a part of a tile into registers while the tensor cores
// multiply the last part. If IS_FP8, the inputs are in FP8, and the weights are rounded to it
// there, as in `fp8/packed.py`.
#include "gemm_epilogue.cuh"
#include "gemm_stages.cuh"

constexpr int COMPILER_VERSION = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__;

// Whether a tile's last product is still pending as the next tile begins. With several loops, ptxas
// would reserve each one's operands for the whole kernel. Version 13.5 would wait after each wgmma.
[[maybe_unused]] constexpr bool OVERLAPS_TILES =
    HAS_ZERO_POINTS && MIN_TOKENS == TOKENS && COMPILER_VERSION <= 1302;

// With one group of steps in a tile, the next tile would overwrite its pending operands.
static_assert(2 * STEPS <= NUM_STEPS);

template <int BITS>
INLINE Tile<BITS> receive(const Stages& stages, int index, u32 which, u32 thread) {
    const Arguments& a = stages.a;
    const u32 block = 4 * index + thread % 4;
    const u32 header = HAS_ONE_HEADER ? 0 : a.group_of(block) - a.group_of(4 * index);
    mbarrier_wait(stages.full(), stages.ring.parity);
    if constexpr (IS_GATED && !EXCHANGES) return {stages.slot(0), stages.slot(1), thread, header};
    else return {stages.slot(which), thread % TILE, header};
}

INLINE void release(u32 empty) {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty);
}

// For 8 tokens, a warp's own instruction is faster than a warpgroup's, and gives the same bits.
template <int BITS>
INLINE void multiply(
    Sums<4>& sums, Stages& stages, const Work&, int first, int end, u32 which, u32 thread
) {
#pragma unroll 1
    for (int index = first; index < end; ++index, stages.advance()) {
        const Tile<BITS> tile = receive<BITS>(stages, index, which, thread);
#pragma unroll
        for (int step = 0; step < 8; step += 2) {
            const u32 half = stages.inputs() + step / 4 * (INPUT_BYTES / 2);
            u32 inputs[4], weights[4];
            load_matrices(inputs, half + swizzled(thread % 8, step % 4 * 2 + thread / 8 % 4));
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                tile.fragment(weights, i % 2, step + i / 2);
                mma(sums[i % 2], weights, inputs + i / 2 * 2);
            }
        }
        __syncwarp();
        release(stages.empty());
    }
}

// The weights are the left operand, the only one that a tensor core takes from registers.
template <int BITS, int SIZE>
INLINE void multiply(
    Sums<SIZE>& sums, Stages& stages, const Work& work, int first, int end, u32 which, u32 thread
) {
    u32 last = 0, factors[4];
#pragma unroll
    for (int i = 0; IS_FP8 && i < 4; ++i) {
        const float factor = __fdividef(stages.a.gain, work.output_scale(thread, i));
        factors[i] = to_pair(factor, factor);
    }
#pragma unroll 1
    for (int index = first; index < end; ++index, stages.advance()) {
        const u64 inputs = swizzled_descriptor(stages.inputs());
        const Tile<BITS> tile = receive<BITS>(stages, index, which, thread);
#pragma unroll
        for (int start = 0; start < NUM_STEPS; start += STEPS) {
            u32 weights[STEPS * 8];
#pragma unroll
            for (int i = 0; i < STEPS * 2; ++i)
                tile.fragment(weights + 4 * i, i % 2, start + i / 2, factors);
            pin(weights);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < STEPS * 2; ++i) {
                const int step = start + i / 2, offset = step / 4 * TOKENS * 128 + step % 4 * 32;
                wgmma(sums[i % 2], weights + 4 * i, inputs + offset / 16);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (OVERLAPS_TILES && start == 0 && index > first) release(last);
        }
        last = stages.empty();
        if (!OVERLAPS_TILES) wgmma_wait<0>(), release(last);
    }
    if (OVERLAPS_TILES) wgmma_wait<0>(), release(last);
    pin(sums[0]), pin(sums[1]);
}

// Read through the first lane, so that the compiler knows that a warp branches as one.
INLINE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

template <int INDEX = 0, int SIZE>
INLINE void multiply(Sums<SIZE>& sums, Stages& stages, const Work& work, u32 which, u32 thread) {
    if constexpr (!HAS_ZERO_POINTS || width(INDEX) == 4) {
        const int first = uniform(max(work.bound(which, INDEX), work.first_tile));
        const int end = uniform(work.bound(which, INDEX + 1));
        if (first < end) multiply<width(INDEX)>(sums, stages, work, first, end, which, thread);
    }
    if constexpr (INDEX + 1 < NUM_WIDTHS) multiply<INDEX + 1>(sums, stages, work, which, thread);
}

// A block that is not full takes the narrowest instruction that holds its rows.
template <int ROWS = TOKENS>
INLINE void compute(Stages& stages, const Work& work, u32 which, u32 thread) {
    if constexpr (ROWS > MIN_TOKENS) {
        const bool fits_half = uniform(work.num_rows) <= ROWS / 2;
        if (fits_half) return compute<ROWS / 2>(stages, work, which, thread);
    }
    Sums<ROWS / 2> sums = {};
    pin(sums[0]), pin(sums[1]);
    multiply(sums, stages, work, which, thread);
    if constexpr (IS_FP8) rescale(sums, work, thread);
    if constexpr (EXCHANGES) exchange(sums, stages.control().exchanged, which, thread);
    finish(sums, stages.a, work, which, thread);
}

extern "C" __global__ void __maxnreg__(REGISTERS) gemm(const __grid_constant__ Arguments a) {
    const u32 warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    Stages stages{a};
    Control& control = stages.control();
    if (threadIdx.x < MAX_STAGES) {
        mbarrier_init(shared_address(control.full + lane), 2 + NUM_INPUT_THREADS);
        mbarrier_init(shared_address(control.empty + lane), 8);
    }
    if (threadIdx.x < NUM_WORKS) {
        mbarrier_init(shared_address(control.queue.full + lane), 32);
        mbarrier_init(shared_address(control.queue.empty + lane), 2 + NUM_INPUT_THREADS + 256);
    }
    fence_async();
    __syncthreads();
    if (warp < 4) {
        release_registers<PRODUCER_REGISTERS>();
        if (warp == 0) deal(a, control.queue, lane);
        else if (warp > 1 && !USES_TMA) gather_inputs(a, threadIdx.x - 64);
        else if (USES_TMA && threadIdx.x == 64) copy_inputs(a);
        else if (warp == 1 && lane < 2) copy_weights(a, lane);
    } else {
        acquire_registers<(3 * REGISTERS - PRODUCER_REGISTERS) / 2>();
        control.queue.for_each([&](const Work& work) {
            compute(stages, work, warp / 4 - 1, threadIdx.x - 128);
            __syncwarp();
        });
    }
}
