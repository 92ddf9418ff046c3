// The paged KV cache: its layout, and writing to it.
//
// A block holds [layer][KV head] slots, for the layers of one group. A slot is the keys as one
// panel, [dim][16 tokens]; then the values as a panel for each 16 dims, [16 tokens][16 dims]; then,
// in int8, each token's two scales. Latent attention has one slot: the latent and then the shared
// key, both laid out as values are, and the same scales.
#pragma once
#include "step.h"
#include "thread_pool.h"
#include "tile.h"

constexpr int kMaxHeadDim = 512;
static_assert(kBlock == kPanel, "a block of keys is one panel");

template <class T> struct Slot {
  char *start;
  int dims;  // head_dim, padded to whole panels

  Slot(const Op &op, const Cache &cache, int head, int block)
      : start(cache.pool + block * cache.block_bytes + op.cache_offset + head * op.head_bytes),
        dims(round_up(op.head_dim, kPanel)) {}

  T *keys() const { return reinterpret_cast<T *>(start); }
  T *values() const { return keys() + dims * kBlock; }
  float *key_scales() const { return reinterpret_cast<float *>(values() + dims * kBlock); }
  float *value_scales() const { return key_scales() + kBlock; }
};

template <class T> struct LatentSlot {
  T *codes;
  int key, dims;  // where the key starts and ends, each part being padded to whole panels

  LatentSlot(const Op &op, const Cache &cache, int block)
      : codes(reinterpret_cast<T *>(cache.pool + block * cache.block_bytes + op.cache_offset)),
        key(round_up(op.latent, kPanel)), dims(key + round_up(op.head_dim - op.latent, kPanel)) {}

  T *at(size_t token, size_t d) const {
    return codes + (d / kPanel * kBlock + token) * kPanel + d % kPanel;
  }
  float *scales(bool of_key) const {
    return reinterpret_cast<float *>(at(0, dims)) + of_key * kBlock;
  }
};

template <class F> INLINE void with_cache_type(Type type, F f) {
  type == Type::f16 ? f(Half()) : type == Type::fp8 ? f(Fp8()) : f(int8_t());
}

// Copies one head, turned by RoPE if the op has a table.
inline void rotate(const Op &op, const float *x, int head_dim, int position, float *out) {
  const int half = op.rotary_width / 2;
  const float *cos = op.rotary + int64_t(position) * op.rotary_width, *sin = cos + half;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    vf a = widen(x + i, left), b = widen(x + half + i, left);
    vf c = widen(cos + i, left), s = widen(sin + i, left);
    store(out + i, a * c - b * s, left);
    store(out + half + i, b * c + a * s, left);
  }
  std::copy(x + 2 * half, x + head_dim, out + 2 * half);
}

// Stores one head, saturating, with the dims of a panel `stride` apart. Returns its scale.
template <class T> INLINE float put(const float *x, int dims, float scale, T *to, int stride) {
  if constexpr (std::is_same_v<T, int8_t>) scale = scale_for(x, dims, 127);
  for (int d = 0; d < round_up(dims, kPanel); d += kLanes) {
    vf v = d < dims ? widen(x + d, dims - d) : vf{};
    vi bits = std::is_same_v<T, Half>  ? encode<16, 10, 15>(v, kHalfMax)
              : std::is_same_v<T, Fp8> ? encode<8, 3, 7>(v / scale, kFp8Max)
                                       : to_int8(v / scale);
    using Word = std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>;
    T *lanes = to + d / kPanel * kPanel * kBlock + d % kPanel * stride;
    UNROLL for (int i = 0; i < kLanes; i++) store(lanes + i * stride, Word(bits[i]));
  }
  return scale;
}

template <class T> void cache_head(const Op &op, const Cache &cache, int row, Row at, int head) {
  const int dims = op.head_dim, token = at.position % kBlock;
  const Slot<T> slot(op, cache, head, at.tables[op.table].at(at.position));
  float key[kMaxHeadDim];
  rotate(op, op.x[row] + head * dims, dims, at.position, key);
  float k_scale = put(key, dims, op.k_scale, slot.keys() + token, kBlock);
  float v_scale = put(op.y[row] + head * dims, dims, op.v_scale, slot.values() + token * kPanel, 1);
  if constexpr (std::is_same_v<T, int8_t>) {
    slot.key_scales()[token] = k_scale;
    slot.value_scales()[token] = v_scale;
  }
}

template <class T> void cache_latent(const Op &op, const Cache &cache, int row, Row at) {
  const int turned = op.head_dim - op.latent, token = at.position % kBlock;
  const LatentSlot<T> slot(op, cache, at.tables[op.table].at(at.position));
  float key[kMaxHeadDim];
  rotate(op, op.x[row], turned, at.position, key);
  float latent_scale = put(op.y[row], op.latent, op.k_scale, slot.at(token, 0), 1);
  float key_scale = put(key, turned, op.v_scale, slot.at(token, slot.key), 1);
  if constexpr (std::is_same_v<T, int8_t>) {
    slot.scales(false)[token] = latent_scale;
    slot.scales(true)[token] = key_scale;
  }
}

inline void write_cache(const Op &op, const Cache &cache, const Step &step, Worker &worker) {
  constexpr int kRun = 64;  // neighbouring tokens share cache lines, so one thread takes them
  const int rows = int(step.rows.size()), runs = ceil_div(rows, kRun);
  worker.parallel_for(op.kv_heads * runs, [&](int task) {
    const int first = task % runs * kRun;
    with_cache_type(cache.type, [&](auto type) {
      for (int row = first; row < std::min(rows, first + kRun); row++) {
        if (op.latent) cache_latent<decltype(type)>(op, cache, row, step.rows[row]);
        else cache_head<decltype(type)>(op, cache, row, step.rows[row], task / runs);
      }
    });
  });
}
