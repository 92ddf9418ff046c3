// Tiles of float weights times float32 activations, on the layouts of packing.py.
#pragma once
#include "tile.h"

template <class T> struct Floats {
  static constexpr int sums = kFloatSums;

  static int64_t panel_bytes(const Op &op) { return int64_t(op.inputs) * kPanel * sizeof(T); }
  static int units(const Op &op) { return op.inputs; }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    Sums<ROWS, PANELS> sums;
    sums.template add<T>(op.x[row], op.x.stride, panels, 0, op.inputs);
    sums.write(out, kBlockN);
  }

  static void read_output(const Op &op, const char *panel, int lane, float *out) {
    const T *column = reinterpret_cast<const T *>(panel) + lane;
    fill(out, op.inputs, [&](int first, int left) {
      T values[kLanes] = {};
      for (int i = 0; i < std::min(left, kLanes); i++) values[i] = column[(first + i) * kPanel];
      return widen(values);
    });
  }
};

// Lane n of a line holds four inputs of output n. Shifts make floats of them faster than any
// conversion does, but know no subnormals, which packing.py has moved to the nearest normal value.
// If the weights come in blocks, each ends with a line of float32 scales.
struct Fp8s {
  static constexpr int sums = kSums;

  static int64_t panel_bytes(const Op &op) { return int64_t(units(op)) * 64; }
  static int units(const Op &op) {
    return op.block ? ceil_div(op.inputs, op.block) * (op.block / 4 + 1) : ceil_div(op.inputs, 4);
  }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, const Panels<PANELS> &panels, float *out) {
    const int block = op.block ? op.block : op.inputs;
    for (int first = 0, line = 0; first < op.inputs; first += block, line += block / 4 + 1) {
      Sums<ROWS, PANELS> sums;
      const float *x = op.x[row] + first;
      const int count = std::min(block, op.inputs - first), whole = count / 4;
      for (int i = 0; i < whole; i++) add(sums, x + 4 * i, op.x.stride, panels, line + i, 4);
      if (count % 4) add(sums, x + 4 * whole, op.x.stride, panels, line + whole, count % 4);
      if (op.block) scale(sums, panels, line + block / 4, first ? out : nullptr);
      sums.write(out, kBlockN);
    }
  }

 private:
  // The high byte of each half becomes a bfloat16 of its value over kFp8Gain.
  static INLINE vu to_bf16(vu16 x) { return (vu(vi16(x) >> 4) & 0x87f087f0) | 0x38003800; }

  template <int ROWS, int PANELS>
  static INLINE void scale(Sums<ROWS, PANELS> &sums, const Panels<PANELS> &panels, int64_t line,
                           const float *earlier) {
    UNROLL for (int p = 0; p < PANELS; p++) prefetch(panels.next[p] + line * panels.step);
    UNROLL for (int v = 0; v < PANELS * kPanelVectors; v++) {
      const char *scales = panels.now[v / kPanelVectors] + line * 64;
      const vf scale = load<vf>(scales + v % kPanelVectors * sizeof(vf));
      UNROLL for (int r = 0; r < ROWS; r++) {
        const vf total = earlier ? load<vf>(earlier + r * kBlockN + v * kLanes) : vf{};
        sums.at[r][v] = fma(sums.at[r][v], scale, total);
      }
    }
  }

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
          sum = fma(splat(x[r * stride + k]), w, sum);
        }
      }
    }
  }
};

// Calls `f` with a value of the type, if that is one of 16 or 32 bits.
template <class F> INLINE void with_float(Type type, F f) {
  if (type == Type::f32) f(float());
  if (type == Type::f16) f(Half());
  if (type == Type::bf16) f(Bf16());
}
