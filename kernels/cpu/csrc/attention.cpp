// Paged flash attention, one path for prefill and decode.
//
// A task is one KV head and a few neighbouring tokens of one sequence. It walks the context in blocks: widens the
// block into panels, multiplies, and folds the result into a running softmax. Blocks begin at fixed positions, so a
// token's output does not depend on how its prompt was cut into steps.
#include "ops.h"
#include "tile.h"

namespace ISA {
namespace {

constexpr long kBlock = 64;        // context tokens at a time
constexpr long kTaskQueries = 96;  // (token, head) pairs that share one widened block
static_assert(kBlock <= std::size(kZeros) && kBlock % kPanel == 0);

template <class T>
class Attention {
 public:
  Attention(const PagedKV& kv, int sequence, long kv_head, long tokens, long group, long first_position)
      : keys_(kv.keys, kv, sequence, kv_head),
        values_(kv.values, kv, sequence, kv_head),
        size_(kv.keys.shape[3]),
        padded_(round_up(size_, kPanel)),
        group_(group),
        queries_(tokens * group),
        first_position_(first_position),
        end_(first_position + tokens) {
    block_ = scratch(kBlock * padded_ + queries_ * (2 * padded_ + kBlock + kLanes + 1));
    query_ = block_ + kBlock * padded_;
    sum_ = query_ + queries_ * padded_;
    weights_ = sum_ + queries_ * padded_;
    total_ = weights_ + queries_ * kBlock;
    peak_ = total_ + queries_ * kLanes;
    std::fill(sum_, peak_, 0.f);
    std::fill_n(peak_, queries_, -kInfinity);
  }

  // `query(i)` and `out(i)` give the i-th (token, head) pair's vectors.
  void run(auto query, auto out, float scale) {
    for (long q = 0; q < queries_; ++q)
      std::transform(query(q), query(q) + size_, query_ + q * padded_, [=](float x) { return x * scale; });
    for (long start = 0; start < end_; start += kBlock) {
      const long count = std::min(kBlock, end_ - start);
      const long skip = std::max(0L, start - first_position_) * group_;  // queries that come before this block
      float *weights = weights_ + skip * kBlock, *sum = sum_ + skip * padded_;
      widen_keys(start, count);
      multiply<false, float>(
          {weights, kBlock, kZeros, 0, query_ + skip * padded_, padded_, block_, padded_ * kPanel, size_},
          queries_ - skip, ceil_div(count, kPanel));
      for (long q = skip; q < queries_; ++q) fold(q, std::min(count, first_position_ + q / group_ + 1 - start));
      widen_values(start, count);
      multiply<false, float>({sum, padded_, sum, padded_, weights, kBlock, block_, kBlock * kPanel, count},
                             queries_ - skip, padded_ / kPanel);
    }
    for (long q = 0; q < queries_; ++q) {
      const float total = sum_of(load(total_ + q * kLanes));
      std::transform(sum_ + q * padded_, sum_ + q * padded_ + size_, out(q), [=](float x) { return x / total; });
    }
  }

 private:
  // Panels of kPanel tokens, channel by channel. Past the context, the last token stands in; `fold` masks it.
  void widen_keys(long start, long count) {
    for (long token = 0; token < round_up(count, kPanel); token += kLanes) {
      const T* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const long position = std::min(start + token + i, end_ - 1);
        rows[i] = keys_[position];
        prefetch(values_[position]);
      }
      float* to = block_ + token / kPanel * padded_ * kPanel + token % kPanel;
      for (long channel = 0; channel < size_; channel += kLanes) {
        Vec square[kLanes];
        if (size_ - channel >= kLanes) {
          UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + channel);
        } else {
          UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + channel, size_ - channel);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) store(to + (channel + i) * kPanel, square[i]);
      }
    }
  }

  // Panels of kPanel channels, token by token.
  void widen_values(long start, long count) {
    const long size = size_, whole = size / kPanel * kPanel;
    for (long token = 0; token < count; ++token) {
      const T* row = values_[start + token];
      prefetch(keys_[std::min(start + kBlock + token, end_ - 1)]);
      float* to = block_ + token * kPanel;
      for (long channel = 0; channel < whole; channel += kPanel, to += kBlock * kPanel)
        store(to, load(row + channel)), store(to + kLanes, load(row + channel + kLanes));
      if (const long left = size - whole)
        store(to, load(row + whole, left)), store(to + kLanes, load(row + whole + kLanes, left - kLanes));
    }
  }

  // Pages are scattered, so the hardware cannot guess the next one.
  INLINE void prefetch(const T* row) const {
    for (long i = 0; i < size_; i += kCacheLine / sizeof(T)) __builtin_prefetch(row + i, 0, 2);
  }

  // Turns a query's scores into weights, of which the first `visible` count, and rescales what it has so far.
  void fold(long q, long visible) {
    float* weights = weights_ + q * kBlock;
    if (visible < kBlock) std::fill(weights + visible, weights + kBlock, -kInfinity);
    Vec peaks = splat(peak_[q]);
    for (long i = 0; i < kBlock; i += kLanes) peaks = max(peaks, load(weights + i));
    const float peak = max_of(peaks);
    Vec total = load(total_ + q * kLanes);
    if (peak > peak_[q]) {
      const Vec decay = exp_nonpositive(splat(peak_[q] - peak));
      float* sum = sum_ + q * padded_;
      for (long i = 0, end = padded_; i < end; i += kLanes) store(sum + i, load(sum + i) * decay);
      total *= decay, peak_[q] = peak;
    }
    for (long i = 0; i < kBlock; i += kLanes) {
      const Vec weight = exp_nonpositive(load(weights + i) - peak);
      store(weights + i, weight);
      total += weight;
    }
    store(total_ + q * kLanes, total);
  }

  const CacheRows<const T> keys_, values_;
  const long size_, padded_, group_, queries_, first_position_, end_;
  float *block_, *query_, *sum_, *weights_, *total_, *peak_;
};

}  // namespace

Op attend(Heads out, Heads queries, PagedKV kv, Batch batch, float scale, Unused) {
  const long kv_heads = kv.keys.shape[1], group = queries.shape[1] / kv_heads, capacity = batch.sequences.shape[0];
  REQUIRE(std::equal(out.shape, out.shape + 3, queries.shape) && out.shape[0] == capacity);
  REQUIRE(group * kv_heads == out.shape[1] && kv.keys.shape[3] == out.shape[2] &&
          std::has_single_bit<uint64_t>(kv.keys.shape[2]));
  const long span = std::max(1L, kTaskQueries / group);
  return for_type(kv.keys.type, [&]<class T>(T) -> Op {
    return {[=] { return live_rows(batch.rows.live, capacity) * kv_heads; },
            [=](long task) {
              const long rows = live_rows(batch.rows.live, capacity), row = task % rows, kv_head = task / rows;
              const int sequence = *batch.sequences[row];
              if ((row - *batch.row_starts[sequence]) % span) return;  // an earlier row's task covers this one
              const long tokens = std::min(span, *batch.row_starts[sequence + 1] - row);
              const auto pairs_of = [=](const Heads& heads) {
                return [=](long q) { return heads[row + q / group] + (kv_head * group + q % group) * heads.stride[1]; };
              };
              Attention<T>(kv, sequence, kv_head, tokens, group, *batch.rows.positions[row])
                  .run(pairs_of(queries), pairs_of(out), scale);
            }};
  });
}

}  // namespace ISA
