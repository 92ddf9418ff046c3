// The threads that help a caller with a job. Each calling thread has a team of its own.
//
// A job is over when its caller's part is, and whoever has joined it has left. So a helper that
// wakes late costs only its help.
#pragma once
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "thread_pool.h"

// What helpers do after a job. Between the steps of a model they watch for the next, since waking
// takes as long as a small layer. Where torch runs next, its own threads need the cores.
enum class Then { watch, sleep };

class Team {
 public:
  // Calls job(worker) on up to so many threads, of which this is the first.
  template <class F> static void run(int threads, Then then, F job) {
    ThreadPool pool(std::clamp(threads, 1, kMaxThreads));
    auto part = [&](int index) {
      Worker worker(pool, index);
      job(worker);
    };
    if (pool.size == 1) return part(0);
    auto call = [](void *f, int index) { (*static_cast<decltype(part) *>(f))(index); };
    own().lead({call, &part}, pool.size, then);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kWatching = std::chrono::milliseconds(2);
  static constexpr size_t kStackBytes = 8 << 20;  // macOS and musl would give too little
  // `state_` has the job's number, how many threads it is open to, and how many helpers are in it.
  static constexpr int kNumberShift = 32, kOpenShift = 16;
  static constexpr uint64_t kField = 0xffff;

  struct Job {
    void (*call)(void *, int);
    void *part;
  };
  struct Helper {
    Team *team;
    int index;
    pthread_t thread;
  };

  // After a fork the helpers are gone, and one may have held the mutex. So the child neither uses
  // nor frees its parent's team.
  static Team &own() {
    static thread_local struct Holder {
      Team *team = nullptr;
      bool usable() const { return team && team->process_ == getpid(); }
      ~Holder() {
        if (usable()) delete team;
      }
    } holder;
    if (!holder.usable()) holder.team = new Team;
    return *holder.team;
  }

  ~Team() {
    ending_ = true;
    announce(0);
    for (Helper &helper : helpers_) pthread_join(helper.thread, nullptr);
  }

  void lead(Job job, int threads, Then then) {
    while (int(helpers_.size()) < threads - 1 && hire()) continue;
    job_ = job, then_ = then;
    announce(threads);
    job.call(job.part, 0);
    state_.fetch_and(~(kField << kOpenShift));
    for (int spins = 0; state_ & kField; spins++) Worker::wait(spins);
  }

  void announce(uint64_t threads) {
    state_ = ++number_ << kNumberShift | threads << kOpenShift;
    if (!sleepers_) return;
    { std::lock_guard<std::mutex> until_they_wait(mutex_); }
    woken_.notify_all();
  }

  // If the system has no more threads to give, the others take over this one's tasks.
  bool hire() {
    Helper &helper = helpers_.emplace_back(Helper{this, int(helpers_.size()) + 1, {}});
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    sigset_t all, before;  // Python hears of a signal soonest if its own thread gets it
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    auto start = [](void *helper) -> void * {
      static_cast<Helper *>(helper)->team->help(static_cast<Helper *>(helper)->index);
      return nullptr;
    };
    const bool hired = !pthread_create(&helper.thread, &attributes, start, &helper);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    pthread_attr_destroy(&attributes);
    if (!hired) helpers_.pop_back();
    return hired;
  }

  void help(int index) {
    Then then = Then::sleep;
    for (uint64_t seen = 0;;) {
      uint64_t state = await(seen, then);
      if (ending_) return;
      auto is_open = [&] { return int(state >> kOpenShift & kField) > index; };
      while (is_open() && !state_.compare_exchange_weak(state, state + 1)) continue;
      seen = state >> kNumberShift;
      if (is_open()) {
        then = then_;
        job_.call(job_.part, index);
        state_--;
      } else if (state >> kOpenShift & kField) {  // it was left out, to spare its core
        then = Then::sleep;
      }
    }
  }

  // The state, once its job is not the one that was `seen`.
  uint64_t await(uint64_t seen, Then then) {
    uint64_t state;
    auto is_new = [&] { return (state = state_) >> kNumberShift != seen || ending_; };
    for (auto end = Clock::now() + kWatching; then == Then::watch && Clock::now() < end;) {
      for (int spins = 0; spins < 100; spins++, Worker::wait(0))
        if (is_new()) return state;
      std::this_thread::yield();  // to the server's thread, or to torch's
    }
    std::unique_lock<std::mutex> lock(mutex_);
    sleepers_++;
    woken_.wait(lock, is_new);
    sleepers_--;
    return state;
  }

  const pid_t process_ = getpid();
  std::deque<Helper> helpers_;
  uint64_t number_ = 0;
  Job job_;
  Then then_;
  alignas(128) std::atomic<uint64_t> state_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> ending_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};
