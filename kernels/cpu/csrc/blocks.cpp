// The products of block formats whose levels are integers. Inputs are rounded as in integer_tile.h, but here the
// weights stay put: a run of a panel is unpacked to bytes in registers, once, and all the rows pass by it.
#include "blocks.h"

#include "integer_tile.h"
#include "microscaled_tile.h"

namespace ISA {
namespace {

constexpr int kWords = kRun / 4;                     // of bytes, in a run
constexpr int kSides = kAccumulators >= 16 ? 2 : 1;  // how many of a panel's two vectors the registers hold at once
constexpr long kTotals = 128;                        // rows times panels, whose totals stay in the L1 cache

// A panel's part of a plane.
struct PanelPlane {
  const char* start = nullptr;
  long panel_bytes = 0, row_bytes = 0;
  Type type = Type::f32;

  PanelPlane(const std::optional<Stack>& plane, long matrix, long panel) {
    if (!plane) return;
    const long size = size_of(type = plane->type);
    panel_bytes = plane->stride[1] * size, row_bytes = kPanel * size;
    start = static_cast<const char*>(plane->data) + matrix * plane->stride[0] * size + panel * panel_bytes;
  }

  INLINE const char* at(long panel, long row) const { return start + panel * panel_bytes + row * row_bytes; }
};

INLINE Vec widen_scales(const char* row, long column, Type type) {
  if (type == Type::i8) return __builtin_convertvector(sign_extend_bytes(row + column), Vec);
  if (type == Type::f16) return load(reinterpret_cast<const f16*>(row) + column);
  if (type == Type::f32) return load(reinterpret_cast<const float*>(row) + column);
  const Bits codes = (Bits)sign_extend_bytes(row + column);
  return type == Type::e4m3 ? widen_e4m3(codes) : widen_e8m0(codes);
}

INLINE void prefetch(const char* from, long bytes) {
  for (long at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(from + at, 0, 2);
}

// What a kernel knows of its formats. kLargest is that of the bytes that codes are unpacked to.
template <int WeightBits, int Group, Type Scale, bool Mins = false, int LargestEntry = 0>
struct Shape {
  static constexpr Type kScale = Scale;
  static constexpr int kBits = WeightBits, kLowBits = kBits == 8 ? 8 : 4, kTopBits = kBits - kLowBits;
  static constexpr int kGroups = kRun / Group, kLargest = LargestEntry ? LargestEntry : (1 << kBits) - 1;
  static constexpr bool kMins = Mins, kTable = LargestEntry, kBlocks = Scale == Type::i8;
};

// A format's levels as unsigned bytes: a level is (byte - zero) * unit.
struct Levels {
  uint8_t table[16] = {};
  float zero, unit = 1;
  int largest = 0;

  explicit Levels(const BlockFormat& form) : zero(form.zero) {
    if (!form.has_table) return;
    if (std::ranges::any_of(form.table, [](float level) { return level != int(level); })) unit = 0.5;
    zero = -std::ranges::min(form.table) / unit;
    for (int i = 0; i < 16; ++i) largest = std::max<int>(largest, table[i] = form.table[i] / unit + zero);
  }
};

// An integer that is added to the bits of kRounder is a float at once, which saves its conversion.
template <class Dot, int Groups>
struct BlockRun : Run<Dot> {
  float starts[Groups];  // of each group's sum: kRounder, less what the zero will add
  float sums[Groups];    // of each group's inputs
};

template <class Dot, int Groups>
void round_for_blocks(BlockRun<Dot, Groups>* out, const BlockProduct& p, float zero) {
  round_rows<Dot>(out, p.x, p.x_stride, p.rows, p.inputs / kRun, p.rows);
  for (auto *run = out, *end = out + p.inputs / kRun * p.rows; run != end; ++run) {
    int last = 0;
    if constexpr (Groups == 2)
      for (int i = kRun / 2; i < kRun; ++i) last += run->inputs[i];
    run->scale += 0 * run->minus_sum;  // a NaN among the inputs shows there
    for (int group = 0; group < Groups; ++group) {
      const float sum = group ? last : -run->minus_sum - last;
      run->starts[group] = kRounder - zero * sum, run->sums[group] = sum * run->scale;
    }
  }
}

// One run of kSides vectors of a panel.
template <class S, class Dot>
struct Unpacked {
  using Input = BlockRun<Dot, S::kGroups>;

  Bits bytes[kSides][kWords];
  Vec scales[kSides][S::kGroups], offsets[kSides][S::kGroups], minus_mins[kSides][S::kGroups];

  INLINE void unpack(int side, const uint32_t* lows, const uint32_t* tops, ByteTable table) {
    UNROLLED for (int i = 0; i < kWords; ++i) {
      Bits codes = Dot::part(read<Bits>(lows + i / Dot::kParts * kPanel), i % Dot::kParts);
      if constexpr (S::kTopBits) {
        const Bits word = read<Bits>(tops + i * S::kTopBits / 8 * kPanel);
        const int from = i * S::kTopBits % 8;
        codes |= (from < 4 ? word << (4 - from) : word >> (from - 4)) & (S::kTopBits == 1 ? 0x10101010 : 0x30303030);
      }
      bytes[side][i] = S::kTable ? look_up(table, codes) : codes;
    }
  }

  // A row's bits do not depend on how many go together.
  template <int Rows>
  INLINE void add(Vec* totals, const Input* x) const {
    constexpr bool kInPlace = std::is_same_v<Dot, NativeDot<S::kLowBits>>;
    constexpr int kGroupWords = kWords / S::kGroups;
    Ints sums[Rows][S::kGroups][kSides];
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int g = 0; g < S::kGroups; ++g) {
      UNROLLED for (int c = 0; c < kSides; ++c) sums[r][g][c] = kInPlace ? (Ints)splat(x[r].starts[g]) : Ints{};
    }
    UNROLLED for (int word = 0; word < kGroupWords; ++word) UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int g = 0; g < S::kGroups; ++g) {
        const int i = g * kGroupWords + word;
        const Bits inputs = Bits{} + read<uint32_t>(x[r].inputs + 4 * i);
        UNROLLED for (int c = 0; c < kSides; ++c) sums[r][g][c] = Dot::add(sums[r][g][c], bytes[c][i], inputs);
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int c = 0; c < kSides; ++c) {
      Vec total = totals[2 * r + c];
      UNROLLED for (int g = 0; g < S::kGroups; ++g) {
        const Vec sum = (Vec)(kInPlace ? sums[r][g][c] : Dot::total(sums[r][g][c]) + (Ints)splat(x[r].starts[g]));
        const Vec scaled = kFusesFma ? fma(sum, scales[c][g], offsets[c][g]) : (sum - kRounder) * scales[c][g];
        total = fma(scaled, splat(x[r].scale), total);
        if constexpr (S::kMins) total = fma(minus_mins[c][g], splat(x[r].sums[g]), total);
      }
      totals[2 * r + c] = total;
    }
  }
};

template <class S, class Dot>
void multiply_levels(const BlockProduct& p) {
  constexpr int kColumns = 1 + S::kMins, kScaleRows = S::kGroups * kColumns;
  constexpr int kScaleBytes = kPanel * size_of(S::kScale), kLead = 2;  // in runs
  constexpr int kTogether = 2 * kSides / S::kGroups;  // rows, so that their sums hide each other's latency
  const BlockFormat& form = *p.weight.form;
  const long runs = p.inputs / kRun, rows = p.rows, panels = ceil_div(p.columns, kPanel);

  Levels levels(form);
  if (S::kLargest > 127 && !NativeDot<8>::kZero && std::is_same_v<Dot, NativeDot<S::kLowBits>>) {  // signed bytes
    levels.zero -= 128;
    for (uint8_t& entry : levels.table) entry -= 128;
  }
  using Input = BlockRun<Dot, S::kGroups>;
  auto* rounded = reinterpret_cast<Input*>(scratch(rows * runs * sizeof(Input) / 4));
  if (!p.is_rounded) round_for_blocks(rounded, p, levels.zero);

  const ByteTable table = byte_table(levels.table);
  const auto plane = [&](const std::optional<Stack>& of) { return PanelPlane(of, p.matrix, p.panel); };
  const PanelPlane lows = plane(p.weight.data), tops = plane(p.weight.tops), scales = plane(p.weight.scales);
  const PanelPlane factors = plane(p.weight.factors);
  const int block_shift = std::countr_zero<unsigned>(form.block / kRun);

  // Few rows go round several panels, to draw on memory in several streams.
  const long width = std::clamp<long>(kTotals / rows, 1, kStreams);
  Vec totals[2 * kTotals];
  for (long first = 0; first < panels; first += width) {
    const long end = std::min(panels, first + width);
    std::fill_n(totals, 2 * rows * (end - first), Vec{});
    for (long run = 0; run < runs; ++run)
      for (long panel = first; panel < end; ++panel) {
        const char *low = lows.at(panel, run * S::kLowBits), *top = tops.at(panel, run * S::kTopBits);
        const char* scale = scales.at(panel, run * kScaleRows);
        const char* factor = S::kBlocks ? factors.at(panel, (run >> block_shift) * kColumns) : nullptr;
        // The next panel follows this one, so a lone panel's end leads into it.
        prefetch(low + kLead * S::kLowBits * kPanel * 4, S::kLowBits * kPanel * 4);
        prefetch(top + 2 * kLead * S::kTopBits * kPanel * 4, S::kTopBits * kPanel * 4);
        prefetch(scale + 4 * kCacheLine, kScaleRows * kScaleBytes);
        if (S::kBlocks) prefetch(factor + kColumns * kPanel * 2, kColumns * kPanel * 2);

        for (int side = 0; side < 2; side += kSides) {
          Unpacked<S, Dot> weights;
          UNROLLED for (int c = 0; c < kSides; ++c) {
            const int column = (side + c) * kLanes;
            weights.unpack(c, reinterpret_cast<const uint32_t*>(low) + column,
                           reinterpret_cast<const uint32_t*>(top) + column, table);
            const auto number = [&](int group, int which) INLINED {
              const Vec own = widen_scales(scale + (group * kColumns + which) * kScaleBytes, column, S::kScale);
              return S::kBlocks ? own * load(reinterpret_cast<const f16*>(factor) + which * kPanel + column) : own;
            };
            UNROLLED for (int g = 0; g < S::kGroups; ++g) {
              weights.scales[c][g] = number(g, 0);
              weights.offsets[c][g] = weights.scales[c][g] * -kRounder;  // exact, as a scale has at most 18 bits
              if constexpr (S::kMins) weights.minus_mins[c][g] = -number(g, 1);
            }
          }
          Vec* total = totals + 2 * rows * (panel - first) + side;
          const Input *x = rounded + run * rows, *last = x + rows;
          for (; last - x >= kTogether; x += kTogether, total += 2 * kTogether)
            weights.template add<kTogether>(total, x);
          _Pragma("GCC unroll 1") for (; x != last; ++x, total += 2) weights.template add<1>(total, x);
        }
      }
    for (long column = first * kPanel; column < std::min(p.columns, end * kPanel); column += kLanes) {
      const long panel = column / kPanel, left = p.columns - column;
      const Vec bias = p.bias ? load(p.bias + column, left) : Vec{};
      const Vec factor = form.block < 0 ? widen_scales(factors.at(panel, 0), column % kPanel, Type::f32) : splat(1);
      const Vec* total = totals + 2 * rows * (panel - first) + column % kPanel / kLanes;
      for (long r = 0; r < rows; ++r)
        store(p.out + r * p.out_stride + column, fma(total[2 * r], factor * levels.unit, bias), left);
    }
  }
}

template <int WeightBits>
void multiply_floats(const BlockProduct& p) {
  const PanelPlane codes(p.weight.data, p.matrix, p.panel), scales(p.weight.scales, p.matrix, p.panel);
  for (long panel = 0, column = 0; column < p.columns; ++panel, column += kPanel)
    multiply_microscaled<WeightBits>(
        {p.out + column, p.out_stride, p.columns - column, p.bias ? p.bias + column : nullptr, p.x, p.x_stride,
         reinterpret_cast<const uint32_t*>(codes.at(panel, 0)), reinterpret_cast<const uint8_t*>(scales.at(panel, 0)),
         p.inputs / kRun},
        p.rows);
}

// That of the first of these shapes that the format has.
template <class S, class... Others>
BlockKernel kernel_among(const BlockFormat& form, Type scale) {
  static const bool native = has_native_dot();
  const bool fits = form.bits == S::kBits && form.group * S::kGroups == kRun && form.has_mins == S::kMins;
  const bool scales_fit = scale == S::kScale && (form.block > 0) == S::kBlocks;
  if (fits && scales_fit && form.has_table == S::kTable && Levels(form).largest <= S::kLargest)
    return native ? multiply_levels<S, NativeDot<S::kLowBits>>
                  : multiply_levels<S, FallbackDotUpTo<S::kLowBits, S::kLargest, kRun / S::kGroups>>;
  if constexpr (sizeof...(Others)) return kernel_among<Others...>(form, scale);
  throw std::invalid_argument("the CPU has no kernel for this block format");
}

}  // namespace

BlockKernel block_kernel(const Matrix& weight, long inputs) {
  const BlockFormat& form = *weight.form;
  const long low_bits = form.bits == 8 ? 8 : 4, columns = 1 + form.has_mins;
  const auto rows = [](const std::optional<Stack>& plane) { return plane ? plane->shape[2] : 0; };
  REQUIRE(inputs % kRun == 0 && rows(weight.data) * 32 == inputs * low_bits);
  REQUIRE(rows(weight.tops) * 32 == inputs * (form.bits - low_bits));
  REQUIRE(rows(weight.scales) * form.group == inputs * columns);
  REQUIRE(form.block <= 0 || (std::has_single_bit<unsigned>(form.block / kRun) && inputs % form.block == 0));
  REQUIRE(rows(weight.factors) == (form.block > 0 ? inputs / form.block * columns : form.block < 0));
  REQUIRE(!form.block || weight.factors->type == (form.block < 0 ? Type::f32 : Type::f16));
  if (weight.scales->type == Type::u8) return form.is_float ? multiply_floats<8> : multiply_floats<4>;
  constexpr Type f16 = Type::f16, i8 = Type::i8;
  return kernel_among<Shape<4, 16, Type::e4m3, false, 24>,                         // NVFP4
                      Shape<4, 32, f16>, Shape<5, 32, f16>, Shape<8, 32, f16>,     // Q4_0, Q5_0, Q8_0
                      Shape<4, 32, f16, true>, Shape<5, 32, f16, true>,            // Q4_1, Q5_1
                      Shape<4, 16, i8, true>, Shape<4, 16, i8>, Shape<6, 16, i8>,  // Q2_K, Q3_K, Q6_K
                      Shape<4, 32, i8, true>, Shape<5, 32, i8, true>,              // Q4_K, Q5_K
                      Shape<4, 32, f16, false, 255>, Shape<4, 32, i8, false, 255>  // IQ4_NL, IQ4_XS
                      >(form, weight.scales->type);
}

void read_block_row(float* out, long inputs, const Matrix& table, long row) {
  const BlockFormat& form = *table.form;
  const long panel = row / kPanel, column = row % kPanel, columns = 1 + form.has_mins;
  const long low_bits = form.bits == 8 ? 8 : 4, top_bits = form.bits - low_bits;
  const PanelPlane lows(table.data, 0, panel), tops(table.tops, 0, panel);
  const PanelPlane scales(table.scales, 0, panel), factors(table.factors, 0, panel);
  const auto word = [&](const PanelPlane& of, long at) { return read<uint32_t>(of.at(0, at) + 4 * column); };
  const auto number = [&](const PanelPlane& of, long at) {
    return widen_scales(of.at(0, at), column / kLanes * kLanes, of.type)[column % kLanes];
  };
  for (long first = 0; first < inputs; first += form.group) {
    float numbers[2] = {};  // the scale and the min
    for (long which = 0; which < columns; ++which) {
      numbers[which] = number(scales, first / form.group * columns + which);
      if (form.block) numbers[which] *= number(factors, form.block < 0 ? 0 : first / form.block * columns + which);
    }
    for (size_t i = first; i < size_t(first + form.group); ++i) {
      uint32_t code = word(lows, i * low_bits / 32) >> i * low_bits % 32 & ((1 << low_bits) - 1);
      const long shift = i % 8 / 2 * 8 + (i / 8 * 2 + i % 2) * top_bits % 8;
      if (top_bits) code |= (word(tops, i * top_bits / 32) >> shift & ((1 << top_bits) - 1)) << 4;
      const float level = form.has_table ? form.table[code] : form.is_float ? widen_e4m3(Bits{code})[0] : code;
      out[i] = (level - form.zero) * numbers[0] - numbers[1];
    }
  }
}

}  // namespace ISA
