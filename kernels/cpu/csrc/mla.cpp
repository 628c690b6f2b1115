// What latent attention and its indexer need besides attention itself.
#include "encodings.h"
#include "heads.h"
#include "tile.h"

namespace ISA {
namespace {

constexpr long kBlock = 48;         // index keys that are widened at a time
constexpr long kTaskTokens = 2048;  // of one context, so that a lone decode still has work for every thread

template <class T>
T* index_key(const PagedIndex& index, int sequence, long position) {
  const long page_size = index.keys.shape[2], page = *index.pages[*index.page_starts[sequence] + position / page_size];
  return static_cast<T*>(index.keys.data) + page * index.keys.stride[0] + position % page_size * index.keys.stride[2];
}

}  // namespace

Op store_latent(Floats compressed, Norm norm, Rotary rotary, PagedKV kv, Batch batch) {
  const long rank = norm.weight.shape[0], size = compressed.shape[1] - rank;
  REQUIRE(compressed.shape[0] == batch.sequences.shape[0] && rotary.frequencies.shape[0] * 2 == size);
  return for_format(kv, size, rank, [&]<class Keys, class Values>(Keys, Values) {
    return for_rows(batch.rows.live, compressed.shape[0], [=](long row) {
      const int position = *batch.rows.positions[row], sequence = *batch.sequences[row];
      if (!kv.stripe.has(position)) return;
      float *latent = compressed[row], *key = latent + rank;
      normalize(latent, latent, rank, norm);
      Turn(rotary, position, scratch(size))(key);
      Keys::encode(CacheRows(kv.keys, kv.key_scales, kv, sequence, 0)[kv.stripe.place(position)], key, size);
      Values::encode(CacheRows(kv.values, kv.value_scales, kv, sequence, 0)[kv.stripe.place(position)], latent, rank);
    });
  });
}

Op store_index(Floats keys, Norm norm, FloatList bias, Rotary rotary, PagedIndex index, Batch batch) {
  const long size = keys.shape[1];
  REQUIRE(keys.shape[0] == batch.sequences.shape[0] && index.keys.shape[3] == size);
  REQUIRE(norm.weight.shape[0] == size && bias.shape[0] == size && rotary.frequencies.shape[0] * 2 <= size);
  return for_type(index.keys.type, [&]<class T>(T) {
    return for_rows(batch.rows.live, keys.shape[0], [=](long row) {
      const int position = *batch.rows.positions[row];
      float* key = keys[row];
      const float mean = std::accumulate(key, key + size, 0.f) / size;
      for (long i = 0; i < size; ++i) key[i] -= mean;
      normalize(key, key, size, norm);
      for (long i = 0; i < size; ++i) key[i] += bias.data[i];
      Turn(rotary, position, scratch(size))(key);
      Plain<T>::encode({reinterpret_cast<uint8_t*>(index_key<T>(index, *batch.sequences[row], position))}, key, size);
    });
  });
}

// The query's heads are the product's panels, so keys need no transposing.
Op score_index(Heads scores, Heads queries, Floats weights, Rotary rotary, PagedIndex index, Batch batch, long first) {
  const long heads = queries.shape[1], size = queries.shape[2], width = round_up(heads, kPanel);
  const long stride = round_up(size, kLanes), parts = ceil_div(scores.shape[2], kTaskTokens);
  REQUIRE(scores.shape[1] == 1 && weights.shape[1] == heads && index.keys.shape[3] == size);
  REQUIRE(first + scores.shape[0] <= batch.sequences.shape[0] && rotary.frequencies.shape[0] * 2 <= size);
  return for_type(index.keys.type, [&]<class T>(T) -> Op {
    return {[=] { return live_rows_from(first, batch, scores.shape[0]) * parts; },
            [=](long task) {
              const long row = first + task / parts, begin = task % parts * kTaskTokens;
              const long end = std::min<long>(begin + kTaskTokens, *batch.rows.positions[row] + 1);
              if (begin >= end) return;
              float* panels = scratch(width * (size + 2 + kBlock) + (kBlock + 2) * stride);
              float *gains = panels + width * size, *zeros = gains + width, *products = zeros + width;
              float *keys = products + kBlock * width, *query = keys + kBlock * stride;
              std::fill(panels, products, 0.f);
              std::copy_n(weights[row], heads, gains);
              const Turn turn(rotary, *batch.rows.positions[row], query + stride);
              for (long h = 0; h < heads; ++h) {
                std::copy_n(queries[row] + h * queries.stride[1], size, query);
                turn(query);
                for (long i = 0; i < size; ++i) panels[(h / kPanel * size + i) * kPanel + h % kPanel] = query[i];
              }
              for (long start = begin; start < end; start += kBlock) {
                const long count = std::min(kBlock, end - start);
                for (long t = 0; t < count; ++t) {
                  const T* key = index_key<T>(index, *batch.sequences[row], start + t);
                  for (long i = 0; i < size; i += kLanes) store(keys + t * stride + i, load(key + i, size - i));
                }
                multiply<false, float>({products, width, zeros, 0, keys, stride, panels, size * kPanel, size}, count,
                                       width / kPanel);
                for (long t = 0; t < count; ++t) {
                  Vec sum = {};
                  for (long h = 0; h < width; h += kLanes)
                    sum = fma(max(load(products + t * width + h), Vec{}), load(gains + h), sum);
                  scores[row - first][start + t] = sum_of(sum);
                }
              }
            }};
  });
}

}  // namespace ISA
