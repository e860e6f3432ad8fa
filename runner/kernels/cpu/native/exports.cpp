// What Python calls. abi.py mirrors these signatures and the structs in them.
#include <cstddef>

#include "decoder.h"
#include "experts.h"
#include "pack.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// The sizes and offsets that struct_layout.py asks for.
EXPORT const size_t struct_measures[] = {STRUCT_MEASURES};

EXPORT int64_t vector_lanes() { return LANES; }

EXPORT void run_linear(const Matrix* matrix, const float* x, int64_t rows, float* out, int64_t threads) {
    Team::run(threads, [&](Team& team) { linear(team, x, rows, {{*matrix, out}}); });
}

EXPORT void run_routed(const Matrix* stack, int64_t experts, const float* x, int64_t rows,
                       const int64_t* choices, int64_t pairs, float* out, int64_t threads) {
    auto row = [&](int64_t pair) { return x + pair / (pairs / rows) * stack->inputs; };
    Team::run(threads, [&](Team& team) {
        routed_linear(team, stack, Routes(team, choices, experts, pairs), row, out);
    });
}

EXPORT void run_lora(const Lora* lora, const float* x, int64_t rows, const int64_t* adapters, float* out,
                     int64_t threads) {
    const AdapterTiles tiles = adapter_tiles(rows, [&](int64_t row) { return adapters[row]; });
    Team::run(threads, [&](Team& team) {
        team.share(tiles.size(), [&](int64_t index) { add_lora(*lora, tiles[index], x, out); });
    });
}

EXPORT bool set_exact(bool exact) { return std::exchange(Team::caller_is_exact, exact); }

EXPORT void pack_matrix(const Matrix* matrix, const Source* source, int64_t threads) {
    auto task = [&](int64_t index) { pack_panel(*matrix, *source, index); };
    Team::run(threads, [&](Team& team) { team.share(ceil_div(matrix->outputs, PANEL), task); });
}

EXPORT void quantise_groups(const Groups* groups, int64_t count, int64_t threads) {
    auto task = [&](int64_t i) { quantise(*groups, count * i / threads, count * (i + 1) / threads); };
    Team::run(threads, [&](Team& team) { team.share(threads, task); });
}

EXPORT void read_rows(const Matrix* stack, const int64_t* rows, int64_t count, float* out) {
    for (int64_t i = 0; i < count; i++)
        read_row(stack[rows[i] / stack->outputs], rows[i] % stack->outputs, out + i * stack->inputs);
}

EXPORT void run_attention(const Attention* attention, const Batch* batch, const float* query,
                          const float* key, const float* value, float* out, int64_t threads) {
    Runs runs = token_runs(*attention, *batch);
    Team::run(threads, [&](Team& team) {
        team.share(batch->tokens, [&](int64_t token) {
            for (int64_t head = 0; head < attention->kv_heads; head++) {
                int64_t at = token * attention->kv_heads + head;
                attention->write(batch->slot_mapping[token], head, key + at * attention->key_dim,
                                 value + at * attention->value_dim);
            }
        });
        attend(team, *attention, *batch, runs, query, out);
    });
}

EXPORT void run_convolution(const Convolution* convolution, const States* batch, const float* x, float* out,
                            int64_t threads) {
    Team::run(threads, [&](Team& team) {
        team.share(batch->tokens, [&](int64_t token) { convolve(*convolution, *batch, x, token, out); });
    });
}

// With `beta`, it changes the queries and keys in `inputs`.
EXPORT void run_scan(const Scan* s, const States* batch, float* inputs, const float* decay,
                     const float* beta, float* out, int64_t threads) {
    Team::run(threads, [&](Team& team) {
        if (beta) team.share(batch->tokens, [&](int64_t t) { unit_lengths(*s, inputs + t * s->row_size()); });
        scan(team, *s, *batch, inputs, decay, beta, out);
    });
}

EXPORT void run_decoder(const Layer* layers, int64_t count, const Activations* step, int64_t threads) {
    decode(layers, count, *step, threads);
}
