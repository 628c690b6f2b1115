// Keys in two bits a channel, as ../../reference/encodings.py defines them, and the attention that they predict.
//
// A page holds its tokens' first words side by side, then their second words, so a vector takes a token in each lane.
#include "encodings.h"
#include "heads.h"

namespace ISA {
namespace {

constexpr int kPerWord = 16;
constexpr int kHalfWord = kPerWord / 2;  // so many codes can be masked out of a word and still be exact as floats
constexpr long kQueries = 4;             // that share one unpacking
constexpr long kLineTokens = 16, kLead = 8 * kLineTokens;  // whose words fill a cache line; how far ahead to fetch

// One sequence's summaries for one head.
struct Summaries {
  Summaries(const PagedIndex& index, int sequence, long head)
      : pages(index.pages[*index.page_starts[sequence]]),
        words(static_cast<uint32_t*>(index.keys.data) + head * index.keys.stride[1]),
        scales(static_cast<bf16*>(index.scales->data) + head * index.scales->stride[1]),
        word_stride(index.keys.stride[0]),
        scale_stride(index.scales->stride[0]),
        page_size(index.keys.shape[3]),
        shift(std::countr_zero<uint64_t>(page_size)) {}

  INLINE uint32_t* first_word(long at) const {
    return words + pages[at >> shift] * word_stride + (at & (page_size - 1));
  }
  INLINE bf16* scale(long at) const { return scales + pages[at >> shift] * scale_stride + (at & (page_size - 1)); }

  // Of the kLanes tokens from `at`. Those past `last` are garbage, but in a page of the sequence's own.
  INLINE Bits words_at(long at, long last, long word) const {
    if (page_size >= kLanes) return read<Bits>(first_word(std::min(at, last & -kLanes)) + word * page_size);
    return (Bits)from_lanes([&](int i) { return read<float>(first_word(std::min(at + i, last)) + word * page_size); });
  }
  INLINE Vec scales_at(long at, long last) const {
    if (page_size >= kLanes) return load(scale(std::min(at, last & -kLanes)));
    return from_lanes([&](int i) { return load(scale(std::min(at + i, last)), 1)[0]; });
  }

  // Pages are scattered, so the hardware cannot guess the next one.
  INLINE void prefetch(long at, long words) const {
    for (long word = 0; word < words; ++word) __builtin_prefetch(first_word(at) + word * page_size);
    __builtin_prefetch(scale(at));
  }

  const int32_t* pages;
  uint32_t* words;
  bf16* scales;
  long word_stride, scale_stride, page_size;
  int shift;
};

// logits[q * stride + t] for so many queries. Each query is scaled for codes that are left in place, and is followed by
// what it adds to every product, as the codes 0 to 3 stand for -1.5 to 1.5.
template <int Queries>
void estimate(float* logits, long stride, const float* queries, long size, const Summaries& summaries, long length) {
  constexpr int kWidth = Queries > 2 ? 2 : 4;  // vectors of tokens: enough sums to keep the multipliers busy
  for (long at = 0; at < length; at += kWidth * kLanes) {
    for (long ahead = at + kLead; ahead < std::min(length, at + kLead + kWidth * kLanes); ahead += kLineTokens)
      summaries.prefetch(ahead, size / kPerWord);
    Vec sums[Queries][kWidth];
    UNROLLED for (int q = 0; q < Queries; ++q) {
      UNROLLED for (int v = 0; v < kWidth; ++v) sums[q][v] = splat(queries[q * (size + 1) + size]);
    }
    for (long channel = 0; channel < size; channel += kHalfWord) {
      Bits words[kWidth];
      UNROLLED for (int v = 0; v < kWidth; ++v) words[v] =
          summaries.words_at(at + v * kLanes, length - 1, size_t(channel) / kPerWord) >> 2 * (channel & kHalfWord);
      UNROLLED for (int i = 0; i < kHalfWord; ++i) {
        UNROLLED for (int v = 0; v < kWidth; ++v) {
          const Vec codes = __builtin_convertvector((Ints)(words[v] & 3u << 2 * i), Vec);
          UNROLLED for (int q = 0; q < Queries; ++q) sums[q][v] =
              fma(splat(queries[q * (size + 1) + channel + i]), codes, sums[q][v]);
        }
      }
    }
    UNROLLED for (int v = 0; v < kWidth; ++v) {
      const Vec scales = summaries.scales_at(at + v * kLanes, length - 1);
      UNROLLED for (int q = 0; q < Queries; ++q) store(logits + q * stride + at + v * kLanes, sums[q][v] * scales);
    }
  }
}

void add_softmax(float* total, float* logits, long length) {
  std::fill(logits + length, logits + round_up(length, kLanes), -kInfinity);
  Vec peaks = splat(-kInfinity), sum = {};
  for (long i = 0; i < length; i += kLanes) peaks = max(peaks, load(logits + i));
  const float peak = max_of(peaks);
  for (long i = 0; i < length; i += kLanes) {
    const Vec weights = exp_nonpositive(load(logits + i) - peak);
    store(logits + i, weights), sum += weights;
  }
  const float share = 1 / sum_of(sum);
  for (long i = 0; i < length; ++i) total[i] += logits[i] * share;
}

}  // namespace

Op store_summaries(PagedIndex index, PagedKV kv, Batch batch) {
  const long heads = kv.keys.shape[1], size = index.keys.shape[2] * kPerWord;
  REQUIRE(index.scales && index.scales->type == Type::bf16 && index.keys.type == Type::i32);
  REQUIRE(index.keys.shape[1] == heads && (!index.centers || index.centers->shape[1] == size));
  return for_format(kv, size, size, [&]<class Keys, class Values>(Keys, Values) {
    return for_rows(batch.rows.live, batch.sequences.shape[0], [=](long row) {
      const int position = *batch.rows.positions[row], sequence = *batch.sequences[row];
      if (!kv.stripe.has(position)) return;
      float* key = scratch(size);
      for (long h = 0; h < heads; ++h) {
        const auto decode =
            Keys::decoder(CacheRows(kv.keys, kv.key_scales, kv, sequence, h)[kv.stripe.place(position)], 0);
        for (long i = 0; i < size; i += kLanes) store(key + i, decode(i, kLanes));
        if (!kv.key_scales && index.centers) std::transform(key, key + size, (*index.centers)[h], key, std::minus());
        if (!kv.key_scales) mix(key, size);
        const float squares = std::inner_product(key, key + size, key, 0.f) + 1e-20f, step = std::sqrt(squares / size);
        const Summaries summaries(index, sequence, h);
        float agreement = 1e-10f;
        for (long word = 0; word < size / kPerWord; ++word) {
          uint32_t codes = 0;
          for (int i = 0; i < kPerWord; ++i) {
            const float x = key[word * kPerWord + i];
            const uint32_t code = (x >= -step) + (x >= 0) + (x >= step);
            codes |= code << 2 * i, agreement += x * (code - 1.5f);
          }
          summaries.first_word(position)[word * summaries.page_size] = codes;
        }
        store(summaries.scale(position), splat(squares / agreement), 1);
      }
    });
  });
}

Op score_summaries(Heads scores, Heads queries, bool mixed, PagedIndex index, Batch batch, float scale, long first) {
  const long kv_heads = scores.shape[1], group = queries.shape[1] / kv_heads, size = queries.shape[2];
  REQUIRE(index.scales && index.keys.shape[1] == kv_heads && index.keys.shape[2] * kPerWord == size);
  REQUIRE(first + scores.shape[0] <= batch.sequences.shape[0] && group * kv_heads == queries.shape[1]);
  return {[=] { return live_rows_from(first, batch, scores.shape[0]) * kv_heads; },
          [=](long task) {
            const long rows = live_rows_from(first, batch, scores.shape[0]), row = first + task % rows, h = task / rows;
            const long length = *batch.rows.positions[row] + 1, stride = round_up(length, 4 * kLanes);
            const Summaries summaries(index, *batch.sequences[row], h);
            float *total = scores[row - first] + h * scores.stride[1],
                  *logits = scratch(kQueries * (stride + size + 1));
            float* scaled = logits + kQueries * stride;
            std::fill_n(total, length, 0.f);
            for (long done = 0; done < group; done += kQueries) {
              const long count = std::min(kQueries, group - done);
              for (long q = 0; q < count; ++q) {
                float* query = scaled + q * (size + 1);
                std::copy_n(queries[row] + (h * group + done + q) * queries.stride[1], size, query);
                if (!mixed) mix(query, size);
                query[size] = -1.5f * scale * std::accumulate(query, query + size, 0.f);
                for (long i = 0; i < size; ++i) query[i] *= scale / (1 << 2 * (i % kHalfWord));
              }
              constexpr std::array kEstimates = {estimate<1>, estimate<2>, estimate<3>, estimate<4>};
              kEstimates[count - 1](logits, stride, scaled, size, summaries, length);
              for (long q = 0; q < count; ++q) add_softmax(total, logits + q * stride, length);
            }
          }};
}

}  // namespace ISA
