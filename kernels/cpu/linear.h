// Linear layers on the layouts of packing.py, with bias, activation and residual fused in.
#pragma once
#include "team.h"
#include "tile.h"

// One group of one panel. Lane n of a line holds four inputs of output n, and in int4 four more
// in its high nibbles. The last line is float32 scales, each with its zero point as its low byte.
template <int BITS, int G> struct Codes {
  static constexpr int lines = G * BITS / 32, bytes = (lines + 1) * 64, sums = kSums;

  static int64_t panel_bytes(int inputs) { return int64_t(ceil_div(inputs, G)) * bytes; }
  static int units(int inputs) { return ceil_div(inputs, G) * (lines + 1); }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    constexpr int V = PANELS * kPanelVectors, inputs_a_line = 32 / BITS;
    constexpr int span = BITS == 4 ? std::min(G, kSpan) : G, span_lines = span / inputs_a_line;
    constexpr int offset = BITS == 4 ? kOffset4 : kOffset8;
    const Group<G> *x = groups_of<G>(op.x, op.inputs, row);
    Sums<ROWS, PANELS> totals;
    int64_t at = 0, ahead = 0;
    auto vector = [&](int v) {
      return load<vi>(panels.now[v / kPanelVectors] + at + v % kPanelVectors * sizeof(vi));
    };
    auto fetch = [&] {
      UNROLL for (int p = 0; p < PANELS; p++) prefetch(panels.next[p] + ahead);
      ahead += panels.step;
    };
    for (int groups = ceil_div(op.inputs, G); groups; groups--, x += kRows) {
      vi dots[ROWS][V];
      UNROLL for (int s = 0; s < G / span; s++) {
        vi sums[ROWS][V];
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++)
          sums[r][v] = BITS == 4 && !kOffset4 ? splat(x[r].start[s]) : vi{};
        _Pragma("GCC unroll 2") for (int line = 0; line < span_lines; line++, at += 64) {
          const int k = s * span + line * inputs_a_line;
          fetch();
          UNROLL for (int half = 0; half < 8 / BITS; half++) {
            vi w[V];
            UNROLL for (int v = 0; v < V; v++)
              w[v] = BITS == 4 ? vi(vu(vector(v)) >> 4 * half) & 0x0f0f0f0f : vector(v);
            UNROLL for (int r = 0; r < ROWS; r++) {
              vi four = splat(load<int32_t>(x[r].codes + k + 4 * half));
              UNROLL for (int v = 0; v < V; v++)
                sums[r][v] = BITS == 4 ? dot4(sums[r][v], w[v], four)
                                       : dot8(sums[r][v], w[v], four);
            }
          }
        }
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++) {
          vi whole = BITS == 4 ? settle(sums[r][v]) : sums[r][v];
          dots[r][v] = s ? dots[r][v] + whole : whole;
        }
      }
      fetch();
      UNROLL for (int v = 0; v < V; v++) {
        vf scale = vf(vector(v) & ~0xff);
        vf minus_zero = to_float(-offset - (vi(vu(vector(v)) << 24) >> 24));
        UNROLL for (int r = 0; r < ROWS; r++) {
          vf exact = fma(minus_zero, splat(x[r].sum), to_float(dots[r][v]));
          totals.at[r][v] = fma(exact * scale, splat(x[r].scale), totals.at[r][v]);
        }
      }
      at += 64;
    }
    totals.write(out, kStrip);
  }
};

template <class T> struct Floats {
  static constexpr int sums = kFloatSums;

  static int64_t panel_bytes(int inputs) { return int64_t(inputs) * kPanel * sizeof(T); }
  static int units(int inputs) { return inputs; }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    Sums<ROWS, PANELS> sums;
    sums.template add<T>(op.x[row], op.x.stride, panels, 0, op.inputs);
    sums.write(out, kStrip);
  }
};

// A gated strip is 32 gates, then their 32 ups. Rows of `out` and `y` are padded to whole strips.
inline void finish_strip(const Op &op, int row, int strip, const float *sums) {
  auto column = [&](int i) {
    vf x = load<vf>(sums + i);
    if (op.scales) x *= load<vf>(op.scales + strip * kStrip + i);
    return op.bias ? x + load<vf>(op.bias + strip * kStrip + i) : x;
  };
  const int width = op.gated ? kStrip / 2 : kStrip;
  for (int i = 0; i < width; i += kLanes) {
    vf x = activate(column(i), op.activation);
    if (op.gated) x *= column(width + i);
    if (op.y.data) x += load<vf>(op.y[row] + strip * width + i);
    store(op.out[row] + strip * width + i, x);
  }
}

template <class Format>
void multiply_strip(const Op &op, int strip, int strips, int first, int last) {
  constexpr int kAhead = 2048;
  const int64_t bytes = Format::panel_bytes(op.inputs);
  const int passes = ceil_div(last - first, kRows);
  const int step = ceil_div(int(bytes / Format::units(op.inputs)), passes);
  alignas(64) float sums[kRows * kStrip];
  for (int pass = 0, row = first; row < last; pass++, row += kRows) {
    // One pass waits on memory, and fetches just ahead. Several fetch the next strip between them.
    const int64_t ahead = passes == 1 ? kAhead : bytes + bytes * pass / passes;
    const int rows = std::min(kRows, last - row);
    with_rows(rows, [&](auto count) {
      constexpr int ROWS = count, PANELS = panels_for(ROWS, Format::sums);
      for (int panel = 0; panel < kStrip / kPanel; panel += PANELS) {
        Panels<PANELS> panels;
        panels.step = step;
        for (int p = 0; p < PANELS; p++) {
          int64_t index = int64_t(panel + p) * strips + strip;
          panels.now[p] = static_cast<const char *>(op.weights) + index * bytes;
          panels.next[p] = panels.now[p] + ahead;
        }
        Format::template multiply<ROWS, PANELS>(op, row, panels, sums + panel * kPanel);
      }
    });
    for (int r = 0; r < rows; r++) finish_strip(op, row + r, strip, sums + r * kStrip);
  }
}

inline void linear(const Op &op, int rows, Member &member) {
  auto *kernel = multiply_strip<Floats<float>>;
  if (op.type == Type::f16) kernel = multiply_strip<Floats<Half>>;
  if (op.type == Type::bf16) kernel = multiply_strip<Floats<Bf16>>;
  if (op.type == Type::fp8) kernel = multiply_strip<Floats<Fp8>>;
  with_group(op.group, [&](auto size) {
    constexpr int G = size;
    if (op.type == Type::int8) kernel = multiply_strip<Codes<8, G>>;
    if (op.type == Type::int4) kernel = multiply_strip<Codes<4, G>>;
  });
  constexpr int kBand = 64;  // rows whose activations stay in L2 while the weights stream past
  const int strips = ceil_div(op.outputs, op.gated ? kStrip / 2 : kStrip);
  const int band = round_up(ceil_div(rows, ceil_div(rows, kBand)), kRows);
  member.share(ceil_div(rows, band) * strips, [&](int task) {
    int first = task / strips * band;
    kernel(op, task % strips, strips, first, std::min(rows, first + band));
  });
}
