// The register tile under every matrix product, in linear layers and in attention alike.
//
// The right operand is cut into panels of kPanel columns, each stored input by input, so a tile reads one straight
// stream a panel. Every output is one float32 sum over the inputs in their order, whatever the tile's shape. That is
// why a row's result does not depend on its batch.
#pragma once

#include "lookahead.h"
#include "simd.h"

namespace ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kAccumulators / 2;
constexpr int kCacheLine = 64;
constexpr long kMaxDepth = 1024;  // inputs summed in one pass, where rows share a panel through the cache
// A core draws a third more from memory in eight streams than in one, so few rows go round that many panels at once.
constexpr int kStreams = 8, kStreamLead = 768;
alignas(kCacheLine) inline constexpr float kZeros[kStreams * kPanel + 64] = {};  // a `start` for so many columns

// Where a column sits in a row of scales. bf16 pairs column j with column j + kLanes in one 32-bit word, so that a
// shift and a mask widen them.
template <class W>
constexpr int panel_index(int column) {
  return std::is_same_v<W, bf16> ? column % kLanes * 2 + column / kLanes : column;
}

INLINE Vec first_of_pair(Bits words) { return (Vec)(words << 16); }
INLINE Vec second_of_pair(Bits words) { return (Vec)(words & 0xFFFF0000); }

template <class W>
INLINE void load_scales(const W* row, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<W, bf16>) {
    const Bits pairs = read<Bits>(row);
    low = first_of_pair(pairs), high = second_of_pair(pairs);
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
  const float *inputs = p.x, *end = p.x + p.depth;
  const auto add = [&](auto widen) INLINED {
    UNROLLED for (int c = 0; c < Width; ++c) {
      if constexpr (Prefetch) __builtin_prefetch(ahead + c * p.panel_stride * sizeof(W), 0, 2);
      const Vec low = widen(weights + c * p.panel_stride, 0), high = widen(weights + c * p.panel_stride, kLanes);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(inputs[r * p.x_stride]);
        accumulate(sums[r][2 * c], x, low), accumulate(sums[r][2 * c + 1], x, high);
      }
    }
    ++inputs, ahead += p.ahead_step;
  };
  if constexpr (std::is_same_v<W, bf16>) {  // in pairs of inputs; see pairs.h
    const auto first = [](const W* row, int at) INLINED { return first_of_pair(read<Bits>(row + 2 * at)); };
    const auto second = [](const W* row, int at) INLINED { return second_of_pair(read<Bits>(row + 2 * at)); };
    for (const float* even_end = end - p.depth % 2; inputs != even_end; weights += 2 * kPanel) {
      add(first);
      asm volatile("" : "+r"(weights) : : "memory");  // or the compiler mixes the two, and runs out of registers
      add(second);
    }
    if (inputs != end) add(first);
  } else {
    for (; inputs != end; weights += kPanel) add([](const W* row, int at) INLINED { return load(row + at); });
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
// share one panel take turns to fetch the next, so that memory is busy all the time rather than in bursts. A
// caller whose panel is a copy says itself what to fetch.
template <bool Stream, class W>
void multiply(const Product<W>& whole, long rows, long panels) {
  constexpr long kRowBytes = kPanel * sizeof(W), kLead = 1024;
  const long tiles = ceil_div(rows, kTileRows);
  for (long panel = 0, width; panel < panels; panel += width) {
    width = panels - panel >= tile_width(rows) ? tile_width(rows) : 1;
    Product<W> p = whole;
    p.out += panel * kPanel, p.start += panel * kPanel, p.panels += panel * p.panel_stride;
    if (!whole.ahead)
      p.ahead = reinterpret_cast<const char*>(p.panels) + (tiles == 1 ? kLead : p.panel_stride * sizeof(W));
    p.ahead_step = ceil_div(whole.ahead ? whole.ahead_step : kRowBytes, tiles);
    for (long t = 0, left = rows; t < tiles; ++t) {
      const long height = ceil_div(left, tiles - t);  // even heights, as a last tile of one row would crawl
      if constexpr (Stream) lookahead.fetch(p.depth * height * width);
      run_tile<Stream>(p, height, width);
      p.out += height * p.out_stride, p.start += height * p.start_stride, p.x += height * p.x_stride;
      p.ahead += p.ahead_step * p.depth, left -= height;
    }
  }
}

}  // namespace ISA
