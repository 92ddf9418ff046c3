// Two-sided rounding of one tile of a weight, for quantizing. kernels/rounding.py has the method.
#pragma once
#include "simd.h"

constexpr int kTileColumns = 256, kWidestBeam = 16;

// Matrices are row-major, and all but the two of feedback are [rows, columns].
struct RoundingTile {
  int32_t rows, columns, beam;
  // Neighbouring codes lie `precision` times their power of two apart, and at least `finest`.
  float finest, precision;
  float *steps;    // the result
  float *targets;  // a rounded row's are replaced by its errors
  const float *scales, *low, *high;
  const float *costs;            // [columns]
  const float *column_feedback;  // [columns, columns], unit lower triangular
  const float *row_feedback;     // [rows, rows], unit upper triangular, or null
};

namespace {

// The best partial roundings of a row. Each keeps the targets of the columns still to come, and in
// the places of those behind it, the steps that it took.
struct Beam {
  alignas(64) float paths[kWidestBeam][kTileColumns];
  float losses[kWidestBeam];
  int alive;
};

inline void subtract_multiple(float *x, float factor, const float *y, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(x + i, fma(splat(-factor), load<vf>(y + i), load<vf>(x + i)));
  for (; i < count; i++) x[i] -= factor * y[i];
}

// Every path takes its nearest code. Then, while the second nearest of some path would beat the
// worst path, it forks into that one's place.
inline void extend_beam(const RoundingTile &tile, int64_t row, int column, Beam &beam) {
  const int64_t at = row * tile.columns + column;
  const float scale = tile.scales[at], inverse = 1 / scale, low = tile.low[at], high = tile.high[at];
  const float cost = tile.costs[column] * scale * scale;
  float taken[kWidestBeam], other[kWidestBeam], other_losses[kWidestBeam];
  const int parents = beam.alive;
  for (int m = 0; m < parents; m++) {
    const float x = beam.paths[m][column] * inverse, within = std::min(std::max(x, low), high);
    const int32_t exponent = load<int32_t>(&within) & 0x7f800000;
    const float gap = std::max(tile.finest, load<float>(&exponent) * tile.precision);
    const float near = taken[m] = std::nearbyint(within / gap) * gap;
    const float far = other[m] = near + std::copysign(gap, within - near);
    const bool exists = within != near && far >= low && far <= high;
    other_losses[m] = exists ? beam.losses[m] + cost * (x - far) * (x - far) : INFINITY;
    beam.losses[m] += cost * (x - near) * (x - near);
  }
  while (true) {
    const int parent = std::min_element(other_losses, other_losses + parents) - other_losses;
    const bool full = beam.alive == tile.beam;
    const int child = full ? std::max_element(beam.losses, beam.losses + beam.alive) - beam.losses : beam.alive;
    if (!(other_losses[parent] < (full ? beam.losses[child] : INFINITY))) break;
    std::memmove(beam.paths[child], beam.paths[parent], sizeof(float) * tile.columns);
    beam.losses[child] = other_losses[parent], taken[child] = other[parent];
    other_losses[parent] = INFINITY;
    if (child < parents) other_losses[child] = INFINITY;
    beam.alive += !full;
  }
  const float *feedback = tile.column_feedback + column * tile.columns;
  for (int m = 0; m < beam.alive; m++) {
    subtract_multiple(beam.paths[m], taken[m] * scale, feedback, column);
    beam.paths[m][column] = taken[m];
  }
}

// What the rows that are already rounded add to this one's targets.
inline void gather_feedback(const RoundingTile &tile, int64_t row, float *sums) {
  constexpr int kSpanned = 8;
  const float *weights = tile.row_feedback + row * tile.rows;
  int j = 0;
  for (; j + kSpanned * kLanes <= tile.columns; j += kSpanned * kLanes) {
    vf parts[kSpanned] = {};
    for (int64_t i = row + 1; i < tile.rows; i++) {
      const float *errors = tile.targets + i * tile.columns + j;
      UNROLL for (int v = 0; v < kSpanned; v++)
        parts[v] = fma(splat(weights[i]), load<vf>(errors + v * kLanes), parts[v]);
    }
    UNROLL for (int v = 0; v < kSpanned; v++) store(sums + j + v * kLanes, parts[v]);
  }
  for (int64_t i = row + 1; i < tile.rows && j < tile.columns; i++)
    subtract_multiple(sums + j, -weights[i], tile.targets + i * tile.columns + j, tile.columns - j);
}

inline void round_tile(const RoundingTile &tile) {
  Beam beam;
  for (int64_t row = tile.rows - 1; row >= 0; row--) {
    const int64_t start = row * tile.columns;
    float *targets = tile.targets + start, feedback[kTileColumns] = {};
    if (tile.row_feedback) gather_feedback(tile, row, feedback);
    for (int j = 0; j < tile.columns; j++) beam.paths[0][j] = targets[j] + feedback[j];
    beam.alive = 1, beam.losses[0] = 0;
    for (int j = tile.columns - 1; j >= 0; j--) extend_beam(tile, row, j, beam);
    const float *best = beam.paths[std::min_element(beam.losses, beam.losses + beam.alive) - beam.losses];
    for (int j = 0; j < tile.columns; j++) {
      tile.steps[start + j] = best[j];
      const float rounded = best[j] * tile.scales[start + j];
      subtract_multiple(targets, rounded, tile.column_feedback + j * tile.columns, j + 1);
    }
  }
}

}  // namespace
