// What the builds with x86's 256-bit vectors share.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 8, kRows = 4, kSums = 8, kFloatSums = 12;
#include "vectors.h"

INLINE vf fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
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
