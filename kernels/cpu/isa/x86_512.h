// What the builds with x86's 512-bit vectors share.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 16, kRows = 8, kSums = 16, kFloatSums = 24;
#include "vectors.h"

INLINE vf fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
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
