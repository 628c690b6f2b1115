// Picking the best of many scores, for sparse attention and for compressed.
#pragma once

#include <numeric>

#include "simd.h"

namespace ISA {

// Integers in the order of the floats.
INLINE Ints ranks_of(Vec x) { return (Ints)x < 0 ? (Ints)x ^ INT32_MAX : (Ints)x; }

INLINE void pad_ranks(int32_t* ranks, long length) { std::fill(ranks + length, ranks + length + kLanes, INT32_MIN); }

// The `wanted` best are all those above `rank`, and so many that equal it.
struct Cut {
  int32_t rank;
  long ties;
};

inline Cut find_cut(const int32_t* ranks, long length, long wanted) {
  long low = INT32_MIN, high = INT32_MAX + 1L, above = 0;  // fewer than wanted reach `high`: `above` of them
  while (high - low > 1) {
    const long middle = low + (high - low) / 2;
    Ints counts = {};
    for (long i = 0; i < length; i += kLanes) counts -= read<Ints>(ranks + i) >= int32_t(middle);
    long count = 0;
    for (int i = 0; i < kLanes; ++i) count += counts[i];
    if (count > wanted) low = middle;
    else high = middle, above = count;
    if (count == wanted) low = middle - 1;
  }
  return {int32_t(low), wanted - above};
}

// Moves to the front the few ranks that can be among the best, and returns how many. Their places go in `places`.
// The peaks of some groups are ranks too, so the cut among those is no higher than the true one.
inline long keep_contenders(int32_t* places, int32_t* ranks, long length, long wanted) {
  const long groups = round_up(3 * wanted, kLanes);
  std::copy_n(ranks, groups, places);
  for (long start = groups; start < length; start += groups)
    for (long i = 0, end = std::min(groups, length - start); i < end; ++i)
      places[i] = std::max(places[i], ranks[start + i]);
  const int32_t cut = find_cut(places, groups, wanted).rank, above = cut + (cut < INT32_MAX);
  long kept = 0;
  for (long start = 0; start < length; start += kLanes) {
    const int32_t least = kept < wanted ? cut : above;  // a later tie cannot win, and after a ReLU most may be ties
    if (!max_of(read<Ints>(ranks + start) >= least ? splat(1) : Vec{})) continue;
    for (long at = start, end = std::min(start + kLanes, length); at < end; ++at)
      places[kept] = at, ranks[kept] = ranks[at], kept += ranks[at] >= least;
  }
  return kept;
}

// The places of the `wanted` best, in their order; of equals, the earliest. `ranks` has room for 2 * length + kLanes.
inline void keep_best(int32_t* best, long wanted, int32_t* ranks, long length) {
  if (length <= wanted) return std::iota(best, best + length, 0);
  int32_t* places = length > 6 * wanted + kLanes ? ranks + length + kLanes : nullptr;
  pad_ranks(ranks, length);
  if (places) pad_ranks(ranks, length = keep_contenders(places, ranks, length, wanted));
  auto [cut, ties] = find_cut(ranks, length, wanted);
  for (long at = 0, kept = 0; kept < wanted; ++at) {
    const bool tie = ranks[at] == cut && ties;
    best[kept] = at, kept += (ranks[at] > cut) | tie, ties -= tie;
  }
  for (long i = 0; places && i < wanted; ++i) best[i] = places[best[i]];
}

}  // namespace ISA
