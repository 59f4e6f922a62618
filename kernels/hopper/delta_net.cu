// Gated DeltaNet's decode, as in `linear_attention/decode.py`, for heads of 128 keys and values.
//
// A block takes one head of a token and its drafts. First each warp convolves one of the query, the
// key, the value and z, for all the tokens at once. Then each takes 32 columns of the matrix
// through the tokens, with no other warp's help. Last, each normalizes one token's output.
//
// The macros are the properties of `LinearAttentionParams`, and those that delta_net.py adds.
#include "vectors.cuh"

constexpr int SIZE = 128, TAPS = 4, RUN = 1 + MAX_DRAFTS;
constexpr int QUADS = SIZE / 4, CONV_QUADS = 3 * QUADS;  // Of four adjacent numbers.
enum Part { QUERY, KEY, VALUE, Z };

// [splits, tokens, columns]
struct Partials {
    const char* numbers;
    int num_splits, split_stride, width;
};

struct Arguments {
    Partials projected, gates;  // With `gate_weight`, `gates` holds that matrix's inputs.
    const char* gate_weight;
    const float4 *conv, *norm;
    const float *decay_rate, *dt_bias;
    float* cache;
    const int *cu_seqlens_q, *seq_lens;
    const int4* page_table;
    uint2* output;
    int page_stride, num_rows, rows_ahead;
    float eps;
};

struct Gates {
    float decay, beta;
};

struct Shared {
    float4 taps[TAPS][CONV_QUADS], history[TAPS - 1][CONV_QUADS], updates[MAX_UPDATES][2 * QUADS];
    float4 activated[RUN][4][QUADS], mixed[RUN][QUADS];
    float2 gate_sums[RUN][4];
    Gates gates[RUN];
    float decays[MAX_UPDATES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(16) Shared shared[];

INLINE u32 head() { return blockIdx.x % NUM_HEADS; }
INLINE u32 warp() { return threadIdx.x / 32; }
INLINE u32 lane() { return threadIdx.x % 32; }
INLINE u32 gate_column() { return head() / GROUP * GATE_STRIDE + head() % GROUP; }

struct State {
    float* first;

    INLINE State(const Arguments& a, i64 page)
        : first(a.cache + page * a.page_stride + head() * HEAD_STATE_SIZE) {}
    INLINE float4* quads(int start) const { return reinterpret_cast<float4*>(first + start); }
    INLINE float4* inputs(int index) const { return quads(MATRIX_SIZE) + index * CONV_QUADS; }
    INLINE float4* update(int index) const { return quads(PENDING_START) + index * 2 * QUADS; }
    INLINE void prefetch() const { prefetch_bulk(first, 4 * HEAD_STATE_SIZE); }

    INLINE void store_counters(int num_pending, int length) const {
        if (threadIdx.x < DECAYS_START - COUNTS_START) {
            const bool is_count = threadIdx.x < LENGTHS_START - COUNTS_START;
            first[COUNTS_START + threadIdx.x] = is_count ? num_pending : length;
        }
    }
};

// A thread has four columns, and of every 16 keys four.
struct Matrix {
    float4 rows[SIZE / 16][4] = {};

    static INLINE u32 quarter() { return lane() / 8; }
    static INLINE u32 column() { return 8 * warp() + lane() % 8; }

    // With each of its rows: the row, its place in a state, and its numbers in two vectors of keys.
    template <typename Use>
    INLINE void for_each(Use use, const float4* key = nullptr, const float4* query = nullptr) {
#pragma unroll
        for (int i = 0; i < SIZE / 16; ++i) {
            const float4 k = key ? key[4 * i + quarter()] : float4{};
            const float4 q = query ? query[4 * i + quarter()] : float4{};
#pragma unroll
            for (int j = 0; j < 4; ++j)
                use(rows[i][j], (16 * i + j) * QUADS, (&k.x)[j], (&q.x)[j]);
        }
    }

    static INLINE float4* cells(State state) {
        return state.quads(0) + 4 * quarter() * QUADS + column();
    }

    INLINE void load(State state) {
        for_each([&](float4& row, int place, float, float) { row = __ldcg(cells(state) + place); });
    }

    INLINE void store(State state) {
        for_each([&](float4& row, int place, float, float) { __stcg(cells(state) + place, row); });
    }

    INLINE void apply(float decay, const float4* key, float4 update) {
        for_each([&](float4& row, int, float k, float) { row = update * k + row * decay; }, key);
    }
};

INLINE float4 sum_of_quarters(float4 a) {
    return {sum_of_warp<8>(a.x), sum_of_warp<8>(a.y), sum_of_warp<8>(a.z), sum_of_warp<8>(a.w)};
}

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// A row of one token and its drafts, or 0 for any other row.
INLINE int count_run(const Arguments& a, u32 first) {
    const u32 row = first + lane();
    bool is_own = false;
    if (lane() < RUN && row < a.num_rows) {
        const int count = __ldcg(a.cu_seqlens_q + row + 1) - __ldcg(a.cu_seqlens_q + row);
        is_own = count == 1 & (__ldcg(&a.page_table[row].y) > 0) == (lane() > 0);
    }
    return __ffs(~__ballot_sync(ALL_LANES, is_own)) - 1;
}

// Each warp's share of b and dt. The projection has waited for the same inputs, so this need not.
INLINE void project_gates(const Arguments& a, u32 first, int num_tokens) {
    constexpr int WIDTH = NUM_GATE_INPUTS / 4;
    float2 sums[RUN] = {};
#pragma unroll
    for (int start = 0; start < WIDTH; start += SIZE) {
        const u32 place = start + threadIdx.x, weights = gate_column() * WIDTH + place;
        const float4 b = load<false>(a.gate_weight, weights);
        const float4 dt = load<false>(a.gate_weight, weights + DT_START * WIDTH);
#pragma unroll
        for (int token = 0; token < RUN; ++token) {
            const u32 row = first + min(token, num_tokens - 1);
            const float4 x = load<false>(a.gates.numbers, row * (a.gates.width / 4) + place);
            sums[token] = {sums[token].x + dot(x, b), sums[token].y + dot(x, dt)};
        }
    }
#pragma unroll
    for (int token = 0; token < RUN; ++token)
        shared->gate_sums[token][warp()] = {sum_of_warp(sums[token].x), sum_of_warp(sums[token].y)};
}

// A token's b and dt.
INLINE float2 read_gates(const Partials& gates, u32 first, u32 token) {
    const auto at = [&](u32 index) {
        if (IS_FP32_GATES) return __ldcg(reinterpret_cast<const float*>(gates.numbers) + index);
        return to_float(__ldcg(reinterpret_cast<const u16*>(gates.numbers) + index));
    };
    float2 sum = {};
    for (int part = 0; part < (NUM_GATE_INPUTS ? 4 : gates.num_splits); ++part) {
        const u32 b = part * gates.split_stride + (first + token) * gates.width + gate_column();
        const float2 own =
            NUM_GATE_INPUTS ? shared->gate_sums[token][part] : float2{at(b), at(b + DT_START)};
        sum = {sum.x + own.x, sum.y + own.y};
    }
    return sum;
}

INLINE void activate_gates(float2 gates, float rate, float dt_bias, u32 token) {
    const float x = gates.y + dt_bias, dt = fmaxf(x, 0) + log1pf(__expf(-fabsf(x)));
    shared->gates[token] = {__expf(dt * rate), sigmoid(gates.x)};
}

// The convolution's weights and last inputs, and the pending updates.
INLINE void fetch(const Arguments& a, State state, bool has_state, int num_accepted, int count) {
    const u32 thread = threadIdx.x, own_head = warp() == VALUE ? head() : head() / GROUP;
    if (warp() != Z) {
        const float4* taps = a.conv + warp() * (KEY_WIDTH / 4) + own_head * QUADS + lane();
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
            copy_async(shared_address(shared->taps[tap] + thread), taps + tap * (CONV_WIDTH / 4));
#pragma unroll
        for (int tap = 0; tap < TAPS - 1; ++tap) {
            float4* own = shared->history[tap] + thread;
            const float4* stored = state.inputs(num_accepted + tap) + thread;
            if (has_state) copy_async(shared_address(own), stored);
            else *own = {};
        }
    }
    for (int index = thread; index < count * 2 * QUADS; index += SIZE)
        copy_async(shared_address(shared->updates[0] + index), state.update(0) + index);
    if (thread < count) shared->decays[thread] = __ldcg(state.first + DECAYS_START + thread);
    asm volatile("cp.async.wait_all;" ::: "memory");
}

INLINE void load_inputs(float4 (&x)[RUN], const Partials& projected, u32 first, int num_tokens) {
    const u32 key = head() / GROUP * KEY_STRIDE + (warp() == QUERY ? QUERY_START : KEY_START);
    const u32 value = head() / GROUP * VALUE_STRIDE + head() % GROUP * SIZE;
    const u32 column = warp() < VALUE ? key : value + (warp() == VALUE ? VALUE_START : Z_START);
    constexpr int AT_ONCE = !IS_FP32_INPUT ? 1 : RUN > 4 ? 1 : RUN > 1 ? 2 : 4;
#pragma unroll 1
    for (int start = 0; start < projected.num_splits; start += AT_ONCE) {
        float4 parts[AT_ONCE * RUN] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE * RUN; ++i) {
            const u32 split = start + i / RUN, token = i % RUN;
            const u32 row = split * projected.split_stride + (first + token) * projected.width;
            if (split < projected.num_splits && token < num_tokens)
                parts[i] = load<IS_FP32_INPUT>(projected.numbers, (row + column) / 4 + lane());
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE * RUN; ++i) x[i % RUN] = x[i % RUN] + parts[i];
    }
}

// The input of a token of the run or, below 0, of one before it.
INLINE float4 input(const float4 (&x)[RUN], int token) {
    return token < 0 ? shared->history[token + TAPS - 1][threadIdx.x] : x[max(token, 0)];
}

INLINE void activate(const float4 (&x)[RUN]) {
#pragma unroll
    for (int token = 0; token < RUN; ++token) {
        float4 y = warp() == Z ? x[token] : float4{};
#pragma unroll
        for (int tap = 0; tap < TAPS && warp() != Z; ++tap)
            y = input(x, token + tap - (TAPS - 1)) * shared->taps[tap][threadIdx.x] + y;
        y = y * float4{sigmoid(y.x), sigmoid(y.y), sigmoid(y.z), sigmoid(y.w)};
        const float scale = rsqrtf((sum_of_warp(dot(y, y)) + 1e-6f) * (warp() == QUERY ? SIZE : 1));
        shared->activated[token][warp()][lane()] = y * (warp() < VALUE ? scale : 1);
    }
}

// The last inputs up to the run's first token, and then those of so many drafts.
INLINE void store_inputs(State state, const float4 (&x)[RUN], int num_drafts) {
#pragma unroll
    for (int index = 0; index < TAPS - 1 + MAX_DRAFTS; ++index)
        if (warp() != Z && index < TAPS - 1 + num_drafts)
            state.inputs(index)[threadIdx.x] = input(x, index - (TAPS - 2));
}

// The delta rule. Returns the update, which the output already counts.
INLINE float4 mix(Matrix& matrix, int token) {
    const auto& own = shared->activated[token];
    float4 recalled = {}, mixed = {};
    float score = 0;
    const auto add = [&](float4& row, int, float k, float q) {
        recalled = row * k + recalled, mixed = row * q + mixed, score += q * k;
    };
    matrix.for_each(add, own[KEY], own[QUERY]);
    const auto [decay, beta] = shared->gates[token];
    const float4 value = own[VALUE][Matrix::column()];
    const float4 update = (sum_of_quarters(recalled) * -decay + value) * beta;
    mixed = sum_of_quarters(mixed) * decay + update * sum_of_warp<8>(score);
    if (!Matrix::quarter()) shared->mixed[token][Matrix::column()] = mixed;
    return update;
}

INLINE void store_update(State state, int index, int token, float4 update) {
    if (warp() == KEY) state.update(index)[lane()] = shared->activated[token][KEY][lane()];
    if (!Matrix::quarter()) state.update(index)[QUADS + Matrix::column()] = update;
    if (threadIdx.x == 0) state.first[DECAYS_START + index] = shared->gates[token].decay;
}

// With 200 registers a thread, a block fits beside a block of the GEMM of up to 64 tokens.
extern "C" __global__ void __maxnreg__(REGISTERS) delta_net(const __grid_constant__ Arguments a) {
    const u32 row = blockIdx.x / NUM_HEADS;
    const int4 entries = __ldcg(a.page_table + row);
    const int length = __ldcg(a.seq_lens + row), num_tokens = count_run(a, row);
    if (num_tokens == 0) {
        if (blockIdx.x == 0) pdl_wait();  // The others make room for blocks that have work.
        return;
    }

    // The state was written by an earlier step, so it can be read while the projection still runs.
    const State state(a, entries.x), snapshot(a, entries.z);
    const bool has_state = length > 1, has_snapshot = entries.w > 0;
    if (NUM_GATE_INPUTS && has_state && threadIdx.x == 0) state.prefetch();
    int num_accepted = 0, num_pending = 0;
    if (has_state) {
        if (MAX_DRAFTS) num_accepted = length - 1 - int(__ldcg(state.first + LENGTHS_START));
        num_pending = int(__ldcg(state.first + COUNTS_START)) + num_accepted;
    }
    if (NUM_GATE_INPUTS) project_gates(a, row, num_tokens);
    Matrix matrix;
    if (has_state) matrix.load(state);
    const u32 later = row + a.rows_ahead * num_tokens;
    if (threadIdx.x == 0 && a.rows_ahead && later < a.num_rows)
        State(a, __ldcg(&a.page_table[later].x)).prefetch();
    const float rate = a.decay_rate[head()], dt_bias = a.dt_bias[head()];
    const float4 norm = a.norm ? a.norm[head() * QUADS + lane()] : float4{};
    fetch(a, state, has_state, num_accepted, num_pending);
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < num_pending; ++index) {
        const float4* update = shared->updates[index];
        matrix.apply(shared->decays[index], update, update[QUADS + Matrix::column()]);
    }
    const bool has_gates = warp() == Z && lane() < num_tokens;
    if (NUM_GATE_INPUTS && has_gates)
        activate_gates(read_gates(a.gates, row, lane()), rate, dt_bias, lane());
    pdl_wait();

    float4 x[RUN] = {};
    float2 gates = {};
    if (!NUM_GATE_INPUTS && has_gates) gates = read_gates(a.gates, row, lane());
    load_inputs(x, a.projected, row, num_tokens);
    if (!NUM_GATE_INPUTS && has_gates) activate_gates(gates, rate, dt_bias, lane());
    activate(x);
    const bool stays_pending = has_state && num_pending < MAX_PENDING;
    const int first_draft = stays_pending ? num_pending + 1 : 0;
    store_inputs(state, x, num_tokens - 1);
    state.store_counters(first_draft, length);
    if (has_snapshot) store_inputs(snapshot, x, 0), snapshot.store_counters(0, length);
    __syncthreads();

#pragma unroll 1
    for (int token = 0; token < (MAX_DRAFTS ? num_tokens : 1); ++token) {
        const float4 update = mix(matrix, token);
        if (token || stays_pending) store_update(state, first_draft + token - 1, token, update);
        const int num_stores = token ? 0 : !stays_pending + has_snapshot;
        if (num_stores || token + 1 < num_tokens)
            matrix.apply(shared->gates[token].decay, shared->activated[token][KEY], update);
#pragma unroll 1
        for (int i = 0; i < num_stores; ++i) matrix.store(i || stays_pending ? snapshot : state);
    }
    __syncthreads();

    for (int token = warp(); token < num_tokens; token += 4) {
        float4 y = shared->mixed[token][lane()];
        const float scale = rsqrtf(sum_of_warp(dot(y, y)) / SIZE + a.eps);
        if (a.norm) y = y * scale * norm * shared->activated[token][Z][lane()];
        a.output[((row + token) * NUM_HEADS + head()) * QUADS + lane()] = to_pairs(y);
    }
}
