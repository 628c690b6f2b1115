// The kernels of ../../encoder.py.
#include "ops.h"

namespace ISA {
namespace {

constexpr long kTaskRows = 8;
constexpr long kQueries = 2 * kLanes, kKeys = 128;  // at a time
constexpr int kTileRows = kAccumulators >= 16 ? 8 : 4;

Op for_each_row(long rows, auto task) {
  return {[=] { return ceil_div(rows, kTaskRows); },
          [=](long at) {
            for (long row = at * kTaskRows; row < std::min(rows, (at + 1) * kTaskRows); ++row) task(row);
          }};
}

// x * Phi(x), with erfc to within 1.5e-7 by formula 7.1.26 of Abramowitz and Stegun.
INLINE Vec gelu_of(Vec x) {
  const Vec t = 1 / fma(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
  Vec series = splat(1.061405429f / 2);
  UNROLLED for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series =
      fma(series, t, splat(term / 2));
  const Vec tail = series * t * exp_nonpositive(x * x * -0.5f);
  return x * (x < 0 ? tail : 1 - tail);
}

// out[r] += the sum over k of x[r * across + k * along] * in[k]. Rows of `out` and `in` are Width vectors of queries.
template <int Width, int Rows = kTileRows>
void add_products(Vec* out, const float* x, long across, long along, const Vec* in, long rows, long depth) {
  for (; rows >= Rows; rows -= Rows, out += Rows * Width, x += Rows * across) {
    Vec sums[Rows * Width];
    UNROLLED for (int i = 0; i < Rows * Width; ++i) sums[i] = out[i];
    for (long k = 0; k < depth; ++k) UNROLLED for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(x[r * across + k * along]);
        UNROLLED for (int c = 0; c < Width; ++c) accumulate(sums[r * Width + c], factor, in[k * Width + c]);
      }
    UNROLLED for (int i = 0; i < Rows * Width; ++i) out[i] = sums[i];
  }
  if constexpr (Rows > 1)
    if (rows) add_products<Width, Rows / 2>(out, x, across, along, in, rows, depth);
}

// One head's attention, for the rows from `first` to `last` of a sequence. Each lane is a query, so keys and values
// are read where they lie, and the softmax needs no sum across lanes.
struct Attention {
  Heads out, queries, keys, values;
  long reach;

  template <int Width>
  void run(long head, long first, long last, long begin, long end) const {
    const long size = out.shape[2], padded = round_up(size, kLanes), column = head * size;
    Vec* asked = reinterpret_cast<Vec*>(scratch((2 * padded + kKeys) * kQueries));
    Vec *sums = asked + padded * Width, *weights = sums + padded * Width, square[kLanes];
    const float scale = 1 / std::sqrt(float(size));
    for (int c = 0; c < Width; ++c)
      for (long at = 0; at < size; at += kLanes) {
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] =
            load(queries[std::min(first + c * kLanes + i, last - 1)] + column + at, size - at);
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) asked[(at + i) * Width + c] = square[i] * scale;
      }
    std::fill(sums, weights, Vec{});

    Vec peaks[Width], totals[Width] = {};
    std::fill_n(peaks, Width, splat(std::numeric_limits<float>::lowest()));  // finite, as a window may hide all keys
    for (long start = std::max(begin, first - reach), stop = std::min(end, last + reach); start < stop;
         start += kKeys) {
      const long count = std::min(kKeys, stop - start);
      const bool is_masked = start < last - 1 - reach || start + count - 1 > first + reach;
      for (long k = 0; k < count; ++k)
        for (int c = 0; c < Width; ++c) {
          const Ints apart = lane_numbers() + int(first + c * kLanes - start - k);
          weights[k * Width + c] =
              is_masked ? ((apart < 0 ? -apart : apart) > int(reach) ? splat(-kInfinity) : Vec{}) : Vec{};
        }
      add_products<Width>(weights, keys[start] + column, keys.stride[0], 1, asked, count, size);
      for (int c = 0; c < Width; ++c) {
        Vec peak = peaks[c];
        for (long k = 0; k < count; ++k) peak = max(peak, weights[k * Width + c]);
        const Vec decay = exp_nonpositive(peaks[c] - peak);
        for (long i = 0; i < size; ++i) sums[i * Width + c] *= decay;
        Vec total = totals[c] * decay;
        for (long k = 0; k < count; ++k)
          total += weights[k * Width + c] = exp_nonpositive(weights[k * Width + c] - peak);
        peaks[c] = peak, totals[c] = total;
      }
      add_products<Width>(sums, values[start] + column, 1, values.stride[0], weights, size, count);
    }

    for (int c = 0; c < Width; ++c)
      for (long at = 0, row = first + c * kLanes; at < size; at += kLanes) {
        const Vec share = 1 / totals[c];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = sums[(at + i) * Width + c] * share;
        transpose(square);
        for (long i = 0; i < std::min<long>(kLanes, last - row); ++i)
          store(out[row + i] + column + at, square[i], size - at);
      }
  }
};

}  // namespace

Op add_layer_norm(Floats out, Floats residual, std::optional<Floats> update, FloatList weight,
                  std::optional<FloatList> bias, float eps) {
  const long size = weight.shape[0];
  for (const Floats& each : {residual, update.value_or(out), out})
    REQUIRE(each.shape[0] == out.shape[0] && each.shape[1] == size);
  REQUIRE(!bias || bias->shape[0] == size);
  return for_each_row(out.shape[0], [=](long row) {
    float *x = residual[row], *to = out[row];
    Vec sums = {}, squares = {};
    for (long i = 0; i < size; i += kLanes) {
      const Vec value = load(x + i, size - i) + (update ? load((*update)[row] + i, size - i) : Vec{});
      store(x + i, value, size - i);
      sums += value;
    }
    const float mean = sum_of(sums) / size;
    for (long i = 0; i < size; i += kLanes) {
      const Vec centered = lane_numbers() < int(size - i) ? load(x + i, size - i) - mean : Vec{};
      squares = fma(centered, centered, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / size + eps);
    for (long i = 0; i < size; i += kLanes) {
      const Vec normed = (load(x + i, size - i) - mean) * scale, offset = bias ? load(bias->data + i, size - i) : Vec{};
      store(to + i, fma(normed, load(weight.data + i, size - i), offset), size - i);
    }
  });
}

Op gelu(Floats x, std::optional<Floats> factors) {
  REQUIRE(!factors || std::equal(x.shape, x.shape + 2, factors->shape));
  return for_each_row(x.shape[0], [=](long row) {
    float* to = x[row];
    const float* by = factors ? (*factors)[row] : nullptr;
    for (long i = 0, size = x.shape[1]; i < size; i += kLanes) {
      const Vec opened = gelu_of(load(to + i, size - i));
      store(to + i, by ? opened * load(by + i, size - i) : opened, size - i);
    }
  });
}

Op attend_both_ways(Heads out, Heads queries, Heads keys, Heads values, Table blocks, long block_rows, long reach) {
  for (const Heads& each : {out, queries, keys, values})
    REQUIRE(std::equal(out.shape, out.shape + 3, each.shape) && each.stride[1] == out.shape[2]);
  const Attention attention{out, queries, keys, values, reach};
  const long heads = out.shape[1];
  return {[=] { return blocks.shape[0] * heads; },
          [=](long task) {
            const int32_t* block = blocks[task / heads];
            const long head = task % heads, begin = block[1], end = block[2],
                       stop = std::min(block[0] + block_rows, end);
            for (long first = block[0]; first < stop; first += kQueries) {
              const long last = std::min(first + kQueries, stop);
              last - first > kLanes ? attention.run<2>(head, first, last, begin, end)
                                    : attention.run<1>(head, first, last, begin, end);
            }
          }};
}

}  // namespace ISA
