// Vectors, and the few primitives that differ between instruction sets.
// Everything else is written once, over `kLanes`.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(QK_AVX512) || defined(QK_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// A tile has at most kRows rows, and keeps at most kSums vectors in registers. Float tiles unpack
// nothing, which leaves room for kFloatSums.
#if defined(QK_AVX512)
constexpr int kLanes = 16, kRows = 8, kSums = 16, kFloatSums = 24;
#elif defined(QK_AVX2)
constexpr int kLanes = 8, kRows = 4, kSums = 8, kFloatSums = 12;
#elif defined(QK_NEON)
constexpr int kLanes = 4, kRows = 4, kSums = 16, kFloatSums = 24;
#else
constexpr int kLanes = 4, kRows = 2, kSums = 8, kFloatSums = 8;
#endif

using vf = float __attribute__((vector_size(4 * kLanes)));
using vi = int32_t __attribute__((vector_size(4 * kLanes)));
using vu = uint32_t __attribute__((vector_size(4 * kLanes)));
using vi8 = int8_t __attribute__((vector_size(4 * kLanes)));
using vi16 = int16_t __attribute__((vector_size(4 * kLanes)));
using vu16 = uint16_t __attribute__((vector_size(4 * kLanes)));

struct Half { uint16_t bits; };
struct Bf16 { uint16_t bits; };
struct Fp8 { uint8_t bits; };
// E4M3's bits, moved into a half, read as its value over this. Callers fold it into their scale.
constexpr float kFp8Gain = 256;

template <class V> INLINE V load(const void *from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class V> INLINE void store(void *to, V v) { std::memcpy(to, &v, sizeof v); }

INLINE vf splat(float x) { return x - vf{}; }
INLINE vi splat(int32_t x) { return x - vi{}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf max(vf a, vf b) { return a > b ? a : b; }
INLINE vf min(vf a, vf b) { return a < b ? a : b; }
INLINE vf abs(vf x) { return vf(vi(x) & INT32_MAX); }

// dot4 and dot8 add, in each lane, the products of four weights and four int8 activations.
// dot4 takes unsigned codes: of nibbles, at most kSpan before `settle` makes int32 of its sums.
// kWideSums says that they were int32 all along. dot8 takes signed codes, and adds kDot8Offset to
// them. double_fp4 turns each byte's E2M1 into twice its value, plus kFp4Offset.
constexpr int kLift = 63;  // keeps a code of up to 6 bits minus its zero point unsigned

template <int OFFSET> INLINE vi fp4_table() {  // once for each 16 bytes
  constexpr int8_t sizes[] = {0, 1, 2, 3, 4, 6, 8, 12};
  vi8 table = {};
  _Pragma("GCC unroll 64") for (int i = 0; i < 4 * kLanes; i++)
    table[i] = OFFSET + (i & 8 ? -sizes[i % 8] : sizes[i % 8]);
  return vi(table);
}

#if defined(QK_AVX512)

constexpr bool kWideSums = true;
constexpr int kSpan = 128, kDot8Offset = 128, kFp4Offset = kLift;
INLINE vf fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vi dot4(vi sums, vi w, vi x) {
  return vi(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
}
INLINE vi dot8(vi sums, vi w, vi x) { return dot4(sums, w ^ int32_t(0x80808080), x); }
INLINE vi settle(vi sums) { return sums; }
INLINE vi double_fp4(vi codes) {
  return vi(_mm512_shuffle_epi8(__m512i(fp4_table<kFp4Offset>()), __m512i(codes)));
}
INLINE vi extend(const int8_t *p) { return vi(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
INLINE vi extend(const uint16_t *p) { return vi(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
INLINE vf widen(const Half *p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
INLINE vf widen(const Fp8 *p) {
  __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(p)), 7);
  return _mm512_cvtph_ps(moved & _mm256_set1_epi16(~0x4000));
}
INLINE void narrow(int8_t *to, vi x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

#elif defined(QK_AVX2)

// Sums stay in wrapping int16 halves, which start at -8 times their activations' sum. What is left
// at the end of 64 inputs is at most 32 * 8 * 127, so it fits, whatever wrapped on the way.
constexpr bool kWideSums = false;
constexpr int kSpan = 64, kDot8Offset = 0, kFp4Offset = 12;
INLINE vf fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vi dot4(vi sums, vi w, vi x) {
  sums = vi(vu16(sums) + vu16(_mm256_maddubs_epi16(__m256i(w), __m256i(x))));
  __asm__("" : "+x"(sums));  // or the compiler reorders the additions and runs out of registers
  return sums;
}
INLINE vi settle(vi sums) { return vi(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
INLINE vi dot8(vi sums, vi w, vi x) {  // magnitudes, since pairs of unsigned codes would saturate
  __m256i signs = _mm256_sign_epi8(__m256i(x), __m256i(w));
  sums += settle(vi(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), signs)));
  __asm__("" : "+x"(sums));
  return sums;
}
INLINE vi double_fp4(vi codes) {
  return vi(_mm256_shuffle_epi8(__m256i(fp4_table<kFp4Offset>()), __m256i(codes)));
}
INLINE __m128i load_8_bytes(const void *p) { return _mm_cvtsi64_si128(load<int64_t>(p)); }
INLINE vi extend(const int8_t *p) { return vi(_mm256_cvtepi8_epi32(load_8_bytes(p))); }
INLINE vi extend(const uint16_t *p) { return vi(_mm256_cvtepu16_epi32(load<__m128i>(p))); }
INLINE vf widen(const Half *p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
INLINE vf widen(const Fp8 *p) {
  __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(load_8_bytes(p)), 7);
  return _mm256_cvtph_ps(moved & _mm_set1_epi16(~0x4000));
}
INLINE void narrow(int8_t *to, vi x) {
  __m128i low = _mm256_castsi256_si128(__m256i(x)), high = _mm256_extracti128_si256(__m256i(x), 1);
  __m128i halves = _mm_packs_epi32(low, high);
  store(to, int64_t(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves))));
}

#else

#if defined(QK_NEON)
constexpr bool kWideSums = true;
constexpr int kSpan = 128, kDot8Offset = 0, kFp4Offset = kLift;
INLINE vi dot8(vi sums, vi w, vi x) {
  return vi(vdotq_s32(int32x4_t(sums), int8x16_t(w), int8x16_t(x)));
}
INLINE vi dot4(vi sums, vi w, vi x) { return dot8(sums, w, x); }
INLINE vi settle(vi sums) { return sums; }
INLINE vi double_fp4(vi codes) {
  return vi(vqtbl1q_s8(int8x16_t(fp4_table<kFp4Offset>()), uint8x16_t(codes)));
}
#else  // AVX2's method, in the int16 multiplies that every CPU has
constexpr bool kWideSums = false;
constexpr int kSpan = 64, kDot8Offset = 0, kFp4Offset = 12;
INLINE vu16 pair_products(vi w, vi x) {
  auto even = [](vi v) { return vu16(vi16(vu16(v) << 8) >> 8); };
  auto odd = [](vi v) { return vu16(vi16(v) >> 8); };
  return even(w) * even(x) + odd(w) * odd(x);
}
INLINE vi dot4(vi sums, vi w, vi x) { return vi(vu16(sums) + pair_products(w, x)); }
INLINE vi settle(vi sums) { return (vi(vu(sums) << 16) >> 16) + (sums >> 16); }
INLINE vi dot8(vi sums, vi w, vi x) { return sums + settle(vi(pair_products(w, x))); }
INLINE vi double_fp4(vi codes) {  // a comparison gives -1 for true
  const vi8 index = vi8(codes) & 7, negative = vi8(codes) > 7;
  const vi8 size = index + ((index - 4) & (index > 4)) + ((index == 7) & 2);
  return vi((size ^ negative) - negative + kFp4Offset);
}
#endif

INLINE vi extend(const int8_t *p) { return vi{p[0], p[1], p[2], p[3]}; }
INLINE vi extend(const uint16_t *p) { return vi{p[0], p[1], p[2], p[3]}; }
INLINE void narrow(int8_t *to, vi x) {
  for (int i = 0; i < kLanes; i++) to[i] = int8_t(x[i]);
}
#if defined(__aarch64__)
INLINE vf fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf from_half(vi bits) { return vcvt_f32_f16(float16x4_t(vmovn_s32(int32x4_t(bits)))); }
#else
INLINE vf fma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf from_half(vi bits) {
  vi size = bits & 0x7fff;
  vf value = size < 0x400 ? to_float(size) * 0x1p-24f : vf((size << 13) + (112 << 23));
  return vf(vu(value) | vu(bits & 0x8000) << 16);
}
#endif
INLINE vf widen(const Half *p) { return from_half(extend(&p->bits)); }
INLINE vf widen(const Fp8 *p) {
  return from_half(vi(vu(extend(reinterpret_cast<const int8_t *>(p))) << 7 & 0xbfff));
}

#endif

INLINE vf widen(const float *p) { return load<vf>(p); }
INLINE vf widen(const int8_t *p) { return to_float(extend(p)); }
INLINE vf widen(const Bf16 *p) { return vf(vu(extend(&p->bits)) << 16); }

// The first `count` lanes, for rows that end inside a vector. The others read as zero.
template <class T> INLINE vf widen(const T *p, int count) {
  if (count >= kLanes) return widen(p);
  T padded[kLanes] = {};
  for (int i = 0; i < count; i++) padded[i] = p[i];
  return widen(padded);
}
INLINE void store(float *to, vf v, int count) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; i++) to[i] = v[i];
}
