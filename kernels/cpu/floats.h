// Tiles of float weights times float32 activations, on the layouts of packing.py.
#pragma once
#include "tile.h"

template <class T> struct Floats {
  static constexpr int sums = kFloatSums;

  static int64_t panel_bytes(int inputs) { return int64_t(inputs) * kPanel * sizeof(T); }
  static int units(int inputs) { return inputs; }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    Sums<ROWS, PANELS> sums;
    sums.template add<T>(op.x[row], op.x.stride, panels, 0, op.inputs);
    sums.write(out, kBlockN);
  }

  static void read_output(const char *panel, int lane, int inputs, float *out) {
    const T *column = reinterpret_cast<const T *>(panel) + lane;
    fill(out, inputs, [&](int first, int left) {
      T values[kLanes] = {};
      for (int i = 0; i < std::min(left, kLanes); i++) values[i] = column[(first + i) * kPanel];
      return widen(values);
    });
  }
};

// Lane n of a line holds four inputs of output n. Shifts make floats of them faster than any
// conversion does, but know no subnormals, which packing.py has moved to the nearest normal value.
struct Fp8s {
  static constexpr int sums = kSums;

  static int64_t panel_bytes(int inputs) { return int64_t(units(inputs)) * 64; }
  static int units(int inputs) { return ceil_div(inputs, 4); }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    Sums<ROWS, PANELS> sums;
    const int whole = op.inputs / 4, rest = op.inputs % 4;
    for (int line = 0; line < whole; line++) add(sums, op.x[row], op.x.stride, panels, line, 4);
    if (rest) add(sums, op.x[row], op.x.stride, panels, whole, rest);
    sums.write(out, kBlockN);
  }

 private:
  // The high byte of each half becomes a bfloat16 of its value over kFp8Gain.
  static INLINE vu to_bf16(vu16 x) { return (vu(vi16(x) >> 4) & 0x87f087f0) | 0x38003800; }

  template <int ROWS, int PANELS>
  static INLINE void add(Sums<ROWS, PANELS> &sums, const float *x, int64_t stride,
                         const Panels<PANELS> &panels, int64_t line, int count) {
    constexpr int V = PANELS * kPanelVectors, together = std::min(V, 2);
    UNROLL for (int p = 0; p < PANELS; p++) prefetch(panels.next[p] + line * panels.step);
    UNROLL for (int first = 0; first < V; first += together) {
      vu pairs[together][2];  // inputs 0 and 2, then 1 and 3
      UNROLL for (int i = 0; i < together; i++) {
        const int v = first + i, offset = v % kPanelVectors * sizeof(vf);
        const vu16 bytes = load<vu16>(panels.now[v / kPanelVectors] + line * 64 + offset);
        pairs[i][0] = to_bf16(bytes << 8);
        pairs[i][1] = to_bf16(bytes);
      }
      UNROLL for (int k = 0; k < 4; k++) {
        if (k >= count) break;
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int i = 0; i < together; i++) {
          const vf w = vf(k < 2 ? pairs[i][k] << 16 : pairs[i][k - 2] & 0xffff0000);
          vf &sum = sums.at[r][first + i];
          sum = fma(splat(x[r * stride + 4 * line + k]), w, sum);
        }
      }
    }
  }
};
