// Tiles of integer weights times int8 activations, on the layouts of numbers.h.
#pragma once
#include "numbers.h"

// A panel is a row of blocks. Each has the codes for some groups of G activations, and then the
// scales that they share.
template <class Number, int G> struct Codes {
  static constexpr int group = G, lines = G * Number::bits / 32, sums = kSums;
  static constexpr bool unpacks = kWideSums && Number::bits < 8;

  static int shared(const Op &op) { return Number::shares_scales ? op.block / G : 1; }
  static constexpr int bytes(int shared) { return shared * lines * kLine + Number::scale_bytes; }
  static int blocks(const Op &op) { return ceil_div(op.inputs, shared(op) * G); }
  static int64_t panel_bytes(const Op &op) { return int64_t(blocks(op)) * bytes(shared(op)); }
  static int units(const Op &op) { return blocks(op) * (shared(op) * lines + 1); }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    for (int r = 0; r < ROWS; r++) std::fill_n(out + r * kBlockN, PANELS * kPanel, 0.0f);
    add<ROWS>(groups_of<G>(op.x, op.inputs, row), blocks(op), shared(op), panels, out);
  }

  // Adds `blocks` blocks to the totals in `out`.
  template <int ROWS, int PANELS>
  static void add(const Group<G> *x, int blocks, int shared, Panels<PANELS> panels, float *out) {
    if (!Number::shares_scales) shared = 1;  // as a constant
    constexpr int V = PANELS * kPanelVectors;
    Stream<PANELS> stream = {panels, ROWS == 1 && kStreamsToL1};
    vf totals[ROWS][V];  // a copy, so that they are not stored after each group
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++)
      totals[r][v] = load<vf>(out + r * kBlockN + v * kLanes);
    for (; blocks; blocks--, stream.at += Number::scale_bytes) {
      const int64_t scales = stream.at + shared * lines * kLine;
      for (int i = 0; i < shared; i++, x += kRows) {
        vi dots[ROWS][V];
        dot_group(x, stream, dots);
        if (i == 0) stream.fetch();  // for the scales
        scale_group(x, panels, scales, dots, totals);
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++)
      store(out + r * kBlockN + v * kLanes, totals[r][v]);
  }

  // To `Unpacked`. It takes the zero points off too, which only wide sums have room for.
  static void unpack(const char *from, int groups, int shared, char *to) {
    if (!Number::shares_scales) shared = 1;
    for (; groups; groups -= shared, from += Number::scale_bytes) {
      const char *scales = from + shared * lines * kLine;
      for (int i = 0; i < shared; i++, from += lines * kLine, to += (G / 4 + 1) * kLine)
        UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
          const vi shift = (-excess - Number::zero(scales, lane)) * 0x01010101;
          _Pragma("GCC unroll 32") for (int quad = 0; quad < G / 4; quad++)
            store(to + quad * kLine + 4 * lane, read_quad(from + 4 * lane, quad) + shift);
          store(to + G / 4 * kLine + 4 * lane, Number::scale(scales, lane));
        }
    }
  }

  static void read_output(const Op &op, const char *panel, int lane, float *out) {
    const int block = shared(op) * G, first_lane = lane / kLanes * kLanes;
    for (int first = 0; first < op.inputs; first += block, panel += bytes(shared(op))) {
      const char *scales = panel + shared(op) * lines * kLine;
      const float scale = Number::scale(scales, first_lane)[lane % kLanes];
      const int zero = Number::zero(scales, first_lane)[lane % kLanes];
      const int offset = Number::is_signed ? 0 : Number::offset;
      for (int i = 0; i < std::min(block, op.inputs - first); i += 4) {
        const int32_t codes = read_quad(panel + 4 * first_lane, i / 4)[lane % kLanes];
        for (int k = 0; k < std::min(4, op.inputs - first - i); k++)
          out[first + i + k] = (int8_t(codes >> 8 * k) - offset - zero) * scale;
      }
    }
  }

 private:
  // Sums start at minus `centre` times their activations' sum, which rows.h has worked out.
  // Narrow sums of 6 bits would overflow even so. They start at 0, and settle every 8 inputs.
  static constexpr bool narrow = !kWideSums && !Number::is_signed;
  static constexpr int centre =
      kWideSums ? kLift : Number::bits <= 4 ? 8 : Number::bits == 5 ? 16 : 0;
  static constexpr int span = !narrow ? G : centre ? std::min(G, kSpan) : 8;
  static constexpr int excess = Number::offset - centre;  // how far a weight is then too high
  static_assert(centre != 16 || span == 32);

  static INLINE vi start(const Group<G> &x, int s) {
    if (!centre) return vi{};
    return centre == 16 ? vi(vu16(splat(x.start[s])) << 1) : splat(x.start[s]);
  }

  template <int PANELS> struct Stream {
    const Panels<PANELS> &panels;
    const bool to_l1;
    int64_t at = 0, ahead = 0;

    INLINE const char *lanes(int v) const {
      return panels.now[v / kPanelVectors] + at + v % kPanelVectors * sizeof(vi);
    }
    INLINE void fetch() {
      UNROLL for (int p = 0; p < PANELS; p++) {
        if (to_l1) __builtin_prefetch(panels.next[p] + ahead);
        else prefetch(panels.next[p] + ahead);
      }
      ahead += panels.step;
    }
  };

  static INLINE vi read_quad(const char *lanes, int quad) {
    return Number::decode(Number::read(lanes, quad));
  }

  template <int ROWS, int V, int PANELS>
  static INLINE void dot_group(const Group<G> *x, Stream<PANELS> &stream, vi (&dots)[ROWS][V]) {
#ifdef QK_ROW_PAIRS
    if constexpr (ROWS % 2 == 0) return dot_row_pairs(x, stream, dots);
#endif
    constexpr int quads = std::min(span / 4, Number::run);
    UNROLL for (int s = 0; s < G / span; s++) {
      vi sums[ROWS][V];
      UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++)
        sums[r][v] = start(x[r], s);
      _Pragma("GCC unroll 1") for (int first = 0; first < span; first += 4 * quads) {
        UNROLL for (int i = 0; i < quads; i++) {
          const int quad = (s * span / 4 + i) % Number::run;
          if (Number::opens_line(quad)) stream.fetch();
          vi w[V];
          UNROLL for (int v = 0; v < V; v++) w[v] = read_quad(stream.lanes(v), quad);
          UNROLL for (int r = 0; r < ROWS; r++) {
            const vi four = splat(load<int32_t>(x[r].codes + s * span + first + 4 * i));
            UNROLL for (int v = 0; v < V; v++)
              sums[r][v] = Number::is_signed ? dot8(sums[r][v], w[v], four)
                                             : dot4(sums[r][v], w[v], four);
          }
          if (quad == Number::run - 1) stream.at += Number::run_lines * kLine;
        }
      }
      UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++) {
        const vi whole = narrow ? settle(sums[r][v]) : sums[r][v];
        dots[r][v] = s ? dots[r][v] + whole : whole;
      }
    }
  }

#ifdef QK_ROW_PAIRS
  // The same sums, from two rows and two quads at a time.
  template <int ROWS, int V, int PANELS>
  static INLINE void dot_row_pairs(const Group<G> *x, Stream<PANELS> &stream, vi (&dots)[ROWS][V]) {
    constexpr int quads = std::min(G / 4, Number::run);
    auto regroup = [&] {
      UNROLL for (int r = 0; r < ROWS; r += 2) UNROLL for (int v = 0; v < V; v++)
        RowPairs::regroup(dots[r][v], dots[r + 1][v]);
    };
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < V; v++)
      dots[r][v] = start(x[r], 0);
    regroup();
    _Pragma("GCC unroll 1") for (int first = 0; first < G; first += 4 * quads)
      UNROLL for (int quad = 0; quad < quads; quad += 2) {
        vi w[2][V];
        UNROLL for (int i = 0; i < 2; i++) {
          if (Number::opens_line(quad + i)) stream.fetch();
          UNROLL for (int v = 0; v < V; v++) w[i][v] = read_quad(stream.lanes(v), quad + i);
        }
        UNROLL for (int v = 0; v < V; v++) RowPairs::interleave(w[0][v], w[1][v]);
        UNROLL for (int r = 0; r < ROWS; r += 2) {
          const int at = first + 4 * quad;
          const vi eights = RowPairs::inputs(x[r].codes + at, x[r + 1].codes + at);
          UNROLL for (int i = 0; i < 2; i++) UNROLL for (int v = 0; v < V; v++)
            dots[r + i][v] = RowPairs::multiply(dots[r + i][v], w[i][v], eights);
        }
        if (quad + 2 == Number::run) stream.at += Number::run_lines * kLine;
      }
    regroup();
  }
#endif

  template <int ROWS, int V, int PANELS>
  static INLINE void scale_group(const Group<G> *x, const Panels<PANELS> &panels, int64_t at,
                                 const vi (&dots)[ROWS][V], vf (&totals)[ROWS][V]) {
    UNROLL for (int v = 0; v < V; v++) {
      const char *scales = panels.now[v / kPanelVectors] + at;
      const int lane = v % kPanelVectors * kLanes;
      const vf scale = Number::scale(scales, lane), origin = scale * -kRounder;
      const vf minus_zero = to_float(-excess - Number::zero(scales, lane));
      UNROLL for (int r = 0; r < ROWS; r++) {
        // Only the product with `scale` rounds, so unpacking changes no bit of a result.
        vf dot = kWideSums ? vf(dots[r][v]) : to_float(dots[r][v]);
        if (Number::has_zeros || excess) dot = fma(minus_zero, splat(x[r].sum), dot);
        dot = kWideSums ? fma(dot, scale, origin) : dot * scale;
        totals[r][v] = fma(dot, splat(x[r].scale), totals[r][v]);
      }
    }
  }
};

// Does nothing if the op's weights are multiplied as floats.
template <class F> INLINE void with_codes(const Op &op, F f) {
  with_number(op.type, [&](auto number) {
    using Number = decltype(number);
    if constexpr (Number::group) f(Codes<Number, Number::group>());
    else with_group(op.group, [&](auto size) { f(Codes<Number, size>()); });
  });
}
