// A CPU's matrix or bf16 instructions. They are written in assembly, so one module serves CPUs with and without them.
//
// A unit takes every row of a product, however few there are, so a row's result still does not depend on its batch.
#pragma once

#include <array>

#include "integer_tile.h"
#include "pairs.h"

namespace ISA {

// A unit may read and write whole tiles, so its operands must have room for this many rows past their last.
constexpr long kSpareRows = 15;

// out = start + x @ one plain panel of pairs. `depth` is a multiple of kPairDepth; the rest is as in a Product.
struct PairProduct {
  float* out;
  long out_stride;
  const float* start;
  long start_stride;
  const bf16* x;
  long x_stride;
  const uint32_t* panel;
  long depth;
  const char* ahead = nullptr;  // so many bytes here will be wanted next
  long ahead_bytes = 0;
};

// Asks for memory a little at a time, as a burst would stall.
class Prefetcher {
 public:
  Prefetcher(const char* from, long bytes, long turns) : at_(from), lines_(ceil_div(bytes, turns * kCacheLine)) {}

  INLINE void operator()() {
    for (long line = 0; line < lines_; ++line, at_ += kCacheLine) __builtin_prefetch(at_, 0, 2);
  }

 private:
  const char* at_;
  long lines_;
};

template <int WeightBits>
using IntegerKernel = void (*)(const IntegerProduct<NativeDot<WeightBits>>&, long rows);

struct Unit {
  const char* name;
  bool (*is_usable)();
  void (*multiply)(const PairProduct&, long rows);
  // Products of one quantized panel, if it has them, whose inputs are in tiles of `integer_rows`. They give the same
  // bits as NativeDot, which is quicker below `least_integer_rows`.
  IntegerKernel<8> multiply_int8 = nullptr;
  IntegerKernel<4> multiply_int4 = nullptr;
  long integer_rows = 0, least_integer_rows = 0;
};

// This module's, best first.
#if defined(__AVX512F__)
extern const Unit kAmx, kAvx512Bf16;
inline constexpr std::array kUnits{&kAmx, &kAvx512Bf16};
#elif defined(USE_NEON)
extern const Unit kMmla;
inline constexpr std::array kUnits{&kMmla};
#else
inline constexpr std::array<const Unit*, 0> kUnits{};
#endif

}  // namespace ISA
