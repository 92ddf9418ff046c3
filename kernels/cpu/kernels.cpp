// The C interface. This file is compiled once for each instruction set.
#include "adapters.h"
#include "attention.h"
#include "ceilings.h"
#include "experts.h"
#include "latent.h"
#include "pack.h"
#include "product.h"
#include "recurrent.h"
#include "rounding.h"
#include "route.h"
#include "sampling.h"
#include "tables.h"
#include "team.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

void run_row(const Op &op, const Step &step, int row) {
  if (op.kind == Kind::lookup)
    return lookup_row(op, row, op.by_position ? step.rows[row].position : step.rows[row].token);
  if (op.kind == Kind::norm) return norm_row(op, row);
  if (op.kind == Kind::quantize) return quantize_row(op, op.x[row], row);
  if (op.kind == Kind::route) return route_row(op, row);
  if (op.kind == Kind::select) return select_row(op, row);
  elementwise_row(op, row);
}

void run_op(const Op &op, int rows, const Cache *cache, const Step &step, Partial *spread,
            Dispatch &dispatch, Worker &worker) {
  if (op.kind == Kind::linear) return linear(op, rows, worker);
  if (op.kind == Kind::head_linear) return head_linear(op, rows, worker);
  if (op.kind == Kind::adapt) return adapt(op, rows, step, worker);
  if (op.kind == Kind::experts) return experts(op, rows, dispatch, worker);
  if (op.kind == Kind::cache) return write_cache(op, *cache, step, worker);
  if (op.kind == Kind::attend && op.latent) return attend_latent(op, *cache, step, spread, worker);
  if (op.kind == Kind::attend) return attend(op, *cache, step, spread, worker);
  if (op.kind == Kind::convolve) return convolve(op, *cache, step, worker);
  if (op.kind == Kind::recur) return recur(op, *cache, step, worker);
  worker.parallel_for(ceil_div(rows, kRows), [&](int tile) {
    for (int row = tile * kRows; row < std::min(rows, (tile + 1) * kRows); row++)
      run_row(op, step, row);
  });
}

}  // namespace

// Runs `count` ops on `rows` rows. With a cache, `words` describes their chunks (step.h).
// Returns 0, or 1 if the chunks are out of bounds, in which case nothing was run.
EXPORT int qk_run(const Op *ops, int count, int rows, const Cache *cache, const int32_t *words,
                  int chunks, int threads) {
  // These only grow, so a warm step allocates nothing.
  static thread_local Step kept_step;
  static thread_local std::vector<Partial> partials;
  static thread_local std::vector<Dispatch> kept_dispatches;
  const Step &step = kept_step;
  if (kept_dispatches.size() < size_t(count)) kept_dispatches.resize(count);
  Dispatch *dispatches = kept_dispatches.data();
  threads = std::clamp(threads, 1, kMaxThreads);
  if (cache) {
    if (!kept_step.read(*cache, words, chunks) || step.rows.size() != size_t(rows)) return 1;
    for (const Op *op = ops; op < ops + count; op++) {
      if (op->kind == Kind::adapt && !has_adapters(*op, step)) return 1;
      if (op->kind != Kind::attend) continue;
      if (!step.covers(*op)) return 1;
      kept_step.tile(*op);
      const size_t needed = (op->latent ? latent_partials : spread_partials)(*op, step, threads);
      partials.resize(std::max(partials.size(), needed));
    }
  }
  Partial *spread = partials.data();
  if (!rows) return 0;
  Team::run(threads, Then::watch, [&](Worker &worker) {
    for (int i = 0; i < count; i++) run_op(ops[i], rows, cache, step, spread, dispatches[i], worker);
  });
  return 0;
}

EXPORT void qk_pack_codes(const int8_t *const *rows, int panels, int blocks, int block, Type type,
                          const char *scales, char *out, int threads) {
  Team::run(threads, Then::sleep, [&](Worker &worker) {
    worker.parallel_for(panels, [&](int i) {
      with_number(type, [&](auto number) {
        pack_panel<decltype(number)>(i, rows, blocks, block, scales, out);
      });
    });
  });
}

EXPORT int64_t qk_product_bytes(const Product *product) { return product_bytes(*product); }

EXPORT void qk_product(const Product *product, int threads) {
  Team::run(threads, Then::sleep, [&](Worker &worker) { multiply(*product, worker); });
}

EXPORT void qk_round(const RoundingTile *tile) { round_tile(*tile); }

EXPORT void qk_weigh(const float *logits, int count, float peak, float sharpness, float top_p,
                     float *weights) {
  weigh(logits, count, peak, sharpness, top_p, weights);
}

EXPORT int qk_draw(const float *weights, int count, double fraction) {
  return draw(weights, count, fraction);
}

EXPORT int32_t qk_read(const char *data, int64_t bytes, int streams) {
  return read_streams(data, bytes, streams);
}

EXPORT int64_t qk_multiply(int64_t steps) { return multiply_in_registers(steps); }

EXPORT int qk_op_bytes() { return sizeof(Op); }
EXPORT int qk_layout_version() { return kLayoutVersion; }

EXPORT int qk_max_threads() { return kMaxThreads; }

// Whether this CPU runs the named build. Ask the portable one.
EXPORT int qk_supports(const char *build) {
  auto is = [&](const char *name) { return !std::strcmp(build, name); };
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned features = 0, unused;  // older compilers have no name for AVX-VNNI, which is bit 4
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (is("avx2")) return avx2;
  if (is("avxvnni")) return avx2 && features >> 4 & 1;
  if (is("avx512bw")) return avx512;
  if (is("avx512")) return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  const bool neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (is("neon")) return neon;
  if (is("i8mm")) return neon && getauxval(AT_HWCAP2) & kI8mm;
#elif defined(__aarch64__) && defined(__APPLE__)
  int i8mm = 0;
  size_t size = sizeof i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
  if (is("neon")) return 1;
  if (is("i8mm")) return i8mm;
#endif
  return is("portable");
}
