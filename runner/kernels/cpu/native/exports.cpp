// What Python calls. abi.py mirrors these signatures and the structs in them.
#include "decoder.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int64_t vector_lanes() { return LANES; }

EXPORT void run_linear(const Matrix* matrix, const float* x, int64_t rows, float* out, int64_t threads) {
    Team::run(threads, [&](Team& team) { linear(team, x, rows, {{*matrix, out}}); });
}

EXPORT void read_rows(const Matrix* matrix, const int64_t* rows, int64_t count, float* out) {
    for (int64_t i = 0; i < count; i++) read_row(*matrix, rows[i], out + i * matrix->inputs);
}

EXPORT void run_attention(const Attention* attention, const Batch* batch, const float* query,
                          const float* key, const float* value, float* out, int64_t threads) {
    Runs runs = token_runs(*attention, *batch);
    Team::run(threads, [&](Team& team) {
        team.share(batch->tokens, [&](int64_t token) {
            for (int64_t head = 0; head < attention->kv_heads; head++) {
                int64_t offset = (token * attention->kv_heads + head) * attention->head_dim;
                attention->write(batch->slots[token], head, key + offset, value + offset);
            }
        });
        attend(team, *attention, *batch, runs, query, out);
    });
}

EXPORT void run_decoder(const Layer* layers, int64_t count, const Batch* batch,
                        const Activations* activations, int64_t threads) {
    decode(layers, count, *batch, *activations, threads);
}
