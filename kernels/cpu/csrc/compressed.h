// The kernels of ../../compressed.py and ../../streams.py, and how their rows are stored.
#pragma once

#include "encodings.h"
#include "heads.h"
#include "tile.h"

namespace ISA {

struct PagedRows {
  PagedKV kv;
  long ratio, page_size;
};

struct Pools {  // what a compressor uses of a PagedState
  Tensor<float, 4> state;
  IntList sources, targets;
};

struct Compressor {
  long ratio;
  std::optional<Floats> bias;
  bool overlaps;
};

struct Candidates {
  Table blocks;
  long size;
};

struct Picks {
  Selection selection;
  IntList lasts;
};

struct Attending {
  Rotary rotary;
  float scale;
  FloatList sinks;
  long window;
  std::optional<float> query_eps;
  std::optional<IntList> up_to;
};

struct Mixer {
  Floats weight;
  FloatList bias, scales;
  float norm_eps, eps;
  long rounds;
};

// Finds one sequence's entries.
class EntryRows : public CacheRows {
 public:
  EntryRows(const PagedRows& cache, int sequence)
      : CacheRows(cache.kv.keys, cache.kv.key_scales, cache.kv, sequence, 0),
        table_(cache.kv.pages[*cache.kv.page_starts[sequence]]),
        ratio_(cache.ratio),
        places_(cache.kv.keys.shape[2]),
        page_shift_(std::countr_zero<uint64_t>(cache.page_size)) {}

  INLINE Row entry(long number) const {
    const int32_t page = table_[((number + 1) * ratio_ - 1) >> page_shift_], place = number & (places_ - 1);
    return numbered(page < 0 ? ~(~page * places_ + place) : page * places_ + place);
  }

 private:
  const int32_t* table_;
  long ratio_, places_;
  int page_shift_;
};

// Rows of one size in any encoding. It is chosen at run time, as a model mixes several under one softmax.
struct RowCoding {
  Encoding encoding;
  Type type;
  long size;

  static RowCoding of(const PagedRows& cache, long size);
  void encode(Row row, const float* x) const;
  // Into panels of kPanel channels, which are `stride` apart and have those of each row in turn. Zeros pad the last.
  void decode(float* panels, long stride, const Row* rows, long count) const;
};

// RoPE on neighbouring pairs of a head's last channels.
class TailTurn {
 public:
  TailTurn(Rotary rotary, int position, long size, float* memory)
      : turn_((rotary.interleaved = true, rotary), position, memory), first_(size - 2 * rotary.frequencies.shape[0]) {}

  void operator()(float* head) const { turn_(head + first_); }

 private:
  Turn turn_;
  long first_;
};

// The query's product with each of kLanes rows that were decoded into so many panels.
INLINE Vec products(const float* query, const float* rows, long stride, long panels) {
  Vec sums[kLanes] = {};
  for (long panel = 0; panel < panels; ++panel, query += kPanel, rows += stride) {
    const Vec low = load(query), high = load(query + kLanes);
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      sums[i] = fma(high, load(rows + i * kPanel + kLanes), fma(low, load(rows + i * kPanel), sums[i]));
    }
  }
  return reduce_each(sums, [](Vec a, Vec b) INLINED { return a + b; });
}

inline float inverse_rms(const float* x, long size, float eps) {
  return 1 / std::sqrt(sum_of_squares(x, size) / size + eps);
}

Op store_rows(Floats x, std::optional<Norm> norm, std::optional<Rotary> rotary, PagedRows cache, Batch batch);
Op compress(Floats out, Floats projected, Compressor compressor, Pools paged, Batch batch);
Op score_entries(Floats scores, Heads queries, Floats weights, Rotary rotary, PagedRows index,
                 std::optional<Candidates> among, Batch batch, long first);
Op pick_entries(Picks picks, std::optional<Candidates> kept, Floats scores, long ratio, std::optional<Candidates> among,
                Batch batch, long first, Unused);
Op attend_compressed(Tensor<void, 3> out, std::optional<Tensor<void, 3>> out_scales, Heads queries, Attending how,
                     PagedRows window, std::optional<PagedRows> entries, std::optional<Selection> selection,
                     Batch batch, Unused);

Op weigh_streams(Floats mixes, Heads streams, Mixer mixer, IntList live, Unused);
Op collapse_streams(Floats out, Heads streams, Floats mixes, std::optional<Norm> norm, IntList live);
Op update_streams(Heads streams, Floats update, Floats mixes, IntList live);
Op look_up_tokens(Table out, Table table, Table slot_table, Rows rows);
Op add_engram(Heads streams, Floats projected, Floats weight, float eps, IntList live);

}  // namespace ISA
