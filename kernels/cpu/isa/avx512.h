// AVX-512 with VNNI: Intel from Cascade Lake, and AMD from Zen 4.
#pragma once
constexpr bool kWideSums = true;
constexpr int kSpan = 128, kDot8Offset = 128;
#include "x86_512.h"

INLINE vi dot4(vi sums, vi w, vi x) {
  return vi(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
}
INLINE vi dot8(vi sums, vi w, vi x) { return dot4(sums, w ^ int32_t(0x80808080), x); }
INLINE vi dot2(vi sums, vi w, vi x) {
  return vi(_mm512_dpwssd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
}
INLINE vi settle(vi sums) { return sums; }
