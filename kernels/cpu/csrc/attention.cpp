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
constexpr long kRun = 64;          // channels of a value that are widened in straight-line code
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
    Block blocks[2];
    locate(blocks[0], 0);
    for (long start = 0; start < end_; start += kBlock) {
      Block &block = blocks[start / kBlock % 2], &next = blocks[1 - start / kBlock % 2];
      locate(next, std::min(start + kBlock, end_ - 1));
      const long count = std::min(kBlock, end_ - start);
      const long skip = std::max(0L, start - first_position_) * group_;  // queries that come before this block
      float *weights = weights_ + skip * kBlock, *sum = sum_ + skip * padded_;
      widen_keys(block, count);
      multiply<false, float>(
          {weights, kBlock, kZeros, 0, query_ + skip * padded_, padded_, block_, padded_ * kPanel, size_},
          queries_ - skip, ceil_div(count, kPanel));
      for (long q = skip; q < queries_; ++q) fold(q, std::min(count, first_position_ + q / group_ + 1 - start));
      widen_values(block, next, count);
      multiply<false, float>({sum, padded_, sum, padded_, weights, kBlock, block_, kBlock * kPanel, count},
                             queries_ - skip, padded_ / kPanel);
    }
    for (long q = 0; q < queries_; ++q) {
      const float total = sum_of(load(total_ + q * kLanes));
      std::transform(sum_ + q * padded_, sum_ + q * padded_ + size_, out(q), [=](float x) { return x / total; });
    }
  }

 private:
  struct Block {
    Row keys[kBlock], values[kBlock];
  };

  // Past the context, the last token stands in; `fold` masks it.
  void locate(Block& block, long start) const {
    const long count = std::min(kBlock, end_ - start);
    keys_.list(block.keys, start, count), values_.list(block.values, start, count);
    std::fill(block.keys + count, block.keys + kBlock, block.keys[count - 1]);
    std::fill(block.values + count, block.values + kBlock, block.values[count - 1]);
  }

  // Panels of kPanel tokens, channel by channel.
  void widen_keys(const Block& block, long count) {
    constexpr long kStep = kLanes * Keys::kPerWord;
    const long size = size_;
    for (long token = 0; token < round_up(count, kPanel); token += kLanes) {
      const Row *rows = block.keys + token, *ahead = block.values + token;
      float* to = block_ + token / kPanel * padded_ * kPanel + token % kPanel;
      long channel = 0;
      for (; channel + kStep <= size; channel += kStep) widen_square(to, rows, ahead, channel, kStep);
      if (channel < size) widen_square(to, rows, ahead, channel, size - channel);
    }
  }

  // A word of kLanes tokens becomes a vector, so narrower keys need fewer transposes.
  static INLINE void widen_square(float* to, const Row* rows, const Row* ahead, size_t channel, long channels) {
    Vec square[kLanes], scales = {}, scale = {};
    UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = Keys::words(rows[i], channel, channels);
    transpose(square);
    UNROLLED for (int word = 0; word < kLanes; ++word) {
      const long at = word * Keys::kPerWord;
      prefetch<Values, kLanes * Keys::kPerWord>(ahead[word], channel);
      if (at >= channels) continue;
      if constexpr (Keys::kBlock) {
        // A word may end beyond the row's scales, but not beyond the page, as the values' scales follow.
        const long first = (channel + at) / Keys::kBlock;
        if (at % (4L * Keys::kBlock) == 0)
          scales = from_lanes([=](int i) INLINED { return read<float>(rows[i].scales + first); });
        scale = Keys::unpack_scale(scales, at / Keys::kBlock % 4);
      }
      UNROLLED for (int i = 0; i < Keys::kPerWord; ++i) {
        const Vec numbers = Keys::unpack(square[word], i);
        store(to + (channel + at + i) * kPanel, Keys::kBlock ? numbers * scale : numbers);
      }
    }
  }

  // Panels of kPanel channels, token by token.
  void widen_values(const Block& block, const Block& next, long count) {
    const long size = size_;
    for (long first = 0; first < count; first += kLanes) {
      const Row *rows = block.values + first, *ahead = next.keys + first;
      float* to = block_ + first * kPanel;
      long channel = 0;
      for (; channel + kRun <= size; channel += kRun) widen_run(to + channel * kBlock, rows, ahead, channel, kRun);
      if (channel < size) widen_run(to + channel * kBlock, rows, ahead, channel, size - channel);
    }
  }

  // Up to kRun channels of kLanes tokens.
  static INLINE void widen_run(float* to, const Row* rows, const Row* ahead, long channel, long channels) {
    for (int token = 0; token < kLanes; ++token, to += kPanel) {
      prefetch<Keys, kRun>(ahead[token], channel);
      const auto decode = Values::decoder(rows[token], channel);
      UNROLLED for (int at = 0; at < kRun; at += kPanel) {
        if (at >= channels) break;
        const Vec low = decode(at, channels - at);
        const Vec high = at + kLanes < channels ? decode(at + kLanes, channels - at - kLanes) : Vec{};
        store(to + at * kBlock, low), store(to + at * kBlock + kLanes, high);
      }
    }
  }

  // Pages are scattered, so the hardware cannot guess the next one. A few lines at a time, as a burst would stall.
  template <class Stored, int Channels>
  static INLINE void prefetch(const Row& row, size_t channel) {
    const size_t first = channel * Stored::kBits / 8;
    if (first % kCacheLine) return;
    for (int at = 0; at < Channels * Stored::kBits / 8; at += kCacheLine)
      __builtin_prefetch(row.codes + first + at, 0, 2);
    if (Stored::kBlock && !channel) __builtin_prefetch(row.scales, 0, 2);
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
