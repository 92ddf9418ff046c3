// Products of float32 matrices for calibration, multiplied in int16 at twice float32's rate.
//
// Each run of 256 values along the depth has its own `int16_scale`. Rounding costs a value about
// 0.015% of its run's RMS, which is a little less than float16 would.
#pragma once
#include "rows.h"
#include "thread_pool.h"

// [lines, depth], of which one stride is 1.
struct Operand {
  const float *data;
  int64_t lines, line_stride, depth_stride;
};

// out = a b', or with `add`, out += a b'. kernels/products.py mirrors it.
struct Product {
  Operand a, b;
  int64_t depth;
  Rows out;
  int32_t add;
  int32_t lower;  // b is a, and only the lower triangle of `out` need be right
  void *scratch;  // of `product_bytes`
};

namespace {

constexpr int kRun = 256;
constexpr int kTaskRows = 96, kTaskColumns = 192;
constexpr int kTileVectors = kWideSums ? 3 : 2;  // narrow builds need a register for the products

// One run of kLanes lines. A lane has two successive values of its line.
struct alignas(sizeof(vi)) Run {
  vi pairs[kRun / 2];
  vf scales;
};

inline int64_t count_runs(const Product &product) { return (product.depth + kRun - 1) / kRun; }
inline int64_t count_panels(const Operand &operand) {
  return (operand.lines + kTaskColumns - 1) / kTaskColumns * (kTaskColumns / kLanes);
}

inline int64_t product_bytes(const Product &product) {
  const int64_t panels = count_panels(product.a) + (product.lower ? 0 : count_panels(product.b));
  return panels * count_runs(product) * sizeof(Run);
}

// Where the lines lie side by side.
inline void round_across(const float *x, int64_t stride, int lines, int depth, Run &run) {
  vf values[kRun], squares = {};
  for (int k = 0; k < kRun; k++) {
    values[k] = k < depth ? widen(x + k * stride, lines) : vf{};
    squares = fma(values[k], values[k], squares);
  }
  for (int i = 0; i < kLanes; i++) run.scales[i] = int16_scale(squares[i]);
  const vf inverse = 1 / run.scales;
  for (int k = 0; k < kRun; k += 2) {
    const vu first = vu(nearest(values[k] * inverse)), second = vu(nearest(values[k + 1] * inverse));
    run.pairs[k / 2] = vi((first & 0xffff) | second << 16);
  }
}

// Where each line lies in one piece.
inline void round_along(const float *x, int64_t stride, int lines, int depth, Run &run) {
  for (int i = 0; i < kLanes; i++) {
    vf values[kRun / kLanes], squares = {};
    UNROLL for (int k = 0; k < kRun; k += kLanes) {
      const vf v = i < lines && k < depth ? widen(x + i * stride + k, depth - k) : vf{};
      squares = fma(v, v, squares), values[k / kLanes] = v;
    }
    const float inverse = 1 / (run.scales[i] = int16_scale(sum(squares)));
    int32_t pairs[kRun / 2];
    UNROLL for (int k = 0; k < kRun; k += kLanes)
      store_int16(pairs + k / 2, values[k / kLanes] * inverse);
    char *lane = reinterpret_cast<char *>(run.pairs) + 4 * i;
    UNROLL for (int k = 0; k < kRun / 2; k++) store(lane + k * sizeof(vi), pairs[k]);
  }
}

// To [runs, panels], so that a task reads each run of its lines in one piece.
inline void round_operand(const Product &product, const Operand &x, Run *to, Worker &worker) {
  constexpr int kPanels = kTaskColumns / kLanes;
  const int64_t groups = count_panels(x) / kPanels;
  worker.parallel_for(int(count_runs(product) * groups), [&](int task) {
    const int64_t start = task / groups * kRun;
    const int depth = int(std::min<int64_t>(kRun, product.depth - start));
    for (int panel = 0; panel < kPanels; panel++) {
      const int64_t first = std::min((task % groups * kPanels + panel) * kLanes, x.lines);
      const int lines = int(std::min<int64_t>(kLanes, x.lines - first));
      const float *values = x.data + (lines ? first * x.line_stride + start * x.depth_stride : 0);
      Run &run = to[int64_t(task) * kPanels + panel];
      if (x.depth_stride == 1) round_along(values, x.line_stride, lines, depth, run);
      else round_across(values, x.depth_stride, lines, depth, run);
    }
  });
}

// Adds kRows lines of `a`, from `lane` on, times kTileVectors panels of `b`.
INLINE void add_tile(const Run &a, int lane, const Run *b, int pairs, const char *ahead, float *out) {
  vi dots[kRows][kTileVectors] = {};
  const char *x = reinterpret_cast<const char *>(a.pairs) + 4 * lane;
  for (int k = 0; k < pairs; k++, x += sizeof(vi)) {
    vi w[kTileVectors];
    __builtin_prefetch(ahead + k * sizeof(vi), 0, 2);
    UNROLL for (int v = 0; v < kTileVectors; v++) w[v] = b[v].pairs[k];
    UNROLL for (int r = 0; r < kRows; r++) {
      const vi two = splat(load<int32_t>(x + 4 * r));
      UNROLL for (int v = 0; v < kTileVectors; v++) dots[r][v] = dot2(dots[r][v], w[v], two);
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < kTileVectors; v++) {
    float *total = out + r * kTaskColumns + v * kLanes;
    const vf scaled = to_float(dots[r][v]) * b[v].scales;
    store(total, fma(scaled, splat(a.scales[lane + r]), load<vf>(total)));
  }
}

inline void multiply_task(const Product &product, const Run *a, const Run *b, int64_t row,
                          int64_t column) {
  const int rows = int(std::min<int64_t>(kTaskRows, product.a.lines - row));
  const int64_t last = product.lower ? row + rows : product.b.lines;
  const int columns = int(std::min<int64_t>(kTaskColumns, last - column));
  if (columns <= 0) return;
  alignas(64) float sums[kTaskRows * kTaskColumns] = {};
  a += row / kLanes, b += column / kLanes;
  const int64_t a_step = count_panels(product.a), b_step = count_panels(product.b);
  for (int64_t start = 0; start < product.depth; start += kRun, a += a_step, b += b_step) {
    const int pairs = int(std::min<int64_t>(kRun, product.depth - start + 1) / 2);
    int tile = 0;  // each fetches one panel of the next run
    for (int j = 0; j < columns; j += kTileVectors * kLanes)
      for (int i = 0; i < rows; i += kRows, tile = (tile + 1) % ((kTaskRows + kTaskColumns) / kLanes)) {
        const int of_b = tile - kTaskRows / kLanes;
        const Run *next = of_b < 0 ? a + a_step + tile : b + b_step + of_b;
        add_tile(a[i / kLanes], i % kLanes, b + j / kLanes, pairs,
                 reinterpret_cast<const char *>(next), sums + i * kTaskColumns + j);
      }
  }
  for (int i = 0; i < rows; i++) {
    float *out = product.out[row + i] + column;
    fill(out, columns, [&](int j, int left) {
      const vf total = load<vf>(sums + i * kTaskColumns + j);
      return product.add ? total + widen(out + j, left) : total;
    });
  }
}

inline void multiply(const Product &product, Worker &worker) {
  Run *a = static_cast<Run *>(product.scratch);
  Run *b = product.lower ? a : a + count_panels(product.a) * count_runs(product);
  round_operand(product, product.a, a, worker);
  if (!product.lower) round_operand(product, product.b, b, worker);
  const int down = ceil_div(int(product.a.lines), kTaskRows);
  worker.parallel_for(down * ceil_div(int(product.b.lines), kTaskColumns), [&](int task) {
    multiply_task(product, a, b, task % down * kTaskRows, task / down * kTaskColumns);
  });
}

}  // namespace
