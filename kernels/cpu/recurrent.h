// The causal convolution and the linear recurrence, which keep a state for each sequence.
//
// A task takes one piece of one chunk's state through the chunk's tokens, one token at a time, so
// that results do not depend on where chunks are cut. It reads the whole piece before it saves any
// of it, which lets a chunk save over the state that it started from.
#pragma once
#include "rows.h"
#include "step.h"
#include "thread_pool.h"

constexpr int kConvChannels = 64, kMaxTaps = 8;  // a convolution's piece is [taps - 1, channels]
constexpr int kStrip = 16, kMaxKeyDim = 512;     // a recurrence's is [key_dim, kStrip]

INLINE float *piece_of(const Op &op, const Cache &cache, const int32_t *blocks, int piece) {
  char *block = cache.pool + blocks[op.places[2 * piece]] * cache.block_bytes;
  return reinterpret_cast<float *>(block) + op.places[2 * piece + 1];
}

// Rows lie pages apart, so the hardware does not fetch the next one by itself.
constexpr int kRowsAhead = 3;

INLINE void fetch(const float *x, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(x + i);
}

// `weights` is [taps, channels], and it and the bias are padded to whole pieces. The two sizes are
// constants in the usual cases, so that the loops over them unroll.
template <class Taps, class Width>
void convolve_piece(const Op &op, const Cache &cache, const Span &span, int piece, Taps tap_count,
                    Width channels) {
  constexpr int C = kConvChannels;
  const int taps = tap_count, width = channels;
  const int kept = taps - 1, first = piece * C, stride = round_up(op.outputs, C);
  const bool silu = op.activation == Activation::silu;
  alignas(64) float before[kMaxTaps][C] = {}, weights[kMaxTaps][C], bias[C] = {};
  if (span.source)
    std::memcpy(before, piece_of(op, cache, span.source, piece), kept * sizeof before[0]);
  for (int tap = 0; tap < taps; tap++)
    std::copy_n(static_cast<const float *>(op.weights) + tap * stride + first, C, weights[tap]);
  if (op.bias) std::copy_n(op.bias + first, C, bias);
  const Rows x = op.x;
  auto input = [&](int t) { return t < 0 ? before[kept + t] : x[span.row + t] + first; };
  for (int t = 0; t < span.length; t++) {
    float *out = op.out[span.row + t] + first;
    if (t + kRowsAhead < span.length) {
      fetch(input(t + kRowsAhead), C);
      fetch(out + kRowsAhead * op.out.stride, C);
    }
    const float *inputs[kMaxTaps] = {};
    UNROLL for (int tap = 0; tap < taps; tap++) inputs[tap] = input(t - kept + tap);
    for (int i = 0; i < width; i += kLanes) {
      const int left = width == C ? kLanes : width - i;
      vf y = load<vf>(bias + i);
      UNROLL for (int tap = 0; tap < taps; tap++)
        y = fma(widen(inputs[tap] + i, left), load<vf>(weights[tap] + i), y);
      store(out + i, silu ? activate(y, Activation::silu) : y, left);
    }
  }
  for (int s = 0; s < span.saves; s++) {
    float *to = piece_of(op, cache, span.save_blocks(s), piece);
    for (int j = 0; j < kept; j++)
      std::memcpy(to + j * C, input(span.save_after(s) - kept + j), width * sizeof(float));
  }
}

inline void convolve_piece(const Op &op, const Cache &cache, const Span &span, int piece) {
  const int width = std::min(kConvChannels, op.outputs - piece * kConvChannels);
  auto run = [&](auto... sizes) { convolve_piece(op, cache, span, piece, sizes...); };
  if (width == kConvChannels && op.taps == 4) return run(Int<4>(), Int<kConvChannels>());
  if (width == kConvChannels && op.taps == 3) return run(Int<3>(), Int<kConvChannels>());
  run(op.taps, width);
}

inline void convolve(const Op &op, const Cache &cache, const Step &step, Worker &worker) {
  constexpr int kTogether = 8;  // pieces in a task, as one is too little work when decoding
  const int pieces = ceil_div(op.outputs, kConvChannels), chunks = step.spans.size();
  worker.parallel_for(ceil_div(pieces, kTogether) * chunks, [&](int task) {
    const int first = task / chunks * kTogether;
    for (int piece = first; piece < std::min(pieces, first + kTogether); piece++)
      convolve_piece(op, cache, step.spans[task % chunks], piece);
  });
}

struct Gate {
  float decay, strength;
};

INLINE Gate gate_of(const Op &op, int row, int head) {
  const float a = op.gates[row][head] + op.bias[head];
  const float softplus = a > 20 ? a : std::log1p(std::exp(a));
  const float step = std::min(std::max(softplus, op.least_step), op.most_step);
  const float strength = op.delta ? 1 / (1 + std::exp(-op.gates[row][op.heads + head])) : step;
  return {exp(splat(-op.scales[head] * step))[0], strength};
}

constexpr int kStripVectors = kStrip / kLanes;
// Sums of alternate rows are kept apart, or each multiply would wait for the last.
constexpr int kWays = kLanes >= 16 ? 4 : kLanes >= 8 ? 2 : 1;

struct StripSum {
  vf ways[kWays][kStripVectors] = {};

  INLINE vf total(int c) const {
    vf all = ways[0][c];
    UNROLL for (int way = 1; way < kWays; way++) all += ways[way][c];
    return all;
  }
};

template <class F> INLINE void for_each_row(int64_t rows, F f) {
  constexpr int kStep = 4;
  int64_t i = 0;
  for (; i + kStep <= rows; i += kStep) UNROLL for (int j = 0; j < kStep; j++) f(i + j, j % kWays);
  UNROLL for (int j = 0; j < kStep - 1; j++)
    if (i + j < rows) f(i + j, j % kWays);
}

// What else a pass over a strip does: read it with the next token's key, or fetch the next strip.
enum class Also { nothing, recall, fetch };

// One pass decays the strip, writes a token into it, and reads it with that token's query.
template <Also ALSO>
INLINE void advance(const float *from, float *to, int rows, const float *q, const float *k,
                    const float *other, vf decay, const vf *update, vf *out, vf *recalled) {
  StripSum by_query, by_key;
  for_each_row(rows, [&](int64_t i, int way) __attribute__((always_inline)) {
    if (ALSO == Also::fetch) __builtin_prefetch(other + i * kStrip);
    const vf key = splat(k[i]), query = splat(q[i]);
    const vf next_key = ALSO == Also::recall ? splat(other[i]) : vf{};
    UNROLL for (int c = 0; c < kStripVectors; c++) {
      const int64_t at = i * kStrip + c * kLanes;
      const vf cell = fma(key, update[c], load<vf>(from + at) * decay);
      store(to + at, cell);
      by_query.ways[way][c] = fma(query, cell, by_query.ways[way][c]);
      if (ALSO == Also::recall) by_key.ways[way][c] = fma(next_key, cell, by_key.ways[way][c]);
    }
  });
  UNROLL for (int c = 0; c < kStripVectors; c++) {
    out[c] = by_query.total(c);
    recalled[c] = by_key.total(c);
  }
}

// Sums in the same order as `advance`, so a chunk's first token is like any other.
INLINE void recall(const float *state, int rows, const float *k, vf *recalled) {
  StripSum by_key;
  for_each_row(rows, [&](int64_t i, int way) __attribute__((always_inline)) {
    UNROLL for (int c = 0; c < kStripVectors; c++) {
      const vf cell = load<vf>(state + i * kStrip + c * kLanes);
      by_key.ways[way][c] = fma(splat(k[i]), cell, by_key.ways[way][c]);
    }
  });
  UNROLL for (int c = 0; c < kStripVectors; c++) recalled[c] = by_key.total(c);
}

inline void recur_strip(const Op &op, const Cache &cache, const Span &span, const Gate *gates,
                        int head, int strip) {
  const int rows = op.head_dim, piece = head * ceil_div(op.value_dim, kStrip) + strip;
  const int key_at = head / (op.heads / op.kv_heads) * rows;
  const int value_at = head * op.value_dim + strip * kStrip, left = op.value_dim - strip * kStrip;
  alignas(64) float unsaved[kMaxKeyDim * kStrip];
  const float *state = span.source ? piece_of(op, cache, span.source, piece) : unsaved;
  if (!span.source) std::memset(unsaved, 0, rows * kStrip * sizeof(float));
  const bool more = span.source && piece + 1 < op.heads * ceil_div(op.value_dim, kStrip);
  const float *next_strip = more ? piece_of(op, cache, span.source, piece + 1) : state;
  vf recalled[kStripVectors] = {}, values[kStripVectors], update[kStripVectors], out[kStripVectors];
  if (op.delta) recall(state, rows, op.y[span.row] + key_at, recalled);
  for (int t = 0, save = 0; t < span.length; t++) {
    const int row = span.row + t;
    const auto [decay, strength] = gates[t];
    UNROLL for (int c = 0; c < kStripVectors; c++) {
      values[c] = widen(op.values[row] + value_at + c * kLanes, left - c * kLanes);
      update[c] = (values[c] - recalled[c] * decay) * strength;
    }
    float *to = unsaved;
    if (save < span.saves && span.save_after(save) == t + 1)
      to = piece_of(op, cache, span.save_blocks(save++), piece);
    const float *q = op.x[row] + key_at, *k = op.y[row] + key_at, *next_k = k + op.y.stride;
    if (t + kRowsAhead < span.length) {
      fetch(q + kRowsAhead * op.x.stride, rows);
      fetch(k + kRowsAhead * op.y.stride, rows);
      fetch(op.values[row + kRowsAhead] + value_at, kStrip);
      fetch(op.out[row + kRowsAhead] + value_at, kStrip);
    }
    if (t + 1 == span.length)
      advance<Also::fetch>(state, to, rows, q, k, next_strip, splat(decay), update, out, recalled);
    else if (op.delta)
      advance<Also::recall>(state, to, rows, q, k, next_k, splat(decay), update, out, recalled);
    else
      advance<Also::nothing>(state, to, rows, q, k, nullptr, splat(decay), update, out, recalled);
    state = to;
    UNROLL for (int c = 0; c < kStripVectors; c++) {
      if (op.weights) out[c] += values[c] * static_cast<const float *>(op.weights)[head];
      store(op.out[row] + value_at + c * kLanes, out[c], left - c * kLanes);
    }
  }
}

// `scales` has each head's rate of decay, `bias` its step's bias, and `weights` its skip, if any.
inline void recur(const Op &op, const Cache &cache, const Step &step, Worker &worker) {
  worker.parallel_for(op.heads * int(step.spans.size()), [&](int task) {
    static thread_local std::vector<Gate> gates;
    const Span &span = step.spans[task / op.heads];
    const int head = task % op.heads;
    if (!span.length) return;
    gates.resize(std::max(gates.size(), size_t(span.length)));
    for (int t = 0; t < span.length; t++) gates[t] = gate_of(op, span.row + t, head);
    for (int strip = 0; strip < ceil_div(op.value_dim, kStrip); strip++)
      recur_strip(op, cache, span, gates.data(), head, strip);
  });
}
