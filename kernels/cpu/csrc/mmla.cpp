// Arm's matrix products of bf16 and of bytes. Each takes two rows and two columns, and keeps their four sums.
#include "units.h"

namespace ISA {
namespace {

constexpr long kRows = 8;

bool is_usable() {
#if defined(__APPLE__)
  return has_feature("hw.optional.arm.FEAT_BF16") && has_feature("hw.optional.arm.FEAT_I8MM");
#else
  return !(~getauxval(AT_HWCAP2) & (HWCAP2_BF16 | HWCAP2_I8MM));
#endif
}

INLINE Vec add_pairs(Vec sums, Vec rows, Vec columns) {
  asm(".arch armv8.2-a+dotprod+bf16+i8mm\n bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

INLINE Vec add_bytes(Vec sums, Vec rows, Vec columns) {
  asm(".arch armv8.2-a+dotprod+bf16+i8mm\n smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

// Two words of each of four columns, as two operands.
INLINE void pair_columns(Vec* columns, Vec first, Vec second) {
  columns[0] = vzip1q_f32(first, second), columns[1] = vzip2q_f32(first, second);
}

// The low halves of two vectors, and their high halves. That turns two rows into two squares of sums, and back.
INLINE Vec lows(Vec a, Vec b) { return (Vec)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b); }
INLINE Vec highs(Vec a, Vec b) { return (Vec)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b); }

INLINE Vec pair_rows(const void* first, const void* second) {
  return vcombine_f32(read<float32x2_t>(first), read<float32x2_t>(second));
}

template <int Pairs = kRows / 2>
void pair_tile(const PairProduct& p, long row, long rows, Prefetcher& prefetch) {
  if constexpr (Pairs > 1)
    if (rows <= 2 * Pairs - 2) return pair_tile<Pairs - 1>(p, row, rows, prefetch);
  Vec sums[Pairs][4];
  UNROLLED for (int r = 0; r < Pairs; ++r) UNROLLED for (int c = 0; c < 4; ++c) {
    const float* start = p.start + (row + 2 * r) * p.start_stride + 2 * c;
    sums[r][c] = pair_rows(start, start + p.start_stride);
  }
  const bf16* x = p.x + row * p.x_stride;
  for (const uint32_t *weights = p.panel, *end = weights + p.depth / 2 * kPanel; weights != end;) {
    prefetch();
    _Pragma("GCC unroll 1") for (int i = 0; i < kPairDepth; i += 4, x += 4, weights += 2 * kPanel) {
      Vec columns[4];
      UNROLLED for (int c = 0; c < 2; ++c)
          pair_columns(columns + 2 * c, read<Vec>(weights + c * kLanes), read<Vec>(weights + kPanel + c * kLanes));
      UNROLLED for (int r = 0; r < Pairs; ++r) {
        const Vec inputs = pair_rows(x + 2 * r * p.x_stride, x + (2 * r + 1) * p.x_stride);
        UNROLLED for (int c = 0; c < 4; ++c) sums[r][c] = add_pairs(sums[r][c], inputs, columns[c]);
      }
    }
  }
  UNROLLED for (int r = 0; r < Pairs; ++r) UNROLLED for (int c = 0; c < 4; c += 2) {
    float* out = p.out + (row + 2 * r) * p.out_stride + 2 * c;
    store(out, lows(sums[r][c], sums[r][c + 1])), store(out + p.out_stride, highs(sums[r][c], sums[r][c + 1]));
  }
}

void multiply_bf16(const PairProduct& p, long rows) {
  Prefetcher prefetch(p.ahead, p.ahead_bytes, ceil_div(rows, kRows) * p.depth / kPairDepth);
  for (long row = 0; row < rows; row += kRows) pair_tile(p, row, rows - row, prefetch);
}

// Always of kRows rows, of which those past `rows` are garbage.
template <class Dot>
void byte_tile(const IntegerProduct<Dot>& p, long row, long rows, Prefetcher& prefetch) {
  const Run<Dot>* x = p.x + row * p.groups * p.runs_in_group;
  const uint32_t* codes = p.codes;
  Vec totals[kRows][2];
  UNROLLED for (int r = 0; r < kRows; ++r) p.begin(totals[r], 0);
  for (long group = 0; group < p.groups; ++group)
    for (long run = 0; run < p.runs_in_group; ++run, x += rows, codes += Dot::kBits * kPanel) {
      prefetch();
      Vec sums[kRows / 2][4] = {};
      _Pragma("GCC unroll 1") for (int i = 0; i < kRun / 4; i += 2) {
        const auto bytes = [&](int at, int c) INLINED {
          return (Vec)Dot::part(read<Bits>(codes + (i + at) / Dot::kParts * kPanel + c * kLanes), at % Dot::kParts);
        };
        Vec columns[4];
        UNROLLED for (int c = 0; c < 2; ++c) pair_columns(columns + 2 * c, bytes(0, c), bytes(1, c));
        UNROLLED for (int r = 0; r < kRows / 2; ++r) {
          const Vec inputs = pair_rows(x[2 * r].inputs + 4 * i, x[2 * r + 1].inputs + 4 * i);
          UNROLLED for (int c = 0; c < 4; ++c) sums[r][c] = add_bytes(sums[r][c], inputs, columns[c]);
        }
      }
      const GroupScales scales = p.scales_of(group);
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const auto [a, b, c, d] = sums[r / 2];
        const Ints own[2] = {(Ints)(r % 2 ? highs(a, b) : lows(a, b)), (Ints)(r % 2 ? highs(c, d) : lows(c, d))};
        scales.add(totals[r], own, x[r]);
      }
    }
  for (long r = 0; r < rows; ++r) p.end(totals[r], row + r, 0);
}

template <class Dot>
void multiply_codes(const IntegerProduct<Dot>& p, long rows) {
  const long runs = p.groups * p.runs_in_group, words = runs * Dot::kBits * kPanel;
  Prefetcher prefetch(reinterpret_cast<const char*>(p.codes + words), 4 * words, ceil_div(rows, kRows) * runs);
  for (long row = 0; row < rows; row += kRows) byte_tile(p, row, std::min(kRows, rows - row), prefetch);
}

}  // namespace

const Unit kMmla{"mmla", is_usable, multiply_bf16, multiply_codes<NativeDot<8>>, multiply_codes<NativeDot<4>>,
                 kRows,  6};

}  // namespace ISA
