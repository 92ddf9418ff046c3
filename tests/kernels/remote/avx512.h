// The AVX-512 instructions that the kernels name, lane by lane, for CPUs that lack them.
// The compiler splits all other 512-bit arithmetic by itself.
#include <immintrin.h>

#include <cmath>
#include <cstdint>

#define LANES(type, value) ({ type out; for (int i = 0; i < 16; i++) out[i] = (value); out; })

inline __v16si dpbusd(__v16si sums, __v64qu a, __v64qi b) {
  for (int i = 0; i < 64; i++) sums[i / 4] += a[i] * b[i];
  return sums;
}
inline __v64qi shuffle(__v64qi table, __v64qi index) {  // of indices under 16
  for (int i = 0; i < 64; i++) index[i] = table[i / 16 * 16 + index[i]];
  return index;
}
#define _mm512_shuffle_epi8(table, index) shuffle(__v64qi(table), __v64qi(index))
#define _mm512_dpbusd_epi32(sums, a, b) dpbusd(__v16si(sums), __v64qu(a), __v64qi(b))
#define _mm512_fmadd_ps(a, b, c) LANES(__v16sf, std::fma(a[i], b[i], c[i]))
#define _mm512_cvtph_ps(x) LANES(__v16sf, _cvtsh_ss(__v16hu(x)[i]))
#define _mm512_cvtepi8_epi32(x) LANES(__v16si, __v16qs(x)[i])
#define _mm512_cvtepu16_epi32(x) LANES(__v16si, __v16hu(x)[i])
#define _mm512_cvtepi32_epi8(x) LANES(__v16qs, int8_t(__v16si(x)[i]))
