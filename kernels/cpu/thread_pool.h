// A parallel for with work stealing, run once for each phase of a step.
//
// Each thread owns a contiguous range of a phase's tasks, so that it reads memory in one stream,
// and takes from the others' ranges when its own is done. A phase ends when its tasks are done,
// not when every thread arrives: a thread that the system has paused holds up only the task in
// its hands.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

constexpr int kMaxThreads = 256;

struct alignas(128) Counter {
  std::atomic<uint64_t> value;
};

struct ThreadPool {
  const int size;
  Counter done;                  // tasks finished, in all phases so far
  Counter claimed[kMaxThreads];  // of each thread's range: phase << 32 | tasks taken

  explicit ThreadPool(int threads) : size(threads) {
    done.value = 0;
    for (int i = 0; i < size; i++) claimed[i].value = 0;
  }
};

class Worker {
 public:
  Worker(ThreadPool &pool, int index) : pool_(pool), index_(index) {}

  int threads() const { return pool_.size; }

  // Returns when task(0) to task(count - 1) have all been run, by any worker.
  template <class F> void parallel_for(int count, F task) {
    phase_++;
    target_ += count;
    uint64_t finished = 0;
    for (int i = 0; i < pool_.size; i++) {
      int owner = (index_ + i) % pool_.size;
      int first = boundary(count, owner), length = boundary(count, owner + 1) - first;
      for (int next; length && (next = claim(owner, length)) >= 0; finished++) task(first + next);
    }
    if (finished) pool_.done.value.fetch_add(finished, std::memory_order_release);
    for (int spins = 0; pool_.done.value.load(std::memory_order_acquire) < target_; spins++)
      wait(spins);
  }

  // A long wait means that a worker has lost its core. Sleeping lends it this one.
  static void wait(int spins) {
    if (spins > 10000) return std::this_thread::sleep_for(std::chrono::microseconds(50));
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }

 private:
  int boundary(int count, int owner) const {
    return int((int64_t(count) * owner + pool_.size - 1) / pool_.size);
  }

  int claim(int owner, int length) {
    std::atomic<uint64_t> &claimed = pool_.claimed[owner].value;
    uint64_t start = phase_ << 32, seen = claimed.load(std::memory_order_relaxed);
    for (;;) {
      uint64_t next = seen < start ? 0 : seen - start;  // huge if the pool is in a later phase
      if (next >= uint64_t(length)) return -1;
      if (claimed.compare_exchange_weak(seen, start + next + 1, std::memory_order_relaxed))
        return int(next);
    }
  }

  ThreadPool &pool_;
  const int index_;
  uint64_t phase_ = 0, target_ = 0;
};
