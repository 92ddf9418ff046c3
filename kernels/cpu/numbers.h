// The kinds of weight that are multiplied as integers, and where their bits lie.
//
// A panel is made of lines of 64 bytes, and lane n of a line belongs to output n. A quad is four
// inputs, one in each byte of a lane. Going down the lines, a byte holds the codes of successive
// quads end to end, low bits first, so a code of 3, 5 or 6 bits may end in the next line.
#pragma once
#include "tile.h"

constexpr int kLine = 64;
constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101; }

template <int BITS> struct Fields {
  static constexpr int bits = BITS;
  static constexpr int run = BITS % 2 ? 8 : 4, run_lines = run * BITS / 8;  // quads in whole lines
  static constexpr uint32_t mask = in_each_byte((1 << BITS) - 1);

  static constexpr bool opens_line(int quad) { return !shift(quad) || straddles(quad); }

  // `lanes` is a vector's place in the line where quad 0 starts.
  static INLINE vi read(const char *lanes, int quad) {
    lanes += quad * BITS / 8 * kLine;
    const vu low = load<vu>(lanes) >> shift(quad);
    if (BITS == 8) return vi(low);
    if (!straddles(quad)) return vi(low & mask);
    const vu high = load<vu>(lanes + kLine) << (8 - shift(quad));
    return vi((low & below(quad)) | (high & (mask & ~below(quad))));
  }

  // `lane` has a word for each line of a run, which starts as 0.
  static INLINE void write(uint32_t *lane, int quad, uint32_t fields) {
    lane += quad * BITS / 8;
    lane[0] |= (fields & below(quad)) << shift(quad);
    if (straddles(quad)) lane[1] |= (fields & ~below(quad)) >> (8 - shift(quad));
  }

 private:
  static constexpr int shift(int quad) { return quad * BITS % 8; }
  static constexpr bool straddles(int quad) { return shift(quad) + BITS > 8; }
  // The bits of a field that its first line has room for.
  static constexpr uint32_t below(int quad) { return in_each_byte(0xff >> shift(quad)); }
};

// Each number below says:
// - `encode`: the fields of four codes as Python holds them, and `decode`: what to multiply,
//   which is `offset` too high.
// - `scale` and `zero`: those of the outputs from `lane` on, out of a block's `scale_bytes`.
// - `group`: the activations that share a scale, if the checkpoint's groups do not decide that.
// - `shares_scales`: whether a block of weights may be several such groups.

// A block ends with a line of float32 scales, each with its zero point as its low byte.
template <int BITS> struct Integer : Fields<BITS> {
  static constexpr bool is_signed = BITS == 8, has_zeros = true;
  static constexpr int offset = is_signed ? kDot8Offset : 1 << (BITS - 1), scale_bytes = kLine;
  // These widths lose less than activations in longer groups would.
  static constexpr bool shares_scales = BITS == 5 || BITS == 6;
  static constexpr int group = shares_scales ? 32 : 0;

  static INLINE uint32_t encode(uint32_t codes) {  // flipping a code's top bit adds the offset
    return is_signed ? codes : (codes & Fields<BITS>::mask) ^ in_each_byte(offset);
  }
  static INLINE vi decode(vi fields) { return fields; }
  static INLINE vf scale(const char *at, int lane) { return vf(load<vi>(at + 4 * lane) & ~0xff); }
  static INLINE vi zero(const char *at, int lane) {
    return vi(load<vu>(at + 4 * lane) << 24) >> 24;
  }
};

// Twice an E2M1 value is an integer. A block ends with a byte of scale for each output: E4M3 for
// NVFP4's 16 inputs, and an exponent for MXFP4's 32. The op's `scales` have the other factors.
template <int G> struct Fp4 : Fields<4> {
  static constexpr bool is_signed = false, has_zeros = false, shares_scales = false;
  static constexpr int offset = kFp4Offset, scale_bytes = kPanel, group = G;

  // From E4M3, whose bits 2 to 6 are 0 for zero, 12 for a half, and 14 to 19 for the other sizes.
  static INLINE uint32_t encode(uint32_t codes) {
    const uint32_t size = codes >> 2 & in_each_byte(31), ones = in_each_byte(1);
    const uint32_t nonzero = (size >> 3 | size >> 4) & ones;
    const uint32_t normal = (size >> 1 | size >> 4) & ones;
    return (size - 11 * nonzero - normal) | (codes >> 4 & in_each_byte(8));
  }
  static INLINE vi decode(vi fields) { return double_fp4(fields); }
  static INLINE vf scale(const char *at, int lane) {
    if (G == 16) return widen(reinterpret_cast<const Fp8 *>(at) + lane);
    return vf(vu(extend(reinterpret_cast<const int8_t *>(at) + lane)) << 24 >> 1);
  }
  static INLINE vi zero(const char *, int) { return vi{}; }
};

// Any narrower number as codes.h unpacks it: a byte each, with no zero point left to take off.
struct Unpacked : Fields<8> {
  static constexpr bool is_signed = false, has_zeros = false, shares_scales = false;
  static constexpr int offset = kLift, scale_bytes = kLine;

  static constexpr bool opens_line(int quad) { return quad % 2; }  // what is fetched is packed
  static INLINE vi decode(vi fields) { return fields; }
  static INLINE vf scale(const char *at, int lane) { return load<vf>(at + 4 * lane); }
  static INLINE vi zero(const char *, int) { return vi{}; }
};

// Does nothing for a type of floats.
template <class F> INLINE void with_number(Type type, F f) {
  if (type == Type::int2) f(Integer<2>());
  if (type == Type::int3) f(Integer<3>());
  if (type == Type::int4) f(Integer<4>());
  if (type == Type::int5) f(Integer<5>());
  if (type == Type::int6) f(Integer<6>());
  if (type == Type::int8) f(Integer<8>());
  if (type == Type::nvfp4) f(Fp4<16>());
  if (type == Type::mxfp4) f(Fp4<32>());
}
