// Arithmetic on one register. LANES is given on the command line.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define APART __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

// A float that this is added to has its nearest integer in its low bits.
constexpr float ROUNDER = 3 << 22;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }

static INLINE Floats all(float value) { return value - Floats{}; }
static INLINE Floats reals(Ints values) { return __builtin_convertvector(values, Floats); }

// These two keep a NaN in x.
#if defined(__AVX512F__) && LANES == 16
static INLINE Floats at_least(Floats x, Floats low) { return _mm512_max_ps(low, x); }
static INLINE Floats at_most(Floats x, Floats high) { return _mm512_min_ps(high, x); }
#elif defined(__AVX2__) && LANES == 8
static INLINE Floats at_least(Floats x, Floats low) { return _mm256_max_ps(low, x); }
static INLINE Floats at_most(Floats x, Floats high) { return _mm256_min_ps(high, x); }
#elif defined(__aarch64__) && LANES == 4
static INLINE Floats at_least(Floats x, Floats low) { return vmaxq_f32(low, x); }
static INLINE Floats at_most(Floats x, Floats high) { return vminq_f32(high, x); }
#else
static INLINE Floats at_least(Floats x, Floats low) { return low > x ? low : x; }
static INLINE Floats at_most(Floats x, Floats high) { return high < x ? high : x; }
#endif

static INLINE Floats clip(Floats x, Floats low, Floats high) {
    return at_most(at_least(x, low), high);
}

static INLINE Floats sigmoid(Floats x) {
    // exp(-x) is 2 ** n times exp(rest). The polynomial is within 2e-7 of that for |rest| < 0.35.
    Floats power = clip(-x, all(-80), all(80)), shifted = power * 1.44269504f + ROUNDER;
    Floats n = shifted - ROUNDER, rest = power - n * 0.693147181f, series = all(0.00829028357f);
    series = series * rest + 0.0418980983f;
    series = series * rest + 0.166676376f;
    series = series * rest + 0.499991483f;
    series = series * rest + 0.999999707f;
    series = series * rest + 1.0f;
    return 1.0f / (1.0f + (Floats)((Ints)series + ((Ints)shifted << 23)));
}

// N is the number of lanes that lie within the tensor.
template <int N = LANES>
static INLINE Floats load(const float* from) {
    Floats values{};
    memcpy(&values, from, N * sizeof(float));
    return values;
}

template <int N = LANES>
static INLINE Floats load(const uint8_t* from) {
    Bytes values{};
    memcpy(&values, from, N);
#if defined(__AVX512F__) && LANES == 16
    return reals((Ints)_mm512_cvtepu8_epi32((__m128i)values));
#elif defined(__AVX2__) && LANES == 8
    return reals((Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)values)));
#elif defined(__aarch64__) && LANES == 4
    return reals((Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8((uint32_t)values)))));
#else
    return reals(__builtin_convertvector(values, Ints));
#endif
}

template <int N>
static INLINE void store(float* to, Floats values) {
    memcpy(to, &values, N * sizeof(float));
}

// Each byte is the low bits of a value.
template <int N>
static INLINE void store(uint8_t* to, Floats values) {
    Ints whole = (Ints)values;
#if defined(__AVX512F__) && LANES == 16
    __m128i bytes = _mm512_cvtepi32_epi8((__m512i)whole);
#elif defined(__aarch64__) && LANES == 4
    uint8x8_t bytes = vqtbl1_u8((uint8x16_t)whole, vcreate_u8(0x0c080400));
#elif defined(__AVX2__) && LANES == 8
    __m256i lowest = _mm256_shuffle_epi8((__m256i)whole, _mm256_set1_epi32(0x0c080400));
    __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(lowest), _mm256_extracti128_si256(lowest, 1));
#else
    Bytes bytes = __builtin_convertvector(whole, Bytes);
#endif
    memcpy(to, &bytes, N);
}

// add_products adds to each lane the products of four bytes of an input and four int8 weights.
// NATIVE says whether the processor has one instruction for that.
#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
constexpr bool ASKS_THE_PROCESSOR = true;
static bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#else
constexpr bool ASKS_THE_PROCESSOR = false;
static bool has_dot_products() { return true; }
#endif

#if defined(__aarch64__)
// Arm multiplies signed by signed, so the input is lowered by 128, and the sums start higher.
template <bool NATIVE>
static INLINE Ints add_products(Ints sums, Ints input, Ints weights) {
    int8x16_t a = veorq_s8((int8x16_t)input, vdupq_n_s8(-128)), b = (int8x16_t)weights;
#if defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)sums, a, b);
#endif
    if constexpr (NATIVE) {
        asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
        return sums;
    }
    int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    return sums + (Ints)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
}
#else
template <bool NATIVE>
static INLINE Ints add_products(Ints sums, Ints input, Ints weights) {
#if defined(__AVX512VNNI__) && LANES == 16
    sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)input, (__m512i)weights);
#elif defined(__AVX512BW__) && LANES == 16
    __m512i pairs = _mm512_maddubs_epi16((__m512i)input, (__m512i)weights);
    sums += (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(__AVXVNNI__) && LANES == 8
    sums = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)input, (__m256i)weights);
#elif defined(__AVX2__) && LANES == 8
    __m256i pairs = _mm256_maddubs_epi16((__m256i)input, (__m256i)weights);
    sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
    for (int byte = 0; byte < 4; byte++)
        sums += (input >> 8 * byte & 255) * (weights << (24 - 8 * byte) >> 24);
#endif
#if defined(__AVX2__) && (LANES == 8 || defined(__AVX512F__))
    asm("" : "+v"(sums));  // or GCC puts off the additions, and runs out of registers
#endif
    return sums;
}
#endif
