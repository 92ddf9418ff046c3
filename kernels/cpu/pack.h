// Writes the layout that codes.h reads. In torch this took most of a model's start-up.
#pragma once
#include "numbers.h"

// `rows` points at the codes of each output in turn, or is null for padding, which stays 0.
// `scales` is the end of every block, in the order in which they are written.
template <class Number>
void pack_panel(int64_t panel, const int8_t *const *rows, int blocks, int block, const char *scales,
                char *out) {
  const int code_bytes = block * Number::bits / 32 * kLine;
  const int bytes = code_bytes + Number::scale_bytes;
  rows += panel * kPanel;
  scales += panel * blocks * Number::scale_bytes;
  out += panel * blocks * bytes;
  for (int i = 0; i < blocks; i++, scales += Number::scale_bytes, out += bytes) {
    for (int lane = 0; lane < kPanel; lane++) {
      if (!rows[lane]) continue;
      const int8_t *codes = rows[lane] + i * block;
      for (int at = 4 * lane; at < code_bytes;) {
        uint32_t words[Number::run_lines] = {};
        UNROLL for (int quad = 0; quad < Number::run; quad++, codes += 4)
          Number::write(words, quad, Number::encode(load<uint32_t>(codes)));
        UNROLL for (int line = 0; line < Number::run_lines; line++, at += kLine)
          store(out + at, words[line]);
      }
    }
    std::copy_n(scales, Number::scale_bytes, out + code_bytes);
  }
}
