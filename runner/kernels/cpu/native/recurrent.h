// The convolution and the scan of recurrent.py, over a step's row of tokens.
#pragma once

#include "rows.h"
#include "team.h"
#include "tile.h"

struct States {  // StateBatch in recurrent.py; a negative state id is none
    const int32_t *query_starts, *sources, *targets;
    int64_t tokens, sequences;
};

struct Convolution {
    float* states;                // [2 * slots, taps - 1, channels]
    const float *weights, *bias;  // [taps, channels]; [channels] or null
    int64_t channels, taps, activate;
};

// One token's row of `out`. Like `x`, it is [tokens, channels].
inline void convolve(const Convolution& c, const States& batch, const float* x, int64_t token, float* out) {
    const int32_t* starts = batch.query_starts;
    const int64_t sequence = std::upper_bound(starts, starts + batch.sequences, token) - starts - 1;
    const int64_t source = batch.sources[sequence], target = batch.targets[token];
    const int64_t size = c.channels, kept = c.taps - 1;
    auto input_at = [&](int64_t offset) -> const float* {  // from the sequence's first token in this step
        if (offset >= 0) return x + (starts[sequence] + offset) * size;
        if (source >= 0) return c.states + (source * kept + kept + offset) * size;
        return nullptr;  // stands for zeros
    };
    out += token * size;
    if (c.bias) std::copy_n(c.bias, size, out);
    else std::fill_n(out, size, 0.f);
    for (int64_t tap = 0; tap < c.taps; tap++) {
        const float* input = input_at(token - starts[sequence] - kept + tap);
        if (tap > 0 && target >= 0) {
            float* saved = c.states + (target * kept + tap - 1) * size;
            if (input) std::copy_n(input, size, saved);
            else std::fill_n(saved, size, 0.f);
        }
        for (int64_t i = 0, left = size; input && left > 0; i += LANES, left -= LANES) {
            Vec weight = load_first(c.weights + tap * size + i, left);
            Vec sum = multiply_add(load_first(input + i, left), weight, load_first(out + i, left));
            store_first(out + i, tap == kept && c.activate ? silu(sum) : sum, left);
        }
    }
}

// One head's part of a slot, for one of the slot's two sides: ScanSlots in states.py.
struct HeadState {
    float *matrix, *values, *pending_sides, *key, *decay;
    float side;
};

struct Scan {
    float* states;  // [slots, heads, head_floats]
    int64_t heads, key_heads, key_dim, value_dim;
    int64_t decay_dim;  // 1, or key_dim
    int64_t slots, head_floats;

    // A token's row of inputs holds its queries, then its keys, then its values.
    int64_t keys_size() const { return key_heads * key_dim; }
    int64_t row_size() const { return 2 * keys_size() + heads * value_dim; }

    // From row `first` on.
    HeadState head_state(int64_t state, int64_t head, int64_t first) const {
        const int64_t side = state / slots;
        float* matrix = states + (state % slots * heads + head) * head_floats;
        float* values = matrix + value_dim * key_dim;
        float* keys = values + 2 * value_dim;
        float* decays = keys + 2 * key_dim;
        return {matrix + first * key_dim, values + first,           values + value_dim + first,
                keys + side * key_dim,    decays + side * decay_dim, float(side)};
    }
};

// Give one token's queries and keys the lengths that the delta rule wants.
inline void unit_lengths(const Scan& s, float* row) {
    for (int64_t head = 0; head < 2 * s.key_heads; head++, row += s.key_dim) {
        float squared = squared_length(row, s.key_dim) + 1e-6f;
        scale_row(row, s.key_dim, 1 / std::sqrt(head < s.key_heads ? squared * s.key_dim : squared));
    }
}

typedef float Quad __attribute__((vector_size(16)));

inline Quad sums_of(const Vec (&v)[4]) {
    Quad q[4] = {};
    UNROLLED for (int i = 0; i < 4; i++) {
        Vec whole = v[i];
        UNROLLED for (int lane = 0; lane < LANES; lane += 4)
            q[i] += Quad{whole[lane], whole[lane + 1], whole[lane + 2], whole[lane + 3]};
    }
    auto pairs = [](Quad a, Quad b) { return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]}; };
    return pairs(pairs(q[0], q[1]), pairs(q[2], q[3]));
}

struct HeadInputs {  // one head of one token
    const float *query, *key, *value, *decay, *beta;
    float query_times_key;
};

// What a token does to a matrix: it scales the columns by `decay`, then adds the product of `values` and `key`.
struct Update {
    const float *key, *decay;
    float* values;
};

// For four rows of a matrix, or the last `count`: apply the pending update, and work out this token's output
// and the values of its own update, which replace the pending ones. So a token takes one pass over the matrix.
template <bool DELTA_RULE, bool DECAY_BY_KEY>
inline void advance_rows(const HeadInputs& in, const Update& pending, int64_t size, int64_t first, int64_t count,
                         const float* from, float* to, float* out) {
    int64_t rows[4];
    Vec amounts[4], recalled[4] = {}, read[4] = {};
    UNROLLED for (int r = 0; r < 4; r++) {
        rows[r] = first + std::min<int64_t>(r, count - 1);
        amounts[r] = splat(pending.values[rows[r]]);
    }
    const Vec common_decay = splat(*pending.decay);
    auto advance_columns = [&](int64_t d, int64_t left) ALWAYS_INLINE {
        const Vec pending_key = load_first(pending.key + d, left);
        const Vec pending_decay = DECAY_BY_KEY ? load_first(pending.decay + d, left) : common_decay;
        Vec state[4];
        UNROLLED for (int r = 0; r < 4; r++) {
            const Vec decayed = load_first(from + rows[r] * size + d, left) * pending_decay;
            state[r] = multiply_add(pending_key, amounts[r], decayed);
        }
        Vec query = load_first(in.query + d, left), key = load_first(in.key + d, left);
        if (DECAY_BY_KEY) {
            query *= load_first(in.decay + d, left);
            key *= load_first(in.decay + d, left);
        }
        UNROLLED for (int r = 0; r < 4; r++) {
            store_first(to + rows[r] * size + d, state[r], left);
            read[r] = multiply_add(state[r], query, read[r]);
            if (DELTA_RULE) recalled[r] = multiply_add(state[r], key, recalled[r]);
        }
    };
    int64_t d = 0;
    for (; d + LANES <= size; d += LANES) advance_columns(d, LANES);
    if (d < size) advance_columns(d, size - d);

    const float decay = DECAY_BY_KEY ? 1 : *in.decay;
    Quad added = {in.value[rows[0]], in.value[rows[1]], in.value[rows[2]], in.value[rows[3]]};
    if (DELTA_RULE) added = (added - sums_of(recalled) * decay) * *in.beta;
    const Quad results = sums_of(read) * decay + added * in.query_times_key;
    UNROLLED for (int r = 0; r < 4; r++) {
        pending.values[rows[r]] = added[r];
        out[rows[r]] = results[r];
    }
}

template <bool DELTA_RULE, bool DECAY_BY_KEY>
inline void advance_matrix(const HeadInputs& in, const Update& pending, int64_t size, int64_t count,
                           const float* from, float* to, float* out) {
    for (int64_t r = 0; r < count; r += 4)
        advance_rows<DELTA_RULE, DECAY_BY_KEY>(in, pending, size, r, count - r, from, to, out);
}

inline float dot_product(const float* a, const float* b, int64_t size) {
    Vec sums = {};
    for (int64_t i = 0; i < size; i += LANES)
        sums = multiply_add(load_first(a + i, size - i), load_first(b + i, size - i), sums);
    return sum_of(sums);
}

struct ScanInputs {
    const float* rows;   // [tokens, row_size]
    const float* decay;  // [tokens, heads, decay_dim]
    const float* beta;   // [tokens, heads], or null
};

// Take `count` rows of one head's state, from row `first` on, through all of one sequence's tokens.
inline void scan_rows(const Scan& s, const States& batch, const ScanInputs& inputs, int64_t sequence,
                      int64_t head, int64_t first, int64_t count, float* out) {
    const int64_t size = s.key_dim;
    float* spare = (float*)scratch(ceil_div((count + 2) * size + count, LANES));  // for a matrix without a slot
    float *zeros = spare + count * size, *ones = zeros + size, *values = ones + size;
    std::fill_n(zeros, size, 0.f);
    std::fill_n(ones, size, 1.f);
    std::fill_n(values, count, 0.f);
    Update pending = {zeros, ones, values};  // changes nothing

    const float* from = spare;
    if (batch.sources[sequence] < 0) {
        std::fill_n(spare, count * size, 0.f);
    } else {
        const HeadState source = s.head_state(batch.sources[sequence], head, first);
        from = source.matrix;
        if (*source.pending_sides == source.side) {
            std::copy_n(source.values, count, values);
            pending = {source.key, source.decay, values};
        }
    }

    auto advance = s.decay_dim > 1 ? advance_matrix<false, true> : advance_matrix<false, false>;
    if (inputs.beta) advance = s.decay_dim > 1 ? advance_matrix<true, true> : advance_matrix<true, false>;
    for (int64_t token = batch.query_starts[sequence]; token < batch.query_starts[sequence + 1]; token++) {
        const int64_t cell = token * s.heads + head;
        const float* row = inputs.rows + token * s.row_size();
        const float* query = row + head / (s.heads / s.key_heads) * size;
        const float* key = query + s.keys_size();
        const float* value = row + 2 * s.keys_size() + head * s.value_dim + first;
        const float* decay = inputs.decay + cell * s.decay_dim;
        const float* beta = inputs.beta ? inputs.beta + cell : nullptr;
        const HeadInputs in = {query, key, value, decay, beta, dot_product(query, key, size)};

        const bool is_kept = batch.targets[token] >= 0;
        const HeadState target = is_kept ? s.head_state(batch.targets[token], head, first) : HeadState{spare};
        advance(in, pending, size, count, from, target.matrix, out + cell * s.value_dim + first);
        from = target.matrix;
        pending = {key, decay, values};
        if (!is_kept) continue;
        std::copy_n(values, count, target.values);
        std::fill_n(target.pending_sides, count, target.side);
        if (first == 0) {
            std::copy_n(key, size, target.key);
            std::copy_n(decay, s.decay_dim, target.decay);
        }
    }
}

constexpr int SCAN_FLOATS = 4096;  // of a state in one task, which stay in the L1 cache from token to token

// `decay` and `beta` are as in ScanInputs, and `out` is [tokens, heads, value_dim].
inline void scan(Team& team, const Scan& s, const States& batch, const float* inputs, const float* decay,
                 const float* beta, float* out) {
    const int64_t most_rows = 4 * ceil_div(SCAN_FLOATS / 4, s.key_dim);
    const int64_t parts = ceil_div(s.value_dim, most_rows);
    team.share(s.heads * parts * batch.sequences, [&](int64_t index) {
        // Heads outermost, so that one long prompt is spread over all threads.
        const int64_t sequence = index / parts % batch.sequences, head = index / parts / batch.sequences;
        const int64_t first = index % parts * most_rows, count = std::min(most_rows, s.value_dim - first);
        scan_rows(s, batch, {inputs, decay, beta}, sequence, head, first, count, out);
    });
}
