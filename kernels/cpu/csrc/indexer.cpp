// Compressed attention's indexer. Its scan is the one part of a token's time that grows with the context.
#include "compressed.h"
#include "dots.h"
#include "ranks.h"

namespace ISA {
namespace {

constexpr long kShortestPart = 1024;  // of a row's keys, as each task prepares the queries anew
constexpr long kAhead = 128;          // keys are located and fetched so long before they are used
constexpr int kNeighbours = std::min(8, kLanes);

// The entries that a row chooses among.
struct Choices {
  long seen, count;
  const int32_t* blocks = nullptr;
  int shift = 0;

  Choices(const Batch& batch, long row, long ratio, const std::optional<Candidates>& among)
      : seen((*batch.rows.positions[row] + 1) / ratio), count(seen) {
    if (!among || seen <= among->blocks.shape[1] * among->size) return;
    blocks = among->blocks[row], shift = std::countr_zero<uint64_t>(among->size);
    count = among->blocks.shape[1] * among->size - (-seen & (among->size - 1));  // the last block is the newest
  }

  INLINE long operator[](long i) const { return blocks ? blocks[i >> shift] << shift | (i & ((1 << shift) - 1)) : i; }
};

// A scorer takes a row's rotated queries, and then scores kLanes keys at a time.
class FloatScorer {
 public:
  static long floats(long heads, long size) { return (heads + kLanes + 1) * round_up(size, kPanel); }

  FloatScorer(const RowCoding& coding, long heads, float* memory)
      : coding_(coding), heads_(heads), padded_(round_up(coding.size, kPanel)), keys_(memory) {
    queries_ = keys_ + kLanes * padded_;
  }

  void set_query(long head, const float* query) {
    uint8_t* bytes = reinterpret_cast<uint8_t*>(keys_);
    const Row row{bytes, bytes + 4 * coding_.size};
    const RowCoding rounding{coding_.encoding, Type::f32, coding_.size};
    rounding.encode(row, query), rounding.decode(queries_ + head * padded_, kPanel, &row, 1);
  }

  Vec operator()(const Row* rows, const float* weights) const {
    coding_.decode(keys_, kLanes * kPanel, rows, kLanes);
    Vec scores = {};
    for (long h = 0; h < heads_; ++h) {
      const Vec product = products(queries_ + h * padded_, keys_, kLanes * kPanel, padded_ / kPanel);
      scores = fma(max(product, Vec{}), splat(weights[h]), scores);
    }
    return scores;
  }

 private:
  const RowCoding coding_;
  const long heads_, padded_;
  float *keys_, *queries_;
};

// Twice an e2m1 is an integer, so a block of MXFP4 keys and queries is multiplied exactly, as bytes. A lane is a key.
template <class Dot>
class IntegerScorer {
  static constexpr int kOffset = 12;  // makes keys unsigned
  static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  struct QueryBlock {
    int8_t parts[8][4];  // for each word of a key, its even channels and then its odd ones
    int32_t excess;      // that the offset adds
    float scale;
  };

 public:
  static long floats(long heads, long size) { return heads * (kLanes + size / 32 * sizeof(QueryBlock) / 4) + size; }

  IntegerScorer(const RowCoding& coding, long heads, float* memory)
      : coding_(coding), heads_(heads), blocks_(coding.size / 32), products_(reinterpret_cast<Vec*>(memory)) {
    queries_ = reinterpret_cast<QueryBlock*>(products_ + heads);
    uint8_t entries[16];
    for (int code = 0; code < 16; ++code) entries[code] = kDoubled[code] + kOffset;
    table_ = byte_table(entries);
  }

  void set_query(long head, const float* query) {
    uint8_t* bytes = reinterpret_cast<uint8_t*>(queries_ + heads_ * blocks_);
    const Row row{bytes, bytes + coding_.size};
    coding_.encode(row, query);
    for (long block = 0; block < blocks_; ++block) {
      QueryBlock& to = queries_[block * heads_ + head];
      to.excess = 0, to.scale = std::bit_cast<float>(row.scales[block] << 23) / 4;
      for (int i = 0; i < 32; ++i) {
        const int8_t doubled = kDoubled[row.codes[block * 16 + i / 2] >> i % 2 * 4 & 15];
        to.parts[i / 8 * 2 + i % 2][i % 8 / 2] = doubled, to.excess += kOffset * doubled;
      }
    }
  }

  INLINE Vec operator()(const Row* rows, const float* weights) const {
    for (long block = 0; block < blocks_; ++block) {
      Vec words[4];
      load_block(words, rows, block);
      Bits parts[8];
      UNROLLED for (int i = 0; i < 8; ++i) parts[i] = look_up(table_, Dot::part((Bits)words[i / 2], i % 2));
      const Vec scales =
          widen_e8m0((Bits)from_lanes([=](int i) INLINED { return std::bit_cast<float>(int(rows[i].scales[block])); }));
      const QueryBlock* query = queries_ + block * heads_;
      for (long h = 0; h < heads_; ++h, ++query) {
        Ints sum = {};
        UNROLLED for (int i = 0; i < 8; ++i) sum = Dot::add(sum, parts[i], Bits{} + read<uint32_t>(query->parts[i]));
        const Vec product = __builtin_convertvector(Dot::total(sum) - query->excess, Vec);
        products_[h] = fma(product, scales * query->scale, block ? products_[h] : Vec{});
      }
    }
    Vec scores = {};
    for (long h = 0; h < heads_; ++h) scores = fma(max(products_[h], Vec{}), splat(weights[h]), scores);
    return scores;
  }

 private:
  // Each quarter of a vector gets one key's block, and is then transposed with the same quarter of the other three.
  static INLINE void load_block(Vec (&words)[4], const Row* rows, long block) {
    UNROLLED for (int i = 0; i < 4; ++i) words[i] =
        load_quarters([=](int at) INLINED { return rows[4 * at + i].codes + 16 * block; });
    const auto swap = [&]<int Span>(int first) INLINED {
      const Vec a = words[first], b = words[first + Span];
      words[first] = shuffle<upper_blocks<Span>>(a, b), words[first + Span] = shuffle<lower_blocks<Span>>(a, b);
    };
    swap.template operator()<2>(0), swap.template operator()<2>(1);
    swap.template operator()<1>(0), swap.template operator()<1>(2);
  }

  // Sixteen bytes from each of kLanes / 4 places.
  static INLINE Vec load_quarters(auto place) {
#if defined(__AVX512F__)
    __m512 all = _mm512_maskz_broadcast_f32x4(0xFFFF, read<__m128>(place(0)));
    UNROLLED for (int at = 1; at < 4; ++at) all =
        _mm512_mask_broadcast_f32x4(all, 15 << 4 * at, read<__m128>(place(at)));
    return all;
#elif defined(__AVX2__)
    return _mm256_set_m128(read<__m128>(place(1)), read<__m128>(place(0)));
#else
    return read<Vec>(place(0));
#endif
  }

  const RowCoding coding_;
  const long heads_, blocks_;
  Vec* products_;
  QueryBlock* queries_;
  ByteTable table_;
};

struct Scan {
  Floats scores;
  Heads queries;
  Floats weights;
  Rotary rotary;
  PagedRows index;
  std::optional<Candidates> among;
  Batch batch;
  long first;
  RowCoding coding;

  long rows() const { return live_rows_from(first, batch, scores.shape[0]); }
  long parts() const { return ceil_div(2 * omp_get_num_threads(), std::max(1L, rows())); }

  template <class Scorer>
  void run(long task) const {
    const long row = first + task / parts(), heads = queries.shape[1], size = coding.size;
    const Choices choices(batch, row, index.ratio, among);
    const long share = std::max(kShortestPart, round_up(ceil_div(choices.count, parts()), kLanes));
    const long begin = task % parts() * share, end = std::min(begin + share, choices.count);
    if (begin >= end) return;
    float *memory = scratch(Scorer::floats(heads, size) + 2 * size), *query = memory + Scorer::floats(heads, size);
    Scorer score(coding, heads, memory);
    const TailTurn turn(rotary, *batch.rows.positions[row], size, query + size);
    for (long h = 0; h < heads; ++h)
      std::copy_n(queries[row] + h * queries.stride[1], size, query), turn(query), score.set_query(h, query);

    const bool in_runs = index.kv.keys.shape[2] >= kNeighbours && (!choices.blocks || among->size >= kNeighbours);
    in_runs ? sweep<kNeighbours>(score, row, choices, begin, end) : sweep<1>(score, row, choices, begin, end);
  }

  // So many keys are always next to each other. Those past the last key are in its page, so they can be read.
  template <int Run>
  void sweep(const auto score, long row, const Choices choices, size_t begin, size_t end) const {
    const EntryRows keys(index, *batch.sequences[row]);
    const long code_bytes = index.kv.keys.stride[2] * size_of(coding.type);
    const long scale_bytes = index.kv.key_scales ? index.kv.key_scales->stride[2] : 0;
    const float* gains = weights[row];
    float* out = scores[row - first];
    Row ring[kAhead / Run];
    const auto locate = [&](size_t at) INLINED {
      const Row key = ring[at % kAhead / Run] = keys.entry(choices[std::min(at, (end - 1) & -Run)]);
      for (long line = 0; line < Run * code_bytes; line += kCacheLine) __builtin_prefetch(key.codes + line);
      __builtin_prefetch(key.scales), __builtin_prefetch(key.scales + Run * scale_bytes - 1);
    };
    for (size_t at = begin; at < begin + kAhead; at += Run) locate(at);
    for (size_t start = begin; start < end; start += kLanes) {
      Row rows[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        const Row key = ring[(start + i / Run * Run) % kAhead / Run];
        rows[i] = {key.codes + i % Run * code_bytes, key.scales + i % Run * scale_bytes};
      }
      for (int i = 0; i < kLanes; i += Run) locate(start + kAhead + i);
      store(out + start, score(rows, gains), end - start);
    }
  }
};

constexpr int even_lane(int i) { return 2 * i; }
constexpr int odd_lane(int i) { return 2 * i + 1; }

// Leaves the greater of each of so many pairs of neighbours.
void halve(int32_t* ranks, long pairs) {
  for (long i = 0; i < pairs; i += kLanes) {
    const Vec low = read<Vec>(ranks + 2 * i), high = read<Vec>(ranks + 2 * i + kLanes);
    const Ints even = (Ints)shuffle<even_lane>(low, high), odd = (Ints)shuffle<odd_lane>(low, high);
    const Ints greater = even > odd ? even : odd;
    std::memcpy(ranks + i, &greater, sizeof greater);
  }
}

void check(const std::optional<Candidates>& candidates, const Batch& batch) {
  REQUIRE(!candidates || std::has_single_bit<uint64_t>(candidates->size));
  REQUIRE(!candidates || candidates->blocks.shape[0] == batch.sequences.shape[0]);
}

}  // namespace

Op score_entries(Floats scores, Heads queries, Floats weights, Rotary rotary, PagedRows index,
                 std::optional<Candidates> among, Batch batch, long first) {
  const long size = queries.shape[2];
  REQUIRE(weights.shape[1] == queries.shape[1] && 2 * rotary.frequencies.shape[0] <= size);
  REQUIRE(queries.shape[0] == batch.sequences.shape[0] && first + scores.shape[0] <= queries.shape[0]);
  check(among, batch);
  const Scan scan{scores, queries, weights, rotary, index, among, batch, first, RowCoding::of(index, size)};
  static const bool native = has_native_dot();
  const auto run = scan.coding.encoding != Encoding::mxfp4 ? &Scan::run<FloatScorer>
                   : native                                ? &Scan::run<IntegerScorer<NativeDot<4>>>
                                                           : &Scan::run<IntegerScorer<FallbackDot<4>>>;
  return {[=] { return scan.rows() * scan.parts(); }, [=](long task) { (scan.*run)(task); }};
}

// The blocks are a task of their own, so that a lone row keeps two threads busy.
Op pick_entries(Picks picks, std::optional<Candidates> kept, Floats scores, long ratio, std::optional<Candidates> among,
                Batch batch, long first, Unused) {
  const Table positions = picks.selection.positions;
  REQUIRE(first + scores.shape[0] <= std::min(positions.shape[0], picks.lasts.shape[0]) && !(kept && among));
  check(kept, batch), check(among, batch);
  const long jobs = kept ? 2 : 1;
  return {[=] { return live_rows_from(first, batch, scores.shape[0]) * jobs; },
          [=](long task) {
            const long row = first + task / jobs;
            const Choices choices(batch, row, ratio, among);
            const long count = choices.count;
            int32_t* ranks = reinterpret_cast<int32_t*>(scratch(2 * (count + kLanes)));
            for (long i = 0; i < count; i += kLanes) {
              const Ints ranked = ranks_of(load(scores[row - first] + i, count - i) + 0.f);  // no -0
              std::memcpy(ranks + i, &ranked, sizeof ranked);
            }
            if (task % jobs) {
              long blocks = count;
              for (long size = kept->size; size > 1; size /= 2) halve(ranks, blocks = ceil_div(blocks, 2));
              if (blocks) ranks[blocks - 1] = INT32_MAX;
              return keep_best(kept->blocks[row], kept->blocks.shape[1], ranks, blocks);
            }
            keep_best(positions[row], positions.shape[1], ranks, count);
            for (long i = 0; i < std::min(count, positions.shape[1]); ++i)
              positions[row][i] = choices[positions[row][i]];
            *picks.lasts[row] = choices.seen - 1;
          }};
}

}  // namespace ISA
