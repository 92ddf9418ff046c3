// Reductions, roundings and activation functions on vectors.
#pragma once
#include <initializer_list>

#include "abi.h"
#include "simd.h"

constexpr float kFp8Max = 448, kHalfMax = 65504;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

INLINE vi lane_index() {
  static const int32_t index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<vi>(index);
}

// Combines the lanes down to four.
template <class T, class V, class F> INLINE auto fold(V v, F combine) {
  typedef T Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  UNROLL for (int i = 1; i < kLanes / 4; i++) quads[0] = combine(quads[0], quads[i]);
  return quads[0];
}
INLINE float sum(vf v) {
  auto quad = fold<float>(v, [](auto a, auto b) { return a + b; });
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}
INLINE float largest(vf v) {
  auto quad = fold<float>(v, [](auto a, auto b) { return a > b ? a : b; });
  return std::max(std::max(quad[0], quad[2]), std::max(quad[1], quad[3]));
}
INLINE float magnitude(const float *x, int count) {
  vf top = {};
  for (int i = 0; i < count; i += kLanes) top = max(top, abs(widen(x + i, count - i)));
  return largest(top);
}

// Adding this leaves no bits for a fraction, so the sum's low bits are the nearest integer.
constexpr float kRounder = 0x1.8p23f;
INLINE vi nearest(vf x) { return vi(vu(x + kRounder) - vu(splat(kRounder))); }
INLINE vf clamp(vf x, float limit) { return min(max(x, splat(-limit)), splat(limit)); }
INLINE vi to_int8(vf x) { return nearest(clamp(x, 127)); }

// Values that are scaled to this length, as a vector, fit in int16. By the Cauchy-Schwarz
// inequality, the dot product of two such vectors fits in int32. NaN and infinity reach a result
// through the scale.
constexpr float kInt16Length = 32000;
INLINE float int16_scale(float squares) { return (std::sqrt(squares) + 1e-18f) / kInt16Length; }
INLINE float int16_scale(const float *x, int count) {
  vf squares = {};
  for (int i = 0; i < count; i += kLanes) {
    const vf v = widen(x + i, count - i);
    squares = fma(v, v, squares);
  }
  return int16_scale(sum(squares));
}
INLINE void store_int16(void *to, vf x) {
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  store(to, __builtin_convertvector(vi(x + kRounder), Halves));
}

// The nearest value of a small float format, ties to even. `x` must be within its range.
template <int MANTISSA, int BIAS> INLINE vf round_to_format(vf x) {
  vf binade = max(vf(vi(x) & 0x7f800000), vf(splat((128 - BIAS) << 23)));
  vf rounder = binade * (kRounder / (1 << MANTISSA));
  return (x + rounder) - rounder;
}
INLINE vf round_to_fp8(vf x) { return round_to_format<3, 7>(clamp(x, kFp8Max)); }

template <int BITS, int MANTISSA, int BIAS> INLINE vi encode(vf x, float limit) {
  vf size = round_to_format<MANTISSA, BIAS>(min(abs(x), splat(limit)));
  vi normal = (vi(size) >> (23 - MANTISSA)) - ((127 - BIAS) << MANTISSA);
  vi subnormal = nearest(size * float(1 << (BIAS - 1 + MANTISSA)));
  return (normal >= 1 << MANTISSA ? normal : subnormal) | vi(vu(x) >> 31 << (BITS - 1));
}

// Exactly 0 below -60, which keeps slow subnormal numbers out of later sums.
INLINE vf exp(vf x) {
  vf y = clamp(x, 80);
  vi power = nearest(y * 1.44269504f);
  vf rest = fma(to_float(power), splat(-0.693359375f), y);  // ln 2, in two parts
  rest = fma(to_float(power), splat(2.12194440e-4f), rest);
  vf series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, rest, splat(term));
  return x < -60.0f ? vf{} : vf(vu(series) + (vu(power) << 23));
}

// 2 to the power of x, for x up to 0, to 4 parts in a million. It is next to 0 below -60.
INLINE vf rough_exp2(vf x) {
  x = max(splat(-60.0f), x);  // in this order, NaN stays
  const vf shifted = x + kRounder, rest = x - (shifted - kRounder);
  vf series = splat(9.57010174e-3f);
  UNROLL for (float term : {5.59178603e-2f, 0.240247448f, 0.693121815f, 0.999999261f})
    series = fma(series, rest, splat(term));
  return vf(vu(series) + (vu(shifted) << 23));
}

// cap * tanh(x / cap).
INLINE vf soft_cap(vf x, float cap) { return cap - 2 * cap / (1.0f + exp(x * (2 / cap))); }

INLINE vf activate(vf x, Activation activation) {
  switch (activation) {
    case Activation::none:
    case Activation::clamped_swiglu: break;
    case Activation::silu: return x / (1.0f + exp(-x));
    case Activation::gelu_tanh: return x / (1.0f + exp(x * (-1.59576912f - 0.07135482f * x * x)));
    case Activation::relu: return max(x, vf{});
    case Activation::relu2: return max(x, vf{}) * max(x, vf{});
    case Activation::sigmoid: return 1.0f / (1.0f + exp(-x));
    case Activation::gelu:
      for (int i = 0; i < kLanes; i++) x[i] *= 0.5f * std::erfc(x[i] * -0.70710678f);
  }
  return x;
}

INLINE vf activate_gated(vf gate, vf up, const Op &op) {
  if (op.activation != Activation::clamped_swiglu) return activate(gate, op.activation) * up;
  gate = min(gate, splat(op.limit));
  return gate / (1.0f + exp(gate * -op.alpha)) * (clamp(up, op.limit) + 1.0f);
}
