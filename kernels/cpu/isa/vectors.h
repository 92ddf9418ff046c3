// The vectors of `kLanes` words, which a build sets before it includes this.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifndef INLINE  // the tests' emulated and sanitized builds would take minutes to compile with these
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

using vf = float __attribute__((vector_size(4 * kLanes)));
using vi = int32_t __attribute__((vector_size(4 * kLanes)));
using vu = uint32_t __attribute__((vector_size(4 * kLanes)));
using vi8 = int8_t __attribute__((vector_size(4 * kLanes)));
using vi16 = int16_t __attribute__((vector_size(4 * kLanes)));
using vu16 = uint16_t __attribute__((vector_size(4 * kLanes)));

struct Half { uint16_t bits; };
struct Bf16 { uint16_t bits; };
struct Fp8 { uint8_t bits; };
// E4M3's bits, moved into a half, read as its value over this. Callers fold it into their scale.
constexpr float kFp8Gain = 256;

template <class V> INLINE V load(const void *from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class V> INLINE void store(void *to, V v) { std::memcpy(to, &v, sizeof v); }

INLINE vf splat(float x) { return x - vf{}; }
INLINE vi splat(int32_t x) { return x - vi{}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf max(vf a, vf b) { return a > b ? a : b; }
INLINE vf min(vf a, vf b) { return a < b ? a : b; }
INLINE vf abs(vf x) { return vf(vi(x) & INT32_MAX); }

// Keeps a sum in order and in its register, or the compiler reorders the additions and spills.
#ifndef PIN
#define PIN(sums) __asm__("" : "+v"(sums))
#endif

constexpr int kLift = 63;  // keeps a code of up to 6 bits minus its zero point unsigned
constexpr int kFp4Offset = kWideSums ? kLift : 12;

template <int OFFSET> INLINE vi fp4_table() {  // once for each 16 bytes
  constexpr int8_t sizes[] = {0, 1, 2, 3, 4, 6, 8, 12};
  vi8 table = {};
  _Pragma("GCC unroll 64") for (int i = 0; i < 4 * kLanes; i++)
    table[i] = OFFSET + (i & 8 ? -sizes[i % 8] : sizes[i % 8]);
  return vi(table);
}
