// A whole pre-norm decoder layer: rotary attention, then a gated SiLU MLP, each added to its input.
#pragma once

#include "attention.h"
#include "linear.h"

struct Norm {
    const float* weight;  // null: there is no such norm
    float epsilon;
};

struct Layer {
    Matrix query, key, value, output, gate, up, down;
    Norm attention_norm, mlp_norm, query_norm, key_norm;
    Attention attention;
};

struct Activations {
    float* hidden;                   // [tokens, hidden size], updated in place
    float *normed, *query, *key, *value, *attended, *gated;  // working memory, a row for each token
    const float *cos, *sin;          // [tokens, rotary_dim]
    int64_t rotary_dim;
};

inline void rms_norm(const Norm& norm, const float* x, int64_t size, float* out) {
    Vec squares = {};
    for (int64_t i = 0; i < size; i += LANES) {
        Vec part = load_first(x + i, size - i);
        squares += part * part;
    }
    float scale = 1 / std::sqrt(sum_of(squares) / size + norm.epsilon);
    for (int64_t i = 0; i < size; i += LANES)
        store_first(out + i, load_first(x + i, size - i) * scale * load_first(norm.weight + i, size - i), size - i);
}

// Norm one head if the layer does so, then turn each pair (i, i + rotary_dim / 2) by the token's angles.
inline void position_head(float* head, int64_t head_dim, const Norm& norm, const Activations& a, int64_t token) {
    if (norm.weight) rms_norm(norm, head, head_dim, head);
    const float *cos = a.cos + token * a.rotary_dim, *sin = a.sin + token * a.rotary_dim;
    for (int64_t i = 0, half = a.rotary_dim / 2; i < half; i += LANES) {
        auto at = [&](const float* row) { return load_first(row + i, half - i); };
        Vec low = at(head), high = at(head + half);
        store_first(head + i, low * at(cos) - high * at(sin), half - i);
        store_first(head + half + i, high * at(cos + half) + low * at(sin + half), half - i);
    }
}

inline void position_and_cache(Team& team, const Layer& layer, const Batch& batch,
                               const std::vector<TokenRun>& runs, const Activations& a) {
    const Attention& attention = layer.attention;
    const int64_t size = attention.head_dim, group = attention.heads / attention.kv_heads;
    team.share(runs.size() * attention.kv_heads, [&](int64_t index) {
        const TokenRun& run = runs[index % runs.size()];
        int64_t kv_head = index / runs.size();
        for (int64_t token = run.first; token < run.first + run.count; token++) {
            int64_t head = token * attention.kv_heads + kv_head;
            for (int64_t g = 0; g < group; g++)
                position_head(a.query + (head * group + g) * size, size, layer.query_norm, a, token);
            position_head(a.key + head * size, size, layer.key_norm, a, token);
            attention.write(batch.slots[token], kv_head, a.key + head * size, a.value + head * size);
        }
    });
}

inline void decoder_layer(Team& team, const Layer& layer, const Batch& batch, const std::vector<TokenRun>& runs,
                          const Activations& a) {
    const int64_t tokens = batch.tokens, size = layer.query.inputs;
    auto normalise = [&](const Norm& norm) {
        team.share(tokens, [&](int64_t t) { rms_norm(norm, a.hidden + t * size, size, a.normed + t * size); });
    };
    normalise(layer.attention_norm);
    linear(team, a.normed, tokens, {{layer.query, a.query}, {layer.key, a.key}, {layer.value, a.value}});
    position_and_cache(team, layer, batch, runs, a);
    attend(team, layer.attention, batch, runs, a.query, a.attended);
    linear(team, a.attended, tokens, {{layer.output, a.hidden, true}});
    normalise(layer.mlp_norm);
    gated_linear(team, a.normed, tokens, layer.gate, layer.up, a.gated);
    linear(team, a.gated, tokens, {{layer.down, a.hidden, true}});
}
