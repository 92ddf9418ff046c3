// One step's chunks, checked and spread into rows.
#pragma once
#include <vector>

#include "numeric.h"

constexpr int kBlock = 16;     // tokens in a cache block
constexpr int kSegment = 256;  // tokens in one softmax; see attention.h

struct Row {
  int token, position;
  const int32_t *blocks;
};

// Query vectors of one chunk that share their loads of a KV head. With S query heads to a KV head,
// vector i is head i % S of row i / S.
struct Queries {
  int first, count;
};

struct Step {
  std::vector<Row> rows;
  std::vector<int> lengths;                  // of the chunks
  std::vector<std::vector<Queries>> tilings;  // by S, for the values of it that some op has
  int segments;                              // in the longest sequence

  // `words` has, for each chunk: its start, its counts of tokens and blocks, then both lists.
  // False if any of them would reach outside a table or the pool.
  bool read(const Cache &cache, const int32_t *words, int chunks) {
    rows.clear();
    lengths.clear();
    for (auto &tiles : tilings) tiles.clear();
    segments = 0;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const int start = words[0], count = words[1], held = words[2];
      const int32_t *tokens = words + 3, *blocks = tokens + count;
      words = blocks + held;
      if (start < 0 || start > std::min(cache.context, held * kBlock) - count) return false;
      for (int i = 0; i < held; i++)
        if (blocks[i] < 0 || blocks[i] >= cache.blocks) return false;
      lengths.push_back(count);
      for (int i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= cache.vocabulary) return false;
        rows.push_back({tokens[i], start + i, blocks});
      }
      segments = std::max(segments, ceil_div(start + count, kSegment));
    }
    return true;
  }

  // Makes the tiles of an attention op, unless an earlier op has the same.
  void tile(const Op &op) {
    const int per_kv = op.heads / op.kv_heads;
    if (int(tilings.size()) <= per_kv) tilings.resize(per_kv + 1);
    if (!tilings[per_kv].empty()) return;
    int first = 0;
    for (int length : lengths) {
      for (int i = 0; i < length * per_kv; i += kRows)
        tilings[per_kv].push_back({first + i, std::min(kRows, length * per_kv - i)});
      first += length * per_kv;
    }
  }

  const std::vector<Queries> &tiles(const Op &op) const { return tilings[op.heads / op.kv_heads]; }
};
