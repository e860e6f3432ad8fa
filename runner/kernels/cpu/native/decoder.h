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
    float* hidden;                                           // [tokens, hidden size], updated in place
    float *normed, *query, *key, *value, *attended, *gated;  // working memory, a row for each token
    const float *cos, *sin;                                  // [tokens, rotary_dim]
    int64_t rotary_dim;
    int64_t trim;           // whether the last layer finishes only the wanted tokens
    const int64_t* wanted;  // ascending
    int64_t wanted_count;
};

inline void rms_norm(const Norm& norm, const float* x, int64_t size, float* out) {
    Vec squares = {};
    for (int64_t i = 0; i < size; i += LANES) {
        Vec part = load_first(x + i, size - i);
        squares += part * part;
    }
    float scale = 1 / std::sqrt(sum_of(squares) / size + norm.epsilon);
    for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES)
        store_first(out + i, load_first(x + i, left) * scale * load_first(norm.weight + i, left), left);
}

// Norm one head if the layer does so, then turn each pair (i, i + rotary_dim / 2) by the token's angles.
inline void position_head(float* head, int64_t head_dim, const Norm& norm, const Activations& a,
                          int64_t token) {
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
                               const Runs& runs, const Activations& a) {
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

inline void normalise(Team& team, const Norm& norm, int64_t rows, int64_t size, const Activations& a) {
    team.share(rows, [&](int64_t r) { rms_norm(norm, a.hidden + r * size, size, a.normed + r * size); });
}

// Up to the point where the cache holds the step's keys and values.
inline void begin_layer(Team& team, const Layer& layer, const Batch& batch, const Runs& runs,
                        const Activations& a) {
    normalise(team, layer.attention_norm, batch.tokens, layer.query.inputs, a);
    linear(team, a.normed, batch.tokens,
           {{layer.query, a.query}, {layer.key, a.key}, {layer.value, a.value}});
    position_and_cache(team, layer, batch, runs, a);
}

// From attention's result on, for the first `rows` rows.
inline void finish_layer(Team& team, const Layer& layer, int64_t rows, const Activations& a) {
    linear(team, a.attended, rows, {{layer.output, a.hidden, true}});
    normalise(team, layer.mlp_norm, rows, layer.query.inputs, a);
    gated_linear(team, a.normed, rows, layer.gate, layer.up, a.gated);
    linear(team, a.gated, rows, {{layer.down, a.hidden, true}});
}

// Finish some tokens only, one to a run and in order, by moving them to the first rows and back.
inline void finish_some(Team& team, const Layer& layer, const Runs& tokens, const Activations& a) {
    const int64_t count = tokens.size(), size = layer.query.inputs;
    auto move = [](float* rows, int64_t width, int64_t from, int64_t to) {
        std::memmove(rows + to * width, rows + from * width, width * sizeof(float));
    };
    team.share(1, [&](int64_t) {
        for (int64_t i = 0; i < count; i++) {
            move(a.hidden, size, tokens[i].first, i);
            move(a.attended, layer.query.outputs, tokens[i].first, i);
        }
    });
    finish_layer(team, layer, count, a);
    team.share(1, [&](int64_t) {
        for (int64_t i = count - 1; i >= 0; i--) move(a.hidden, size, i, tokens[i].first);
    });
}

inline Runs wanted_tokens(const Batch& batch, const Activations& a) {
    Runs tokens;
    for (int64_t i = 0, sequence = 0; i < a.wanted_count; i++) {
        while (a.wanted[i] >= batch.query_starts[sequence + 1]) sequence++;
        tokens.push_back({sequence, a.wanted[i], 1});
    }
    return tokens;
}

inline void decode(const Layer* layers, int64_t count, const Batch& batch, const Activations& a,
                   int threads) {
    const Runs runs = token_runs(layers->attention, batch), wanted = wanted_tokens(batch, a);
    Team::run(threads, [&](Team& team) {
        for (const Layer* layer = layers; layer < layers + count; layer++) {
            // Of the other tokens, later steps need only the keys and values.
            bool trim = a.trim && layer == layers + count - 1;
            begin_layer(team, *layer, batch, runs, a);
            attend(team, layer->attention, batch, trim ? wanted : runs, a.query, a.attended);
            if (trim) finish_some(team, *layer, wanted, a);
            else finish_layer(team, *layer, batch.tokens, a);
        }
    });
}
