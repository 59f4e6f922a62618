// Hopper's instructions that the kernels use. An address in shared memory is a 32-bit number.
//
// A number of 16 bits is fp16, unless IS_BFLOAT16. If IS_FP8, `wgmma` takes E4M3 instead.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

constexpr u32 ALL_LANES = ~0u;

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Programmatic dependent launch. `triton_utils.py` says what a kernel may touch before this call.
INLINE void pdl_wait() {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// Lets the next kernel start even before `pdl_wait`. Some block must still call that.
INLINE void pdl_launch_next() { asm volatile("griddepcontrol.launch_dependents;"); }

// A whole warpgroup gives registers up, or takes those that another gave up.
template <int COUNT>
INLINE void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void acquire_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// `__syncthreads` for some of a block's warps. Barrier 0 is that of the whole block.
template <int THREADS>
INLINE void barrier_sync(u32 number) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

template <int THREADS>
INLINE void barrier_arrive(u32 number) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

INLINE void mbarrier_init(u32 barrier, int num_arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(num_arrivals));
}

// Makes new barriers visible to TMA, and to the cluster's other blocks.
INLINE void mbarrier_publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INLINE void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrive, and make the phase wait for this many bytes of bulk copies too.
INLINE void mbarrier_expect(u32 barrier, u32 num_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(barrier), "r"(num_bytes) : "memory");
}

// Arrive once this thread's earlier `copy_async`s have landed.
INLINE void mbarrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Until the phase of this parity has ended. On a new barrier, parity 1 passes at once.
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred has_ended; retry:"
        "mbarrier.try_wait.parity.shared::cta.b64 has_ended, [%0], %1;"
        "@!has_ended bra retry; }"
        ::"r"(barrier), "r"(parity) : "memory");
}

// The two halves of a barrier for all threads of a cluster. It orders no memory.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same address in another block of the cluster.
INLINE u32 in_block(u32 place, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(place) : "r"(block));
    return place;
}

// To that block's shared memory, where its barrier counts the bytes.
INLINE void send(float number, u32 place, u32 barrier, int block) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
                 ::"r"(in_block(place, block)), "r"(in_block(barrier, block)), "f"(number)
                 : "memory");
}

INLINE void send(float4 numbers, u32 place, u32 barrier, int block) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2,%3,%4,%5}, [%1];"
        ::"r"(in_block(place, block)), "r"(in_block(barrier, block)),
        "f"(numbers.x), "f"(numbers.y), "f"(numbers.z), "f"(numbers.w) : "memory");
}

// A place in a ring of buffers, and the parity of the lap.
struct Ring {
    u32 index = 0, parity = 0;

    INLINE void advance(u32 size) {
        if (++index == size) index = 0, parity ^= 1;
    }
};

// 16 bytes.
INLINE void copy_async(u32 target, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// For data that is read once, which then leaves other data in the L2 cache.
INLINE u64 cache_policy(bool is_read_once) {
    u64 once, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
    return is_read_once ? once : usual;
}

// By TMA, the Tensor Memory Accelerator. The addresses and the size are multiples of 16.
INLINE void copy_bulk(u32 target, const void* source, u32 num_bytes, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;"
        ::"r"(target), "l"(source), "r"(num_bytes), "r"(barrier), "l"(policy) : "memory");
}

// The same, into the L2 cache.
INLINE void prefetch_bulk(const void* source, u32 num_bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(num_bytes));
}

struct alignas(64) TensorMap {
    u64 words[16];
};

INLINE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// By TMA. Whatever lies outside the tensor arrives as zeros, and counts among the barrier's bytes.
INLINE void copy_box(u32 target, const TensorMap& map, int4 at, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];"
        ::"r"(target), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
        : "memory");
}

// Orders this thread's view of shared memory before that of the tensor cores and TMA.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// `to_pair` puts two numbers in a word. An overflow of fp16 is clamped, and a NaN stays one.
#if IS_BFLOAT16
#define MMA_TYPES ".f32.bf16.bf16"

INLINE u32 to_pair(float low, float high) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

INLINE float to_float(u16 bits) { return __uint_as_float(u32(bits) << 16); }
#else
#define MMA_TYPES ".f32.f16.f16"

INLINE u32 to_pair(float low, float high) {
    u32 word;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

INLINE float to_float(u16 bits) {
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
    return number;
}
#endif

// Where the 16 bytes of a column lie, in rows of 128 bytes that start at a multiple of 1,024.
INLINE u32 swizzled(u32 row, u32 column) { return row * 128 + (column ^ row % 8) * 16; }

// The high word of a descriptor, which tells `wgmma` of such rows.
constexpr u64 SWIZZLED_ROWS = 1ull << 62 | 64ull << 32;

// Adding 1 moves it by 16 bytes.
INLINE u64 swizzled_descriptor(u32 first_row) {
    return SWIZZLED_ROWS | 1 << 16 | (first_row >> 4 & 0x3FFF);
}

// Four matrices of 8 by 8 numbers, a word of each for every lane. A lane gives one row's address.
INLINE void load_matrices(u32* words, u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row) : "memory");
}

INLINE void store_matrices(u32 row, const u32* words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// d += a @ b.T for one warp, where `a` is [16, 16] and `b` is [8, 16]. Lane `4 * row + quarter`
// gives two pairs of the rows `row` and `row + 8` of `a`, and of the row `row` of `b`.
INLINE void mma(float* d, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col" MMA_TYPES ".f32"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int MOST_PENDING>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(MOST_PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across an asynchronous instruction.
template <int SIZE>
INLINE void pin(float (&registers)[SIZE]) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int SIZE>
INLINE void pin(u32 (&registers)[SIZE]) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// The accumulators of a `wgmma`, as its first operands: their names, and their constraints.
#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64                                                                \
    NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
             ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128                                                               \
    NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
             ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
             ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108"    \
             ",%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120"     \
             ",%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define SUMS_8(d) SUMS_4(d), SUMS_4(d + 4)
#define SUMS_16(d) SUMS_8(d), SUMS_8(d + 8)
#define SUMS_32(d) SUMS_16(d), SUMS_16(d + 16)
#define SUMS_64(d) SUMS_32(d), SUMS_32(d + 32)
#define SUMS_128(d) SUMS_64(d), SUMS_64(d + 64)

// The instruction, up to the names of its accumulators.
#if IS_FP8
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {"
#define WGMMA_FLAGS ", 1, 1, 1;"
#else
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16" MMA_TYPES " {"
#define WGMMA_FLAGS ", 1, 1, 1, 0;"
#endif

// d += a @ b.T, where `a` is 64 rows of 32 bytes in registers, and `b` N of them in shared memory.
#define DEFINE_WGMMA(N, SIZE, OPERANDS)                                     \
    INLINE void wgmma(float (&d)[SIZE], const u32* a, u64 b) {              \
        asm volatile(WGMMA(N) NAMES_##SIZE "}, " OPERANDS WGMMA_FLAGS       \
                     : SUMS_##SIZE(d)                                       \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    }
DEFINE_WGMMA(16, 8, "{%8,%9,%10,%11}, %12")
DEFINE_WGMMA(32, 16, "{%16,%17,%18,%19}, %20")
DEFINE_WGMMA(64, 32, "{%32,%33,%34,%35}, %36")
DEFINE_WGMMA(128, 64, "{%64,%65,%66,%67}, %68")
