// Intel's AMX: eight tile registers of up to 16 rows of 64 bytes.
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "ops.h"
#include "units.h"

namespace ISA {
namespace {

constexpr long kRows = 16, kRowBytes = 64, kPanelBytes = kPanel * 4;

bool is_usable() {
#ifdef __linux__
  constexpr unsigned kBf16 = 1 << 22, kTile = 1 << 24, kInt8 = 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // Linux saves the tiles only for a process that asks
  unsigned eax, ebx, ecx, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return !(~edx & (kBf16 | kTile | kInt8)) && !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
#else
  return false;
#endif
}

struct alignas(64) Config {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Setting the shapes is slow, and torch sets its own on
// the same threads, so we ask what they are.
void configure(long rows, long words) {
  Config wanted, current;
  for (int tile = 0; tile < 8; ++tile) {
    wanted.rows[tile] = tile < 6 ? std::min(rows, kRows) : words;
    wanted.row_bytes[tile] = tile / 2 == 2 ? 4 * words : kRowBytes;
  }
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(&wanted, &current, sizeof wanted)) asm volatile("ldtilecfg %0" : : "m"(wanted));
}

// GCC's own intrinsics do not tell it that they touch memory.
template <int Tile>
INLINE void load_tile(const void* from, long stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void store_tile(void* to, long stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Sum, int Inputs, int Weights>
INLINE void add_pairs() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Inputs), "i"(Weights));
}

// Signed inputs by unsigned codes.
template <int Sum, int Inputs, int Weights>
INLINE void multiply_bytes() {
  asm volatile("tilezero %%tmm%c0\n tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Inputs), "i"(Weights));
}

// One tile of rows, or two.
template <bool Two>
void pair_tile(const PairProduct& p, long row, Prefetcher& prefetch) {
  const long start_bytes = 4 * p.start_stride, out_bytes = 4 * p.out_stride, x_bytes = 2 * p.x_stride;
  const float *start = p.start + row * p.start_stride, *later_start = start + kRows * p.start_stride;
  load_tile<0>(start, start_bytes), load_tile<1>(start + kLanes, start_bytes);
  if (Two) load_tile<2>(later_start, start_bytes), load_tile<3>(later_start + kLanes, start_bytes);
  const bf16 *x = p.x + row * p.x_stride, *later_x = x + kRows * p.x_stride;
  const uint32_t* weights = p.panel;
  for (long input = 0, depth = p.depth; input < depth; input += kPairDepth, weights += kRows * kPanel) {
    load_tile<4>(x + input, x_bytes), load_tile<6>(weights, kPanelBytes), add_pairs<0, 4, 6>();
    load_tile<7>(weights + kLanes, kPanelBytes), add_pairs<1, 4, 7>();
    if (Two) load_tile<5>(later_x + input, x_bytes), add_pairs<2, 5, 6>(), add_pairs<3, 5, 7>();
    prefetch();
  }
  float *out = p.out + row * p.out_stride, *later_out = out + kRows * p.out_stride;
  store_tile<0>(out, out_bytes), store_tile<1>(out + kLanes, out_bytes);
  if (Two) store_tile<2>(later_out, out_bytes), store_tile<3>(later_out + kLanes, out_bytes);
}

void multiply_bf16(const PairProduct& p, long rows) {
  configure(rows, kPairDepth / 2);
  Prefetcher prefetch(p.ahead, p.ahead_bytes, ceil_div(rows, 2 * kRows) * p.depth / kPairDepth);
  for (long row = 0; row < rows; row += 2 * kRows)
    rows - row > kRows ? pair_tile<true>(p, row, prefetch) : pair_tile<false>(p, row, prefetch);
}

constexpr long kRunWords = kRun / 4;

// Each run has a scale of its own, so its sums leave the tiles. They are scaled while the next run's are made.
template <class Dot>
void byte_tile(const IntegerProduct<Dot>& p, const uint32_t* bytes, long row, long rows, Prefetcher& prefetch) {
  const long runs = p.groups * p.runs_in_group;
  const Run<Dot>* x = p.x + row * runs;
  alignas(kCacheLine) Ints sums[2][kRows][2];
  const auto start = [&]<int Turn>(long run) INLINED {
    const uint32_t* codes = bytes + run * kRunWords * kPanel;
    load_tile<4 + Turn>(x[run * rows].inputs, sizeof *x);
    load_tile<6>(codes, kPanelBytes), multiply_bytes<2 * Turn, 4 + Turn, 6>();
    load_tile<7>(codes + kLanes, kPanelBytes), multiply_bytes<2 * Turn + 1, 4 + Turn, 7>();
    store_tile<2 * Turn>(&sums[Turn][0][0], kPanelBytes), store_tile<2 * Turn + 1>(&sums[Turn][0][1], kPanelBytes);
  };
  Vec totals[kRows][2];
  for (long r = 0; r < rows; ++r) p.begin(totals[r], 0);
  start.template operator()<0>(0);
  for (long group = 0, run = 0; group < p.groups; ++group) {
    const GroupScales scales = p.scales_of(group);
    for (const long end = run + p.runs_in_group; run < end; ++run) {
      if (run + 1 < runs) run % 2 ? start.template operator()<0>(run + 1) : start.template operator()<1>(run + 1);
      prefetch();
      for (long r = 0; r < rows; ++r) scales.add(totals[r], sums[run % 2][r], x[run * rows + r]);
    }
  }
  for (long r = 0; r < rows; ++r) p.end(totals[r], row + r, 0);
}

template <class Dot>
void multiply_codes(const IntegerProduct<Dot>& p, long rows) {
  const long runs = p.groups * p.runs_in_group, words = runs * Dot::kBits * kPanel;
  const uint32_t* bytes = p.codes;
  if constexpr (Dot::kBits == 4) {
    thread_local Scratch memory;
    float* to = memory.take(2 * words);
    bytes = reinterpret_cast<uint32_t*>(to);
    for (long word = 0; word < words; word += kPanel)
      UNROLLED for (int part = 0; part < 2; ++part) UNROLLED for (int c = 0; c < kPanel; c += kLanes, to += kLanes)
          store(to, (Vec)Dot::part(read<Bits>(p.codes + word + c), part));
  }
  configure(rows, kRunWords);
  Prefetcher prefetch(reinterpret_cast<const char*>(p.codes + words), 4 * words, ceil_div(rows, kRows) * runs);
  for (long row = 0; row < rows; row += kRows) byte_tile(p, bytes, row, std::min(kRows, rows - row), prefetch);
}

}  // namespace

const Unit kAmx{"amx", is_usable,       multiply_bf16, multiply_codes<NativeDot<8>>, multiply_codes<NativeDot<4>>,
                kRows, kIntegerRows + 1};

}  // namespace ISA
