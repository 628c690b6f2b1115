// A list of operations that runs in one parallel region, with no Python between them.
#pragma once

#include <omp.h>

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

namespace ISA {

// Independent tasks, numbered from 0. Their count is read at run time, as it follows the live rows. Every thread
// calls `count` before it runs any task.
struct Op {
  std::function<long()> count;
  std::function<void(long)> task;
};

class Program {
 public:
  void add(Op op) { ops_.push_back(std::move(op)); }

  // An op ends when its tasks are done, not when every thread has arrived. So a thread that the OS has put aside
  // for the HTTP frontend holds nobody up unless it is inside a task.
  void run(int threads) const {
    std::vector<Counter> claimed(ops_.size() * threads);
    std::vector<Progress> progress(ops_.size());
#pragma omp parallel num_threads(threads)
    for (size_t i = 0; i < ops_.size(); ++i) {
      // The first thread's count stands: a late one may have read what later ops have since overwritten.
      long count = ops_[i].count();
      if (long first = -1; !progress[i].count.compare_exchange_strong(first, count)) count = first;
      if (const long mine = work(ops_[i], count, &claimed[i * threads], threads)) progress[i].done += mine;
      for (int spins = 0; progress[i].done.load(std::memory_order_acquire) < count; ++spins) relax(spins);
    }
  }

 private:
  struct alignas(64) Counter {
    std::atomic<long> value{0};
  };

  struct alignas(64) Progress {
    std::atomic<long> count{-1}, done{0};
  };

  // Each thread has a run of neighbouring tasks, which keeps its memory stream unbroken. Then it helps the others.
  static long work(const Op& op, long count, Counter* claimed, int threads) {
    long finished = 0;
    for (int offset = 0, me = omp_get_thread_num(); offset < threads; ++offset) {
      const int owner = (me + offset) % threads;
      const long begin = (count * owner + threads - 1) / threads;
      const long size = (count * (owner + 1) + threads - 1) / threads - begin;
      std::atomic<long>& next = claimed[owner].value;
      for (long task; next.load(std::memory_order_relaxed) < size && (task = next++) < size; ++finished)
        op.task(begin + task);
    }
    return finished;
  }

  static void relax(int spins) {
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
