// Linear layers on the layouts of packing.py, with bias, activation and residual fused in.
#pragma once
#include "codes.h"
#include "floats.h"
#include "team.h"

constexpr int kBand = 64;  // rows whose activations stay in L2 while the weights stream past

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
INLINE const char *panel_at(const void *weights, int inputs, int panel, int strip, int strips) {
  const int64_t index = int64_t(panel) * strips + strip;
  return static_cast<const char *>(weights) + index * Format::panel_bytes(inputs);
}

template <class Format>
void multiply_strip(const Op &op, int strip, int strips, int first, int last) {
  constexpr int kAhead = 4096;  // bytes on their way from memory, over all the panels of a tile
  const int64_t bytes = Format::panel_bytes(op.inputs);
  const int passes = ceil_div(last - first, kRows);
  const int step = ceil_div(int(bytes / Format::units(op.inputs)), passes);
  alignas(64) float sums[kRows * kStrip];
  for (int pass = 0, row = first; row < last; pass++, row += kRows) {
    const int rows = std::min(kRows, last - row);
    with_rows(rows, [&](auto count) {
      constexpr int ROWS = count, PANELS = panels_for(ROWS, Format::sums);
      // One pass waits on memory and fetches just ahead. Several fetch the next strip between them.
      const int64_t ahead = passes == 1 ? kAhead / PANELS : bytes + bytes * pass / passes;
      for (int panel = 0; panel < kStrip / kPanel; panel += PANELS) {
        Panels<PANELS> panels;
        panels.step = step;
        for (int p = 0; p < PANELS; p++) {
          panels.now[p] = panel_at<Format>(op.weights, op.inputs, panel + p, strip, strips);
          panels.next[p] = panels.now[p] + ahead;
        }
        Format::template multiply<ROWS, PANELS>(op, row, panels, sums + panel * kPanel);
      }
    });
    for (int r = 0; r < rows; r++) finish_strip(op, row + r, strip, sums + r * kStrip);
  }
}

// With many rows, a slab of int4 is unpacked once into L1, and the next is fetched meanwhile.
// Narrow sums gain nothing by it: they cannot take the zero points in.
template <int G> void multiply_unpacked(const Op &op, int strip, int strips, int first, int last) {
  using Packed = Codes<4, G>;
  using Bytes = Codes<4, G, true>;
  constexpr int PANELS = panels_for(kRows, kSums), kSlabGroups = 512 / G;
  const int groups = ceil_div(op.inputs, G), passes = ceil_div(last - first, kRows);
  alignas(64) char slab[PANELS][kSlabGroups * Bytes::bytes];
  alignas(64) float sums[kBand * kStrip];
  std::fill_n(sums, (last - first) * kStrip, 0.0f);
  for (int group = 0; group < groups; group += kSlabGroups)
    for (int panel = 0; panel < kStrip / kPanel; panel += PANELS) {
      const int count = std::min(kSlabGroups, groups - group);
      Panels<PANELS> panels;
      panels.step = ceil_div(64, passes);
      for (int p = 0; p < PANELS; p++) {
        const char *packed = panel_at<Packed>(op.weights, op.inputs, panel + p, strip, strips);
        packed += group * Packed::bytes;
        Bytes::unpack(packed, count, slab[p]);
        panels.now[p] = slab[p];
        panels.next[p] = packed + kSlabGroups * Packed::bytes;
      }
      for (int row = first; row < last; row += kRows) {
        with_rows(last - row, [&](auto rows) {
          Bytes::template add<rows>(groups_of<G>(op.x, op.inputs, row) + group * kRows, count,
                                    panels, sums + (row - first) * kStrip + panel * kPanel);
        });
        for (int p = 0; p < PANELS; p++) panels.next[p] += count * Packed::bytes / passes;
      }
    }
  for (int row = first; row < last; row++)
    finish_strip(op, row, strip, sums + (row - first) * kStrip);
}

inline void linear(const Op &op, int rows, Member &member) {
  auto *kernel = multiply_strip<Floats<float>>;
  if (op.type == Type::f16) kernel = multiply_strip<Floats<Half>>;
  if (op.type == Type::bf16) kernel = multiply_strip<Floats<Bf16>>;
  if (op.type == Type::fp8) kernel = multiply_strip<Fp8s>;
  with_group(op.group, [&](auto size) {
    constexpr int G = size;
    if (op.type == Type::int8) kernel = multiply_strip<Codes<8, G>>;
    if (op.type == Type::int4) kernel = multiply_strip<Codes<4, G>>;
    if constexpr (kWideSums)
      if (op.type == Type::int4 && rows > 3 * kRows) kernel = multiply_unpacked<G>;
  });
  const int strips = ceil_div(op.outputs, op.gated ? kStrip / 2 : kStrip);
  const int band = round_up(ceil_div(rows, ceil_div(rows, kBand)), kRows);
  member.share(ceil_div(rows, band) * strips, [&](int task) {
    int first = task / strips * band;
    kernel(op, task % strips, strips, first, std::min(rows, first + band));
  });
}

// A table that is tied to the head is read from the head's weights, so that memory holds it once.
// Its `inputs` are the head's outputs.
inline void lookup_packed(const Op &op, int row, int index) {
  auto read = [&](auto format) {
    using Format = decltype(format);
    const char *panel = panel_at<Format>(op.weights, op.outputs, index % kStrip / kPanel,
                                         index / kStrip, ceil_div(op.inputs, kStrip));
    Format::read_output(panel, index % kPanel, op.outputs, op.out[row]);
  };
  if (op.type == Type::f32) return read(Floats<float>());
  if (op.type == Type::f16) return read(Floats<Half>());
  if (op.type == Type::bf16) return read(Floats<Bf16>());
  with_group(op.group, [&](auto size) { read(Codes<8, size>()); });
}
