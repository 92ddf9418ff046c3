// Tiled attention over the paged cache.
//
// A sequence is cut into segments at fixed positions. Each has a softmax of its own, and they are
// merged in order. So the result is the same to the bit whether one thread takes a query's segments
// or several do, and whichever queries share its tile.
#pragma once
#include "cache.h"

// One query's attention over some tokens, before the division by `total`.
struct Partial {
  float top, total;  // the highest score, and the sum of exp(score - top); 0 for no tokens
  alignas(64) float values[kMaxHeadDim];

  void merge(const Partial &next, int dims) {
    if (next.total == 0) return;
    if (total == 0) {
      top = next.top;
      total = next.total;
      std::copy(next.values, next.values + round_up(dims, kLanes), values);
      return;
    }
    const float higher = std::max(top, next.top);
    const vf mine = exp(splat(top - higher)), theirs = exp(splat(next.top - higher));
    for (int d = 0; d < dims; d += kLanes)
      store(values + d, load<vf>(values + d) * mine + load<vf>(next.values + d) * theirs);
    total = total * mine[0] + next.total * theirs[0];
    top = higher;
  }
};
constexpr int64_t kPartialStride = sizeof(Partial) / sizeof(float);
constexpr int kQueryStride = kMaxHeadDim + 16;  // a line more keeps queries in different cache sets

template <class T, int ROWS> class Tile {
 public:
  // Tasks go through the step's tiles for one KV head, then for the next.
  Tile(const Op &op, const Cache &cache, const Step &step, int task) : op_(op), cache_(cache) {
    const int per_kv = op.heads / op.kv_heads, dims = op.head_dim;
    const int tiles = int(step.tiles(op).size()), first = step.tiles(op)[task % tiles].first;
    own_ = sequence(step, task);
    following_ = sequence(step, std::min(task + 1, tiles * op.kv_heads - 1));
    const float scale = op.scale * (std::is_same_v<T, Fp8> ? op.k_scale * kFp8Gain : 1);
    for (int r = 0; r < ROWS; r++) {
      const int row = (first + r) / per_kv;
      const int column = (own_.head * per_kv + (first + r) % per_kv) * dims;
      const int position = step.rows[row].position;
      begin_[r] = oldest_seen(op, position);
      end_[r] = position + 1;
      out_[r] = op.out[row] + column;
      heads_[r] = column / dims;
      rotate(op, op.x[row] + column, dims, position, queries_[r]);
      float factor = scale;
      if (op.query_interval)
        factor *= 1 + op.query_beta * std::log1p(float(position / op.query_interval));
      for (int d = 0; d < dims; d++) queries_[r][d] *= factor;
    }
  }

  int first_segment() const { return begin_[0] / kSegment; }
  int segments() const { return ceil_div(end_[ROWS - 1], kSegment); }

  // A sink is a first token whose value is zero.
  void start(Partial *partials) const {
    for (int r = 0; r < ROWS; r++) {
      partials[r].total = op_.sinks ? 1 : 0;
      if (!op_.sinks) continue;
      partials[r].top = op_.sinks[heads_[r]];
      std::fill_n(partials[r].values, round_up(op_.head_dim, kLanes), 0.0f);
    }
  }

  void attend(int segment, Partial *partials) {
    base_ = segment * kSegment;
    first_ = std::max(begin_[0] - base_, 0);
    last_ = std::min(end_[ROWS - 1] - base_, kSegment);
    score();
    for (int r = 0; r < ROWS; r++) softmax(r, partials[r]);
    const int panels = ceil_div(op_.head_dim, kPanel);
    int panel = 0;
    for (; panel + PANELS <= panels; panel += PANELS) mix<PANELS>(panel, partials);
    for (; panel < panels; panel++) mix<1>(panel, partials);
  }

  void finish(const Partial *partials) const {
    for (int r = 0; r < ROWS; r++) {
      const float *values = partials[r].values;
      const float scale = (std::is_same_v<T, Fp8> ? op_.v_scale * kFp8Gain : 1) / partials[r].total;
      fill(out_[r], op_.head_dim, [&](int d, int) { return load<vf>(values + d) * scale; });
    }
  }

 private:
  static constexpr int PANELS = panels_for(ROWS, kFloatSums), kLine = kPanel * sizeof(T);
  static constexpr bool kScaled = std::is_same_v<T, int8_t>;

  struct Sequence {
    Table table;
    int head, last;
  };

  Sequence sequence(const Step &step, int task) const {
    const int tiles = int(step.tiles(op_).size()), per_kv = op_.heads / op_.kv_heads;
    const Queries queries = step.tiles(op_)[task % tiles];
    const Row &row = step.rows[(queries.first + queries.count - 1) / per_kv];
    return {row.tables[op_.table], task / tiles, row.position};
  }

  // Outside the blocks that a sequence holds this is the nearest of them, which is masked later.
  INLINE Slot<T> slot(const Sequence &in, int position) const {
    return {op_, cache_, in.head, in.table.at(std::min(position, in.last))};
  }
  INLINE Slot<T> slot(int token) const { return slot(own_, base_ + token); }

  // Reading keys fetches the values that `mix` needs, which fetches the keys that come next.
  void score() {
    for (int token = first_ / kBlockN * kBlockN; token < last_; token += PANELS * kBlock) {
      Panels<PANELS> panels;
      panels.step = kLine;
      for (int p = 0; p < PANELS; p++) {
        const Slot<T> block = slot(token + p * kBlock);
        panels.now[p] = block.start;
        panels.next[p] = reinterpret_cast<const char *>(block.values());
      }
      Sums<ROWS, PANELS> sums;
      sums.template add<T>(queries_[0], kQueryStride, panels, 0, op_.head_dim);
      sums.write(scores_[0] + token, kSegment);
    }
  }

  // Slots past the end may hold anything, NaN included, so masks select and never multiply.
  void softmax(int r, Partial &partial) {
    auto visible = [&](int token) {
      vi position = lane_index() + (base_ + token);
      return (position >= begin_[r]) & (position < end_[r]);
    };
    const int first = first_ / kLanes * kLanes;
    const float cap = op_.cap;
    vf top = splat(-INFINITY), total = {};
    for (int token = first; token < last_; token += kLanes) {
      vf scores = load<vf>(scores_[r] + token);
      if constexpr (kScaled) scores *= load<vf>(slot(token).key_scales() + token % kBlock);
      if (cap) scores = soft_cap(scores, cap);
      scores = visible(token) ? scores : splat(-INFINITY);
      store(scores_[r] + token, scores);
      top = max(top, scores);
    }
    partial.top = std::max(largest(top), -1e38f);
    for (int token = first; token < last_; token += kLanes) {
      vf weights = exp(load<vf>(scores_[r] + token) - partial.top);
      total += weights;
      if constexpr (kScaled) {
        weights *= load<vf>(slot(token).value_scales() + token % kBlock);
        weights = visible(token) ? weights : vf{};
      }
      store(scores_[r] + token, weights);
    }
    partial.total = sum(total);
  }

  template <int COUNT> void mix(int panel, Partial *partials) const {
    Sums<ROWS, COUNT> sums;
    for (int token = first_ / kBlock * kBlock; token < last_; token += kBlock) {
      const char *values = reinterpret_cast<const char *>(slot(token).values());
      const bool final = base_ + kSegment > own_.last;
      const char *later_keys = (final ? slot(following_, token) : slot(token + kSegment)).start;
      Panels<COUNT> panels;
      panels.step = kLine;
      for (int p = 0; p < COUNT; p++) {
        panels.now[p] = values + (panel + p) * kBlock * kLine;
        panels.next[p] = later_keys + (panel + p) * kBlock * kLine;
      }
      const int from = std::max(first_ - token, 0), to = std::min(last_ - token, kBlock);
      if (to - from == kBlock)  // the usual case, with bounds that the compiler knows
        sums.template add<T>(scores_[0] + token, kSegment, panels, 0, kBlock);
      else
        sums.template add<T>(scores_[0] + token, kSegment, panels, from, to);
    }
    sums.write(partials->values + panel * kPanel, kPartialStride);
  }

  const Op &op_;
  const Cache &cache_;
  Sequence own_, following_;
  int begin_[ROWS], end_[ROWS];  // the positions that each query sees
  int base_, first_, last_;      // the segment's start, and the tokens in it that any query sees
  int heads_[ROWS];
  float *out_[ROWS];
  alignas(64) float queries_[ROWS][kQueryStride], scores_[ROWS][kSegment];
};

// With too few tiles to keep every thread busy, their segments are shared out too.
inline size_t spread_partials(const Op &op, const Step &step, int threads) {
  const size_t tasks = step.tiles(op).size() * op.kv_heads;
  const bool spread = threads > 1 && step.segments > 1 && tasks < size_t(8 * threads);
  return spread ? tasks * step.segments * kRows : 0;
}

// `spread` has room for `spread_partials`.
inline void attend(const Op &op, const Cache &cache, const Step &step, Partial *spread,
                   Worker &worker) {
  const int tiles = int(step.tiles(op).size()), tasks = tiles * op.kv_heads;
  auto with_tile = [&](int task, auto f) {
    const Queries queries = step.tiles(op)[task % tiles];
    with_cache_type(cache.type, [&](auto type) {
      with_rows(queries.count, [&](auto rows) {
        Tile<decltype(type), decltype(rows)::value> tile(op, cache, step, task);
        f(tile, queries.count);
      });
    });
  };
  if (!spread_partials(op, step, worker.threads())) spread = nullptr;
  if (spread)
    worker.parallel_for(tasks * step.segments, [&](int piece) {
      with_tile(piece / step.segments, [&](auto &tile, int) {
        const int segment = piece % step.segments;
        if (segment >= tile.first_segment() && segment < tile.segments())
          tile.attend(segment, spread + int64_t(piece) * kRows);
      });
    });
  worker.parallel_for(tasks, [&](int task) {
    with_tile(task, [&](auto &tile, int rows) {
      Partial whole[kRows], own[kRows];
      tile.start(whole);
      for (int segment = tile.first_segment(); segment < tile.segments(); segment++) {
        Partial *next = spread ? spread + (int64_t(task) * step.segments + segment) * kRows : own;
        if (!spread) tile.attend(segment, own);
        for (int r = 0; r < rows; r++) whole[r].merge(next[r], op.head_dim);
      }
      tile.finish(whole);
    });
  });
}
