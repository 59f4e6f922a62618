// What the GEMM does with its sums: it scales them, adds a bias or adapters, and stores them.
//
// A thread has two sums, each of two adjacent outputs for two tokens in every 8. The second's
// outputs follow the first's or, if IS_GATED, are the same ones of the up projection.
#pragma once
#include "gemm_work.cuh"

template <int SIZE>
using Sums = float[2][SIZE];

// Where a sum has its first output, for the thread's token of this number. The second is 2 later.
constexpr int place_of(int number) { return number / 2 * 4 + number % 2; }

INLINE u32 row_of(int number) { return number / 2 * 8 + threadIdx.x % 4 * 2 + number % 2; }

// If IS_FP8: by the scales under which the weights and the inputs were rounded.
template <int SIZE>
INLINE void rescale(Sums<SIZE>& sums, const Work& work, u32 thread) {
#pragma unroll
    for (int number = 0; number < SIZE / 2; ++number) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float scale = work.output_scale(thread, i) * work.weights[row_of(number)];
            sums[i / 2][place_of(number) + i % 2 * 2] *= scale;
        }
    }
}

// The first warpgroup gets the first two of each four outputs, and the second gets the others.
template <int SIZE>
INLINE void exchange(Sums<SIZE>& sums, float4* exchanged, u32 which, u32 thread) {
    const auto meet = [&] { barrier_sync<64>(1 + thread / 32 % 4); };
#pragma unroll
    for (int first = 0; first < SIZE; first += 4) {
        float v[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) v[i] = which ? sums[0][first + i] : sums[1][first + i];
        exchanged[thread] = {v[0], v[1], v[2], v[3]};
        meet();
        const float4 other = exchanged[thread ^ 128];
        meet();
        const float theirs[4] = {other.x, other.y, other.z, other.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sums[0][first + i] = which ? theirs[i] : sums[0][first + i];
            sums[1][first + i] = which ? sums[1][first + i] : theirs[i];
        }
    }
}

// LoRA's expand GEMM for one sum, over the ranks of the adapters that the block's tokens use.
template <int SIZE>
INLINE void add_lora(
    float (&sum)[SIZE], const Arguments& a, const Work& work, u32 which, u32 column
) {
    const u32 lane = threadIdx.x % 32, num_pairs = (IS_GATED ? 2 : 1) * a.num_outputs / 2;
    const u32* outputs = a.lora_b + min(column / 2, num_pairs - 1);
    for (u32 steps = work.lora_steps[which]; steps; steps &= steps - 1) {
        const u32 first = work.first_ranks[which] + 16 * (__ffs(steps) - 1) + lane % 4 * 2;
        u32 weights[4] = {}, inputs[SIZE / 4][2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 rank = first + 8 * half;
            if (rank >= a.num_ranks) continue;
            const u32* shrunk = a.shrunk + rank / 8 * a.num_tokens * 4 + lane % 4;
            const u32 even = outputs[rank * num_pairs], odd = outputs[(rank + 1) * num_pairs];
#pragma unroll
            for (int i = 0; i < SIZE / 4; ++i) {
                const u32 token = min(work.output_rows[0] + 8 * i + lane / 4, a.num_tokens - 1);
                inputs[i][half] = __ldcg(shrunk + 4 * token);
            }
            weights[2 * half] = __byte_perm(even, odd, 0x5410);
            weights[2 * half + 1] = __byte_perm(even, odd, 0x7632);
        }
#pragma unroll
        for (int i = 0; i < SIZE / 4; ++i) mma(sum + 4 * i, weights, inputs[i]);
    }
}

// If IS_GATED: what LoRA's kernel has added to rows of zeros, which are left as zeros again.
template <int SIZE>
INLINE void add_deltas(Sums<SIZE>& sums, const Arguments& a, const Work& work, u32 column) {
    const u32 width = 2 * a.num_outputs, num_rows = work.num_rows;
    float* first = a.deltas + work.output_rows[0] * width + column;
    const auto place = [&](int i) {
        return reinterpret_cast<float2*>(first + row_of(i / 2) * width + i % 2 * a.num_outputs);
    };
    pdl_wait();
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
        const float2 delta = row_of(i / 2) < num_rows ? __ldcg(place(i)) : float2{};
        sums[i % 2][place_of(i / 2)] += delta.x;
        sums[i % 2][place_of(i / 2) + 2] += delta.y;
    }
#pragma unroll
    for (int i = 0; i < SIZE; ++i)
        if (row_of(i / 2) < num_rows) __stcg(place(i), float2{});
}

template <bool IS_FP32, int SIZE>
INLINE void store(const Sums<SIZE>& sums, const Arguments& a, const Work& work, u32 column) {
    constexpr int BYTES = IS_FP32 ? 4 : 2;
    float bias[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (work.bias) bias[i] = to_float(work.bias[column + i]);
    char* first = a.output + (work.output_offset + column) * BYTES;
    const u32 row_bytes = a.num_sides * a.num_outputs * BYTES, num_rows = work.num_rows;
#pragma unroll
    for (int number = 0; number < SIZE / 2; ++number) {
        const u32 row = row_of(number);
        float v[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            v[i] = sums[i / 2][place_of(number) + i % 2 * 2] + bias[i];
            if constexpr (IS_GROUPED) v[i] *= work.weights[row];
        }
        char* place = first + u64(u32(work.output_rows[row])) * row_bytes;
        if (row >= num_rows) continue;
        if constexpr (IS_FP32)
            __stwb(reinterpret_cast<float4*>(place), {v[0], v[1], v[2], v[3]});
        else
            __stwb(reinterpret_cast<uint2*>(place), {to_pair(v[0], v[1]), to_pair(v[2], v[3])});
    }
}

template <int SIZE>
INLINE void store_swiglu(const Sums<SIZE>& sums, const Arguments& a, const Work& work, u32 column) {
    const auto swiglu = [&](int i) {
        return __fdividef(sums[0][i], 1 + __expf(-sums[0][i])) * sums[1][i];
    };
    u32* first = reinterpret_cast<u32*>(a.output) + column / 2;
    const u32 row_words = a.num_outputs / 2, num_rows = work.num_rows;
#pragma unroll
    for (int number = 0; number < SIZE / 2; ++number) {
        const u32 row = row_of(number);
        const u32 word = to_pair(swiglu(place_of(number)), swiglu(place_of(number) + 2));
        u32* place = first + u64(u32(work.output_rows[row])) * row_words;
        if (row < num_rows) __stwb(place, word);
    }
}

// `thread` is one of the 256 that multiply, and `which` its warpgroup.
template <int SIZE>
INLINE void finish(Sums<SIZE>& sums, const Arguments& a, const Work& work, u32 which, u32 thread) {
    u32 column = work.first_output + thread / 4 * (IS_GATED ? 2 : 4);
    if constexpr (EXCHANGES) column = work.first_output + thread % 128 / 4 * 4 + 2 * which;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
        for (int i = 0; i < SIZE; ++i) sums[side][i] *= IS_FP8 ? 1 : a.gain;
        if constexpr (HAS_LORA) {
            const u32 own = column + side * (IS_GATED ? a.num_outputs : 2);
            add_lora(sums[side], a, work, IS_GATED ? side : which, own);
        }
    }
    if constexpr (HAS_DELTAS) add_deltas(sums, a, work, column);
    if constexpr (IS_GATED) return store_swiglu(sums, a, work, column);
    if (column >= a.num_outputs) return;
    if (a.is_fp32) store<true>(sums, a, work, column);
    else store<false>(sums, a, work, column);
}
