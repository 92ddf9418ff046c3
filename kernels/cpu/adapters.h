// Adding each row's own adapter to a site's output, in place.
//
// Rows are grouped by adapter once for the whole step, so a group shares one read of its weights.
// A row with no adapter is not touched, and an adapter with no rows is not read. The sums are those
// of two linear layers, in the same order.
#pragma once
#include "linear.h"
#include "step.h"

static_assert(kAdapterRows <= kBlockM);

// Whether every adapter that the step's chunks name is one of the op's.
inline bool has_adapters(const Op &op, const Step &step) {
  return step.runs.empty() || step.runs.back().adapter < op.experts / op.heads;
}

// One panel and not a whole N block, most of which would be padding at the usual ranks.
template <class Format> void multiply_panel(const Op &layer, int panel, int rows) {
  constexpr int kPanels = kBlockN / kPanel, kAhead = 2048;
  const char *weights =
      panel_at<Format>(layer, panel % kPanels, panel / kPanels, count_n_blocks(layer));
  const int step = int(Format::panel_bytes(layer) / Format::units(layer));
  const Panels<1> panels = {{weights}, {weights + kAhead}, step};
  alignas(64) float sums[kRows * kBlockN];
  for (int row = 0; row < rows; row += kRows)
    with_rows(rows - row, [&](auto count) {
      Format::template multiply<count, 1>(layer, row, panels, sums);
      for (int r = 0; r < count; r++)
        std::copy_n(sums + r * kBlockN, kPanel, layer.out[row + r] + panel * kPanel);
    });
}

// Runs `task(layer, run, head, part)` on the parts of the first or the second layer of each term.
template <class F>
void for_each_term(const Op &op, int which, int parts, const Step &step, Worker &worker, F task) {
  worker.parallel_for(int(step.runs.size()) * op.heads * parts, [&](int i) {
    const AdapterRun &run = step.runs[i / parts / op.heads];
    const int head = i / parts % op.heads;
    const Op &layer = op.layers[2 * (run.adapter * op.heads + head) + which];
    if (layer.outputs) task(layer, run, head, i % parts);
  });
}

// x is the site's output, and y its input.
inline void adapt(const Op &op, int rows, const Step &step, Worker &worker) {
  if (op.out.data != op.x.data)
    worker.parallel_for(rows, [&](int row) { std::copy_n(op.x[row], op.outputs, op.out[row]); });
  if (step.runs.empty()) return;
  const int panels = ceil_div(op.inputs, kPanel), outputs = op.outputs / op.heads;
  auto inner = [&](const AdapterRun &run, int head) {
    return Rows{op.inner[run.first] + head * panels * kPanel, op.inner.stride};
  };
  auto row_of = [&](const AdapterRun &run, int i) { return step.adapted[run.first + i].second; };

  Op layer;  // a thread's tasks are consecutive, so most find it ready
  const float *ready = nullptr;
  for_each_term(op, 0, panels, step, worker, [&](auto &down, auto &run, int head, int panel) {
    if (panel * kPanel >= down.outputs) return;
    if (const Rows out = inner(run, head); std::exchange(ready, out.data) != out.data) {
      auto input = [&](int i) { return op.y[row_of(run, i)] + head * down.inputs; };
      layer = down;
      layer.x = stage(down, run.count, input);
      layer.out = out;
    }
    if (down.type == Type::f16) multiply_panel<Floats<Half>>(layer, panel, run.count);
    else multiply_panel<Floats<float>>(layer, panel, run.count);
  });

  const int n_blocks = ceil_div(outputs, kBlockN);
  ready = nullptr;
  for_each_term(op, 1, n_blocks, step, worker, [&](auto &up, auto &run, int head, int n_block) {
    // Rows overlap here, as only one N block of each is alive. So they stay in L1.
    static thread_local std::vector<float> results;
    results.resize(std::max(results.size(), size_t(n_blocks + kAdapterRows) * kBlockN));
    if (const Rows x = inner(run, head); std::exchange(ready, x.data) != x.data) {
      layer = up;
      layer.x = x;
      layer.out = {results.data(), kBlockN};
    }
    kernel_for(layer, run.count)(layer, n_block, n_blocks, 0, run.count);
    const int first = n_block * kBlockN, width = std::min(kBlockN, outputs - first);
    for (int i = 0; i < run.count; i++) {
      float *out = op.out[row_of(run, i)] + head * outputs + first;
      const float *term = layer.out[i] + first;
      int j = 0;
      for (; j + kLanes <= width; j += kLanes) store(out + j, load<vf>(out + j) + load<vf>(term + j));
      for (; j < width; j++) out[j] += term[j];  // the next head's outputs may follow
    }
  });
}
