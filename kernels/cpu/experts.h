// A mixture of experts. Tokens are grouped by expert, so 64 of them share one read of it.
//
// A task is one N block of one expert, as in a dense layer, so threads stay balanced however the
// tokens are routed. A token's results are added in the order of its choices, whatever its batch.
#pragma once
#include <utility>

#include "linear.h"

// The tokens' choices, sorted by expert. Choice i is number i % top_k of row i / top_k.
struct Dispatch {
  struct Run {  // an M block of sorted choices that have one expert
    int expert, first, count;
  };
  std::vector<Run> runs;
  std::vector<int> rows, places;  // the row of each sorted choice, and where each choice went
  std::vector<int> starts;        // by expert

  void sort(const Op &op, int tokens) {
    const int choices = tokens * op.top_k;
    auto expert_of = [&](int choice) { return int(op.y[choice / op.top_k][choice % op.top_k]); };
    starts.assign(op.experts, 0);
    for (int i = 0; i < choices; i++) starts[expert_of(i)]++;
    runs.clear();
    for (int expert = 0, first = 0; expert < op.experts; expert++) {
      const int count = std::exchange(starts[expert], first), size = count ? m_block_for(count) : 0;
      for (int done = 0; done < count; done += size)
        runs.push_back({expert, first + done, std::min(size, count - done)});
      first += count;
    }
    rows.resize(choices);
    places.resize(choices);
    for (int i = 0; i < choices; i++) rows[places[i] = starts[expert_of(i)]++] = i / op.top_k;
  }
};

// Runs the first or the second of each expert's layers. `input` takes a sorted choice.
template <class F>
void multiply_runs(const Op &op, int which, const Dispatch &dispatch, Rows out, Worker &worker,
                   F input) {
  const int n_blocks = count_n_blocks(op.layers[which]);
  int staged = -1;  // a thread's tasks are consecutive, so most find their run's inputs there
  Op layer;
  worker.parallel_for(int(dispatch.runs.size()) * n_blocks, [&](int task) {
    const Dispatch::Run run = dispatch.runs[task / n_blocks];
    if (staged != task / n_blocks) {
      staged = task / n_blocks;
      layer = op.layers[2 * run.expert + which];
      layer.x = stage(layer, run.count, [&](int row) { return input(run.first + row); });
      layer.out = {out[run.first], out.stride};
    }
    kernel_for(layer, run.count)(layer, task % n_blocks, n_blocks, 0, run.count);
  });
}

// Each op of a step needs a `dispatch` of its own, since a thread may arrive many ops late.
inline void experts(const Op &op, int rows, Dispatch &dispatch, Worker &worker) {
  worker.parallel_for(1, [&](int) { dispatch.sort(op, rows); });
  multiply_runs(op, 0, dispatch, op.inner, worker, [&](int i) { return op.x[dispatch.rows[i]]; });
  multiply_runs(op, 1, dispatch, op.results, worker, [&](int i) { return op.inner[i]; });
  worker.parallel_for(rows, [&](int row) {
    const float *weights = op.y[row] + op.top_k;
    const int *places = dispatch.places.data() + row * op.top_k;
    fill(op.out[row], op.outputs, [&](int i, int) {
      vf total = {};
      for (int k = 0; k < op.top_k; k++)
        total = fma(splat(weights[k]), load<vf>(op.results[places[k]] + i), total);
      return total;
    });
  });
}
