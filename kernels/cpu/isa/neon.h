// Arm with dot products: Graviton 2, Apple's M1 and the Raspberry Pi 5.
#pragma once
constexpr int kLanes = 4, kRows = 4, kSums = 16, kFloatSums = 24;
constexpr bool kWideSums = true;
constexpr int kSpan = 128, kDot8Offset = 0;
#include "any_128.h"

INLINE vi dot8(vi sums, vi w, vi x) {
  return vi(vdotq_s32(int32x4_t(sums), int8x16_t(w), int8x16_t(x)));
}
INLINE vi dot4(vi sums, vi w, vi x) { return dot8(sums, w, x); }
INLINE vi settle(vi sums) { return sums; }
INLINE vi double_fp4(vi codes) {
  return vi(vqtbl1q_s8(int8x16_t(fp4_table<kFp4Offset>()), uint8x16_t(codes)));
}
