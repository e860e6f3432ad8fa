// Whole pre-norm decoder layers: a mixer of tokens, then a feed-forward network, each added to its input.
#pragma once

#include "attention.h"
#include "experts.h"
#include "lora.h"
#include "recurrent.h"

struct AttentionMixer {
    Matrix query, key, value;
    Norm query_norm, key_norm;
    Attention attention;
    int64_t rotates, group;  // the group names its batch
};

// A convolution, the gated delta rule, and a norm of each head's result times a SiLU gate.
struct DeltaMixer {
    Matrix inputs, gate, beta, step;
    const float *rates, *step_bias;  // [heads]: the log of the decay is rate * softplus(step + step_bias)
    Norm norm;
    Convolution convolution;
    Scan scan;
};

// A gated SiLU MLP, or experts, or both. A matrix with no outputs is absent.
struct FeedForward {
    Matrix gate, up, down;
    Matrix share;  // with experts: its sigmoid scales the MLP's result
    Matrix router;
    Experts experts;
    int64_t renormalise;  // whether the chosen experts' shares add up to 1
};

struct Layer {
    Norm mixer_norm, feed_norm;
    const AttentionMixer* attention;  // one of these two, or neither in a layer's second half
    const DeltaMixer* delta;
    Matrix output;  // of the mixer
    const FeedForward* feed;  // none in a first half
};

struct Activations {
    float* hidden;           // [tokens, hidden size], updated in place
    const float *cos, *sin;  // [tokens, rotary_dim]
    const Batch* batches;
    const States* states;
    const int64_t* wanted;  // the tokens that the last layer must finish, ascending
    int64_t rotary_dim, wanted_count;
    const int64_t* adapters;  // [tokens]: each one's adapter, or null if none has one
};

// A team's working memory, cut into arrays that each have a row for every token.
template <size_t N>
std::array<float*, N> arrays(Team& team, Use use, int64_t rows, const int64_t (&widths)[N]) {
    std::array<int64_t, N + 1> starts = {};
    for (size_t i = 0; i < N; i++) starts[i + 1] = starts[i] + ceil_div(rows * widths[i], 16) * 16;
    float* memory = team.memory<float>(use, starts[N]);
    std::array<float*, N> result;
    for (size_t i = 0; i < N; i++) result[i] = memory + starts[i];
    return result;
}

// Norm one head if the layer does so, then turn each pair (i, i + rotary_dim / 2) by the token's angles.
inline void position_head(float* head, const AttentionMixer& mixer, const Norm& norm, const Activations& step,
                          int64_t token) {
    if (norm.weight) rms_norm(norm, head, mixer.attention.key_dim, head);
    const float *cos = step.cos + token * step.rotary_dim, *sin = step.sin + token * step.rotary_dim;
    for (int64_t i = 0, half = step.rotary_dim / 2; mixer.rotates && i < half; i += LANES) {
        auto at = [&](const float* row) { return load_first(row + i, half - i); };
        Vec low = at(head), high = at(head + half);
        store_first(head + i, low * at(cos) - high * at(sin), half - i);
        store_first(head + half + i, high * at(cos + half) + low * at(sin + half), half - i);
    }
}

// Caches every token's key and value, but attends from the tokens of `asking` only.
inline void mix(Team& team, const AttentionMixer& mixer, const Activations& step, const Runs* asking,
                const AdapterTiles& tiles, const float* x, float* out) {
    const Attention& attention = mixer.attention;
    const Batch& batch = step.batches[mixer.group];
    const auto parts =
        arrays(team, PARTS, batch.tokens, {mixer.query.outputs, mixer.key.outputs, mixer.value.outputs});
    float *query = parts[0], *key = parts[1], *value = parts[2];
    adapted_linear(team, x, batch.tokens, tiles,
                   {{mixer.query, query}, {mixer.key, key}, {mixer.value, value}});
    const Runs runs = token_runs(attention, batch);
    const int64_t size = attention.key_dim, group = attention.heads / attention.kv_heads;
    team.share(runs.size() * attention.kv_heads, [&](int64_t index) {
        const TokenRun& run = runs[index % runs.size()];
        int64_t kv_head = index / runs.size();
        for (int64_t token = run.first; token < run.first + run.count; token++) {
            int64_t head = token * attention.kv_heads + kv_head;
            for (int64_t g = head * group; g < (head + 1) * group; g++)
                position_head(query + g * attention.query_stride(), mixer, mixer.query_norm, step, token);
            position_head(key + head * size, mixer, mixer.key_norm, step, token);
            attention.write(batch.slot_mapping[token], kv_head, key + head * size, value + head * size);
        }
    });
    attend(team, attention, batch, asking ? *asking : runs, query, out);
}

inline void mix(Team& team, const DeltaMixer& mixer, const States& batch, const AdapterTiles& tiles,
                const float* x, float* out) {
    const Scan& s = mixer.scan;
    const int64_t width = s.row_size(), size = s.value_dim;
    const auto parts = arrays(team, PARTS, batch.tokens, {width, width, s.heads * size, s.heads, s.heads});
    float *raw = parts[0], *inputs = parts[1], *gate = parts[2], *beta = parts[3], *decay = parts[4];
    adapted_linear(team, x, batch.tokens, tiles,
                   {{mixer.inputs, raw}, {mixer.gate, gate}, {mixer.beta, beta}, {mixer.step, decay}});
    team.share(batch.tokens, [&](int64_t token) {
        convolve(mixer.convolution, batch, raw, token, inputs);
        unit_lengths(s, inputs + token * width);
        for (int64_t head = 0, cell = token * s.heads; head < s.heads; head++, cell++) {
            float step = decay[cell] + mixer.step_bias[head];
            float softplus = step > 20 ? step : std::log1p(std::exp(step));
            decay[cell] = exponential(splat(mixer.rates[head] * softplus))[0];
            beta[cell] = sigmoid(beta[cell]);
        }
    });
    scan(team, s, batch, inputs, decay, beta, out);
    team.share(batch.tokens, [&](int64_t token) {
        for (int64_t at = token * s.heads * size, end = at + s.heads * size; at < end; at += size) {
            rms_norm(mixer.norm, out + at, size, out + at);
            for (int64_t i = at, left = size; left > 0; i += LANES, left -= LANES)
                store_first(out + i, load_first(out + i, left) * silu(load_first(gate + i, left)), left);
        }
    });
}

// A softmax over one token's scores, of which the largest `top_k` are taken. It spoils the scores.
inline void choose_experts(const FeedForward& feed, float* scores, int64_t* choices, float* shares) {
    const int64_t count = feed.experts.count, top_k = feed.experts.top_k;
    const float peak = *std::max_element(scores, scores + count);
    float total = 0;
    for (int64_t e = 0; !feed.renormalise && e < count; e++) total += std::exp(scores[e] - peak);
    for (int64_t k = 0; k < top_k; k++) {
        float* best = std::max_element(scores, scores + count);
        choices[k] = best - scores;
        shares[k] = std::exp(std::exchange(*best, -INFINITY) - peak);
        if (feed.renormalise) total += shares[k];
    }
    scale_row(shares, top_k, 1 / total);
}

// out = silu(gate(x)) * up(x). Adapters add to the two products first, which are then written out in full.
inline void gated_mlp(Team& team, const FeedForward& feed, const float* x, int64_t rows,
                      const AdapterTiles& tiles, float* out) {
    if (tiles.empty() || !(feed.gate.lora || feed.up.lora))
        return gated_linear(team, x, rows, feed.gate, feed.up, out);
    const int64_t inner = feed.up.outputs;
    float* gates = team.memory<float>(RESULTS, rows * inner);
    adapted_linear(team, x, rows, tiles, {{feed.gate, gates}, {feed.up, out}});
    team.share(rows, [&](int64_t r) {
        for (int64_t i = r * inner, left = inner; left > 0; i += LANES, left -= LANES)
            store_first(out + i, load_first(out + i, left) * silu(load_first(gates + i, left)), left);
    });
}

inline void feed_forward(Team& team, const FeedForward& feed, const float* x, int64_t rows,
                         const AdapterTiles& tiles, float* hidden) {
    const int64_t inner = feed.up.outputs, count = feed.router.outputs, top_k = feed.experts.top_k;
    const auto parts = arrays(team, PARTS, rows, {inner, feed.share.outputs, count, top_k, 2 * top_k});
    float *gated = parts[0], *share = parts[1], *scores = parts[2], *shares = parts[3];
    int64_t* choices = (int64_t*)parts[4];
    if (inner) gated_mlp(team, feed, x, rows, tiles, gated);
    if (count) {
        if (feed.share.outputs)
            adapted_linear(team, x, rows, tiles, {{feed.router, scores}, {feed.share, share}});
        else linear(team, x, rows, {{feed.router, scores}});
        team.share(rows, [&](int64_t r) {
            choose_experts(feed, scores + r * count, choices + r * top_k, shares + r * top_k);
            if (feed.share.outputs) scale_row(gated + r * inner, inner, sigmoid(share[r]));
        });
        mix_experts(team, feed.experts, x, rows, choices, shares, hidden);
    }
    if (inner) adapted_linear(team, gated, rows, tiles, {{feed.down, hidden, true}});
}

// The tokens that the last layer finishes, one to a run. They move to the first rows and back.
struct Wanted {
    Runs runs;
    AdapterTiles tiles;  // of those first rows
};

inline void run_layer(Team& team, const Layer& layer, const Activations& step, const AdapterTiles& all_tiles,
                      const Wanted* only) {
    const Runs* wanted = only ? &only->runs : nullptr;
    const AdapterTiles& tiles = only ? only->tiles : all_tiles;
    const int64_t size = layer.output.outputs, width = layer.output.inputs;
    int64_t rows = step.batches->tokens;
    const auto buffers = arrays(team, LAYER, rows, {size, width});
    float *normed = buffers[0], *mixed = buffers[1];
    auto normalise = [&](const Norm& norm) {
        team.share(rows, [&](int64_t r) { rms_norm(norm, step.hidden + r * size, size, normed + r * size); });
    };
    auto move = [](float* array, int64_t width, int64_t from, int64_t to) {
        std::memmove(array + to * width, array + from * width, width * sizeof(float));
    };

    if (!layer.attention && !layer.delta) {
        normalise(layer.feed_norm);
        return feed_forward(team, *layer.feed, normed, rows, tiles, step.hidden);
    }
    normalise(layer.mixer_norm);
    if (layer.attention) mix(team, *layer.attention, step, wanted, all_tiles, normed, mixed);
    else mix(team, *layer.delta, *step.states, all_tiles, normed, mixed);
    if (wanted) {
        if (!(rows = wanted->size())) return;
        team.share(1, [&](int64_t) {
            for (int64_t i = 0; i < rows; i++) {
                move(step.hidden, size, (*wanted)[i].first, i);
                move(mixed, width, (*wanted)[i].first, i);
            }
        });
    }
    adapted_linear(team, mixed, rows, tiles, {{layer.output, step.hidden, true}});
    if (!layer.feed) return;
    normalise(layer.feed_norm);
    feed_forward(team, *layer.feed, normed, rows, tiles, step.hidden);
    if (wanted)
        team.share(1, [&](int64_t) {
            for (int64_t i = rows - 1; i >= 0; i--) move(step.hidden, size, i, (*wanted)[i].first);
        });
}

inline void decode(const Layer* layers, int64_t count, const Activations& step, int threads) {
    // Of the other tokens, later steps need only what the last layer caches.
    const bool trim = step.wanted_count < step.batches->tokens;
    Wanted wanted;
    for (int64_t i = 0, sequence = 0; trim && i < step.wanted_count; i++) {
        while (step.wanted[i] >= step.batches->query_starts[sequence + 1]) sequence++;
        wanted.runs.push_back({sequence, step.wanted[i], 1});
    }
    AdapterTiles tiles;
    if (step.adapters) {
        auto of_token = [&](int64_t token) { return step.adapters[token]; };
        tiles = adapter_tiles(step.batches->tokens, of_token);
        wanted.tiles = adapter_tiles(wanted.runs.size(), [&](int64_t i) { return of_token(step.wanted[i]); });
    }
    Team::run(threads, [&](Team& team) {
        for (int64_t i = 0; i < count; i++)
            run_layer(team, layers[i], step, tiles, trim && i == count - 1 ? &wanted : nullptr);
    });
}
