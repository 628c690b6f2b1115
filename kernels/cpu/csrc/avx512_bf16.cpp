// AVX-512's dot products of bf16 pairs.
#include "units.h"

namespace ISA {
namespace {

// Only on AMD's cores, which issue it as often as a multiply-add. Intel's issue it less often, and have AMX instead.
bool is_usable() {
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  return eax >> 5 & 1 && __builtin_cpu_is("amd");
}

INLINE Vec add_pairs(Vec sum, Bits inputs, Bits weights) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  return sum;
}

template <int Rows = kTileRows>
void pair_tile(const PairProduct& p, long row, long rows, Prefetcher& prefetch) {
  if constexpr (Rows > 1)
    if (rows < Rows) return pair_tile<Rows - 1>(p, row, rows, prefetch);
  Vec sums[Rows][2];
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int c = 0; c < 2; ++c) sums[r][c] =
      load(p.start + (row + r) * p.start_stride + c * kLanes);
  const bf16* x = p.x + row * p.x_stride;
  for (const uint32_t *weights = p.panel, *end = weights + p.depth / 2 * kPanel; weights != end;) {
    prefetch();
    _Pragma("GCC unroll 1") for (int i = 0; i < kPairDepth; i += 2, x += 2, weights += kPanel) {
      const Bits low = read<Bits>(weights), high = read<Bits>(weights + kLanes);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Bits inputs = Bits{} + read<uint32_t>(x + r * p.x_stride);
        sums[r][0] = add_pairs(sums[r][0], inputs, low), sums[r][1] = add_pairs(sums[r][1], inputs, high);
      }
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int c = 0; c < 2; ++c)
      store(p.out + (row + r) * p.out_stride + c * kLanes, sums[r][c]);
}

void multiply_bf16(const PairProduct& p, long rows) {
  const long tiles = ceil_div(rows, kTileRows);
  Prefetcher prefetch(p.ahead, p.ahead_bytes, tiles * p.depth / kPairDepth);
  for (long t = 0; t < tiles; ++t) pair_tile(p, rows * t / tiles, rows * (t + 1) / tiles - rows * t / tiles, prefetch);
}

}  // namespace

const Unit kAvx512Bf16{"bf16", is_usable, multiply_bf16};

}  // namespace ISA
