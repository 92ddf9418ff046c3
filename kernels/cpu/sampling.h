// From a row of logits to a token.
#pragma once
#include "rows.h"

inline float mass_from(const float *weights, int count, float bar) {
  vf sums[4] = {};
  auto add = [&](vf &to, vf w) { to += w >= bar ? w : vf{}; };
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    UNROLL for (int v = 0; v < 4; v++) add(sums[v], load<vf>(weights + i + v * kLanes));
  for (; i < count; i += kLanes) add(sums[0], widen(weights + i, count - i));
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The highest bar that leaves `top_p` of the total at or above it. No weight is over 1.
// Positive floats are ordered as their bits, so it is found by bisecting those, with no sort.
inline float nucleus_bar(const float *weights, int count, float top_p) {
  constexpr int kWholePasses = 5;  // after these, few weights are still in doubt
  static thread_local std::vector<float> kept;
  if (kept.size() < size_t(count)) kept.resize(count);
  const float total = mass_from(weights, count, 0), wanted = top_p * total, one = 1;
  const float light = std::min(one, (total - wanted) / count);  // all lighter weights can go
  int32_t low = load<int32_t>(&light), high = load<int32_t>(&one) + 1;
  float above = 0;
  for (int pass = 0; high - low > 1; pass++) {
    if (pass == kWholePasses) {
      above = mass_from(weights, count, load<float>(&high));
      float *doubtful = kept.data();
      int doubts = 0;
      for (int i = 0; i < count; i++) {
        doubtful[doubts] = weights[i];
        doubts += load<uint32_t>(weights + i) - low < uint32_t(high - low);
      }
      weights = doubtful;
      count = doubts;
    }
    const int32_t middle = low + (high - low) / 2;
    (above + mass_from(weights, count, load<float>(&middle)) >= wanted ? low : high) = middle;
  }
  return load<float>(&low);
}

inline void weigh(const float *logits, int count, float peak, float sharpness, float top_p,
                  float *weights) {
  fill(weights, count,
       [&](int i, int left) { return exp((widen(logits + i, left) - peak) * sharpness); });
  if (top_p >= 1) return;
  const float bar = nucleus_bar(weights, count, top_p);
  fill(weights, count, [&](int i, int left) {
    const vf w = widen(weights + i, left);
    return w >= bar ? w : vf{};
  });
}

// The weight in which `fraction` of the total falls. Rounding never makes it one that is 0.
inline int draw(const float *weights, int count, double fraction) {
  constexpr int kRun = 256;  // summed together, as one long running sum is slow
  auto run_mass = [&](int first) {
    return mass_from(weights + first, std::min(kRun, count - first), 0);
  };
  double left = 0;
  for (int first = 0; first < count; first += kRun) left += run_mass(first);
  left *= fraction;
  auto locate = [&](int first, int last, int step, auto mass) {
    int found = first;
    double rest = 0;
    for (int i = first; i < last && left >= 0; i += step)
      if (const double here = mass(i); here > 0) found = i, rest = left, left -= here;
    left = rest;
    return found;
  };
  const int run = locate(0, count, kRun, run_mass);
  return locate(run, std::min(run + kRun, count), 1, [&](int i) { return weights[i]; });
}
