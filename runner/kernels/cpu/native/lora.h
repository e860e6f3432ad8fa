// Low-rank products (LoRA), in which each row has an adapter of its own choice.
#pragma once

#include "linear.h"

// Every adapter's two matrices for one layer. An adapter adds x @ down.T @ up.
struct Lora {
    const float* down;     // [adapters, max_rank, inputs]
    const float* up;       // [adapters, max_rank, outputs]
    const int32_t* ranks;  // [adapters]: 0 for one that leaves this layer alone
    int64_t adapters, max_rank, inputs, outputs;
};

// A tile's sums, this many for each of its rows, must fit the registers beside the operands.
constexpr int LORA_ROWS = 4;
constexpr int LORA_SUMS = TILE_ROWS == 8 ? 4 : 2;

// Rows that share an adapter, and so one reading of its matrices.
struct AdapterTile {
    int64_t adapter, count, rows[LORA_ROWS];
};
typedef std::vector<AdapterTile> AdapterTiles;

// Row r has the adapter adapter_of(r), or none if that is negative. An adapter's tiles are neighbours.
template <class AdapterOf>
AdapterTiles adapter_tiles(int64_t rows, AdapterOf adapter_of) {
    std::vector<std::pair<int64_t, int64_t>> sorted;
    for (int64_t row = 0; row < rows; row++)
        if (adapter_of(row) >= 0) sorted.push_back({adapter_of(row), row});
    std::sort(sorted.begin(), sorted.end());
    AdapterTiles tiles;
    for (auto [adapter, row] : sorted) {
        const bool is_new = tiles.empty() || tiles.back().adapter != adapter;
        if (is_new || tiles.back().count == LORA_ROWS) tiles.push_back({adapter, 0, {}});
        tiles.back().rows[tiles.back().count++] = row;
    }
    return tiles;
}

// low_rank = x @ down.T, which is [ROWS, rank].
template <int ROWS>
void shrink(const float* const (&x)[ROWS], const float* down, int64_t rank, int64_t inputs, float* low_rank) {
    for (int64_t first = 0; first < rank; first += LORA_SUMS) {
        int64_t rank_rows[LORA_SUMS];  // Past the rank, its last row is computed again.
        UNROLLED for (int s = 0; s < LORA_SUMS; s++) rank_rows[s] = std::min(first + s, rank - 1);
        Vec sums[ROWS][LORA_SUMS] = {};
        auto add_inputs = [&](int64_t k, int64_t count) ALWAYS_INLINE {
            Vec weights[LORA_SUMS];
            UNROLLED for (int s = 0; s < LORA_SUMS; s++) {
                __builtin_prefetch(down + (first + s + LORA_SUMS) * inputs + k);
                weights[s] = load_first(down + rank_rows[s] * inputs + k, count);
            }
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const Vec given = load_first(x[r] + k, count);
                UNROLLED for (int s = 0; s < LORA_SUMS; s++)
                    sums[r][s] = multiply_add(given, weights[s], sums[r][s]);
            }
        };
        int64_t k = 0;
        for (; k + LANES <= inputs; k += LANES) add_inputs(k, LANES);
        if (k < inputs) add_inputs(k, inputs - k);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int s = 0; s < LORA_SUMS; s++)
                low_rank[r * rank + rank_rows[s]] = fold(sums[r][s], [](auto a, auto b) { return a + b; });
    }
}

// out += low_rank @ up
template <int ROWS>
void expand(const float* low_rank, const float* up, int64_t rank, int64_t outputs,
            float* const (&out)[ROWS]) {
    auto add_columns = [&](int64_t first, auto constant, int64_t count) ALWAYS_INLINE {
        constexpr int vectors = constant;
        Vec sums[ROWS][vectors] = {};
        accumulate(sums, low_rank, rank, rank, [&](int64_t k, Vec* weights) ALWAYS_INLINE {
            UNROLLED for (int v = 0; v < vectors; v++) {
                __builtin_prefetch(up + k * outputs + first + (v + 2 * vectors) * LANES);
                weights[v] = load_first(up + k * outputs + first + v * LANES, count);
            }
        });
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                float* to = out[r] + first + v * LANES;
                store_first(to, load_first(to, count) + sums[r][v], count);
            }
    };
    int64_t first = 0;
    for (; first + LORA_SUMS * LANES <= outputs; first += LORA_SUMS * LANES)
        add_columns(first, std::integral_constant<int, LORA_SUMS>{}, LANES);
    for (; first < outputs; first += LANES)
        add_columns(first, std::integral_constant<int, 1>{}, outputs - first);
}

inline void add_lora(const Lora& lora, const AdapterTile& tile, const float* x, float* out) {
    const int64_t rank = tile.adapter < lora.adapters ? lora.ranks[tile.adapter] : 0;
    if (!rank) return;
    const int64_t first_row = tile.adapter * lora.max_rank;
    float* low_rank = (float*)scratch(ceil_div(LORA_ROWS * rank, LANES));
    with_constant<LORA_ROWS>(tile.count, [&](auto height) {
        const float* given[height];
        float* results[height];
        for (int r = 0; r < height; r++) {
            given[r] = x + tile.rows[r] * lora.inputs;
            results[r] = out + tile.rows[r] * lora.outputs;
        }
        shrink<height>(given, lora.down + first_row * lora.inputs, rank, lora.inputs, low_rank);
        expand<height>(low_rank, lora.up + first_row * lora.outputs, rank, lora.outputs, results);
    });
}

// `linear`, with what the rows' adapters add to each product.
inline void adapted_linear(Team& team, const float* x, int64_t rows, const AdapterTiles& tiles,
                           std::initializer_list<Product> products) {
    linear(team, x, rows, products);
    auto has_lora = [](const Product& product) { return product.matrix.lora != nullptr; };
    if (tiles.empty() || std::none_of(products.begin(), products.end(), has_lora)) return;
    team.share(tiles.size() * products.size(), [&](int64_t index) {
        const Product& product = products.begin()[index % products.size()];
        if (has_lora(product)) add_lora(*product.matrix.lora, tiles[index / products.size()], x, product.out);
    });
}
