// A router's choice: from one row of logits to [experts | their weights].
#pragma once
#include "rows.h"

// Writes the places of the `k` largest of `values`, best first. They are in range and distinct
// whatever the values, NaN included, since later kernels index by them.
inline void top_k(const float *values, int count, int k, int *places) {
  for (int i = 0; i < count; i++) {
    int at = std::min(i, k);
    for (; at && values[i] > values[places[at - 1]]; at--)
      if (at < k) places[at] = places[at - 1];
    if (at < k) places[at] = i;
  }
}

inline void score_experts(const Op &op, const float *logits, float *scores) {
  if (op.sigmoid)
    return fill(scores, op.experts,
                [&](int i, int left) { return 1.0f / (1.0f + exp(-widen(logits + i, left))); });
  const float top = *std::max_element(logits, logits + op.experts);
  vf sums = {};
  fill(scores, op.experts, [&](int i, int left) {
    const vf odds = lane_index() < left ? exp(widen(logits + i, left) - top) : vf{};
    sums += odds;
    return odds;
  });
  const float total = sum(sums);
  fill(scores, op.experts, [&](int i, int left) { return widen(scores + i, left) / total; });
}

// `worth` and `places` have room for each group.
inline void keep_top_groups(const Op &op, float *merit, float *worth, int *places) {
  const int size = op.experts / op.groups;
  for (int group = 0; group < op.groups; group++) {
    const float *own = merit + group * size;
    int best[2];
    top_k(own, size, 2, best);
    worth[group] = own[best[0]] + own[best[1]];
  }
  top_k(worth, op.groups, op.groups, places);
  for (int rank = op.top_groups; rank < op.groups; rank++)
    std::fill_n(merit + places[rank] * size, size, -INFINITY);
}

inline void route_row(const Op &op, int row) {
  static thread_local std::vector<float> floats;
  static thread_local std::vector<int> places;
  floats.resize(2 * op.experts + op.groups);
  places.resize(op.experts);
  float *scores = floats.data(), *merit = scores + op.experts;
  score_experts(op, op.x[row], scores);
  for (int i = 0; i < op.experts; i++) merit[i] = op.bias ? scores[i] + op.bias[i] : scores[i];
  if (op.top_groups < op.groups) keep_top_groups(op, merit, merit + op.experts, places.data());
  top_k(merit, op.experts, op.top_k, places.data());
  float total = 1e-20f;
  for (int i = 0; i < op.top_k; i++) total += scores[places[i]];
  float scale = op.renormalize ? op.scale / total : op.scale;
  // `exp` turns NaN into a number, which would hide a broken router.
  if (std::any_of(op.x[row], op.x[row] + op.experts, [](float x) { return x != x; })) scale = NAN;
  for (int i = 0; i < op.top_k; i++) {
    const int expert = places[i];
    op.out[row][i] = float(expert);
    op.out[row][op.top_k + i] = scores[expert] * scale * (op.scales ? op.scales[expert] : 1);
  }
}
