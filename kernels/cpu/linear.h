// Linear layers on the layouts of packing.py, with bias, activation and residual fused in.
#pragma once
#include "codes.h"
#include "floats.h"
#include "thread_pool.h"

constexpr int kBlockM = 64;  // rows whose activations stay in L2 while the weights stream past

// A gated N block is 32 gates, then their 32 ups. Rows of `out` and `y` are padded to whole blocks.
inline void finish_block(const Op &given, int first, int last, int n_block, const float *sums) {
  const Op op = given;  // a copy, which no store could change
  const int width = op.gated ? kBlockN / 2 : kBlockN;
  for (int row = first; row < last; row++, sums += kBlockN) {
    auto column = [&](int i) {
      vf x = load<vf>(sums + i);
      if (op.scales) x *= load<vf>(op.scales + n_block * kBlockN + i);
      return op.bias ? x + load<vf>(op.bias + n_block * kBlockN + i) : x;
    };
    for (int i = 0; i < width; i += kLanes) {
      vf x = column(i);
      x = op.gated ? activate_gated(x, column(width + i), op) : activate(x, op.activation);
      if (op.y.data) x += load<vf>(op.y[row] + n_block * width + i);
      store(op.out[row] + n_block * width + i, x);
    }
  }
}

// Asks for the lines that `finish_block` will touch, which are far apart and seldom in L2.
INLINE void prefetch_block(const Op &op, int first, int last, int n_block) {
  const int width = op.gated ? kBlockN / 2 : kBlockN;
  for (int row = first; row < last; row++)
    for (int i = n_block * width; i < (n_block + 1) * width; i += kPanel) {
      prefetch(reinterpret_cast<const char *>(op.out[row] + i));
      if (op.y.data) prefetch(reinterpret_cast<const char *>(op.y[row] + i));
    }
}

template <class Format>
INLINE const char *panel_at(const Op &op, int panel, int n_block, int n_blocks) {
  const int64_t index = int64_t(panel) * n_blocks + n_block;
  return static_cast<const char *>(op.weights) + index * Format::panel_bytes(op);
}

template <class Format>
void multiply_block(const Op &op, int n_block, int n_blocks, int first, int last) {
  constexpr int kAhead = 4096;  // bytes on their way from memory, over all the panels of a tile
  const int64_t bytes = Format::panel_bytes(op);
  const int passes = ceil_div(last - first, kRows);
  const int step = ceil_div(int(bytes / Format::units(op)), passes);
  alignas(64) float sums[kRows * kBlockN];
  for (int pass = 0, row = first; row < last; pass++, row += kRows) {
    const int rows = std::min(kRows, last - row);
    if (passes > 1) prefetch_block(op, row, row + rows, n_block);
    with_rows(rows, [&](auto count) {
      constexpr int ROWS = count, PANELS = panels_for(ROWS, Format::sums);
      // A single pass prefetches just ahead. Several prefetch the next N block between them.
      const int64_t ahead = passes == 1 ? kAhead / PANELS : bytes + bytes * pass / passes;
      for (int panel = 0; panel < kBlockN / kPanel; panel += PANELS) {
        Panels<PANELS> panels;
        panels.step = step;
        for (int p = 0; p < PANELS; p++) {
          panels.now[p] = panel_at<Format>(op, panel + p, n_block, n_blocks);
          panels.next[p] = panels.now[p] + ahead;
        }
        Format::template multiply<ROWS, PANELS>(op, row, panels, sums + panel * kPanel);
      }
    });
    finish_block(op, row, row + rows, n_block, sums);
  }
}

// With many rows, a slab of codes is unpacked once into L1, and the next is fetched meanwhile.
// Narrow sums gain nothing by it: they cannot take the zero points in.
template <class Packed>
void multiply_unpacked(const Op &op, int n_block, int n_blocks, int first, int last) {
  constexpr int G = Packed::group, PANELS = panels_for(kRows, kSums), kSlabGroups = 512 / G;
  using Bytes = Codes<Unpacked, G>;
  const int groups = ceil_div(op.inputs, G), passes = ceil_div(last - first, kRows);
  const int shared = Packed::shared(op), group_bytes = Packed::bytes(shared) / shared;
  alignas(64) char slab[PANELS][kSlabGroups * Bytes::bytes(1)];
  alignas(64) float sums[kBlockM * kBlockN];
  std::fill_n(sums, (last - first) * kBlockN, 0.0f);
  for (int group = 0; group < groups; group += kSlabGroups)
    for (int panel = 0; panel < kBlockN / kPanel; panel += PANELS) {
      const int count = std::min(kSlabGroups, groups - group);
      Panels<PANELS> panels;
      panels.step = ceil_div(group_bytes, passes * (G / 8 + 1));
      for (int p = 0; p < PANELS; p++) {
        const char *packed = panel_at<Packed>(op, panel + p, n_block, n_blocks);
        packed += group * group_bytes;
        Packed::unpack(packed, count, shared, slab[p]);
        panels.now[p] = slab[p];
        panels.next[p] = packed + kSlabGroups * group_bytes;
      }
      for (int row = first; row < last; row += kRows) {
        if (!group && !panel) prefetch_block(op, row, std::min(row + kRows, last), n_block);
        with_rows(last - row, [&](auto rows) {
          Bytes::template add<rows>(groups_of<G>(op.x, op.inputs, row) + group * kRows, count, 1,
                                    panels, sums + (row - first) * kBlockN + panel * kPanel);
        });
        for (int p = 0; p < PANELS; p++) panels.next[p] += count * group_bytes / passes;
      }
    }
  finish_block(op, first, last, n_block, sums);
}

inline auto *kernel_for(const Op &op, int rows) {
  auto *kernel = multiply_block<Fp8s>;
  with_float(op.type, [&](auto zero) { kernel = multiply_block<Floats<decltype(zero)>>; });
  with_codes(op, [&](auto format) {
    using Format = decltype(format);
    kernel = multiply_block<Format>;
    if constexpr (Format::unpacks)
      if (rows > 3 * kRows) kernel = multiply_unpacked<Format>;
  });
  return kernel;
}

inline int count_n_blocks(const Op &op) {
  return ceil_div(op.outputs, op.gated ? kBlockN / 2 : kBlockN);
}

// The size of the fewest near-equal M blocks that hold these rows.
inline int m_block_for(int rows) {
  return round_up(ceil_div(rows, ceil_div(rows, kBlockM)), kRows);
}

inline void linear(const Op &op, int rows, Worker &worker) {
  auto *kernel = kernel_for(op, rows);
  const int n_blocks = count_n_blocks(op), m_block = m_block_for(rows);
  worker.parallel_for(ceil_div(rows, m_block) * n_blocks, [&](int task) {
    int first = task / n_blocks * m_block;
    kernel(op, task % n_blocks, n_blocks, first, std::min(rows, first + m_block));
  });
}

// Gathers an M block's inputs where this thread's cache holds them, rounded as the layer needs.
template <class F> Rows stage(const Op &layer, int count, F input) {
  static thread_local std::vector<float> staged;
  const int stride = round_up(layer.inputs, 128) + 16;  // which int8 groups fit too
  if (staged.size() < size_t(kBlockM) * stride) staged.resize(size_t(kBlockM) * stride);
  Op rounding = layer;
  rounding.outputs = layer.inputs;
  rounding.out = {staged.data(), stride};
  for (int row = 0; row < count; row++) {
    if (layer.scaling == Scaling::none) std::copy_n(input(row), layer.inputs, rounding.out[row]);
    else quantize_row(rounding, input(row), row);
  }
  return rounding.out;
}

// Each head has `inputs` of its own in a row, and whole N blocks of the outputs.
inline void head_linear(const Op &op, int rows, Worker &worker) {
  const int n_blocks = count_n_blocks(op), per_head = n_blocks / op.heads;
  const int m_block = m_block_for(rows);
  int staged = -1;  // a thread's tasks are consecutive, so most find their head's inputs there
  Op layer = op;
  worker.parallel_for(ceil_div(rows, m_block) * n_blocks, [&](int task) {
    const int first = task / n_blocks * m_block, count = std::min(m_block, rows - first);
    if (staged != task / per_head) {
      staged = task / per_head;
      const int column = staged % op.heads * op.inputs;
      layer.x = stage(op, count, [&](int row) { return op.x[first + row] + column; });
      layer.out.data = op.out[first];
    }
    kernel_for(layer, count)(layer, task % n_blocks, n_blocks, 0, count);
  });
}
