// AVX-512 without VNNI: Intel's Skylake servers.
#pragma once
constexpr bool kWideSums = false;
constexpr int kSpan = 64, kDot8Offset = 0;
#include "x86_512.h"

INLINE vi dot4(vi sums, vi w, vi x) {
  sums = vi(vu16(sums) + vu16(_mm512_maddubs_epi16(__m512i(w), __m512i(x))));
  PIN(sums);
  return sums;
}
INLINE vi dot2(vi sums, vi w, vi x) {
  sums += vi(_mm512_madd_epi16(__m512i(w), __m512i(x)));
  PIN(sums);
  return sums;
}
INLINE vi settle(vi sums) { return vi(_mm512_madd_epi16(__m512i(sums), __m512i(splat(0x10001)))); }
INLINE vi dot8(vi sums, vi w, vi x) {  // magnitudes, since pairs of unsigned codes would saturate
  const __m512i signs = __m512i(vi8(w) < 0 ? -vi8(x) : vi8(x));
  return dot2(sums, vi(_mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(w)), signs)), splat(0x10001));
}
