// Vectors as wide as the CPU's, and the few operations that compilers do not find by themselves.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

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

#if LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
#elif LANES == 8 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define X86(name) _mm256_##name
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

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
inline Vec magnitude(Vec v) { return (Vec)((Ints)v & INT32_MAX); }

template <class V>
inline V larger(V a, V b) { return a > b ? a : b; }

template <class V>
inline V smaller(V a, V b) { return a < b ? a : b; }

// Combine all of a vector's lanes, half with half.
template <class V, class Combine>
inline auto fold(V v, Combine combine) {
    if constexpr (sizeof v == 16) {
        return combine(combine(+v[0], +v[2]), combine(+v[1], +v[3]));
    } else {
        typedef std::decay_t<decltype(v[0])> Half __attribute__((vector_size(sizeof(V) / 2)));
        Half halves[2];
        std::memcpy(halves, &v, sizeof v);
        return fold(combine(halves[0], halves[1]), combine);
    }
}

template <int DISTANCE>
inline Vec swap_lanes(Vec v) {
    Vec swapped;
    UNROLLED for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ DISTANCE];
    return swapped;
}

inline float sum_of(Vec v) {
    float sum = 0;
    UNROLLED for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

inline float largest_of(Vec v) {
    return fold(v, [](auto a, auto b) { return larger(a, b); });
}

#ifdef X86
typedef long long Raw __attribute__((vector_size(4 * LANES)));

// Otherwise GCC regroups a chain of integer sums, and runs out of registers.
#define KEEP_IN_REGISTER(value) asm("" : "+v"(value))

// Spelt out, because GCC splits some chains of fused multiply-adds when it tunes for AMD.
inline Vec multiply_add(Vec a, Vec b, Vec c) { return X86(fmadd_ps)(a, b, c); }

inline Ints nearest(Vec x) { return (Ints)X86(cvtps_epi32)(x); }

// Unsigned `codes` times signed `x`, with neighbours added. Their sum must fit 16 bits.
inline Shorts dot_pairs(Bytes codes, Bytes x) { return (Shorts)X86(maddubs_epi16)((Raw)codes, (Raw)x); }
inline Ints add_pairs(Shorts pairs) { return (Ints)X86(madd_epi16)((Raw)pairs, X86(set1_epi16)(1)); }

// table[index] in each byte, for indices below 16. The table's 16 bytes repeat to fill the vector.
inline Bytes look_up(Bytes table, Bytes index) { return (Bytes)X86(shuffle_epi8)((Raw)table, (Raw)index); }

inline Vec widen_float16(const char* from) {
    typedef long long Halves __attribute__((vector_size(2 * LANES)));
    return X86(cvtph_ps)(load<Halves>(from));
}

inline Vec widen_int8(const int8_t* from) {
    __m128i bytes = LANES == 16 ? load<__m128i>(from) : _mm_loadl_epi64((const __m128i*)from);
    return X86(cvtepi32_ps)(X86(cvtepi8_epi32)(bytes));
}
#else
#define KEEP_IN_REGISTER(value)

inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

inline Ints nearest(Vec x) {
    Ints rounded;
    UNROLLED for (int i = 0; i < LANES; i++) rounded[i] = __builtin_lrintf(x[i]);
    return rounded;
}

inline Shorts dot_pairs(Bytes codes, Bytes x) {
    typedef uint16_t Unsigned __attribute__((vector_size(4 * LANES)));
    Shorts even = (Shorts)((Unsigned)x << 8) >> 8, odd = (Shorts)x >> 8;
    return ((Shorts)codes & 255) * even + (Shorts)((Unsigned)codes >> 8) * odd;
}

inline Ints add_pairs(Shorts pairs) { return ((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16); }

inline Bytes look_up(Bytes table, Bytes index) {
#ifdef __clang__
    for (int i = 0; i < 4 * LANES; i++) index[i] = table[index[i]];
    return index;
#else
    return __builtin_shuffle(table, index);
#endif
}

// Finite values only: move the fields into place, then correct the exponent's bias.
inline Vec widen_float16(const char* from) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    Bits bits = __builtin_convertvector(load<Halves>(from), Bits);
    return (Vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

inline Vec widen_int8(const int8_t* from) {
    typedef int8_t Narrow __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Narrow>(from), Vec);
}
#endif

// VNNI(sums, codes, x) adds to each lane its four products of unsigned and signed bytes.
#if defined(X86) && LANES == 16 && defined(__AVX512VNNI__)
#define VNNI _mm512_dpbusd_epi32
#elif defined(X86) && LANES == 8 && defined(__AVXVNNI__)
#define VNNI _mm256_dpbusd_avx_epi32
#endif

#ifdef VNNI
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif

// A byte for each lane. The values must fit signed bytes.
inline void store_bytes(char* to, Ints values) {
#if defined(X86) && LANES == 8
    __m128i high = _mm256_extracti128_si256((Raw)values, 1);
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((Raw)values), high);
    _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
#else
    typedef int8_t Narrow __attribute__((vector_size(LANES)));
    Narrow bytes = __builtin_convertvector(values, Narrow);
    std::memcpy(to, &bytes, LANES);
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
