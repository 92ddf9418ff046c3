// Writes the layout that codes.h reads. In torch this took most of a model's start-up.
#pragma once
#include "tile.h"

// `rows` points at the signed codes of each output in turn, or is null for padding, which stays 0.
// `last` is the last line of every group, in the order in which they are written.
inline void pack_panel(const int8_t *const *rows, int groups, int group, int bits,
                       const uint32_t *last, uint32_t *out) {
  const int inputs_a_line = 32 / bits, lines = group / inputs_a_line;
  for (int g = 0; g < groups; g++, last += kPanel, out += (lines + 1) * kPanel) {
    for (int lane = 0; lane < kPanel; lane++) {
      if (!rows[lane]) continue;
      const int8_t *codes = rows[lane] + g * group;
      for (int line = 0; line < lines; line++, codes += inputs_a_line) {
        uint32_t word = load<uint32_t>(codes);
        if (bits == 4)  // flipping a signed nibble's top bit adds 8
          word = ((word & 0x0f0f0f0f) | (load<uint32_t>(codes + 4) & 0x0f0f0f0f) << 4) ^ 0x88888888;
        out[line * kPanel + lane] = word;
      }
    }
    std::copy_n(last, kPanel, out + lines * kPanel);
  }
}
