// Loops that do nothing but read memory, or nothing but multiply, for benchmarks to time.
#pragma once
#include "tile.h"

// Several far-apart streams keep more misses in flight than one.
inline int32_t read_streams(const char *data, int64_t bytes, int streams) {
  const int64_t run = (bytes / streams / 64 - 19) * 64;  // uneven, so that runs share no cache set
  vi any = {};
  for (int64_t at = 0; at < run; at += 64)
    for (int s = 0; s < streams; s++) {
      prefetch(data + s * run + at + 1024);
      any |= load<vi>(data + s * run + at);
    }
  return any[0];
}

// The int4 kernel's multiplies alone. Returns how many multiply-adds that was.
inline int64_t multiply_in_registers(int64_t steps) {
  constexpr int V = kSums / kRows;
  static volatile vi operands[V + kRows];
  vi sums[kRows][V] = {};
  for (int64_t step = 0; step < steps; step++) {
    vi w[V];
    UNROLL for (int v = 0; v < V; v++) w[v] = operands[v];
    UNROLL for (int r = 0; r < kRows; r++) {
      const vi x = operands[V + r];
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = dot4(sums[r][v], w[v], x);
    }
  }
  int64_t zero = 0;  // the operands are zero, but the compiler cannot know
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < V; v++) zero += sums[r][v][0];
  return steps * kSums * sizeof(vi) + zero;
}
