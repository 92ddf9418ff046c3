// Vectors, and the few primitives that differ between instruction sets. QK_ISA names the file in
// isa/ that has those of this build. Everything else is written once, over `kLanes`.
//
// A tile has at most kRows rows, and keeps at most kSums vectors in registers. Float tiles unpack
// nothing, which leaves room for kFloatSums.
//
// dot4 and dot8 add, in each lane, the products of four weights and four int8 activations.
// dot4 takes unsigned codes: of nibbles, at most kSpan before `settle` makes int32 of its sums.
// kWideSums says that they were int32 all along. Otherwise they stay in wrapping int16 halves, which
// start at -8 times their activations' sum. What is left at the end of 64 inputs is at most
// 32 * 8 * 127, so it fits, whatever wrapped on the way.
// dot8 takes signed codes, and adds kDot8Offset to them. dot2 adds the products of two int16s.
// double_fp4 turns each byte's E2M1 into twice its value, plus kFp4Offset.
#pragma once
#include QK_ISA

INLINE vf widen(const float *p) { return load<vf>(p); }
INLINE vf widen(const int8_t *p) { return to_float(extend(p)); }
INLINE vf widen(const Bf16 *p) { return vf(vu(extend(&p->bits)) << 16); }

// The first `count` lanes, for rows that end inside a vector. The others read as zero.
template <class T> INLINE vf widen(const T *p, int count) {
  if (count >= kLanes) return widen(p);
  T padded[kLanes] = {};
  for (int i = 0; i < count; i++) padded[i] = p[i];
  return widen(padded);
}
INLINE void store(float *to, vf v, int count) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; i++) to[i] = v[i];
}
