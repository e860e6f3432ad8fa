// What is done to weights once, at load: quantising them, and laying them out in panels.
#pragma once

#include "codes.h"

// Rows of plain weights or of codes, one a byte. Strides count elements.
struct Source {
    const char* values;
    int64_t row_stride, column_stride;
    const uint16_t *scales, *offsets;  // float16, [outputs, groups]
};

// Some inputs at a time, so that the rows are read and the panel is written within the L1 cache.
template <class T>
void pack_plain(const Matrix& matrix, const Source& source, int64_t index, int64_t rows) {
    T* panel = (T*)matrix.panel(index);
    const int64_t stride = source.column_stride;
    for (int64_t first = 0; first < matrix.inputs; first += 64)
        for (int64_t r = 0, end = std::min(first + 64, matrix.inputs); r < rows; r++) {
            const T* from = (const T*)source.values + (index * PANEL + r) * source.row_stride;
            // bfloat16's two vectors are interleaved.
            T* to = panel + (matrix.format == BFLOAT16 ? r % LANES * 2 + r / LANES : r);
            _Pragma("GCC unroll 8") for (int64_t k = first; k < end; k++) to[k * PANEL] = from[k * stride];
        }
}

// The inverse of `read_plane`, for all eight vectors.
template <int BITS, int AT>
inline void write_plane(const Bits (&codes)[STEPS][2], char* plane) {
    constexpr int PER_BYTE = 8 / BITS;
    constexpr uint32_t MASK = ((1u << BITS) - 1) * 0x01010101;
    Bits packed[BITS] = {};
    UNROLLED for (int vector = 0; vector < 2 * STEPS; vector++) {
        const Bits field = codes[vector / 2][vector % 2] >> AT & MASK;
        packed[vector / PER_BYTE] |= field << vector % PER_BYTE * BITS;
    }
    std::memcpy(plane, packed, sizeof packed);
}

// The inverse of `unpack_step`, for a whole block.
inline void pack_block(const Bits (&codes)[STEPS][2], Format format, char* block) {
    with_format<CODES2, TABLE4>(format, [&](auto constant) {
        constexpr int LOW = low_bits(decltype(constant)::value), HIGH = high_bits(decltype(constant)::value);
        write_plane<LOW, 0>(codes, block);
        if constexpr (HIGH > 0) write_plane<HIGH, LOW>(codes, block + LOW * VECTOR_BYTES);
    });
}

inline void pack_codes(const Matrix& matrix, const Source& source, int64_t index, int64_t rows) {
    char* at = matrix.panel(index);
    const int64_t groups = ceil_div(matrix.inputs, matrix.group);
    Bits codes[STEPS][2] = {};
    for (int64_t k = 0; k < matrix.inputs; k += BLOCK, at += block_bytes(matrix.format)) {
        if (k % matrix.group == 0) {
            for (int64_t r = 0; r < rows; r++) {
                int64_t from = (index * PANEL + r) * groups + k / matrix.group;
                ((uint16_t*)at)[r] = source.scales[from];
                if (matrix.has_offsets) ((uint16_t*)at)[PANEL + r] = source.offsets[from];
            }
            at += header_bytes(matrix);
        }
        for (int64_t r = 0; r < rows; r++) {
            const char* from = source.values + (index * PANEL + r) * source.row_stride + k;
            uint32_t fours[STEPS] = {};
            if (k + BLOCK <= matrix.inputs) std::memcpy(fours, from, BLOCK);
            else std::memcpy(fours, from, matrix.inputs - k);
            UNROLLED for (int step = 0; step < STEPS; step++) ((uint32_t*)codes[step])[r] = fours[step];
        }
        pack_block(codes, matrix.format, at);
    }
}

// The panel's memory starts as zeros. Codes have a column stride of 1.
inline void pack_panel(const Matrix& matrix, const Source& source, int64_t index) {
    int64_t rows = std::min<int64_t>(PANEL, matrix.outputs - index * PANEL);
    if (matrix.has_codes()) pack_codes(matrix, source, index, rows);
    else if (matrix.format == FLOAT32) pack_plain<uint32_t>(matrix, source, index, rows);
    else pack_plain<uint16_t>(matrix, source, index, rows);
}

// Groups of weights, end to end, and where their codes go. kernels/quantise.py has the same arithmetic.
struct Groups {
    enum Scheme : int64_t { INT8, INT4, NF4 } scheme;
    int64_t size;  // a whole number of vectors
    const float* values;
    const float* bounds;  // NF4: [15], between its levels
    char* codes;
    float *scales, *offsets;
};

constexpr int INT4_GROUP = 32;

inline float peak_of(const float* x, int64_t size) {
    Vec peaks = {};
    for (int64_t i = 0; i < size; i += LANES) peaks = larger(peaks, magnitude(load(x + i)));
    return largest_of(peaks);
}

inline void quantise_int8(const float* x, int64_t size, char* codes, float* scale) {
    float peak = peak_of(x, size);
    float inverse = 1 / std::max(peak, 1e-30f) * 127;
    for (int64_t i = 0; i < size; i += LANES) store_bytes(codes + i, nearest(load(x + i) * inverse) ^ -128);
    *scale = peak / 127;
}

inline void quantise_nf4(const float* x, int64_t size, const float* bounds, char* codes, float* scale) {
    *scale = peak_of(x, size);
    float inverse = 1 / std::max(*scale, 1e-30f);
    for (int64_t i = 0; i < size; i += LANES) {
        Vec part = load(x + i) * inverse;
        Ints below = {};
        UNROLLED for (int level = 0; level < 15; level++) below -= part > bounds[level];
        store_bytes(codes + i, below);
    }
}

// Up to LANES groups, one in each lane, so that no sum crosses lanes.
inline void quantise_int4(const float* x, int64_t count, char* codes, float* scales, float* offsets) {
    Vec w[INT4_GROUP] = {}, importance[INT4_GROUP], low = {}, high = {}, mean = {};
    for (int64_t group = 0; group < count; group++)
        UNROLLED for (int i = 0; i < INT4_GROUP; i++) ((float*)(w + i))[group] = x[group * INT4_GROUP + i];
    for (Vec each : w) {
        low = smaller(low, each);
        high = larger(high, each);
        mean += magnitude(each);
    }
    const Vec range = larger(high - low, splat(1e-30f));
    for (int i = 0; i < INT4_GROUP; i++) importance[i] = (magnitude(w[i]) + mean / INT4_GROUP) / range;
    const Vec zero = __builtin_convertvector(nearest(-low / range * 15), Vec);
    Vec best = splat(-1), best_inverse = {}, scale = {};
    for (float steps : {14.f, 14.5f, 15.f, 15.5f, 16.f}) {
        Vec inverse = steps / range, products = {}, squares = splat(1e-30f);
        UNROLLED for (int i = 0; i < INT4_GROUP; i++) {
            Vec level = smaller(larger(w[i] * inverse, -zero), 15 - zero);
            level = level + 0x1.8p23f - 0x1.8p23f;  // the nearest integer
            Vec weighted = importance[i] * level;
            products += weighted * w[i];
            squares += weighted * level;
        }
        Vec fitted = products / squares;
        Vec explained = fitted * products;
        best_inverse = explained > best ? inverse : best_inverse;
        scale = explained > best ? fitted : scale;
        best = larger(best, explained);
    }
    for (int64_t group = 0; group < count; group++) {
        for (int64_t i = group * INT4_GROUP; i < (group + 1) * INT4_GROUP; i += LANES) {
            Ints code = nearest(load(x + i) * best_inverse[group]) + int(zero[group]);
            store_bytes(codes + i, smaller(larger(code, Ints{}), Ints{} + 15));
        }
        scales[group] = scale[group];
        offsets[group] = (8 - zero[group]) * scale[group];
    }
}

inline void quantise(const Groups& groups, int64_t first, int64_t end) {
    const auto [scheme, size, values, bounds, codes, scales, offsets] = groups;
    for (int64_t i = first; i < end; i += scheme == Groups::INT4 ? LANES : 1) {
        const float* x = values + i * size;
        if (scheme == Groups::INT8) quantise_int8(x, size, codes + i * size, scales + i);
        else if (scheme == Groups::NF4) quantise_nf4(x, size, bounds, codes + i * size, scales + i);
        else quantise_int4(x, std::min<int64_t>(LANES, end - i), codes + i * size, scales + i, offsets + i);
    }
}
