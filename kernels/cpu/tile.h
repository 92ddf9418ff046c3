// Register tiles, shared by the linear layers and attention.
//
// A panel is 16 columns, stored [depth][16], so a vector's lanes are different outputs and no sum
// crosses lanes. Each output adds its terms in depth order whatever the tile's shape, which is
// why a row's result does not depend on its neighbours.
#pragma once
#include "rows.h"

constexpr int kPanel = 16, kPanelVectors = kPanel / kLanes;
constexpr int kBlockN = 4 * kPanel;  // the columns that a tile covers, in one pass or several

// How many panels fit in the registers beside this many rows.
constexpr int panels_for(int rows, int sums) {
  int panels = kBlockN / kPanel;
  while (panels > 1 && panels * kPanelVectors * rows > sums) panels /= 2;
  return panels;
}

template <int ROWS = kRows, class F> INLINE void with_rows(int rows, F f) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return with_rows<ROWS - 1>(rows, f);
  f(Int<ROWS>());
}

// To L2: a line on its way to L1 would hold one of that cache's few miss slots for longer.
INLINE void prefetch(const char *address) { __builtin_prefetch(address, 0, 2); }

// Zen has miss slots to spare, and a single row's weights come 5% faster if they go straight to L1.
#ifdef __x86_64__
inline const bool kStreamsToL1 = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
constexpr bool kStreamsToL1 = false;
#endif

// What to multiply now, and what to fetch meanwhile, `step` bytes for each unit of depth.
template <int PANELS> struct Panels {
  const char *now[PANELS], *next[PANELS];
  int step;
};

// As `Sums` below, in int16. Each unit of depth is a pair of values, in a word of `x` and in a lane.
template <int ROWS, int PANELS> struct PairSums {
  static constexpr int vectors = PANELS * kPanelVectors;
  vi at[ROWS][vectors] = {};

  template <class T>
  INLINE void add(const float *x, int64_t stride, const Panels<PANELS> &panels, int first,
                  int last) {
    _Pragma("GCC unroll 2") for (int64_t k = first; k < last; k++) {
      vi w[vectors];
      UNROLL for (int p = 0; p < PANELS; p++) prefetch(panels.next[p] + k * panels.step);
      UNROLL for (int v = 0; v < vectors; v++)
        w[v] = load<vi>(panels.now[v / kPanelVectors] + 4 * (k * kPanel + v % kPanelVectors * kLanes));
      UNROLL for (int r = 0; r < ROWS; r++) {
        const vi pair = splat(load<int32_t>(x + r * stride + k));
        UNROLL for (int v = 0; v < vectors; v++) at[r][v] = dot2(at[r][v], w[v], pair);
      }
    }
  }

  INLINE vf get(int r, int v) const { return to_float(at[r][v]); }
};

template <int ROWS, int PANELS> struct Sums {
  static constexpr int vectors = PANELS * kPanelVectors;
  vf at[ROWS][vectors];

  INLINE Sums() {
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vectors; v++) at[r][v] = vf{};
  }

  // Adds x[r][k] * panel[k] for k from `first` up to `last`.
  template <class T>
  INLINE void add(const float *x, int64_t stride, const Panels<PANELS> &panels, int first,
                  int last) {
    _Pragma("GCC unroll 2") for (int64_t k = first; k < last; k++) {
      UNROLL for (int p = 0; p < PANELS; p++) prefetch(panels.next[p] + k * panels.step);
      UNROLL for (int v = 0; v < vectors; v++) {
        const T *panel = reinterpret_cast<const T *>(panels.now[v / kPanelVectors]);
        vf w = widen(panel + k * kPanel + v % kPanelVectors * kLanes);
        UNROLL for (int r = 0; r < ROWS; r++) at[r][v] = fma(splat(x[r * stride + k]), w, at[r][v]);
      }
    }
  }

  INLINE vf get(int r, int v) const { return at[r][v]; }

  INLINE void write(float *out, int64_t stride) const {
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < vectors; v++) store(out + r * stride + v * kLanes, at[r][v]);
  }
};
