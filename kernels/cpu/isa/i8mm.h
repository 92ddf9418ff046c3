// Arm with int8 matrix products: Graviton 3, and Apple's M2.
#pragma once
#include "neon.h"

// One instruction multiplies two rows by two outputs over eight inputs, in the time that a dot
// product takes for half as much.
struct RowPairs {
  // From the sums of two rows to two squares of them, and back.
  static INLINE void regroup(vi &a, vi &b) {
    const int64x2_t first = int64x2_t(a), second = int64x2_t(b);
    a = vi(vzip1q_s64(first, second)), b = vi(vzip2q_s64(first, second));
  }
  // From two quads of four outputs, to the eight inputs of two outputs each.
  static INLINE void interleave(vi &a, vi &b) {
    const int32x4_t first = int32x4_t(a), second = int32x4_t(b);
    a = vi(vzip1q_s32(first, second)), b = vi(vzip2q_s32(first, second));
  }
  static INLINE vi inputs(const int8_t *row, const int8_t *next) {
    return vi(vcombine_s8(vld1_s8(row), vld1_s8(next)));
  }
  static INLINE vi multiply(vi sums, vi w, vi x) {
    return vi(vmmlaq_s32(int32x4_t(sums), int8x16_t(x), int8x16_t(w)));
  }
};
#define QK_ROW_PAIRS
