// Compressed attention: its rows, the compressor, and attention itself. The indexer is in indexer.cpp.
#include "compressed.h"

namespace ISA {
namespace {

constexpr long kBlock = 48;  // rows that are decoded at a time; not a power of two, which would crowd the cache's sets
constexpr long kFewestHeads = 8, kMostHeads = 64;  // that share a task, and so its decoding
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Unlike `Nvfp4::encode`, it does not search: these are the scales that V4.1 was trained with.
void encode_four_bits(Row row, const float* x, long size, bool powers_of_two) {
  for (long start = 0, block = powers_of_two ? 32 : 16; start < size; start += block) {
    const float fitted = std::max(peak_of(x + start, block), 6 * 0x1p-126f) / 6;
    const uint32_t code = row.scales[start / block] =
        powers_of_two ? (std::bit_cast<uint32_t>(fitted) + 0x7FFFFF) >> 23 : std::max(E4m3(splat(fitted)).codes[0], 1u);
    const float scale = powers_of_two ? std::bit_cast<float>(code << 23) : Nvfp4::kScales[code];
    uint8_t codes[32];
    for (int i = 0; i < block; i += kLanes) store_low_bytes(codes + i, E2m1(load(x + start + i) / scale).codes);
    for (int i = 0; i < block; i += 2) row.codes[(start + i) / 2] = codes[i] | codes[i + 1] << 4;
  }
}

struct Job {
  Tensor<void, 3> out;
  std::optional<Tensor<void, 3>> out_scales;
  Heads queries;
  Attending how;
  PagedRows window;
  std::optional<PagedRows> entries;
  std::optional<Selection> selection;
  Batch batch;
  RowCoding window_coding, entry_coding;
};

// Some heads of one row. A head's sums run over the window and then the entries, whatever shares its task.
class Attention {
 public:
  Attention(const Job& job, long row, long first_head, long heads)
      : job_(job),
        row_(row),
        first_head_(first_head),
        heads_(heads),
        size_(job.queries.shape[2]),
        padded_(round_up(size_, kPanel)) {
    block_ = scratch((kBlock + 2 * heads + 1) * padded_ + heads * (kBlock + kLanes + 1));
    query_ = block_ + kBlock * padded_, sum_ = query_ + heads * padded_, total_ = sum_ + heads * padded_;
    weights_ = total_ + heads * kLanes, angles_ = weights_ + heads * kBlock, peak_ = angles_ + padded_;
    std::fill(query_, weights_, 0.f);
    for (long h = 0; h < heads; ++h)
      peak_[h] = std::max(job.how.sinks.data[first_head + h], kLowest), total_[h * kLanes] = 1;
  }

  void run() {
    const int position = *job_.batch.rows.positions[row_], sequence = *job_.batch.sequences[row_];
    load_queries(position);
    const auto& seen_from = job_.window.kv.seen_from;
    const long end = 1 + (job_.how.up_to ? *(*job_.how.up_to)[row_] : position);
    const long oldest = std::max<long>(end - job_.how.window, seen_from ? *(*seen_from)[sequence] : 0);
    const EntryRows window(job_.window, sequence);
    attend(job_.window_coding, end - oldest, [&](long i) { return window.entry(oldest + i); });
    if (job_.entries) {
      const EntryRows entries(*job_.entries, sequence);
      const long seen = (position + 1) / job_.entries->ratio;
      const int32_t* picked = job_.selection ? job_.selection->rows[row_] : nullptr;
      attend(job_.entry_coding, picked ? std::min(seen, job_.selection->rows.shape[1]) : seen,
             [&](long i) { return picked ? entries.numbered(picked[i]) : entries.entry(i); });
    }
    store_results(position);
  }

 private:
  void load_queries(int position) {
    const TailTurn turn(job_.how.rotary, position, size_, angles_);
    for (long h = 0; h < heads_; ++h) {
      const float* given = job_.queries[row_] + (first_head_ + h) * job_.queries.stride[1];
      const float scale = job_.how.scale * (job_.how.query_eps ? inverse_rms(given, size_, *job_.how.query_eps) : 1);
      std::transform(given, given + size_, query_ + h * padded_, [=](float x) { return x * scale; });
      turn(query_ + h * padded_);
    }
  }

  void attend(const RowCoding& coding, long count, auto find) {
    Row rows[2][kBlock];
    const auto locate = [&](long start) {  // past the end, the last row stands in
      for (long i = 0; start < count && i < kBlock; ++i) {
        const Row row = rows[start / kBlock % 2][i] = find(std::min(start + i, count - 1));
        __builtin_prefetch(row.codes), __builtin_prefetch(row.scales);
      }
    };
    locate(0);
    for (long start = 0; start < count; start += kBlock) {
      locate(start + kBlock);
      add_block(coding, rows[start / kBlock % 2], std::min(kBlock, count - start));
    }
  }

  void add_block(const RowCoding& coding, const Row* rows, long count) {
    const long stride = kBlock * kPanel, panels = padded_ / kPanel;
    for (long i = 0; i < count; i += kLanes) {
      coding.decode(block_ + i * kPanel, stride, rows + i, kLanes);
      for (long h = 0; h < heads_; ++h) {
        const Vec logits = products(query_ + h * padded_, block_ + i * kPanel, stride, panels);
        store(weights_ + h * kBlock + i, lane_numbers() < int(count - i) ? logits : splat(-kInfinity));
      }
    }
    for (long h = 0; h < heads_; ++h) fold(h, count);
    multiply<false, float>({sum_, padded_, sum_, padded_, weights_, kBlock, block_, stride, count}, heads_, panels);
  }

  // Turns a head's logits into weights, and rescales what it has so far.
  void fold(long h, long count) {
    float *weights = weights_ + h * kBlock, *sum = sum_ + h * padded_;
    Vec peaks = splat(peak_[h]), total = load(total_ + h * kLanes);
    for (long i = 0; i < count; i += kLanes) peaks = max(peaks, load(weights + i));
    if (const float peak = max_of(peaks); peak > peak_[h]) {
      const Vec decay = exp_nonpositive(splat(peak_[h] - peak));
      for (long i = 0; i < padded_; i += kLanes) store(sum + i, load(sum + i) * decay);
      total *= decay, peak_[h] = peak;
    }
    for (long i = 0; i < count; i += kLanes) {
      const Vec weight = exp_nonpositive(load(weights + i) - peak_[h]);
      store(weights + i, weight), total += weight;
    }
    store(total_ + h * kLanes, total);
  }

  void store_results(int position) {
    const TailTurn back(job_.how.rotary, -position, size_, angles_);
    const RowCoding coding{job_.out_scales ? Encoding::mxfp8 : Encoding::plain, job_.out.type, size_};
    for (long h = 0; h < heads_; ++h) {
      const auto bytes_of = [&](const Tensor<void, 3>& to) {
        return static_cast<uint8_t*>(to.data) +
               (row_ * to.stride[0] + (first_head_ + h) * to.stride[1]) * size_of(to.type);
      };
      float* sum = sum_ + h * padded_;
      std::transform(sum, sum + size_, sum, [total = sum_of(load(total_ + h * kLanes))](float x) { return x / total; });
      back(sum);
      coding.encode({bytes_of(job_.out), job_.out_scales ? bytes_of(*job_.out_scales) : nullptr}, sum);
    }
  }

  const Job& job_;
  const long row_, first_head_, heads_, size_, padded_;
  float *block_, *query_, *sum_, *total_, *weights_, *angles_, *peak_;
};

// A softmax-weighted sum so far, for a vector of channels.
struct Pool {
  Vec peak = splat(kLowest), total = {}, weighted = {};

  INLINE void add(Vec value, Vec gate) {
    const Vec top = max(peak, gate), decay = exp_nonpositive(peak - top), weight = exp_nonpositive(gate - top);
    peak = top, total = fma(total, decay, weight), weighted = fma(weighted, decay, weight * value);
  }
};

}  // namespace

RowCoding RowCoding::of(const PagedRows& cache, long size) {
  const Encoding encoding = cache.kv.format.keys;
  const Plane& codes = cache.kv.keys;
  REQUIRE(std::has_single_bit<uint64_t>(cache.page_size) && std::has_single_bit<uint64_t>(cache.ratio));
  REQUIRE(codes.shape[2] == ceil_div(cache.page_size, cache.ratio) && encoding != Encoding::fp8);
  REQUIRE(codes.shape[3] * (encoding >= Encoding::nvfp4 ? 2 : 1) == size);
  REQUIRE(encoding == Encoding::plain ? codes.type <= Type::f16 : cache.kv.key_scales && size % 32 == 0);
  return {encoding, codes.type, size};
}

void RowCoding::encode(Row row, const float* x) const {
  if (encoding == Encoding::mxfp8) Mxfp8::encode(row, x, size);
  else if (encoding != Encoding::plain) encode_four_bits(row, x, size, encoding == Encoding::mxfp4);
  else if (type == Type::f32) Plain<float>::encode(row, x, size);
  else (type == Type::bf16 ? Plain<bf16>::encode : Plain<f16>::encode)(row, x, size);
}

// MXFP4 is only ever multiplied as it is.
void RowCoding::decode(float* panels, long stride, const Row* rows, long count) const {
  const auto all = [=, size = size]<class Stored>(Stored) {
    for (long i = 0; i < count; ++i) {
      const Row row = rows[i];
      float* to = panels + i * kPanel;
      for (long channel = 0; channel < size; channel += kRun) {
        const auto read = Stored::decoder(row, channel);
        const long left = Stored::kBlock ? kRun : size - channel;
        UNROLLED for (int at = 0; at < kRun; at += kPanel) {
          if (at >= left) break;
          store(to, read(at, left - at)), store(to + kLanes, read(at + kLanes, left - at - kLanes));
          to += stride;
        }
      }
    }
  };
  if (encoding != Encoding::plain) encoding == Encoding::mxfp8 ? all(Mxfp8{}) : all(Nvfp4{});
  else type == Type::f32 ? all(Plain<float>{}) : type == Type::bf16 ? all(Plain<bf16>{}) : all(Plain<f16>{});
}

Op store_rows(Floats x, std::optional<Norm> norm, std::optional<Rotary> rotary, PagedRows cache, Batch batch) {
  const long size = x.shape[1];
  const RowCoding coding = RowCoding::of(cache, size);
  REQUIRE(x.shape[0] == batch.sequences.shape[0] && (!norm || norm->weight.shape[0] == size));
  REQUIRE(!rotary || 2 * rotary->frequencies.shape[0] <= size);
  return for_rows(batch.rows.live, x.shape[0], [=](long row) {
    const int position = *batch.rows.positions[row], sequence = *batch.sequences[row];
    if ((position + 1) % cache.ratio || (cache.kv.stored_from && position < *(*cache.kv.stored_from)[sequence])) return;
    float* own = scratch(2 * size);
    norm ? normalize(own, x[row], size, *norm) : void(std::copy_n(x[row], size, own));
    if (rotary) TailTurn(*rotary, position + 1 - cache.ratio, size, own + size)(own);
    coding.encode(EntryRows(cache, sequence).entry(position / cache.ratio), own);
  });
}

// A task takes some channels through all of a sequence's rows, so it has read its source before it writes a target.
Op compress(Floats out, Floats projected, Compressor compressor, Pools paged, Batch batch) {
  const long size = out.shape[1], slots = 1 + compressor.overlaps, width = slots * size, ratio = compressor.ratio;
  REQUIRE(out.shape[0] == batch.sequences.shape[0] && projected.shape[0] == out.shape[0]);
  REQUIRE(projected.shape[1] == 2 * width && paged.state.shape[1] == slots && paged.state.shape[2] == 3);
  REQUIRE(paged.state.shape[3] == size);
  REQUIRE(!compressor.bias || (compressor.bias->shape[0] == ratio && compressor.bias->shape[1] == width));
  const long parts = ceil_div(size, kLanes), step = paged.state.stride[2];
  return {[=] {
            const long rows = live_rows(batch.rows.live, out.shape[0]);
            return rows ? (*batch.sequences[rows - 1] + 1) * parts : 0;
          },
          [=](long task) {
            const long sequence = task / parts, channel = task % parts * kLanes, left = size - channel;
            const auto state = [&](long page, long slot) {
              return paged.state[page] + slot * paged.state.stride[1] + channel;
            };
            Pool pools[2];
            for (long slot = 0, source = *paged.sources[sequence]; source >= 0 && slot < slots; ++slot) {
              const float* from = state(source, slot);
              pools[slot] = {load(from, left), load(from + step, left), load(from + 2 * step, left)};
            }
            for (long row = *batch.row_starts[sequence]; row < *batch.row_starts[sequence + 1]; ++row) {
              const long place = *batch.rows.positions[row] % ratio;
              for (long slot = 0; slot < slots; ++slot) {
                const long at = (slots - 1 - slot) * size + channel;
                const Vec bias = compressor.bias ? load((*compressor.bias)[place] + at, left) : Vec{};
                pools[slot].add(load(projected[row] + at, left), load(projected[row] + width + at, left) + bias);
              }
              store(out[row] + channel, place == ratio - 1 ? pools[0].weighted / pools[0].total : Vec{}, left);
              if (place == ratio - 1) pools[0] = std::exchange(pools[1], {});
              for (long slot = 0, target = *paged.targets[row]; target >= 0 && slot < slots; ++slot) {
                float* to = state(target, slot);
                store(to, pools[slot].peak, left), store(to + step, pools[slot].total, left);
                store(to + 2 * step, pools[slot].weighted, left);
              }
            }
          }};
}

Op attend_compressed(Tensor<void, 3> out, std::optional<Tensor<void, 3>> out_scales, Heads queries, Attending how,
                     PagedRows window, std::optional<PagedRows> entries, std::optional<Selection> selection,
                     Batch batch, Unused) {
  const long capacity = queries.shape[0], heads = queries.shape[1], size = queries.shape[2];
  REQUIRE(std::equal(out.shape, out.shape + 3, queries.shape) && capacity == batch.sequences.shape[0]);
  REQUIRE(out_scales ? size_of(out.type) == 1 && out_scales->shape[2] * 32 == size : out.type == Type::f32);
  REQUIRE(how.sinks.shape[0] == heads && 2 * how.rotary.frequencies.shape[0] <= size && window.ratio == 1);
  REQUIRE(!selection || (entries && selection->rows.shape[0] == capacity));
  const RowCoding window_coding = RowCoding::of(window, size),
                  entry_coding = RowCoding::of(entries.value_or(window), size);
  REQUIRE(window_coding.encoding != Encoding::mxfp4 && entry_coding.encoding != Encoding::mxfp4);
  const Job job{out, out_scales, queries, how, window, entries, selection, batch, window_coding, entry_coding};
  const auto group_for = [=](long rows) {  // as many heads as leave every thread a task
    return std::clamp(rows * heads / omp_get_num_threads(), kFewestHeads, kMostHeads);
  };
  return {[=] {
            const long rows = live_rows(batch.rows.live, capacity);
            return rows * ceil_div(heads, group_for(rows));
          },
          [=](long task) {
            const long rows = live_rows(batch.rows.live, capacity), group = group_for(rows), head = task / rows * group;
            Attention(job, task % rows, head, std::min(group, heads - head)).run();
          }};
}

}  // namespace ISA
