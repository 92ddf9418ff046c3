// Looking rows up in a table.
#pragma once
#include "linear.h"

// A table that is tied to the head is read from the head's weights, so that memory holds it once.
// Its `inputs` are the head's outputs.
inline void lookup_in_head(const Op &op, int index, float *out) {
  Op head = op;
  head.inputs = op.outputs;
  auto read = [&](auto format) {
    using Format = decltype(format);
    const char *panel = panel_at<Format>(head, index % kBlockN / kPanel, index / kBlockN,
                                         ceil_div(op.inputs, kBlockN));
    Format::read_output(head, panel, index % kPanel, out);
  };
  with_float(op.type, [&](auto zero) { read(Floats<decltype(zero)>()); });
  with_codes(op, read);
}

// Integer codes as a checkpoint stores them: unsigned, end to end, in rows of whole 32-bit words.
inline void lookup_in_words(const Op &op, int64_t index, int bits, float *out) {
  const auto *bytes = static_cast<const uint8_t *>(op.weights);
  bytes += index * ceil_div(op.outputs * bits, 32) * 4;
  const auto *zeros = reinterpret_cast<const int8_t *>(op.bias);
  int64_t group = index * ceil_div(op.outputs, op.block);
  for (int first = 0; first < op.outputs; first += op.block, group++) {
    float scale = 0;
    with_float(op.scale_type, [&](auto type) {
      scale = widen(reinterpret_cast<const decltype(type) *>(op.scales) + group, 1)[0];
    });
    const int zero = (1 << (bits - 1)) + (zeros ? zeros[group] : 0);
    for (int i = first; i < std::min(first + op.block, op.outputs); i++) {
      const int start = i * bits, pair = bytes[start / 8] | bytes[(start + bits - 1) / 8] << 8;
      out[i] = ((pair >> start % 8 & ((1 << bits) - 1)) - zero) * scale;
    }
  }
}

inline void lookup_row(const Op &op, int row, int index) {
  if (op.inputs) return lookup_in_head(op, index, op.out[row]);
  with_float(op.type, [&](auto zero) {
    auto *entry = static_cast<const decltype(zero) *>(op.weights) + int64_t(index) * op.outputs;
    fill(op.out[row], op.outputs, [&](int i, int left) { return widen(entry + i, left); });
  });
  with_number(op.type, [&](auto number) { lookup_in_words(op, index, number.bits, op.out[row]); });
}
