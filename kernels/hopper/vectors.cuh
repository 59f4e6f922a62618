// Arithmetic on four adjacent numbers.
#pragma once
#include "ptx.cuh"

// They are in fp32, or else of 16 bits.
template <bool IS_FP32>
INLINE float4 load(const char* numbers, u32 index) {
    if constexpr (IS_FP32) return __ldcg(reinterpret_cast<const float4*>(numbers) + index);
    const ushort4 bits = __ldcg(reinterpret_cast<const ushort4*>(numbers) + index);
    return {to_float(bits.x), to_float(bits.y), to_float(bits.z), to_float(bits.w)};
}

INLINE uint2 to_pairs(float4 a) { return {to_pair(a.x, a.y), to_pair(a.z, a.w)}; }

INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

INLINE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Over a warp's lanes or, with a stride, over those that lie so far apart.
template <int STRIDE = 1>
INLINE float sum_of_warp(float number) {
#pragma unroll
    for (int lanes = 16; lanes >= STRIDE; lanes /= 2)
        number += __shfl_xor_sync(ALL_LANES, number, lanes);
    return number;
}
