// A block of a bf16 cache, as the panels of pairs that a unit multiplies by. Nothing is widened.
#pragma once

#include "encodings.h"
#include "units.h"

namespace ISA {

// Pages are scattered, so the hardware cannot guess the next one.
INLINE void prefetch_channel(const Row& row, long channel) {
  if (2 * channel % kCacheLine == 0) __builtin_prefetch(row.codes + 2 * channel, 0, 2);
}

// Panels of kPanel tokens, whose words are two channels, with zeros from `size` up to `depth`.
inline void pair_keys(float* panels, long panel_stride, const Row* rows, const Row* ahead, long count, long size,
                      long depth) {
  for (long token = 0; token < round_up(count, kPanel); token += kLanes)
    for (long channel = 0; channel < depth; channel += 2 * kLanes) {
      Vec square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        square[i] = Plain<bf16>::words(rows[token + i], channel, std::max(0L, size - channel));
        prefetch_channel(ahead[token + i], channel);
      }
      transpose(square);
      float* to = panels + token / kPanel * panel_stride + token % kPanel + channel / 2 * kPanel;
      UNROLLED for (int i = 0; i < kLanes; ++i) if (channel + 2 * i < depth) store(to + i * kPanel, square[i]);
    }
}

// Panels of kPanel channels, whose words are two tokens.
inline void pair_values(float* panels, long panel_stride, const Row* rows, const Row* ahead, long count, long size) {
  for (long token = 0; token < count; token += 2)
    for (long channel = 0; channel < round_up(size, kPanel); channel += kLanes) {
      const auto of = [&](long at) INLINED {
        prefetch_channel(ahead[at], channel);
        return (Bits)Plain<bf16>::decoder(rows[at], channel)(0, size - channel);
      };
      store(panels + channel / kPanel * panel_stride + token / 2 * kPanel + channel % kPanel,
            (Vec)(of(token) >> 16 | of(token + 1)));
    }
}

}  // namespace ISA
