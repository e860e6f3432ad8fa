// Packed weights, and how the plain formats are converted to float32. pack.h does the packing.
#pragma once

#include <algorithm>

#include "simd.h"

// A panel holds this many outputs' weights: those for the first input, then those for the next, and so on.
constexpr int PANEL = 2 * LANES;
// A strip is two panels: the outputs that one task computes.
constexpr int STRIP = 2 * PANEL;
typedef Vec StripRow[STRIP / LANES];

// The plain formats, then codes of so many bits, and codes of four that stand for entries in a table.
enum Format : int64_t { FLOAT32, BFLOAT16, FLOAT16, CODES2, CODES3, CODES4, CODES5, CODES6, CODES8, TABLE4 };

struct Lora;

struct Matrix {
    char* panels;       // the last is padded with zeros
    const float* bias;  // [outputs], or null
    int64_t outputs, inputs, panel_bytes;
    Format format;
    // For codes only. A weight is factor * (scale * (code - centre) + offset).
    const float* factors;  // [outputs]
    const int32_t* order;  // [inputs]: the input that each column multiplies, or null
    const float* levels;   // [16]: for TABLE4, what stands in for (code - centre)
    const uint8_t* table;  // [16]: the levels plus the centre, rounded
    int64_t centre, has_offsets;
    int64_t group;  // inputs that share a scale and an offset
    int64_t span;   // inputs that are rounded together; it divides the group
    const Lora* lora;  // its adapters, or null. Only the fused decoder adds them.

    bool has_codes() const { return format >= CODES2; }
    // The last strip may lack its second panel. Its first then stands in, and those results are dropped.
    char* panel(int64_t index) const { return panels + std::min(index, (outputs - 1) / PANEL) * panel_bytes; }
};

template <Format FORMAT>
struct Panel {
    static constexpr int STEP = (FORMAT == FLOAT32 ? 4 : 2) * PANEL;  // bytes for each input
    // With AVX2, bfloat16's shift and mask run on units that the products leave idle.
    static constexpr bool CONVERTS_FREELY = FORMAT == FLOAT32 || (FORMAT == BFLOAT16 && LANES == 8);

    const char* data;

    // Two vectors of weights for input k.
    ALWAYS_INLINE void read(int64_t k, Vec* w) const {
        const char* at = data + k * STEP;
        if constexpr (FORMAT == BFLOAT16) {
            Bits pairs = load<Bits>(at);  // the two vectors are interleaved
            w[0] = (Vec)(pairs << 16);
            w[1] = (Vec)(pairs & 0xffff0000);
        } else {
            UNROLLED for (int v = 0; v < 2; v++, at += STEP / 2)
                w[v] = FORMAT == FLOAT32 ? load(at) : widen_float16(at);
        }
    }
};

// Call body with `format` as a compile-time constant. It lies between FIRST and LAST.
template <Format FIRST, Format LAST, class Body>
inline void with_format(Format format, Body body) {
    if (format == FIRST) return body(std::integral_constant<Format, FIRST>{});
    if constexpr (FIRST < LAST) with_format<Format(FIRST + 1), LAST>(format, body);
}
