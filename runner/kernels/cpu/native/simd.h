// Vectors as wide as the CPU's, and the few operations that compilers do not find by themselves.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if LANES == 16 && defined(__AVX512F__)
#define X86(name) _mm512_##name
#elif LANES == 8 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define X86(name) _mm256_##name
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

template <class T = Vec>
inline T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

inline void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// For the end of a row: only the first `count` lanes touch memory.
inline Vec load_first(const float* from, int64_t count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {};
    std::memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
}

inline void store_first(float* to, Vec value, int64_t count) {
    if (count >= LANES) return store(to, value);
    float lanes[LANES];
    store(lanes, value);
    std::memcpy(to, lanes, count * sizeof(float));
}

inline Vec splat(float value) { return value - Vec{}; }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
inline Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

inline float sum_of(Vec v) {
    float sum = 0;
    UNROLLED for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

inline float largest_of(Vec v) {
    float top = v[0];
    UNROLLED for (int i = 1; i < LANES; i++) top = v[i] > top ? v[i] : top;
    return top;
}

#ifdef X86
// Spelt out, because GCC splits some chains of fused multiply-adds when it tunes for AMD.
inline Vec multiply_add(Vec a, Vec b, Vec c) { return X86(fmadd_ps)(a, b, c); }

inline Ints widen_int8(const char* from) {
    __m128i bytes = LANES == 16 ? load<__m128i>(from) : _mm_loadl_epi64((const __m128i*)from);
    return (Ints)X86(cvtepi8_epi32)(bytes);
}

inline Vec widen_float16(const char* from) {
    typedef long long Halves __attribute__((vector_size(2 * LANES)));
    return X86(cvtph_ps)(load<Halves>(from));
}
#else
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

inline Ints widen_int8(const char* from) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Bytes>(from), Ints);
}

// Finite values only: move the fields into place, then correct the exponent's bias.
inline Vec widen_float16(const char* from) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    Bits bits = __builtin_convertvector(load<Halves>(from), Bits);
    return (Vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
#endif

// table[index % 16] in each lane.
inline Vec look_up(const float* table, Ints index) {
#if LANES == 16 && !defined(__clang__)
    return __builtin_shuffle(load(table), index);
#elif LANES == 8 && !defined(__clang__)
    return __builtin_shuffle(load(table), load(table + 8), index);
#else
    Vec found;
    UNROLLED for (int i = 0; i < LANES; i++) found[i] = table[index[i] & 15];
    return found;
#endif
}

// e^x to float32's precision. Below e^-60 it gives 0, so that no slow denormal comes of a product with it.
inline Vec exponential(Vec x) {
    const float round_off = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
    Vec bounded = smaller(splat(87), x);
    Vec shifted = bounded * 1.44269504f + round_off;
    Vec power = shifted - round_off;
    Vec rest = bounded - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
    Vec series = splat(1.f / 5040);
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    UNROLLED for (float term : terms) series = multiply_add(series, rest, splat(term));
    return x < -60 ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

inline Vec silu(Vec x) { return x / (1 + exponential(-x)); }
inline Vec hyperbolic_tangent(Vec x) { return 1 - 2 / (exponential(x + x) + 1); }
