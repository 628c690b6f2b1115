// Paged flash attention, one path for prefill and decode, dense and sparse, plain and latent.
//
// A task is one KV head and a few neighbouring tokens of one sequence. It walks the context in blocks: widens the
// block into panels, multiplies, and folds the result into a running softmax. Blocks begin at fixed positions, so a
// token's output does not depend on how its prompt was cut into steps. A unit multiplies a bf16 cache as it is, by
// queries and weights that are rounded to bf16.
#include "heads.h"
#include "paired_block.h"

namespace ISA {
namespace {

constexpr long kBlock = 64;        // context tokens at a time
constexpr long kTaskQueries = 96;  // (token, head) pairs that share one widened block
constexpr long kTaskHeads = 32;    // a latent cache has one KV head, and a lone decode must still be shared out
constexpr long kRun = 64;          // channels of a value that are widened in straight-line code
static_assert(kBlock <= std::size(kZeros) && kBlock % kPanel == 0);

// What a call's tasks have in common.
struct Job {
  const Unit* unit;
  Heads out, queries;
  PagedKV kv;
  std::optional<Selection> selection;
  std::optional<Rotary> latent;  // if set, `out` holds queries for the values, and this turns those for the keys
  Batch batch;
  float scale;
  std::optional<Floats> sums;
  Softmax softmax = {};
};

template <class Keys, class Values>
class Attention {
 public:
  // For `group` heads from `first_head`, of `tokens` rows from `row`. The first row sees `first_visible` positions,
  // and each later row one more. Only those in `stripe` are there.
  Attention(const Job& job, long row, long tokens, long first_head, long group, long kv_head, long first_visible,
            Stripe stripe)
      : job_(job),
        stripe_(stripe),
        unit_(std::is_same_v<Keys, Plain<bf16>> ? job.unit : nullptr),
        keys_(job.kv.keys, job.kv.key_scales, job.kv, *job.batch.sequences[row], kv_head),
        values_(job.kv.values, job.kv.value_scales, job.kv, *job.batch.sequences[row], kv_head),
        selected_(job.selection ? job.selection->rows[row + tokens - 1] : nullptr),
        row_(row),
        first_head_(first_head),
        key_size_(job.queries.shape[2]),
        size_(job.out.shape[2]),
        padded_(round_up(size_, kPanel)),
        depth_(job.latent ? key_size_ + size_ : key_size_),
        deep_(round_up(depth_, unit_ ? kPairDepth : kPanel)),
        group_(group),
        queries_(tokens * group),
        first_position_(first_visible - 1),
        end_(stripe.held(first_position_ + tokens)),
        window_(job.kv.window ? job.kv.window : first_position_ + tokens),
        begin_(std::clamp<long>(job.kv.seen_from ? *(*job.kv.seen_from)[*job.batch.sequences[row]] : 0,
                                oldest(first_position_), std::max(0L, end_ - 1))) {
    const long height = queries_ + (unit_ ? kSpareRows : 0), rounded = unit_ ? height * (deep_ + kBlock) / 2 : 0;
    block_ = scratch(kBlock * deep_ + rounded + height * (padded_ + kBlock) + queries_ * (deep_ + kLanes + 1));
    rounded_query_ = reinterpret_cast<bf16*>(block_ + kBlock * deep_);
    rounded_weights_ = rounded_query_ + (unit_ ? height * deep_ : 0);
    query_ = block_ + kBlock * deep_ + rounded;
    sum_ = query_ + queries_ * deep_;
    weights_ = sum_ + height * padded_;
    total_ = weights_ + height * kBlock;
    peak_ = total_ + queries_ * kLanes;
    std::fill(sum_, peak_, 0.f);
    std::fill_n(peak_, queries_, std::numeric_limits<float>::lowest());  // finite, as a window may hide a whole block
    for (long q = 0; job.softmax.sinks && q < queries_; ++q)
      peak_[q] = std::max(peak_[q], job.softmax.sinks->data[first_head + q % group]), total_[q * kLanes] = 1;
  }

  void run() {
    load_queries();
    Block blocks[2];
    if (end_) locate(blocks[begin_ / kBlock % 2], begin_ / kBlock * kBlock);
    for (long start = begin_ / kBlock * kBlock; start < end_; start += kBlock) {
      Block &block = blocks[start / kBlock % 2], &next = blocks[1 - start / kBlock % 2];
      locate(next, std::min(start + kBlock, end_ - 1));
      const long count = std::min(kBlock, end_ - start);
      // The queries that come before this block.
      const long skip = std::max(0L, start * stripe_.count + stripe_.rank - first_position_) * group_;
      unit_ ? score_pairs(block, next, count, skip) : score(block, next, count, skip);
      for (long q = skip; q < queries_; ++q) {
        const long position = first_position_ + q / group_;
        fold(q, std::max(begin_, oldest(position)) - start, std::min(count, stripe_.held(position + 1) - start));
      }
      unit_ ? mix_pairs(block, next, count, skip) : mix(block, next, count, skip);
    }
    for (long q = 0; q < queries_; ++q) {
      const float total = sum_of(load(total_ + q * kLanes)), *sum = sum_ + q * padded_;
      std::transform(sum, sum + size_, vector_of(job_.out, q), [=](float x) { return total ? x / total : 0; });
      if (job_.sums)
        (*job_.sums)[row_ + q / group_][first_head_ + q % group_] = total ? peak_[q] + std::log(total) : -1e30f;
    }
  }

 private:
  struct Block {
    Row keys[kBlock], values[kBlock];
  };

  // The first position in another's window.
  long oldest(long position) const { return job_.kv.chunked ? position / window_ * window_ : position + 1 - window_; }

  // For the q-th (token, head) pair.
  float* vector_of(const Heads& heads, long q) const {
    return heads[row_ + q / group_] + (first_head_ + q % group_) * heads.stride[1];
  }

  void load_queries() {
    for (long q = 0; q < queries_; ++q) std::copy_n(vector_of(job_.queries, q), key_size_, query_ + q * deep_);
    for (long first = 0; job_.latent && first < queries_; first += group_) {
      const Turn turn(*job_.latent, *job_.batch.rows.positions[row_ + first / group_], block_);
      for (long q = first; q < first + group_; ++q)
        turn(query_ + q * deep_), std::copy_n(vector_of(job_.out, q), size_, query_ + q * deep_ + key_size_);
    }
    for (float* query = query_; query < sum_; query += deep_)
      std::transform(query, query + depth_, query, [scale = job_.scale](float x) { return x * scale; });
    for (long q = 0; unit_ && q < queries_; ++q)
      for (long i = 0; i < deep_; i += kLanes)
        store(rounded_query_ + q * deep_ + i, load(query_ + q * deep_ + i, depth_ - i));
  }

  // Scores the block's first `count` tokens, for the queries from `first` on.
  void score(const Block& block, const Block& next, long count, long first) {
    widen_keys<Keys>(block_, block.keys, block.values, key_size_, count);
    if (job_.latent) widen_keys<Values>(block_ + key_size_ * kPanel, block.values, next.values, size_, count);
    multiply<false, float>(
        {weights_ + first * kBlock, kBlock, kZeros, 0, query_ + first * deep_, deep_, block_, deep_ * kPanel, depth_},
        queries_ - first, ceil_div(count, kPanel));
  }

  // Adds their values to the sums, by their weights.
  void mix(const Block& block, const Block& next, long count, long first) {
    widen_values(block, next, count);
    float* sum = sum_ + first * padded_;
    multiply<false, float>(
        {sum, padded_, sum, padded_, weights_ + first * kBlock, kBlock, block_, kBlock * kPanel, count},
        queries_ - first, padded_ / kPanel);
  }

  void score_pairs(const Block& block, const Block& next, long count, long first) {
    const long stride = deep_ / 2 * kPanel;
    pair_keys(block_, stride, block.keys, block.values, count, key_size_, job_.latent ? key_size_ : deep_);
    if (job_.latent)
      pair_keys(block_ + key_size_ / 2 * kPanel, stride, block.values, next.values, count, size_, deep_ - key_size_);
    for (long panel = 0; panel * kPanel < count; ++panel)
      unit_->multiply({weights_ + first * kBlock + panel * kPanel, kBlock, kZeros, 0, rounded_query_ + first * deep_,
                       deep_, reinterpret_cast<uint32_t*>(block_ + panel * stride), deep_},
                      queries_ - first);
  }

  // Tokens past `count` weigh nothing.
  void mix_pairs(const Block& block, const Block& next, long count, long first) {
    const long depth = round_up(count, kPairDepth), stride = kBlock / 2 * kPanel;
    for (long i = first * kBlock; i < queries_ * kBlock; i += kLanes) store(rounded_weights_ + i, load(weights_ + i));
    pair_values(block_, stride, block.values, next.keys, depth, size_);
    float* sum = sum_ + first * padded_;
    for (long panel = 0; panel * kPanel < padded_; ++panel, sum += kPanel)
      unit_->multiply({sum, padded_, sum, padded_, rounded_weights_ + first * kBlock, kBlock,
                       reinterpret_cast<uint32_t*>(block_ + panel * stride), depth},
                      queries_ - first);
  }

  // Outside the context or before the window, the nearest token stands in; `fold` masks it.
  void locate(Block& block, long start) const {
    const long count = std::min(kBlock, end_ - start), gone = std::max(0L, begin_ - start);
    if (!selected_)
      keys_.list(block.keys + gone, start + gone, count - gone),
          values_.list(block.values + gone, start + gone, count - gone);
    if (gone) std::fill_n(block.keys, gone, block.keys[gone]), std::fill_n(block.values, gone, block.values[gone]);
    for (long i = 0; selected_ && i < count; ++i)
      block.keys[i] = keys_.numbered(selected_[start + i]), block.values[i] = values_.numbered(selected_[start + i]);
    std::fill(block.keys + count, block.keys + kBlock, block.keys[count - 1]);
    std::fill(block.values + count, block.values + kBlock, block.values[count - 1]);
  }

  // Panels of kPanel tokens, channel by channel. Meanwhile the values in `ahead` are fetched.
  template <class Stored>
  void widen_keys(float* panels, const Row* rows, const Row* ahead, long size, long count) const {
    constexpr long kStep = kLanes * Stored::kPerWord;
    for (long token = 0; token < round_up(count, kPanel); token += kLanes, rows += kLanes, ahead += kLanes) {
      float* to = panels + token / kPanel * deep_ * kPanel + token % kPanel;
      long channel = 0;
      for (; channel + kStep <= size; channel += kStep) widen_square<Stored>(to, rows, ahead, channel, kStep);
      if (channel < size) widen_square<Stored>(to, rows, ahead, channel, size - channel);
    }
  }

  // A word of kLanes tokens becomes a vector, so narrower keys need fewer transposes.
  template <class Stored>
  static INLINE void widen_square(float* to, const Row* rows, const Row* ahead, size_t channel, long channels) {
    Vec square[kLanes], scales = {}, scale = {};
    UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = Stored::words(rows[i], channel, channels);
    transpose(square);
    UNROLLED for (int word = 0; word < kLanes; ++word) {
      const long at = word * Stored::kPerWord;
      prefetch<Values, kLanes * Stored::kPerWord>(ahead[word], channel);
      if (at >= channels) continue;
      if constexpr (Stored::kBlock) {
        // A word may end beyond the row's scales, but not beyond the page, as more scales or spare bytes follow.
        const long first = (channel + at) / Stored::kBlock;
        if (at % (4L * Stored::kBlock) == 0)
          scales = from_lanes([=](int i) INLINED { return read<float>(rows[i].scales + first); });
        scale = Stored::unpack_scale(scales, at / Stored::kBlock % 4);
      }
      UNROLLED for (int i = 0; i < Stored::kPerWord; ++i) {
        const Vec numbers = Stored::unpack(square[word], i);
        store(to + (channel + at + i) * kPanel, Stored::kBlock ? numbers * scale : numbers);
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

  // Turns a query's scores into weights, of which those from `hidden` up to `visible` count, and rescales what it has
  // so far.
  void fold(long q, long hidden, long visible) {
    float* weights = weights_ + q * kBlock;
    if (const float cap = job_.softmax.cap)
      for (long i = 0; i < kBlock; i += kLanes)
        store(weights + i, (2 * sigmoid(load(weights + i) * (2 / cap)) - 1) * cap);
    if (hidden > 0) std::fill_n(weights, std::min(hidden, kBlock), -kInfinity);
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

  const Job& job_;
  const Stripe stripe_;
  const Unit* const unit_;
  const CacheRows keys_, values_;
  const int32_t* selected_;
  const long row_, first_head_, key_size_, size_, padded_, depth_, deep_, group_, queries_, first_position_, end_;
  const long window_, begin_;
  float *block_, *query_, *sum_, *weights_, *total_, *peak_;
  bf16 *rounded_query_, *rounded_weights_;
};

// Rows share a task while each sees all that the one before it does. With a selection, that ends once it is full.
Op attention(const Job& job) {
  const long heads = job.out.shape[1], kv_heads = job.kv.keys.shape[1], capacity = job.batch.sequences.shape[0];
  REQUIRE(std::equal(job.out.shape, job.out.shape + 2, job.queries.shape) && job.out.shape[0] == capacity);
  REQUIRE(heads % kv_heads == 0 && (job.latent || job.out.shape[2] <= job.queries.shape[2]));
  REQUIRE(!job.kv.window || (!job.selection && job.kv.stripe.count == 1));
  REQUIRE(!job.selection || job.kv.stripe.count == 1 || job.selection->counts);
  REQUIRE(!job.sums || std::equal(job.out.shape, job.out.shape + 2, job.sums->shape));
  long group = heads / kv_heads;
  while (group > kTaskHeads && group % 2 == 0) group /= 2;
  const long span = std::max(1L, kTaskQueries / group);
  const long most_visible = job.selection ? job.selection->rows.shape[1] : INT32_MAX;
  return for_format(job.kv, job.queries.shape[2], job.out.shape[2], [&]<class Keys, class Values>(Keys, Values) -> Op {
    return {[=] { return live_rows(job.batch.rows.live, capacity) * (heads / group); },
            [=](long task) {
              const Batch& batch = job.batch;
              const long rows = live_rows(batch.rows.live, capacity), row = task % rows, head = task / rows * group;
              const long sequence = *batch.sequences[row], position = *batch.rows.positions[row];
              long tokens = 1, visible = position + 1;
              Stripe stripe = job.kv.stripe;
              if (position < most_visible) {
                if ((row - *batch.row_starts[sequence]) % span) return;  // an earlier row's task covers this one
                tokens = std::min({span, *batch.row_starts[sequence + 1] - row, most_visible - position});
              } else {
                visible = job.selection->counts ? *(*job.selection->counts)[row] : most_visible, stripe = {};
              }
              Attention<Keys, Values>(job, row, tokens, head, group, head / (heads / kv_heads), visible, stripe).run();
            }};
  });
}

}  // namespace

Op attend(const Unit* unit, Heads out, Heads queries, PagedKV kv, Batch batch, float scale, Unused,
          std::optional<Softmax> softmax, std::optional<Floats> sums) {
  REQUIRE(!softmax || !softmax->sinks || softmax->sinks->shape[0] == out.shape[1]);
  return attention({unit, out, queries, kv, {}, {}, batch, scale, sums, softmax.value_or(Softmax{})});
}

Op attend_selected(const Unit* unit, Heads out, Heads queries, PagedKV kv, Selection selection, Batch batch,
                   float scale, Unused, std::optional<Floats> sums) {
  return attention({unit, out, queries, kv, selection, {}, batch, scale, sums});
}

Op attend_latent(const Unit* unit, Heads latents, Heads queries, Rotary rotary, PagedKV kv,
                 std::optional<Selection> selection, Batch batch, float scale, Unused, std::optional<Floats> sums) {
  REQUIRE(rotary.frequencies.shape[0] * 2 == queries.shape[2]);
  return attention({unit, latents, queries, kv, selection, rotary, batch, scale, sums});
}

Op merge_attention(Heads out, Tensor<float, 4> parts, Heads sums, std::optional<FloatList> sinks, IntList live) {
  const long stripes = parts.shape[0], heads = out.shape[1], size = out.shape[2];
  REQUIRE(std::equal(out.shape, out.shape + 3, parts.shape + 1) && std::equal(sums.shape, sums.shape + 3, parts.shape));
  REQUIRE(!sinks || sinks->shape[0] == heads);
  return for_rows(live, out.shape[0], [=](long row) {
    float* weights = scratch(stripes);
    for (long h = 0; h < heads; ++h) {
      const float sink = sinks ? sinks->data[h] : -kInfinity;
      float peak = sink;
      for (long s = 0; s < stripes; ++s) peak = std::max(peak, weights[s] = sums[s][row * sums.stride[1] + h]);
      float total = std::exp(sink - peak);
      for (long s = 0; s < stripes; ++s) total += weights[s] = std::exp(weights[s] - peak);
      const long at = row * parts.stride[1] + h * parts.stride[2];
      for (long i = 0; i < size; i += kLanes) {
        Vec sum = {};
        for (long s = 0; s < stripes; ++s) sum = fma(load(parts[s] + at + i, size - i), splat(weights[s]), sum);
        store(out[row] + h * out.stride[1] + i, sum / total, size - i);
      }
    }
  });
}

}  // namespace ISA
