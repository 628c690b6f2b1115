// The register tile for quantized weights, whose panels hold 32-bit words of codes.
//
// Each run of a row's inputs is rounded to integers on a scale of its own. A run's products are summed exactly, and the
// runs in float32 and in order, so here too a row's result does not depend on its batch.
#pragma once

#include "dots.h"
#include "tile.h"

namespace ISA {

constexpr int kIntegerRows = kLanes == 16 ? 8 : 4;
static_assert(kRun == 32, "so that a run has as many words as a code has bits");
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

// Up to kLanes runs of one row, which share their reductions and divisions. They are stored `step` apart.
template <class Dot>
INLINE void round_runs(auto* out, long step, const float* x, long runs) {
  Vec parts[kLanes] = {};
  for (long run = 0; run < runs; ++run)
    UNROLLED for (int i = 0; i < kRun; i += kLanes) parts[run] = max(parts[run], magnitude(load(x + run * kRun + i)));
  const Vec tops = max(splat(1e-30f), reduce_each(parts, [](Vec a, Vec b) { return max(a, b); }));
  const Vec inverses = Dot::kLargestInput / tops, scales = tops / Dot::kLargestInput;
  for (long run = 0; run < runs; ++run, x += kRun) {
    Vec sums = {};
    const auto put = [&](int at, Vec values) INLINED {
      const Vec shifted = values * inverses[run] + kRounder;
      sums += shifted - kRounder;  // this also carries a NaN into the result
      auto* to = out[run * step].inputs + at;
      sizeof *to == 1 ? store_low_bytes(to, (Bits)shifted) : store_low_halves(to, (Bits)shifted);
    };
    UNROLLED for (int i = 0; i < kRun; i += 2 * kLanes) {
      const Vec a = load(x + i), b = load(x + i + kLanes);
      put(i, shuffle<input_in_place<Dot>>(a, b)), put(i + kLanes, shuffle<input_in_second_vector<Dot>>(a, b));
    }
    parts[run] = sums;
  }
  const Vec minus_sums = -reduce_each(parts, [](Vec a, Vec b) { return a + b; });
  for (long run = 0; run < runs; ++run)
    out[run * step].scale = scales[run], out[run * step].minus_sum = minus_sums[run];
}

// In the order that tiles of this height read them: by tile, then run, then row.
template <class Dot>
void round_rows(auto* out, const float* x, long stride, long rows, long runs, long height) {
  for (long row = 0; row < rows; ++row) {
    const long first = row / height * height, step = std::min(height, rows - first);
    for (long run = 0; run < runs; run += kLanes)
      round_runs<Dot>(out + first * runs + run * step + row - first, step, x + row * stride + run * kRun,
                 std::min<long>(kLanes, runs - run));
  }
}

// Of one group of a panel's inputs. Every tile adds its runs this way, so all give the same bits.
struct GroupScales {
  Vec scales[2], zeros[2];

  template <class Dot>
  INLINE void add(Vec (&totals)[2], const Ints (&sums)[2], const Run<Dot>& run) const {
    UNROLLED for (int c = 0; c < 2; ++c) {
      const Vec sum = __builtin_convertvector(Dot::total(sums[c]), Vec);
      totals[c] = fma(fma(zeros[c], splat(run.minus_sum), sum), scales[c] * run.scale, totals[c]);
    }
  }
};

// out = bias + x @ the panels that hold so many columns.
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

  INLINE void begin(Vec (&totals)[2], long column) const {
    UNROLLED for (int c = 0; c < 2; ++c, column += kLanes) totals[c] =
        bias ? load(bias + column, columns - column) : Vec{};
  }

  INLINE void end(const Vec (&totals)[2], long row, long column) const {
    UNROLLED for (int c = 0; c < 2; ++c, column += kLanes)
        store(out + row * out_stride + column, totals[c], columns - column);
  }

  // Groups are numbered through the panels. Those that are `lead` further on are fetched meanwhile.
  INLINE GroupScales scales_of(long group) const { return scales_of(group, groups); }
  INLINE GroupScales scales_of(long group, long lead) const {
    GroupScales of;
    const auto take = [&](const auto* row) INLINED {
      for (size_t at = 0; at < kPanel; at += kCacheLine / sizeof *row)
        __builtin_prefetch(row + lead * kPanel + at, 0, 2);
      load_scales(row, of.scales[0], of.scales[1]);
    };
    short_scales ? take(static_cast<const bf16*>(scales) + group * kPanel)
                 : take(static_cast<const float*>(scales) + group * kPanel);
    if constexpr (Dot::kBits == 4) __builtin_prefetch(zeros + (group + lead) * kPanel, 0, 2);
    UNROLLED for (int c = 0; c < 2; ++c) {
      if constexpr (Dot::kBits == 8) of.zeros[c] = splat(Dot::kZero);
      else of.zeros[c] = __builtin_convertvector(sign_extend_bytes(zeros + group * kPanel + c * kLanes), Vec);
    }
    return of;
  }
};

// One run of one panel. For each line that it reads, it asks for `ahead_step` more bytes at `ahead`.
template <class Dot, int Rows>
INLINE void add_run(Vec (&totals)[Rows][2], const Run<Dot>* x, const uint32_t* codes, const GroupScales& scales,
                    const char* ahead, long ahead_step) {
  Ints sums[Rows][2] = {};
  UNROLLED for (int word = 0; word < Dot::kBits; ++word, codes += kPanel) {
    for (int line = 0; line < kWordLines; ++line, ahead += ahead_step) __builtin_prefetch(ahead, 0, 2);
    UNROLLED for (int part = 0; part < Dot::kParts; ++part) {
      const Bits low = Dot::part(read<Bits>(codes), part), high = Dot::part(read<Bits>(codes + kLanes), part);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const char* from = reinterpret_cast<const char*>(x[r].inputs) + 4 * (word * Dot::kParts + part);
        const Bits inputs = Bits{} + read<uint32_t>(from);
        sums[r][0] = Dot::add(sums[r][0], low, inputs), sums[r][1] = Dot::add(sums[r][1], high, inputs);
      }
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) scales.add(totals[r], sums[r], x[r]);
}

// Rows that fit one tile go round all the panels.
template <class Dot, int Rows = kIntegerRows>
void stream_integers(const IntegerProduct<Dot>& p, long rows) {
  if constexpr (Rows > 1)
    if (rows < Rows) return stream_integers<Dot, Rows - 1>(p, rows);
  constexpr long kRunWords = Dot::kBits * kPanel;
  const long panels = ceil_div(p.columns, kPanel), runs = p.groups * p.runs_in_group;
  Vec totals[kStreams][Rows][2];
  for (long panel = 0; panel < panels; ++panel)
    for (int r = 0; r < Rows; ++r) p.begin(totals[panel][r], panel * kPanel);
  for (long group = 0, run = 0; group < p.groups; ++group)
    for (const long end = run + p.runs_in_group; run < end; ++run)
      for (long panel = 0; panel < panels; ++panel) {
        const uint32_t* codes = p.codes + (panel * runs + run) * kRunWords;
        add_run(totals[panel], p.x + run * Rows, codes, p.scales_of(panel * p.groups + group, 4),
                reinterpret_cast<const char*>(codes) + kStreamLead, kPanel * 4 / kWordLines);
      }
  for (long panel = 0; panel < panels; ++panel)
    for (int r = 0; r < Rows; ++r) p.end(totals[panel][r], r, panel * kPanel);
}

template <class Dot, int Rows = kIntegerRows>
void integer_tile(const IntegerProduct<Dot>& p, long row, long rows, const char* ahead, long ahead_step) {
  if constexpr (Rows > 1)
    if (rows < Rows) return integer_tile<Dot, Rows - 1>(p, row, rows, ahead, ahead_step);
  Vec totals[Rows][2];
  UNROLLED for (int r = 0; r < Rows; ++r) p.begin(totals[r], 0);
  const Run<Dot>* x = p.x + row * p.groups * p.runs_in_group;
  const uint32_t* codes = p.codes;
  for (long group = 0; group < p.groups; ++group) {
    const GroupScales scales = p.scales_of(group);
    for (const Run<Dot>* end = x + p.runs_in_group * Rows; x != end; x += Rows, codes += Dot::kBits * kPanel)
      add_run(totals, x, codes, scales, ahead, ahead_step), ahead += ahead_step * Dot::kBits * kWordLines;
  }
  UNROLLED for (int r = 0; r < Rows; ++r) p.end(totals[r], row + r, 0);
}

// Any number of rows by one panel. As in `multiply`, the tiles take turns to fetch the next.
template <class Dot>
void multiply_integers(const IntegerProduct<Dot>& p, long rows) {
  const long words = p.groups * p.runs_in_group * Dot::kBits, lines = words * kWordLines;
  const long step = ceil_div(words * kPanel * 4, lines * ceil_div(rows, kIntegerRows));
  const char* ahead = reinterpret_cast<const char*>(p.codes + words * kPanel);
  for (long row = 0; row < rows; row += kIntegerRows, ahead += step * lines)
    integer_tile(p, row, rows - row, ahead, step);
}

}  // namespace ISA
