// RMSNorm of a residual plus split-K's partials, for a step of few tokens.
//
// One multiprocessor would take over a microsecond just to read a token's partials. So a cluster
// takes a token, each of its threads takes four columns, and the warps send each other their sums
// of squares. If HAS_ORDER they send their columns too, since any block may want any of them.
//
// BLOCKS: in a cluster. WARPS: in a block. MOST_PARTS: of the delta.
#include "vectors.cuh"

constexpr int THREADS = 32 * WARPS, CLUSTER_WARPS = BLOCKS * WARPS;

// rms_norm.py says what these hold.
struct Arguments {
    float4* residual;
    const char *delta, *weights;
    const int4* order;
    uint2* normed;
    int num_tokens, num_parts, stride, size, width;
    float eps;
};

struct Shared {
    float4 row[HAS_ORDER ? BLOCKS * THREADS : 1];
    float sums[CLUSTER_WARPS];
    u64 has_all_blocks;
};

// The new residual. All parts are loaded before any is added, so that the loads overlap.
INLINE float4 add(const Arguments& a, u32 token, u32 place) {
    float4* residual = a.residual + token * (a.size / 4) + place;
    float4 parts[MOST_PARTS] = {}, x = __ldcg(residual);
#pragma unroll
    for (int part = 0; part < MOST_PARTS; ++part) {
        const u32 index = (part * a.num_tokens + token) * (a.stride / 4) + place;
        if (part < a.num_parts) parts[part] = load<IS_FP32_DELTA>(a.delta, index);
    }
#pragma unroll
    for (int part = 1; part < MOST_PARTS; ++part) parts[0] = parts[0] + parts[part];
    return *residual = x + parts[0];
}

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS, 1)
rms_norm(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    pdl_launch_next();
    const u32 token = blockIdx.x / BLOCKS, place = blockIdx.x % BLOCKS * THREADS + threadIdx.x;
    const u32 lane = threadIdx.x % 32, barrier = shared_address(&shared.has_all_blocks);
    if (threadIdx.x == 0) {
        mbarrier_init(barrier, 1);
        mbarrier_expect(barrier, sizeof(shared.sums) + (HAS_ORDER ? sizeof(shared.row) : 0));
        mbarrier_publish();
    }
    __syncthreads();
    cluster_arrive();
    const bool is_input = place < a.size / 4, is_output = place < a.width / 4;
    const float4 weights = is_input ? load<IS_FP32_WEIGHT>(a.weights, place) : float4{};
    const int4 sources = HAS_ORDER && is_output ? __ldcg(a.order + place) : int4{};
    cluster_wait();  // Every block's barrier is ready.
    pdl_wait();

    float4 x = is_input ? add(a, token, place) : float4{};
    float sum = sum_of_warp(dot(x, x));
    if (lane < BLOCKS) send(sum, shared_address(shared.sums + place / 32), barrier, lane);
    x = x * weights;
#pragma unroll
    for (int block = 0; HAS_ORDER && block < BLOCKS; ++block)
        send(x, shared_address(shared.row + place), barrier, block);
    mbarrier_wait(barrier, 0);

    sum = 0;
#pragma unroll
    for (int warp = 0; warp < CLUSTER_WARPS; ++warp) sum += shared.sums[warp];
    const float scale = rsqrtf(__fdividef(sum, a.size) + a.eps), *row = &shared.row->x;
    if (HAS_ORDER) x = {row[sources.x], row[sources.y], row[sources.z], row[sources.w]};
    if (is_output) a.normed[token * (a.width / 4) + place] = to_pairs(x * scale);
}
