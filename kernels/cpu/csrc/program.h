// A list of operations that runs in one parallel region, with no Python between them.
#pragma once

#include <omp.h>

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "lookahead.h"
#include "team.h"

namespace ISA {

// Independent tasks, numbered from 0. Their count is read at run time, as it follows the live rows. Every thread
// calls `count` before it runs any task.
struct Op {
  enum Sharing { kAnyTask, kOwnShare };

  std::function<long()> count;
  std::function<void(long)> task;
  Sharing sharing = kAnyTask;
  std::function<void()> look_ahead = {};  // each thread calls it as it begins the op before this one
};

class Program {
 public:
  void add(Op op) { ops_.push_back(std::move(op)); }
  size_t barriers() const { return ops_.size(); }

  // An op ends when its tasks are done, not when every thread has arrived. So a thread that the OS has put aside
  // for the HTTP frontend holds nobody up unless it is inside a task.
  void run(const Team& team) const {
    std::vector<Share> shares(team.threads);
    std::vector<Progress> progress(ops_.size());
#pragma omp parallel num_threads(team.threads)
    {
      const Team::Seat seat(team);
      for (size_t i = 0; i < ops_.size(); ++i)
        if (!progress[i].finished.load(std::memory_order_acquire)) join(i, progress[i], shares.data());
    }
  }

 private:
  // How many of a thread's tasks are claimed, under the number of their op. Thus it never needs resetting.
  struct alignas(64) Share {
    std::atomic<uint64_t> claimed{0};

    // The next of `size` tasks, or -1.
    long claim(uint64_t op, uint64_t size) {
      for (uint64_t seen = claimed.load(std::memory_order_relaxed);;) {
        const uint64_t next = std::max(seen, op << 32);
        if (next >= (op << 32) + size) return -1;
        if (claimed.compare_exchange_weak(seen, next + 1)) return uint32_t(next);
      }
    }
  };

  // Those who wait watch a line of their own, which is written once.
  struct Progress {
    alignas(64) std::atomic<long> count{-1};
    std::atomic<long> done{0};
    alignas(64) std::atomic<bool> finished{false};
  };

  // Each thread has a run of neighbouring tasks, which keeps its memory streams unbroken. Then it helps the others for
  // as long as the op lasts, nearest first, as those are on its own NUMA node.
  void join(size_t index, Progress& progress, Share* shares) const {
    const Op& op = ops_[index];
    // The first thread's count stands: a late one may have read what later ops have since overwritten.
    long count = op.count(), first = progress.count;
    if (first >= 0 || !progress.count.compare_exchange_strong(first, count)) count = first;
    lookahead.clear();
    if (index + 1 < ops_.size() && ops_[index + 1].look_ahead) ops_[index + 1].look_ahead();
    const long threads = omp_get_num_threads(), me = omp_get_thread_num();
    const long owners = op.sharing == Op::kOwnShare ? 1 : threads;
    for (long turn = 0; count && !progress.finished.load(std::memory_order_acquire); ++turn) {
      if (turn >= owners) {
        relax(turn - owners);
        continue;
      }
      const long owner = (me + (turn % 2 ? (turn + 1) / 2 : threads - turn / 2)) % threads;
      const long begin = (count * owner + threads - 1) / threads;
      const long size = (count * (owner + 1) + threads - 1) / threads - begin;
      long mine = 0;
      for (long task; size && (task = shares[owner].claim(index, size)) >= 0; ++mine) op.task(begin + task);
      if (mine && (progress.done += mine) == count) progress.finished.store(true, std::memory_order_release);
    }
  }

  static void relax(long spins) {
    if (spins > 2000) return std::this_thread::yield();  // the thread that we wait for may need this core
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::vector<Op> ops_;
};

}  // namespace ISA
