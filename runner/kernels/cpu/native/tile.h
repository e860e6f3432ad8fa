// The register-blocked product at the heart of both the linear layers and attention.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "simd.h"

// Two sums a row and the operands must fit the registers: AVX2 has 16, AVX-512 and NEON 32.
#if LANES == 16 || defined(__aarch64__)
constexpr int TILE_ROWS = 8;
#else
constexpr int TILE_ROWS = 6;
#endif

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// sums[r][v] += x[r][k] * w[v], where fetch(k, w) supplies w. Each sum takes its terms in the order
// of k whatever the tile's shape, so a row's result does not depend on the rows beside it.
template <int ROWS, int VECTORS, class Fetch>
ALWAYS_INLINE inline void accumulate(Vec (&sums)[ROWS][VECTORS], const float* x, int64_t stride,
                                     int64_t depth, Fetch fetch) {
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
        Vec w[VECTORS];
        fetch(k, w);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Vec input = splat(x[r * stride + k]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(input, w[v], sums[r][v]);
        }
    }
}

// Call body with `count` as a compile-time constant.
template <int MOST, class Body>
inline void with_constant(int64_t count, Body body) {
    if (count == MOST) return body(std::integral_constant<int, MOST>{});
    if constexpr (MOST > 1) with_constant<MOST - 1>(count, body);
}

// Call body(first row, constant height) over tiles of even height: a short tile would idle the CPU.
template <int MOST = TILE_ROWS, class Body>
inline void for_each_tile(int64_t rows, Body body) {
    for (int left = ceil_div(rows, MOST), first = 0; left > 0; left--) {
        int height = (int(rows) - first + left - 1) / left;  // the rows that remain, over the tiles that do
        with_constant<MOST>(height, [&](auto constant) { body(first, constant); });
        first += height;
    }
}

// This thread's working memory, valid until it asks again.
inline Vec* scratch(size_t vectors) {
    static thread_local std::vector<Vec> memory;
    if (memory.size() < vectors) memory.resize(vectors);
    return memory.data();
}
