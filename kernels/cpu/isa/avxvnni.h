// AVX2 with the 256-bit VNNI of Intel's laptops and desktops, from Alder Lake.
#pragma once
constexpr bool kWideSums = true;
constexpr int kSpan = 128, kDot8Offset = 128;
#include "x86_256.h"

INLINE vi dot4(vi sums, vi w, vi x) {
  return vi(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(w), __m256i(x)));
}
INLINE vi dot8(vi sums, vi w, vi x) { return dot4(sums, w ^ int32_t(0x80808080), x); }
INLINE vi dot2(vi sums, vi w, vi x) {
  return vi(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(w), __m256i(x)));
}
INLINE vi settle(vi sums) { return sums; }
