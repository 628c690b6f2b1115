// The register tile for quantized weights, whose panels hold 32-bit words of codes.
//
// Each run of a row's inputs is rounded to integers on a scale of its own. A run's products are summed exactly, and the
// runs in float32 and in order, so here too a row's result does not depend on its batch.
#pragma once

#include "dots.h"
#include "tile.h"

namespace ISA {

constexpr int kIntegerRows = kLanes == 16 ? 8 : 4;
constexpr int kWordLines = ceil_div(kPanel * 4, kCacheLine);  // that hold one word of each column of a panel

template <class Dot>
struct Run {
  float scale, minus_sum;  // the sum is of the rounded inputs
  typename Dot::Input inputs[kRun];
};

// The input that goes in place i, so that those which meet one part of a word are together.
template <class Dot>
constexpr int input_in_place(int i) {
  constexpr int kSpan = 32 / Dot::kBits, kPart = kSpan / Dot::kParts;
  return i / kSpan * kSpan + i % kPart * Dot::kParts + i % kSpan / kPart;
}

template <class Dot>
constexpr int input_in_second_vector(int i) {
  return input_in_place<Dot>(kLanes + i);
}

template <class Dot>
INLINE void round_run(Run<Dot>& run, const float* x) {
  Vec tops = {}, sums = {};
  UNROLLED for (int i = 0; i < kRun; i += kLanes) tops = max(tops, (Vec)((Bits)load(x + i) & 0x7FFFFFFF));
  const float top = std::max(max_of(tops), 1e-30f), inverse = Dot::kLargestInput / top;
  const auto put = [&](int at, Vec values) INLINED {
    const Vec shifted = values * inverse + kRounder;
    sums += shifted - kRounder;  // this also carries a NaN into the result
    sizeof(run.inputs[0]) == 1 ? store_low_bytes(run.inputs + at, (Bits)shifted)
                               : store_low_halves(run.inputs + at, (Bits)shifted);
  };
  UNROLLED for (int i = 0; i < kRun; i += 2 * kLanes) {
    const Vec a = load(x + i), b = load(x + i + kLanes);
    put(i, shuffle<input_in_place<Dot>>(a, b)), put(i + kLanes, shuffle<input_in_second_vector<Dot>>(a, b));
  }
  run.scale = top / Dot::kLargestInput, run.minus_sum = -sum_of(sums);
}

// In the order that tiles read them: by tile, then run, then row.
template <class Dot>
void round_rows(Run<Dot>* out, const float* x, long stride, long rows, long runs) {
  for (long first = 0; first < rows; first += kIntegerRows)
    for (long run = 0; run < runs; ++run)
      for (long row = first; row < std::min(first + kIntegerRows, rows); ++row)
        round_run(*out++, x + row * stride + run * kRun);
}

// out = bias + x @ one panel.
template <class Dot>
struct IntegerProduct {
  float* out;
  long out_stride, columns;
  const float* bias;
  const Run<Dot>* x;
  const uint32_t* codes;
  const void* scales;
  bool short_scales;  // bf16, or else float
  const uint8_t* zeros;
  long groups, runs_in_group;
  // Codes that will be wanted next. A tile asks for `ahead_step` more bytes of them for each line that it reads.
  const char* ahead;
  long ahead_step;
};

template <class Dot, int Rows>
void integer_tile(const IntegerProduct<Dot>& p) {
  constexpr int kWords = kRun * Dot::kBits / 32;
  Vec totals[Rows][2];
  UNROLLED for (int c = 0; c < 2; ++c) {
    const Vec start = p.bias ? load(p.bias + c * kLanes, p.columns - c * kLanes) : Vec{};
    UNROLLED for (int r = 0; r < Rows; ++r) totals[r][c] = start;
  }
  const Run<Dot>* x = p.x;
  const uint32_t* codes = p.codes;
  const char* ahead = p.ahead;
  for (long group = 0; group < p.groups; ++group) {
    Vec scales[2], zeros[2];
    const auto load_scales = [&](const auto* row) INLINED {
      __builtin_prefetch(row + p.groups * kPanel, 0, 2);  // the next panel's
      load_panel_row(row, scales[0], scales[1]);
    };
    p.short_scales ? load_scales(static_cast<const bf16*>(p.scales) + group * kPanel)
                   : load_scales(static_cast<const float*>(p.scales) + group * kPanel);
    if constexpr (Dot::kBits == 4) __builtin_prefetch(p.zeros + (p.groups + group) * kPanel, 0, 2);
    UNROLLED for (int c = 0; c < 2; ++c) {
      if constexpr (Dot::kBits == 8) zeros[c] = splat(Dot::kZero);
      else zeros[c] = __builtin_convertvector(sign_extend_bytes(p.zeros + group * kPanel + c * kLanes), Vec);
    }
    for (const Run<Dot>* end = x + p.runs_in_group * Rows; x != end; x += Rows) {
      Ints sums[Rows][2] = {};
      UNROLLED for (int word = 0; word < kWords; ++word, codes += kPanel) {
        for (int line = 0; line < kWordLines; ++line, ahead += p.ahead_step) __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int part = 0; part < Dot::kParts; ++part) {
          const Bits low = Dot::part(read<Bits>(codes), part), high = Dot::part(read<Bits>(codes + kLanes), part);
          UNROLLED for (int r = 0; r < Rows; ++r) {
            const char* from = reinterpret_cast<const char*>(x[r].inputs) + 4 * (word * Dot::kParts + part);
            const Bits inputs = Bits{} + read<uint32_t>(from);
            sums[r][0] = Dot::add(sums[r][0], low, inputs), sums[r][1] = Dot::add(sums[r][1], high, inputs);
          }
        }
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int c = 0; c < 2; ++c) {
          const Vec sum = __builtin_convertvector(Dot::total(sums[r][c]), Vec);
          totals[r][c] = fma(fma(zeros[c], splat(x[r].minus_sum), sum), scales[c] * x[r].scale, totals[r][c]);
        }
      }
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int c = 0; c < 2; ++c)
        store(p.out + r * p.out_stride + c * kLanes, totals[r][c], p.columns - c * kLanes);
  }
}

template <class Dot, int Rows = kIntegerRows>
INLINE void run_integer_tile(const IntegerProduct<Dot>& p, long rows) {
  if constexpr (Rows > 1)
    if (rows < Rows) return run_integer_tile<Dot, Rows - 1>(p, rows);
  integer_tile<Dot, Rows>(p);
}

// Any number of rows. As in `multiply`, the tiles take turns to fetch the next panel.
template <class Dot>
void multiply_integers(IntegerProduct<Dot> p, long rows) {
  constexpr long kLead = 2048;
  const long tiles = ceil_div(rows, kIntegerRows), runs = p.groups * p.runs_in_group;
  const long lines = runs * Dot::kBits * kWordLines, bytes = runs * Dot::kBits * kPanel * 4;
  p.ahead = reinterpret_cast<const char*>(p.codes) + (tiles == 1 ? kLead : bytes);
  p.ahead_step = ceil_div(bytes, lines * tiles);
  for (; rows > 0; rows -= kIntegerRows) {
    run_integer_tile(p, rows);
    p.out += kIntegerRows * p.out_stride, p.x += kIntegerRows * runs, p.ahead += p.ahead_step * lines;
  }
}

}  // namespace ISA
