// One layer's paged KV cache, in float32 or in 8 bits, and how the layer attends to it.
#pragma once

#include <algorithm>

#include "simd.h"

constexpr float LARGEST_CODE = 127, LEAST_PEAK = 1e-20f;  // as in layer_cache.py

// Writes the row's codes `stride` apart, and returns its scale.
inline float quantise_row(const float* row, int64_t size, int8_t* codes, int64_t stride) {
    Vec peaks = splat(LEAST_PEAK);
    for (int64_t d = 0; d < size; d += LANES) peaks = larger(peaks, magnitude(load_first(row + d, size - d)));
    const float scale = largest_of(peaks) / LARGEST_CODE;
    for (int64_t d = 0; d < size; d += LANES) {
        Ints rounded = nearest(load_first(row + d, size - d) / scale);
        for (int64_t i = 0; i < std::min<int64_t>(LANES, size - d); i++) codes[(d + i) * stride] = rounded[i];
    }
    return scale;
}

// Each block has a page for each key-value head: keys [key_dim, block_size], then values
// [block_size, value_dim]. A latent's page is [block_size, key_dim], and its values start those rows.
// Whole vectors are read past a row's end, and their spare lanes thrown away.
struct Attention {
    void* cache;         // float32, or with `scales` int8
    float* scales;       // [kv_heads, 2, block_size] in each block, or null
    const float* sinks;  // [heads], or null
    int64_t heads, kv_heads, key_dim, value_dim;
    int64_t window, chunked;  // window 0: none
    int64_t gated;            // each head's query is followed by a gate for its result
    int64_t latent, block_size, block_stride;
    float scale, softcap;     // softcap 0: none

    int64_t query_stride() const { return key_dim + gated * value_dim; }
    int64_t value_stride() const { return latent ? key_dim : value_dim; }
    int64_t values_start() const { return latent ? 0 : key_dim * block_size; }

    template <class Cell = float>
    Cell* page(int64_t block, int64_t kv_head) const {
        return (Cell*)cache + block * block_stride + kv_head * (values_start() + value_stride() * block_size);
    }

    // A scale for each of a page's keys, and then one for each of its values.
    float* page_scales(int64_t block, int64_t kv_head) const {
        return scales + block * (block_stride / 4) + 2 * kv_head * block_size;
    }

    void write(int64_t slot, int64_t kv_head, const float* key, const float* value) const {
        const int64_t block = slot / block_size, offset = slot % block_size;
        if (scales) return write_codes(block, offset, kv_head, key, value);
        float* keys = page(block, kv_head);
        std::copy_n(latent ? key : value, value_stride(), keys + values_start() + offset * value_stride());
        if (!latent)
            for (int64_t d = 0; d < key_dim; d++) keys[d * block_size + offset] = key[d];
    }

    void write_codes(int64_t block, int64_t offset, int64_t kv_head, const float* key, const float* value) const {
        int8_t* keys = page<int8_t>(block, kv_head);
        int8_t* row = keys + values_start() + offset * value_stride();
        float* key_scale = page_scales(block, kv_head) + offset;
        if (latent) *key_scale = quantise_row(key + value_dim, key_dim - value_dim, row + value_dim, 1);
        else *key_scale = quantise_row(key, key_dim, keys + offset, block_size);
        key_scale[block_size] = quantise_row(value, value_dim, row, 1);
    }

    int64_t first_seen(int64_t position) const {
        if (!window) return 0;
        return chunked ? position - position % window : std::max<int64_t>(0, position + 1 - window);
    }
};

// The readers below supply `accumulate` with two vectors at a time. A `Cell` is a float, or an int8_t code.

struct Slot {
    int64_t block, offset;
};

// Each dimension of the vectors of keys that start at two slots. Meanwhile fetches their values.
template <class Cell>
class Keys {
public:
    Keys(const Attention& a, int64_t kv_head, const Slot (&slots)[2])
        : stride_(a.block_size), to_values_(a.values_start()) {
        UNROLLED for (int v = 0; v < 2; v++) {
            cells_[v] = a.page<Cell>(slots[v].block, kv_head) + slots[v].offset;
            if (sizeof(Cell) == 1) scales_[v] = load(a.page_scales(slots[v].block, kv_head) + slots[v].offset);
        }
    }

    ALWAYS_INLINE void operator()(int64_t d, Vec* w) const {
        UNROLLED for (int v = 0; v < 2; v++) {
            const Cell* cells = cells_[v] + d * stride_;
            if (v == 0 || LANES == 16) __builtin_prefetch(cells + to_values_);
            if constexpr (sizeof(Cell) == 1) w[v] = widen_int8(cells) * scales_[v];
            else w[v] = load(cells);
        }
    }

private:
    const Cell* cells_[2];
    Vec scales_[2] = {};
    int64_t stride_, to_values_;
};

// Each of a block's values, from `first_dim` on. Meanwhile fetches the keys of the block `next`.
template <class Cell>
class Values {
public:
    ALWAYS_INLINE Values(const Attention& a, int64_t kv_head, int64_t block, int64_t next, int64_t first_dim)
        : cells_(a.page<Cell>(block, kv_head) + a.values_start() + first_dim),
          ahead_(a.page<Cell>(next, kv_head) + first_dim), stride_(a.value_stride()) {
        if (sizeof(Cell) > 1) return;
        scales_ = a.page_scales(block, kv_head) + a.block_size;
        __builtin_prefetch(a.page_scales(next, kv_head));
        __builtin_prefetch(a.page_scales(next, kv_head) + a.block_size);
    }

    ALWAYS_INLINE void operator()(int64_t k, Vec* w) const {
        UNROLLED for (int v = 0; v < 2; v++) {
            const int64_t at = k * stride_ + v * LANES;
            if (v == 0 || LANES == 16) __builtin_prefetch(ahead_ + at);
            if constexpr (sizeof(Cell) == 1) w[v] = widen_int8(cells_ + at) * scales_[k];
            else w[v] = load(cells_ + at);
        }
    }

private:
    const Cell *cells_, *ahead_;
    const float* scales_ = nullptr;
    int64_t stride_;
};

// A copy of what another reader supplies, small enough for the L1 cache.
struct Strip {
    const Vec* vectors;  // [depth, 2]

    template <class Reader>
    static Strip of(const Reader reader, int64_t depth, Vec* memory) {
        _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) reader(k, memory + 2 * k);
        return {memory};
    }

    ALWAYS_INLINE void operator()(int64_t k, Vec* w) const {
        UNROLLED for (int v = 0; v < 2; v++) w[v] = vectors[2 * k + v];
    }
};
