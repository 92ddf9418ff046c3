// Operations on one row at a time: elementwise, norms, and rounding to 8 bits.
#pragma once
#include <type_traits>
#include <vector>

#include "numeric.h"

template <int N> using Int = std::integral_constant<int, N>;

template <class F> INLINE void with_group(int group, F f) {
  group == 32 ? f(Int<32>()) : group == 64 ? f(Int<64>()) : f(Int<128>());
}

// G activations in int8. A tile's kRows rows of each group lie together, so that a kernel
// reaches them all from one pointer.
template <int G> struct Group {
  int8_t codes[G];
  float scale, sum;
  int32_t start[2];  // what the integer sums begin with, for each span
};

template <int G> INLINE Group<G> *groups_of(const Rows &rows, int width, int row) {
  int64_t tile = int64_t(row / kRows) * ceil_div(width, G) * kRows;
  return reinterpret_cast<Group<G> *>(rows.data) + tile + row % kRows;
}

template <int G> INLINE void quantize_group(const float *x, int count, float scale, Group<G> &to) {
  constexpr int span = std::min(G, kSpan);
  float inverse = 1 / scale;
  int total = 0;
  for (int s = 0; s < G / span; s++) {
    vi sums = {};
    UNROLL for (int i = s * span; i < (s + 1) * span; i += kLanes) {
      vi codes = i < count ? to_int8(widen(x + i, count - i) * inverse) : vi{};
      narrow(to.codes + i, codes);
      sums += codes;
    }
    auto quad = fold<int32_t>(sums, [](auto a, auto b) { return a + b; });
    int low = quad[0] + quad[1], high = quad[2] + quad[3];
    to.start[s] = int32_t(uint16_t(-8 * low) | uint32_t(uint16_t(-8 * high)) << 16);
    total += low + high;
  }
  // A sum that starts from kRounder's bits reads as that float plus the sum, with no conversion.
  if (kWideSums) to.start[0] = load<int32_t>(&kRounder) - kLift * total;
  to.scale = scale;
  to.sum = float(total);
}

template <class F> INLINE void fill(float *out, int width, F value) {
  for (int i = 0; i < width; i += kLanes) store(out + i, value(i, width - i), width - i);
}

INLINE float scale_for(const float *x, int count, float limit) {
  return std::max(magnitude(x, count) / limit, 1e-30f);
}

inline void quantize_row(const Op &op, const float *x, int row) {
  const int width = op.outputs;
  float scale = op.input_scale;
  if (op.scaling == Scaling::token) scale = scale_for(x, width, op.group ? 127 : kFp8Max);
  if (!op.group) {
    const int count = op.fp8_group ? op.fp8_group : width;
    for (int first = 0; first < width; first += count) {
      if (op.fp8_group) scale = scale_for(x + first, count, kFp8Max);
      fill(op.out[row] + first, count, [&](int i, int left) {
        return round_to_fp8(widen(x + first + i, left) / scale) * scale;
      });
    }
    return;
  }
  auto in_groups = [&](auto size) {
    constexpr int G = size;
    Group<G> *to = groups_of<G>(op.out, width, row);
    for (int i = 0; i < width; i += G, to += kRows) {
      auto round = [&](auto count) {
        if (op.scaling == Scaling::group) scale = scale_for(x + i, count, 127);
        quantize_group(x + i, count, scale, *to);
      };
      width - i >= G ? round(size) : round(width - i);  // the first has bounds that are constant
    }
  };
  op.group == 16 ? in_groups(Int<16>()) : with_group(op.group, in_groups);
}

// One group of channels, whose gains start at `first`.
inline void normalize(const Op &op, const float *x, int first, float *out) {
  const int width = op.norm_width / op.norm_groups;
  const float *gain = static_cast<const float *>(op.weights) + first;
  vf sums = {}, squares = {};
  if (op.centered)
    for (int i = 0; i < width; i += kLanes) sums += widen(x + i, width - i);
  float mean = sum(sums) / width;
  for (int i = 0; i < width; i += kLanes) {
    vf centered = lane_index() < width - i ? widen(x + i, width - i) - mean : vf{};
    squares = fma(centered, centered, squares);
  }
  float inverse = 1 / std::sqrt(sum(squares) / width + op.eps);
  fill(out, width, [&](int i, int left) {
    vf y = (widen(x + i, left) - mean) * inverse * widen(gain + i, left);
    return op.bias ? y + widen(op.bias + first + i, left) : y;
  });
}

inline void norm_row(const Op &op, int row) {
  static thread_local std::vector<float> unrounded;
  float *out = op.out[row];
  if (op.scaling != Scaling::none) {
    if (unrounded.size() < size_t(op.outputs)) unrounded.resize(op.outputs);
    out = unrounded.data();
  }
  for (int i = 0; i < op.outputs; i += op.norm_width / op.norm_groups)
    normalize(op, op.x[row] + i, i % op.norm_width, out + i);
  if (op.scaling != Scaling::none) quantize_row(op, out, row);
}

inline void select_row(const Op &op, int row) {
  const int32_t *channels = static_cast<const int32_t *>(op.weights);
  const float *x = op.x[row];
  float *out = op.out[row];
  for (int i = 0; i < op.outputs; i++) out[i] = x[channels[i]];
}

inline void elementwise_row(const Op &op, int row) {
  fill(op.out[row], op.outputs, [&](int i, int left) {
    vf x = widen(op.x[row] + i, left);
    if (op.kind == Kind::soft_cap) return soft_cap(x, op.cap);
    if (op.kind == Kind::affine) x = x * op.scale + op.shift;
    if (op.kind == Kind::multiply) return x * widen(op.y[row] + i, left);
    if (op.y.data) return x + widen(op.y[row] + i, left);
    if (!op.gated) return activate(x, op.activation);
    return activate_gated(x, widen(op.x[row] + op.outputs + i, left), op);
  });
}
