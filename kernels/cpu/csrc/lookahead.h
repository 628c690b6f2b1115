// Memory that a thread's next op will read. A product that keeps the multipliers busy fetches it bit by bit, for free.
#pragma once

#include <utility>
#include <vector>

namespace ISA {

class Lookahead {
 public:
  void clear() { spans_.clear(), next_ = 0; }
  void add(const void* begin, const void* end) {
    spans_.push_back({static_cast<const char*>(begin), static_cast<const char*>(end)});
  }

  void fetch(long bytes) {
    while (bytes > 0 && next_ < spans_.size()) {
      auto& [at, end] = spans_[next_];
      for (; bytes > 0 && at < end; at += 64, bytes -= 64) __builtin_prefetch(at, 0, 2);
      next_ += at >= end;
    }
  }

 private:
  std::vector<std::pair<const char*, const char*>> spans_;
  size_t next_ = 0;
};

inline thread_local Lookahead lookahead;

}  // namespace ISA
