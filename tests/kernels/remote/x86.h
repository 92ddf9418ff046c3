// The AVX-512 and VNNI instructions that the kernels name, lane by lane, for CPUs that lack them.
// The compiler splits all other 512-bit arithmetic by itself.
#include <immintrin.h>

#include <cmath>
#include <cstdint>

typedef signed char __v64qs __attribute__((vector_size(64)));

#define LANES(type, value) ({ type out; for (int i = 0; i < 16; i++) out[i] = (value); out; })

// Adds each run of `a * b` to its lane of `sums`.
template <class S, class A, class B> S dot(S sums, A a, B b) {
  constexpr int count = sizeof a / sizeof a[0], run = sizeof sums[0] / sizeof a[0];
  for (int i = 0; i < count; i++) sums[i / run] += a[i] * b[i];
  return sums;
}
inline __v64qi magnitudes(__v64qi x) { return x < 0 ? -x : x; }
inline __v64qi shuffle(__v64qi table, __v64qi index) {  // of indices under 16
  for (int i = 0; i < 64; i++) index[i] = table[i / 16 * 16 + index[i]];
  return index;
}
#define _mm512_shuffle_epi8(table, index) shuffle(__v64qi(table), __v64qi(index))
#define _mm512_dpbusd_epi32(sums, a, b) dot(__v16si(sums), __v64qu(a), __v64qs(b))
#define _mm512_dpwssd_epi32(sums, a, b) dot(__v16si(sums), __v32hi(a), __v32hi(b))
#define _mm256_dpbusd_avx_epi32(sums, a, b) dot(__v8si(sums), __v32qu(a), __v32qs(b))
#define _mm256_dpwssd_avx_epi32(sums, a, b) dot(__v8si(sums), __v16hi(a), __v16hi(b))
#define _mm512_maddubs_epi16(a, b) dot(__v32hi{}, __v64qu(a), __v64qs(b))
#define _mm512_madd_epi16(a, b) dot(__v16si{}, __v32hi(a), __v32hi(b))
#define _mm512_abs_epi8(x) magnitudes(__v64qi(x))
#define PIN(sums)  // there is no register to hold it
#define _mm512_fmadd_ps(a, b, c) LANES(__v16sf, std::fma(a[i], b[i], c[i]))
#define _mm512_cvtph_ps(x) LANES(__v16sf, _cvtsh_ss(__v16hu(x)[i]))
#define _mm512_cvtepi8_epi32(x) LANES(__v16si, __v16qs(x)[i])
#define _mm512_cvtepu16_epi32(x) LANES(__v16si, __v16hu(x)[i])
#define _mm512_cvtepi32_epi8(x) LANES(__v16qs, int8_t(__v16si(x)[i]))
