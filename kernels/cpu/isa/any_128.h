// What the builds with 128-bit vectors share, in plain C++ but for Arm's floats.
#pragma once
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "vectors.h"

INLINE vi low_halves(vi x) { return vi(vu(x) << 16) >> 16; }
INLINE vi dot2(vi sums, vi w, vi x) {
  return sums + low_halves(w) * low_halves(x) + (w >> 16) * (x >> 16);
}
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
