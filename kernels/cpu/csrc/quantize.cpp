// `quantize` of ../../quantized.py, a group at a time while it is in the L1 cache.
#include "ops.h"

namespace ISA {
namespace {

constexpr int kTrials = 12;

INLINE Vec nearest(Vec x) { return x + kRounder - kRounder; }
INLINE Vec clamp(Vec x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

// A weight's code is its product with `inverse`, rounded, plus `zero`.
struct Grid {
  float inverse, zero, scale;
};

Grid fit_8_bits(float low, float high) {
  const float scale = std::max(high, -low) / 127;
  return {1 / std::max(scale, 1e-30f), 128, scale};
}

Grid fit_4_bits(const float* group, long size, float low, float high) {
  const float span = std::max(high - low, 1e-30f), zero = nearest(splat(-15 * low / span))[0];
  Grid grid{0, zero, 0};
  float best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const float inverse = 15 / (span * (1.02f - 0.02f * trial));
    Vec overlaps = {}, squares = {};
    for (long i = 0; i < size; i += kLanes) {
      const Vec weights = load(group + i), steps = clamp(nearest(weights * inverse), -zero, 15 - zero);
      overlaps = fma(steps, weights, overlaps), squares = fma(steps, steps, squares);
    }
    const float overlap = sum_of(overlaps), scale = overlap / std::max(sum_of(squares), 1.f);
    const bool better = overlap * scale > best;
    grid.inverse = better ? inverse : grid.inverse, grid.scale = better ? scale : grid.scale;
    best = std::max(best, overlap * scale);
  }
  return grid;
}

}  // namespace

Op quantize(Quantized out, Tensor<void, 2> weight) {
  const long groups = out.scales.shape[1], size = weight.shape[1] / groups;
  REQUIRE(out.codes.type == Type::u8 && out.zeros.type == Type::u8 && size % kRun == 0);
  REQUIRE(out.codes.shape[0] == weight.shape[0] && out.codes.shape[1] == weight.shape[1]);
  return for_type(weight.type, [&]<class W>(W) -> Op {
    return {[=] { return weight.shape[0]; },
            [=](long row) {
              const W* from = static_cast<const W*>(weight.data) + row * weight.stride[0];
              uint8_t* codes = static_cast<uint8_t*>(out.codes.data) + row * out.codes.stride[0];
              float* group = scratch(size);
              for (long g = 0; g < groups; ++g, from += size, codes += size) {
                Vec lows = {}, highs = {};
                for (long i = 0; i < size; i += kLanes) {
                  const Vec weights = load(from + i);
                  store(group + i, weights), lows = min(lows, weights), highs = max(highs, weights);
                }
                const float low = -max_of(-lows), high = max_of(highs), last = (1 << out.bits) - 1;
                const Grid grid = out.bits == 8 ? fit_8_bits(low, high) : fit_4_bits(group, size, low, high);
                for (long i = 0; i < size; i += kLanes) {
                  const Vec rounded = clamp(nearest(load(group + i) * grid.inverse) + grid.zero, 0, last);
                  store_low_bytes(codes + i, (Bits)(rounded + kRounder));
                }
                out.scales[row][g] = grid.scale;
                static_cast<uint8_t*>(out.zeros.data)[row * out.zeros.stride[0] + g] = grid.zero;
              }
            }};
  });
}

}  // namespace ISA
