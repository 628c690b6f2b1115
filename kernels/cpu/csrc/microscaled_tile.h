// The register tile for MXFP4 and MXFP8, whose panels hold 32-bit words of codes. Nothing is rounded: codes widen to
// float32, and a run's sum is scaled by a power of two. The order of the sums does not depend on the batch.
#pragma once

#include "tile.h"

namespace ISA {

// out = bias + x @ one panel.
struct MicroscaledProduct {
  float* out;
  long out_stride, columns;
  const float *bias, *x;
  long x_stride;
  const uint32_t* codes;
  const uint8_t* scales;
  long runs;
  const float* widened = nullptr;  // the same codes as [inputs, kPanel], for a tile that does not widen them itself
};

constexpr int kMicroscaledLead = 512;

template <int WeightBits>
INLINE Vec widen_code(Bits words, int index) {
  return WeightBits == 4 ? widen_e2m1(words >> 4 * index) : widen_e4m3(words >> 8 * index);
}

INLINE void prefetch_codes(const uint32_t* codes) {
  for (int at = 0; at < kPanel; at += kCacheLine / 4) __builtin_prefetch(codes + kMicroscaledLead + at, 0, 2);
}

// Adds to the totals in `out`, which leaves every register to the current run.
template <int WeightBits, int Rows, bool Widened>
void microscaled_tile(const MicroscaledProduct& p) {
  constexpr int kCodesPerWord = 32 / WeightBits;
  const uint32_t* codes = p.codes;
  const float *x = p.x, *widened = p.widened;
  for (const uint8_t *scales = p.scales, *end = scales + p.runs * kPanel; scales != end; scales += kPanel) {
    Vec sums[Rows][2] = {};
    const auto add = [&](Vec low, Vec high, int i) INLINED {
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Vec input = splat(x[r * p.x_stride + i]);
        sums[r][0] = fma(input, low, sums[r][0]), sums[r][1] = fma(input, high, sums[r][1]);
      }
    };
    __builtin_prefetch(scales + kMicroscaledLead, 0, 2);
    if constexpr (Widened) {
      _Pragma("GCC unroll 2") for (int i = 0; i < kRun; ++i, ++x, widened += kPanel)
          add(load(widened), load(widened + kLanes), 0);
    } else {
      _Pragma("GCC unroll 1") for (int at = 0; at < kRun; at += kCodesPerWord, codes += kPanel, x += kCodesPerWord) {
        prefetch_codes(codes);
        const Bits lows = read<Bits>(codes), highs = read<Bits>(codes + kLanes);
        UNROLLED for (int i = 0; i < kCodesPerWord; ++i)
            add(widen_code<WeightBits>(lows, i), widen_code<WeightBits>(highs, i), i);
      }
    }
    UNROLLED for (int c = 0; c < 2; ++c) {
      const Vec scale = widen_e8m0((Bits)sign_extend_bytes(scales + c * kLanes));
      const long left = p.columns - c * kLanes;
      UNROLLED for (int r = 0; r < Rows; ++r) {
        float* total = p.out + r * p.out_stride + c * kLanes;
        store(total, fma(sums[r][c], scale, load(total, left)), left);
      }
    }
  }
}

template <int WeightBits, int Rows, bool Widened>
void microscaled_tiles(MicroscaledProduct p, long rows) {
  for (; rows >= Rows; rows -= Rows, p.out += Rows * p.out_stride, p.x += Rows * p.x_stride)
    microscaled_tile<WeightBits, Rows, Widened>(p);
  if constexpr (Rows > 1)
    if (rows) microscaled_tiles<WeightBits, Rows - 1, Widened>(p, rows);
}

// Few rows widen the codes in registers, which makes their tile smaller. Many share a piece in the L1 cache.
template <int WeightBits>
void multiply_microscaled(MicroscaledProduct p, long rows) {
  for (long r = 0; r < rows; ++r)
    std::copy_n(p.bias ? p.bias : kZeros, std::min<long>(kPanel, p.columns), p.out + r * p.out_stride);
  if (rows < 2 * kTileRows) return microscaled_tiles<WeightBits, kTileRows * 2 / 3, false>(p, rows);

  constexpr long kCodesPerWord = 32 / WeightBits, kPieceRuns = 4096 / (kRun * kPanel);
  alignas(kCacheLine) float piece[kPieceRuns * kRun * kPanel];
  p.widened = piece;
  for (long left = p.runs; left; left -= p.runs, p.x += p.runs * kRun, p.scales += p.runs * kPanel) {
    p.runs = std::min(left, kPieceRuns);
    for (float* to = piece; to != piece + p.runs * kRun * kPanel; to += kCodesPerWord * kPanel, p.codes += kPanel) {
      prefetch_codes(p.codes);
      UNROLLED for (int c = 0; c < kPanel; c += kLanes) UNROLLED for (int i = 0; i < kCodesPerWord; ++i)
          store(to + i * kPanel + c, widen_code<WeightBits>(read<Bits>(p.codes + c), i));
    }
    microscaled_tiles<WeightBits, kTileRows, true>(p, rows);
  }
}

}  // namespace ISA
