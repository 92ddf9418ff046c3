// One step's chunks, checked and spread into rows.
#pragma once
#include <algorithm>
#include <utility>
#include <vector>

#include "numeric.h"

constexpr int kBlock = 16;     // tokens in a cache block
constexpr int kSegment = 256;  // tokens in one softmax; see attention.h
constexpr int kAdapterRows = 64;    // in a run of adapters.h
constexpr int kLatentQueries = 48;  // in a tile of latent.h

// A sequence's blocks for one group of layers. It has freed those before the `first`.
struct Table {
  const int32_t *blocks;
  int first;

  // For a position that was freed, this is the first block that was not.
  int at(unsigned position) const { return blocks[std::max(int(position / kBlock) - first, 0)]; }
};

struct Row {
  int token, position;
  const Table *tables;
};

// A chunk's rows, with the blocks of the recurrent state that it starts from and of those it saves.
struct Span {
  int row, length;
  const int32_t *source;  // null at the start of a sequence
  int saves, state_blocks;
  const int32_t *saved;  // for each: after how many of the rows, in rising order, and its blocks

  int save_after(int i) const { return saved[i * (state_blocks + 1)]; }
  const int32_t *save_blocks(int i) const { return saved + i * (state_blocks + 1) + 1; }
};

// An M block of the rows that have one adapter.
struct AdapterRun {
  int adapter, first, count;  // of `Step::adapted`
};

// Query vectors of one chunk that share their loads of a KV head. With S query heads to a KV head,
// vector i is head i % S of row i / S.
struct Queries {
  int first, count;
};

inline int oldest_seen(const Op &op, int position) {
  return op.window ? std::max(0, position + 1 - op.window) : 0;
}

struct Step {
  std::vector<Row> rows;
  std::vector<Table> tables;                 // of each chunk in turn
  std::vector<Span> spans;                   // of the chunks
  std::vector<std::vector<Queries>> tilings;  // by `tiling_of` the ops
  int segments;                              // in the longest sequence
  std::vector<std::pair<int, int>> adapted;  // the adapter and number of rows that have one, sorted
  std::vector<AdapterRun> runs;

  // `words` has, for each chunk: its adapter or -1, its start, its count of tokens and the tokens.
  // Then for each of its tables: its first, its count of blocks and the blocks. Then, if the model
  // has a recurrent state: its source, unless it starts at 0, its count of saves and the saves.
  // False if any of them would reach outside a table or the pool.
  bool read(const Cache &cache, const int32_t *words, int chunks) {
    rows.clear();
    spans.clear();
    adapted.clear();
    tables.resize(size_t(chunks) * cache.tables);
    for (auto &tiles : tilings) tiles.clear();
    segments = 0;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const int adapter = words[0], start = words[1], count = words[2];
      const int32_t *tokens = words + 3;
      words = tokens + count;
      if (start < 0 || start > cache.context - count) return false;
      Table *own = &tables[size_t(chunk) * cache.tables];
      for (Table *table = own; table < own + cache.tables; table++) {
        const int first = words[0], held = words[1];
        *table = {words + 2, first};
        words += 2 + held;
        if (first < 0 || first > start / kBlock) return false;
        if (first + held < ceil_div(start + count, kBlock)) return false;
        if (!in_pool(cache, table->blocks, held)) return false;
      }
      spans.push_back({int(rows.size()), count});
      if (cache.state_blocks && !read_states(cache, words, start, spans.back())) return false;
      for (int i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= cache.vocabulary) return false;
        if (adapter >= 0) adapted.push_back({adapter, int(rows.size())});
        rows.push_back({tokens[i], start + i, own});
      }
      segments = std::max(segments, ceil_div(start + count, kSegment));
    }
    sort_by_adapter();
    return true;
  }

  // Whether the chunks still have every block that an attention op sees.
  bool covers(const Op &op) const {
    for (const Span &span : spans) {
      const Row *row = rows.data() + span.row;
      if (span.length && row->tables[op.table].first > oldest_seen(op, row->position) / kBlock)
        return false;
    }
    return true;
  }

  // Makes the tiles of an attention op, unless an earlier op has the same.
  void tile(const Op &op) {
    const int per_kv = op.heads / op.kv_heads, most = op.latent ? kLatentQueries : kRows;
    if (tilings.size() <= tiling_of(op)) tilings.resize(tiling_of(op) + 1);
    std::vector<Queries> &tiles = tilings[tiling_of(op)];
    if (!tiles.empty()) return;
    for (const Span &span : spans) {
      const int first = span.row * per_kv, count = span.length * per_kv;
      for (int i = 0; i < count; i += most)
        tiles.push_back({first + i, std::min(most, count - i)});
    }
  }

  const std::vector<Queries> &tiles(const Op &op) const { return tilings[tiling_of(op)]; }

 private:
  void sort_by_adapter() {
    std::sort(adapted.begin(), adapted.end());
    runs.clear();
    for (int i = 0; i < int(adapted.size()); i++) {
      const int adapter = adapted[i].first;
      if (runs.empty() || runs.back().adapter != adapter || runs.back().count == kAdapterRows)
        runs.push_back({adapter, i, 0});
      runs.back().count++;
    }
  }

  static size_t tiling_of(const Op &op) { return op.heads / op.kv_heads * 2 + bool(op.latent); }

  static bool in_pool(const Cache &cache, const int32_t *blocks, int count) {
    return std::all_of(blocks, blocks + count, [&](int i) { return i >= 0 && i < cache.blocks; });
  }

  static bool read_states(const Cache &cache, const int32_t *&words, int start, Span &span) {
    const int blocks = span.state_blocks = cache.state_blocks;
    if (start) {
      if (!in_pool(cache, span.source = words, blocks)) return false;
      words += blocks;
    }
    span.saves = *words++;
    span.saved = words;
    words += span.saves * (blocks + 1);
    for (int i = 0; i < span.saves; i++)
      if (!in_pool(cache, span.save_blocks(i), blocks)) return false;
    return true;
  }
};
