// One thread's part of a tile of `gemm/layout.py`. The arithmetic is that of `gemm/tiles.py`.
//
// HEADER_WORDS is the size of a header that lies apart, and is 0 where they are inline.
#pragma once
#include "ptx.cuh"

constexpr int TILE = 128, PLANE_BYTES = TILE * TILE / 8, NUM_WIDTHS = 6;
constexpr int INLINE_HEADER_BYTES = HEADER_WORDS ? 0 : 4 * TILE;
constexpr bool HAS_ZERO_POINTS = HEADER_WORDS == 96;

// What a token has for one tile. A tensor core takes 32 bytes of that in a step.
constexpr int ROW_BYTES = TILE * (IS_FP8 ? 1 : 2), NUM_STEPS = ROW_BYTES / 32;

constexpr int width(int index) { return index ? 7 - index : 8; }

// a * b + c, on words that each hold two fp16 numbers.
INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// Two such words, each times `factor`, as four numbers in FP8.
INLINE u32 to_fp8(u32 first, u32 second, u32 factor) {
    asm("{ .reg .b32 a, b; .reg .b16 low, high;"
        "mul.rn.f16x2 a, %0, %2; cvt.rn.satfinite.e4m3x2.f16x2 low, a;"
        "mul.rn.f16x2 b, %1, %2; cvt.rn.satfinite.e4m3x2.f16x2 high, b;"
        "mov.b32 %0, {low, high}; }"
        : "+r"(first) : "r"(second), "r"(factor));
    return first;
}

constexpr u32 twice(u32 half) { return half * 0x10001; }

constexpr u32 twice_power_of_two(int exponent) { return twice(15 + exponent << 10); }

template <int BITS>
class Tile {
public:
    // The headers follow the planes, and this thread's block has the one at `header_index`.
    INLINE Tile(const u32* words, u32 thread, u32 header_index) {
#pragma unroll
        for (int plane = 0; plane < BITS; ++plane)
            planes[plane] = reinterpret_cast<const uint4*>(words)[plane * TILE + thread];
        const u32* header = words + BITS * PLANE_BYTES / 4 + header_index * HEADER_WORDS;
        const u32 quad = thread / 4;
        if constexpr (HAS_ZERO_POINTS)
            take_scales(reinterpret_cast<const uint2*>(header + 32)[quad], header[quad]);
        else if constexpr (HEADER_WORDS)
            decode_scales(header[quad / 2] >> quad % 2 * 16 & 0xFFFF, header[16 + quad / 8]);
        else
            decode_scales(header[thread] & 0xFFFF, twice(header[thread] >> 16));
    }

    // GPTQ's, for one of 256 threads: two outputs of one tile, and then the same two of another.
    INLINE Tile(const u32* first, const u32* second, u32 thread, u32 header_index) {
        const u32 place = thread / 8 * 16 + thread % 4 * 4 + thread / 4 % 2 * 2;
#pragma unroll
        for (int plane = 0; plane < BITS; ++plane) {
            const uint2 a = *reinterpret_cast<const uint2*>(first + plane * 4 * TILE + place);
            const uint2 b = *reinterpret_cast<const uint2*>(second + plane * 4 * TILE + place);
            planes[plane] = make_uint4(a.x, a.y, b.x, b.y);
        }
        const u32 header = BITS * PLANE_BYTES / 4 + header_index * HEADER_WORDS;
        const u32 selector = thread / 4 % 2 ? 0x7632 : 0x5410;
        take_scales(
            {first[header + 32 + thread / 4], second[header + 32 + thread / 4]},
            __byte_perm(first[header + thread / 8], second[header + thread / 8], selector));
    }

    // A tensor core's left operand: outputs `2 * half` and the next, for one step. If IS_FP8, the
    // weights of each of the four outputs are rounded under its factor.
    INLINE void fragment(u32* words, int half, int step, const u32* factors = nullptr) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int output = 2 * half + i % 2, index = 2 * step + i / 2;
            if constexpr (IS_FP8) {
                const u32 first = pair(output, 2 * index), second = pair(output, 2 * index + 1);
                words[i] = to_fp8(first, second, factors[output]);
            } else {
                words[i] = pair(output, index);
            }
        }
    }

private:
    uint4 planes[BITS];
    u32 scales[4], offsets[4];

    // Inputs `2 * index` and the next of the thread's block, for one of its four outputs.
    INLINE u32 pair(int output, int index) const {
        constexpr u32 MASK = (1 << BITS) - 1;
        const int plane = index * BITS / 16, start = index * BITS % 16;
        u32 values, scale = scales[output];
        if (start + BITS > 16) {
            const u32 low = (1 << 16 - start) - 1;
            values = word(plane, output) >> start & twice(low);
            values |= word(plane + 1, output) << 16 - start & twice(MASK - low);
        } else {
            const int shift = 16 % BITS == 0 ? start / 8 * 8 : start + BITS > 11 ? 5 : 0;
            const int place = start - shift;
            values = word(plane, output) >> shift & twice(MASK << place);
            if (place) scale = fma_halves(scale, twice_power_of_two(-place), 0);
        }
        return fma_halves(values, scale, offsets[output]);
    }

    INLINE u32 word(int plane, int output) const {
        const uint4& words = planes[plane];
        return output == 0 ? words.x : output == 1 ? words.y : output == 2 ? words.z : words.w;
    }

    INLINE void take_scales(uint2 stored, u32 zero_points) {
#pragma unroll
        for (int output = 0; output < 4; ++output) {
            scales[output] = __byte_perm(stored.x, stored.y, 0x1010 + 0x2222 * output);
            const u32 minus_zero_point = __byte_perm(zero_points, 0x80, 0x4040 + 0x101 * output);
            offsets[output] = fma_halves(scales[output], minus_zero_point, 0);
        }
    }

    // EXL2's. From 1024 on, fp16 counts in ones, and a scale is (code + 1) ** 2 * unit.
    INLINE void decode_scales(u32 codes, u32 unit) {
        constexpr u32 MINUS_1023 = twice(0xE3FE), MINUS_ZERO_POINT = twice(0x8000 | 1 << BITS - 1);
#pragma unroll
        for (int output = 0; output < 4; ++output) {
            const u32 code = twice(codes) >> 4 * output & twice(0xF) | twice_power_of_two(10);
            const u32 root = fma_halves(code, twice_power_of_two(0), MINUS_1023);
            scales[output] = fma_halves(fma_halves(root, root, 0), unit, 0);
            offsets[output] = fma_halves(scales[output], MINUS_ZERO_POINT, 0);
        }
    }
};
