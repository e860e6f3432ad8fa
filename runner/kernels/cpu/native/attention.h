// Causal attention that reads a paged cache in place, a few blocks at a time, with a running softmax.
#pragma once

#include <cmath>

#include "team.h"
#include "tile.h"

struct Batch {  // AttentionBatch in paged.py
    const int64_t* slots;
    const int32_t *query_starts, *context_lens, *block_tables;
    int64_t tokens, sequences, table_width;
};

// Each block has a page for each key-value head: keys [head_dim, block_size], then values
// [block_size, head_dim]. Whole vectors are read past a row's end, and their spare lanes thrown away.
struct Attention {
    float* cache;
    int64_t heads, kv_heads, head_dim, block_size;
    int64_t window;        // 0: none
    float scale, softcap;  // softcap 0: none

    int64_t half_page() const { return head_dim * block_size; }
    float* page(int64_t block, int64_t kv_head) const {
        return cache + (block * kv_heads + kv_head) * 2 * half_page();
    }

    void write(int64_t slot, int64_t kv_head, const float* key, const float* value) const {
        float* keys = page(slot / block_size, kv_head);
        int64_t offset = slot % block_size;
        for (int64_t d = 0; d < head_dim; d++) keys[d * block_size + offset] = key[d];
        std::copy_n(value, head_dim, keys + half_page() + offset * head_dim);
    }
};

constexpr int TASK_ROWS = 48;    // queries that share each read of a key
constexpr int CHUNK_KEYS = 128;  // keys scored before their values are mixed in

// Some neighbouring tokens of one sequence. Its rows are their query heads that share one key-value head.
class AttentionTask {
public:
    AttentionTask(const Attention& attention, const int32_t* blocks, int64_t kv_head, int64_t position,
                  int64_t tokens)
        : a_(attention), blocks_(blocks), kv_head_(kv_head), position_(position), end_(position + tokens),
          group_(a_.heads / a_.kv_heads), rows_(tokens * group_),
          chunk_(ceil_div(CHUNK_KEYS, a_.block_size) * a_.block_size),
          head_vectors_(2 * ceil_div(a_.head_dim, 2 * LANES)), score_vectors_(ceil_div(chunk_, LANES) + 1) {
        queries_ = scratch(rows_ * (2 * head_vectors_ + score_vectors_ + 2));
        mixed_ = queries_ + rows_ * head_vectors_;
        totals_ = mixed_ + rows_ * head_vectors_;
        peaks_ = totals_ + rows_;
        scores_ = peaks_ + rows_;
    }

    // `query` and `out` are [tokens, heads, head_dim], from this task's first token.
    void run(const float* query, float* out) {
        for_each_head_vector([&](int64_t, int64_t vector, int64_t offset, int64_t left) {
            queries_[vector] = load_first(query + offset, left) * a_.scale;
        });
        std::fill(mixed_, peaks_, Vec{});
        std::fill(peaks_, scores_, splat(-3e38f));
        for (int64_t from = first_seen(position_) / chunk_ * chunk_; from < end_; from += chunk_) {
            int64_t count = std::min(chunk_, end_ - from);
            score(from, count);
            for (int64_t row = 0; row < rows_; row++) weigh(row, from, count);
            mix(from, count);
        }
        for (int64_t row = 0; row < rows_; row++) totals_[row] = splat(1 / sum_of(totals_[row]));
        for_each_head_vector([&](int64_t row, int64_t vector, int64_t offset, int64_t left) {
            store_first(out + offset, mixed_[vector] * totals_[row], left);
        });
    }

private:
    int64_t first_seen(int64_t position) const {
        return a_.window ? std::max<int64_t>(0, position + 1 - a_.window) : 0;
    }

    template <class Body>
    void for_each_head_vector(Body body) const {
        for (int64_t row = 0; row < rows_; row++) {
            int64_t head = row / group_ * a_.heads + kv_head_ * group_ + row % group_;
            for (int64_t d = 0; d < a_.head_dim; d += LANES)
                body(row, row * head_vectors_ + d / LANES, head * a_.head_dim + d, a_.head_dim - d);
        }
    }

    // scores = queries @ keys, for two vectors of keys at a time. Meanwhile fetches their values.
    void score(int64_t from, int64_t count) {
        const int64_t size = a_.block_size, half_page = a_.half_page(), stride = score_vectors_ * LANES;
        const int32_t* block = blocks_ + from / size;
        for (int64_t start = 0, offset = 0; start + offset < count;) {
            const float* keys[2];
            float* to[2];
            for (int v = 0; v < 2; v++) {
                bool more = start + offset < count;
                keys[v] = more ? a_.page(*block, kv_head_) + offset : keys[0];
                to[v] = more ? (float*)scores_ + start + offset : to[0];
                if ((offset += LANES) >= size) offset = 0, start += size, block++;
            }
            for_each_tile(rows_, [&](int64_t first, auto constant) {
                constexpr int height = constant;
                Vec sums[height][2] = {};
                const float* x = (float*)(queries_ + first * head_vectors_);
                accumulate(sums, x, head_vectors_ * LANES, a_.head_dim, [&](int64_t d, Vec* w) ALWAYS_INLINE {
                    UNROLLED for (int v = 0; v < 2; v++) {
                        if (v == 0 || LANES == 16) __builtin_prefetch(keys[v] + d * size + half_page);
                        w[v] = load(keys[v] + d * size);
                    }
                });
                UNROLLED for (int r = 0; r < height; r++)
                    UNROLLED for (int v = 0; v < 2; v++) store(to[v] + (first + r) * stride, sums[r][v]);
            });
        }
    }

    // Turn a row's scores into weights, and rescale what it has so far if its largest score has grown.
    void weigh(int64_t row, int64_t from, int64_t count) {
        Vec* scores = scores_ + row * score_vectors_;
        int64_t vectors = ceil_div(count, LANES), position = position_ + int(row) / int(group_);
        if (float cap = a_.softcap)
            for (int64_t v = 0; v < vectors; v++) scores[v] = hyperbolic_tangent(scores[v] / cap) * cap;
        float* each = (float*)scores;
        auto score_of = [&](int64_t key) { return each + std::clamp<int64_t>(key - from, 0, count); };
        std::fill(each, score_of(first_seen(position)), -INFINITY);
        std::fill(score_of(position + 1), each + vectors * LANES, -INFINITY);

        Vec peak = peaks_[row], total = {};
        for (int64_t v = 0; v < vectors; v++) peak = larger(peak, scores[v]);
        peak = splat(largest_of(peak));
        for (int64_t v = 0; v < vectors; v++) total += scores[v] = exponential(scores[v] - peak);
        Vec shrink = exponential(peaks_[row] - peak);
        for (int64_t v = 0; v < head_vectors_; v++) mixed_[row * head_vectors_ + v] *= shrink;
        totals_[row] = totals_[row] * shrink + total;
        peaks_[row] = peak;
    }

    // mixed += weights @ values, over written slots only. Meanwhile fetches the next chunk's keys.
    void mix(int64_t from, int64_t count) {
        const int64_t size = a_.block_size, head_dim = a_.head_dim, stride = score_vectors_ * LANES;
        const int32_t* blocks = blocks_ + from / size;
        const int64_t blocks_ahead = chunk_ / size;
        for (int64_t column = 0; column < head_vectors_; column += 2)
            for_each_tile(rows_, [&](int64_t first, auto constant) {
                constexpr int height = constant;
                Vec sums[height][2], *mixed = mixed_ + first * head_vectors_ + column;
                UNROLLED for (int r = 0; r < height; r++)
                    UNROLLED for (int v = 0; v < 2; v++) sums[r][v] = mixed[r * head_vectors_ + v];
                for (int64_t start = 0, b = 0; start < count; start += size, b++) {
                    const float* values = a_.page(blocks[b], kv_head_) + a_.half_page() + column * LANES;
                    bool more = from + start + chunk_ < end_;
                    const float* ahead =
                        more ? a_.page(blocks[b + blocks_ahead], kv_head_) + column * LANES : values;
                    const float* x = (float*)scores_ + first * stride + start;
                    int64_t written = std::min(size, count - start);
                    accumulate(sums, x, stride, written, [&](int64_t k, Vec* w) ALWAYS_INLINE {
                        UNROLLED for (int v = 0; v < 2; v++) {
                            if (v == 0 || LANES == 16) __builtin_prefetch(ahead + k * head_dim + v * LANES);
                            w[v] = load(values + k * head_dim + v * LANES);
                        }
                    });
                }
                UNROLLED for (int r = 0; r < height; r++)
                    UNROLLED for (int v = 0; v < 2; v++) mixed[r * head_vectors_ + v] = sums[r][v];
            });
    }

    const Attention& a_;
    const int32_t* blocks_;
    const int64_t kv_head_, position_, end_, group_, rows_, chunk_, head_vectors_, score_vectors_;
    Vec *queries_, *mixed_;  // [rows, head_vectors]
    Vec *totals_, *peaks_;   // [rows]: the sum of the weights, spread over the lanes; the largest score
    Vec* scores_;            // [rows, score_vectors]
};

struct TokenRun {
    int64_t sequence, first, count;
};
typedef std::vector<TokenRun> Runs;

// Cut each sequence's tokens into runs that make one task for each key-value head.
inline Runs token_runs(const Attention& attention, const Batch& batch) {
    int64_t most = std::max<int64_t>(1, TASK_ROWS * attention.kv_heads / attention.heads);
    Runs runs;
    for (int64_t s = 0; s < batch.sequences; s++)
        for (int64_t at = batch.query_starts[s], end = batch.query_starts[s + 1]; at < end; at += most)
            runs.push_back({s, at, std::min(most, end - at)});
    return runs;
}

// `query` and `out` are [tokens, heads, head_dim]. The cache already holds this step's keys and values.
inline void attend(Team& team, const Attention& attention, const Batch& batch, const Runs& runs,
                   const float* query, float* out) {
    team.share(runs.size() * attention.kv_heads, [&](int64_t index) {
        auto [sequence, first, count] = runs[index % runs.size()];
        int64_t position = batch.context_lens[sequence] - (batch.query_starts[sequence + 1] - first);
        int64_t offset = first * attention.heads * attention.head_dim;
        const int32_t* blocks = batch.block_tables + sequence * batch.table_width;
        AttentionTask task(attention, blocks, index / runs.size(), position, count);
        task.run(query + offset, out + offset);
    });
}
