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
  std::vector<Queries> tiles;
  int segments;  // in the longest sequence

  // `words` has, for each chunk: its start, its counts of tokens and blocks, then both lists.
  // False if any of them would reach outside a table or the pool.
  bool read(const Cache &cache, const int32_t *words, int chunks) {
    rows.clear();
    tiles.clear();
    segments = 0;
    const int sharing = cache.heads / cache.kv_heads;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const int start = words[0], count = words[1], held = words[2];
      const int32_t *tokens = words + 3, *blocks = tokens + count;
      words = blocks + held;
      if (start < 0 || start > std::min(cache.context, held * kBlock) - count) return false;
      for (int i = 0; i < held; i++)
        if (blocks[i] < 0 || blocks[i] >= cache.blocks) return false;
      for (int i = 0; i < count * sharing; i += kRows)
        tiles.push_back({int(rows.size()) * sharing + i, std::min(kRows, count * sharing - i)});
      for (int i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= cache.vocabulary) return false;
        rows.push_back({tokens[i], start + i, blocks});
      }
      segments = std::max(segments, ceil_div(start + count, kSegment));
    }
    return true;
  }
};
