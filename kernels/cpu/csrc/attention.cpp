// Paged flash attention, one path for prefill and decode.
//
// A task is one KV head and a few neighbouring tokens of one sequence. It walks the context in blocks: widens the
// block into panels, multiplies, and folds the result into a running softmax. Blocks begin at fixed positions, so a
// token's output does not depend on how its prompt was cut into steps.
#include "encodings.h"
#include "tile.h"

namespace ISA {
namespace {

constexpr long kBlock = 64;        // context tokens at a time
constexpr long kTaskQueries = 96;  // (token, head) pairs that share one widened block
static_assert(kBlock <= std::size(kZeros) && kBlock % kPanel == 0);

template <class Keys, class Values>
class Attention {
 public:
  Attention(const PagedKV& kv, int sequence, long kv_head, long size, long tokens, long group, long first_position)
      : keys_(kv.keys, kv.key_scales, kv, sequence, kv_head),
        values_(kv.values, kv.value_scales, kv, sequence, kv_head),
        size_(size),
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
    constexpr long kStep = kLanes * Keys::kPerWord;
    const CacheRows keys = keys_, values = values_;  // copies, which the stores below cannot touch
    const long size = size_, last = end_ - 1;
    for (long token = 0; token < round_up(count, kPanel); token += kLanes) {
      Row rows[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const long position = std::min(start + token + i, last);
        rows[i] = keys[position];
        prefetch<Values>(values, position);
      }
      float* to = block_ + token / kPanel * padded_ * kPanel + token % kPanel;
      long channel = 0;
      for (; channel + kStep <= size; channel += kStep) widen_square(to, rows, channel, kStep);
      if (channel < size) widen_square(to, rows, channel, size - channel);
    }
  }

  // A word of kLanes tokens becomes a vector, so narrower keys need fewer transposes.
  static INLINE void widen_square(float* to, const Row (&rows)[kLanes], long channel, long channels) {
    Vec square[kLanes], scales = splat(1);
    UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = Keys::words(rows[i], channel, channels);
    transpose(square);
    UNROLLED for (int word = 0; word < kLanes; ++word) {
      const long at = word * Keys::kPerWord;
      if (at >= channels) break;
      if constexpr (Keys::kBlock)
        if (at % Keys::kBlock == 0) {
          UNROLLED for (int i = 0; i < kLanes; ++i) scales[i] = Keys::scale(rows[i], channel + at);
        }
      UNROLLED for (int i = 0; i < Keys::kPerWord; ++i) {
        const Vec numbers = Keys::unpack(square[word], i);
        store(to + (channel + at + i) * kPanel, Keys::kBlock ? numbers * scales : numbers);
      }
    }
  }

  // Panels of kPanel channels, token by token.
  void widen_values(long start, long count) {
    const CacheRows keys = keys_, values = values_;
    const long size = size_, whole = size / kPanel * kPanel, last = end_ - 1;
    for (long token = 0; token < count; ++token) {
      const Row row = values[start + token];
      prefetch<Keys>(keys, std::min(start + kBlock + token, last));
      float* to = block_ + token * kPanel;
      for (long channel = 0; channel < whole; channel += kPanel, to += kBlock * kPanel) {
        const Vec low = Values::decode(row, channel, kLanes), high = Values::decode(row, channel + kLanes, kLanes);
        store(to, low), store(to + kLanes, high);
      }
      if (const long left = size - whole) {
        store(to, Values::decode(row, whole, left));
        store(to + kLanes, left > kLanes ? Values::decode(row, whole + kLanes, left - kLanes) : Vec{});
      }
    }
  }

  // Pages are scattered, so the hardware cannot guess the next one.
  template <class Stored>
  static INLINE void prefetch(const CacheRows& rows, long position) {
    const Row row = rows[position];
    for (long i = 0; i < rows.code_bytes; i += kCacheLine) __builtin_prefetch(row.codes + i, 0, 2);
    if constexpr (Stored::kBlock) __builtin_prefetch(row.scales, 0, 2);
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

  const CacheRows keys_, values_;
  const long size_, padded_, group_, queries_, first_position_, end_;
  float *block_, *query_, *sum_, *weights_, *total_, *peak_;
};

}  // namespace

Op attend(Heads out, Heads queries, PagedKV kv, Batch batch, float scale, Unused) {
  const long kv_heads = kv.keys.shape[1], group = queries.shape[1] / kv_heads, capacity = batch.sequences.shape[0];
  REQUIRE(std::equal(out.shape, out.shape + 3, queries.shape) && out.shape[0] == capacity);
  REQUIRE(group * kv_heads == out.shape[1]);
  const long span = std::max(1L, kTaskQueries / group);
  return for_format(kv, out.shape[2], [&]<class Keys, class Values>(Keys, Values) -> Op {
    return {[=] { return live_rows(batch.rows.live, capacity) * kv_heads; },
            [=](long task) {
              const long rows = live_rows(batch.rows.live, capacity), row = task % rows, kv_head = task / rows;
              const int sequence = *batch.sequences[row];
              if ((row - *batch.row_starts[sequence]) % span) return;  // an earlier row's task covers this one
              const long tokens = std::min(span, *batch.row_starts[sequence + 1] - row);
              const auto pairs_of = [=](const Heads& heads) {
                return [=](long q) { return heads[row + q / group] + (kv_head * group + q % group) * heads.stride[1]; };
              };
              Attention<Keys, Values>(kv, sequence, kv_head, out.shape[2], tokens, group, *batch.rows.positions[row])
                  .run(pairs_of(queries), pairs_of(out), scale);
            }};
  });
}

}  // namespace ISA
