// Causal attention that reads a paged cache in place, a few blocks at a time, with a running softmax.
#pragma once

#include <cmath>

#include "cache.h"
#include "rows.h"
#include "team.h"
#include "tile.h"

struct Batch {  // AttentionBatch in paged.py
    const int64_t* slot_mapping;
    const int32_t *query_starts, *context_lens, *block_tables;
    const int32_t* last_seen;  // or null
    int64_t tokens, sequences, table_width;
};

constexpr int TASK_ROWS = 48;    // queries that share each read of a key
constexpr int CHUNK_KEYS = 128;  // keys scored before their values are mixed in

// Some neighbouring tokens of one sequence. Its rows are their query heads that share one key-value head.
// One tile of rows dequantises an 8-bit cache as it reads, and several share a strip. The sums are the same.
class AttentionTask {
public:
    AttentionTask(const Attention& attention, const int32_t* blocks, int64_t kv_head, int64_t position,
                  int64_t tokens, const int32_t* last_seen)
        : a_(attention), blocks_(blocks), last_seen_(last_seen), kv_head_(kv_head), position_(position),
          end_(last_seen ? last_seen[tokens - 1] + 1 : position + tokens),
          group_(a_.heads / a_.kv_heads), rows_(tokens * group_),
          chunk_(ceil_div(CHUNK_KEYS, a_.block_size) * a_.block_size),
          value_vectors_(2 * ceil_div(a_.value_dim, 2 * LANES)), score_vectors_(ceil_div(chunk_, LANES) + 1),
          query_vectors_(a_.latent ? 2 * ceil_div(rows_, 2 * LANES) : ceil_div(a_.key_dim, LANES)) {
        int64_t queries = query_vectors_ * (a_.latent ? a_.key_dim : rows_);
        int64_t strip = a_.scales ? 2 * std::max(chunk_, a_.key_dim) + 1 : 0;
        queries_ = scratch(queries + rows_ * (value_vectors_ + score_vectors_ + 2) + strip);
        mixed_ = queries_ + queries;
        totals_ = mixed_ + rows_ * value_vectors_;
        peaks_ = totals_ + rows_;
        scores_ = peaks_ + rows_;
        strip_ = scores_ + rows_ * score_vectors_;
    }

    // `query` and `out` are [tokens, heads, ...], from this task's first token.
    void run(const float* query, float* out) {
        if (a_.latent) std::fill(queries_, mixed_, Vec{});
        std::fill(mixed_, peaks_, Vec{});
        for (int64_t row = 0; row < rows_; row++) begin_row(row, query + head_of(row) * a_.query_stride());
        // Blocks before the window have been given up, so they are not even read.
        for (int64_t from = a_.first_seen(position_) / a_.block_size * a_.block_size; from < end_;) {
            int64_t count = std::min(chunk_ - from % chunk_, end_ - from);
            if (a_.latent) score_latents(from, count);
            else score(from, count);
            for (int64_t row = 0; row < rows_; row++) weigh(row, from, count);
            mix(from, count);
            from += count;
        }
        for (int64_t row = 0; row < rows_; row++) {
            int64_t head = head_of(row);
            finish_row(row, query + head * a_.query_stride() + a_.key_dim, out + head * a_.value_dim);
        }
    }

private:
    // Counted through all of the task's tokens.
    int64_t head_of(int64_t row) const { return row / group_ * a_.heads + kv_head_ * group_ + row % group_; }

    void begin_row(int64_t row, const float* query) {
        if (a_.latent)
            for (int64_t d = 0; d < a_.key_dim; d++)
                ((float*)(queries_ + d * query_vectors_))[row] = query[d] * a_.scale;
        else
            for (int64_t d = 0; d < a_.key_dim; d += LANES)
                queries_[row * query_vectors_ + d / LANES] = load_first(query + d, a_.key_dim - d) * a_.scale;
        peaks_[row] = splat(a_.sinks ? a_.sinks[head_of(row) % a_.heads] : -3e38f);
        if (a_.sinks) totals_[row][0] = 1;
    }

    void finish_row(int64_t row, const float* gate, float* out) const {
        float share = 1 / sum_of(totals_[row]);
        for (int64_t d = 0, left = a_.value_dim; left > 0; d += LANES, left -= LANES) {
            Vec result = mixed_[row * value_vectors_ + d / LANES] * share;
            store_first(out + d, a_.gated ? result * sigmoid(load_first(gate + d, left)) : result, left);
        }
    }

    // Latents lie row by row, so here the lanes run over queries.
    void score_latents(int64_t from, int64_t count) {
        const int64_t size = a_.block_size, stride = score_vectors_ * LANES;
        for (int64_t start = 0; start < count; start += size)
            for_each_tile(std::min(size, count - start), [&](int64_t first, auto constant) {
                constexpr int height = constant;
                const int64_t block = blocks_[(from + start) / size];
                const float* keys = a_.scales ? dequantise_latents(block, first, height)
                                              : a_.page(block, kv_head_) + first * a_.key_dim;
                for (int64_t column = 0; column < query_vectors_; column += 2) {
                    Vec sums[height][2] = {};
                    accumulate(sums, keys, a_.key_dim, a_.key_dim, [&](int64_t d, Vec* w) ALWAYS_INLINE {
                        UNROLLED for (int v = 0; v < 2; v++) w[v] = queries_[d * query_vectors_ + column + v];
                    });
                    float scores[height][2 * LANES];
                    UNROLLED for (int k = 0; k < height; k++)
                        UNROLLED for (int v = 0; v < 2; v++) store(scores[k] + v * LANES, sums[k][v]);
                    float* to = (float*)scores_ + column * LANES * stride + start + first;
                    for (int64_t r = 0; r < std::min<int64_t>(2 * LANES, rows_ - column * LANES); r++)
                        for (int k = 0; k < height; k++) to[r * stride + k] = scores[k][r];
                }
            });
    }

    // scores = queries @ keys, for two vectors of keys at a time.
    void score(int64_t from, int64_t count) {
        const int64_t size = a_.block_size;
        const int32_t* block = blocks_ + from / size;
        for (int64_t start = 0, offset = 0; start + offset < count;) {
            Slot slots[2];
            float* to[2];
            for (int v = 0; v < 2; v++) {
                bool more = start + offset < count;
                slots[v] = more ? Slot{*block, offset} : slots[0];
                to[v] = more ? (float*)scores_ + start + offset : to[0];
                if ((offset += LANES) >= size) offset = 0, start += size, block++;
            }
            if (!a_.scales) score_keys(Keys<float>(a_, kv_head_, slots), to);
            else if (rows_ <= TILE_ROWS) score_keys(Keys<int8_t>(a_, kv_head_, slots), to);
            else score_keys(Strip::of(Keys<int8_t>(a_, kv_head_, slots), a_.key_dim, strip_), to);
        }
    }

    template <class Reader>
    void score_keys(const Reader keys, float* const (&to)[2]) {
        const int64_t stride = score_vectors_ * LANES;
        for_each_tile(rows_, [&](int64_t first, auto constant) {
            constexpr int height = constant;
            Vec sums[height][2] = {};
            accumulate(sums, (float*)(queries_ + first * query_vectors_), query_vectors_ * LANES, a_.key_dim, keys);
            UNROLLED for (int r = 0; r < height; r++)
                UNROLLED for (int v = 0; v < 2; v++) store(to[v] + (first + r) * stride, sums[r][v]);
        });
    }

    // Turn a row's scores into weights, and rescale what it has so far if its largest score has grown.
    void weigh(int64_t row, int64_t from, int64_t count) {
        Vec* scores = scores_ + row * score_vectors_;
        int64_t vectors = ceil_div(count, LANES), position = position_ + int(row) / int(group_);
        if (float cap = a_.softcap)
            for (int64_t v = 0; v < vectors; v++) scores[v] = hyperbolic_tangent(scores[v] / cap) * cap;
        float* each = (float*)scores;
        auto score_of = [&](int64_t key) { return each + std::clamp<int64_t>(key - from, 0, count); };
        std::fill(each, score_of(a_.first_seen(position)), -INFINITY);
        int64_t last = last_seen_ ? last_seen_[position - position_] : position;
        std::fill(score_of(last + 1), each + vectors * LANES, -INFINITY);

        Vec peak = peaks_[row], total = {};
        for (int64_t v = 0; v < vectors; v++) peak = larger(peak, scores[v]);
        peak = splat(largest_of(peak));
        for (int64_t v = 0; v < vectors; v++) total += scores[v] = exponential(scores[v] - peak);
        Vec shrink = exponential(peaks_[row] - peak);
        for (int64_t v = 0; v < value_vectors_; v++) mixed_[row * value_vectors_ + v] *= shrink;
        totals_[row] = totals_[row] * shrink + total;
        peaks_[row] = peak;
    }

    // mixed += weights @ values, over written slots only, for two vectors of each value at a time.
    void mix(int64_t from, int64_t count) {
        const int64_t size = a_.block_size, blocks_ahead = chunk_ / size;
        const int32_t* blocks = blocks_ + from / size;
        for (int64_t column = 0; column < value_vectors_; column += 2) {
            auto values = [&](auto cell, int64_t b) ALWAYS_INLINE {
                int64_t next = from + b * size + chunk_ < end_ ? blocks[b + blocks_ahead] : blocks[b];
                return Values<decltype(cell)>(a_, kv_head_, blocks[b], next, column * LANES);
            };
            if (!a_.scales) {
                mix_column(column, count, [&](int64_t b) ALWAYS_INLINE { return values(float(), b); });
            } else if (rows_ <= TILE_ROWS) {
                mix_column(column, count, [&](int64_t b) ALWAYS_INLINE { return values(int8_t(), b); });
            } else {
                for (int64_t start = 0, b = 0; start < count; start += size, b++)
                    Strip::of(values(int8_t(), b), std::min(size, count - start), strip_ + 2 * start);
                mix_column(column, count, [&](int64_t b) ALWAYS_INLINE { return Strip{strip_ + 2 * b * size}; });
            }
        }
    }

    // `reader_of(b)` reads the values of the chunk's block b.
    template <class ReaderOf>
    void mix_column(int64_t column, int64_t count, ReaderOf reader_of) {
        const int64_t size = a_.block_size, stride = score_vectors_ * LANES;
        for_each_tile(rows_, [&](int64_t first, auto constant) {
            constexpr int height = constant;
            Vec sums[height][2], *mixed = mixed_ + first * value_vectors_ + column;
            UNROLLED for (int r = 0; r < height; r++)
                UNROLLED for (int v = 0; v < 2; v++) sums[r][v] = mixed[r * value_vectors_ + v];
            for (int64_t start = 0, b = 0; start < count; start += size, b++) {
                const float* weights = (float*)scores_ + first * stride + start;
                accumulate(sums, weights, stride, std::min(size, count - start), reader_of(b));
            }
            UNROLLED for (int r = 0; r < height; r++)
                UNROLLED for (int v = 0; v < 2; v++) mixed[r * value_vectors_ + v] = sums[r][v];
        });
    }

    // `count` latents from `offset` in a block, as [count, key_dim]. What spills past a part is overwritten.
    const float* dequantise_latents(int64_t block, int64_t offset, int64_t count) {
        const int8_t* codes = a_.page<int8_t>(block, kv_head_) + offset * a_.key_dim;
        const float* key_scales = a_.page_scales(block, kv_head_) + offset;
        auto dequantise = [&](int64_t first, int64_t end, float scale) {
            for (int64_t i = first; i < end; i += LANES) store((float*)strip_ + i, widen_int8(codes + i) * scale);
        };
        for (int64_t k = 0; k < count; k++) {
            const int64_t row = k * a_.key_dim;
            dequantise(row, row + a_.value_dim, key_scales[a_.block_size + k]);
            dequantise(row + a_.value_dim, row + a_.key_dim, key_scales[k]);
        }
        return (float*)strip_;
    }

    const Attention& a_;
    const int32_t *blocks_, *last_seen_;
    const int64_t kv_head_, position_, end_, group_, rows_, chunk_, value_vectors_, score_vectors_;
    const int64_t query_vectors_;
    Vec* queries_;           // [rows, query_vectors]; for latents [key_dim, query_vectors]
    Vec* mixed_;             // [rows, value_vectors]
    Vec *totals_, *peaks_;   // [rows]: the sum of the weights, spread over the lanes; the largest score
    Vec* scores_;            // [rows, score_vectors]
    Vec* strip_;             // dequantised keys or values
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

// `query` and `out` are [tokens, heads, ...]. The cache already holds this step's keys and values.
inline void attend(Team& team, const Attention& attention, const Batch& batch, const Runs& runs,
                   const float* query, float* out) {
    team.share(runs.size() * attention.kv_heads, [&](int64_t index) {
        auto [sequence, first, count] = runs[index % runs.size()];
        int64_t position = batch.context_lens[sequence] - (batch.query_starts[sequence + 1] - first);
        int64_t head = first * attention.heads;
        const int32_t* blocks = batch.block_tables + sequence * batch.table_width;
        const int32_t* last_seen = batch.last_seen ? batch.last_seen + first : nullptr;
        AttentionTask task(attention, blocks, index / runs.size(), position, count, last_seen);
        task.run(query + head * attention.query_stride(), out + head * attention.value_dim);
    });
}
