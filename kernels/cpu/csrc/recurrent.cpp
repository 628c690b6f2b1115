// The kernels of a recurrent layer.
//
// A task takes a strip of one head's state through a sequence's rows, one at a time, while the strip stays in the L1
// cache. Prefill and decode do the same arithmetic, so a token's output does not depend on how it came to be run.
#include "heads.h"
#include "tile.h"

namespace ISA {
namespace {

constexpr int kStripVectors = kAccumulators >= 16 ? 4 : 2, kStrip = kStripVectors * kLanes;  // of a value's channels
constexpr long kTaskChannels = 512;                                                          // of a convolution

// An op with `parts` tasks for each live sequence: task(sequence, its first row, the end of its rows, part).
Op for_runs(const Batch& batch, long parts, auto task) {
  return {[=] {
            const long rows = live_rows(batch.rows.live, batch.sequences.shape[0]);
            return rows ? (*batch.sequences[rows - 1] + 1) * parts : 0;
          },
          [=](long number) {
            const long sequence = number / parts;
            task(sequence, *batch.row_starts[sequence], *batch.row_starts[sequence + 1], number % parts);
          }};
}

// Some columns of a state, with a row for each channel of a key.
struct Strip {
  float* data;
  long stride;
};

struct Columns {
  Vec parts[kStripVectors];
};

// One row's update. With Delta, it also recalls what the new state holds for the next row's key, which saves a pass.
template <bool Delta>
INLINE void advance(Strip to, Strip from, long size, long width, const float* query, const float* key,
                    const float* next_key, Vec decay, const Columns& change, Columns& result, Columns& recalled) {
  result = recalled = {};
  for (long k = 0; k < size; ++k, to.data += to.stride, from.data += from.stride) {
    const Vec q = splat(query[k]), now = splat(key[k]), next = splat(next_key[k]);
    UNROLLED for (int i = 0; i < kStripVectors; ++i) {
      const Vec state = fma(load(from.data + i * kLanes, width - i * kLanes), decay, now * change.parts[i]);
      store(to.data + i * kLanes, state, width - i * kLanes);
      result.parts[i] = fma(q, state, result.parts[i]);
      if constexpr (Delta) recalled.parts[i] = fma(next, state, recalled.parts[i]);
    }
  }
}

INLINE Columns recall(Strip from, long size, long width, const float* key) {
  Columns recalled = {};
  for (long k = 0; k < size; ++k, from.data += from.stride)
    UNROLLED for (int i = 0; i < kStripVectors; ++i) recalled.parts[i] =
        fma(splat(key[k]), load(from.data + i * kLanes, width - i * kLanes), recalled.parts[i]);
  return recalled;
}

// Memory is slow to give a strip's scattered lines, so a head's first strip reads them all in order. The others mostly
// follow on the same thread. These are real loads, as a burst of prefetches gained nothing.
void fetch(const volatile float* head, long floats) {
  for (long at = 0; at < floats; at += kCacheLine / sizeof(float)) static_cast<void>(+head[at]);
}

float inverse_length(const float* x, long size) { return 1 / std::sqrt(sum_of_squares(x, size) + 1e-6f); }

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

struct Job {
  Heads out;
  Signals signals;
  Recurrence recurrence;
  PagedState paged;
};

template <bool Delta, bool Whole>
void scan(const Job& job, long sequence, long first, long end, long head, long column) {
  const auto& [out, signals, recurrence, paged] = job;
  const long size = signals.keys.shape[2], key_head = head / (out.shape[1] / signals.keys.shape[1]);
  const long width = Whole ? kStrip : out.shape[2] - column;
  const auto in_page = [&, &pool = paged.state](long page) {
    return Strip{pool[page] + head * pool.stride[1] + column, pool.stride[2]};
  };
  const auto of_head = [](const Heads& heads, long row, long head) { return heads[row] + head * heads.stride[1]; };
  const Strip own{scratch(size * kStrip), kStrip};
  Strip state = own;
  if (const long source = *paged.sources[sequence]; source >= 0) state = in_page(source);
  else std::fill_n(own.data, size * kStrip, 0.f);
  if (column == 0 && state.data != own.data) fetch(state.data, size * state.stride);

  Columns change, result, recalled = {};
  if constexpr (Delta) recalled = recall(state, size, width, of_head(signals.keys, first, key_head));
  for (long row = first; row < end; ++row) {
    const long next = std::min(row + 1, end - 1), target = *paged.targets[row];
    const float *query = of_head(signals.queries, row, key_head), *key = of_head(signals.keys, row, key_head);
    const float* value = of_head(signals.values, row, head) + column;
    const float step = softplus(signals.steps[row][head] + *recurrence.step_bias[head]);
    const Vec decay = exp_nonpositive(splat(step * *recurrence.rates[head]));
    // The lengths of a delta net's key and query are divided out of what they multiply.
    const float key_scale = Delta ? inverse_length(key, size) : 1;
    const float query_scale = Delta ? inverse_length(query, size) / std::sqrt(float(size)) : 1;
    const Vec strength = Delta ? sigmoid(splat((*signals.strengths)[row][head])) * key_scale : splat(step);
    UNROLLED for (int i = 0; i < kStripVectors; ++i) {
      const Vec given = load(value + i * kLanes, width - i * kLanes);
      change.parts[i] = strength * (Delta ? given - recalled.parts[i] * (decay * key_scale) : given);
    }
    const Strip to = target < 0 ? own : in_page(target);
    advance<Delta>(to, state, size, width, query, key, of_head(signals.keys, next, key_head), decay, change, result,
                   recalled);
    state = to;
    const float skip = recurrence.skips ? *(*recurrence.skips)[head] : 0;
    UNROLLED for (int i = 0; i < kStripVectors; ++i) {
      const long left = width - i * kLanes;
      const Vec skipped = load(value + i * kLanes, left) * skip;
      store(of_head(out, row, head) + column + i * kLanes, result.parts[i] * query_scale + skipped, left);
    }
  }
}

}  // namespace

Op recur(Heads out, Signals signals, Recurrence recurrence, PagedState paged, Batch batch, Unused) {
  const long heads = out.shape[1], size = out.shape[2], strips = ceil_div(size, kStrip);
  const long* state = paged.state.shape;
  REQUIRE(std::equal(out.shape, out.shape + 3, signals.values.shape) && out.shape[0] == batch.sequences.shape[0]);
  REQUIRE(std::equal(signals.keys.shape, signals.keys.shape + 3, signals.queries.shape));
  REQUIRE(heads % signals.keys.shape[1] == 0 && signals.steps.shape[1] == heads && recurrence.rates.shape[0] == heads);
  REQUIRE(state[1] == heads && state[2] == signals.keys.shape[2] && state[3] == size);
  const Job job{out, signals, recurrence, paged};
  const auto whole = signals.strengths ? scan<true, true> : scan<false, true>;
  const auto ragged = signals.strengths ? scan<true, false> : scan<false, false>;
  return for_runs(batch, heads * strips, [=](long sequence, long first, long end, long part) {
    const long column = part % strips * kStrip;
    (column + kStrip <= size ? whole : ragged)(job, sequence, first, end, part / strips, column);
  });
}

Op convolve(Floats out, Floats x, Floats weight, std::optional<FloatList> bias, PagedState paged, Batch batch) {
  const long channels = out.shape[1], kept = weight.shape[0] - 1;
  REQUIRE(x.shape[1] == channels && weight.shape[1] == channels && (!bias || bias->shape[0] == channels));
  REQUIRE(paged.conv.shape[1] == kept && paged.conv.shape[2] == channels && out.data != x.data);
  return for_runs(batch, ceil_div(channels, kTaskChannels), [=](long sequence, long first, long end, long part) {
    const long column = part * kTaskChannels, width = std::min(kTaskChannels, channels - column);
    const auto in_page = [&](long page, long tap) { return paged.conv[page] + tap * paged.conv.stride[1] + column; };
    float* past = scratch(kept * width);  // a copy, as the source may be a target
    for (long tap = 0, source = *paged.sources[sequence]; tap < kept; ++tap)
      source < 0 ? std::fill_n(past + tap * width, width, 0.f)
                 : std::copy_n(in_page(source, tap), width, past + tap * width);
    const auto input = [&](long row) { return row < first ? past + (row - first + kept) * width : x[row] + column; };
    for (long row = first; row < end; ++row) {
      float* to = out[row] + column;
      bias ? std::copy_n(bias->data + column, width, to) : std::fill_n(to, width, 0.f);
      for (long tap = 0; tap <= kept; ++tap) {
        const float *from = input(row - kept + tap), *factors = weight[tap] + column;
        for (long i = 0; i < width; i += kLanes) {
          const Vec sum = fma(load(from + i, width - i), load(factors + i, width - i), load(to + i, width - i));
          store(to + i, tap == kept ? silu(sum) : sum, width - i);
        }
      }
      for (long tap = 0, target = *paged.targets[row]; target >= 0 && tap < kept; ++tap)
        std::copy_n(input(row + 1 - kept + tap), width, in_page(target, tap));
    }
  });
}

Op gated_norm(Heads x, std::optional<Floats> gates, Norm norm, bool gate_first, IntList live) {
  const long groups = x.shape[1], size = x.shape[2], gains = norm.weight.shape[0];
  REQUIRE(!gates || (gates->shape[0] == x.shape[0] && gates->shape[1] == groups * size));
  REQUIRE(gains == size || gains == groups * size);
  return for_rows(live, x.shape[0], [=](long row) {
    for (long group = 0; group < groups; ++group) {
      float* values = x[row] + group * x.stride[1];
      Norm own = norm;
      own.weight.data += group * size % gains;
      if (!gate_first) normalize(values, values, size, own);
      for (long i = 0; gates && i < size; i += kLanes) {
        const Vec gate = load((*gates)[row] + group * size + i, size - i);
        store(values + i, load(values + i, size - i) * silu(gate), size - i);
      }
      if (gate_first) normalize(values, values, size, own);
    }
  });
}

}  // namespace ISA
