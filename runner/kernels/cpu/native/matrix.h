// Packed weights, and how each storage format widens to float32. matrix.py does the packing.
#pragma once

#include "simd.h"

// A panel holds this many outputs' weights: those for input 0, then those for input 1, and so on.
constexpr int PANEL = 2 * LANES;
constexpr int NF4_GROUP = 64;  // inputs that share a scale

enum Format : int64_t { FLOAT32, BFLOAT16, FLOAT16, INT8, NF4 };

struct Matrix {
    const char* panels;   // an even number of them, padded with zeros
    const float* scales;  // INT8: [outputs]. NF4: [panels, inputs / NF4_GROUP, PANEL]
    const float* levels;  // NF4: what each of the 16 codes stands for
    const float* bias;    // [outputs], or null
    int64_t outputs, inputs;
    Format format;
};

template <Format FORMAT>
struct Panel {
    static constexpr int STEP = FORMAT == FLOAT32 ? 4 * PANEL  // bytes for each input
                                : FORMAT == INT8  ? PANEL
                                : FORMAT == NF4   ? PANEL / 2
                                                  : 2 * PANEL;
    // With AVX2, bfloat16's shift and mask run on units that the products leave idle.
    static constexpr bool WIDENS_FREELY = FORMAT == FLOAT32 || (FORMAT == BFLOAT16 && LANES == 8);

    const char* data;
    const float *scales, *levels;

    Panel(const Matrix& matrix, int64_t index)
        : data(matrix.panels + index * matrix.inputs * STEP),
          scales(FORMAT == NF4 ? matrix.scales + index * (matrix.inputs / NF4_GROUP) * PANEL : nullptr),
          levels(matrix.levels) {}

    // Two vectors of weights for input k. INT8's still lack their scale.
    ALWAYS_INLINE void widen(int64_t k, Vec* w) const {
        const char* at = data + k * STEP;
        if constexpr (FORMAT == BFLOAT16) {
            Bits pairs = load<Bits>(at);  // the two vectors are interleaved
            w[0] = (Vec)(pairs << 16);
            w[1] = (Vec)(pairs & 0xffff0000);
        } else if constexpr (FORMAT == NF4) {
            Ints pairs = widen_int8(at);
            const float* scale = scales + uint64_t(k) / NF4_GROUP * PANEL;
            w[0] = look_up(levels, pairs) * load(scale);
            w[1] = look_up(levels, pairs >> 4) * load(scale + LANES);
        } else {
            UNROLLED for (int v = 0; v < 2; v++, at += STEP / 2) {
                if constexpr (FORMAT == FLOAT32) w[v] = load(at);
                if constexpr (FORMAT == FLOAT16) w[v] = widen_float16(at);
                if constexpr (FORMAT == INT8) w[v] = __builtin_convertvector(widen_int8(at), Vec);
            }
        }
    }
};

// Call body with the matrix's panel number `index`, as the type that suits its format.
template <class Body>
inline void with_panel(const Matrix& matrix, int64_t index, Body body) {
    switch (matrix.format) {
        case FLOAT32: return body(Panel<FLOAT32>(matrix, index));
        case BFLOAT16: return body(Panel<BFLOAT16>(matrix, index));
        case FLOAT16: return body(Panel<FLOAT16>(matrix, index));
        case INT8: return body(Panel<INT8>(matrix, index));
        case NF4: return body(Panel<NF4>(matrix, index));
    }
}

// Copy out one output's weights: an embedding, if the matrix is a table of them.
inline void read_row(const Matrix& matrix, int64_t row, float* out) {
    float scale = matrix.format == INT8 ? matrix.scales[row] : 1;
    with_panel(matrix, row / PANEL, [&](auto panel) {
        for (int64_t k = 0; k < matrix.inputs; k++) {
            Vec w[2];
            panel.widen(k, w);
            out[k] = w[row % PANEL / LANES][row % LANES] * scale;
        }
    });
}
