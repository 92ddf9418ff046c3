// Tiles of integer weights times int8 activations, on the layouts of packing.py.
#pragma once
#include "tile.h"

// One group of one panel. Lane n of a line holds four inputs of output n, and in int4 four more
// in its high nibbles. The last line is float32 scales, each with its zero point as its low byte.
// UNPACKED is int4 as `unpack` leaves it, a code to a byte.
template <int BITS, int G, bool UNPACKED = false> struct Codes {
  static constexpr int halves = UNPACKED ? 1 : 8 / BITS;
  static constexpr int lines = G / 4 / halves, bytes = (lines + 1) * 64, sums = kSums;

  static int64_t panel_bytes(int inputs) { return int64_t(ceil_div(inputs, G)) * bytes; }
  static int units(int inputs) { return ceil_div(inputs, G) * (lines + 1); }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    for (int r = 0; r < ROWS; r++) std::fill_n(out + r * kBlockN, PANELS * kPanel, 0.0f);
    add<ROWS>(groups_of<G>(op.x, op.inputs, row), ceil_div(op.inputs, G), panels, out);
  }

  // Adds `groups` groups to the totals in `out`.
  template <int ROWS, int PANELS>
  static void add(const Group<G> *x, int groups, Panels<PANELS> panels, float *out) {
    constexpr int V = PANELS * kPanelVectors;
    constexpr int span = BITS == 4 ? std::min(G, kSpan) : G, span_lines = span / 4 / halves;
    int64_t at = 0, ahead = 0;
    auto vector = [&](int v) {
      return load<vi>(panels.now[v / kPanelVectors] + at + v % kPanelVectors * sizeof(vi));
    };
    auto fetch = [&] {
      UNROLL for (int p = 0; p < PANELS; p++) prefetch(panels.next[p] + ahead);
      ahead += panels.step;
    };
    for (; groups; groups--, x += kRows, at += 64) {
      vi dots[ROWS][V];
      UNROLL for (int s = 0; s < G / span; s++) {
        vi sums[ROWS][V];
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++)
          sums[r][v] = BITS == 4 || kWideSums ? splat(x[r].start[s]) : vi{};
        _Pragma("GCC unroll 1") for (int first = 0; first < span_lines; first += 4 / halves) {
          UNROLL for (int line = 0; line < 4 / halves; line++, at += 64) {
            if (!UNPACKED || line % 2) fetch();
            UNROLL for (int half = 0; half < halves; half++) {
              const int k = s * span + 4 * ((first + line) * halves + half);
              vi w[V];
              UNROLL for (int v = 0; v < V; v++)
                w[v] = halves == 2 ? nibbles(vector(v), half) : vector(v);
              UNROLL for (int r = 0; r < ROWS; r++) {
                vi four = splat(load<int32_t>(x[r].codes + k));
                UNROLL for (int v = 0; v < V; v++)
                  sums[r][v] = BITS == 4 ? dot4(sums[r][v], w[v], four)
                                         : dot8(sums[r][v], w[v], four);
              }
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
        const vf scale = vf(vector(v) & ~0xff), origin = scale * -kRounder;
        const vf minus_zero = to_float(-(BITS == 4 ? kExcess4 : kExcess8) - zero_points(vector(v)));
        UNROLL for (int r = 0; r < ROWS; r++) {
          // Only the product with `scale` rounds, so unpacking changes no bit of a result.
          vf dot = kWideSums ? vf(dots[r][v]) : to_float(dots[r][v]);
          if (!UNPACKED) dot = fma(minus_zero, splat(x[r].sum), dot);
          dot = kWideSums ? fma(dot, scale, origin) : dot * scale;
          float *total = out + r * kBlockN + v * kLanes;
          store(total, fma(dot, splat(x[r].scale), load<vf>(total)));
        }
      }
    }
  }

  static INLINE vi nibbles(vi word, int half) { return vi(vu(word) >> 4 * half) & 0x0f0f0f0f; }
  static INLINE vi zero_points(vi last) { return vi(vu(last) << 24) >> 24; }

  static void read_output(const char *panel, int lane, int inputs, float *out) {
    static_assert(BITS == 8);
    for (int i = 0; i < inputs; i++) {
      const char *group = panel + i / G * bytes + 4 * lane;
      const int32_t last = load<int32_t>(group + lines * 64), scale = last & ~0xff;
      out[i] = (int8_t(group[i % G / 4 * 64 + i % 4]) - int8_t(last)) * load<float>(&scale);
    }
  }

  // Takes the zero points off too, which only wide sums have room for.
  static void unpack(const char *from, int groups, char *to) {
    using Packed = Codes<4, G>;
    for (; groups; groups--, from += Packed::bytes, to += bytes)
      UNROLL for (int lane = 0; lane < 64; lane += sizeof(vi)) {
        const vi last = load<vi>(from + Packed::lines * 64 + lane);
        const vi shift = (-kExcess4 - zero_points(last)) * 0x01010101;
        UNROLL for (int line = 0; line < Packed::lines; line++) {
          const vi word = load<vi>(from + line * 64 + lane);
          UNROLL for (int half = 0; half < 2; half++)
            store(to + (2 * line + half) * 64 + lane, nibbles(word, half) + shift);
        }
        store(to + lines * 64 + lane, last);
      }
  }
};
