// Any CPU. It has AVX2's method, in the int16 multiplies that all of them have.
#pragma once
constexpr int kLanes = 4, kRows = 2, kSums = 8, kFloatSums = 8;
constexpr bool kWideSums = false;
constexpr int kSpan = 64, kDot8Offset = 0;
#include "any_128.h"

INLINE vu16 pair_products(vi w, vi x) {
  auto even = [](vi v) { return vu16(vi16(vu16(v) << 8) >> 8); };
  auto odd = [](vi v) { return vu16(vi16(v) >> 8); };
  return even(w) * even(x) + odd(w) * odd(x);
}
INLINE vi dot4(vi sums, vi w, vi x) { return vi(vu16(sums) + pair_products(w, x)); }
INLINE vi settle(vi sums) { return low_halves(sums) + (sums >> 16); }
INLINE vi dot8(vi sums, vi w, vi x) { return sums + settle(vi(pair_products(w, x))); }
INLINE vi double_fp4(vi codes) {  // a comparison gives -1 for true
  const vi8 index = vi8(codes) & 7, negative = vi8(codes) > 7;
  const vi8 size = index + ((index - 4) & (index > 4)) + ((index == 7) & 2);
  return vi((size ^ negative) - negative + kFp4Offset);
}
