// Causal attention over pages, in the manner of FlashAttention 3. A persistent thread block has a
// producer warpgroup, and two consumer warpgroups that each take 64 of a tile's 128 queries.
//
// A consumer multiplies one step's keys and the last step's values together, and computes the
// softmax while the values and then the other consumer keep the tensor cores busy.
#include "prefill_load.cuh"

constexpr int SCORES = KEYS / 2, SUMS = HEAD_SIZE / 2;  // In each thread.
constexpr float LOWEST = -1e30f;  // Finite, since a query may see none of a piece's keys.
constexpr int MAX_LAG = 8;        // See `Softmax::fold`.
constexpr int HELD_PANELS = 2;    // Of the queries, in registers.
constexpr bool OVERLAPS_TASKS = QUERY_STAGES > 1;

// Accumulator `i` of a thread is in row `lane / 4 + 8 * half_of(i)` of its warp's 16, and in column
// `lane % 4 * 2 + column_of(i)`.
INLINE constexpr int half_of(int i) { return i / 2 % 2; }
INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// The online softmax of a thread's two rows. The sums are only of this thread's columns.
struct Softmax {
    float maxima[2] = {LOWEST, LOWEST}, sums[2] = {0, 0};

    // Turns scores into weights, and gives the factors for all earlier weights. A maximum may lag
    // by MAX_LAG powers of 2, so that most steps need not rescale the output.
    INLINE void fold(float (&scores)[SCORES], float scale, float (&decays)[2]) {
        float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
        for (int i = 4; i < SCORES; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float top = fmaxf(tops[2 * half], tops[2 * half + 1]);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2)) * scale;
            top = top > maxima[half] + MAX_LAG ? top : maxima[half];
            decays[half] = fast_exp2(maxima[half] - top);
            maxima[half] = top;
            sums[half] *= decays[half];
        }
#pragma unroll
        for (int i = 0; i < SCORES; ++i) {
            scores[i] = fast_exp2(fmaf(scores[i], scale, -maxima[half_of(i)]));
            sums[half_of(i)] += scores[i];
        }
    }
};

class Consumer {
    const Arguments& args;
    const u32 base, warp, lane = threadIdx.x % 32;
    const QueryPipe query_pipe{base};
    const KeyPipe key_pipe{base};
    const ValuePipe value_pipe{base};
    u32 query_use = ~0u, key_use = 0;
    Task task;  // Its horizon and its steps count down.
    Softmax softmax;
    float output[SUMS];
    u32 weights[SCORES / 2], queries[HEAD_SIZE / 4];  // Only of the HELD_PANELS.

    static constexpr u32 BEGINS_TILE = 1, FOLLOWS_ANOTHER = 2;  // A partial result's flag.

    // Ping-pong scheduling: the consumers take turns to start their multiplications.
    INLINE void await_turn() { barrier_sync<256>(1 + warp / 4); }
    INLINE void pass_turn() { barrier_arrive<256>(2 - warp / 4); }

    INLINE void next_task() {
        query_pipe.wait_until_full(++query_use);
        uint4 words = load_shared(Task::address(base, query_use));
        // The shuffles tell the compiler that branches on these are uniform.
        task = {words.x, __shfl_sync(ALL_LANES, int(words.y), 0),
                __shfl_sync(ALL_LANES, int(words.z), 0), __shfl_sync(ALL_LANES, words.w, 0)};
        softmax = {};
#pragma unroll
        for (int k = 0; k < 4 * HELD_PANELS; ++k) {
            u32 panel = query_pipe.buffer(query_use) + k / 4 * QUERY_PANEL_BYTES;
            u32 place = swizzled(warp * 16 + lane % 16, k % 4 * 2 + lane / 16);
            load_matrices(queries + 4 * k, panel + place);
        }
    }

    template <int K = 0>
    INLINE void multiply_all_keys(float (&scores)[SCORES], u32 a, u32 b) {
        u32 keys = b + K / 4 * (KEY_PANEL_BYTES / 16) + K % 4 * 2;
        if constexpr (K / 4 < HELD_PANELS) multiply_keys<(K > 0)>(scores, queries + 4 * K, keys);
        else multiply_keys<(K > 0)>(scores, a + K / 4 * (QUERY_PANEL_BYTES / 16) + K % 4 * 2, keys);
        if constexpr (K + 1 < HEAD_SIZE / 16) multiply_all_keys<K + 1>(scores, a, b);
    }

    INLINE void start_scores(float (&scores)[SCORES]) {
        u32 own_queries = query_pipe.buffer(query_use) + warp / 4 * 64 * 128;
        key_pipe.wait_until_full(key_use);
        await_turn();
        wgmma_fence();
        multiply_all_keys(scores, operand(own_queries), operand(key_pipe.buffer(key_use)));
        wgmma_commit();
    }

    INLINE void start_values() {
        u32 values = operand(value_pipe.buffer(key_use - 1), KEY_PANEL_BYTES);
        value_pipe.wait_until_full(key_use - 1);
        pin(output), pin(weights);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k)
            multiply_values(output, weights + 4 * k, values + k * (16 * 128 / 16));
        wgmma_commit();
    }

    INLINE void end_values() {
        wgmma_wait<0>();
        pin(output), pin(weights);
        value_pipe.release(key_use - 1);
    }

    template <bool IS_FIRST>
    INLINE void weigh(float (&scores)[SCORES], float (&decays)[2]) {
        pin(scores);
        key_pipe.release(key_use);
        if (HELD_PANELS == PANELS ? IS_FIRST : task.num_steps == 1) query_pipe.release(query_use);
        if (task.horizon < KEYS - 1) {
            u32 row = warp * 16 + lane / 4;
            int last = task.horizon - int(lane % 4 * 2);
            int lasts[2] = {last + int(row / GROUP), last + int((row + 8) / GROUP)};
#pragma unroll
            for (int i = 0; i < SCORES; ++i)
                if (column_of(i) > lasts[half_of(i)]) scores[i] = __int_as_float(0xFF800000);
        }
        softmax.fold(scores, args.scale, decays);
        pin(scores);
    }

    INLINE void end_step(const float (&scores)[SCORES]) {
#pragma unroll
        for (int i = 0; i < SCORES / 2; ++i) weights[i] = to_pair(scores[2 * i], scores[2 * i + 1]);
        ++key_use, --task.num_steps, task.horizon -= KEYS;
    }

    INLINE void clear_output() {
#pragma unroll
        for (int i = 0; i < SUMS; ++i) output[i] = 0;
    }

    // A task's first step, with no values to multiply beside it.
    INLINE void first_step() {
        float scores[SCORES], decays[2];
        start_scores(scores);
        pass_turn();
        clear_output();
        wgmma_wait<0>();
        weigh<true>(scores, decays);
        end_step(scores);
    }

    // If it is a task's first, the values are those of the task before.
    template <bool IS_FIRST>
    INLINE void step() {
        float scores[SCORES], decays[2];
        start_scores(scores);
        start_values();
        pass_turn();
        wgmma_wait<1>();
        weigh<IS_FIRST>(scores, decays);
        // This passes at once. It is a branch, and so keeps the assembler from moving the wait for
        // the values ahead of the softmax.
        value_pipe.wait_until_full(key_use - 1);
        end_values();
        end_step(scores);
        if (IS_FIRST) return;
        if (__all_sync(ALL_LANES, decays[0] == 1 && decays[1] == 1)) return;
#pragma unroll
        for (int i = 0; i < SUMS; ++i) output[i] *= decays[half_of(i)];
    }

    INLINE float4* partial(u32 block) const {
        return args.partials + (block * CONSUMER_WARPS + warp) * (SUMS / 4 + 1) * 32 + opaque(lane);
    }

    INLINE u32* flag(u32 block) const { return args.flags + block * CONSUMER_WARPS + warp; }

    INLINE void store_partial(const Task& done, const Softmax& state) {
        float4* target = partial(blockIdx.x);
        __stcg(target, {state.maxima[0], state.maxima[1], state.sums[0], state.sums[1]});
#pragma unroll
        for (int i = 0; i < SUMS; i += 4)
            __stcg(target += 32, {output[i], output[i + 1], output[i + 2], output[i + 3]});
        __syncwarp();
        u32 kind = done.bits & Task::RESUMES ? FOLLOWS_ANOTHER : BEGINS_TILE;
        store_release_if(lane == 0, flag(blockIdx.x), kind);
    }

    // The tile's other pieces are with the blocks just before this one, which start no later.
    INLINE void merge_partials() {
        for (u32 block = blockIdx.x - 1, kind = 0; kind != BEGINS_TILE; --block) {
            while (!__all_sync(ALL_LANES, kind = load_acquire(flag(block)))) {}
            if (lane == 0) *flag(block) = 0;
            const float4* source = partial(block);
            float4 state = __ldcg(source);
            float maxima[2] = {state.x, state.y}, sums[2] = {state.z, state.w}, own[2], other[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                float top = fmaxf(softmax.maxima[half], maxima[half]);
                own[half] = fast_exp2(softmax.maxima[half] - top);
                other[half] = fast_exp2(maxima[half] - top);
                softmax.maxima[half] = top;
                softmax.sums[half] = softmax.sums[half] * own[half] + sums[half] * other[half];
            }
#pragma unroll
            for (int i = 0; i < SUMS; i += 4) {
                float4 four = __ldcg(source += 32);
                output[i] = output[i] * own[0] + four.x * other[0];
                output[i + 1] = output[i + 1] * own[0] + four.y * other[0];
                output[i + 2] = output[i + 2] * own[1] + four.z * other[1];
                output[i + 3] = output[i + 3] * own[1] + four.w * other[1];
            }
        }
    }

    // Each warp passes its rows through shared memory, a panel at a time, to write whole lines.
    INLINE void store_output(const Task& done, const Softmax& state) {
        float factors[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float sum = state.sums[half] + __shfl_xor_sync(ALL_LANES, state.sums[half], 1);
            factors[half] = fast_inverse(sum + __shfl_xor_sync(ALL_LANES, sum, 2));
        }
        u32 lane = opaque(this->lane), staging = base + STAGING + warp * STAGING_BYTES;
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            u32 pairs[16];
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const float* two = output + panel * 32 + 2 * i;
                pairs[i] = to_pair(two[0] * factors[i % 2], two[1] * factors[i % 2]);
            }
            __syncwarp();
#pragma unroll
            for (int k = 0; k < 4; ++k)
                store_matrices(staging + swizzled(lane % 16, 2 * k + lane / 16), pairs + 4 * k);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                u32 row = 4 * i + lane / 8, query = warp * 16 + row;
                u64 head = done.first_head + query / GROUP * (KV_HEADS * GROUP) + query % GROUP;
                uint4 words = load_shared(staging + swizzled(row, lane % 8));
                uint4* target = args.output + head * (HEAD_SIZE / 8) + lane % 8 + panel * 8;
                store_if(query < done.num_queries(), target, words);
            }
        }
    }

    INLINE void store(const Task& done, const Softmax& state) {
        if (done.bits & Task::ENDS_TILE) store_output(done, state);
        else store_partial(done, state);
    }

  public:
    INLINE Consumer(const Arguments& args, u32 base, u32 warp)
        : args(args), base(base), warp(warp) {}

    INLINE void run() {
        next_task();
        if (task.num_steps == 0) return;
        if (warp >= 4) pass_turn();
        first_step();
        while (true) {
#pragma unroll 1
            while (task.num_steps > 0) step<false>();
            if (task.bits & Task::IS_LAST) break;
            if (OVERLAPS_TASKS) {
                Task done = task;
                Softmax state = softmax;
                next_task();
                step<true>();
                store(done, state);
                clear_output();
            } else {
                start_values();
                end_values();
                store(task, softmax);
                next_task();
                first_step();
            }
        }
        start_values();
        end_values();
        if (warp < 4) await_turn();  // So that no barrier is left half full.
        if (task.bits & Task::RESUMES && task.bits & Task::ENDS_TILE) merge_partials();
        store(task, softmax);
    }
};

extern "C" __global__ void __launch_bounds__(384, 1)
prefill(const __grid_constant__ Arguments args) {
    extern __shared__ char memory[];
    u32 base = (shared_address(memory) + 1023) & ~1023u;
    u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
        QueryPipe{base}.init(), KeyPipe{base}.init(), ValuePipe{base}.init();
        mbarrier_publish();
    }
    __syncthreads();
    if (warp < 4) {
        produce(args, base, warp);
    } else {
        acquire_registers<240>();
        pdl_wait();
        Consumer(args, base, warp - 4).run();
    }
}
