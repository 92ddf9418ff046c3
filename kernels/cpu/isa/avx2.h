// AVX2: Intel from Haswell, and AMD from Zen.
#pragma once
constexpr bool kWideSums = false;
constexpr int kSpan = 64, kDot8Offset = 0;
#include "x86_256.h"

INLINE vi dot4(vi sums, vi w, vi x) {
  sums = vi(vu16(sums) + vu16(_mm256_maddubs_epi16(__m256i(w), __m256i(x))));
  PIN(sums);
  return sums;
}
INLINE vi dot2(vi sums, vi w, vi x) {
  sums += vi(_mm256_madd_epi16(__m256i(w), __m256i(x)));
  PIN(sums);
  return sums;
}
INLINE vi settle(vi sums) { return vi(_mm256_madd_epi16(__m256i(sums), __m256i(splat(0x10001)))); }
INLINE vi dot8(vi sums, vi w, vi x) {  // magnitudes, since pairs of unsigned codes would saturate
  const __m256i signs = _mm256_sign_epi8(__m256i(x), __m256i(w));
  return dot2(sums, vi(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), signs)), splat(0x10001));
}
