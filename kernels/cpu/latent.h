// Latent attention over the paged cache: all heads read one vector a token, as key and as value.
//
// It is cached once, in the layout of values. So scores have queries in their lanes, where
// attention.h has tokens, and so many queries share a token that it pays to widen it into L1 first.
// Segments are at fixed positions and merged in order, as they are there.
#pragma once
#include <memory>

#include "attention.h"

constexpr int kLatentSegment = 128;  // a strip of so many tokens and their weights fit L1
// The columns of a register tile.
constexpr int kWideVectors = kFloatSums / kRows, kWide = kWideVectors * kLanes;
static_assert(kLatentQueries % kWide == 0 && kBlock % kRows == 0);

// sums[r][v] is the sum over k of a[r * a_row + k * a_step] times vector v of b[k].
template <int VECTORS>
INLINE void multiply_wide(const float *a, int a_row, int a_step, const float *b, int depth,
                          vf (&sums)[kRows][VECTORS]) {
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = vf{};
  _Pragma("GCC unroll 2") for (int k = 0; k < depth; k++, a += a_step, b += kWide) {
    vf w[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) w[v] = load<vf>(b + v * kLanes);
    UNROLL for (int r = 0; r < kRows; r++) {
      const vf x = splat(a[r * a_row]);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(x, w[v], sums[r][v]);
    }
  }
}

// Up to kLatentQueries of one chunk. It is too large for some systems' stacks.
class LatentTile {
 public:
  static LatentTile &of_this_thread() {
    static thread_local std::unique_ptr<LatentTile> tile = std::make_unique<LatentTile>();
    return *tile;
  }

  static int segments(const Op &op, const Step &step, Queries tile) {
    return step.rows[(tile.first + tile.count - 1) / op.heads].position / kLatentSegment + 1;
  }

  void load_queries(const Op &op, const Step &step, Queries tile) {
    const int turned = op.head_dim - op.latent, key = round_up(op.latent, kPanel);
    op_ = &op;
    count_ = tile.count;
    dims_ = key + round_up(turned, kPanel);
    table_ = step.rows[tile.first / op.heads].tables[op.table];
    float *query = widened_[0];
    std::fill_n(query, dims_, 0.0f);
    for (int i = 0; i < round_up(count_, kLanes); i++) {
      const int own = tile.first + std::min(i, count_ - 1);  // spare lanes repeat the last
      const int row = own / op.heads, head = own % op.heads, position = step.rows[row].position;
      ends_[i] = position + 1;
      std::copy_n(op.y[row] + head * op.latent, op.latent, query);
      rotate(op, op.x[row] + head * turned, turned, position, query + key);
      float *lane = queries_of(i);
      for (int d = 0; d < dims_; d++) lane[d * kWide] = query[d];
    }
  }

  void attend(const Cache &cache, int segment, Partial *partials) {
    cache_ = &cache;
    base_ = segment * kLatentSegment;
    tokens_ = std::min(ends_[count_ - 1] - base_, kLatentSegment);
    with_cache_type(cache.type, [&](auto type) {
      score<decltype(type)>();
      for (int first = 0; first < count_; first += kLanes) softmax(first, partials);
      mix<decltype(type)>(partials);
    });
  }

  Partial own[kLatentQueries], whole[kLatentQueries];

 private:
  static constexpr int kDims = 2 * kMaxHeadDim, kTokenStride = kDims + 16;

  float *queries_of(int i) { return queries_ + i / kWide * kWide * dims_ + i % kWide; }

  template <class T> INLINE LatentSlot<T> slot(int token) const {
    return {*op_, *cache_, table_.at(std::min(base_ + token, ends_[count_ - 1] - 1))};
  }

  template <class T> static INLINE vf widen_scaled(const T *codes, float scale) {
    return std::is_same_v<T, Half> ? widen(codes) : widen(codes) * scale;
  }

  template <class T> INLINE float scale_of(const LatentSlot<T> &slot, int token, bool key) const {
    if (std::is_same_v<T, int8_t>) return slot.scales(key)[token];
    return (key ? op_->v_scale : op_->k_scale) * kFp8Gain;
  }

  // Tokens past the end may hold anything. Their scores are never read.
  template <class T> void score() {
    for (int first = 0; first < tokens_; first += kRows) {
      const LatentSlot<T> block = slot<T>(first);
      for (int r = 0, token = first % kBlock; r < kRows; r++, token++)
        for (bool key : {false, true}) {
          const float scale = scale_of(block, token, key);
          for (int d = key ? block.key : 0; d < (key ? block.dims : block.key); d += kPanel)
            UNROLL for (int i = 0; i < kPanel; i += kLanes)
              store(widened_[r] + d + i, widen_scaled(block.at(token, d) + i, scale));
        }
      const T *next = slot<T>(first + kBlock).codes + first % kBlock * dims_;
      for (int i = 0; i < kRows * dims_; i += 64 / sizeof(T))
        prefetch(reinterpret_cast<const char *>(next + i));
      for (int query = 0; query < count_; query += kWide)
        with_rows<kWideVectors>(ceil_div(count_ - query, kLanes), [&](auto vectors) {
          constexpr int V = vectors;
          vf sums[kRows][V];
          multiply_wide(widened_[0], kTokenStride, 1, queries_of(query), dims_, sums);
          UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < V; v++)
            store(scores_[first + r] + query + v * kLanes, sums[r][v]);
        });
    }
  }

  void softmax(int first, Partial *partials) {
    const vi seen = load<vi>(ends_ + first) - base_;
    const float scale = op_->scale;
    vf top = splat(-1e38f), total = {};
    for (int token = 0; token < tokens_; token++) {
      const vf scores = token < seen ? load<vf>(scores_[token] + first) * scale : splat(-INFINITY);
      store(scores_[token] + first, scores);
      top = max(top, scores);
    }
    for (int token = 0; token < tokens_; token++) {
      const vf weights = exp(load<vf>(scores_[token] + first) - top);
      store(scores_[token] + first, weights);
      total += weights;
    }
    for (int i = 0; i < std::min(kLanes, count_ - first); i++) {
      partials[first + i].top = top[i];
      partials[first + i].total = total[i];
    }
  }

  template <class T> void mix(Partial *partials) {
    for (int d = 0, latent = op_->latent; d < latent; d += kWide)
      with_rows<kWideVectors>(ceil_div(latent - d, kLanes), [&](auto vectors) {
        constexpr int V = vectors;
        for (int first = 0; first < tokens_; first += kBlock) {
          const LatentSlot<T> block = slot<T>(first);
          float scales[kBlock];
          for (int i = 0; i < kBlock; i++) scales[i] = scale_of(block, i, false);
          for (int v = 0; v < V; v++) {
            const T *from = block.at(0, d + v * kLanes);
            float *to = strip_[first] + v * kLanes;
            UNROLL for (int i = 0; i < kBlock; i++)
              store(to + i * kWide, widen_scaled(from + i * kPanel, scales[i]));
          }
        }
        for (int query = 0; query < count_; query += kRows) {
          vf sums[kRows][V];
          multiply_wide(scores_[0] + query, 1, kLatentQueries, strip_[0], tokens_, sums);
          UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < V; v++)
            store(partials[query + r].values + d + v * kLanes, sums[r][v]);
        }
      });
  }

  const Op *op_;
  const Cache *cache_;
  Table table_;
  int count_, dims_;
  int base_, tokens_;         // the segment's start, and how many of its tokens any query sees
  int ends_[kLatentQueries];  // of the positions that each query sees
  alignas(64) float queries_[kLatentQueries * kDims];  // panels of [dims][kWide queries]
  alignas(64) float scores_[kLatentSegment][kLatentQueries];
  alignas(64) float widened_[kRows][kTokenStride], strip_[kLatentSegment][kWide];
};

// With too few tiles to keep every thread busy, so many segments of each are shared out at a time.
inline int latent_wave(const Op &op, const Step &step, int threads) {
  const int tiles = int(step.tiles(op).size());
  return threads > 1 && tiles && tiles < 4 * threads ? ceil_div(8 * threads, tiles) : 0;
}

// Each tile has room for its segments so far, merged, and for a wave.
inline size_t latent_partials(const Op &op, const Step &step, int threads) {
  const int wave = latent_wave(op, step, threads);
  return wave ? step.tiles(op).size() * (wave + 1) * kLatentQueries : 0;
}

inline void finish_latent(const Op &op, int query, const Partial &whole) {
  const float scale = 1 / whole.total;
  fill(op.out[query / op.heads] + query % op.heads * op.latent, op.latent,
       [&](int d, int) { return load<vf>(whole.values + d) * scale; });
}

inline void attend_in_waves(const Op &op, const Cache &cache, const Step &step, int wave,
                            Partial *spread, Worker &worker) {
  constexpr int kGroups = kLatentQueries / kRows;  // tasks that merge a tile
  const std::vector<Queries> &tiles = step.tiles(op);
  auto place = [&](int tile, int i) { return spread + (tile * (wave + 1) + i) * kLatentQueries; };
  auto segments = [&](Queries tile) { return LatentTile::segments(op, step, tile); };
  LatentTile &mine = LatentTile::of_this_thread();
  int loaded = -1, longest = 0;
  for (Queries tile : tiles) longest = std::max(longest, segments(tile));
  for (int first = 0; first < longest; first += wave) {
    const int length = std::min(wave, longest - first);
    worker.parallel_for(int(tiles.size()) * length, [&](int task) {
      const int tile = task / length, i = task % length;
      if (first + i >= segments(tiles[tile])) return;
      if (loaded != tile) mine.load_queries(op, step, tiles[loaded = tile]);
      mine.attend(cache, first + i, place(tile, 1 + i));
    });
    worker.parallel_for(int(tiles.size()) * kGroups, [&](int task) {
      const int tile = task / kGroups, start = task % kGroups * kRows;
      const int left = segments(tiles[tile]) - first;
      for (int q = start; left > 0 && q < std::min(start + kRows, tiles[tile].count); q++) {
        Partial &whole = place(tile, 0)[q];
        if (!first) whole.total = 0;
        for (int i = 1; i <= std::min(left, wave); i++) whole.merge(place(tile, i)[q], op.latent);
        if (left <= wave) finish_latent(op, tiles[tile].first + q, whole);
      }
    });
  }
}

// `spread` has room for `latent_partials`.
inline void attend_latent(const Op &op, const Cache &cache, const Step &step, Partial *spread,
                          Worker &worker) {
  if (const int wave = latent_wave(op, step, worker.threads()))
    return attend_in_waves(op, cache, step, wave, spread, worker);
  worker.parallel_for(int(step.tiles(op).size()), [&](int task) {
    const Queries tile = step.tiles(op)[task];
    LatentTile &mine = LatentTile::of_this_thread();
    mine.load_queries(op, step, tile);
    for (int q = 0; q < tile.count; q++) mine.whole[q].total = 0;
    for (int segment = 0; segment < LatentTile::segments(op, step, tile); segment++) {
      mine.attend(cache, segment, mine.own);
      for (int q = 0; q < tile.count; q++) mine.whole[q].merge(mine.own[q], op.latent);
    }
    for (int q = 0; q < tile.count; q++) finish_latent(op, tile.first + q, mine.whole[q]);
  });
}
