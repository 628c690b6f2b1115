// The register tile under every matrix product, in linear layers and in attention alike.
//
// The right operand is cut into panels of kPanel columns, each stored input by input, so a tile reads one straight
// stream a panel. Every output is one float32 sum over the inputs in their order, whatever the tile's shape. That is
// why a row's result does not depend on its batch.
#pragma once

#include "simd.h"

namespace ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kAccumulators / 2;
constexpr int kCacheLine = 64;
alignas(kCacheLine) inline constexpr float kZeros[128] = {};  // a `start` for products of up to this many columns

// Where a column sits in a panel's row. bf16 pairs column j with column j + kLanes in one 32-bit word, so that a
// shift and a mask widen them.
template <class W>
constexpr int panel_index(int column) {
  return std::is_same_v<W, bf16> ? column % kLanes * 2 + column / kLanes : column;
}

template <class W>
INLINE void load_panel_row(const W* row, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<W, bf16>) {
    Bits pairs = read<Bits>(row);
#ifdef __AVX2__
    asm("" : "+v"(pairs));  // or the compiler loads it twice
#endif
    low = (Vec)(pairs << 16), high = (Vec)(pairs & 0xFFFF0000);
  } else {
    low = load(row), high = load(row + kLanes);
  }
}

// out = start + x @ panels. `start` may be `out`; with a stride of 0 it is one row for all.
template <class W>
struct Product {
  float* out;
  long out_stride;
  const float* start;
  long start_stride;
  const float* x;
  long x_stride;
  const W* panels;
  long panel_stride;
  long depth;
  // Memory that will be wanted next. A tile asks for `ahead_step` more bytes of it, for each panel, at every input.
  const char* ahead = nullptr;
  long ahead_step = 0;
};

template <int Rows, int Width, bool Prefetch, class W>
void tile(const Product<W>& p) {
  Vec sums[Rows][2 * Width];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int c = 0; c < 2 * Width; ++c) sums[r][c] = load(p.start + r * p.start_stride + c * kLanes);
  }
  const char* ahead = p.ahead;
  const W* weights = p.panels;
  for (const float *inputs = p.x, *end = p.x + p.depth; inputs != end;
       ++inputs, weights += kPanel, ahead += p.ahead_step) {
    UNROLLED for (int c = 0; c < Width; ++c) {
      if constexpr (Prefetch) __builtin_prefetch(ahead + c * p.panel_stride * sizeof(W), 0, 2);
      Vec low, high;
      load_panel_row(weights + c * p.panel_stride, low, high);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(inputs[r * p.x_stride]);
        sums[r][2 * c] = fma(x, low, sums[r][2 * c]);
        sums[r][2 * c + 1] = fma(x, high, sums[r][2 * c + 1]);
      }
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int c = 0; c < 2 * Width; ++c) store(p.out + r * p.out_stride + c * kLanes, sums[r][c]);
  }
}

// How many panels a tile of this height takes at once: a short one needs more to keep the multipliers busy.
constexpr int tile_width(long rows) { return rows * 8 <= kAccumulators ? 4 : rows * 4 < kAccumulators ? 2 : 1; }

// Runs the tile of `rows` <= kTileRows rows and `width` panels, which is 1 or tile_width(rows).
template <bool Prefetch, class W, int Rows = kTileRows>
INLINE void run_tile(const Product<W>& p, long rows, int width) {
  if constexpr (Rows > 1)
    if (rows < Rows) return run_tile<Prefetch, W, Rows - 1>(p, rows, width);
  width == 1 ? tile<Rows, 1, Prefetch>(p) : tile<Rows, tile_width(Rows), Prefetch>(p);
}

// Any number of rows by any number of whole panels. With Stream, the panels come from main memory: the tiles that
// share one panel take turns to fetch the next, so that memory is busy all the time rather than in bursts.
template <bool Stream, class W>
void multiply(const Product<W>& whole, long rows, long panels) {
  constexpr long kRowBytes = kPanel * sizeof(W), kLead = 1024;
  const long tiles = ceil_div(rows, kTileRows);
  for (long panel = 0, width; panel < panels; panel += width) {
    width = panels - panel >= tile_width(rows) ? tile_width(rows) : 1;
    Product<W> p = whole;
    p.out += panel * kPanel, p.start += panel * kPanel, p.panels += panel * p.panel_stride;
    p.ahead = reinterpret_cast<const char*>(p.panels) + (tiles == 1 ? kLead : p.panel_stride * sizeof(W));
    p.ahead_step = ceil_div(kRowBytes, tiles);
    for (long t = 0, left = rows; t < tiles; ++t) {
      const long height = ceil_div(left, tiles - t);  // even heights, as a last tile of one row would crawl
      run_tile<Stream>(p, height, width);
      p.out += height * p.out_stride, p.start += height * p.start_stride, p.x += height * p.x_stride;
      p.ahead += p.ahead_step * p.depth, left -= height;
    }
  }
}

}  // namespace ISA
