// The threads that run a program, and where they run.
#pragma once

#include <omp.h>

#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace ISA {

// Threads are dealt to the NUMA nodes in runs, by the nodes' sizes. Memory lies on the node that first wrote it, so a
// thread that stays on its node finds its share of the weights there. Unlike mbind, that needs no privilege in Docker.
struct Team {
  int threads;
  std::vector<std::vector<int>> nodes;  // each one's CPUs; with fewer than two, threads run anywhere

  // Keeps the calling thread on its node. Thread 0 is the program's caller, and is set free again.
  class Seat {
   public:
#ifdef __linux__
    explicit Seat(const Team& team) {
      if (team.nodes.size() < 2) return;
      const int me = omp_get_thread_num();
      long cpus = 0, node = 0;
      for (const auto& each : team.nodes) cpus += each.size();
      for (long place = cpus * me / omp_get_num_threads(); (place -= team.nodes[node].size()) >= 0;) ++node;
      cpu_set_t wanted;
      CPU_ZERO(&wanted);
      for (int cpu : team.nodes[node]) CPU_SET(cpu, &wanted);
      if (sched_getaffinity(0, sizeof before_, &before_) || CPU_EQUAL(&wanted, &before_)) return;
      restores_ = !sched_setaffinity(0, sizeof wanted, &wanted) && me == 0;
    }
    ~Seat() {
      if (restores_) sched_setaffinity(0, sizeof before_, &before_);
    }

   private:
    cpu_set_t before_;
    bool restores_ = false;
#else
    explicit Seat(const Team&) {}
#endif
  };
};

}  // namespace ISA
