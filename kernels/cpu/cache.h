// The paged KV cache: its layout, and writing to it.
//
// A block holds [layer][KV head] slots, for the layers of one group. A slot is the keys as one
// panel, [dim][16 tokens]; then the values as a panel for each 16 dims, [16 tokens][16 dims]; then,
// in int8 and int16, each token's two scales. In int16, two successive rows of a panel are
// interleaved, so that a lane holds a pair. Latent attention has one slot: the latent and then the
// shared key, both laid out as values are, and the same scales. It has no int16.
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

template <class F> INLINE void with_head_type(Type type, F f) {
  type == Type::int16 ? f(int16_t()) : with_cache_type(type, f);
}

// Asks for a row's channels, which another thread has often just written.
INLINE void prefetch_floats(const float *x, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(x + i);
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

// Keys are scaled by their length, as queries will be, and values by their largest.
inline void put_pairs(const Slot<int16_t> &slot, const float *key, const float *value, int dims,
                      int token) {
  const float k_scale = slot.key_scales()[token] = int16_scale(key, dims);
  const float v_scale = slot.value_scales()[token] = scale_for(value, dims, kInt16Length);
  for (int d = 0; d < slot.dims; d += kLanes) {
    int16_t k[kLanes], v[kLanes];
    store_int16(k, d < dims ? widen(key + d, dims - d) / k_scale : vf{});
    store_int16(v, d < dims ? widen(value + d, dims - d) / v_scale : vf{});
    int16_t *lanes = slot.values() + d / kPanel * kPanel * kBlock + token / 2 * 2 * kPanel;
    UNROLL for (int i = 0; i < kLanes; i += 2)
      store(slot.keys() + (d + i) * kBlock + 2 * token, load<int32_t>(k + i));
    UNROLL for (int i = 0; i < kLanes; i++) lanes[2 * (d % kPanel + i) + token % 2] = v[i];
  }
}

template <class T> void cache_head(const Op &op, const Cache &cache, int row, Row at, int head) {
  const int dims = op.head_dim, token = at.position % kBlock;
  const Slot<T> slot(op, cache, head, at.tables[op.table].at(at.position));
  float key[kMaxHeadDim];
  rotate(op, op.x[row] + head * dims, dims, at.position, key);
  const float *value = op.y[row] + head * dims;
  if constexpr (std::is_same_v<T, int16_t>) {
    put_pairs(slot, key, value, dims, token);
  } else {
    const float k_scale = put(key, dims, op.k_scale, slot.keys() + token, kBlock);
    const float v_scale = put(value, dims, op.v_scale, slot.values() + token * kPanel, 1);
    if constexpr (std::is_same_v<T, int8_t>) {
      slot.key_scales()[token] = k_scale;
      slot.value_scales()[token] = v_scale;
    }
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
    const int first = task % runs * kRun, last = std::min(rows, first + kRun), head = task / runs;
    if (op.latent)
      return with_cache_type(cache.type, [&](auto type) {
        for (int row = first; row < last; row++)
          cache_latent<decltype(type)>(op, cache, row, step.rows[row]);
      });
    with_head_type(cache.type, [&](auto type) {
      for (int row = first; row < last; row++) {
        for (const Rows &each : {op.x, op.y})
          prefetch_floats(each[std::min(row + 4, last - 1)] + head * op.head_dim, op.head_dim);
        cache_head<decltype(type)>(op, cache, row, step.rows[row], head);
      }
    });
  });
}
