// Tiled attention over the paged cache.
//
// A sequence is cut into segments at fixed positions. Each has a softmax of its own, and they are
// merged in order. So the result is the same to the bit whether one thread takes a query's segments
// or several do, and whichever queries share its tile.
//
// With an int16 cache, both products are in integers. A query is scaled by its length, and a
// segment's weights by their sum, so that neither product can overflow.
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
    const vf fading = exp(splat(std::min(top, next.top) - higher)), one = splat(1.0f);
    const vf mine = top < higher ? fading : one, theirs = top < higher ? one : fading;
    for (int d = 0; d < dims; d += kLanes)
      store(values + d, load<vf>(values + d) * mine + load<vf>(next.values + d) * theirs);
    total = total * mine[0] + next.total * theirs[0];
    top = higher;
  }
};
constexpr int kQueryStride = kMaxHeadDim + 16;  // a line more keeps queries in different cache sets

template <class T, int ROWS> class Tile {
 public:
  // Tasks go through the step's tiles for one KV head, then for the next.
  void open(const Op &op, const Cache &cache, const Step &step, int task) {
    op_ = &op, cache_ = &cache;
    const int per_kv = op.heads / op.kv_heads, dims = op.head_dim;
    const int tiles = int(step.tiles(op).size()), first = step.tiles(op)[task % tiles].first;
    own_ = sequence(step, task);
    following_ = sequence(step, std::min(task + 1, tiles * op.kv_heads - 1));
    const float scale = op.scale * (std::is_same_v<T, Fp8> ? op.k_scale * kFp8Gain : 1);
    for (int r = 0; r < ROWS; r++) {
      heads_[r] = own_.head * per_kv + (first + r) % per_kv;
      prefetch_floats(op.x[(first + r) / per_kv] + heads_[r] * dims, dims);
    }
    for (int r = 0; r < ROWS; r++) {
      const int row = (first + r) / per_kv, position = step.rows[row].position;
      begin_[r] = oldest_seen(op, position);
      end_[r] = position + 1;
      out_[r] = op.out[row] + heads_[r] * dims;
      float *query = queries_[r];
      rotate(op, op.x[row] + heads_[r] * dims, dims, position, query);
      factors_[r] = scale;
      if (op.query_interval)
        factors_[r] *= 1 + op.query_beta * std::log1p(float(position / op.query_interval));
      if constexpr (kPairs) {
        const float step = int16_scale(query, dims);
        for (int d = 0; d < dims; d += kLanes)
          store_int16(query + d / 2, widen(query + d, dims - d) / step);
        factors_[r] *= step;
      }
    }
  }

  int first_segment() const { return begin_[0] / kSegment; }
  int segments() const { return ceil_div(end_[ROWS - 1], kSegment); }

  // A sink is a first token whose value is zero.
  void start(Partial *partials) const {
    for (int r = 0; r < ROWS; r++) {
      partials[r].total = op_->sinks ? 1 : 0;
      if (!op_->sinks) continue;
      partials[r].top = op_->sinks[heads_[r]];
      std::fill_n(partials[r].values, round_up(op_->head_dim, kLanes), 0.0f);
    }
  }

  void attend(int segment, Partial *partials) {
    Segment work;
    work.base = segment * kSegment;
    work.first = std::max(begin_[0] - work.base, 0);
    work.last = std::min(end_[ROWS - 1] - work.base, kSegment);
    score(work);
    softmax(work, partials);
    const int panels = ceil_div(op_->head_dim, kPanel);
    int panel = 0;
    for (; panel + PANELS <= panels; panel += PANELS) mix<PANELS>(work, panel, partials);
    for (; panel < panels; panel++) mix<1>(work, panel, partials);
  }

  void finish(const Partial *partials) const {
    for (int r = 0; r < ROWS; r++) {
      const float *values = partials[r].values;
      const float scale = (std::is_same_v<T, Fp8> ? op_->v_scale * kFp8Gain : 1) / partials[r].total;
      fill(out_[r], op_->head_dim, [&](int d, int) { return load<vf>(values + d) * scale; });
    }
  }

 private:
  static constexpr bool kPairs = std::is_same_v<T, int16_t>, kScaled = std::is_integral_v<T>;
  static constexpr int kUnit = kPairs ? 2 : 1;  // values in a unit of depth
  static constexpr int PANELS = panels_for(ROWS, kFloatSums), kLine = kPanel * kUnit * sizeof(T);
  template <int COUNT>
  using Totals = std::conditional_t<kPairs, PairSums<ROWS, COUNT>, Sums<ROWS, COUNT>>;

  struct Segment {
    int base, first, last;  // its start, and the tokens in it that any query sees
    alignas(64) float scores[ROWS][kSegment];  // then the weights, in int16 if the cache is
    alignas(64) float value_scales[kSegment];
    vf tops[ROWS];
    float steps[ROWS];  // of int16 weights
  };

  struct Sequence {
    Table table;
    int head, last;
  };

  Sequence sequence(const Step &step, int task) const {
    const int tiles = int(step.tiles(*op_).size()), per_kv = op_->heads / op_->kv_heads;
    const Queries queries = step.tiles(*op_)[task % tiles];
    const Row &row = step.rows[(queries.first + queries.count - 1) / per_kv];
    return {row.tables[op_->table], task / tiles, row.position};
  }

  // Outside the blocks that a sequence holds this is the nearest of them, which is masked later.
  INLINE Slot<T> slot(const Sequence &in, int position) const {
    return {*op_, *cache_, in.head, in.table.at(std::min(position, in.last))};
  }

  // Slots past the end may hold anything, NaN included, so masks select and never multiply.
  INLINE vf if_seen(int r, int position, vf x, float otherwise) const {
    const vi positions = lane_index() + position;
    return (positions >= begin_[r]) & (positions < end_[r]) ? x : splat(otherwise);
  }
  INLINE bool seen_by_all(int position, int count) const {
    return position >= begin_[ROWS - 1] && position + count <= end_[0];
  }

  // Reading keys fetches the values that `mix` needs, which fetches the keys that come next.
  void score(Segment &work) const {
    const float cap = op_->cap;
    vf tops[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) tops[r] = splat(-INFINITY);
    for (int token = work.first / kBlockN * kBlockN; token < work.last; token += PANELS * kBlock) {
      Panels<PANELS> panels;
      const float *scales[PANELS];
      panels.step = kLine;
      for (int p = 0; p < PANELS; p++) {
        const Slot<T> block = slot(own_, work.base + token + p * kBlock);
        panels.now[p] = block.start;
        panels.next[p] = reinterpret_cast<const char *>(block.values());
        scales[p] = block.key_scales();
        if (kScaled) prefetch_floats(scales[p], 2 * kBlock);
      }
      Totals<PANELS> sums;
      sums.template add<T>(queries_[0], kQueryStride, panels, 0, ceil_div(op_->head_dim, kUnit));
      auto keep = [&](auto plainly) {
        UNROLL for (int v = 0; v < sums.vectors; v++) {
          const int at = token + v * kLanes;
          const float *own = scales[v / kPanelVectors] + v % kPanelVectors * kLanes;
          const vf key_scales = kScaled ? load<vf>(own) : vf{};
          if (kScaled) store(work.value_scales + at, load<vf>(own + kBlock));
          UNROLL for (int r = 0; r < ROWS; r++) {
            vf scores = (kScaled ? sums.get(r, v) * key_scales : sums.get(r, v)) * factors_[r];
            if (plainly) tops[r] = max(tops[r], scores);
            store(work.scores[r] + at, scores);
          }
        }
      };
      if (!cap && seen_by_all(work.base + token, PANELS * kBlock)) {
        keep(std::true_type());
        continue;
      }
      keep(std::false_type());
      UNROLL for (int r = 0; r < ROWS; r++)
        for (int at = token; at < token + PANELS * kBlock; at += kLanes) {
          vf scores = load<vf>(work.scores[r] + at);
          scores = if_seen(r, work.base + at, cap ? soft_cap(scores, cap) : scores, -INFINITY);
          tops[r] = max(tops[r], scores);
          store(work.scores[r] + at, scores);
        }
    }
    std::copy(tops, tops + ROWS, work.tops);
  }

  // The rows go side by side, since each one's steps wait for one another.
  void softmax(Segment &work, Partial *partials) const {
    const int first = work.first / kLanes * kLanes;
    vf totals[ROWS] = {}, masses[ROWS] = {};
    float tops[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) tops[r] = std::max(largest(work.tops[r]), -1e38f);
    for (int token = first; token < work.last; token += kLanes) {
      const vf scales = kScaled ? load<vf>(work.value_scales + token) : vf{};
      auto weigh = [&](auto masked) {
        UNROLL for (int r = 0; r < ROWS; r++) {
          const vf below = load<vf>(work.scores[r] + token) - tops[r];
          vf weights = kPairs ? rough_exp2(below * 1.44269504f) : exp(below);
          if (masked && kPairs) weights = if_seen(r, work.base + token, weights, 0);
          totals[r] += weights;
          if (kScaled) weights *= scales;
          if (masked && kScaled) weights = if_seen(r, work.base + token, weights, 0);
          if (kPairs) masses[r] += weights;
          store(work.scores[r] + token, weights);
        }
      };
      if (kScaled && !seen_by_all(work.base + token, kLanes)) weigh(std::true_type());
      else weigh(std::false_type());
    }
    UNROLL for (int r = 0; r < ROWS; r++) partials[r].top = tops[r], partials[r].total = sum(totals[r]);
    if constexpr (kPairs) {
      float gains[ROWS];
      UNROLL for (int r = 0; r < ROWS; r++)
        gains[r] = 1 / (work.steps[r] = std::max(sum(masses[r]) / kInt16Length, 1e-36f));
      for (int token = first; token < work.last; token += kLanes)
        UNROLL for (int r = 0; r < ROWS; r++)
          store_int16(work.scores[r] + token / 2, load<vf>(work.scores[r] + token) * gains[r]);
    }
  }

  template <int COUNT> void mix(const Segment &work, int panel, Partial *partials) const {
    constexpr int kDepth = kBlock / kUnit;
    const bool final = work.base + kSegment > own_.last;
    Totals<COUNT> sums;
    for (int token = work.first / kBlock * kBlock; token < work.last; token += kBlock) {
      const char *values = reinterpret_cast<const char *>(slot(own_, work.base + token).values());
      const Slot<T> later = final ? slot(following_, token) : slot(own_, work.base + token + kSegment);
      Panels<COUNT> panels;
      panels.step = kLine;
      for (int p = 0; p < COUNT; p++) {
        panels.now[p] = values + (panel + p) * kDepth * kLine;
        panels.next[p] = later.start + (panel + p) * kDepth * kLine;
      }
      const int from = std::max(work.first - token, 0) / kUnit;
      const int to = ceil_div(std::min(work.last - token, kBlock), kUnit);
      const float *weights = work.scores[0] + token / kUnit;
      if (to - from == kDepth)  // the usual case, with bounds that the compiler knows
        sums.template add<T>(weights, kSegment, panels, 0, kDepth);
      else
        sums.template add<T>(weights, kSegment, panels, from, to);
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < sums.vectors; v++)
      store(partials[r].values + panel * kPanel + v * kLanes,
            kPairs ? sums.get(r, v) * work.steps[r] : sums.get(r, v));
  }

  const Op *op_;
  const Cache *cache_;
  Sequence own_, following_;
  int begin_[ROWS], end_[ROWS];  // the positions that each query sees
  int heads_[ROWS];
  float factors_[ROWS];  // of each query's scores
  float *out_[ROWS];
  alignas(64) float queries_[ROWS][kQueryStride];
};

// Successive tiles take each segment in turn, so that only the first waits for it to reach L2.
template <class T, int ROWS, int TILES>
void attend_tiles(const Op &op, const Cache &cache, const Step &step, int task,
                  const Partial *spread) {
  Tile<T, ROWS> tiles[TILES];
  Partial whole[TILES][ROWS], own[ROWS];
  int first = INT32_MAX, last = 0;
  for (int i = 0; i < TILES; i++) {
    tiles[i].open(op, cache, step, task + i);
    tiles[i].start(whole[i]);
    first = std::min(first, tiles[i].first_segment()), last = std::max(last, tiles[i].segments());
  }
  for (int segment = first; segment < last; segment++)
    for (int i = 0; i < TILES; i++) {
      if (segment < tiles[i].first_segment() || segment >= tiles[i].segments()) continue;
      if (!spread) tiles[i].attend(segment, own);
      const Partial *next = spread ? spread + segment * kRows : own;
      for (int r = 0; r < ROWS; r++) whole[i][r].merge(next[r], op.head_dim);
    }
  for (int i = 0; i < TILES; i++) tiles[i].finish(whole[i]);
}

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
  auto rows_of = [&](int task) { return step.tiles(op)[task % tiles].count; };
  auto with_shape = [&](int task, auto f) {
    with_head_type(cache.type, [&](auto type) {
      with_rows(rows_of(task), [&](auto rows) { f(type, rows); });
    });
  };
  if (!spread_partials(op, step, worker.threads())) spread = nullptr;
  if (spread)
    worker.parallel_for(tasks * step.segments, [&](int piece) {
      with_shape(piece / step.segments, [&](auto type, auto rows) {
        Tile<decltype(type), rows> tile;
        tile.open(op, cache, step, piece / step.segments);
        const int segment = piece % step.segments;
        if (segment >= tile.first_segment() && segment < tile.segments())
          tile.attend(segment, spread + int64_t(piece) * kRows);
      });
    });
  constexpr int kTogether = 4;
  const int run = !spread && tasks >= 16 * kTogether * worker.threads() ? kTogether : 1;
  worker.parallel_for(ceil_div(tasks, run), [&](int piece) {
    const int first = piece * run, last = std::min(first + run, tasks);
    int full = 0;
    for (int task = first; task < last; task++) full += rows_of(task) == kRows;
    if (full == kTogether)
      return with_head_type(cache.type, [&](auto type) {
        attend_tiles<decltype(type), kRows, kTogether>(op, cache, step, first, nullptr);
      });
    for (int task = first; task < last; task++)
      with_shape(task, [&](auto type, auto rows) {
        const Partial *ready = spread ? spread + int64_t(task) * step.segments * kRows : nullptr;
        attend_tiles<decltype(type), rows, 1>(op, cache, step, task, ready);
      });
  });
}
