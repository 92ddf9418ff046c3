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
// If the weights come in blocks, which are whole lines, each ends with a line of float32 scales.
struct Fp8s {
  static constexpr int sums = kSums;

  static int64_t panel_bytes(const Op &op) { return int64_t(units(op)) * 64; }
  static int units(const Op &op) {
    return ceil_div(op.inputs, 4) + (op.block ? op.inputs / op.block : 0);
  }

  template <int ROWS, int PANELS>
  static void multiply(const Op &op, int row, Panels<PANELS> panels, float *out) {
    if (!op.block) return dot<ROWS>(op.x[row], op.x.stride, op.inputs, panels, out);
    const int lines = op.block / 4;
    alignas(64) float dots[ROWS * kBlockN];
    for (int first = 0; first < op.inputs; first += op.block) {
      dot<ROWS>(op.x[row] + first, op.x.stride, op.block, panels, dots);
      for (int p = 0; p < PANELS; p++) {
        prefetch(panels.next[p] + lines * panels.step);
        for (int lane = 0; lane < kPanel; lane += kLanes) {
          const vf scale = load<vf>(panels.now[p] + lines * 64 + 4 * lane);
          for (int r = 0, at = p * kPanel + lane; r < ROWS; r++, at += kBlockN)
            store(out + at, fma(load<vf>(dots + at), scale, first ? load<vf>(out + at) : vf{}));
        }
        panels.now[p] += (lines + 1) * 64;
        panels.next[p] += (lines + 1) * panels.step;
      }
    }
  }

 private:
  // The high byte of each half becomes a bfloat16 of its value over kFp8Gain.
  static INLINE vu to_bf16(vu16 x) { return (vu(vi16(x) >> 4) & 0x87f087f0) | 0x38003800; }

  // Inlined, it would run out of AVX2's registers.
  template <int ROWS, int PANELS>
  static __attribute__((noinline)) void dot(const float *x, int64_t stride, int inputs,
                                            const Panels<PANELS> &panels, float *out) {
    Sums<ROWS, PANELS> sums;
    const int whole = inputs / 4, rest = inputs % 4;
    for (int line = 0; line < whole; line++) add(sums, x, stride, panels, line, 4);
    if (rest) add(sums, x, stride, panels, whole, rest);
    sums.write(out, kBlockN);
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
          sum = fma(splat(x[r * stride + 4 * line + k]), w, sum);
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
