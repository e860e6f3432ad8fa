// Products of float32 rows with packed matrices.
#pragma once

#include "codes.h"
#include "team.h"

// A task multiplies a block of rows, which stays in the L2 cache, by a strip of two panels.
constexpr int BLOCK_ROWS = 96;
constexpr int LOOKAHEAD = 2048;  // bytes of weights asked of memory before they are needed
static_assert(BLOCK_ROWS % TILE_ROWS == 0);

// One or two rows wait on memory. Two panels at once give the CPU enough independent sums to keep up.
template <int ROWS, class P>
void multiply_few(P left, P right, const float* x, int64_t depth, StripRow* out) {
    Vec sums[ROWS][4] = {};
    auto part = [&](int64_t first, int64_t count, int64_t ahead) ALWAYS_INLINE {
        accumulate(sums, x + first, depth, count, [&](int64_t k, Vec* w) ALWAYS_INLINE {
            __builtin_prefetch(left.data + (first + k + ahead) * P::STEP);
            __builtin_prefetch(right.data + (first + k + ahead) * P::STEP);
            left.read(first + k, w);
            right.read(first + k, w + 2);
        });
    };
    int64_t ahead = std::min<int64_t>(LOOKAHEAD / 2 / P::STEP, depth);
    part(0, depth - ahead, ahead);
    part(depth - ahead, ahead, ahead + depth);  // each panel's successor lies two panels on
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < 4; v++) out[r][v] = sums[r][v];
}

// Meanwhile fetches `pace` bytes for each input, from `ahead` on. With KEEP, saves the weights as floats.
template <int ROWS, bool KEEP, class P>
__attribute__((noinline)) void multiply_tile(P panel, const float* x, int64_t depth, const char* ahead,
                                             int64_t pace, Vec* as_floats, Vec* out) {
    Vec sums[ROWS][2] = {};
    accumulate(sums, x, depth, depth, [&](int64_t k, Vec* w) ALWAYS_INLINE {
        __builtin_prefetch(ahead + k * pace);
        panel.read(k, w);
        if constexpr (KEEP) {
            as_floats[2 * k] = w[0];
            as_floats[2 * k + 1] = w[1];
        }
    });
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < 2; v++) out[r * (STRIP / LANES) + v] = sums[r][v];
}

// Where converting to float32 costs, the first tile does it for the rest. Together they fetch the next panel.
template <class P>
void multiply_many(P panel, const float* x, int64_t rows, int64_t depth, Vec* out) {
    const int64_t tiles = ceil_div(rows, TILE_ROWS);
    const int64_t pace = ceil_div(P::STEP, tiles);  // each tile's share of an input's weights
    const char* ahead = panel.data + depth * (P::STEP - pace) + LOOKAHEAD;
    bool reuse = tiles > 1 && !P::CONVERTS_FREELY;
    Vec* as_floats = reuse ? scratch(2 * depth) : nullptr;
    Panel<FLOAT32> copy{(const char*)as_floats};
    for_each_tile(rows, [&](int64_t first, auto height) {
        const float* from = x + first * depth;
        Vec* to = out + first * (STRIP / LANES);
        if (!reuse) multiply_tile<height, false>(panel, from, depth, ahead, pace, nullptr, to);
        else if (first > 0) multiply_tile<height, false>(copy, from, depth, ahead, pace, nullptr, to);
        else multiply_tile<height, !P::CONVERTS_FREELY>(panel, from, depth, ahead, pace, as_floats, to);
        ahead += depth * pace;
    });
}

// The same for codes and rounded rows.
inline void multiply_rounded(const Matrix& matrix, int64_t index, const char* x, int64_t rows, Vec* out) {
    const char* panel = matrix.panel(index);
    int64_t steps = ceil_div(matrix.inputs, BLOCK) * STEPS;
    int64_t pace = ceil_div(matrix.panel_bytes, steps * ceil_div(rows, CODE_TILE_ROWS));
    const char* ahead = panel + matrix.panel_bytes - steps * pace + LOOKAHEAD;
    with_format<CODES2, TABLE4>(matrix.format, [&](auto format) {
        for_each_tile<CODE_TILE_ROWS>(rows, [&](int64_t first, auto height) {
            const char* from = x + first * rounded_bytes(matrix);
            Vec* to = out + first * (STRIP / LANES);
            multiply_codes<height, decltype(format)::value>(matrix, panel, from, ahead, pace, to);
            ahead += steps * pace;
        });
    });
}

// Rows as a matrix takes them: floats, or rounded for its codes.
struct Rows {
    const char* data;
    bool rounded;
    int64_t stride;  // in bytes

    Rows(const Team& team, const Matrix& matrix, const float* x)
        : data((const char*)x), rounded(matrix.has_codes() && !team.exact),
          stride(rounded ? rounded_bytes(matrix) : matrix.inputs * sizeof(float)) {}

    Rows from(int64_t row) const {
        Rows rest = *this;
        rest.data += row * stride;
        return rest;
    }
};

inline Rows prepare_rows(Team& team, const Matrix& matrix, const float* x, int64_t count, Use use) {
    Rows rows(team, matrix, x);
    if (!rows.rounded) return rows;
    char* memory = team.memory<char>(use, count * rows.stride);
    team.share(count, [&](int64_t r) { round_row(matrix, x + r * matrix.inputs, memory + r * rows.stride); });
    rows.data = memory;
    return rows;
}

// out = x @ (one strip of the matrix).T + bias, for at most BLOCK_ROWS rows.
inline void multiply_strip(const Matrix& matrix, int64_t strip, Rows x, int64_t rows, StripRow* out) {
    const float* floats = (const float*)x.data;
    if (matrix.has_codes()) {
        for (int half = 0; half < 2; half++) {
            const int64_t index = 2 * strip + half;
            Vec* to = out[0] + 2 * half;
            if (x.rounded) {
                multiply_rounded(matrix, index, x.data, rows, to);
            } else {
                Vec* as_floats = scratch(2 * matrix.inputs);
                dequantise_panel(matrix, index, as_floats);
                multiply_many(Panel<FLOAT32>{(const char*)as_floats}, floats, rows, matrix.inputs, to);
            }
        }
    }
    with_format<FLOAT32, FLOAT16>(matrix.format, [&](auto format) {  // only for plain weights
        Panel<format> left{matrix.panel(2 * strip)}, right{matrix.panel(2 * strip + 1)};
        if (rows == 1) return multiply_few<1>(left, right, floats, matrix.inputs, out);
        if (rows == 2) return multiply_few<2>(left, right, floats, matrix.inputs, out);
        multiply_many(left, floats, rows, matrix.inputs, out[0]);
        multiply_many(right, floats, rows, matrix.inputs, out[0] + 2);
    });
    for (int v = 0; v < STRIP / LANES; v++) {
        int64_t column = strip * STRIP + v * LANES;
        if (matrix.factors)
            for (int64_t r = 0; r < rows; r++) out[r][v] *= load(matrix.factors + column);
        if (matrix.bias)
            for (int64_t r = 0; r < rows; r++) out[r][v] += load(matrix.bias + column);
    }
}

// Copy out one output's weights: an embedding, if the matrix is a table of them.
inline void read_row(const Matrix& matrix, int64_t row, float* out) {
    auto copy = [&](auto panel, float factor) {
        for (int64_t k = 0; k < matrix.inputs; k++) {
            Vec w[2];
            panel.read(k, w);
            out[k] = w[row % PANEL / LANES][row % LANES] * factor;
        }
    };
    with_format<FLOAT32, FLOAT16>(matrix.format, [&](auto format) {
        copy(Panel<format>{matrix.panel(row / PANEL)}, 1);
    });
    if (!matrix.has_codes()) return;
    Vec* as_floats = scratch(2 * matrix.inputs);
    dequantise_panel(matrix, row / PANEL, as_floats);
    copy(Panel<FLOAT32>{(const char*)as_floats}, matrix.factors[row]);
}

// Ask for the lines that `write_strip` will need, which are far apart and often in another core's cache.
inline void fetch_strip(int64_t rows, int64_t strip, const float* out, int64_t columns) {
    for (int64_t r = 0; r < rows; r++)
        UNROLLED for (int i = 0; i < STRIP; i += 16)
            __builtin_prefetch(out + r * columns + strip * STRIP + i, 1);
}

// Write, or add, a strip to the rows of `out` that have `columns` columns.
inline void write_strip(const StripRow* result, int64_t rows, int64_t strip, float* out, int64_t columns,
                        bool add) {
    if ((strip + 1) * STRIP <= columns) {
        out += strip * STRIP;
        for (int64_t r = 0; r < rows; r++, out += columns)
            UNROLLED for (int v = 0; v < STRIP / LANES; v++)
                store(out + v * LANES, add ? result[r][v] + load(out + v * LANES) : result[r][v]);
        return;
    }
    for (int64_t r = 0; r < rows; r++)
        for (int64_t v = 0, left = columns - strip * STRIP; v < 4 && left > 0; v++, left -= LANES) {
            float* to = out + (r + 1) * columns - left;
            store_first(to, add ? result[r][v] + load_first(to, left) : result[r][v], left);
        }
}

inline int64_t strips_of(const Matrix& matrix) { return ceil_div(matrix.outputs, STRIP); }

// Share task(first row, rows, strip) among the team.
template <class Task>
void share_strips(Team& team, int64_t rows, int64_t strips, Task task) {
    int64_t tiles = ceil_div(rows, TILE_ROWS), blocks = ceil_div(rows, BLOCK_ROWS);
    team.share(blocks * strips, [&](int64_t index) {
        const int64_t block = index / strips;  // The tiles are dealt evenly among the blocks.
        const int64_t first = tiles * block / blocks * TILE_ROWS;
        const int64_t end = std::min(rows, tiles * (block + 1) / blocks * TILE_ROWS);
        task(first, end - first, index % strips);
    });
}

struct Product {
    const Matrix& matrix;
    float* out;  // [rows, outputs]
    bool add = false;
};

// Several products of the same rows, as if their matrices were one, so far as they take the rows alike.
inline void linear(Team& team, const float* x, int64_t rows, std::initializer_list<Product> products) {
    for (const Product *begin = products.begin(), *end = begin; begin < products.end(); begin = end) {
        int64_t strips = 0;
        for (; end < products.end() && round_alike(begin->matrix, end->matrix); end++)
            strips += strips_of(end->matrix);
        const Rows inputs = prepare_rows(team, begin->matrix, x, rows, INPUTS);
        share_strips(team, rows, strips, [&](int64_t first, int64_t count, int64_t strip) {
            const Product* product = begin;
            for (; strip >= strips_of(product->matrix); product++) strip -= strips_of(product->matrix);
            const Matrix& matrix = product->matrix;
            StripRow result[BLOCK_ROWS];
            float* out = product->out + first * matrix.outputs;
            fetch_strip(count, strip, out, matrix.outputs);
            multiply_strip(matrix, strip, inputs.from(first), count, result);
            write_strip(result, count, strip, out, matrix.outputs, product->add);
        });
    }
}

// out = silu(gate(x)) * up(x)
inline void gated_linear(Team& team, const float* x, int64_t rows, const Matrix& gate, const Matrix& up,
                         float* out) {
    const Rows for_gate = prepare_rows(team, gate, x, rows, INPUTS);
    const Rows for_up = round_alike(gate, up) ? for_gate : prepare_rows(team, up, x, rows, OTHER_INPUTS);
    share_strips(team, rows, strips_of(gate), [&](int64_t first, int64_t count, int64_t strip) {
        StripRow gates[BLOCK_ROWS], result[BLOCK_ROWS];
        multiply_strip(gate, strip, for_gate.from(first), count, gates);
        fetch_strip(count, strip, out + first * up.outputs, up.outputs);
        multiply_strip(up, strip, for_up.from(first), count, result);
        for (int64_t r = 0; r < count; r++)
            for (int v = 0; v < STRIP / LANES; v++) result[r][v] *= silu(gates[r][v]);
        write_strip(result, count, strip, out + first * up.outputs, up.outputs, false);
    });
}
