// The instructions that only prefill attention uses.
#pragma once

#include "ptx.cuh"

// With a predicate and not a branch, the assembler still knows that the warp is converged.
#define IF_FIRST_OPERAND "{ .reg .pred is_wanted; setp.ne.u32 is_wanted, %0, 0; @is_wanted "

INLINE void store_if(u32 is_wanted, uint4* target, uint4 v) {
    asm volatile(IF_FIRST_OPERAND "st.global.v4.u32 [%1], {%2, %3, %4, %5}; }"
                 ::"r"(is_wanted), "l"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

INLINE void store_release_if(u32 is_wanted, u32* flag, u32 value) {
    asm volatile(IF_FIRST_OPERAND "st.release.gpu.global.u32 [%1], %2; }"
                 ::"r"(is_wanted), "l"(flag), "r"(value) : "memory");
}

INLINE u32 load_acquire(const u32* flag) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

INLINE uint4 load_shared(u32 source) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(source) : "memory");
    return v;
}

INLINE void store_shared(u32 target, uint4 v) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"r"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// What is computed from the result cannot be moved out of a loop, where it would hold registers.
INLINE u32 opaque(u32 x) {
    asm volatile("" : "+r"(x));
    return x;
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The low word of a `wgmma` descriptor for swizzled rows of 128 bytes. Adding 1 moves it by 16
// bytes. Only a transposed operand uses `panel_bytes`: from one 64 of its columns to the next.
INLINE u32 operand(u32 first_row, u32 panel_bytes = 16) {
    return opaque(first_row >> 4 & 0x3FFF | panel_bytes / 16 << 16);
}

INLINE u64 whole_descriptor(u32 low) { return SWIZZLED_ROWS | low; }

// d = a @ b.T, plus d if ADDS, where `a` is [64, 16], and `b` [N, 16] in shared memory.
template <bool ADDS>
INLINE void multiply_keys(float (&d)[32], u32 a, u32 b) {
    asm volatile(WGMMA(64) NAMES_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : SUMS_32(d) : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "n"(+ADDS));
}

template <bool ADDS>
INLINE void multiply_keys(float (&d)[64], u32 a, u32 b) {
    asm volatile(WGMMA(128) NAMES_64 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : SUMS_64(d) : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "n"(+ADDS));
}

template <bool ADDS>
INLINE void multiply_keys(float (&d)[32], const u32* a, u32 b) {
    asm volatile(WGMMA(64) NAMES_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
                 : SUMS_32(d)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)),
                   "n"(+ADDS));
}

template <bool ADDS>
INLINE void multiply_keys(float (&d)[64], const u32* a, u32 b) {
    asm volatile(WGMMA(128) NAMES_64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, 0;"
                 : SUMS_64(d)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)),
                   "n"(+ADDS));
}

// d += a @ b, where `a` is [64, 16] in registers, and `b` [16, N] in shared memory.
INLINE void multiply_values(float (&d)[64], const u32* a, u32 b) {
    asm volatile(WGMMA(128) NAMES_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : SUMS_64(d)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)));
}

INLINE void multiply_values(float (&d)[128], const u32* a, u32 b) {
    asm volatile(WGMMA(256) NAMES_128 "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
                 : SUMS_128(d)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)));
}
