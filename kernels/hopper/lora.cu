// Both of LoRA's GEMMs in one kernel, which runs beside the layer's own GEMM.
//
// A job is one matrix, one slot, and a few tokens that use the slot. A cluster takes a job: its
// blocks split the inputs, add up their sums through shared memory, and split the outputs. So no
// cluster waits for another, and the order of a token's sums depends on the matrix's shape alone.
//
// BLOCKS: in a cluster. TILES: of 16 ranks, in a slot. GROUPS: of 8 tokens, in a job.
// WINDOW: the tokens that are sorted into jobs together. IS_FP32_OUTPUT: or else of 16 bits.
#include "ptx.cuh"

#if IS_FP32_OUTPUT
using Output = float;
#else
using Output = u16;
#endif

constexpr int WARPS = 4, THREADS = 32 * WARPS, CLUSTER_WARPS = BLOCKS * WARPS;
constexpr int TOKENS = 8 * GROUPS, SUMS = TILES * TOKENS * 16;
// How many loads of 32 inputs, and of 64 outputs, a warp has the registers to keep in flight.
constexpr int INPUT_STEPS = 12 / (2 * TILES + GROUPS);
constexpr int OUTPUT_STEPS = TILES * GROUPS > 1 ? 1 : IS_FP32_OUTPUT ? 4 : 2;

struct Matrix {
    int first_output, num_outputs, first_rank, num_slot_ranks;
};

struct Stack {
    const u16 *a, *b;  // [ranks, inputs] and [ranks, outputs]
    const int* owners;
    int num_inputs, num_outputs, num_matrices, num_slots;
    Matrix matrices[4];
};

struct Arguments {
    Stack stack;
    const u16* x;
    const int* adapters;
    Output* output;
    int output_stride, num_tokens, num_window_jobs, is_beside_gemm;
};

struct Shared {
    float of_warps[WARPS][SUMS], of_blocks[BLOCKS][SUMS];  // [tile, token, rank] each
    int tokens[TOKENS];                                    // -1 past the last
    u64 has_all_blocks;
};

struct Job {
    int slot = -1, adapter;
    bool is_slots_first;
};

struct Eight {
    u32 pairs[4];
};

// Eight numbers, or zeros.
INLINE Eight load(const void* source, bool is_there) {
    Eight e = {};
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.b32 {%0,%1,%2,%3}, [%4]; }"
        : "+r"(e.pairs[0]), "+r"(e.pairs[1]), "+r"(e.pairs[2]), "+r"(e.pairs[3])
        : "l"(source), "r"(int(is_there)) : "memory");
    return e;
}

INLINE int warp_in_cluster() { return blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32; }

// A cluster brings a slot's weights into the L2 cache, with whole rows for each warp.
INLINE void prefetch(const Stack& stack, const Matrix& matrix, int slot) {
    if (threadIdx.x % 32) return;
#pragma unroll 1
    for (int row = warp_in_cluster(); row < 2 * matrix.num_slot_ranks; row += CLUSTER_WARPS) {
        i64 rank = matrix.first_rank + slot * matrix.num_slot_ranks + row / 2;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(stack.owners + rank));
        const u16* a = stack.a + rank * stack.num_inputs;
        const u16* b = stack.b + rank * stack.num_outputs + matrix.first_output;
        prefetch_bulk(row % 2 ? b : a, 2 * (row % 2 ? matrix.num_outputs : stack.num_inputs));
    }
}

// A window's jobs are numbered slot by slot. Every warp finds the same one.
INLINE Job find_job(const Arguments& args, const Matrix& matrix, u32 index, int* tokens) {
    int lane = threadIdx.x % 32, window = index / args.num_window_jobs;
    int first = window * WINDOW + lane, adapters[WINDOW / 32], owner = -1;
    if (lane < args.stack.num_slots)
        owner = __ldcg(args.stack.owners + matrix.first_rank + lane * matrix.num_slot_ranks);
#pragma unroll
    for (int i = 0; i < WINDOW / 32; ++i)
        adapters[i] = first + 32 * i < args.num_tokens ? __ldcg(args.adapters + first + 32 * i) : 0;

    int skipped = index % args.num_window_jobs * TOKENS;
#pragma unroll 1
    for (int slot = 0; slot < args.stack.num_slots; ++slot) {
        int adapter = __shfl_sync(ALL_LANES, owner, slot), count = 0;
#pragma unroll
        for (int each : adapters) count += each == adapter;
        count = __reduce_add_sync(ALL_LANES, count);
        if (skipped >= count) {
            skipped -= (count + TOKENS - 1) / TOKENS * TOKENS;
            continue;
        }
        if (threadIdx.x < TOKENS && skipped + lane >= count) tokens[lane] = -1;
        int before = -skipped;
#pragma unroll
        for (int i = 0; i < WINDOW / 32; ++i) {
            u32 owns = __ballot_sync(ALL_LANES, adapters[i] == adapter);
            u32 place = before + __popc(owns & (1u << lane) - 1);
            if (threadIdx.x < 32 && adapters[i] == adapter && place < TOKENS)
                tokens[place] = first + 32 * i;
            before += __popc(owns);
        }
        return {slot, adapter, window == 0 && skipped == 0};
    }
    return {};
}

// The warps take turns at 128 inputs, however many of them are in flight.
INLINE int first_input(u32 step) {
    return (step / 4 * CLUSTER_WARPS + warp_in_cluster()) * 128 + step % 4 * 32;
}

// Each warp's sums over its share of the inputs.
INLINE void shrink(const Arguments& args, int first_rank, int num_ranks, Shared& shared) {
    const int row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, width = args.stack.num_inputs;
    const u16* a = args.stack.a + i64(first_rank + row) * width;
    float sums[TILES * GROUPS][4] = {};
#pragma unroll 1
    for (u32 first = 0; first_input(first) < width; first += INPUT_STEPS) {
        Eight weights[INPUT_STEPS][2 * TILES], values[INPUT_STEPS][GROUPS];
#pragma unroll
        for (int step = 0; step < INPUT_STEPS; ++step) {
            const int input = first_input(first + step) + 8 * quarter;
            const bool is_input = input < width;
#pragma unroll
            for (int i = 0; i < 16 * TILES; i += 8)
                weights[step][i / 8] = load(a + i * width + input, is_input && row + i < num_ranks);
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) {
                const i64 token = shared.tokens[8 * group + row];
                values[step][group] = load(args.x + token * width + input, is_input && token >= 0);
            }
        }
#pragma unroll
        for (int step = 0; step < INPUT_STEPS; ++step)
#pragma unroll
            for (int i = 0; i < TILES * GROUPS; ++i) {
                const Eight* rows = weights[step] + i / GROUPS * 2;
                const u32 *low = rows[0].pairs, *high = rows[1].pairs;
                const u32* x = values[step][i % GROUPS].pairs;
                const u32 early[4] = {low[0], high[0], low[1], high[1]};
                const u32 late[4] = {low[2], high[2], low[3], high[3]};
                mma(sums[i], early, x);
                mma(sums[i], late, x + 2);
            }
    }
#pragma unroll
    for (int i = 0; i < TILES * GROUPS * 4; ++i) {
        const int token = 2 * quarter + i % 2, rank = row + i / 2 % 2 * 8;
        shared.of_warps[threadIdx.x / 32][i / 4 * THREADS + token * 16 + rank] = sums[i / 4][i % 4];
    }
}

// Every block gets this one's sums, with zeros for the ranks that the adapter leaves unused.
INLINE void send_sums(const int (&owners)[TILES], int adapter, Shared& shared) {
#pragma unroll
    for (int i = 0; i < TILES * GROUPS; ++i) {
        const int index = i * THREADS + threadIdx.x;
        float sum = 0;
#pragma unroll
        for (auto& sums : shared.of_warps) sum += sums[index];
        if (owners[i / GROUPS] != adapter) sum = 0;
        const u32 place = shared_address(&shared.of_blocks[blockIdx.x % BLOCKS][index]);
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
            send(sum, place, shared_address(&shared.has_all_blocks), block);
    }
}

// A lane gets four ranks of one token, in each group and tile.
INLINE void receive_sums(uint2 (&shrunk)[GROUPS][TILES], Shared& shared) {
    mbarrier_wait(shared_address(&shared.has_all_blocks), 0);
#pragma unroll
    for (int i = 0; i < TILES * GROUPS; ++i) {
        float4 total = {};
#pragma unroll
        for (auto& sums : shared.of_blocks) {
            const float4 own = reinterpret_cast<float4*>(sums + i * THREADS)[threadIdx.x % 32];
            total = {total.x + own.x, total.y + own.y, total.z + own.z, total.w + own.w};
        }
        shrunk[i % GROUPS][i / GROUPS] = {to_pair(total.x, total.y), to_pair(total.z, total.w)};
    }
}

// To eight outputs, which no other thread touches. In fp32 that needs no load.
INLINE void add(float* place, const float (&sums)[8], Eight) {
#pragma unroll
    for (int i = 0; i < 8; i += 4)
        asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(place + i),
                     "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3]) : "memory");
}

INLINE void add(u16* place, const float (&sums)[8], Eight before) {
    u32* pairs = before.pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        pairs[i] = to_pair(to_float(pairs[i]) + sums[2 * i],
                           to_float(pairs[i] >> 16) + sums[2 * i + 1]);
    __stwb(reinterpret_cast<uint4*>(place), {pairs[0], pairs[1], pairs[2], pairs[3]});
}

// A lane has four ranks of eight outputs in each tile, and gets those outputs of two tokens.
INLINE void multiply(float (&sums)[2][8], const Eight* weights, const uint2 (&shrunk)[TILES]) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
        float d[4] = {};
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            Eight a;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const Eight* ranks = weights + 4 * tile + i / 2 * 2;
                const u32 halves = i % 2 ? 0x7632 : 0x5410;
                a.pairs[i] = __byte_perm(ranks[0].pairs[pair], ranks[1].pairs[pair], halves);
            }
            const u32 b[2] = {shrunk[tile].x, shrunk[tile].y};
            mma(d, a.pairs, b);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i % 2][2 * pair + i / 2] = d[i];
    }
}

// The warps take turns at 64 outputs. Each reads its first weights before it waits for the GEMM.
INLINE void expand(const Arguments& args, const Matrix& matrix, int first_rank, Shared& shared) {
    constexpr int STEP = 64 * CLUSTER_WARPS;
    const int row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, width = args.stack.num_outputs;
    const int start = matrix.first_output + 64 * warp_in_cluster() + 8 * row;
    const int end = matrix.first_output + matrix.num_outputs;
    const u16* b = args.stack.b + i64(first_rank + 4 * quarter) * width;
    const int* tokens = shared.tokens + 2 * quarter;
    uint2 shrunk[GROUPS][TILES];
    receive_sums(shrunk, shared);
#pragma unroll 1
    for (int first = start; first - 8 * row < end; first += STEP * OUTPUT_STEPS) {
        Eight weights[OUTPUT_STEPS][4 * TILES], before[OUTPUT_STEPS][2 * GROUPS] = {};
#pragma unroll
        for (int step = 0; step < OUTPUT_STEPS; ++step)
#pragma unroll
            for (int i = 0; i < 4 * TILES; ++i) {
                const int rank = i / 4 * 16 + i % 4, output = first + STEP * step;
                const bool is_rank = rank + 4 * quarter < matrix.num_slot_ranks;
                weights[step][i] = load(b + rank * width + output, is_rank && output < end);
            }
        pdl_wait();
#pragma unroll
        for (int step = 0; step < (IS_FP32_OUTPUT ? 0 : OUTPUT_STEPS); ++step)
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; ++i) {
                const int token = tokens[i / 2 * 8 + i % 2], output = first + STEP * step;
                const Output* place = args.output + i64(token) * args.output_stride + output;
                before[step][i] = load(place, token >= 0 && output < end);
            }
#pragma unroll
        for (int step = 0; step < OUTPUT_STEPS; ++step)
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) {
                float sums[2][8];
                multiply(sums, weights[step], shrunk[group]);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const int token = tokens[8 * group + i], output = first + STEP * step;
                    Output* place = args.output + i64(token) * args.output_stride + output;
                    if (token >= 0 && output < end)
                        add(place, sums[i], before[step][2 * group + i]);
                }
            }
    }
}

// With 96 registers a thread, two blocks fit beside a block of the GEMM.
extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1)
__launch_bounds__(THREADS, TILES > 2 ? 2 : GROUPS == 1 ? 5 : 5 - TILES)
lora(const __grid_constant__ Arguments args) {
    extern __shared__ __align__(16) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (args.is_beside_gemm) pdl_launch_next();

    const u32 cluster = blockIdx.x / BLOCKS, index = cluster % args.stack.num_matrices;
    const Matrix& matrix = args.stack.matrices[index];
    const Job job = find_job(args, matrix, cluster / args.stack.num_matrices, shared.tokens);
    if (job.slot < 0) {
        if (blockIdx.x == 0) pdl_wait();  // Waiting for this kernel is waiting for the GEMM too.
        return;
    }
    if (threadIdx.x == 0) {
        mbarrier_init(shared_address(&shared.has_all_blocks), 1);
        mbarrier_expect(shared_address(&shared.has_all_blocks), sizeof(shared.of_blocks));
        mbarrier_publish();
    }
    __syncthreads();
    cluster_arrive();

    if (job.is_slots_first) prefetch(args.stack, matrix, job.slot);
    const int first_rank = matrix.first_rank + job.slot * matrix.num_slot_ranks;
    int owners[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        const int rank = 16 * tile + threadIdx.x % 16;
        const bool is_rank = rank < matrix.num_slot_ranks;
        owners[tile] = is_rank ? __ldcg(args.stack.owners + first_rank + rank) : -1;
    }
    if (!args.is_beside_gemm) pdl_wait();  // Or else that GEMM has waited for `x`.
    shrink(args, first_rank, matrix.num_slot_ranks, shared);
    __syncthreads();
    cluster_wait();  // Every block's barrier is ready.
    send_sums(owners, job.adapter, shared);
    expand(args, matrix, first_rank, shared);
}
