// Products in which each row goes to a matrix of its own choice. A pair is one token and one choice.
#pragma once

#include "linear.h"

// Gated SiLU experts. `up` gives the gates and then the values that they scale.
struct Experts {
    const Matrix *up, *down;  // [count] each
    int64_t count, top_k;
};

// The pairs sorted by expert, and cut into blocks of one expert's. Only tasks may read the arrays.
struct Routes {
    struct Block {
        int64_t expert, first, rows;
    };
    const int64_t* choices;  // [pairs]. Any number that is not an expert's means none.
    int64_t experts, pairs;
    // Every thread must count the same tasks, even one so late that `choices` has changed. So this is
    // the most that there can be, and the blocks that are not needed have no rows.
    int64_t block_count;
    Block* blocks;
    int64_t *sorted, *places;  // [pairs]: the pair at each place, and each pair's place or -1

    Routes(Team& team, const int64_t* choices, int64_t experts, int64_t pairs)
        : choices(choices), experts(experts), pairs(pairs),
          block_count(std::min(pairs, experts + pairs / BLOCK_ROWS)) {
        sorted = team.memory<int64_t>(ROUTES, 2 * pairs + 3 * block_count);
        places = sorted + pairs;
        blocks = (Block*)(places + pairs);
        team.share(1, [&](int64_t) { sort(); });
    }

private:
    bool has_expert(int64_t pair) const { return 0 <= choices[pair] && choices[pair] < experts; }

    void sort() {
        std::vector<int64_t> next(experts);  // each expert's count of pairs, and then its next free place
        for (int64_t pair = 0; pair < pairs; pair++)
            if (has_expert(pair)) next[choices[pair]]++;
        Block* block = blocks;
        for (int64_t expert = 0, first = 0; expert < experts; expert++) {
            const int64_t rows = next[expert];
            const int64_t parts = ceil_div(rows, BLOCK_ROWS);
            next[expert] = first;
            for (int64_t part = 0; part < parts; part++) {
                const int64_t block_rows = rows * (part + 1) / parts - rows * part / parts;
                *block++ = {expert, first, block_rows};
                first += block_rows;
            }
        }
        std::fill(block, blocks + block_count, Block{});
        for (int64_t pair = 0; pair < pairs; pair++) {
            places[pair] = has_expert(pair) ? next[choices[pair]]++ : -1;
            if (places[pair] >= 0) sorted[places[pair]] = pair;
        }
    }
};

// out[pair] = stack[its choice](row(pair)), or zeros. `row` is called once for each pair with an expert.
template <class Row>
void routed_linear(Team& team, const Matrix* stack, const Routes& routes, Row row, float* out) {
    const int64_t outputs = stack->outputs, strips = strips_of(*stack);
    Rows x(team, *stack, nullptr);
    char* memory = team.memory<char>(INPUTS, routes.pairs * x.stride);
    x.data = memory;
    team.share(routes.pairs, [&](int64_t pair) {
        int64_t place = routes.places[pair];
        if (place < 0) std::fill_n(out + pair * outputs, outputs, 0);
        else if (x.rounded) round_row(stack[routes.choices[pair]], row(pair), memory + place * x.stride);
        else std::memcpy(memory + place * x.stride, row(pair), x.stride);
    });
    // Blocks alternate between the halves of the tasks, since those with no rows come last.
    const int64_t half = ceil_div(routes.block_count, 2);
    team.share(routes.block_count * strips, [&](int64_t index) {
        int64_t turn = index / strips, strip = index % strips;
        auto [expert, first, rows] = routes.blocks[turn % half * 2 + turn / half];
        if (!rows) return;
        StripRow result[BLOCK_ROWS];
        multiply_strip(stack[expert], strip, x.from(first), rows, result);
        for (int64_t r = 0; r < rows; r++)
            write_strip(result + r, 1, strip, out + routes.sorted[first + r] * outputs, outputs, false);
    });
}

// Add to each row of `out` its experts' results times their shares. `choices` and `shares`: [rows, top_k].
inline void mix_experts(Team& team, const Experts& experts, const float* x, int64_t rows,
                        const int64_t* choices, const float* shares, float* out) {
    const int64_t top_k = experts.top_k, inner = experts.down->inputs, size = experts.down->outputs;
    const Routes routes(team, choices, experts.count, rows * top_k);
    float* gates = team.memory<float>(RESULTS, routes.pairs * (2 * inner + size));
    float* results = gates + routes.pairs * 2 * inner;
    auto token = [&](int64_t pair) { return x + pair / top_k * experts.up->inputs; };
    routed_linear(team, experts.up, routes, token, gates);
    auto gated = [&](int64_t pair) {
        float* row = gates + pair * 2 * inner;
        for (int64_t i = 0, left = inner; left > 0; i += LANES, left -= LANES)
            store_first(row + i, silu(load_first(row + i, left)) * load_first(row + inner + i, left), left);
        return row;
    };
    routed_linear(team, experts.down, routes, gated, results);
    team.share(rows, [&](int64_t r) {
        for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
            Vec sum = load_first(out + r * size + i, left);
            for (int64_t pair = r * top_k; pair < (r + 1) * top_k; pair++)
                sum = multiply_add(splat(shares[pair]), load_first(results + pair * size + i, left), sum);
            store_first(out + r * size + i, sum, left);
        }
    });
}
