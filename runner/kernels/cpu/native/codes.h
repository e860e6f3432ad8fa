// Quantised panels, and their products with inputs that are rounded to bytes.
//
// A panel is a run of groups. A group is its scales and perhaps its offsets, in float16, then its blocks.
// A block holds 16 inputs, as four steps; a step gives each lane of two vectors four codes, one a byte.
// Narrower codes share bytes. Their low bits (2 or 4) lie in one plane of vectors, the rest in another.
#pragma once

#include "matrix.h"
#include "tile.h"

constexpr int BLOCK = 16, STEPS = 4;
constexpr int VECTOR_BYTES = 4 * LANES;
// The sums, two vectors of codes and what unpacks them must fit the registers.
constexpr int CODE_TILE_ROWS = TILE_ROWS == 8 ? 8 : 4;

constexpr int code_bits(Format format) {
    if (format == TABLE4) return 4;
    return format == CODES8 ? 8 : 2 + (format - CODES2);
}

constexpr int low_bits(Format format) {
    if (format == CODES8) return 8;
    return code_bits(format) < 4 ? 2 : 4;
}

constexpr int high_bits(Format format) { return code_bits(format) - low_bits(format); }
constexpr int block_bytes(Format format) { return code_bits(format) * VECTOR_BYTES; }

inline int64_t header_bytes(const Matrix& matrix) { return (1 + matrix.has_offsets) * PANEL * 2; }

inline Bytes table_of(const Matrix& matrix) {
    Bytes table = {};
    if (matrix.table)
        for (int i = 0; i < VECTOR_BYTES; i += 16) std::memcpy((char*)&table + i, matrix.table, 16);
    return table;
}

// A plane holds BITS bits of each of a block's eight vectors of codes. Return those of one, from bit AT up.
template <int BITS, int AT>
ALWAYS_INLINE inline Bytes read_plane(const char* plane, int vector) {
    constexpr int PER_BYTE = 8 / BITS;
    constexpr uint8_t MASK = ((1 << BITS) - 1) << AT;
    const Bits packed = load<Bits>(plane + vector / PER_BYTE * VECTOR_BYTES);
    const int shift = vector % PER_BYTE * BITS - AT;
    return (Bytes)(shift >= 0 ? packed >> shift : packed << -shift) & MASK;
}

// One step's two vectors of codes. A table's codes become its entries.
template <Format FORMAT>
ALWAYS_INLINE inline void unpack_step(const char* block, int step, Bytes table, Bytes* w) {
    constexpr int LOW = low_bits(FORMAT), HIGH = high_bits(FORMAT);
    UNROLLED for (int v = 0; v < 2; v++) {
        w[v] = read_plane<LOW, 0>(block, 2 * step + v);
        if constexpr (HIGH > 0) w[v] |= read_plane<HIGH, LOW>(block + LOW * VECTOR_BYTES, 2 * step + v);
        if constexpr (FORMAT == TABLE4) w[v] = look_up(table, w[v]);
    }
}

// One panel's weights but for their factors, as a FLOAT32 panel in the inputs' own order.
inline void dequantise_panel(const Matrix& matrix, int64_t index, Vec* out) {
    const char* at = matrix.panel(index);
    Vec scales[2] = {}, offsets[2] = {};
    const Format layout = matrix.levels ? CODES4 : matrix.format;  // The exact levels are looked up below.
    with_format<CODES2, CODES8>(layout, [&](auto format) {
        for (int64_t first = 0; first < matrix.inputs; first += BLOCK, at += block_bytes(format)) {
            if (first % matrix.group == 0) {
                for (int v = 0; v < 2; v++) {
                    scales[v] = widen_float16(at + v * PANEL);
                    if (matrix.has_offsets) offsets[v] = widen_float16(at + (2 + v) * PANEL);
                }
                at += header_bytes(matrix);
            }
            for (int64_t k = first; k < std::min(first + BLOCK, matrix.inputs); k++) {
                Bytes w[2];
                unpack_step<format>(at, k % BLOCK / 4, Bytes{}, w);
                Vec* to = out + 2 * (matrix.order ? matrix.order[k] : k);
                UNROLLED for (int v = 0; v < 2; v++) {
                    Ints codes = (Ints)w[v] >> int(k % 4 * 8) & 255;
                    Vec levels = __builtin_convertvector(codes - int(matrix.centre), Vec);
                    if (matrix.levels)
                        for (int i = 0; i < LANES; i++) levels[i] = matrix.levels[codes[i]];
                    to[v] = levels * scales[v] + offsets[v];
                }
            }
        }
    });
}

// A rounded row is a run of spans: each is this, and then a byte for each of its inputs.
struct alignas(16) Span {
    float scale;
    float sum;           // of the inputs, for the offsets
    int32_t correction;  // what the codes' centre adds to each dot product, negated
};

inline int64_t rounded_bytes(const Matrix& matrix) {
    return ceil_div(matrix.inputs, matrix.span) * (sizeof(Span) + matrix.span);
}

inline bool round_alike(const Matrix& a, const Matrix& b) {
    return a.span == b.span && a.centre == b.centre && a.order == b.order;
}

// Call body with the matrix's span as a compile-time constant.
template <class Body>
inline void with_span(const Matrix& matrix, Body body) {
    if (matrix.span == 16) return body(std::integral_constant<int, 16>{});
    if (matrix.span == 32) return body(std::integral_constant<int, 32>{});
    body(std::integral_constant<int, 64>{});
}

// `add_steps` adds the products of inputs 0, 1, 4 and 5 in 16 bits, and those of 2, 3, 6 and 7. The scale
// keeps the positive inputs among each four, and the negative ones, within 128 in all. Then no codes of
// 8 bits can overflow that sum, nor narrower ones a whole span's.
template <int SPAN>
inline float scale_for(const float* x) {
    Ints peaks = {};  // As integers, a NaN is the largest, and so reaches the results.
    UNROLLED for (int i = 0; i < SPAN; i += LANES) {
        Vec part = load(x + i);
        Vec partner = LANES == 4 ? load(x + (i ^ 4)) : swap_lanes<4 % LANES>(part);  // four inputs away
        Vec sums = part + partner;
        Vec sizes = magnitude(part) + magnitude(partner);
        // |sum| + sum of |inputs| is twice the larger of the positive and the negative totals.
        Vec twice = magnitude(sums + swap_lanes<1>(sums)) + sizes + swap_lanes<1>(sizes);
        peaks = larger(peaks, (Ints)magnitude(twice));
    }
    int32_t bits = fold(peaks, [](auto a, auto b) { return larger(a, b); });
    return std::max(load<float>(&bits) * (0.5f / 126), 1e-30f);  // rounding adds 2 at most
}

template <int SPAN>
inline void round_span(const float* x, int32_t centre, Span* span) {
    const float scale = span->scale, inverse = 1 / scale;
    Ints sums = {};
    UNROLLED for (int i = 0; i < SPAN; i += LANES) {
        Ints codes = nearest(load(x + i) * inverse);
        sums += codes;
        store_bytes((char*)(span + 1) + i, codes);
    }
    int32_t sum = fold(sums, [](auto a, auto b) { return a + b; });
    span->sum = scale * sum;
    span->correction = -centre * sum;
}

// Nothing but the row itself has a say, so its results do not depend on the rows beside it.
inline void round_row(const Matrix& matrix, const float* x, char* out) {
    const int64_t inputs = matrix.inputs, centre = matrix.centre;
    if (matrix.order || inputs % matrix.span) {
        float* copy = (float*)scratch(ceil_div(inputs + matrix.span, LANES));
        for (int64_t k = 0; k < inputs; k++) copy[k] = x[matrix.order ? matrix.order[k] : k];
        std::fill_n(copy + inputs, matrix.span, 0);
        x = copy;
    }
    with_span(matrix, [&](auto size) {
        auto span = [&](int64_t i) { return (Span*)(out + i * (sizeof(Span) + size)); };
        // Two short loops, so that the CPU can overlap the spans.
        for (int64_t i = 0; i * size < inputs; i++) span(i)->scale = scale_for<size>(x + i * size);
        for (int64_t i = 0; i * size < inputs; i++) round_span<size>(x + i * size, centre, span(i));
    });
}

// Add two steps' products with eight inputs to `dots`, whose lanes are pairs of 16 bits if NARROW.
template <bool NARROW>
ALWAYS_INLINE inline void add_steps(const Bytes (&w)[2][2], const char* x, Ints* dots) {
    auto four = [&](int step) ALWAYS_INLINE { return (Bytes)(load<int32_t>(x + 4 * step) - Ints{}); };
#ifdef VNNI
    UNROLLED for (int i = 0; i < 4; i++)
        dots[i % 2] = (Ints)VNNI((Raw)dots[i % 2], (Raw)w[i / 2][i % 2], (Raw)four(i / 2));
#else
    Shorts pairs[2] = {dot_pairs(w[0][0], four(0)), dot_pairs(w[0][1], four(0))};
    UNROLLED for (int v = 0; v < 2; v++) {
        pairs[v] += dot_pairs(w[1][v], four(1));
        dots[v] = NARROW ? (Ints)((Shorts)dots[v] + pairs[v]) : dots[v] + add_pairs(pairs[v]);
        KEEP_IN_REGISTER(dots[v]);
    }
#endif
}

// One panel times ROWS rounded rows. Meanwhile fetches `pace` bytes for each step, from `ahead` on.
template <int ROWS, Format FORMAT>
__attribute__((noinline)) void multiply_codes(const Matrix& matrix, const char* at, const char* x,
                                              const char* ahead, int64_t pace, Vec* out) {
    // Narrow codes add up in 16 bits for a whole span, which saves a multiplication.
    constexpr bool NARROW = !HAS_VNNI && FORMAT <= CODES6;
    const int64_t stride = rounded_bytes(matrix), spans = matrix.group / matrix.span;
    const int64_t header_size = header_bytes(matrix), blocks = matrix.span / BLOCK;
    const bool has_offsets = matrix.has_offsets;
    const float centre = matrix.centre;
    const Bytes table = table_of(matrix);
    const char *header = at, *end = x + stride;
    // The sums stay in memory, which leaves the registers to the inner loop.
    auto sums = (volatile StripRow*)out;
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < 2; v++) sums[r][v] = Vec{};
    for (int64_t spans_left = 0; x < end; spans_left--) {
        if (!spans_left) {  // A group begins.
            header = at;
            at += header_size;
            spans_left = spans;
        }
        auto span = [first = x, stride](int r) ALWAYS_INLINE { return (const Span*)(first + r * stride); };
        x += sizeof(Span);
        Ints dots[ROWS][2];
        UNROLLED for (int r = 0; r < ROWS; r++)
            dots[r][0] = dots[r][1] = NARROW ? Ints{} : span(r)->correction - Ints{};
        int64_t block = blocks;
        do {
            UNROLLED for (int step = 0; step < STEPS; step += 2) {
                Bytes w[2][2];
                UNROLLED for (int i = 0; i < 2; i++, ahead += pace) {
                    __builtin_prefetch(ahead);
                    unpack_step<FORMAT>(at, step + i, table, w[i]);
                    UNROLLED for (int v = 0; v < 2; v++) KEEP_IN_REGISTER(w[i][v]);
                }
                UNROLLED for (int r = 0; r < ROWS; r++)
                    add_steps<NARROW>(w, x + r * stride + 4 * step, dots[r]);
            }
            at += block_bytes(FORMAT);
            x += BLOCK;
        } while (--block);
        UNROLLED for (int v = 0; v < 2; v++) {
            Vec scales = widen_float16(header + v * PANEL);
            Vec offsets = has_offsets ? widen_float16(header + (2 + v) * PANEL) : Vec{};
            if constexpr (NARROW) offsets = multiply_add(scales, splat(-centre), offsets);
            auto add = [&](bool with_offsets) ALWAYS_INLINE {
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    Ints dot = NARROW ? add_pairs((Shorts)dots[r][v]) : dots[r][v];
                    Vec scale = scales * span(r)->scale;
                    Vec sum = multiply_add(__builtin_convertvector(dot, Vec), scale, sums[r][v]);
                    sums[r][v] = with_offsets ? multiply_add(offsets, splat(span(r)->sum), sum) : sum;
                }
            };
            if (NARROW || has_offsets) add(true);
            else add(false);
        }
    }
}
