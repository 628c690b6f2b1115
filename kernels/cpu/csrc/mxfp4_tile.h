// The register tile for MXFP4 weights, whose panels hold 32-bit words of codes. Nothing is rounded: codes widen to
// float32, and a run's sum is scaled by a power of two. The order of the sums does not depend on the batch.
#pragma once

#include "tile.h"

namespace ISA {

// out = bias + x @ one panel.
struct Mxfp4Product {
  float* out;
  long out_stride, columns;
  const float *bias, *x;
  long x_stride;
  const uint32_t* codes;
  const uint8_t* scales;
  long runs;
};

// The totals stay in `out`, which leaves every register to the current run.
template <int Rows>
void mxfp4_tile(const Mxfp4Product& p) {
  constexpr int kPerWord = 8, kLead = 512;
  for (int r = 0; r < Rows; ++r)
    std::copy_n(p.bias ? p.bias : kZeros, std::min<long>(kPanel, p.columns), p.out + r * p.out_stride);
  const uint32_t* codes = p.codes;
  const float* x = p.x;
  for (const uint8_t *scales = p.scales, *end = scales + p.runs * kPanel; scales != end; scales += kPanel) {
    Vec sums[Rows][2] = {};
    __builtin_prefetch(scales + kLead, 0, 2);
    _Pragma("GCC unroll 1") for (int word = 0; word < kRun / kPerWord; ++word, codes += kPanel, x += kPerWord) {
      for (int at = 0; at < kPanel; at += kCacheLine / 4) __builtin_prefetch(codes + kLead + at, 0, 2);
      const Bits lows = read<Bits>(codes), highs = read<Bits>(codes + kLanes);
      UNROLLED for (int i = 0; i < kPerWord; ++i) {
        const Vec low = widen_e2m1(lows >> 4 * i), high = widen_e2m1(highs >> 4 * i);
        UNROLLED for (int r = 0; r < Rows; ++r) {
          const Vec input = splat(x[r * p.x_stride + i]);
          sums[r][0] = fma(input, low, sums[r][0]), sums[r][1] = fma(input, high, sums[r][1]);
        }
      }
    }
    UNROLLED for (int c = 0; c < 2; ++c) {
      const Vec scale = (Vec)(((Bits)sign_extend_bytes(scales + c * kLanes) & 0xFF) << 23);
      const long left = p.columns - c * kLanes;
      UNROLLED for (int r = 0; r < Rows; ++r) {
        float* total = p.out + r * p.out_stride + c * kLanes;
        store(total, fma(sums[r][c], scale, load(total, left)), left);
      }
    }
  }
}

// Any number of rows. A tile of kTileRows would leave no registers for widening.
template <int Rows = kTileRows * 2 / 3>
void multiply_mxfp4(Mxfp4Product p, long rows) {
  for (; rows >= Rows; rows -= Rows, p.out += Rows * p.out_stride, p.x += Rows * p.x_stride) mxfp4_tile<Rows>(p);
  if constexpr (Rows > 1)
    if (rows) multiply_mxfp4<Rows - 1>(p, rows);
}

}  // namespace ISA
